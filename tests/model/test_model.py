import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from samples import make_images, snapshot, untrained_model

import plainnet
from plainnet import PlainnetError


def read_file(path):
    with safetensors.safe_open(path, "pt") as file:
        return safetensors.torch.load_file(path), json.loads(file.metadata()["plainnet"])


def test_the_file_is_tensors_and_json_that_the_plain_module_takes(trained):
    tensors, description = read_file(trained.run / "model.safetensors")
    assert (description["format_version"], description["classes"]) == (2, ["blue", "green", "red"])
    net = plainnet.build(description["architecture"], classes=3).eval()
    net.load_state_dict(tensors, strict=True)

    images, _ = make_images(3, seed=5)
    mean, std = (torch.tensor(description["preprocessing"][key]) for key in ("mean", "std"))
    expected = net(((torch.from_numpy(images) / 255 - mean) / std).permute(0, 3, 1, 2)).softmax(1)
    for prediction, probabilities in zip(trained.predict(images), expected.tolist(), strict=True):
        for guess in prediction["top"]:
            assert guess["probability"] == pytest.approx(probabilities[guess["index"]], abs=1e-5)


def test_the_file_alone_is_enough(trained, photos):
    trained.save("copy.safetensors")
    assert plainnet.load("copy.safetensors").predict(photos / "red") == trained.predict(photos / "red")


def test_paths_images_and_arrays_agree(trained):
    array = make_images(1, seed=9, side=50)[0][0, :40]
    Image.fromarray(array).save("red.png")
    results = trained.predict(["red.png", Path("red.png"), Image.fromarray(array), array, array / 255], top=2)
    assert [result["path"] for result in results] == ["red.png", "red.png", None, None, None]
    assert all(result["top"] == results[0]["top"] for result in results)
    assert [guess["label"] for guess in trained.predict(array, top=1)["top"]] == ["red"]


def test_predicting_sees_edits_and_leaves_the_mode_alone(trained):
    model = plainnet.load(trained.run)
    image = np.zeros((32, 32, 3), np.uint8)
    before = model.predict(image)
    model.net.train()
    assert model.predict(image) == before and model.net.features[1].training
    model.net.features[0].weight.data[0] = torch.nan
    with pytest.raises(PlainnetError, match="NaN"):
        model.predict(image)


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_a_cut_off_file_is_refused(trained, tmp_path, kept):
    Path("cut.safetensors").write_bytes((trained.run / "model.safetensors").read_bytes()[:kept])
    before = snapshot(tmp_path)
    with pytest.raises(PlainnetError, match=r"cut\.safetensors is cut off"):
        plainnet.load("cut.safetensors")
    assert snapshot(tmp_path) == before


def test_a_pickle_is_refused_unrun():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("model.pt").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(PlainnetError, match=r"model\.pt"):
        plainnet.load("model.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, description: description.update(format_version=99), "format 99.*Upgrade"),
        (lambda tensors, description: description.update(classes=["one", "two"]), "3 outputs, but 2 class names"),
        (lambda tensors, description: description.pop("preprocessing"), "preprocessing: Field required"),
        (lambda tensors, description: description["preprocessing"].update(std=[0, 1, 1]), "positive"),
        (lambda tensors, description: tensors.pop("features.4.bias"), "features.4.bias is missing"),
    ],
)
def test_a_file_is_never_loaded_in_part(trained, damage, message):
    tensors, description = read_file(trained.run / "model.safetensors")
    damage(tensors, description)
    safetensors.torch.save_file(tensors, "odd.safetensors", {"plainnet": json.dumps(description)})
    with pytest.raises(PlainnetError, match=message):
        plainnet.load("odd.safetensors")


def test_a_failed_save_keeps_the_earlier_file(trained, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    untrained_model("vgg11_cifar").save("model.safetensors")
    before = snapshot(tmp_path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(PlainnetError, match="No space left"):
        trained.save("model.safetensors")
    assert snapshot(tmp_path) == before


def test_calls_that_overlap_leave_a_training_network_as_it_was():
    """The first to begin is the first to end, while the second is still at work."""
    model = untrained_model("vgg11_cifar")
    image = make_images(1)[0][0]
    expected = model.predict(image)
    before = {name: each.clone() for name, each in model.net.state_dict().items()}
    arrivals = [threading.Event(), threading.Event()]
    first_is_done = threading.Event()
    turns = iter(zip(arrivals, (arrivals[1], first_is_done), strict=True))

    def wait(*_):
        arrived, awaited = next(turns)
        arrived.set()
        assert awaited.wait(60)

    model.net.train().features[0].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(model.predict, image)
        arrivals[0].wait(60)
        second = pool.submit(model.predict, image)
        found = [first.result(), first_is_done.set() or second.result()]
    for prediction in found:
        assert prediction["top"] == [pytest.approx(guess, abs=1e-5) for guess in expected["top"]]
    assert all(layer.training for layer in model.net.modules())
    torch.testing.assert_close(model.net.state_dict(), before)


def test_a_model_file_with_damaged_weights_is_refused():
    untrained_model("vgg11_cifar").save("model.safetensors")
    content = bytearray(Path("model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    Path("model.safetensors").write_bytes(content)
    with pytest.raises(plainnet.PlainnetError, match="checksum is wrong"):
        plainnet.load("model.safetensors")
