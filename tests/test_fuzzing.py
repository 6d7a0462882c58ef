import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from samples import hollow_state, read_data

import plainnet


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_damaged_files_get_a_result_or_one_clear_error():
    job = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzzing.py"), "330"], capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr


def test_a_zip_whose_name_is_not_the_utf8_that_it_claims():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("é.png", b"")
    Path("data.zip").write_bytes(Path("data.zip").read_bytes().replace("é".encode(), b"\xff\xff"))
    with pytest.raises(plainnet.PlainnetError, match="not in UTF-8"):
        read_data("data.zip")


def test_a_mean_that_overflows_float32():
    torch.save(hollow_state("vgg11_cifar"), "net.pth")
    with pytest.raises(plainnet.PlainnetError, match="mean and std"):
        plainnet.load("net.pth", mean=(1e308, 0, 0))


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (torch.zeros(()).expand(10**9, 512), "at most 1,000,000"),
        (torch.zeros(10, 512, device="meta"), "not a plain tensor"),
        (torch.zeros(10, 512).cfloat(), "not a plain tensor"),
    ],
)
def test_a_checkpoint_with_a_head_that_is_not_there(weight, cause):
    head = {"classifier.weight": weight, "classifier.bias": weight[:, 0]}
    torch.save(hollow_state("vgg11_cifar") | head, "net.pth")
    with pytest.raises(plainnet.PlainnetError, match=cause):
        plainnet.load("net.pth")
