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
from functools import partial
from pathlib import Path

import imagecodecs
import imagenet_samples
import numpy as np
import openpyxl
import samples
import tifffile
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


def damage_metadata(file, chance, part=None):
    from safetensors.torch import save_file

    tensors, text = read_safetensors(file)
    record = json.loads(text)
    if part:  # behind the checksum, which would refuse it first
        del record["checksum"]
    damage_value(record[part] if part else record, chance)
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


def write_cross_validated(root):
    """A pooled model with its folds' outputs, and a use of all that it remembers."""
    samples.untrained_model("vgg11", ["a", "b"], width=0.03, dense=(1,), size=72).save(
        start := root / "start.safetensors"
    )
    data = samples.make_images(12)
    run = plainnet.train(data, weights=start, out=root / "run", quiet=True).run

    def use(path):
        use_model(path)
        plainnet.evaluate(path, data)

    return run / "model.safetensors", use, partial(damage_metadata, part="provenance")


def write_other_tables(root, files):
    rows = [[file.relative_to(root).as_posix(), file.parent.name] for file in files]
    (root / "list.txt").write_text("".join(f"{path} {label}\n" for path, label in rows))
    (root / "lines.jsonl").write_text(
        "".join(json.dumps({"file": path, "tags": [label]}) + "\n" for path, label in rows)
    )
    book = openpyxl.Workbook()
    for row in (["path", "label"], *rows):
        book.active.append(row)
    book.save(root / "book.xlsx")
    return [root / name for name in ("list.txt", "lines.jsonl", "book.xlsx")]


def write_scientific_images(root, image):
    deep = image.astype(np.uint16)
    tifffile.imwrite(root / "bands.tif", deep.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    (root / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(image))
    (root / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(image))
    samples.write_dicom(root / "plain.dcm", deep[..., 0].copy(), WindowCenter=100, WindowWidth=200)
    samples.write_dicom(root / "packed.dcm", deep[..., 0].copy(), compress=imagecodecs.ljpeg_encode)
    return [root / name for name in ("bands.tif", "a.jp2", "a.jxl", "plain.dcm", "packed.dcm")]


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
    data += write_other_tables(root, sorted(folders.glob("*/*")))
    np.savez(root / "arrays.npz", train_images=parts[0][0], train_labels=parts[0][1])
    data.append(root / "arrays.npz")
    for write in imagenet_samples.LABEL_WRITERS:
        imagenet_samples.write_photos(place := root / write.__name__)
        write(place)
        data.append(place)
    samples.untrained_model("vgg11_cifar", width=0.03).save(model := root / "model.safetensors")
    torch.save(samples.hollow_state("vgg11_cifar"), checkpoint := root / "checkpoint.pth")
    torch.save(samples.hollow_state("vgg11_cifar"), legacy := root / "legacy.pth", _use_new_zipfile_serialization=False)
    keras = samples.write_keras(root / "keras.h5", plainnet.build("vgg11", 2, width=0.03, dense=(4, 4)))
    return [
        (keras, plainnet.load, damage_bytes),
        (legacy, plainnet.load, damage_bytes),
        write_cross_validated(root),
        *((path, plainnet.read_image, damage_bytes) for path in write_scientific_images(root, parts[0][0][0])),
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
