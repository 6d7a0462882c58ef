import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from samples import make_images, write_folders
from torch import nn

import plainnet
from plainnet.training.init import initialise, transfer
from plainnet.training.optim import PaperSGD, rate_factor
from plainnet.training.recipes import ALEXNET_PAPER
from plainnet.training.run_folder import Epoch

train = partial(plainnet.train, device="cpu", quiet=True)


def test_the_update_rule_worked_by_hand():
    weight = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    optimiser = PaperSGD([weight], 0.01, 0.9, 0.0005)
    weight.grad = torch.tensor(3.0, dtype=torch.float64)
    optimiser.step()  # v = -0.0005 * 0.01 * 2 - 0.01 * 3 = -0.03001
    assert weight.item() == pytest.approx(1.96999, abs=1e-12)
    optimiser.param_groups[0]["lr"] = 0.001
    optimiser.step()  # v = 0.9 * -0.03001 - 0.0005 * 0.001 * 1.96999 - 0.001 * 3 = -0.030009984995
    assert weight.item() == pytest.approx(1.939980015005, abs=1e-12)


def test_the_rate_is_divided_by_ten_when_validation_stalls_three_times_at_most():
    accuracies = [0.1, 0.2, 0.2, 0.1, 0.3] + [0.3] * 15
    recipe = replace(ALEXNET_PAPER, epochs=20)
    same = {"epoch": 0, "learning_rate": 0, "train_loss": 1, "train_metric": 0, "validation_loss": 1, "seconds": 0}
    history = [Epoch(validation_metric=top1, **same) for top1 in accuracies]
    factors = [rate_factor(recipe, epoch, 20, history[:epoch]) for epoch in range(20)]
    assert factors == pytest.approx([1] * 8 + [0.1] * 3 + [0.01] * 3 + [0.001] * 6)


def test_alexnets_initialisation():
    net = plainnet.build("alexnet_2012", classes=10, dense=[64, 64])
    initialise(net, "alexnet", torch.empty(0))
    layers = {**net.layers(nn.Conv2d), **net.layers(nn.Linear)}
    assert all(layer.weight.std().item() == pytest.approx(0.01, rel=0.1) for layer in layers.values())
    assert [name for name, layer in layers.items() if layer.bias.all()] == ["conv2", "conv4", "conv5", "fc6", "fc7"]


def test_a_paper_run_records_its_pixel_scale_crops_and_options(photos):
    model = train(photos, arch="vgg11", recipe="paper", epochs=1, scale=(80, 120), size=70, width=0.125, dense=[8])
    loaded = plainnet.load(model.run)
    settings = json.loads((model.run / "settings.json").read_text())
    assert (loaded.preprocessing.scales, loaded.preprocessing.std) == ((80, 120), (1 / 255,) * 3)
    assert loaded.options.given() == {"size": 70, "width": 0.125, "dense": (8,)}
    assert settings["recipe"]["augmentation"]["mirror"] == "random"


def test_even_the_papers_recipe_never_mirrors_digits(tmp_path):
    model = train(write_folders(tmp_path / "data", *make_images(12), "012"), recipe="paper", epochs=1, width=0.125)
    assert json.loads((model.run / "settings.json").read_text())["recipe"]["augmentation"]["mirror"] == "never"


@pytest.fixture(scope="module")
def shallow(photos, tmp_path_factory):
    return train(
        photos, arch="vgg11_cifar", batch_norm=False, width=0.25, dense=[8], epochs=3, out=tmp_path_factory.mktemp("a")
    )


def test_a_deeper_vgg_takes_the_first_four_convolutions_and_the_dense_layers(shallow):
    net = plainnet.build("vgg16_cifar", 3, **shallow.options.given())
    transfer(shallow, net, shallow.classes, ALEXNET_PAPER.copied_convs)
    layers = {**shallow.net.layers(nn.Conv2d), **shallow.net.layers(nn.Linear)}
    copied = [name for name, layer in layers.items() if torch.equal(layer.weight, net.layer(name).weight)]
    assert copied == ["conv1_1", "conv2_1", "conv3_1", "conv3_2", "fc6", "fc7"]


def test_otherwise_the_deeper_vgg_starts_as_the_same_function(shallow):
    net = plainnet.build("vgg19_cifar", 3, **shallow.options.given()).eval()
    x = torch.randn(2, 3, 32, 32)
    transfer(shallow, net, shallow.classes[::-1], None)
    torch.testing.assert_close(net(x), shallow.net(x).flip(1))


def test_training_from_weights_keeps_them_and_their_preprocessing(shallow, photos):
    model = train(photos, weights=shallow.run, arch="vgg13_cifar", epochs=1)
    assert (model.preprocessing, model.result.top1) == (shallow.preprocessing, 1.0)
    torch.testing.assert_close(
        model.net.layer("conv3_2").weight, shallow.net.layer("conv3_2").weight, atol=1e-3, rtol=0
    )
    with pytest.raises(plainnet.PlainnetError, match="do not fit vgg11_cifar at conv1_2"):
        train(photos, weights=model.run, arch="vgg11_cifar")


def test_what_the_starting_weights_trained_on_is_never_held_out(shallow, photos):
    model = train(photos, weights=shallow.run, epochs=1, seed=5)
    before, after = (json.loads((each.run / "splits.json").read_text())["rows"] for each in (shallow, model))
    assert len(after["test"]) == 12 and set(before["train"]).isdisjoint(after["test"] + after["validation"])
