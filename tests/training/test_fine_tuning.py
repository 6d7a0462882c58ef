import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import COLOURS, make_images, untrained_model, write_folders

import plainnet
from plainnet.data.known import imagenet_classes
from plainnet.tasks import CrossEntropy
from plainnet.training.train import Trainer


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


def changed_layers(model, start):
    layers = model.net.weighted_layers().items()
    return [name for name, layer in layers if not torch.equal(layer.weight, start.net.layer(name).weight)]


@pytest.mark.parametrize(
    ("settings", "first", "count"),
    [({}, "conv4_1", 7), ({"head_only": True}, "fc8", 1), ({"train_from": "conv5_3"}, "conv5_3", 2)],
)
def test_large_images_fine_tune_public_weights(public, large, capsys, settings, first, count):
    model = plainnet.train(large, **settings)
    changed = changed_layers(model, public)
    assert (public.asked, changed[0], len(changed), model.result.top1) == (["vgg16"], first, count, 1)
    assert "vgg16 from the weights vgg16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("side", "classes", "size"), [(32, COLOURS, 32), (64, COLOURS, 64), (80, list(imagenet_classes()), 64)]
)
def test_small_images_and_imagenets_own_train_from_scratch(public, tmp_path, side, classes, size):
    model = plainnet.train(write_folders(tmp_path / "data", *make_images(9, side=side), classes), epochs=1)
    assert (public.asked, model.architecture, model.preprocessing.size) == ([], "vgg11_cifar", size)
    assert ("tench" in model.classes) == (model.wnids is not None) == (side == 80)


@pytest.mark.parametrize("stop", [0, 1])
def test_fine_tuning_resumes_to_the_same_file(trained, large, monkeypatch, stop):
    start = untrained_model("vgg11_bn", size=72, width=0.125, dense=(32,))
    start.provenance = trained.provenance
    start.save("start.safetensors")
    whole = plainnet.train(large, weights="start.safetensors", epochs=2, out="whole")
    assert torch.equal(whole.net.layer("bn1_1").running_mean, start.net.layer("bn1_1").running_mean)

    def interrupted(self, advance, run_epoch=Trainer.run_epoch):
        if len(self.history) == stop:
            raise KeyboardInterrupt
        return run_epoch(self, advance)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Trainer, "run_epoch", interrupted)
        plainnet.train(large, weights="start.safetensors", epochs=2, out="broken")
    if stop:
        Path("start.safetensors").unlink()
    plainnet.resume("broken")
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_rare_class_is_learnt_and_counted(tmp_path):
    """The classes overlap in brightness, so the most accurate rule would hardly ever name the rare one."""
    random = np.random.default_rng(0)
    for split, counts in (("train", (570, 30)), ("test", (190, 100))):
        labels = np.repeat([0, 1], counts)
        brightness = random.normal(110 + 36 * labels, 18)[:, None, None, None]
        images = (brightness + random.normal(0, 0.4, (len(labels), 4, 4, 3))).round().clip(0, 255).astype(np.uint8)
        write_folders(tmp_path / "data" / split, images, labels)
    balanced, plain = (plainnet.train("data", epochs=2, width=0.125, balance=choice) for choice in (None, False))
    assert json.loads((balanced.run / "settings.json").read_text())["recipe"]["balanced"]
    assert balanced.result.balanced_top1 > max(0.75, plain.result.balanced_top1 + 0.05)


def test_the_loss_of_even_classes_is_pytorchs():
    logits = torch.randn(12, 3)
    labels = torch.arange(12) % 3
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2)
    for balanced in (False, True):
        torch.testing.assert_close(CrossEntropy(labels, 3, balanced, logits.device)(logits, labels, 0.2), expected)
