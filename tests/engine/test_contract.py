"""What `accelerate` promises about standing in for the original."""

import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from float64_reference import randomise_norms, relative_error
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from samples import needs_torchscript
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from plainnet import PlainnetError, accelerate, build
from plainnet.kernels.constants import RELU


class UsersNet(nn.Module):
    def __init__(self):
        super().__init__()
        first = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        self.body = nn.Sequential(*first, nn.Sequential(nn.Conv2d(8, 20, 3, padding="same"), nn.ReLU()))
        self.head = nn.Linear(20 * 4 * 4, 5)

    def forward(self, x):
        x = self.body(x)
        return self.head(x.view(len(x), -1))


@pytest.fixture
def net():
    return randomise_norms(UsersNet()).eval()


@pytest.fixture
def x():
    return torch.randn(4, 3, 8, 8)


@pytest.fixture
def blocks(monkeypatch):
    """The blocks that reach the kernels."""
    from plainnet.engine.cpu import block

    seen = []
    run_block = block.run_block
    monkeypatch.setattr(block, "run_block", lambda x, *rest: seen.append(rest[0]) or run_block(x, *rest))
    return seen


def assert_close(found, expected):
    assert relative_error(found, expected) < 1e-5


def test_a_users_sequential_is_fused(net, x, blocks):
    assert_close(accelerate(net)(x), net(x))
    assert [(b.norm, b.activation, b.pool) for b in blocks] == [(net.body[1], RELU, True), (None, RELU, False)]


def test_the_original_is_left_on_pytorch(net, x, blocks):
    before = net(x)
    quick = accelerate(net)
    assert quick is not net and isinstance(quick, UsersNet) and type(net.body) is nn.Sequential
    assert torch.equal(net(x), before) and not blocks


def test_state_is_shared_both_ways(net, x):
    quick = accelerate(net)
    assert list(quick.state_dict()) == list(net.state_dict())
    assert all(
        a is b
        for a, b in zip([*quick.parameters(), *quick.buffers()], [*net.parameters(), *net.buffers()], strict=True)
    )
    net.train()
    assert quick.training and quick.body.training
    quick(x)
    assert net.body[1].num_batches_tracked == 1
    quick.eval()
    assert not any(layer.training for layer in net.modules())


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.body[0].weight.data.mul_(-2),
        lambda net: setattr(net.body[0], "weight", nn.Parameter(torch.randn(8, 3, 3, 3))),
        lambda net: net.load_state_dict(UsersNet().state_dict(), assign=True),
        lambda net: net.body[1].running_mean.add_(1),
        lambda net: net.body.__setitem__(2, nn.Tanh()),
        lambda net: net.body.insert(1, nn.Sequential(nn.Tanh())),
        lambda net: net.body.__delitem__(1),
        lambda net: setattr(net, "head", nn.Sequential(nn.Identity())),
        lambda net: prune.l1_unstructured(net.body[0], "weight", 0.5),
        lambda net: parametrizations.weight_norm(net.body[0]).parametrizations.weight.original0.data.mul_(3),
    ],
)
@pytest.mark.parametrize("through_proxy", [False, True])
def test_later_edits_are_seen(net, x, edit, through_proxy, blocks):
    quick = accelerate(net)
    before = quick(x)
    edit(quick if through_proxy else net)
    blocks.clear()
    expected = net(x)
    assert not blocks and not torch.equal(expected, before)
    assert_close(quick(x), expected)


@pytest.mark.parametrize("name", ["", "body", "body.0", "body.1", "body.2", "body.3", "body.4", "body.4.0", "head"])
def test_hooks_added_later_see_and_change_the_right_values(net, x, name, blocks):
    quick = accelerate(net)
    layer = net.get_submodule(name)
    seen = []
    quick(x)
    layer.register_forward_pre_hook(lambda module, args: seen.append((module, args[0].clone())))
    layer.register_forward_hook(lambda module, args, y: seen.append((module, y.clone())) or y + 1)
    assert_close(quick(x), net(x))
    assert len(seen) == 4 and len(blocks) == 4
    for (module, found), (_, expected) in zip(seen[:2], seen[2:], strict=True):
        assert module is layer and found.stride() == expected.stride()
        assert_close(found, expected)


def test_backward_hooks_fire(net, x):
    quick = accelerate(net)
    seen = []
    net.body[4][0].register_full_backward_hook(lambda module, incoming, outgoing: seen.append(incoming[0]))
    quick(x).sum().backward()
    net(x).sum().backward()
    assert_close(*seen)
    assert seen[0].stride() == seen[1].stride()


def test_global_hooks_see_every_layer(net, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        accelerate(net)(x)
    assert set(seen) == set(net.modules())


@mock.patch("plainnet.engine.patterns._FEWEST_CHANNEL_PAIRS", 0)
@settings(max_examples=300)
@given(
    shape=st.tuples(*[st.sampled_from([1, 2, 4])] * 4),
    widths=st.lists(st.sampled_from([1, 3]), min_size=1, max_size=2),
    tail=st.lists(st.sampled_from(["relu", "relu_", "pool"]), max_size=2, unique=True),
    norm=st.booleans(),
    formats=st.tuples(*[st.sampled_from([torch.contiguous_format, torch.channels_last])] * 2),
)
def test_strides_are_pytorchs(shape, widths, tail, norm, formats):
    assume("pool" not in tail or min(shape[2:]) >= 2 ** len(widths))
    make = {"relu": nn.ReLU, "relu_": lambda: nn.ReLU(True), "pool": lambda: nn.MaxPool2d(2)}
    layers = nn.Sequential()
    for inputs, outputs in zip([shape[1], *widths], widths, strict=False):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
        layers.extend([nn.BatchNorm2d(outputs)] * norm + [make[name]() for name in tail])
    layers.eval().to(memory_format=formats[0])
    x = torch.randn(shape).to(memory_format=formats[1])
    assert accelerate(layers)(x).stride() == layers(x).stride()


def test_an_output_can_be_edited_in_place(net, x):
    found, expected = (
        torch.autograd.grad(m.body[:1](x).mul_(2).sum(), net.body[0].weight) for m in (accelerate(net), net)
    )
    assert_close(found[0], expected[0])


def test_results_survive_later_calls(net):
    quick = accelerate(net.body)
    inputs = [torch.randn(8, 3, 32, 32, requires_grad=True) for _ in range(3)]
    outputs = [quick(x) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y, net.body(x))
        for _ in range(2):
            assert_close(
                torch.autograd.grad(y.sum(), x, retain_graph=True)[0], torch.autograd.grad(net.body(x).sum(), x)[0]
            )


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight / self.weight.std(), self.bias, padding=1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class RenamedConv(nn.Conv2d):
    pass


def test_layers_are_matched_by_what_they_do(x, blocks, monkeypatch):
    monkeypatch.setattr("plainnet.engine.patterns._FEWEST_CHANNEL_PAIRS", 0)
    impostor = type("ReLU", (nn.ReLU,), {"forward": lambda self, x: x.abs()})
    patched = nn.ReLU()
    patched.forward = torch.sin
    layers = nn.Sequential(
        *(Standardised(3, 4, 3), nn.ReLU()),
        *(RenamedConv(4, 4, 3, padding=1), nn.ReLU()),
        Residual(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3), impostor()),
        *(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3), patched),
    )
    assert_close(accelerate(layers)(x), layers(x))
    assert [block.activation == RELU for block in blocks] == [False, True, True, False, False, False]


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 3}, {"padding": (1, 0)}, {"padding": 3}, {"kernel_size": 7}]
)
def test_other_convolutions_run_on_pytorch(x, options):
    conv = nn.Conv2d(3, 18, **{"kernel_size": 3, **options})
    assert torch.equal(accelerate(nn.Sequential(conv))(x), conv(x))


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(3, 2), nn.MaxPool2d(2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(2)]
)
def test_other_pools_are_right(pool):
    layers = nn.Sequential(nn.Conv2d(3, 16, 3), pool)
    x = torch.randn(2, 3, 9, 9)
    assert_close(accelerate(layers)(x), layers(x))


def test_other_inputs_run_on_pytorch(net, x):
    quick = accelerate(net.body[:1])
    assert torch.equal(quick(x[0]), net.body[0](x[0]))
    assert quick(x[:0]).shape == (0, 8, 8, 8)
    with torch.autocast("cpu"):
        assert quick(x).dtype == torch.bfloat16
    assert torch.equal(quick.double()(x.double()), net.body[0](x.double()))
    assert quick.to("meta")(x.double().to("meta")).is_meta


def test_pytorchs_errors_stand():
    quick = accelerate(nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)))
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        quick(torch.randn(2, 5, 4, 4))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        quick(torch.randn(1, 3, 1, 1))
    with pytest.raises(PlainnetError, match="exact, fast"):
        accelerate(quick, precision="half")


def test_frozen_is_a_snapshot_in_evaluation_mode(net, x):
    expected = net(x.requires_grad_())
    expected_gradient = torch.autograd.grad(expected.sum(), x)[0]
    frozen = accelerate(net.train(), frozen=True)
    assert net.training and not frozen.train().training
    net.body[0].weight.data.zero_()
    for _ in range(2):
        x.grad = None
        (found := frozen(x)).sum().backward()
        assert_close(found, expected)
        assert_close(x.grad, expected_gradient)
    assert all(parameter.grad is None for parameter in [*net.parameters(), *frozen.parameters()])
    frozen.load_state_dict(net.state_dict())
    assert_close(frozen(x), net.eval()(x))


def test_a_snapshot_begins_with_the_originals_hooks(net, x):
    seen = []
    prune.l1_unstructured(net.body[0], "weight", 0.5)
    net.body[1].register_forward_hook(lambda module, args, y: seen.append(y.clone()))
    net.body[4][0].register_full_backward_hook(lambda module, incoming, outgoing: seen.append(incoming[0]))
    for module in (accelerate(net, frozen=True), net):
        module(x.requires_grad_()).sum().backward()
    assert len(seen) == 4
    assert_close(seen[0], seen[2])
    assert_close(seen[1], seen[3])


def test_later_hooks_and_pruning_belong_to_one_side(net, x):
    teacher = accelerate(net, frozen=True)
    expected = net(x)
    seen = []
    teacher.body[0].register_forward_hook(lambda *_: seen.append("teacher"))
    net.body[0].register_forward_hook(lambda *_: seen.append("student"))
    prune.l1_unstructured(teacher.body[4][0], "weight", 0.5)
    assert torch.equal(net(x), expected) and relative_error(teacher(x), expected) > 1e-3
    assert seen == ["student", "teacher"]


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.conv.register_forward_hook(self.record)

    def record(self, layer, args, y):
        self.latest = y

    def forward(self, x):
        self.conv(x)
        return self.latest


def test_a_hook_that_is_a_layers_own_method_follows_the_snapshot(x):
    net = Recorder()
    found = accelerate(net, frozen=True)(x)
    assert not hasattr(net, "latest")
    assert_close(found, net(x))


EDITS = {
    "data": lambda tensor, new: tensor.data.mul_(0.5).add_(new, alpha=0.5),
    "one value": lambda tensor, new: tensor.data.view(-1)[1:2].add_(3),
    "new data": lambda tensor, new: setattr(tensor, "data", new.clone()),
    "numpy": lambda tensor, new: tensor.detach().numpy().__imul__(0.9),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("copied", [False, True])
@torch.no_grad()
def test_a_snapshot_never_mixes_old_weights_with_new(edit, copied):
    net, other = (randomise_norms(build("vgg11_cifar", width=0.25, dense=(1024, 1024))).eval() for _ in "12")
    frozen = accelerate(net, frozen=True)
    x = torch.randn(2, 3, 32, 32)
    frozen = pickle.loads(pickle.dumps(frozen)) if copied else frozen
    for _ in range(3):  # enough for its kernels to be replayed
        before = frozen(x)
    for module in (net, frozen):
        for name, new in other.state_dict().items():
            if new.is_floating_point():
                EDITS[edit](module.state_dict(keep_vars=True)[name], new)
    assert relative_error(before, net(x)) > 1e-3
    assert_close(frozen(x), net(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "use",
    [
        lambda module, x: torch.func.jacrev(module)(x),
        lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True)(x),
        pytest.param(lambda module, x: torch.jit.trace(module, x)(x), marks=needs_torchscript),
        lambda module, x: module.double()(x.double()),
    ],
)
def test_a_snapshot_can_be_transformed(net, x, use):
    assert_close(use(accelerate(net, frozen=True), x), use(net, x))


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("name", ["body.0", "body.3", "body.4", "body"])
def test_an_old_style_backward_hook_sees_what_it_would(net, x, name):
    quick = accelerate(net)
    seen = []
    net.get_submodule(name).register_backward_hook(lambda module, incoming, outgoing: seen.append(incoming[0]))
    for module in (quick, net):
        module(x.requires_grad_()).sum().backward()
    assert_close(*seen)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 8), (3, 3)])
def test_counting_neighbours_in_a_mask_is_exact(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    mask = (torch.rand(1, inputs, 64, 64) > 0.97).float()
    nn.init.ones_(conv.weight)
    assert torch.equal(accelerate(conv)(mask), conv(mask)) and torch.equal(
        accelerate(nn.Sequential(conv))(mask), conv(mask)
    )


def test_a_lazily_negated_input():
    net = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False))
    view = torch.randn(1, 3, 8, 8, dtype=torch.cfloat).conj().imag
    assert_close(accelerate(net)(view), net(view))


@pytest.mark.parametrize("is_whole_module", [False, True])
@pytest.mark.parametrize("through_proxy", [False, True])
def test_a_parametrisation_comes_and_goes(net, x, is_whole_module, through_proxy):
    net = net.body[0] if is_whole_module else net
    quick = accelerate(net)
    edited = quick if through_proxy else net

    def conv():
        return edited if is_whole_module else edited.body[0]

    parametrizations.weight_norm(conv()).parametrizations.weight.original0.data.mul_(3)
    assert_close(quick(x), expected := net(x))
    assert type(parametrize.remove_parametrizations(conv(), "weight")).__name__ == "Conv2d"
    for module in (quick, net):
        assert_close(module(x), expected)


@pytest.mark.parametrize(
    "name",
    [
        "torch._C._has_storage",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._are_functorch_transforms_active",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._C.DisableTorchFunction",
        "torch.autograd.forward_ad._current_level",
    ],
)
def test_the_engine_steps_aside_when_a_private_name_has_gone(net, x, name, monkeypatch, blocks, caplog):
    monkeypatch.delattr(name)
    assert torch.equal(accelerate(net)(x), net(x)) and not blocks
    accelerate(net)
    assert caplog.text.count("kernels are off") == 1 and name.rpartition(".")[2] in caplog.text


@pytest.mark.parametrize("frozen", [False, True])
def test_copies_and_pickles_are_independent_and_still_fused(net, x, frozen, blocks):
    quick = accelerate(net, frozen=frozen)
    expected = net(x)
    torch.save(quick, file := io.BytesIO())
    copies = [copy.deepcopy(quick), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    quick.body[0].weight.data.zero_()
    for other in copies:
        assert_close(other(x), expected)
    assert len(blocks) == 4


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(net, x, training):
    def penalty_gradient(module):
        (slope,) = torch.autograd.grad(module(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), net.body[0].weight)[0]

    assert_close(penalty_gradient(accelerate(net.train(training))), penalty_gradient(net))


@pytest.mark.filterwarnings("ignore:Guards may run slower")
@pytest.mark.parametrize(
    "use",
    [
        lambda module, x: torch.func.jacrev(module)(x),
        lambda module, x: torch.autograd.functional.jacobian(module, x, vectorize=True),
        lambda module, x: torch.autograd.grad(checkpoint(module.forward, x, use_reentrant=False).sum(), x)[0],
        lambda module, x: torch.fx.symbolic_trace(module.body)(x),
        lambda module, x: torch.compile(module, backend="eager")(x),
    ],
)
def test_pytorchs_transformations_work(net, x, use):
    assert_close(use(accelerate(net), x.requires_grad_()), use(net, x))


def test_calls_from_several_threads(net):
    quick = accelerate(net.body)
    inputs = list(torch.randn(16, 8, 3, 32, 32))
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(pool.map(quick, inputs), inputs, strict=True):
            assert_close(found, net.body(x))


class Accelerating(torch.utils.data.Dataset):
    def __init__(self, quick, x):
        self.quick = quick
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.quick(self.x[index : index + 1])[0].detach()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_forked_loaders_can_call_it(net, x):
    quick = accelerate(net)
    expected = quick(x)
    loader = torch.utils.data.DataLoader(
        Accelerating(quick, x), len(x), num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert_close(next(iter(loader)), expected)


def test_second_derivatives_of_alexnets_layers():
    convs = [nn.Conv2d(3, 32, 11, 4, 2), nn.ReLU(), nn.Conv2d(32, 64, 5, padding=2, groups=2)]
    net = nn.Sequential(*convs, nn.Flatten(), nn.Linear(1024, 1024), nn.Tanh())
    x = torch.randn(5, 3, 20, 20, requires_grad=True)
    results = []
    for module in (accelerate(net), net):
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, *net.parameters()]))
    assert all(relative_error(*pair) < 1e-4 for pair in zip(*results, strict=True))


def test_a_convolution_over_the_whole_map_is_a_dense_layer():
    conv = nn.Conv2d(64, 1024, 4)
    x = torch.randn(5, 64, 4, 4)
    for layout in (torch.contiguous_format, torch.channels_last):
        found, expected = (net(x.contiguous(memory_format=layout)) for net in (accelerate(conv, frozen=True), conv))
        assert_close(found, expected)
        assert found.stride() == expected.stride()


def test_a_frozen_module_sees_a_loaded_state(net, x):
    quick = accelerate(net, frozen=True)
    other = randomise_norms(UsersNet()).eval()
    quick(x)
    quick.load_state_dict(other.state_dict())
    assert_close(quick(x), other(x))


@pytest.mark.parametrize("name", ["alexnet_cifar", "vgg11_cifar", "alexnet_2012"])
def test_replayed_calls_see_new_inputs_weights_and_hooks(name):
    net, other = (build(name, width=0.5, dense=(8,), size=67).eval() for _ in "12")
    quick = accelerate(net, frozen=True)
    inputs = torch.randn(5, 1, 3, 67, 67)
    seen = []
    with torch.inference_mode():
        results = [quick.features(x) for x in inputs[:3]]
    with torch.no_grad():
        results += [quick.features(x) for x in inputs[3:]]
        for x, result in zip(inputs, results, strict=True):
            assert_close(result, net.features(x))
        with ThreadPoolExecutor(3) as pool:
            assert all(map(torch.equal, pool.map(torch.no_grad()(quick.features), [*inputs] * 4), results * 4))
        quick.load_state_dict(randomise_norms(other).state_dict())
        assert_close(quick(inputs[0]), other(inputs[0]))
        quick.features[0].register_forward_hook(lambda *_: seen.append(1))
        quick(inputs[0])
    assert seen == [1]
