"""The CUDA path is made of stock operations, so all but the last test check its logic with the CPU standing in."""

import copy
from functools import partial

import pytest
import torch
from float64_reference import relative_error
from torch import nn

import plainnet
from plainnet.engine import cuda, executor
from plainnet.training import optimisers


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda, "sixteen_bit_type", lambda: torch.bfloat16)
    monkeypatch.setattr(executor, "_leading_steps", lambda layers, x: ([], 0, None))


def check_contract(name, layout, device):
    net = plainnet.build(name, width=0.25).eval().to(device)
    x, seen = torch.randn(3, 3, 32, 32, device=device).contiguous(memory_format=layout), []
    net.features[4].register_forward_hook(lambda layer, arguments, y: seen.append(y))
    ours, theirs = plainnet.accelerate(net, "fast").features(x), net.features(x)
    for found, expected in ((ours, theirs), seen):
        assert found.dtype == torch.float32 and found.is_contiguous() == expected.is_contiguous()
        assert 1e-5 < relative_error(found.cpu(), expected.cpu()) < 0.05
    plainnet.accelerate(net, "fast")(x).sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in net.parameters())


@pytest.mark.parametrize("name", ["vgg11_cifar", "alexnet_cifar"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_hooks_and_callers_see_float32_in_pytorchs_layout(stand_in, name, layout):
    check_contract(name, layout, "cpu")


def test_lrn_stays_in_float32(stand_in):
    layers = list(plainnet.build("alexnet_cifar").features)
    assert [type(layer) for layer in cuda.leading_layers(layers, torch.ones(1, 3, 8, 8))] == [nn.Conv2d, nn.ReLU]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_network_compiles_as_one_graph(stand_in, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="eager", fullgraph=True))
    net, x = plainnet.build("alexnet_cifar", width=0.25).eval(), torch.randn(4, 3, 32, 32)
    assert 1e-5 < relative_error(cuda.Compiled(copy.deepcopy(net), graphs=True)(x), net(x)) < 0.05


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_without_a_compiler_one_line_says_so_and_a_networks_own_error_stands(stand_in, monkeypatch, capfd):
    def no_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=no_compiler))
    net, x = plainnet.build("vgg11_cifar", width=0.25).eval(), torch.randn(4, 3, 32, 32)
    compiled = cuda.Compiled(net, graphs=False)
    assert all(relative_error(compiled(x), net(x)) < 0.05 for _ in "12")
    (line,) = capfd.readouterr().err.splitlines()
    assert "torch.compile failed" in line and "No working C++ compiler" in line
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        cuda.Compiled(net, graphs=False)(x[:, :2])


@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_a_float16_card_survives_a_first_step_that_overflows(stand_in, monkeypatch, photos, recipe):
    monkeypatch.setattr(cuda, "sixteen_bit_type", lambda: torch.float16)
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**24))
    monkeypatch.setattr(optimisers, "SGD", lambda *args, **options: torch.optim.SGD(*args, **options | {"fused": True}))
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: torch.full_like(tensor, torch.nan))
    model = plainnet.train(photos, recipe=recipe, width=0.125, epochs=3, batch_size=8, device="cpu", quiet=True)
    losses = model.provenance.curves["train_loss"]
    assert losses[-1] < losses[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")
def test_on_a_card(photos):
    check_contract("vgg11_cifar", torch.contiguous_format, "cuda")
    assert plainnet.train(photos, epochs=3, mirror=True, device="cuda").result.top1 == 1
