"""Whole commands with the public VGG16, each beside the usual torchvision script. Both are float32. Linux.

    python benchmarks/commands.py path/to/class-folders --peer path/to/python [--only single folder]

`--peer` is the Python of an environment with torchvision, onnx and onnxruntime.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from generated_photos import make_tree
from whole_process import measure

OURS = (sys.executable, "-m", "plainnet")


def single(folder: Path, peer: list[object], scratch: Path) -> None:
    photo, labelled = next(folder.glob("*/*.jpg")), make_tree(scratch / "photos", 51, 10) / "train"
    cases = {
        "predict": (["predict", "vgg16", photo], ["predict_photo", photo]),
        "explain": (["explain", "vgg16", photo, "--out", scratch / "a.png"], ["explain", photo, scratch / "b.png"]),
        "features": (
            ["features", "vgg16", photo, "--layer", "relu5_3", "--out", scratch / "a"],
            ["features", photo, scratch / "b.npy"],
        ),
        "evaluate, 50 photos": (["evaluate", "vgg16", "--data", labelled], ["evaluate", labelled]),
        "export": (["export", "vgg16", scratch / "a.onnx"], ["export", scratch / "b.onnx"]),
        "summary": (["summary", "vgg16"], ["summary"]),
    }
    for name, (ours, (script, *theirs)) in cases.items():
        measure(f"plainnet {name}", *OURS, *ours)
        measure("torchvision", *peer, script, scratch / "vgg16.pth", *theirs)


def whole_folder(folder: Path, peer: list[object], scratch: Path) -> None:
    measure("plainnet predict, the folder", *OURS, "predict", "vgg16", folder)
    for layout in ("usual", "channels last"):
        measure(f"torchvision, {layout}", *peer, "predict_folder", scratch / "vgg16.pth", folder, layout)
    measure("plainnet predict, ten times the folder", *OURS, "predict", "vgg16", *[folder] * 10)


def main() -> None:
    parts = {"single": single, "folder": whole_folder}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    peer = [options.peer, Path(__file__).with_name("torchvision_scripts.py")]
    with tempfile.TemporaryDirectory() as scratch:
        save = "import plainnet, sys, torch; torch.save(plainnet.load('vgg16').net.state_dict(), sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, weights := Path(scratch, "vgg16.pth")], check=True)
        explain = ["explain", "vgg16", next(options.folder.glob("*/*.jpg")), "--out", Path(scratch, "warm.png")]
        for warming in ([*OURS, *explain], [*peer, "summary", weights]):
            subprocess.run(warming, check=True, capture_output=True)
        print("| Command | Seconds | Peak MB |\n| --- | --- | --- |")
        for name in options.only:
            parts[name](options.folder, peer, Path(scratch))


if __name__ == "__main__":
    main()
