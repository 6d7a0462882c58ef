"""Checkpoints as training scripts and pruning tools write them, other conventions, and modules of one's own."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from float64_reference import randomise_norms, relative_error
from samples import hollow_state, make_images, untrained_model, write_folders, write_keras
from torch import nn
from torch.nn.utils import prune

import plainnet
from plainnet import PlainnetError

IMAGE = make_images(1)[0][0]


def small(**options):
    return randomise_norms(plainnet.build("vgg11_cifar", **{"width": 0.125, **options})).eval()


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def reopened(content, **options):
    torch.save(content, "theirs.pth")
    return plainnet.load("theirs.pth", **options)


def computes(model, net, shape=(3, 32, 32)):
    """Also once it is a model file."""
    x = torch.randn(2, *shape)
    model.save("ours.safetensors")
    return relative_error(plainnet.load("ours.safetensors").net(x), net.eval()(x)) < 1e-5


SAVERS = {
    "a NumPy score": lambda net: {"net": net.state_dict(), "acc": np.float64(0.9)},
    "Lightning": lambda net: {
        "state_dict": prefixed("model.", net.state_dict()) | {"criterion.weight": torch.ones(10)},
        "hyper_parameters": {"data": Path("data"), "args": argparse.Namespace(rate=0.1)},
        "optimizer_states": [torch.optim.Adam(net.parameters()).state_dict()],
    },
    "any prefix": lambda net: prefixed("student.backbone.module.", net.state_dict()),
    "averaged": lambda net: torch.optim.swa_utils.AveragedModel(net).state_dict(),
    "beside the epoch": lambda net: {**net.state_dict(), "epoch": 3},
}


@pytest.mark.parametrize("saver", SAVERS)
def test_what_training_scripts_save(saver):
    net = small()
    assert computes(reopened(SAVERS[saver](net)), net)


@pytest.mark.filterwarnings("ignore")
def test_timms_saver():
    utils = pytest.importorskip("timm.utils")
    net = small()
    optimiser = torch.optim.SGD(net.parameters())
    saver = utils.CheckpointSaver(net, optimiser, args=argparse.Namespace(model="vgg11"), checkpoint_dir=".")
    saver.save_checkpoint(0, metric=0.5)
    assert computes(plainnet.load("model_best.pth.tar"), net)


def test_of_several_networks_none_is_taken_in_silence(capsys):
    net = small()
    other = small()
    averaged = {"state_dict": net.state_dict(), "state_dict_ema": other.state_dict()}
    assert computes(reopened(averaged), net) and "--key state_dict_ema" in capsys.readouterr().err
    assert computes(reopened(averaged, key="state_dict_ema"), other)
    pair = prefixed("teacher.", net.state_dict()) | prefixed("student.", other.state_dict())
    with pytest.raises(PlainnetError, match="'teacher', 'student'"):
        reopened(pair)
    assert computes(reopened(pair, key="student"), other)


def test_pruning_masks_are_folded_in():
    net = small()
    for conv in net.layers(nn.Conv2d).values():
        prune.l1_unstructured(conv, "weight", 0.5)
    model = reopened(net.state_dict())
    assert computes(model, net) and (model.net.layer("conv2_1").weight == 0).float().mean() == 0.5


def test_slimmed_widths_and_one_input_channel():
    net = small(width=None, widths=(5, 9, 17, 3, 30, 11, 7, 21), in_channels=1)
    model = reopened(net.state_dict())
    assert computes(model, net, (1, 32, 32)) and model.predict(IMAGE)["top"]


def test_features_alone_give_features_and_no_classes():
    net = small()
    model = reopened(net.features.state_dict(), arch="vgg11_cifar")
    expected = net.features(model.inputs(torch.tensor(IMAGE[None])))
    assert relative_error(torch.tensor(model.features([IMAGE], "pool5")["pool5"]), expected) < 1e-5
    with pytest.raises(PlainnetError, match="only features"):
        model.predict(IMAGE)


def test_no_relu_is_put_where_the_keys_leave_no_room():
    net = small(dense=(8, 8))
    net.classifier.append(nn.Linear(10, 4))
    assert computes(reopened(net.state_dict()), net)


def test_one_output_is_a_sigmoid_or_a_measurement_as_the_user_says():
    state = hollow_state("vgg11_cifar") | {"classifier.weight": torch.zeros(1, 512)}
    state["classifier.bias"] = torch.tensor([-3.0])
    with pytest.raises(PlainnetError, match="one output"):
        reopened(state).predict(IMAGE)
    assert reopened(state, classes="no,yes").probabilities([IMAGE])[0, 1] == pytest.approx(0.0474, abs=1e-4)
    assert reopened(state, classes="age").task.name == "regression"


def test_numbered_classes_are_scored_only_in_a_known_order(tmp_path):
    names = list(map(str, range(12)))
    data = write_folders(tmp_path / "data", make_images(15)[0], [*range(12), 10, 10, 10], names)
    state = hollow_state("vgg11_cifar", classes=12) | {"classifier.bias": torch.eye(12)[2]}
    model = reopened({"state_dict": state, "class_to_idx": {name: i for i, name in enumerate(sorted(names))}})
    assert plainnet.evaluate(model, data, split="all")["top1"] == pytest.approx(4 / 15)
    reopened(state).save("open.safetensors")
    with pytest.raises(PlainnetError, match="does not say whether its outputs run"):
        plainnet.evaluate("open.safetensors", data, split="all")


def test_cifar_100_gets_its_own_mean_and_a_stated_one_comes_first():
    state = hollow_state("vgg11_cifar", classes=100)
    assert reopened(state).preprocessing.mean == (0.5071, 0.4865, 0.4409)
    assert reopened({"net": state, "mean": [0.1, 0.2, 0.3], "std": [0.5]}).preprocessing.mean == (0.1, 0.2, 0.3)


def test_the_authors_convention_of_blue_first_in_bytes():
    net = plainnet.build("vgg11", 3, width=0.125, dense=(8, 8)).eval()
    model = reopened(net.state_dict(), bgr=True)
    pixels = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
    theirs = (pixels.flip(3) - torch.tensor([103.939, 116.779, 123.68])).permute(0, 3, 1, 2)
    assert relative_error(model.net(model.inputs(pixels)), net(theirs)) < 1e-4


@pytest.mark.parametrize(
    "layout", ["{0}/{0}/{1}:0", "model_weights/{0}/{0}/{1}", "{0}/{0}_{1}_1:0", "layers/conv2d_{2}/vars/{1}"]
)
def test_keras_files(layout):
    pytest.importorskip("h5py")
    net = plainnet.build("vgg16", 3, width=0.125, dense=(8, 8))
    model = plainnet.load(write_keras("vgg.h5", net, layout))
    assert computes(model, net, (3, 224, 224)) and model.preprocessing.mean[0] == pytest.approx(123.68 / 255)


class Homemade(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        stages = [
            (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(4)) for a, b in ((3, 8), (8, 8))
        ]
        self.body = nn.Sequential(*stages[0], *stages[1])
        self.out = nn.Linear(32, 3)
        self.skips = skips

    def forward(self, x):
        return self.out(self.body(x).flatten(1)) + self.skips * x.mean((2, 3))


def test_a_module_of_ones_own_is_taken_only_if_it_computes_the_same(photos):
    net = Homemade()
    assert computes(plainnet.load(net), net)
    assert plainnet.PerceptualLoss(net, "relu2_1")(*torch.rand(2, 1, 3, 16, 16)) > 0
    assert plainnet.explain(net, IMAGE).heat.shape == (32, 32)
    assert plainnet.train(photos, weights=net, epochs=1, quiet=True).classes == ["blue", "green", "red"]
    with pytest.raises(PlainnetError, match="cannot stand for this Homemade"):
        plainnet.load(Homemade(skips=True))


def test_a_module_is_left_as_it_was():
    net = untrained_model("vgg11_cifar").net.train()
    model = plainnet.load(net)
    model.net.layer("conv1_1").weight.data.zero_()
    assert net.training and net.layer("conv1_1").weight.any() and not net.layer("bn1_1").running_mean.any()
