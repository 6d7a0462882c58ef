import json
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import COLOURS, make_images, untrained_model, write_folders

import plainnet
from plainnet.data.known import imagenet_classes
from plainnet.tasks.classes import CrossEntropy
from plainnet.training.train import Trainer


def changed_layers(model, start):
    layers = list(model.net.weighted_layers().items())[:-1]
    return [name for name, layer in layers if not torch.equal(layer.weight, start.net.layer(name).weight)]


@pytest.mark.parametrize(
    ("settings", "first", "count"),
    [
        ({"head": "dense"}, "conv4_1", 6),
        ({"head": "dense", "head_only": True}, None, 0),
        ({}, None, 0),
        ({"fine_tune": True}, "conv4_1", 6),
        ({"epochs": 2, "turns": True}, "conv4_1", 6),
        ({"train_from": "conv5_3"}, "conv5_3", 1),
        ({"train_from": "conv1_2", "epochs": 2}, "conv1_2", 12),
    ],
    ids=str,
)
def test_large_images_start_from_public_weights(public, large, capsys, settings, first, count):
    model = plainnet.train(large, **settings)
    changed = changed_layers(model, public)
    assert (public.asked, next(iter(changed), None), len(changed), model.result.top1) == (["vgg16"], first, count, 1)
    assert ("fc7" in model.net.weighted_layers()) == (settings.get("head") == "dense")
    assert model.result.split == ("test" if count else "cross-validation")
    assert "from the weights vgg16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("side", "classes", "size"), [(32, COLOURS, 32), (64, COLOURS, 64), (80, list(imagenet_classes()), 64)]
)
def test_small_images_and_imagenets_own_train_from_scratch(public, tmp_path, side, classes, size):
    model = plainnet.train(write_folders(tmp_path / "data", *make_images(9, side=side), classes), epochs=1)
    assert (public.asked, model.architecture, model.preprocessing.size) == ([], "vgg11_cifar", size)
    assert ("tench" in model.classes) == (model.wnids is not None) == (side == 80)


@pytest.mark.parametrize("stop", [0, 1])
@pytest.mark.parametrize("head", ["dense", "pooled"])
def test_fine_tuning_resumes_to_the_same_file(trained, large, monkeypatch, stop, head):
    start = untrained_model("vgg11_bn", size=72, width=0.125, dense=(32,))
    start.provenance = trained.provenance
    start.save("start.safetensors")
    whole = plainnet.train(large, weights="start.safetensors", head=head, mirror=True, epochs=2, out="whole")
    assert torch.equal(whole.net.layer("bn1_1").running_mean, start.net.layer("bn1_1").running_mean)

    def interrupted(self, advance, run_epoch=Trainer.run_epoch):
        if len(self.history) == stop:
            raise KeyboardInterrupt
        return run_epoch(self, advance)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Trainer, "run_epoch", interrupted)
        plainnet.train(large, weights="start.safetensors", head=head, mirror=True, epochs=2, out="broken")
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
