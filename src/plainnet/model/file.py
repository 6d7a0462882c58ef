"""Plainnet's files: safetensors with one JSON record in the metadata. Reading one never runs its code."""

import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.files import replacing, utf8_name
from plainnet.model.migrations import FROM_FORMAT_1

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
_METADATA_KEY = "plainnet"
_CHECKSUM = re.compile(r', "checksum": "(\w*)"\}$')


def dump_record(record: Any, indent: int | None = None) -> str:
    """A dataclass as JSON, with the format's version."""
    fields = pydantic.TypeAdapter(type(record)).dump_python(record)
    return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=indent)


def parse_record[Record](text: str | bytes, kind: type[Record], origin: Path) -> Record:
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        if version == 1:
            fields = FROM_FORMAT_1.get(kind.__name__, dict)(fields)
        if version in (1, FORMAT_VERSION):
            return pydantic.TypeAdapter(kind).validate_python(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise PlainnetError(f"{origin} is damaged ({'.'.join(map(str, problem['loc']))}: {problem['msg']}).") from error
    except PlainnetError as error:
        raise PlainnetError(f"{origin} is damaged ({error})") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PlainnetError(f"{origin} is damaged: its description cannot be read. Use another copy.") from error
    raise PlainnetError(f"{origin} is in format {version}, and this plainnet reads {FORMAT_VERSION}. Upgrade plainnet.")


def write_tensors(path: Path, tensors: dict[str, Tensor], record: Any) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    # safetensors refuses tensors that share memory, as tied layers' do.
    plain |= {name: tensor.clone() for name, tensor in plain.items() if users[tensor.untyped_storage().data_ptr()] > 1}
    text = dump_record(record)
    signed = f'{text[:-1]}, "checksum": "{_checksum(plain, text)}"}}'
    with replacing(path) as partial:
        mode = partial.stat().st_mode
        try:
            safetensors.torch.save_file(plain, partial, {_METADATA_KEY: signed})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)  # safetensors makes its files private


def _checksum(tensors: dict[str, Tensor], record: str) -> str:
    digest = xxhash.xxh3_64(record.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def check_checksum(tensors: dict[str, Tensor], record: str | None, origin: Path) -> None:
    """safetensors has none of its own, and damaged weights are still numbers."""
    if record and (found := _CHECKSUM.search(record)) and found[1] != _checksum(tensors, record[: found.start()] + "}"):
        raise PlainnetError(
            f"{origin} has been damaged or changed since it was saved: its checksum is wrong. Use another copy."
        )


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # its JSON header follows the header's length


def read_safetensors(path: Path, mapped: bool = False) -> tuple[dict[str, Tensor], str | None]:
    """The tensors, and plainnet's record if there is one.

    Only a file that is never overwritten may stay `mapped`: a change to it would take the process down.
    """
    try:
        with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
            found = ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            tensors = {key: tensor if mapped else tensor.clone() for key, tensor in found}
            return tensors, (file.metadata() or {}).get(_METADATA_KEY)
    except safetensors.SafetensorError as error:
        if "unknown variant" in str(error):
            raise PlainnetError(
                f"{path} holds a type of number that safetensors cannot read. Save it in float32."
            ) from error
        raise PlainnetError(f"{path} is cut off or damaged. Use another copy.") from error
    except OSError as error:
        raise PlainnetError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_record(path: Path) -> str:
    """Without the tensors. Empty if there is none, or the file cannot be read."""
    with (
        suppress(OSError, safetensors.SafetensorError),
        utf8_name(path) as name,
        safetensors.safe_open(name, "pt") as file,
    ):
        return (file.metadata() or {}).get(_METADATA_KEY, "")
    return ""


def first_mismatch(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    for name in expected | found:
        if name not in found:
            return f"{name} is missing"
        if name not in expected:
            return f"{name} has no place in it"
        if found[name].shape != expected[name].shape:
            return f"{name} is {tuple(found[name].shape)}, not {tuple(expected[name].shape)}"
    return None


def check_tensors(found: dict[str, Tensor], expected: dict[str, Tensor], origin: Path, owner: str) -> None:
    """Refuse rather than load in part."""
    if problem := first_mismatch(found, expected):
        raise PlainnetError(f"{origin} does not fit {owner}: {problem}.")
