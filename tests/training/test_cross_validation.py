"""One pass under the pooled head, and folds for any recipe."""

import csv
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import make_images, read_data, skip_unless_it_can_export, write_folders

import plainnet
from plainnet import PlainnetError
from plainnet.data.splits import make_folds
from plainnet.tasks import TASKS
from plainnet.training import one_pass
from plainnet.training.ridge import Ridge
from plainnet.training.train import Trainer


def table_of(model):
    return list(csv.DictReader((model.run / "report.predictions.csv").read_text("utf-8").splitlines()))


def by_patient(root, images, labels):
    """Each patient has three images, of one class."""
    patients = np.arange(len(labels)) // 9 * 3 + labels
    return write_folders(root, images, patients, [f"class{each % 3}/patient{each}" for each in range(len(labels))])


def test_every_image_is_scored_out_of_fold_and_evaluate_says_the_same(public):
    data = by_patient(Path("data"), *make_images(54, side=80))
    model = plainnet.train(data)
    rows = table_of(model)
    assert (model.result.split, model.result.images, model.result.groups) == ("cross-validation", 54, 18)
    assert len({(row["group"], row["fold"]) for row in rows}) == 18 and {row["fold"] for row in rows} == set("12345")
    assert all(row["group"] in row["path"] for row in rows) and len(model.result.by_group) == 18
    assert plainnet.inspect(data)["train_would_use"] == {"cross-validation": 54}
    shutil.copy(model.run / "model.safetensors", "alone.safetensors")
    saved = json.loads((model.run / "result.json").read_text())
    assert plainnet.evaluate("alone.safetensors", data).items() <= saved.items()
    write_folders(data, *make_images(1, seed=9, side=80), ["class0/patient99"])
    assert [plainnet.evaluate(model, data, split=name)["images"] for name in (None, "unused")] == [54, 1]
    with pytest.raises(PlainnetError, match="part the group"):
        plainnet.evaluate(model, data, group_pattern=r"(\d)\.png")
    edited = plainnet.load(model.run)
    edited.net.features[4] = torch.nn.AvgPool2d(2)
    assert "unfamiliar" not in edited.predict(data)[0]
    with torch.no_grad():
        model.net.head().weight.neg_()
    assert plainnet.evaluate(model, data)["images"] == 1  # its folds no longer speak for it


def test_a_folds_own_labels_have_no_part_in_its_outputs():
    features = torch.randn(60, 20)
    labels = torch.arange(60) % 3
    features[:, :3] += 2 * torch.eye(3)[labels]
    held = np.arange(12)
    loss = TASKS["classes"].Loss(labels, 3, False, torch.device("cpu"))

    def logits(labels):
        ridge = Ridge(features.clone(), [], labels, loss, np.arange(60), labels.numpy())
        return ridge.logits(ridge.fit(held), held)

    swapped = torch.cat([labels[:12].roll(1), labels[12:]])
    torch.testing.assert_close(logits(swapped), logits(labels), atol=1e-3, rtol=1e-3)
    assert (logits(labels).argmax(1) == labels[:12]).float().mean() > 0.6


@pytest.mark.parametrize("images", [15, 90])
def test_the_written_head_gives_the_fitted_logits(images):
    features = 5 + torch.randn(images, 40)
    labels = torch.arange(images) % 3
    loss = TASKS["classes"].Loss(labels, 3, True, torch.device("cpu"))
    ridge = Ridge(features.clone(), [], labels, loss, np.arange(images), labels.numpy())
    ridge.write(coefficients := ridge.fit(), head := torch.nn.Linear(40, 3))
    torch.testing.assert_close(head(features), ridge.logits(coefficients, np.arange(images)), atol=1e-3, rtol=1e-3)


def test_shuffled_labels_score_at_chance(public):
    images, labels = make_images(150, side=72)
    result = plainnet.train((images, np.random.default_rng(0).permutation(labels))).result
    assert result.top1_interval[0] < 1 / 3 < result.top1_interval[1] and result.auc_interval[0] < 0.5


def test_swapped_labels_are_the_first_suspects_and_blank_frames_are_unfamiliar(public, command):
    images, labels = make_images(60, side=80)
    labels[:2] = labels[1::-1]
    model = plainnet.train(write_folders(Path("data"), images, labels))
    assert {Path(each["path"]).name for each in model.result.suspects} == {"000.png", "001.png"}
    new = [*make_images(60, seed=1, side=80)[0], np.zeros((80, 80, 3), np.uint8)]
    *others, blank = (each["unfamiliar"] for each in model.predict(new))
    assert blank and sum(others) <= 3
    probabilities = model.probabilities(new)
    assert [model.classes[index] for index in probabilities.argmax(1)[:3]] == ["red", "green", "blue"]
    write_folders(Path("new"), new[-1:], [0])
    assert "unlike the training images" in command("predict", model.run, "new")[1]
    command("predict", model.run, "new", "--probabilities", "--out", "all.csv")
    (row,) = csv.DictReader(Path("all.csv").read_text().splitlines())
    assert [float(row[f"p({name})"]) for name in model.classes] == pytest.approx(probabilities[-1], abs=1e-4)


@pytest.mark.parametrize("use", ["export", "the rest"])
def test_the_pooled_model_is_a_plain_module(public, large, use):
    skip_unless_it_can_export(use)
    model = plainnet.load(plainnet.train(large).run)
    if use == "export":
        assert plainnet.export(model, "net.onnx") < 1e-4
        return
    net = plainnet.build("vgg16", 3, width=0.125, head="pooled").eval()
    net.load_state_dict(model.net.state_dict())
    x = torch.randn(2, 3, 72, 90, requires_grad=True)
    ours, theirs = (
        (y := each(x), *torch.autograd.grad(y.square().sum(), x)) for each in (plainnet.accelerate(net), net)
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() < 1e-2 * expected.norm()
    photo = large / "red" / "000.png"
    features = torch.from_numpy(model.features(photo, "pooled")["pooled"])
    assert net.head()(features).softmax(1).detach().numpy() == pytest.approx(model.probabilities(photo), abs=1e-4)
    explanations = plainnet.explain(model, large / "red", layer="relu3_3")
    assert len(explanations) == 10 and explanations[0].heat.max() == 1 and explanations[0]._repr_png_()[1:4] == b"PNG"
    new = write_folders(Path("new"), *make_images(9, seed=4, side=80))
    assert plainnet.evaluate(model, new, protocol="dense", scales=[72, 96])["top1"] == 1


def test_a_stopped_pass_goes_on_from_its_features(public, large, monkeypatch, capsys):
    monkeypatch.setattr("plainnet.model.infer._MOST_IMAGES_PER_BATCH", 8)
    whole = plainnet.train(large, out="whole")
    infer = one_pass.infer

    def interrupted(*arguments):
        for batch in infer(*arguments):
            signal.raise_signal(signal.SIGINT)
            yield batch

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(one_pass, "infer", interrupted)
        plainnet.train(large, out="broken")
    assert plainnet.resume("broken").result == whole.result and "Resuming after 8 images" in capsys.readouterr().err
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert not Path("broken/features.safetensors").exists()


def test_any_recipe_takes_folds_and_resumes_among_them(photos, monkeypatch):
    request = {"folds": 3, "epochs": 2, "width": 0.125, "quiet": True}
    whole = plainnet.train(photos, out="whole", **request)
    epochs = []

    def counted(self, advance, run_epoch=Trainer.run_epoch):
        epochs.append(len(self.images["train"]))
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return run_epoch(self, advance)

    monkeypatch.setattr(Trainer, "run_epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        plainnet.train(photos, out="broken", **request)
    assert plainnet.resume("broken").result == whole.result and epochs[7:] == [60] * 2
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert whole.result.images == 60 and not Path("broken/folds").exists()


def test_the_split_seed_alone_decides_the_folds_and_a_paired_test_compares_them(public, large, command):
    first, reseeded, redrawn = (
        plainnet.train(large, seed=seed, split_seed=own) for seed, own in ((0, 5), (1, 5), (0, 6))
    )
    copied = plainnet.train(large, split=redrawn.run, head="dense", head_only=True)
    folds = [[row["fold"] for row in table_of(model)] for model in (first, reseeded, redrawn, copied)]
    assert folds[0] == folds[1] != folds[2] == folds[3]
    weak = plainnet.train(
        large, arch="vgg11_cifar", width=0.125, recipe="classic", epochs=1, learning_rate=1e-9, folds=2
    )
    test = json.loads(command("evaluate", first.run, "--data", large, "--against", weak.run, "--json")[1])["against"]
    assert test["difference"] == pytest.approx(first.result.top1 - weak.result.top1) and test["p_value"] < 0.001
    assert "p = 1" in command("evaluate", first.run, "--data", large, "--against", reseeded.run)[1]
    held = plainnet.train(large, test=0.3)
    assert (held.result.split, plainnet.evaluate(first, large, against=held)["images"]) == ("test", 9)


def test_a_class_of_one_image_is_trained_on_and_said_to_be_unscored(capsys):
    images, labels = make_images(21)
    labels[:20] %= 2
    dataset = read_data((images, labels))
    assert (make_folds(dataset, np.arange(21), 5, seed=0) < 0).tolist() == [False] * 20 + [True]
    assert "are not scored: 2" in capsys.readouterr().err


def test_fine_tuning_is_suggested_only_with_enough_images(public, monkeypatch, capsys):
    monkeypatch.setattr("plainnet.training.progress._IMAGES_FOR_EACH_OUTPUT", 1)
    monkeypatch.setattr("plainnet.training.progress._IMAGES_TO_FINE_TUNE", 20)
    for count in (18, 21):
        plainnet.train((make_images(count, side=72)[0], np.arange(count) % 2))
        assert ("--fine-tune is likely" in capsys.readouterr().err) == (count > 20)
