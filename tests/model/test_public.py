"""Public weights by name, from a server on this machine; and the real VGG16 where it has been downloaded."""

import hashlib
import io
import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub import file_download
from loopback import COMMIT, serving
from samples import REAL_DATA, hollow_state, link, needs_real_data, needs_vgg16

import plainnet
from plainnet.data import download
from plainnet.data.known import Download, imagenet_classes
from plainnet.model import public
from plainnet.nets.architectures import WITH_PUBLIC_WEIGHTS


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands in for both hosts, with Xet on as for users. Call it with a network's name to publish that layout."""
    with serving({}) as server:

        def publish(name):
            torch.save(hollow_state(name) | {"features.0.bias": torch.zeros(1 << 16)[:64]}, file := io.BytesIO())
            server.files = dict.fromkeys(["alexnet.pth", "model.safetensors"], file.getvalue())
            checksum = f"sha256:{hashlib.sha256(file.getvalue()).hexdigest()}"
            monkeypatch.setattr(public, "ALEXNET_WEIGHTS", Download(server.url, {"alexnet.pth": checksum}))
            return server

        monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(download, "_SECONDS_BETWEEN_TRIES", 0)
        settings = {
            "HUGGINGFACE_CO_URL_TEMPLATE": server.hub_url + "{repo_id}/resolve/{revision}/{filename}",
            "ENDPOINT": server.hub_url.rstrip("/"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value, raising=False)
        # Early releases of the hub copy this one as they are imported.
        template = "HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(file_download, template, settings[template], raising=False)
        yield publish


@pytest.mark.parametrize("name", WITH_PUBLIC_WEIGHTS)
def test_weights_come_by_name_once(host, name):
    server = host(name)
    public.fetch_public_weights(name)
    model = plainnet.load(name)
    assert (model.architecture, model.classes[2], model.wnids[2]) == (name, "great white shark", "n01484850")
    assert (model.preprocessing.test_scale, model.preprocessing.size, server.starts) == (256, 224, [0])


@pytest.mark.parametrize("name", ["alexnet", "vgg11"])
@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_a_failed_download_never_gives_other_weights(host, name, fault):
    server = host(name)
    server.fault = fault
    with pytest.raises(plainnet.PlainnetError, match=r"Could not download .*elsewhere"):
        plainnet.load(name)
    server.fault = ""
    assert plainnet.load(name).architecture == name


def test_a_broken_download_goes_on_and_ends_in_the_hubs_cache(host, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    server = host("vgg16")
    server.ends_at = 1 << 17
    with pytest.raises(plainnet.PlainnetError, match="are kept"):
        plainnet.load("vgg16")
    server.ends_at = 1 << 30
    server.starts = []
    path = public.fetch_public_weights("vgg16")
    assert path.read_bytes() == server.files["model.safetensors"] and server.starts == [1 << 17]
    assert path.samefile(huggingface_hub.hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    assert not huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).warnings
    assert not any(server.tokens), "the hub's token went to another host"


def test_a_blob_that_the_hub_shares_under_its_xet_hash_is_used_and_left_alone(host, tmp_path):
    server = host("vgg16")
    repository = tmp_path / "hub" / "models--timm--vgg16.tv_in1k"
    content = server.files["model.safetensors"]
    shared = tmp_path / "hub/blobs/ab" / ("ab" * 32)
    blob = repository / "blobs" / hashlib.sha256(content).hexdigest()
    pointer = repository / "snapshots" / COMMIT / "model.safetensors"
    reference = repository / "refs" / "main"
    for path in (shared, blob, pointer, reference):
        path.parent.mkdir(parents=True)
    shared.write_bytes(content)
    reference.write_text(COMMIT)
    link(blob, shared)
    link(pointer, blob)
    assert plainnet.load("vgg16").architecture == "vgg16" and shared.read_bytes() == content and not server.starts


def test_the_users_own_run_comes_before_a_public_name(trained):
    shutil.copytree(trained.run, "vgg16")
    assert plainnet.load("vgg16").classes == trained.classes
    with pytest.raises(plainnet.PlainnetError, match="alexnet_2012 has no public weights"):
        plainnet.load("alexnet_2012")


def test_imagenets_classes_are_distinct_and_in_wnid_order():
    assert list(imagenet_classes()) == sorted(imagenet_classes()) and len(set(imagenet_classes().values())) == 1000


@needs_real_data
@needs_vgg16
def test_the_real_vgg16_scores_as_torchvision_does():
    folder = REAL_DATA / "imagenet-val"
    assert [wnid for wnid, _ in json.loads((folder / "imagenet_class_index.json").read_text()).values()] == list(
        imagenet_classes()
    )
    score = plainnet.evaluate("vgg16", folder / "labels.csv")
    assert (500 * score["top1"], 500 * score["top5"]) == pytest.approx((392, 474), abs=1)
