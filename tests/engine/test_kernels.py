import copy
import ctypes
import math
import os
import subprocess
import sys
import threading
from array import array
from pathlib import Path
from unittest import mock

import pytest
import torch
from float64_reference import TOLERANCES, errors_against_float64, examples, randomise_norms, relative_error
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn

import plainnet
from plainnet.engine.steps import Block
from plainnet.options import Runtime
from plainnet.runtime import computing

CHANNELS = st.sampled_from([1, 3, 16, 37, 64, 80, 130])
SIDES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 13, 18])
PRECISIONS = st.sampled_from(["exact", "fast"])
INPUT_LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
}


@pytest.fixture(autouse=True, scope="module")
def even_with_few_channels():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("plainnet.engine.patterns._FEWEST_CHANNEL_PAIRS", 0)
        yield


def block(inputs, outputs, norm=True, relu=True, pool=True, padding=1, bias=True):
    layers = [nn.BatchNorm2d(outputs)] * norm + [nn.ReLU()] * relu + [nn.MaxPool2d(2)] * pool
    return randomise_norms(nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=padding, bias=bias), *layers))


def assert_close_to_float64(layers, x, precision="exact"):
    errors = errors_against_float64(layers, x, precision)
    assert all(error < TOLERANCES[precision] for error in errors.values()), errors


def assert_inference_is_close(layers, x, precision):
    """Other paths: tiles are finished inside the convolution, and frozen filters are prepared."""
    expected = copy.deepcopy(layers).double()(x.double())
    with torch.no_grad():
        for frozen in (False,) if layers.training else (False, True):
            assert relative_error(plainnet.accelerate(layers, precision, frozen)(x), expected) < TOLERANCES[precision]


@examples(200)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 5, 33]), CHANNELS, SIDES, SIDES),
    outputs=CHANNELS,
    parts=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.sampled_from([1, 1, 1, 0, 2]), st.booleans()),
    training=st.booleans(),
    layout=st.sampled_from(list(INPUT_LAYOUTS)),
    weight_layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    threads=st.integers(1, 3),
    precision=PRECISIONS,
)
@example((1, 37, 1, 1), 37, (True, True, False, 1, True), False, "transposed", torch.contiguous_format, 2, "exact")
@example((120, 130, 2, 2), 130, (True, True, True, 1, True), True, "contiguous", torch.contiguous_format, 2, "exact")
def test_a_block_matches_float64(shape, outputs, parts, training, layout, weight_layout, threads, precision):
    norm, _, pool, padding, _ = parts
    height, width = (side + 2 * padding - 2 for side in shape[2:])
    assume(min(height, width) >= 1 + pool)
    assume(shape[0] * height * width >= 8 or not (norm and training))  # fewer is ill-conditioned in any float32
    assume(math.prod(shape[1:]) > 1 or not (norm and training))  # so is a lone weight, whose size the norm undoes
    torch.manual_seed(0)
    layers = block(shape[1], outputs, *parts).train(training).to(memory_format=weight_layout)
    x = INPUT_LAYOUTS[layout](torch.randn(shape))
    with computing(Runtime(threads=threads)):
        assert_close_to_float64(layers, x, precision)
        assert_inference_is_close(layers, x, precision)


@examples(80)
@given(
    kind=st.sampled_from([(3, 11, 4, 1), (2, 5, 2, 1), (5, 5, 1, 1), (64, 5, 1, 1), (96, 5, 1, 2), (288, 3, 1, 2)]),
    size=st.tuples(st.sampled_from([1, 3, 12]), st.integers(11, 30), st.integers(11, 14)),
    padding=st.integers(0, 2),
    weight_layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    precision=PRECISIONS,
)
def test_alexnets_convolutions_match_float64(kind, size, padding, weight_layout, precision):
    torch.manual_seed(0)
    (channels, taps, stride, groups) = kind
    (images, *sides) = size
    conv = nn.Conv2d(channels, 96, taps, stride, padding, groups=groups)
    layers = nn.Sequential(conv, nn.ReLU()).to(memory_format=weight_layout).eval()
    x = torch.randn(images, channels, *sides)
    assert_close_to_float64(layers, x, precision)
    assert_inference_is_close(layers, x, precision)
    assert plainnet.accelerate(layers)(x).stride() == layers(x).stride()


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("shape", "outputs"), [((1, 40, 66, 59), 70), ((10, 300, 13, 14), 520), ((30, 64, 4, 4), 192)])
def test_wide_tiles_and_shared_patches(shape, outputs, precision):
    layers = block(shape[1], outputs, pool=shape[2] % 2 == 0).eval()
    x = torch.randn(shape)
    assert_close_to_float64(layers, x, precision)
    assert_inference_is_close(layers, x, precision)


@given(
    sizes=st.tuples(st.sampled_from([1, 3, 4, 17, 130]), st.sampled_from([1040, 2048]), st.sampled_from([1009, 1100])),
    active=st.sampled_from([0.0, 0.2, 1.0]),
    precision=PRECISIONS,
    frozen=st.booleans(),
)
def test_dense_layers_match_float64(sizes, active, precision, frozen):
    torch.manual_seed(0)
    layer = nn.Linear(*sizes[1:])
    x = (torch.randn(sizes[:2]) * (torch.rand(sizes[:2]) < active)).requires_grad_()
    precise = copy.deepcopy(layer).double()
    gradient = torch.randn(sizes[::2]).relu()
    found = plainnet.accelerate(layer, precision, frozen)(x)
    expected = precise(x.double())
    assert "TrackedProduct" in str(found.grad_fn.next_functions) and found.stride() == expected.stride()
    ours = found, *torch.autograd.grad(found, [x] if frozen else [x, *layer.parameters()], gradient)
    theirs = expected, *torch.autograd.grad(expected, [x, *precise.parameters()], gradient.double())
    for pair in zip(ours, theirs, strict=False):
        assert relative_error(*pair) < (1e-4 if frozen and precision == "fast" else 1e-5)


@pytest.mark.parametrize(("images", "frozen"), [(1, True), (9, True), (9, False)])
def test_a_skipped_zero_does_not_hide_a_nan(images, frozen):
    layer = nn.Linear(1024, 1024)
    layer.weight.data[7, 5] = torch.nan
    x = torch.zeros(images, 1024)
    assert torch.equal(plainnet.accelerate(layer, frozen=frozen)(x).isnan(), layer(x).isnan())


@given(
    scales=st.tuples(st.sampled_from([1e-30, 1e-18, 1, 1e18, 1e30]), st.sampled_from([1e-3, 1e3])),
    pattern=st.sampled_from(["equal", "one channel", "empty"]),
)
def test_int16_neither_overflows_nor_loses_tiny_values(scales, pattern):
    """Equal channels meet equal filters head on, which is the largest sum that there can be."""
    conv = nn.Conv2d(160, 64, 3, bias=False)
    x = torch.rand(4, 1, 20, 20).repeat(1, 160, 1, 1) * scales[0]
    conv.weight.data.fill_(scales[1])
    x[:, {"equal": 160, "one channel": 1, "empty": 0}[pattern] :] = 0
    assert_close_to_float64(nn.Sequential(conv), x, "fast")


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_int16_keeps_what_is_not_finite(poison):
    layers = block(64, 64, False, False, False)
    x = torch.randn(8, 64, 16, 16)
    x[2, 9, 5, 5] = poison
    found = plainnet.accelerate(layers, "fast")(x)
    expected = layers(x)
    assert not found[~expected.isfinite()].isfinite().any() and found[3:].isfinite().all()
    ours, theirs = (torch.autograd.grad(y.sum(), layers[0].weight)[0] for y in (found, expected))
    assert not ours[~theirs.isfinite()].isfinite().any()


@pytest.mark.parametrize("training", [True, False])
def test_a_whole_network_matches_float64(training):
    assert_close_to_float64(plainnet.build("vgg11_cifar").features.train(training), torch.randn(16, 3, 32, 32))


@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"momentum": 0.4, "eps": 0.1}]
)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_options(options, training):
    layers = nn.Sequential(nn.Conv2d(5, 9, 3, padding=1), nn.BatchNorm2d(9, **options), nn.ReLU())
    layers(torch.randn(2, 5, 4, 4))
    assert_close_to_float64(layers.train(training), torch.randn(4, 5, 6, 6))


def test_a_large_mean_does_not_cancel_the_variance():
    layers = block(4, 8, relu=False, pool=False, padding=0)
    layers[1].momentum = 1.0
    x = torch.randn(8, 4, 20, 20) + 1000
    plainnet.accelerate(layers)(x)
    expected = layers[0].double()(x.double()).var((0, 2, 3))
    assert relative_error(layers[1].running_var, expected) < 1e-3  # the mean of the squares would leave no digit


def test_ties_in_a_pool_go_to_the_first():
    layers = block(1, 1, norm=False)
    nn.init.zeros_(layers[0].weight), nn.init.ones_(layers[0].bias)
    x = torch.randn(2, 1, 6, 6)
    found, expected = (
        torch.autograd.grad(net(x).sum(), layers[0].weight)[0] for net in (plainnet.accelerate(layers), layers)
    )
    torch.testing.assert_close(found, expected)


@examples(100)
@given(
    side=st.sampled_from([2, 5, 8]),
    parts=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    training=st.booleans(),
    where=st.integers(0, 5),
    place=st.integers(0, 10_000),
)
def test_nan_is_never_turned_into_a_number(side, parts, training, where, place):
    torch.manual_seed(0)
    layers = block(5, 6, *parts).train(training)
    x = torch.randn(2, 5, side, side)
    gradient = torch.randn_like(layers(x))
    tensors = [x, gradient, *layers.parameters()]
    poisoned = tensors[where % len(tensors)].data.view(-1)
    poisoned[place % len(poisoned)] = torch.nan
    quick = plainnet.accelerate(layers)
    wanted = [x.requires_grad_(), *layers.parameters()]

    expected = layers(x)
    found = quick(x)
    with torch.no_grad():
        assert quick(x).isnan()[expected.isnan()].all()
    assert found.isnan()[expected.isnan()].all()
    gradients = (torch.autograd.grad(y, wanted, gradient) for y in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert ours.isnan()[theirs.isnan()].all()


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_results_repeat_bit_for_bit(precision):
    layers = nn.Sequential(block(3, 70), block(70, 140))
    x = torch.randn(40, 3, 12, 12)
    quick = plainnet.accelerate(layers, precision)
    first, *others = (torch.autograd.grad(quick(x).square().sum(), list(layers.parameters())) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("images", "frozen"), [(2, False), (2, True), (48, False), (48, True)])
def test_results_do_not_depend_on_the_thread_count(monkeypatch, precision, images, frozen):
    monkeypatch.setattr("plainnet.engine.cpu.memory._LARGEST_OWN_SCRATCH", 1 << 19)  # so that both kinds are used
    layers = nn.Sequential(
        block(3, 40), block(40, 272, pool=False), block(272, 64), nn.Flatten(), nn.Linear(1024, 2100)
    )
    x = torch.randn(images, 3, 16, 16, requires_grad=True)
    gradient = torch.randn(images, 2100)
    results = []
    for threads in (1, 3, 16):
        quick = plainnet.accelerate(copy.deepcopy(layers), precision, frozen)
        with computing(Runtime(threads=threads)):
            y = quick(x) if frozen or images > 3 else quick[:3](x).flatten(1)  # PyTorch's own product may vary
            wanted = [tensor for tensor in (x, *quick[:3].parameters()) if tensor.requires_grad]
            results.append([y, *torch.autograd.grad(y, wanted, gradient[:, : y.shape[1]]), *quick.buffers()])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@examples(20)
@given(st.tuples(st.booleans(), st.booleans(), st.booleans()), st.sampled_from([3, 40]), PRECISIONS)
def test_a_block_with_tanh_matches_float64(choices, channels, precision):
    torch.manual_seed(0)
    norm, pool, training = choices
    layers = block(channels, 21, norm, relu=False, pool=False).extend([nn.Tanh()] + [nn.MaxPool2d(2)] * pool)
    x = torch.randn(5, channels, 7, 10)
    assert set(plainnet.coverage(plainnet.accelerate(layers), x).values()) == {"kernels"}
    assert_close_to_float64(layers.train(training), x, precision)
    assert_inference_is_close(layers, x, precision)


def test_tanh_is_accurate_from_the_tiny_to_the_huge():
    sizes = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 12, 1500), torch.tensor([torch.nan])])
    layers = nn.Sequential(nn.Conv2d(1, 2 * len(sizes), 3), nn.Tanh())
    layers[0].bias.data = torch.cat([sizes, -sizes])
    found = plainnet.accelerate(layers)(torch.zeros(1, 1, 3, 3)).flatten()
    torch.testing.assert_close(found.double(), layers[0].bias.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert found.nan_to_num().abs().max() == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_wide_stages_take_a_few_images_at_a_time(monkeypatch, frozen):
    monkeypatch.setattr("plainnet.engine.executor._FEWEST_WIDE_PIXELS", 100)
    monkeypatch.setattr("plainnet.engine.executor._VALUES_PER_THREAD", 0)
    monkeypatch.setattr("plainnet.engine.executor._FEWEST_WIDE_VALUES", 0)
    monkeypatch.setattr("plainnet.engine.executor._VALUES_AT_A_TIME", 2 * 16 * 32 * 32)
    layers = nn.Sequential(block(3, 16, pool=False), block(16, 16), block(16, 16), block(16, 20)).eval()
    x = torch.randn(5, 3, 32, 32)
    with torch.no_grad(), mock.patch.object(Block, "run", autospec=True, side_effect=Block.run) as run:
        assert relative_error(plainnet.accelerate(layers, frozen=frozen)(x), layers(x)) < 1e-5
        assert [len(call.args[1]) for call in run.call_args_list] == [2] * 6 + [1] * 3 + [5]
        assert relative_error(plainnet.accelerate(layers.train())(x), layers(x)) < 1e-5  # by the batch's statistics


@pytest.mark.parametrize("precision", ["exact", "fast"])
@torch.no_grad()
def test_nor_do_results_depend_on_how_many_images_that_is(monkeypatch, precision):
    layers = nn.Sequential(block(3, 64, pool=False), block(64, 64), block(64, 96)).eval()
    x = torch.randn(3, 3, 46, 46)
    whole = plainnet.accelerate(layers, precision)(x)
    monkeypatch.setattr("plainnet.engine.executor._VALUES_AT_A_TIME", 0)
    monkeypatch.setattr("plainnet.engine.executor._VALUES_PER_THREAD", 0)
    monkeypatch.setattr("plainnet.engine.executor._FEWEST_WIDE_VALUES", 0)
    assert torch.equal(plainnet.accelerate(layers, precision)(x), whole)


def test_kernels_run_on_pytorchs_threads_which_last_between_launches(monkeypatch):
    from plainnet.engine.cpu import threads

    seen = []
    note = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *_: seen.append(threading.get_native_id()))
    monkeypatch.setattr(threads.worker, "address", ctypes.cast(note, ctypes.c_void_p).value)
    with computing(Runtime(threads=3)):
        for _ in range(5):
            threads.start(array("q", [0] * 8), 3)
    assert len(seen) == 15 and len(set(seen)) == 3


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this processor cannot run AVX2")
def test_avx2_kernels_compile_once_with_a_message_and_no_c_compiler(tmp_path):
    script = """
import torch, test_kernels as t
from plainnet.engine import worth
worth.gains = lambda *_: True
t.assert_close_to_float64(t.block(37, 70), torch.randn(9, 37, 9, 6))
t.assert_close_to_float64(t.block(32, 48), torch.randn(9, 32, 2, 2))
t.assert_close_to_float64(t.block(150, 40), torch.randn(20, 150, 9, 6), "fast")
layer, x = torch.nn.Linear(1040, 1009), torch.randn(9, 1040)
assert t.relative_error(t.plainnet.accelerate(layer)(x), layer(x)) < 1e-5
from plainnet.kernels import target, winograd
print(target.LANES, winograd.convolve.code.cache_hits)
"""
    here = Path(__file__).parent
    environment = os.environ | {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([str(here), str(here.parent)]),
        "PATH": "",
    }
    cold, warm = (
        subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True) for _ in "12"
    )
    assert (cold.stdout, cold.stderr.count("Compiling")) == ("8 0\n", 1), cold.stderr
    assert (warm.stdout, warm.stderr) == ("8 1\n", "")
