"""Other tools' files, rebuilt from their published layouts."""

import os
from collections import Counter

import pytest
import safetensors.torch
import torch
from float64_reference import randomise_norms
from hypothesis import given
from hypothesis import strategies as st
from samples import hollow_state

import plainnet
from plainnet import PlainnetError
from plainnet.model.pytorch_files import read_pytorch_file
from plainnet.nets.architectures import ARCHITECTURES


def renamed(state, *replacements):
    for old, new in replacements:
        state = {key.replace(old, new): tensor for key, tensor in state.items()}
    return state


CIFAR_TOOLS = {
    "kuangliu": ({}, lambda s: {"net": {f"module.{k}": v for k, v in s.items()}, "acc": 92.6, "epoch": 9}, 0.2023),
    "chenyaofo": ({"dense": (512, 512)}, dict, 0.2023),
    "huyvnphan": ({"dense": (4096, 4096)}, dict, 0.2471),
    "chengyangfu": (
        {"dense": (512, 512), "batch_norm": False},
        lambda s: {
            "epoch": 9,
            "state_dict": renamed(s, ("features.", "features.module."), ("fier.0", "fier.1"), ("fier.3", "fier.4")),
        },
        0.229,
    ),
    "an old PyTorch": ({}, lambda s: {k: v for k, v in s.items() if "num_batches" not in k}, 0.2023),
    "torch.compile": ({}, lambda s: {f"_orig_mod.{k}": v for k, v in s.items()}, 0.2023),
}


@pytest.mark.parametrize("tool", CIFAR_TOOLS)
def test_cifar_checkpoints(tool, capsys):
    options, wrap, std = CIFAR_TOOLS[tool]
    net = randomise_norms(plainnet.build("vgg13_cifar", **options)).eval()
    x = torch.randn(2, 3, 32, 32)
    torch.save(wrap(net.state_dict()), "theirs.pth", _use_new_zipfile_serialization=tool != "an old PyTorch")
    model = plainnet.load("theirs.pth")
    assert (model.architecture, model.options.given(), model.classes[3]) == ("vgg13_cifar", options, "cat")
    assert model.preprocessing.std[0] == std and f"std ({std}" in capsys.readouterr().err
    model.save("ours.safetensors")
    assert torch.equal(plainnet.load("ours.safetensors").net(x), net(x))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_network_is_inferred_from_its_shapes(name):
    torch.save(hollow_state(name), "theirs.pth")
    assert plainnet.load("theirs.pth").architecture == name


def test_timms_convolutional_head():
    net = plainnet.build("vgg11", classes=3, dense=(8, 8)).eval()
    x = torch.randn(1, 3, 32, 32)
    head = [("classifier.0", "pre_logits.fc1"), ("classifier.3", "pre_logits.fc2"), ("classifier.6", "head.fc")]
    state = renamed(net.state_dict(), *head)
    for key, side in (("pre_logits.fc1.weight", 7), ("pre_logits.fc2.weight", 1)):
        state[key] = state[key].view(8, -1, side, side)
    safetensors.torch.save_file(state, "timm.safetensors")
    assert torch.equal(plainnet.load("timm.safetensors").net(x), net(x))


def test_arch_settles_what_shapes_cannot():
    torch.save(hollow_state("vgg11"), "theirs.pth")
    assert "norm1" in plainnet.load("theirs.pth", arch="vgg11_lrn").net.layers(torch.nn.Module)


def test_vgg19_is_never_taken_for_vgg16():
    torch.save(hollow_state("vgg19"), "theirs.pth")
    with pytest.raises(PlainnetError, match=r"does not fit vgg16: features\.17\.weight is missing"):
        plainnet.load("theirs.pth", arch="vgg16")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("features.10.bias"), r"nearest is vgg16: features\.10\.bias is missing"),
        (lambda state: state.update({"features.2.weight": torch.zeros(64, 64, 5, 5)}), r"5, 5\), not \(64, 64, 3, 3"),
        (lambda state: state.update({"attention.weight": torch.zeros(3)}), r"attention\.weight has no place"),
        (lambda state: state.clear() or state.update({"conv1.weight": torch.zeros(3)}), r"conv1\.weight has no place"),
        (lambda state: state.clear() or state.update(epoch=3), "holds no state dict"),
    ],
)
def test_a_file_that_fits_nothing_is_refused_with_its_first_mismatch(damage, message):
    damage(state := hollow_state("vgg16"))
    torch.save(state, "theirs.pth")
    with pytest.raises(PlainnetError, match=message):
        plainnet.load("theirs.pth")


def test_a_pickled_module_is_refused_with_the_cure():
    torch.save(torch.nn.Linear(1, 1), "whole.pt")
    with pytest.raises(PlainnetError, match=r"run code.*state_dict\(\)"):
        plainnet.load("whole.pt")


def test_the_user_can_state_classes_and_preprocessing(tmp_path, photos):
    torch.save(hollow_state("vgg11_cifar", classes=3), "theirs.pth")
    (tmp_path / "names.txt").write_text("blue\ngreen\n\nred\n")
    for classes in (["blue", "green", "red"], "blue, green,red", "names.txt", photos):
        assert plainnet.load("theirs.pth", classes=classes).classes == ["blue", "green", "red"]
    assert plainnet.load("theirs.pth", mean=[0.5] * 3, std=[2] * 3).preprocessing.std == (2, 2, 2)
    with pytest.raises(PlainnetError, match="has 3 classes"):
        plainnet.load("theirs.pth", classes=["one", "two"])


@given(
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool]),
    st.sampled_from([2, 4]),
    st.booleans(),
)
def test_both_of_pytorchs_formats_are_read_value_for_value(tmp_path_factory, shape, dtype, protocol, zipped):
    whole = (9 * torch.randn(3, 2, *shape)).to(dtype)
    state = {"whole": whole, "part": whole[1:].transpose(0, -1), "weight": torch.nn.Parameter(torch.randn(2))}
    extras = {"milestones": Counter([3]), "seen": {1}, "device": torch.device("cpu"), "type": dtype, "id": b"\xff"}
    path = tmp_path_factory.getbasetemp() / "legacy.pth"
    torch.save({"net": state, **extras}, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    expected = {f"net.{key}": tensor for key, tensor in state.items()}
    torch.testing.assert_close(read_pytorch_file(path).tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [False, True])
def test_neither_runs_code(tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Trap()}, path := tmp_path / "trap.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(plainnet.PlainnetError, match=r"would have to run code \(\w+\.mkdir\)"):
        plainnet.load(path)
    torch.save({"net": hollow_state("vgg11_cifar"), "args": Trap()}, path, _use_new_zipfile_serialization=zipped)
    assert plainnet.load(path).architecture == "vgg11_cifar" and not (tmp_path / "ran").exists()
    torch.save({"weight": torch.ones(9)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(plainnet.PlainnetError, match="cut off"):
        plainnet.load(path)
