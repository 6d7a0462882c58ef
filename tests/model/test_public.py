"""Public weights by name, from a server on this machine; and the real VGG16 where it has been downloaded."""

import hashlib
import io
import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
from loopback import serving
from samples import REAL_DATA, hollow_state, needs_real_data

import plainnet
from plainnet.data.known import imagenet_classes
from plainnet.model import public
from plainnet.nets.architectures import WITH_PUBLIC_WEIGHTS

HAS_VGG16 = isinstance(huggingface_hub.try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors"), str)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands in for both hosts. Call it with a network's name to publish that layout."""
    with serving({}) as server:

        def publish(name):
            torch.save(hollow_state(name), file := io.BytesIO())
            server.files = dict.fromkeys(["alexnet.pth", "model.safetensors"], file.getvalue())
            monkeypatch.setattr(public, "ALEXNET_CHECKSUM", f"sha256:{hashlib.sha256(file.getvalue()).hexdigest()}")
            return server

        monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(public, "ALEXNET_URL", f"{server.url}alexnet.pth")
        template = server.url + "moved/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url.rstrip("/"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield publish


@pytest.mark.parametrize("name", WITH_PUBLIC_WEIGHTS)
def test_weights_come_by_name_once(host, name):
    server = host(name)
    public.fetch_public_weights(name)
    model = plainnet.load(name)
    assert (model.architecture, model.classes[2], model.wnids[2]) == (name, "great white shark", "n01484850")
    assert (model.preprocessing.test_scale, model.preprocessing.size, server.served) == (256, 224, 1)


@pytest.mark.parametrize("name", ["alexnet", "vgg11"])
@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_a_failed_download_never_gives_other_weights(host, name, fault):
    server = host(name)
    server.fault = fault
    with pytest.raises(plainnet.PlainnetError, match=r"Could not download .*elsewhere"):
        plainnet.load(name)
    server.fault = ""
    assert plainnet.load(name).architecture == name


def test_the_users_own_run_comes_before_a_public_name(trained):
    Path("vgg16").symlink_to(trained.run)
    assert plainnet.load("vgg16").classes == trained.classes
    with pytest.raises(plainnet.PlainnetError, match="alexnet_2012 has no public weights"):
        plainnet.load("alexnet_2012")


def test_imagenets_classes_are_distinct_and_in_wnid_order():
    assert list(imagenet_classes()) == sorted(imagenet_classes()) and len(set(imagenet_classes().values())) == 1000


@needs_real_data
@pytest.mark.skipif(not HAS_VGG16, reason="the public VGG16 weights have not been downloaded")
def test_the_real_vgg16_scores_as_torchvision_does():
    folder = REAL_DATA / "imagenet-val"
    assert [wnid for wnid, _ in json.loads((folder / "imagenet_class_index.json").read_text()).values()] == list(
        imagenet_classes()
    )
    score = plainnet.evaluate("vgg16", folder / "labels.csv")
    assert (500 * score["top1"], 500 * score["top5"]) == pytest.approx((392, 474), abs=1)
