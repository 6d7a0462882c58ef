"""What reaches the kernels, however a network is called, and what stays on PyTorch."""

import pytest
import torch
from float64_reference import relative_error
from torch import nn

import plainnet
from plainnet.engine.executor import Executor


@pytest.fixture
def runs(monkeypatch):
    """The convolutions that the kernels have run."""
    seen = []
    run_steps = Executor.run_steps

    def counted(self, steps, *rest):
        seen.extend(step for step in steps if step.weight is not None)
        return run_steps(self, steps, *rest)

    monkeypatch.setattr(Executor, "run_steps", counted)
    return seen


class Metric(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1)
        self.features = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3))

    def forward(self, x):
        return self.features(self.first(x))

    def update(self, x):
        return self.features[2:](self.features[:2](self.first(x)))


def loop(net, x):
    x = net.first(x)
    for layer in net.features:
        x = layer(x)
    return x


WAYS = {
    "a loop": loop,
    "forward": lambda net, x: net.forward(x),
    "another method, and slices": lambda net, x: net.update(x),
    "layers in a new container": lambda net, x: nn.Sequential(net.first, *net.features.children())(x),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_calling_reaches_the_kernels(way, frozen, runs):
    net = Metric()
    x = torch.rand(2, 3, 15, 15, requires_grad=True)
    found = WAYS[way](plainnet.accelerate(net, frozen=frozen), x)
    expected = net(x)
    assert len(runs) == 3 and relative_error(found, expected) < 1e-5 and found.stride() == expected.stride()
    assert relative_error(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected))) < 1e-5


def test_a_method_that_the_module_wraps_for_itself_as_torchmetrics_does(runs):
    net = Metric()
    update = net.update
    seen = []
    net.update = lambda x: seen.append(update(x))
    x = torch.rand(2, 3, 15, 15)
    net.update(x)
    assert not runs
    plainnet.accelerate(net).update(x)
    assert len(runs) == 3 and relative_error(*seen) < 1e-5


def test_a_layer_of_a_stand_in_is_still_the_originals():
    net = Metric()
    layer = plainnet.accelerate(net).features[0]
    assert isinstance(layer, nn.Conv2d) and layer.weight is net.features[0].weight
    assert {layer: "found"}[net.features[0]] == "found"
    assert type(layer) in (nn.Conv2d,) and type(layer) in {nn.Conv2d} and type(layer) not in (nn.Linear,)
    assert sum(type(each) is nn.Conv2d for each in plainnet.accelerate(net).modules()) == 3


@pytest.mark.by_size
def test_small_work_stays_on_pytorch_bit_for_bit(runs):
    net = plainnet.build("vgg11_cifar", width=0.125).eval()
    quick = plainnet.accelerate(net)
    small = torch.rand(1, 3, 32, 32)
    assert torch.equal(quick(small), net(small)) and not runs
    assert plainnet.coverage(quick, small)["features.0"] == "too little work to gain at this size"
    quick(torch.rand(256, 3, 32, 32))
    assert len(runs) == 8


@pytest.mark.by_size
@torch.no_grad()
def test_an_earlier_input_does_not_decide_where_a_later_one_runs():
    layer = nn.Linear(2048, 2048)
    dense = torch.randn(40, 2048)
    sparse = dense * (dense > 1)
    quick = plainnet.accelerate(layer)
    assert torch.equal(quick(dense), layer(dense))
    assert torch.equal(quick(sparse), plainnet.accelerate(layer)(sparse)) and not torch.equal(
        quick(sparse), layer(sparse)
    )


@pytest.mark.by_size
def test_a_small_pool_still_finds_the_ties_of_a_large_convolution(runs):
    layers = nn.ModuleList([nn.Conv2d(64, 64, 3), nn.ReLU(True), nn.MaxPool2d(2)])
    x = torch.ones(1, 64, 66, 66).contiguous(memory_format=torch.channels_last).requires_grad_()
    found, expected = (nn.Sequential(*each)(x) for each in (plainnet.accelerate(layers), layers))
    assert runs and relative_error(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected))) < 1e-5


def test_coverage_gives_reasons_and_leaves_no_trace():
    net = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.Conv2d(16, 16, 1),
        nn.GELU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(576, 2),
    )
    quick = plainnet.accelerate(net)
    x = torch.rand(2, 3, 8, 8)
    random_state = torch.get_rng_state()
    reasons = plainnet.coverage(quick, x)
    assert [reasons[name] for name in "01236"] == [
        "kernels",
        "kernels",
        "1x1 of stride 1 has no kernel",
        "GELU has no kernel",
        "too few weights to gain",
    ]
    assert not net[1].running_mean.any() and torch.equal(random_state, torch.get_rng_state())
    assert plainnet.coverage(quick.double(), x.double())["0"] == "the input is not float32 on the CPU"
    with pytest.raises(plainnet.PlainnetError, match="accelerate"):
        plainnet.coverage(net, x)
