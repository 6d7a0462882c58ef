import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import plainnet
from plainnet.nets.options import Options, vary
from plainnet.nets.taps import Output
from plainnet.training.init import initialise
from plainnet.training.layer_schedule import LayerSchedule, Span, blocks_of, spans_for
from plainnet.training.recipes import TUNED, scaled
from plainnet.training.train import Trainer

NARROW = {"arch": "vgg16_cifar", "width": 0.125, "device": "cpu"}
train = partial(plainnet.train, **NARROW, quiet=True)


def recipe(run):
    return json.loads(Path(run, "settings.json").read_text())["recipe"]


@pytest.mark.parametrize(
    ("name", "options", "epochs", "late"),
    [
        ("vgg11_cifar", {}, 24, "5_2"),
        ("vgg16_cifar", {}, 4, "3_3 4_2 4_3 5_2 5_3"),
        ("vgg16_cifar", {}, 24, "3_3 4_3 5_2 5_3"),
        ("vgg19_cifar", {}, 24, "3_3 3_4 4_3 4_4 5_2 5_3 5_4"),
        ("vgg16_cifar", {"activation": "tanh"}, 4, ""),
        ("vgg11_cifar", {"widths": (8, 8, 8, 8, 8, 16, 8, 16)}, 4, ""),
        ("alexnet_cifar", {}, 4, "4"),
        ("alexnet_cifar", {}, 8, ""),
    ],
    ids=str,
)
def test_only_layers_that_can_be_the_identity_start_late(name, options, epochs, late):
    spans = spans_for(vary(name, Options(**options)), epochs)
    assert [name.removeprefix("conv") for name, span in spans.items() if span.start] == late.split()


def test_the_first_layers_finish_in_order_and_later_in_a_longer_run():
    table = vary("vgg16_cifar", Options())
    ends = [[span.end for span in spans_for(table, epochs).values()][:4] for epochs in (0.1, 4, 8)]
    assert ends == [[0.1, 0.4, 0.55, 0.7], [0.1, 0.4, 0.55, 0.7], [0.1, 0.7, 0.775, 0.85]]


@pytest.mark.parametrize(
    ("name", "options", "method"),
    [
        ("vgg19_cifar", {}, "whitened"),
        ("alexnet_cifar", {"dropout": 0}, "unit_variance"),
        ("alexnet_cifar", {"dropout": 0, "batch_norm": True}, "unit_variance"),
    ],
    ids=str,
)
def test_late_layers_change_no_answer_while_they_wait_or_as_they_join(name, options, method):
    net = plainnet.build(name, width=0.125, **options)
    schedule = LayerSchedule(net, spans_for(vary(name, net.options), 4), 100)
    late = schedule.waiting(0)
    x = torch.randn(16, 3, 32, 32)
    initialise(net, method, x, late=late)
    shallow = Output(net, net.describe()[-1].name, without=blocks_of(net, late))
    torch.testing.assert_close(net.eval()(x), shallow(x), rtol=1e-3, atol=1e-5)
    net.train()
    schedule.join(schedule.spans[late[0]].start, x, "exact")
    torch.testing.assert_close(net(x), shallow(x), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("settings", [{"epochs": 3}, {"epochs": 1, "batch_size": 64}], ids=str)
def test_every_layer_trains_within_its_span_and_only_then(photos, monkeypatch, settings):
    moved = {}
    step = Trainer.step

    def watched(self, *arguments):
        convs = self.model.net.layers(torch.nn.Conv2d)
        before = {name: conv.weight.clone() for name, conv in convs.items()}
        totals = step(self, *arguments)
        for name, conv in convs.items():
            span = self.layer_schedule.spans.get(name)
            assert torch.equal(conv.weight, before[name]) == bool(span and self.steps_done() not in span)
            moved[name] = moved.get(name) or not torch.equal(conv.weight, before[name])
        return totals

    monkeypatch.setattr(Trainer, "step", watched)
    model = train(photos, **settings)
    assert len(moved) == 13 and all(moved.values())
    plainnet.build("vgg16_cifar", 3, width=0.125).load_state_dict(model.net.state_dict())


def test_a_rate_falls_to_zero_with_its_span():
    net = plainnet.build("vgg11_cifar", width=0.125)
    schedule = LayerSchedule(net, {"conv1_1": Span(end=0.5), "conv5_2": Span(start=0.8)}, 100)
    for step, early in ((0, 1), (25, 0.5), (50, 0), (90, 0)):
        rates = {parameter: (1 - step / 100) * taper for parameter, taper in schedule.tapers(step).items()}
        assert rates[net.layer("conv1_1").weight] == rates[net.layer("bn1_1").bias] == pytest.approx(early)
        assert rates[net.layer("conv5_2").weight] == pytest.approx(1 - step / 100)


def test_a_run_that_is_stopped_after_every_step_equals_an_unbroken_one(photos, monkeypatch):
    options = {"epochs": 3, "photos": True}
    train(photos, out="whole", **options)
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments))
    with pytest.raises(KeyboardInterrupt):
        train(photos, out="broken", **options)
    for _ in range(7):
        with pytest.raises(KeyboardInterrupt):
            plainnet.resume("broken", quiet=True)
    monkeypatch.setattr(Trainer, "step", step)
    plainnet.resume("broken", quiet=True)
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_one_flag_turns_it_off_and_so_does_varying_the_network(photos):
    assert not recipe(train(photos, epochs=1, layer_schedule=False).run)["spans"]
    compare = partial(plainnet.compare, photos, **NARROW, epochs=1, seeds=1, quiet=True)
    compare("drop_conv", [None, "conv3_3"], arms="networks")
    compare("layer_schedule", [True, False], arms="schedules")
    assert [bool(recipe(run)["spans"]) for run in Path("networks").iterdir()] == [False, False]
    assert sorted(bool(recipe(run)["spans"]) for run in Path("schedules").iterdir()) == [False, True]


@pytest.mark.parametrize(("epochs", "rate"), [(1, 0.198), (4, 0.198), (5, 0.1771), (8, 0.14), (24, 0.0971)])
def test_only_a_short_scheduled_run_takes_longer_steps(epochs, rate):
    assert scaled(TUNED, {"epochs": epochs}, 49_500, 32, is_scheduled=True).learning_rate == rate
    assert scaled(TUNED, {"epochs": epochs}, 49_500, 32).learning_rate == min(rate, 0.14)
    assert scaled(TUNED, {"epochs": epochs, "learning_rate": 0.3}, 49_500, 32, is_scheduled=True).learning_rate == 0.3


def test_a_span_for_a_layer_that_is_not_there_is_named(trained):
    shutil.copytree(trained.run, "run")
    settings = Path("run/settings.json")
    settings.write_text(settings.read_text().replace('"conv5_2"', '"conv9_9"'))
    with pytest.raises(plainnet.PlainnetError, match="conv9_9"):
        plainnet.resume("run")


@pytest.mark.parametrize("conflict", [{"recipe": "classic"}, {"size": 96}], ids=str)
def test_it_is_refused_where_there_is_none(photos, conflict):
    with pytest.raises(plainnet.PlainnetError, match="--layer-schedule"):
        train(photos, layer_schedule=True, **conflict)
