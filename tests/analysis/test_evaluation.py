import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from samples import make_images, write_cifar_binary, write_folders

import plainnet
from plainnet.tasks.classes import CrossEntropy


def test_on_its_own_data_only_the_held_out_part_is_scored(trained, photos):
    expected = {"split": "test", "images": 12, "top1": trained.result.top1, "top5": 1.0}
    assert plainnet.evaluate(trained.run, photos).items() >= expected.items()
    assert plainnet.evaluate(trained, shutil.make_archive("moved", "zip", photos)).items() >= expected.items()
    counts = [plainnet.evaluate(trained, photos, split=split)["images"] for split in ("train", "val", "all")]
    assert counts == [43, 5, 60]


def test_training_images_are_known_again_among_new_ones(trained, photos, tmp_path):
    shutil.copytree(photos, "grown")
    write_folders(tmp_path / "grown", *make_images(6, seed=3), classes=["red/new", "green/new", "blue/new"])
    assert [plainnet.evaluate(trained, "grown", split=split)["images"] for split in (None, "unused")] == [12, 6]


def test_new_data_is_scored_whole_and_nothing_is_dropped(trained, tmp_path):
    score = plainnet.evaluate(trained, write_folders(tmp_path, *make_images(251, seed=4)))
    assert (score["split"], score["images"], score["top1"]) == ("all", 251, 1.0)


def test_classes_are_matched_by_name(trained, tmp_path):
    other_order = write_cifar_binary(tmp_path / "cifar", make_images(3, seed=1), make_images(8, seed=2))
    assert plainnet.evaluate(trained, other_order).items() >= {"split": "test", "images": 8, "top1": 1.0}.items()
    swapped = write_folders(tmp_path / "swapped", *make_images(6, seed=1), classes=["red", "blue", "green"])
    assert plainnet.evaluate(trained, swapped)["top1"] == pytest.approx(1 / 3)
    with pytest.raises(plainnet.PlainnetError, match="class 'teal'"):
        plainnet.evaluate(trained, write_folders(tmp_path / "new", *make_images(3, seed=1), ["red", "green", "teal"]))


def test_training_images_are_known_in_another_format_and_in_a_test_folder(trained, photos, capsys):
    for file in photos.glob("*/*.png"):
        Path("resaved/test", file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(plainnet.read_image(file)).save(f"resaved/test/{file.parent.name}/{file.stem}.bmp")
    assert plainnet.evaluate(trained, "resaved")["images"] == 17
    assert "trained on 43 of the test images" in capsys.readouterr().err


def test_a_model_remembers_what_its_starting_weights_trained_on(trained, photos, tmp_path):
    tuned = plainnet.train(write_folders(tmp_path / "new", *make_images(12, seed=8)), weights=trained.run, epochs=1)
    assert plainnet.evaluate(tuned, photos)["images"] == 17


def test_a_class_missing_from_one_split_shifts_no_label(tmp_path):
    images, labels = make_images(12, seed=1)
    write_folders(tmp_path / "data" / "train", *make_images(30))
    write_folders(tmp_path / "data" / "test", images[labels != 2], labels[labels != 2])  # blue sorts first
    model = plainnet.train("data", epochs=3)
    assert model.result.top1 == plainnet.evaluate(model, "data/test")["top1"] == 1
    Path("data/test/red").rename("data/test/rose").rename("data/test/Red")  # Wine ignores a change of case alone
    assert plainnet.evaluate(model, "data/test")["top1"] == 1
    Path("data/test/Red").rename("data/test/rose")
    with pytest.raises(plainnet.PlainnetError, match="'rose' is in the test split but has no training images"):
        plainnet.train("data")


def fit_temperature(logits, labels):
    return CrossEntropy(labels, logits.shape[1], False, logits.device).fit_temperature(logits, labels)


def test_calibration_finds_the_temperature():
    logits = 3 * torch.randn(5000, 10)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits * 0.4, labels) == pytest.approx(0.4, rel=0.05)


def test_a_few_right_answers_do_not_mean_certainty():
    logits = torch.eye(2).repeat(4, 1)
    assert (logits / fit_temperature(logits, logits.argmax(1))).softmax(1).max() == pytest.approx(0.95)


def test_images_that_a_run_did_not_use_are_not_its_test_images(photos):
    model = plainnet.train(photos, train_images=9, epochs=1, width=0.125, quiet=True)
    assert plainnet.evaluate(model, photos)["images"] == model.result.images == 12
