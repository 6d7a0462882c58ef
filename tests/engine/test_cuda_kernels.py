"""The Triton kernels against PyTorch in float64. Without a card they run in Triton's interpreter, on the CPU."""

import copy
import math

import pytest
import torch
from float64_reference import examples, randomise_norms, relative_error
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import plainnet
from plainnet.engine import cuda
from plainnet.engine.distance import distance_in_pytorch, unit_distance
from plainnet.options import Runtime
from plainnet.runtime import computing

pytest.importorskip("triton", reason="Triton is not installed. It is only for Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, from lanes that a card would mask
LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])


@pytest.fixture(autouse=True, scope="module")
def on_the_kernels():
    with pytest.MonkeyPatch.context() as patch, computing(Runtime()):
        patch.setattr(cuda, "FEWEST_VALUES", 0)
        if DEVICE == "cpu":
            patch.setattr(cuda, "DEVICE_TYPE", "cpu")
            patch.setattr(cuda, "sixteen_bit_type", lambda: torch.float16)  # the interpreter cannot round to bfloat16
        yield


def functions_behind(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [following for following, _ in node.next_functions if following]
    return {type(node).__name__ for node in nodes}


def check(layers, x, kernel, tolerance=1e-4, precision="exact"):
    layers = randomise_norms(layers).to(DEVICE)
    x = x.to(DEVICE).requires_grad_()
    precise = copy.deepcopy(layers).double()
    precise_x = x.detach().double().requires_grad_()
    found = plainnet.accelerate(layers, precision)(x)
    expected = precise(precise_x)
    assert f"{kernel}Backward" in functions_behind(found)
    assert found.dtype == torch.float32 and found.is_contiguous() == copy.deepcopy(layers)(x).is_contiguous()
    gradient = torch.randn_like(found)
    found.backward(gradient)
    expected.backward(gradient.double())
    assert relative_error(found, expected) < tolerance
    for ours, theirs in zip([x, *layers.parameters()], [precise_x, *precise.parameters()], strict=True):
        if ours.requires_grad:
            assert ours.grad.stride() == ours.stride() or ours is x
            assert (ours.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm() + 1e-9 * gradient.norm()


@examples(25)
@given(
    st.sampled_from([3, 8, 20]),
    st.sampled_from([8, 70]),
    st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(2, 9)),
    st.sampled_from([None, "batch", "stored", "bare"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    LAYOUTS,
)
def test_blocks(channels, filters, sizes, norm, choices, layout):
    torch.manual_seed(0)
    has_bias, has_relu, has_pool, is_trained = choices
    layers = nn.Sequential(nn.Conv2d(channels, filters, 3, padding=1, bias=has_bias))
    if norm:
        layers.append(nn.BatchNorm2d(filters, affine=norm != "bare", track_running_stats=norm != "bare"))
    layers.extend([nn.ReLU()] * (has_relu or not (norm or has_pool)) + [nn.MaxPool2d(2)] * has_pool)
    layers.train(norm != "stored").requires_grad_(is_trained)
    x = torch.randn(sizes[0], channels, *sizes[1:]).contiguous(memory_format=layout)
    check(layers, x, "_FusedBlock")


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_of_maps_far_from_zero_with_several_tiles_to_a_program(momentum, monkeypatch):
    from plainnet.engine.cuda import block

    monkeypatch.setattr(block, "count_programs", lambda pixels, _, summing=False: (3, 3) if summing else (16, 16))
    layers = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8, momentum=momentum), nn.ReLU()).to(DEVICE)
    precise = copy.deepcopy(layers).double()
    x = 100 + torch.randn(5, 4, 12, 12, device=DEVICE)
    for _ in range(2):
        assert relative_error(plainnet.accelerate(layers)(x), precise(x.double())) < 1e-4
    for ours, theirs in zip(layers.buffers(), precise.buffers(), strict=True):
        assert relative_error(ours, theirs.double()) < 1e-4
    check(layers, x - 100, "_FusedBlock")


@examples(10)
@given(st.sampled_from([(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 1)]), st.integers(3, 8), LAYOUTS)
def test_pools(window, side, layout):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.MaxPool2d(*window), nn.Conv2d(70, 4, 3, padding=1))
    x = torch.randint(3, (2, 70, side, 7)).float()  # with ties
    check(layers, x.contiguous(memory_format=layout), "Pool")


@pytest.mark.parametrize(("size", "channels"), [(3, 2), (5, 70)])
def test_lrn(size, channels):
    check(nn.Sequential(nn.LocalResponseNorm(size, 0.5, k=2)), torch.randn(2, channels, 3, 7), "Normalise")


@pytest.mark.parametrize(("side", "padding"), [(27, 0), (30, 2)])
def test_strided_and_grouped_layers(side, padding):
    layers = nn.Sequential(nn.Conv2d(3, 32, 11, 4, padding), nn.ReLU(), nn.Conv2d(32, 32, 5, 1, 2, groups=2), nn.ReLU())
    check(layers, torch.randn(2, 3, side, side + 1), "_FusedBlock")


def small_network():
    block = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    rest = nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 1, 1)
    return nn.Sequential(*block, *rest)


def test_sixteen_bits():
    check(small_network(), torch.randn(2, 3, 8, 8), "_FusedBlock", 0.3, "fast")  # some ReLUs and pools choose otherwise


def test_under_autocast_each_output_has_pytorchs_type():
    layers = small_network().to(DEVICE)
    x = torch.randn(2, 3, 8, 8, device=DEVICE)
    with torch.autocast("cuda", enabled=DEVICE == "cuda"):
        for length in (4, 6, 8):
            found = plainnet.accelerate(layers[:length])(x)
            expected = layers[:length](x)
            assert "_FusedBlockBackward" in functions_behind(found)
            assert found.dtype == expected.dtype and relative_error(found, expected) < 0.02


@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives(training):
    layers = randomise_norms(small_network()).train(training).to(DEVICE)
    x = torch.randn(2, 3, 6, 6, device=DEVICE, requires_grad=True)
    results = []
    for net in (plainnet.accelerate(layers), layers):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), layers[0].weight)[0])
    assert relative_error(*results) < 1e-3


def test_a_nan_never_becomes_a_number():
    layers = small_network().eval().to(DEVICE)
    x = torch.randn(2, 3, 8, 8, device=DEVICE)
    x[0, 0, 5, 5] = math.nan
    found = plainnet.accelerate(layers)(x)
    assert found[0, :, 2, 2].isnan().all() and found[1].isfinite().all()


@pytest.mark.parametrize(("channels", "targets"), [(5, 2), (192, 1)])
def test_unit_distance(channels, targets):
    a, b = (torch.randn(count, channels, 3, 5, device=DEVICE).relu().requires_grad_() for count in (2, targets))
    weights = torch.rand(channels, device=DEVICE)
    a.data[0, :, 0, 0] = 0
    found = unit_distance(a, b, weights)
    expected = distance_in_pytorch(a.double(), b.double(), weights.double())
    assert "_DistanceBackward" in functions_behind(found) and relative_error(found, expected) < 1e-5
    assert not unit_distance(a, a, weights).any()
    gradient = torch.randn_like(found)
    pairs = zip(*(torch.autograd.grad(y, (a, b), gradient) for y in (found, expected)), strict=True)
    for maps, (ours, theirs) in zip((a, b), pairs, strict=True):
        assert ours.isfinite().all() and relative_error(ours[maps > 0], theirs[maps > 0]) < 1e-4
