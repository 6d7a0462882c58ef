"""Other machines' devices, as PyTorch reports them there."""

import pytest
import torch

from plainnet import PlainnetError, processes
from plainnet.devices import choose_device
from plainnet.runtime import advising_on_memory

USUAL_WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def machine(monkeypatch):
    def equip(kind, cards=((0, 0),), built=USUAL_WHEEL):
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda check_available=False: kind and torch.device(kind)
        )
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: cards[card.index or 0])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)

    return equip


@pytest.mark.parametrize(
    ("cards", "built", "chosen"),
    [
        ([(7, 5)], USUAL_WHEEL, "cuda"),
        ([(8, 9)], USUAL_WHEEL, "cuda"),
        ([(6, 1)], USUAL_WHEEL, "cpu"),
        ([(7, 0)], USUAL_WHEEL, "cpu"),
        ([(6, 1), (8, 6)], USUAL_WHEEL, "cuda:1"),
        ([(12, 0)], ["sm_80", "sm_90a"], "cpu"),
        ([(12, 0)], ["sm_80", "compute_90"], "cuda"),
        ([(11, 0)], ["gfx1100"], "cuda"),
    ],
)
def test_auto_takes_only_a_card_with_kernels(machine, capsys, cards, built, chosen):
    machine("cuda", cards, built)
    assert str(choose_device("auto")) == chosen
    assert ("Using the CPU: this PyTorch has no kernels" in capsys.readouterr().err) == (chosen == "cpu")


def test_asking_for_an_old_card_says_why_it_cannot_work(machine):
    machine("cuda", [(6, 0)])
    with pytest.raises(PlainnetError, match=r"no kernels for the CUDA card \(sm_60\), only for sm_75"):
        choose_device("cuda")


def test_training_says_why_it_is_on_the_cpu(monkeypatch, command, photos):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    assert command("train", photos, "--epochs", 1, "--width", 0.25)[2].count("Using the CPU: this PyTorch") == 1


def test_mps_is_used_only_when_asked_for_and_by_one_process(machine, capsys):
    machine("mps")
    assert choose_device("auto").type == "cpu" and "--device mps" in capsys.readouterr().err
    assert choose_device("mps").type == "mps" and "untested" in capsys.readouterr().err
    with processes._as(processes.World(0, 2, 2)), pytest.raises(PlainnetError, match="Several processes"):
        choose_device("mps")


@pytest.mark.parametrize(
    ("report", "place"),
    [
        ("[enforce fail at alloc_cpu.cpp:121] data. DefaultCPUAllocator: not enough memory: you tried", "machine"),
        ("MPS backend out of memory (MPS allocated: 8.9 GB, other allocations: 1.1 GB)", "accelerator"),
        ("Invalid buffer size: 12.25 GB", "accelerator"),
        ("CUDA error: out of memory", "accelerator"),
    ],
)
def test_each_systems_words_for_no_memory_are_known(report, place):
    with (
        pytest.raises(PlainnetError, match=f"The {place} ran out of memory. Use less"),
        advising_on_memory("Use less."),
    ):
        raise RuntimeError(report)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (
            "NCCL error: invalid usage\nLast error:\nDuplicate GPU detected : rank 1",
            "Duplicate GPU.*one process for each",
        ),
        ("Timed out after 901 seconds waiting for clients", "cannot work together: Timed out"),
        ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:5000", "has stopped"),
    ],
)
def test_a_failure_between_processes_keeps_its_cause(monkeypatch, report, message):
    def fail(*arguments, **options):
        raise torch.distributed.DistBackendError(report)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", fail)
    with pytest.raises(PlainnetError, match=message), processes.joined():
        pass
