import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from samples import untrained_model
from sklearn.datasets import load_sample_image
from torch import nn

import plainnet
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.nets.layers import minimum_size

onnx = pytest.importorskip("onnx", reason="ONNX is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")


def small(name, **options):
    model = untrained_model(name, width=0.125, **({"dense": (32, 32)} if ARCHITECTURES[name].dense else {}), **options)
    for norm in model.net.layers(nn.BatchNorm2d).values():
        norm.running_mean.normal_(0, 0.05)
        norm.running_var.uniform_(0.1, 0.3)
    return model


def assert_agrees(model, *shapes):
    assert plainnet.export(model, "net.onnx") < 1e-4
    onnx.checker.check_model("net.onnx", full_check=True)
    session = onnxruntime.InferenceSession("net.onnx")
    for batch, height, width in shapes:
        images = torch.rand(batch, 3, height, width)
        expected = model.net(model.inputs(255 * images.permute(0, 2, 3, 1))).detach()
        np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_exports_with_a_free_batch(name):
    assert_agrees(small(name), (3, ARCHITECTURES[name].size, ARCHITECTURES[name].size))


@pytest.mark.parametrize("name", ["vgg11", "alexnet", "alexnet_2012", "alexnet_cifar"])
def test_adaptive_pools_work_at_any_size(name):
    model = small(name, size=100, activation="tanh")
    assert_agrees(model, (1, minimum_size(model.net.describe()), 160), (2, 100, 100), (1, 333, 290))


def test_a_graph_that_disagrees_is_not_kept(monkeypatch):
    model = small("vgg11_cifar")
    plainnet.export(model, "net.onnx")
    earlier = Path("net.onnx").read_bytes()
    model.net.classifier.bias.data += 1
    monkeypatch.setattr(nn.ReLU, "forward", lambda layer, x: 1.1 * x.relu())
    model.net.classifier.weight.data *= 100
    with pytest.raises(plainnet.PlainnetError, match="not kept"):
        plainnet.export(model, "net.onnx")
    assert [file.read_bytes() for file in Path().iterdir()] == [earlier]


@pytest.mark.parametrize("fit", [{}, {"pad": True}, {"scales": (37, 37)}], ids=str)
def test_the_docs_example_matches_predict_without_pytorch(fit):
    model = small("vgg11_cifar")
    model.preprocessing = replace(model.preprocessing, **fit)
    plainnet.export(model, "model.onnx")
    Image.fromarray(load_sample_image("china.jpg")).save("photo.png")
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    script = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    script += "import sys; print(json.dumps(classify('model.onnx', 'photo.png'))); assert 'torch' not in sys.modules"
    label, probability = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    best = model.predict("photo.png")["top"][0]
    assert (label, probability) == (best["label"], pytest.approx(best["probability"], abs=1e-5))
