"""No Apple GPU is at hand, so the CPU stands in, with the faults that PyTorch's bug reports describe."""

import pytest
import torch
from float64_reference import relative_error
from hypothesis import given
from hypothesis import strategies as st
from samples import make_images, untrained_model
from torch import nn

import plainnet
from plainnet.engine import mps


@pytest.fixture
def faulty(monkeypatch):
    def only_channels_first(function):
        def call(x, *arguments, **options):
            assert x.is_contiguous(), "its backward pass would be wrong"
            return function(x, *arguments, **options)

        return call

    def adaptive(x, size, pool=torch._C._nn.adaptive_avg_pool2d):
        assert not any(side % count for side, count in zip(x.shape[-2:], nn.modules.utils._pair(size), strict=True))
        return pool(x, size)

    def index_select(x, axis, index, out, select=torch.index_select):
        return select(x, axis, index, out=out.as_strided(out.shape, out.stride(), 0))

    monkeypatch.setattr(mps, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(torch, "batch_norm", only_channels_first(torch.batch_norm))
    monkeypatch.setattr(torch, "max_pool2d", only_channels_first(torch.max_pool2d))
    monkeypatch.setattr(torch._C._nn, "adaptive_avg_pool2d", only_channels_first(adaptive))
    monkeypatch.setattr(torch, "index_select", index_select)


def test_mirrored_twins_train(faulty, photos):
    assert plainnet.train(photos, width=0.25, epochs=4, symmetric=True, device="cpu", quiet=True).result.top1 == 1


def test_a_size_that_the_pool_does_not_divide(request, photos):
    model = untrained_model("vgg11", width=0.125, dense=(8,), size=256)
    image = make_images(1)[0][0]
    expected = model.features(image, "fc7")["fc7"]
    request.getfixturevalue("faulty")
    assert model.features(image, "fc7")["fc7"] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert plainnet.explain(model, image).heat.shape == (256, 256)
    assert plainnet.evaluate(model, photos, protocol="dense")["images"] == 60


@given(sides=st.tuples(st.integers(1, 20), st.integers(1, 20)), size=st.sampled_from([1, 6, 7, (3, None), (2, 5)]))
def test_averaging_by_matrices_is_pytorchs_adaptive_pool(sides, size):
    x = torch.randn(2, 3, *sides)
    assert relative_error(mps._adaptive_avg_pool2d(x, size), nn.AdaptiveAvgPool2d(size)(x)) < 1e-6
