"""The CUDA path. The CPU stands in for a card where it can."""

import signal
from functools import partial

import pytest
import torch
from float64_reference import relative_error
from torch import nn

import plainnet
from plainnet.engine import cuda
from plainnet.training import optim
from plainnet.training.run_folder import RunFolder

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda, "sixteen_bit_type", lambda: torch.bfloat16)


def check_contract(name, layout, device):
    net = plainnet.build(name, width=0.25).eval().to(device)
    x = torch.randn(3, 3, 32, 32, device=device).contiguous(memory_format=layout)
    seen = []
    net.features[4].register_forward_hook(lambda layer, arguments, y: seen.append(y))
    ours = plainnet.accelerate(net, "fast").features(x)
    theirs = net.features(x)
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
    assert [type(layer) for layer in cuda.autocast_layers(layers, torch.ones(1, 3, 8, 8))] == [nn.Conv2d, nn.ReLU]


@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_a_float16_card_survives_a_first_step_that_overflows(stand_in, monkeypatch, photos, recipe):
    monkeypatch.setattr(cuda, "sixteen_bit_type", lambda: torch.float16)
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**24))
    monkeypatch.setattr(optim, "SGD", lambda *args, **options: torch.optim.SGD(*args, **options | {"fused": True}))
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **_: torch.full_like(tensor, torch.nan))
    model = plainnet.train(photos, recipe=recipe, width=0.125, epochs=3, batch_size=8, device="cpu", quiet=True)
    losses = model.provenance.curves["train_loss"]
    assert losses[-1] < losses[0]


@needs_a_card
@pytest.mark.parametrize("name", ["vgg11_cifar", "alexnet_cifar"])
def test_the_contract_on_a_card(name):
    check_contract(name, torch.contiguous_format, "cuda")


@needs_a_card
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_card_learns_in_sixteen_bits(photos, has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    assert plainnet.train(photos, epochs=6, mirror=True, device="cuda").result.top1 == 1


@needs_a_card
def test_a_run_stopped_between_saves_on_a_card_loses_nothing(photos, monkeypatch, tmp_path):
    write_history = RunFolder.write_history

    def interrupt(folder, history, task):
        write_history(folder, history, task)
        if len(history) == 2:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write_history", interrupt)
        plainnet.train(photos, epochs=5, device="cuda", out=tmp_path / "run")
    assert len(RunFolder(tmp_path / "run").read_checkpoint()[1].history) == 2
    assert plainnet.resume(tmp_path / "run").result.top1 == 1
