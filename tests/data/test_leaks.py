"""Nothing that the model has seen, in any guise, is among the images that score it."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from samples import make_images, untrained_model, write_folders

import plainnet
from plainnet.data import copies
from plainnet.data.known import imagenet_classes


def scene(random, side=96):
    """Blobs and finer grain, as in a photo."""
    layers = [Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 12)]
    return Image.blend(*(layer.resize((side, side), Image.Resampling.BICUBIC) for layer in layers), 0.4)


def resaved(image):
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return Image.open(file)


CHANGES = [
    resaved,
    lambda image: image.resize((61, 70)),
    lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: image.crop((9, 0, 96, 87)),
    lambda image: ImageEnhance.Brightness(image).enhance(1.3),
]


@settings(max_examples=4)
@given(seed=st.integers(0, 999), is_exhaustive=st.booleans())
def test_copies_are_joined_and_strangers_are_not(seed, is_exhaustive):
    random = np.random.default_rng(seed)
    originals = [scene(random) for _ in range(150)]
    images = originals + [change(image) for image in originals[:20] for change in CHANGES]
    with pytest.MonkeyPatch.context() as patch:
        if not is_exhaustive:
            patch.setattr(copies, "_FREE_COMPARISONS", 0)
            patch.setattr(copies, "_LEAF", 100)
        links = copies.find_copies(np.stack(list(map(copies.thumbnail, images))), np.zeros(len(images), bool))
    owners = copies.components(len(images), links)
    assert len(set(owners[:150])) == 150 and np.mean(owners[150:] == owners[:20].repeat(len(CHANGES))) >= 0.98


def stems(model):
    rows = (model.run / "report.predictions.csv").read_text().splitlines()[1:]
    return [Path(row.partition(",")[0]).stem for row in rows]


def test_random_labels_on_copies_score_at_chance():
    random = np.random.default_rng(0)
    for number in range(100):
        image = scene(random)
        (folder := Path("data", "abcd"[number % 4])).mkdir(parents=True, exist_ok=True)
        for index, change in enumerate([resaved, CHANGES[1], CHANGES[5]]):
            change(image).save(folder / f"{number}.{index}.png")
    options = {"arch": "vgg11_cifar", "width": 0.25, "epochs": 6, "quiet": True}
    assert (
        plainnet.train("data", **options).result.top1
        < 0.5
        < 0.7
        < plainnet.train("data", group="none", **options).result.top1
    )


def study(folder, patients, seed, split=lambda row: ""):
    images, labels = make_images(3 * len(patients), seed)
    write_folders(Path(folder), images, labels, ["images"] * 3)
    rows = [f"{row:03},{'rgb'[label]},P{patients[row // 3]},{split(row)}" for row, label in enumerate(labels)]
    Path(folder, "labels.csv").write_text("\n".join(["id,label,patient,split", *rows]))
    return folder


def test_a_model_knows_its_training_patients_in_other_data():
    model = plainnet.train(study("first", range(10), 0), epochs=1, width=0.125)
    tested = {int(stem) // 3 for stem in stems(model)}
    assert len(tested) == 2
    later = study("later", range(20), 1)
    assert plainnet.evaluate(model, later)["images"] == 3 * (20 - 7)
    assert plainnet.evaluate(model, later, group="none")["images"] == 3 * 20


def test_the_groups_of_a_declared_test_split_leave_training(capsys):
    data = study("data", [0, 1, 2, 3, 4, 0], 0, lambda row: "test" if row >= 15 else "train")
    model = plainnet.train(data, epochs=1, width=0.125, validation=0)
    assert json.loads((model.run / "splits.json").read_text())["rows"]["train"] == list(range(3, 15))
    assert "Left out of train: 3 copies or group mates" in capsys.readouterr().err


def test_what_is_wrong_is_found_and_names_stay_text(command):
    random = np.random.default_rng(0)
    for row in range(60):
        (folder := Path("data", ["&lt;b", "=1+1"][row % 2])).mkdir(parents=True, exist_ok=True)
        scene(random, 40 + 8 * (row % 2)).save(folder / f"{row}.{['png', 'jpg'][row % 2]}")
    Path("data/=1+1/broken.png").write_bytes(b"\x89PNG")
    Image.new("RGB", (40, 40)).save("data/=1+1/blank.png")
    scene(random, 400).save("data/=1+1/large.png")
    Image.fromarray(plainnet.read_image("data/&lt;b/0.png")[:, ::-1]).save("data/=1+1/mirrored.png")
    code, out, _ = command("inspect", "data", "--json")
    found = json.loads(out)
    assert (code, found["images"], found["groups"], found["splits"]) == (0, 63, 62, {})
    assert sorted((each["kind"], each["count"]) for each in found["findings"]) == [
        *[("blank", 1), ("conflicting labels", 2), ("copies", 2), ("odd size", 1)],
        *[("shortcut", 0), ("shortcut", 0), ("unreadable", 1)],
    ]
    assert "<h3>&amp;lt;b (30)</h3>" in Path("data.inspect.html").read_text("utf-8")
    assert "Image size alone predicts" in command("train", "data", "--epochs", 1, "--width", 0.125)[2]


def test_imagenets_classes_by_index_and_by_wnid_with_a_name():
    model = untrained_model("vgg11_cifar", list(imagenet_classes().values()))
    model.wnids = list(imagenet_classes())
    assert model.indices(["0", "999", "n02085620-Chihuahua", "Tiger Cat"]) == [0, 999, 151, 282]
    with pytest.raises(plainnet.PlainnetError, match="class '1'"):
        model.indices(["1", "1000"])
