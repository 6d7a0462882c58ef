"""Damage valid files at random, and list those that a reader meets with anything but a result or one clear error.

    python tests/fuzzing.py [ROUNDS] [FIRST_SEED]

It runs under a cap on memory, and on the time for each file. Linux.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import imagenet_samples
import samples
import torch
from samples import read_data

import plainnet
from plainnet.model.file import read_safetensors
from plainnet.terminal import muted

MORE_MEMORY = 2 << 30
SECONDS = 10
ODD_VALUES = [None, -1, 0, 1, 2**31, 10**30, 1e-9, 1e308, float("nan"), "", "x" * 999, [], [0], [[]], {}, True]
ODD_BYTES = [b"\xff\xff\xff\x7f", b"\x7f\xff\xff\xff", b"\0" * 8, b'"', b"\n", b",", b"9" * 30]


def damage_bytes(file, chance):
    content = bytearray(file.read_bytes())
    for _ in range(chance.choice((1, 1, 3))):  # headers and footers are where readers decide things
        near = int(len(content) * chance.random() ** 4)
        at = near if chance.random() < 0.6 else len(content) - near
        odd = chance.choice([*ODD_BYTES, *(chance.randbytes(1) for _ in range(7))])
        content[at : at + chance.choice((len(odd), len(odd), len(odd), 0, len(content)))] = odd
    file.write_bytes(content)


def damage_value(record, chance):
    key = chance.choice(list(record) if isinstance(record, dict) else range(len(record)))
    if isinstance(record[key], dict | list) and record[key] and chance.random() < 0.85:
        damage_value(record[key], chance)
    else:
        record[key] = chance.choice(ODD_VALUES)


def damage_metadata(file, chance):
    from safetensors.torch import save_file

    tensors, text = read_safetensors(file)
    damage_value(record := json.loads(text), chance)
    save_file(tensors, file, {"plainnet": json.dumps(record)})


def damage_tensors(file, chance):
    state = torch.load(file)
    key = chance.choice([*state, *list(state)[-2:] * 9])
    tensor = state.pop(key)
    odd = [tensor.long(), tensor.cfloat(), tensor.to("meta"), tensor.to_sparse(), tensor[None], tensor.flatten()[:0]]
    odd += [
        torch.zeros(()),
        torch.zeros(()).expand(10**9, *tensor.shape[1:]),
        torch.zeros(0, *tensor.shape[1:]),
        "text",
    ]
    state[chance.choice([key] * 6 + ["", ".", 3, f"classifier.{'9' * 99}.weight"])] = chance.choice(odd)
    torch.save(state, file)


def use_model(path):
    plainnet.load(path).predict(samples.make_images(1)[0])


def valid_files(root):
    """Each with how to read it and how to damage it."""
    parts = samples.make_images(6), samples.make_images(3, seed=1)
    writers = samples.write_cifar_binary, samples.write_cifar_python, samples.write_idx, samples.write_parquet
    data = [write(root / write.__name__, *parts) for write in writers]
    data.append(samples.write_idx(root / "idx", *parts, zipped=False))
    folders = samples.write_folders(root / "folders", *parts[0])
    data += [folders, *(Path(shutil.make_archive(root / "packed", kind, folders)) for kind in ("zip", "tar", "gztar"))]
    rows = [f"{file},{file.parent.name},train,{file.stem}\n" for file in sorted(folders.glob("*/*"))]
    (root / "table.csv").write_text("path,label,split,group\n" + "".join(rows))
    for write in imagenet_samples.LABEL_WRITERS:
        imagenet_samples.write_photos(place := root / write.__name__)
        write(place)
        data.append(place)
    samples.untrained_model("vgg11_cifar", width=0.03).save(model := root / "model.safetensors")
    torch.save(samples.hollow_state("vgg11_cifar"), checkpoint := root / "checkpoint.pth")
    torch.save(samples.hollow_state("vgg11_cifar"), legacy := root / "legacy.pth", _use_new_zipfile_serialization=False)
    return [
        (legacy, plainnet.load, damage_bytes),
        *((path, read_data, damage_bytes) for path in (*data, root / "table.csv")),
        *((model, use_model, damage) for damage in (damage_bytes, damage_metadata, damage_metadata)),
        *((checkpoint, plainnet.load, damage) for damage in (damage_bytes, damage_tensors)),
    ]


def give_up(number, frame):
    raise KeyboardInterrupt  # which no reader swallows


def fuzz(rounds, first_seed):
    findings = {}
    with tempfile.TemporaryDirectory() as scratch, muted(True):
        cases = valid_files(Path(scratch))
        for path, read, _ in cases:
            read(path)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MORE_MEMORY,) * 2)
        signal.signal(signal.SIGALRM, give_up)
        for seed in range(first_seed, first_seed + rounds):
            (path, read, damage) = cases[seed % len(cases)]
            chance = random.Random(seed)
            files = sorted(each for each in path.rglob("*") if each.is_file() and each.suffix != ".JPEG")
            file = chance.choice(files) if path.is_dir() else path
            whole = file.read_bytes()
            damage(file, chance)
            signal.alarm(SECONDS)
            try:
                read(path)
            except BaseException as error:
                if not isinstance(error, plainnet.PlainnetError) or "memory" in str(error).lower():
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    findings.setdefault(
                        (place.filename, place.lineno), f"Seed {seed}, {file.name}: {error!r:.200} at {place}"
                    )
            signal.alarm(0)
            file.write_bytes(whole)
    return list(findings.values())


if __name__ == "__main__":
    sys.exit("\n".join(fuzz(*map(int, [*sys.argv[1:], *[3000, 0][len(sys.argv) - 1 :]]))) or 0)
