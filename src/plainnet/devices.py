"""Choose a device that can work."""

import re
import warnings

import torch

from plainnet import processes
from plainnet.errors import PlainnetError
from plainnet.terminal import say, warn


def choose_device(name: str, explain: bool = False) -> torch.device:
    """`auto` is a CUDA card that this PyTorch has kernels for, else the CPU.

    It says why it passes an accelerator over, and with `explain` also that it finds none.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return _best_device(accelerator, explain)
    try:
        device = torch.device(name)
    except RuntimeError:
        raise PlainnetError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, mps.") from None
    if device.type == "cpu":
        return device
    if not accelerator or device.type != accelerator.type or (device.index or 0) >= torch.accelerator.device_count():
        raise PlainnetError(f"PyTorch finds no {name} device on this machine. Use --device cpu.")
    if device.type == "cuda" and (problem := _lack_of_kernels(device)):
        raise PlainnetError(f"Cannot use {name}: {problem}. Install a PyTorch built for it, or use --device cpu.")
    if device.type == "mps":
        if processes.world().size > 1:
            raise PlainnetError(
                "Several processes cannot share work on mps. Run without torchrun, or use --device cpu."
            )
        warn("plainnet is untested on mps. If a result looks wrong, check it with --device cpu.")
    return device


def _best_device(accelerator: torch.device | None, explain: bool) -> torch.device:
    if accelerator is None:
        if explain:
            reason = "finds no CUDA card" if torch.backends.cuda.is_built() else "is built without CUDA"
            say(f"Using the CPU: this PyTorch {reason}.")
    elif accelerator.type != "cuda":
        say(f"Using the CPU: plainnet is untested on {accelerator.type}. To try it, use --device {accelerator.type}.")
    elif (problem := _lack_of_kernels(accelerator)) is None:
        return accelerator
    else:
        others = range(torch.cuda.device_count() if processes.world().size == 1 else 0)  # a process has its own card
        for card in (torch.device("cuda", index) for index in others):
            if _lack_of_kernels(card) is None:
                return card
        say(f"Using the CPU: {problem}.")
    return torch.device("cpu")


def _lack_of_kernels(card: torch.device) -> str | None:
    """A binary (sm) runs on later cards of its own generation, and PTX (compute) on all later ones."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch says the same in twenty lines, and goes on
        built = torch.cuda.get_arch_list()
        (major, minor) = torch.cuda.get_device_capability(card)
    targets = [match.groups() for target in built if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", target))]
    fits = (
        (int(first), int(second)) <= (major, minor) and (form == "compute" or int(first) == major)
        for form, first, second in targets
    )
    if not targets or any(fits):  # AMD's cards have other names
        return None
    return f"this PyTorch has no kernels for the CUDA card (sm_{major}{minor}), only for {', '.join(built)}"
