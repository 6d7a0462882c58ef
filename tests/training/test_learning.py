"""Every network learns with the default recipe, and one that does not says so."""

import csv

import numpy as np
import pytest
import torch
from samples import write_folders
from sklearn.datasets import load_sample_images

import plainnet
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.training import setup

CLASSES = ("a", "b", "c", "d")


@pytest.fixture(scope="module")
def real_images(tmp_path_factory):
    """Eight pieces of scikit-learn's two photos, labelled so that neither photo nor place gives the class away."""
    pieces = [
        photo[y : y + 200, x : x + 200] for photo in load_sample_images().images for y in (0, 220) for x in (120, 320)
    ]
    root = tmp_path_factory.mktemp("real")
    for split in ("train", "test"):
        write_folders(root / split, pieces, np.array([0, 1, 2, 3, 2, 3, 0, 1]), CLASSES)
    return root


@pytest.fixture(autouse=True)
def no_checkpoints(monkeypatch):
    monkeypatch.setattr("plainnet.training.run_folder.RunFolder.write_checkpoint", lambda *arguments: None)


def train(data, **settings):
    return plainnet.train(data, validation=0, device="cpu", quiet=True, **settings)


def losses(model):
    return [float(row["train_loss"]) for row in csv.DictReader((model.run / "history.csv").read_text().splitlines())]


def assert_overfits(model):
    """Guessing has a loss of 1.39, and label smoothing allows no less than 0.59."""
    assert np.mean(losses(model)[-5:]) < 1.0 and model.result.top1 >= 7 / 8


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_overfits_a_few_real_images(real_images, name):
    smaller = {"size": 67 if "alexnet" in name else 32, "dense": [128, 128]} if ARCHITECTURES[name].size > 32 else {}
    assert_overfits(train(real_images, arch=name, epochs=40, width=0.25, **smaller))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "tanh"},
        {"batch_norm": True},
        {"kernel": 7},
        {"lrn": True, "pooling": "overlapping"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["alexnet_cifar", "vgg16_cifar"])
def test_variations_learn_too(real_images, name, options):
    assert_overfits(train(real_images, arch=name, epochs=40, width=0.25, **options))


def test_so_does_a_sigmoid_in_the_end(real_images):
    """It saturates, as the AlexNet paper found."""
    assert_overfits(train(real_images, arch="alexnet_cifar", epochs=200, width=0.25, activation="sigmoid"))


def test_a_flat_loss_is_diagnosed(real_images, capsys):
    train(
        real_images, arch="vgg19_cifar", recipe="classic", epochs=4, width=0.125, batch_norm=False, activation="sigmoid"
    )
    message = capsys.readouterr().err
    assert message.count("not learning") == 1 and "1.386" in message and "--recipe tuned" in message


def test_a_batch_run_in_parts_gives_the_same_update(real_images, monkeypatch, kernels_at_any_size):
    settings = {"arch": "alexnet_cifar", "recipe": "classic", "epochs": 2, "dropout": 0, "width": 0.25}
    whole = train(real_images, **settings)
    monkeypatch.setattr(setup, "_ACTIVATION_BYTES_PER_PASS", 1_000_000)
    parts = train(real_images, **settings)
    assert '"images_per_pass": 3' in (parts.run / "settings.json").read_text()
    torch.testing.assert_close(parts.net.state_dict(), whole.net.state_dict())
    assert losses(parts) == pytest.approx(losses(whole), rel=1e-5)
