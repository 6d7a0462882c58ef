import copy

import pytest
import torch
from float64_reference import TOLERANCE, relative_error
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from plainnet import accelerate

SHAPES = st.tuples(st.sampled_from([1, 3]), st.sampled_from([2, 16, 37, 64]), st.integers(2, 13), st.integers(2, 13))
LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])


def assert_like_pytorch(layers, x):
    precise_x = x.double().requires_grad_()
    found = accelerate(layers)(x.requires_grad_())
    expected = copy.deepcopy(layers).double()(precise_x)
    assert type(found.grad_fn).__name__ == "UnpackBackward" and found.stride() == layers(x).stride()
    gradient = torch.randn_like(found)
    found.backward(gradient)
    expected.backward(gradient.double())
    assert max(relative_error(found, expected), relative_error(x.grad, precise_x.grad)) < TOLERANCE


@given(shape=SHAPES, size=st.sampled_from([3, 5, 9]), scale=st.sampled_from([1, 300]), layout=LAYOUTS)
def test_lrn(shape, size, scale, layout):
    torch.manual_seed(0)
    x = (scale * torch.randn(shape)).to(memory_format=layout)
    assert_like_pytorch(nn.Sequential(nn.LocalResponseNorm(size, 1e-4, k=2)), x)


@given(shape=SHAPES, side=st.integers(1, 4), stride=st.integers(1, 3), padding=st.integers(0, 2), layout=LAYOUTS)
def test_pools_with_ties(shape, side, stride, padding, layout):
    assume(2 * padding <= side <= min(shape[2:]) + 2 * padding)
    torch.manual_seed(0)
    identity = nn.LocalResponseNorm(3, alpha=0)  # packs the maps and keeps their ties
    x = torch.randint(-2, 2, shape).float().to(memory_format=layout)
    assert_like_pytorch(nn.Sequential(identity, nn.MaxPool2d(side, stride, padding)), x)


@pytest.fixture
def layers():
    return nn.Sequential(nn.LocalResponseNorm(5, 0.1), nn.MaxPool2d(3, 2, 1))


def test_nan_stays(layers):
    x = torch.randn(2, 20, 7, 7)
    x[0, 19, 3, 3] = torch.nan
    assert torch.equal(accelerate(layers)(x).isnan(), layers(x).isnan())


def test_second_derivatives(layers):
    def curvature(module):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(2, 20, 7, 7, requires_grad=True)
    assert relative_error(curvature(accelerate(layers)), curvature(layers)) < TOLERANCE


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("part", [slice(None), slice(1), slice(None, None, 2)], ids=str)
def test_an_adaptive_pool_that_averages_nothing_is_a_copy_in_pytorchs_layout(order, part):
    x = torch.randn(3, 6, 4, 4).contiguous(memory_format=order)[part].requires_grad_()
    pool = nn.AdaptiveAvgPool2d(4)
    y = accelerate(pool)(x)
    assert y.grad_fn.name() == "CloneBackward0"
    assert y.stride() == pool(x).stride()
    assert torch.equal(y, pool(x))
