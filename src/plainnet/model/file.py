"""Plainnet's files: safetensors with one JSON record in the metadata. Reading one never runs its code."""

import json
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import safetensors
import safetensors.torch
from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.files import write_file

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
_METADATA_KEY = "plainnet"
Record = TypeVar("Record")


def dump_record(record: Any, indent: int | None = None) -> str:
    """A dataclass as JSON, with the format's version."""
    fields = pydantic.TypeAdapter(type(record)).dump_python(record)
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=indent)


def parse_record(text: str | bytes, kind: type[Record], origin: Path) -> Record:
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        if version == FORMAT_VERSION:
            return pydantic.TypeAdapter(kind).validate_python(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise PlainnetError(f"{origin} is damaged ({'.'.join(map(str, problem['loc']))}: {problem['msg']}).") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise PlainnetError(f"{origin} is damaged: its description cannot be read. Use another copy.") from error
    raise PlainnetError(f"{origin} is in format {version}, and this plainnet reads {FORMAT_VERSION}. Upgrade plainnet.")


def write_tensors(path: Path, tensors: dict[str, Tensor], record: Any) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(plain, {_METADATA_KEY: dump_record(record)}))


def read_tensors(path: Path, kind: type[Record]) -> tuple[dict[str, Tensor], Record]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise PlainnetError(f"{path} was not written by plainnet: it names no architecture or classes.")
            record = parse_record(text, kind, path)
            # Copies, since a mapped file that is overwritten later would take the process down.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise PlainnetError(f"{path} is cut off, damaged or not a safetensors file. Use another copy.") from error
    except OSError as error:
        raise PlainnetError(f"Cannot read {path}: {error.strerror or error}.") from error


def check_tensors(found: dict[str, Tensor], expected: dict[str, Tensor], origin: Path, owner: str) -> None:
    """Refuse, with the first mismatch, rather than load in part."""
    for name in {**expected, **found}:
        if name not in found:
            problem = f"{name} is missing"
        elif name not in expected:
            problem = f"{name} has no place in it"
        elif found[name].shape != expected[name].shape:
            problem = f"{name} is {tuple(found[name].shape)}, not {tuple(expected[name].shape)}"
        else:
            continue
        raise PlainnetError(f"{origin} does not fit {owner}: {problem}.")
