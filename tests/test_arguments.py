"""Mistakes in Python calls, and files that are whole but of another kind."""

import gzip
import inspect
import pickle
import struct
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from samples import (
    dists_weights,
    lpips_parts,
    make_images,
    read_data,
    skip_unless_it_can_export,
    snapshot,
    untrained_model,
    write_idx,
)

import plainnet
from plainnet import PlainnetError
from plainnet.nets.options import Options

WRONG = [object(), b"bytes", 1j, [object()], {1: object()}, np.array([[None]]), np.array([["a"]]), len]
ALSO_WRONG = {int: ["3", 2.5, [3], True], float: ["0.5", [0.5]], str: [3, ["a"]], bool: ["no", 2]}


@pytest.fixture
def calls(trained, photos, tmp_path_factory):
    """Each public callable, with arguments that are right."""
    photo = photos / "red" / "000.png"
    batch = torch.rand(1, 3, 32, 32)
    backbone, linear_layers = lpips_parts("alex", tmp_path_factory.mktemp("lpips"))
    vgg = untrained_model("vgg16", width=1, dense=(1,))
    alex = {"weights": linear_layers, "backbone": backbone}
    return {
        plainnet.DISTS: {"weights": dists_weights(linear_layers.parent), "backbone": vgg},
        plainnet.distances: {"a": photo, "b": photo, "metric": "lpips-alex", **alex},
        plainnet.coverage: {"quick": plainnet.accelerate(trained.net), "example": batch},
        plainnet.LPIPS("alex", **alex).target: {"images": batch},
        plainnet.PerceptualLoss(trained).target: {"content": batch},
        plainnet.LPIPS: {"net": "alex", "weights": linear_layers, "backbone": backbone},
        plainnet.LPIPS("alex", linear_layers, backbone=backbone).forward: {"images": batch, "targets": batch},
        plainnet.accelerate: {"module": trained.net},
        plainnet.build: {"name": "vgg11_cifar"},
        plainnet.compare: {"data": photos, "setting": "width", "values": [0.125, 0.25]},
        plainnet.evaluate: {"model": trained, "data": photos},
        plainnet.explain: {"model": trained, "image": photo},
        plainnet.export: {"model": trained, "path": "net.onnx"},
        plainnet.inspect: {"data": photos},
        plainnet.load: {"source": trained.run},
        plainnet.read_image: {"source": photo},
        plainnet.resume: {"run": trained.run},
        plainnet.similar: {"model": trained, "image": photo, "among": photos},
        trained.probabilities: {"images": photo},
        plainnet.train: {"data": photos},
        plainnet.PerceptualLoss: {"model": trained},
        plainnet.PerceptualLoss(trained).forward: {"images": batch, "targets": batch},
        plainnet.explain(trained, photo).save: {"path": "a.png"},
        trained.features: {"images": photo, "layers": "pool5"},
        trained.inputs: {"pixels": batch.permute(0, 2, 3, 1)},
        trained.net.layer: {"name": "pool5"},
        trained.predict: {"images": photo},
        trained.predictions: {"images": photo},
        trained.save: {"path": "a.safetensors"},
    }


def test_a_wrong_type_anywhere_is_a_plainnet_error(calls, tmp_path):
    assert {getattr(plainnet, name) for name in plainnet.__all__} - calls.keys() == {plainnet.Model, PlainnetError}
    for call, right in calls.items():
        hints = {
            name: p.annotation for name, p in inspect.signature(call).parameters.items() if p.kind != p.VAR_KEYWORD
        }
        if call in (plainnet.build, plainnet.train, plainnet.compare):
            hints |= {option.name: option.type for option in fields(Options) if option.name != "width"}
        if call is plainnet.compare:
            hints |= {"epochs": int, "device": str, "threads": int, "validation": float}
        for name, hint in hints.items():
            near_misses = [v for kind, values in ALSO_WRONG.items() if hint in (kind, kind | None) for v in values]
            for value in WRONG + near_misses + [None] * (name in right and name not in ("weights", "backbone")):
                with pytest.raises(PlainnetError):
                    outcome = call(**right | {name: value})
                    list(outcome) if inspect.isgenerator(outcome) else None
                    pytest.fail(f"{call} took {name}={value!r}")
    assert snapshot(tmp_path) == {}


def test_the_message_names_the_argument_and_both_types(photos):
    with pytest.raises(PlainnetError, match="epochs must be a whole number, not the str '3'"):
        plainnet.train(photos, epochs="3")


def test_numpys_numbers_and_other_collections_are_welcome(photos, trained):
    model = plainnet.train(
        photos, epochs=np.int64(1), width=np.float32(0.25), dense=np.array([8]), mirror=np.True_, quiet=1
    )
    assert model.options == Options(width=0.25, dense=(8,))
    loaded = plainnet.load(trained.run, classes=np.array(["a", "b", "c"]), mean=torch.ones(3) / 2, std=(1, 1, 1))
    assert loaded.classes == ["a", "b", "c"] and loaded.preprocessing.mean == (0.5, 0.5, 0.5)
    assert plainnet.evaluate((each for each in (trained, model)), photos)["images"] == 12


@pytest.mark.parametrize("job", [["train", "digits"], ["summary", "vgg16"]])
def test_a_size_of_zero_is_not_taken_for_no_size(command, job):
    code, _, said = command(*job, "--size", 0)
    assert code == 2 and "size must be a whole number from 1" in said


def write_zip(path, **changes):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("red/a.png", b"content")
        for name, value in changes.items():
            setattr(archive.filelist[0], name, value)


def write_table(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_float_idx(path):
    write_idx(path, make_images(3), make_images(3), zipped=False)
    (path / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0xD03, 3, 2, 2) + bytes(48))


def write_torchscript(path):
    """The records by which PyTorch knows one. Its latest releases can no longer write them."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": pickle.dumps({}), "constants.pkl": pickle.dumps(()), "version": "3"}.items():
            archive.writestr(f"script/{name}", content)


OTHER_DATA = {
    "data.7z": (lambda path: path.write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(range(250)) * 9), "not a zip or tar"),
    "rar.zip": (lambda path: path.write_bytes(b"Rar!\x1a\x07\x01\0" + bytes(range(250)) * 9), "not a zip or tar"),
    "data.npz": (lambda path: np.savez(path, images=np.zeros(3)), "needs images and labels"),
    "labels.json": (lambda path: path.write_text('{"a.png": "cat"}'), "No column"),
    "labels.csv.gz": (lambda path: path.write_bytes(gzip.compress(b"path,label\n" * 99)), "not a zip or tar"),
    "locked.zip": (lambda path: write_zip(path, flag_bits=1), "needs a password"),
    "deflate64.zip": (lambda path: write_zip(path, compress_type=9), "compressed in a way"),
    "text.parquet": (lambda path: write_table(path, text=["a"], label=[1]), "No column"),
    "paths.parquet": (lambda path: write_table(path, image=["a.png"], label=[1]), "No column"),
    "ages.parquet": (lambda path: write_table(path, image=[{"bytes": b"a"}], label=[1.5]), "not an image"),
    "floats": (write_float_idx, "not an IDX array of bytes"),
}
OTHER_MODELS = {
    "net.onnx": (lambda path: plainnet.export(untrained_model("vgg11_cifar", width=0.03), path), "not a model file"),
    "net.h5": (lambda path: pytest.importorskip("h5py").File(path, "w").close(), "holds no VGG"),
    "net.npz": (lambda path: np.savez(path, weight=np.zeros(3)), "not a model file"),
    "net.pkl": (lambda path: path.write_bytes(pickle.dumps({"weight": [1.0]})), "not a model file"),
    "script.pt": (write_torchscript, "TorchScript"),
}


@pytest.mark.parametrize("name", OTHER_DATA | OTHER_MODELS)
def test_a_whole_file_of_another_kind_is_not_called_damaged(name):
    skip_unless_it_can_export(name)
    write, cause = (OTHER_DATA | OTHER_MODELS)[name]
    write(Path(name))
    with pytest.raises(PlainnetError, match=cause) as refusal:
        (read_data if name in OTHER_DATA else plainnet.load)(name)
    assert "damaged" not in str(refusal.value)


def test_nor_is_a_runs_checkpoint_or_another_programs_settings(trained):
    with pytest.raises(PlainnetError, match="a run's checkpoint"):
        plainnet.load(trained.run / "checkpoint.safetensors")
    Path("settings.json").write_text('{"editor.tabSize": 4}')
    with pytest.raises(PlainnetError, match="There is no run"):
        plainnet.resume(".")
