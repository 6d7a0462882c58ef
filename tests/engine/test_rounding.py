"""Where rounding could do more harm than its size: ties in a pool, and channels that share a scale in int16."""

import copy

import pytest
import torch
from float64_reference import examples, relative_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import plainnet


class Functional(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = F.max_pool2d(x, 2) if isinstance(layer, nn.MaxPool2d) else layer(x)
        return x


def input_gradient(module, x):
    return torch.autograd.grad(module(x.requires_grad_()).square().sum(), x)[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 0.01), ("fast", 0.15)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: plainnet.build("vgg16", width=0.5, dense=()).features[:10],
        lambda: plainnet.build("vgg11", width=0.5, dense=(), activation="tanh").features[:6],
        lambda: plainnet.build("vgg11_cifar", width=0.5).features[:8].eval(),
        lambda: plainnet.build("alexnet_cifar", width=0.5).features[:8],
        lambda: Functional(*plainnet.build("vgg16", width=0.5, dense=()).features[:10]),
    ],
    ids=["fused", "after tanh", "after batch norm", "overlapping", "functional"],
)
def test_ties_over_a_flat_background_go_where_pytorchs_do(make, precision, tolerance):
    """Routed by rounding, the gradient would be off by over half its length."""
    layers = make()
    picture = torch.ones(1, 3, 48, 45)
    picture[..., 17:29, 11:22] = torch.rand(3, 12, 11)
    expected = input_gradient(copy.deepcopy(layers).double(), picture.double())
    assert relative_error(input_gradient(plainnet.accelerate(layers, precision), picture), expected) < tolerance


@pytest.mark.parametrize(("constant", "level"), [(slice(0, 1), 1e7), (slice(0, 28), 1e-2)])
def test_constant_channels_do_not_make_ties_of_the_others(constant, level):
    x = torch.rand(2, 32, 8, 8)
    x[:, constant] = level
    pool = nn.Sequential(nn.MaxPool2d(2))
    assert torch.equal(input_gradient(plainnet.accelerate(pool, "fast"), x), input_gradient(pool, x))


def worst_channel(found, expected):
    return max(map(relative_error, found.unbind(1), expected.unbind(1)))


def assert_as_good_as_bfloat16(layers, x):
    """Which rounds each operand and each result to 8 bits. Here it is simulated for the operands alone."""

    def outcomes(module, x):
        y = module(x.requires_grad_())
        return y, torch.autograd.grad(y, x, torch.randn(y.shape, generator=torch.manual_seed(1)).to(y))[0]

    expected = outcomes(copy.deepcopy(layers).double(), x.double())
    limits = map(worst_channel, outcomes(copy.deepcopy(layers).bfloat16().float(), x.bfloat16().float()), expected)
    for limit, precise, *found in zip(
        limits,
        expected,
        *(outcomes(plainnet.accelerate(layers, "fast", frozen), x) for frozen in (False, True)),
        strict=True,
    ):
        assert max(worst_channel(each, precise) for each in found) < limit


SCALES = {
    "spread": lambda count: torch.logspace(-2, 2, count)[torch.randperm(count)],
    "alternating": lambda count: torch.tensor([1, 1e4]).repeat(count // 2),
    "one large": lambda count: torch.ones(count).index_fill(0, torch.tensor(5), 1e4),
    "one small": lambda count: torch.ones(count).index_fill(0, torch.tensor(5), 1e-4),
}


@examples(24)
@given(
    scales=st.sampled_from(list(SCALES)),
    channels=st.sampled_from([(38, 1), (64, 2), (160, 1)]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_channels_of_any_scale_keep_their_accuracy(scales, channels, layout):
    torch.manual_seed(0)
    (width, groups) = channels
    sizes = SCALES[scales](channels[0])
    first, second = (nn.Conv2d(width, width, 3, padding=1, groups=groups, bias=False) for _ in "12")
    first.weight.data *= sizes[:, None, None, None]
    second.weight.data /= sizes.view(groups, -1).repeat_interleave(width // groups, 0)[..., None, None]
    assert_as_good_as_bfloat16(nn.Sequential(first, second).to(memory_format=layout), torch.randn(9, width, 12, 12))


@pytest.mark.parametrize("ignored", ["by half of the filters", "by all"])
def test_large_channels_that_filters_ignore_do_no_harm(ignored):
    conv = nn.Conv2d(64, 64, 3, bias=False)
    x = torch.randn(9, 64, 14, 14)
    conv.weight.data[: 32 if ignored != "by all" else 64, 32:] = 0
    x[:, 32:] *= 1e4
    assert worst_channel(plainnet.accelerate(conv, "fast")(x), conv(x)) < 2e-3


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("images", [2, 9])
def test_a_frozen_dense_layer_keeps_its_accuracy_too(scales, images):
    layer = nn.Linear(1024, 1024, bias=False)
    sizes = SCALES[scales](1024)
    layer.weight.data /= sizes
    x = torch.randn(images, 1024) * sizes
    assert relative_error(plainnet.accelerate(layer, "fast", frozen=True)(x), layer(x)) < 1e-4
