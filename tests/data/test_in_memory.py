from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import COLOURS, make_images, read_data, write_folders

import plainnet
from plainnet import PlainnetError

IMAGES, LABELS = make_images(30)
NAMES = [COLOURS[label] for label in LABELS]
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255


class Named(torch.utils.data.Dataset):
    classes = COLOURS

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, row):
        return TENSORS[row], int(LABELS[row])


def frame(images):
    pandas = pytest.importorskip("pandas", reason="pandas is not installed")
    return pandas.DataFrame({"picture": images, "colour": NAMES})


def files():
    write_folders(Path("all"), IMAGES, LABELS, ["images"] * 3)
    return sorted(map(str, Path("all").glob("*/*")))


def npz():
    np.savez("data.npz", x=IMAGES, y=NAMES)
    return "data.npz"


FORMS = {
    "arrays": lambda: (IMAGES, NAMES),
    "colours first": lambda: (IMAGES.transpose(0, 3, 1, 2), np.array(NAMES)),
    "tensors": lambda: (TENSORS, NAMES),
    "pairs": lambda: [(Image.fromarray(image), name) for image, name in zip(IMAGES, NAMES, strict=True)],
    "paths": lambda: (files(), NAMES),
    "a Dataset": Named,
    "a DataFrame of images": lambda: frame(list(IMAGES)),
    "a DataFrame of paths": lambda: frame(files()),
    "an .npz file": npz,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data_and_predictions(trained, form):
    dataset = read_data(data := FORMS[form]())
    assert [dataset.classes[label] for label in dataset.labels] == NAMES
    assert np.array_equal([plainnet.read_image(image) for image in dataset.images], IMAGES)
    assert [prediction["top"][0]["label"] for prediction in trained.predict(data)] == NAMES
    assert np.array_equal(trained.features(data, "fc6")["fc6"], trained.features(IMAGES, "fc6")["fc6"])


def test_a_run_on_arrays_asks_for_them_again(monkeypatch):
    data = TENSORS, torch.from_numpy(LABELS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("plainnet.training.train.Trainer.validate", lambda trainer: 1 / 0)
        plainnet.train(data, epochs=3, width=0.25, out="run")
    with pytest.raises(PlainnetError, match="was in memory"):
        plainnet.resume("run")
    model = plainnet.resume("run", data=data)
    assert model.classes == ["0", "1", "2"] and plainnet.evaluate(model, data)["images"] == model.result.images == 6


def test_medmnist_keeps_its_splits_and_its_task():
    parts = {"train": slice(20), "val": slice(20, 24), "test": slice(24, 30)}
    for labels, task in (
        (LABELS[:, None], "classes"),
        (np.stack([LABELS > 0, LABELS < 2], 1).astype("u1"), "multilabel"),
    ):
        arrays = {
            f"{s}_{kind}": own[rows]
            for s, rows in parts.items()
            for kind, own in (("images", IMAGES[..., 0]), ("labels", labels))
        }
        np.savez_compressed("set.npz", **arrays)
        found = plainnet.inspect("set.npz")
        assert (found["task"], found["splits"]) == (task, {"train": 20, "validation": 4, "test": 6})
    assert plainnet.train("set.npz", epochs=1, width=0.125).result.images == 6


def test_measurements_with_five_bands_train_and_predict_alike():
    bands = np.concatenate([np.zeros((30, 32, 32, 2)), 4.0 * IMAGES - 300], 3)
    with pytest.raises(PlainnetError, match=r"5 bands.*--channels"):
        plainnet.train((bands, NAMES))
    model = plainnet.train((bands, NAMES), channels=(3, 4, 5), epochs=3, width=0.25)
    assert [prediction["top"][0]["label"] for prediction in plainnet.load(model.run).predict(bands)] == NAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, NAMES[1:]), "30 images and 29 labels"),
        ((TENSORS - 0.5, NAMES), "Normalize"),
        (IMAGES, "must be a path"),
    ],
    ids=["counts", "normalised", "no labels"],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(PlainnetError, match=message):
        plainnet.inspect(data)


def test_an_npz_never_runs_a_pickle():
    np.savez("data.npz", x=np.array([{}], object))
    with pytest.raises(PlainnetError, match="plain arrays"):
        plainnet.inspect("data.npz")
