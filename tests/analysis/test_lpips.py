import hashlib
from pathlib import Path

import pytest
import torch
from float64_reference import relative_error
from loopback import serving
from samples import lpips_parts
from torch.nn import functional as F

import plainnet
from plainnet.analysis.perceptual import lpips
from plainnet.data.known import Download
from plainnet.options import Runtime
from plainnet.runtime import computing

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA card"))]


@pytest.fixture
def without_tf32():
    with computing(Runtime()):
        yield


def by_the_paper(backbone, file, a, b):
    """Its equation 1, on the last ReLU before each pool of VGG, or on every ReLU of AlexNet."""
    layers = backbone.net.features[:-1].double()
    weights = iter(torch.load(file).values())
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    x = (torch.cat([a, b]).double() - mean) / std
    total = 0
    for index, layer in enumerate(layers):
        x = layer(x)
        if index in {"vgg16": (3, 8, 15, 22, 29), "alexnet": (1, 4, 7, 9, 11)}[backbone.architecture]:
            ours, theirs = F.normalize(x).chunk(2)
            total += F.conv2d((ours - theirs) ** 2, next(weights).double()).mean((1, 2, 3))
    return total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("fast", 1e-3)])
@pytest.mark.parametrize("net", ["vgg", "alex"])
@pytest.mark.usefixtures("without_tf32")
def test_values_and_gradients(net, precision, tolerance, device, tmp_path):
    backbone, file = lpips_parts(net, tmp_path)
    a, b = torch.rand(2, 2, 3, 67, 45, requires_grad=True)
    metric = plainnet.LPIPS(net, file, backbone=backbone, value_range=(-1, 1), precision=precision).to(device)
    found = metric((2 * a - 1).to(device), (2 * b - 1).to(device)).cpu()
    expected = by_the_paper(backbone, file, a, b)
    is_bfloat16 = (device, precision) == ("cuda", "fast")
    assert found.shape == (2,) and relative_error(found, expected) < (1e-2 if is_bfloat16 else tolerance)
    for ours, theirs in zip(*(torch.autograd.grad(y.sum(), (a, b)) for y in (found, expected)), strict=True):
        assert relative_error(ours, theirs) < (0.01 if precision == "exact" else 0.3)  # near ties in ReLUs and pools
    assert not metric(a.to(device), a.to(device)).any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("net", ["vgg", "alex"])
def test_it_agrees_with_the_authors_package_on_their_linear_layers(net, tmp_path):
    package = pytest.importorskip("lpips", reason="lpips is not installed")
    backbone, _ = lpips_parts(net, tmp_path)
    file = Path(package.__file__).parent / "weights" / "v0.1" / f"{net}.pth"
    assert lpips.LPIPS_WEIGHTS.files[file.name] == f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    theirs = package.LPIPS(net=net, pnet_rand=True, pretrained=False)  # it cannot open its own file on PyTorch 2.16
    theirs.load_state_dict(torch.load(file, "cpu", weights_only=False), strict=False)
    for target, source in zip(theirs.net.parameters(), backbone.net.features.parameters(), strict=True):
        target.data.copy_(source)
    a, b = torch.rand(2, 3, 3, 71, 50)
    expected = theirs(a, b, normalize=True).flatten()
    assert relative_error(plainnet.LPIPS(net, file, backbone=backbone)(a, b), expected) < 1e-5


def test_the_linear_layers_download_once(tmp_path, monkeypatch):
    backbone, file = lpips_parts("alex", tmp_path)
    checksum = f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    with serving({"alex.pth": file.read_bytes()}) as server:
        monkeypatch.setattr(lpips, "LPIPS_WEIGHTS", Download(server.url, {"alex.pth": checksum}))
        metrics = [plainnet.LPIPS("alex", weights, backbone=backbone) for weights in (None, None, file)]
    assert server.starts == [0] and all(torch.equal(metric.weights, metrics[2].weights) for metric in metrics)


def test_mistakes_are_named(tmp_path):
    backbone, file = lpips_parts("alex", tmp_path)
    metric = plainnet.LPIPS("alex", file, backbone=backbone)
    x = torch.rand(2, 3, 40, 40)
    mistakes = {
        "lacks the linear layers": lambda: plainnet.LPIPS("vgg", file, backbone=backbone),
        "convolutions of vgg16": lambda: plainnet.LPIPS("vgg", lpips_parts("vgg", tmp_path)[1], backbone=backbone),
        "no file of LPIPS": lambda: plainnet.LPIPS("alex", "missing.pth", backbone=backbone),
        "larger white": lambda: plainnet.LPIPS("alex", file, backbone=backbone, value_range=(0, 1, 2)),
        r"in 0\.\.1 ": lambda: metric(2 * x - 1, 2 * x - 1),
        "at least 31 pixels": lambda: metric(x[..., :30], x[..., :30]),
        "must be alike": lambda: metric(x, x[..., :39]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(plainnet.PlainnetError, match=message):
            mistake()
