"""Flags that several commands share, and how their text is read."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any, TypeVar

from typer import Option

from plainnet.data.known import NAMES
from plainnet.errors import PlainnetError
from plainnet.nets.options import Options

DATA_HELP = f"A folder, an archive, a label table, or one of: {', '.join(NAMES)}."
MODEL_HELP = "A run folder, a model file, another tool's checkpoint, or public weights such as vgg16."

DEVICE = Option(metavar="NAME", help="auto (a CUDA card that can work, else the CPU), cpu, cuda, or mps (untested).")
PRECISION = Option(metavar="NAME", help="exact (float32) or fast.")
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. By default, the cores available.")]
ImagesPerPass = Annotated[int | None, Option(metavar="N", help="Run larger batches in parts, to save memory.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Activation = Annotated[str | None, Option(metavar="NAME", help="Network: relu, tanh or sigmoid.")]
Lrn = Annotated[bool | None, Option(help="Network: local response normalisation.")]
Pooling = Annotated[str | None, Option(metavar="NAME", help="Network: plain or overlapping.")]
Dropout = Annotated[float | None, Option(metavar="RATE", help="Network: dropout in the hidden dense layers.")]
BatchNorm = Annotated[bool | None, Option(help="Network: batch norm after each convolution.")]
Width = Annotated[float | None, Option(metavar="FACTOR", help="Network: multiply every convolution's filters.")]
Dense = Annotated[str | None, Option(metavar="N,N,...", help="Network: the hidden dense layers' sizes, or `none`.")]
Size = Annotated[int | None, Option(metavar="N", help="Network: the input's side in pixels.")]
DropConv = Annotated[str | None, Option(metavar="LAYER", help="Network: leave this convolution out.")]
Kernel = Annotated[int | None, Option(metavar="5|7", help="Network: one such kernel for each stack of 3x3 ones.")]

CheckpointArch = Annotated[str | None, Option(metavar="NAME", help="Checkpoint: its network, if shapes cannot tell.")]
Classes = Annotated[str | None, Option(metavar="NAMES", help="Checkpoint: a,b,c, or a .txt file, or a data set.")]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Checkpoint: the mean that it subtracts, in 0..1.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Checkpoint: the deviation that it divides by.")]

Number = TypeVar("Number", int, float)


def numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> tuple[Number, ...] | None:
    if text is None:
        return None
    try:
        return tuple(map(kind, text.split(",")))
    except ValueError:
        raise PlainnetError(f"--{flag} takes numbers with commas between them, not {text!r}.") from None


def network_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `build` that are set among a command's arguments."""
    given = {option.name: arguments[option.name] for option in fields(Options)}
    given["dense"] = () if given["dense"] in ("", "none") else numbers("dense", given["dense"], int)
    return Options(**given).given()


def checkpoint_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `load` among a command's arguments."""
    figures = {name: numbers(name, arguments[name], float) for name in ("mean", "std")}
    return {"arch": arguments["arch"], "classes": arguments["classes"], **figures}


def training_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `train`, from all of that command's arguments."""
    others = {"data", "as_json", *(option.name for option in fields(Options))}
    plain = {name: value for name, value in arguments.items() if name not in others}
    return plain | network_options(arguments) | {"scale": numbers("scale", arguments["scale"], int)}
