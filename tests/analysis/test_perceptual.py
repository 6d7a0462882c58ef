"""LPIPS and DISTS against their authors' packages on the real VGG16; kept targets; and the distance command."""

import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from float64_reference import relative_error
from PIL import Image
from samples import dists_weights, lpips_parts, make_images, needs_vgg16, untrained_model
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn import functional as F

import plainnet
from plainnet import PlainnetError
from plainnet.data.known import DISTS_WEIGHTS

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")


def authors(metric, vgg, monkeypatch):
    """Their metric in float64 on images in 0..1, and the file of its weights."""
    package = pytest.importorskip({"LPIPS": "lpips", "DISTS": "DISTS_pytorch"}[metric])
    torchvision = pytest.importorskip("torchvision")
    backbone = nn.Module()
    backbone.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    backbone.features.load_state_dict(vgg.net.features.state_dict())
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: backbone)
    file = Path(package.__file__).parent / {"LPIPS": "weights/v0.1/vgg.pth", "DISTS": "weights.pt"}[metric]
    theirs = package.LPIPS(net="vgg", pretrained=False) if metric == "LPIPS" else package.DISTS(load_weights=False)
    theirs.load_state_dict(torch.load(file, "cpu", weights_only=False), strict=False)
    theirs.double()
    if metric == "LPIPS":
        return lambda a, b: theirs(a.double(), b.double(), normalize=True).flatten(), file
    assert DISTS_WEIGHTS.files[file.name] == f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    return lambda a, b: theirs(a.double(), b.double(), require_grad=True), file


@needs_vgg16
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metric", ["LPIPS", "DISTS"])
def test_the_authors_numbers_on_real_weights_and_photos(metric, monkeypatch):
    vgg = plainnet.load("vgg16")
    theirs, file = authors(metric, vgg, monkeypatch)
    china, flower = (torch.tensor(load_sample_image(f"{name}.jpg")) for name in ("china", "flower"))
    b = torch.stack([china[100:301:3, 90:225:3], flower[150:217, 300:345]]).permute(0, 3, 1, 2) / 255
    a = (torch.stack([b[1], b[1].roll(1, 2)]) + 0.03 * torch.randn_like(b)).clamp(0, 1).requires_grad_()
    b.requires_grad_()
    expected = theirs(a, b)
    expected_gradients = torch.autograd.grad(expected.sum(), (a, b))
    # DISTS divides by the variances of maps that are almost blank, so on small images any rounding moves its gradient.
    rough = 0.15 if metric == "LPIPS" else 0.6
    for precision, tolerance, gradient_tolerance in (("exact", 1e-5, 1e-2), ("fast", 1e-3, rough)):
        found = getattr(plainnet, metric)(weights=file, backbone=vgg, precision=precision)(a, b)
        assert (found - expected).abs().max() < tolerance
        for ours, wanted in zip(torch.autograd.grad(found.sum(), (a, b)), expected_gradients, strict=True):
            assert relative_error(ours, wanted) < gradient_tolerance  # near ties in ReLUs and pools fall either way


@pytest.fixture(params=["LPIPS", "DISTS", "PerceptualLoss"])
def comparison(request, tmp_path):
    if request.param == "LPIPS":
        backbone, file = lpips_parts("alex", tmp_path)
        return plainnet.LPIPS("alex", file, backbone=backbone)
    if request.param == "DISTS":
        return plainnet.DISTS(dists_weights(tmp_path), backbone=lpips_parts("vgg", tmp_path)[0])
    return plainnet.PerceptualLoss(untrained_model("vgg11_cifar"), "relu3_1", "relu2_1", reduction="none")


def test_a_kept_target_gives_the_same_and_outlives_other_calls(comparison):
    images = torch.rand(3, 3, 35, 41, requires_grad=True)
    original = torch.rand(1, 3, 35, 41)
    target = comparison.target(original)
    expected = comparison(images, original.expand(3, -1, -1, -1))
    found = comparison(images, target)
    assert found.shape == (3,) and relative_error(found, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.sum(), images)[0] for y in (found, expected))) < 1e-3
    assert not comparison(original, target).any()
    with pytest.raises(PlainnetError, match="alike"):
        comparison(images[..., 1:], target)
    with pytest.raises(PlainnetError, match="made by another"):
        plainnet.PerceptualLoss(untrained_model("vgg11_cifar"))(images, target)


def test_content_and_style_with_average_pools_and_a_declared_range():
    model = untrained_model("vgg11_cifar")
    loss = plainnet.PerceptualLoss(model, "relu3_1", {"relu2_1": 50}, pooling="average", value_range=(0, 255))
    picture, content = torch.rand(2, 1, 3, 24, 24)
    style = torch.rand(1, 3, 19, 30)
    found = loss(255 * picture, loss.target(255 * content, style=255 * style))

    def maps(images, name):
        x = model.inputs(images.permute(0, 2, 3, 1) * 255)
        for layer in model.net.features:
            x = F.avg_pool2d(x, 2) if isinstance(layer, nn.MaxPool2d) else layer(x)
            if layer is model.net.layer(name):
                break
        return x[0].flatten(1)

    grams = [x @ x.T / x.numel() for x in (maps(picture, "relu2_1"), maps(style, "relu2_1"))]
    expected = F.mse_loss(maps(picture, "relu3_1"), maps(content, "relu3_1")) + 50 * F.mse_loss(*grams)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.fixture
def folders(tmp_path):
    """Three pairs under other suffixes, and the flags that name an untrained LPIPS."""
    backbone, file = lpips_parts("alex", tmp_path)
    backbone.save("alex.safetensors")
    images = make_images(6, side=40)[0]
    for place, name in enumerate(["x/1.png", "x/2.png", "x/deep/1.png", "y/1.bmp", "y/2.png", "y/deep/1.png"]):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[place]).save(name)
    batch = torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255
    expected = plainnet.LPIPS("alex", file, backbone=backbone)(batch[:3], batch[3:]).tolist()
    return ["--metric", "lpips-alex", "--metric-weights", file, "--backbone", "alex.safetensors"], expected


def test_folders_are_paired_by_name(command, folders):
    flags, expected = folders
    Image.new("RGB", (40, 40)).save("x/0.png")
    code, printed, said = command("distance", "x", "y", *flags, "--out", "scores.csv")
    assert not code and "left out: 1 image" in said
    assert f"Mean lpips-alex of 3 pairs: {np.mean(expected):.4f} (95% interval" in printed
    rows = list(csv.DictReader(Path("scores.csv").read_text("utf-8-sig").splitlines()))
    assert [Path(row["b"]).as_posix() for row in rows] == ["y/1.bmp", "y/2.png", "y/deep/1.png"]
    assert [float(row["distance"]) for row in rows] == pytest.approx(expected, rel=1e-4)
    printed = command("distance", "x/2.png", "y/2.png", *flags, "--json")[1]
    assert json.loads(printed)["distance"] == pytest.approx(expected[1], rel=1e-4)


def test_a_pair_that_cannot_be_scored_is_named(command, folders):
    flags, _ = folders
    Image.open("y/2.png").resize((80, 80)).save("y/2.png")
    _, printed, said = command("distance", "x", "y", *flags)
    assert "of 2 pairs" in printed and "Skipped a pair" in said
    code, _, said = command("distance", "x/2.png", "y/2.png", *flags)
    assert code == 2 and "use --size" in said
    assert "of 3 pairs" in command("distance", "x", "y", *flags, "--size", 40)[1]
