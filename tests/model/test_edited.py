"""The module is the truth: whatever is done to `model.net` is used, saved and exported, or else refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import make_images, untrained_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import plainnet
from plainnet import PlainnetError

IMAGES = make_images(3)[0]


def average_pools(net):
    for index, layer in enumerate(net.features):
        if isinstance(layer, nn.MaxPool2d):
            net.features[index] = nn.AvgPool2d(2)


def cut_filters(net):
    """As pruning tools do, without updating the layers' attributes."""
    conv, norm, following = map(net.layer, ("conv2_1", "bn2_1", "conv3_1"))
    for tensor in (*conv.parameters(), *norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data = tensor.data[:7]
    following.weight.data = following.weight.data[:, :7]


def grey_input(net):
    net.features[0] = nn.Conv2d(1, 16, 3, padding=2, dilation=2, bias=False)


def new_head(net):
    net.classifier = nn.Sequential(nn.Linear(128, 9), nn.BatchNorm1d(9), nn.LeakyReLU(0.2), nn.Linear(9, 3))


def tie_layers(net):
    net.layer("conv5_2").weight = net.layer("conv5_1").weight


def nest(net):
    net.features = nn.Sequential(net.features[:4], nn.Sequential(*net.features[4:]))


EDITS = {
    **{edit.__name__: edit for edit in (average_pools, cut_filters, grey_input, new_head, tie_layers, nest)},
    "insert": lambda net: net.features.insert(0, nn.Identity()),
    "delete": lambda net: net.features.__delitem__(1),
    "ceil_mode": lambda net: net.features.__setitem__(3, nn.MaxPool2d(3, 2, ceil_mode=True)),
    "mask": lambda net: prune.l1_unstructured(net.layer("conv3_1"), "weight", 0.5),
    "weight_norm": lambda net: parametrizations.weight_norm(net.layer("conv3_1")),
    "observer": lambda net: net.layer("pool1").register_forward_hook(lambda *_: None),
}


@pytest.fixture(params=EDITS)
def edited(request):
    model = untrained_model("vgg11_cifar")
    EDITS[request.param](model.net)
    model.net.eval()
    return model


def test_an_edit_is_saved_summarised_and_tapped_by_name(edited, command):
    edited.save("edited.safetensors")
    loaded = plainnet.load("edited.safetensors")
    torch.testing.assert_close(loaded.net(loaded.inputs(IMAGES)), edited.net(edited.inputs(IMAGES)))

    summary = json.loads(command("summary", "edited.safetensors", "--json")[1])
    assert summary["parameters"] == sum(parameter.numel() for parameter in loaded.net.parameters())
    shapes = {row["name"]: tuple(row["shape"]) for row in summary["layers"]}
    features = edited.features(IMAGES, list(shapes))
    assert {name: array.shape[1:] for name, array in features.items()} == shapes
    assert features["conv2_1"].min() < features["relu2_1"].min() == 0
    assert plainnet.explain(loaded, IMAGES[0]).layer == "relu4_2"


def test_an_edit_is_exported(edited):
    onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    plainnet.export(edited, "edited.onnx")
    images = IMAGES.transpose(0, 3, 1, 2).astype(np.float32) / 255
    (logits,) = onnxruntime.InferenceSession("edited.onnx").run(None, {"images": images})
    torch.testing.assert_close(torch.from_numpy(logits), edited.net(edited.inputs(IMAGES)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("edit", [cut_filters, grey_input, new_head], ids=lambda edit: edit.__name__)
def test_an_edited_network_trains_on(photos, edit):
    model = untrained_model("vgg11_cifar")
    edit(model.net)
    model.save("edited.safetensors")
    tuned = plainnet.train(photos, weights="edited.safetensors", epochs=1, quiet=True)
    assert tuned.net.describe() == model.net.describe()
    with pytest.raises(PlainnetError, match="edited by hand"):
        plainnet.train(photos, weights="edited.safetensors", width=1)


def test_widths_channels_and_average_pools_are_options(command, photos):
    flags = "--widths 8,8,16,16,16,16,24,32 --in-channels 1 --pooling average --epochs 1 --out run"
    assert command("train", photos, *flags.split())[0] == 0
    net = plainnet.load("run").net
    assert [conv.out_channels for conv in net.layers(nn.Conv2d).values()] == [8, 8, 16, 16, 16, 16, 24, 32]
    assert net.layer("conv1_1").in_channels == 1 and isinstance(net.layer("pool3"), nn.AvgPool2d)
    assert plainnet.build("alexnet", in_channels=5)(torch.ones(1, 5, 64, 64)).shape == (1, 1000)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda net: setattr(net, "classifier", nn.Linear(128, 5)), "5 outputs, but 3 class names"),
        (lambda net: net.features.__setitem__(2, nn.GELU()), "features.2 is a GELU"),
        (lambda net: net.features.__setitem__(4, nn.Conv2d(9, 32, 3, padding=1)), "conv2_1 takes 9 inputs"),
        (lambda net: setattr(net.features[0], "padding_mode", "reflect"), "padding_mode='reflect'"),
        (lambda net: net.layer("pool1").register_forward_hook(lambda *call: 9 * call[2]), "no file can hold code"),
    ],
)
def test_an_edit_that_no_file_can_hold_is_refused_before_anything_is_written(edit, message):
    model = untrained_model("vgg11_cifar")
    edit(model.net)
    with pytest.raises(PlainnetError, match=message):
        model.save("edited.safetensors")
    assert not list(Path().iterdir())
