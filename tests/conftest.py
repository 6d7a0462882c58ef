import os
import sys
from copy import deepcopy

import hypothesis
import pytest
import torch
from float64_reference import USUAL_EXAMPLES
from samples import make_images, untrained_model, write_folders

import plainnet
from plainnet.cli import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=USUAL_EXAMPLES
)
hypothesis.settings.register_profile("emulated", hypothesis.settings.get_profile("seeded"), max_examples=9)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders with no splits: 20 images each of red, green and blue."""
    return write_folders(tmp_path_factory.mktemp("photos"), *make_images(60))


@pytest.fixture(scope="session")
def trained(photos, tmp_path_factory):
    return plainnet.train(photos, epochs=3, out=tmp_path_factory.mktemp("runs") / "colours", device="cpu", quiet=True)


@pytest.fixture
def public(monkeypatch):
    """A small stand-in for the public VGG16."""
    model = untrained_model("vgg16", ["a", "b"], size=72, width=0.125, dense=(32, 32))
    asked = []
    monkeypatch.setattr("plainnet.training.setup.load_public", lambda name: asked.append(name) or deepcopy(model))
    model.asked = asked
    return model


@pytest.fixture
def large(tmp_path):
    return write_folders(tmp_path / "large", *make_images(30, side=80))


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["plainnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def kernels_at_any_size(request, monkeypatch):
    """Tests' inputs are mostly too small to gain, and would be left to PyTorch."""
    if not request.node.get_closest_marker("by_size"):
        monkeypatch.setattr("plainnet.engine.worth.gains", lambda *_: True)
        monkeypatch.setattr("plainnet.engine.worth.dense_gains", lambda x, weight, _: weight.numel() >= 1 << 20)
        monkeypatch.setattr("plainnet.engine.worth.FEWEST_DENSE_WEIGHTS", 1 << 20)
