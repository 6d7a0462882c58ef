"""The public functions with the public VGG16, each beside the usual torchvision code, in one process and in float32.

    python benchmarks/functions.py path/to/flowers [--sizes 10 100] [--only predict explain]

Run it where torchvision, onnx and onnxruntime are installed.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torchvision
import torchvision_scripts as usual
from cases import Inputs, inputs, print_headings, print_row
from PIL import Image, ImageOps

import plainnet

LATER_CALLS = 5
LONGEST_REPEATED = 3  # seconds
Call = Callable[[], object]


def cases(given: Inputs) -> Iterator[tuple[str, Call, Call]]:
    model = plainnet.load("vgg16")
    net = usual.load(given.weights)
    out = given.scratch / "out"
    yield "build", partial(plainnet.build, "vgg16"), torchvision.models.vgg16
    yield "load", partial(plainnet.load, "vgg16"), partial(usual.load, given.weights)
    yield "load, a checkpoint", partial(plainnet.load, given.weights), partial(usual.load, given.weights)
    yield "save", partial(model.save, out), lambda: torch.save(net.state_dict(), out)
    for size, photo in (("1 photo", given.photo), ("12 megapixels", given.phone_photo)):
        yield f"read_image, {size}", partial(plainnet.read_image, photo), partial(pillows_pixels, photo)
    folders = {f"{size} photos": folder for size, folder in given.folders.items()}
    for size, path in ({"1 photo": given.photo} | folders).items():
        yield f"predict, {size}", partial(model.predict, path), partial(usual.predict, net, path)
        yield f"features, {size}", partial(model.features, path, "relu5_3"), partial(usual.features, net, path)
    for size, path in folders.items():
        yield f"evaluate, {size}", partial(plainnet.evaluate, model, path), partial(usual.evaluate, net, path)
    picture = out.with_suffix(".png")
    graph = out.with_suffix(".onnx")
    yield (
        "explain",
        lambda: plainnet.explain(model, given.photo).save(picture),
        partial(usual.explain, net, given.photo, picture),
    )
    yield "export", partial(plainnet.export, model, graph), partial(usual.export, net, graph)


def pillows_pixels(photo: object) -> np.ndarray:
    return np.array(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))


def seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main() -> None:
    with inputs(__doc__, sizes=[10, 100]) as given:
        print_headings("Call", "First, s", "Later, s", "torchvision, later, s", "Speed")
        for name, *calls in cases(given):
            if given.wants(name):
                first = list(map(seconds, calls))
                turns = [list(map(seconds, calls)) for _ in range(LATER_CALLS if first[1] < LONGEST_REPEATED else 1)]
                later, other = map(statistics.median, zip(*turns, strict=True))
                print_row(name, first[0], later, other, f"{other / later:.1f}x")


if __name__ == "__main__":
    main()
