"""From files to labels: `plainnet predict vgg16` against the usual torchvision script, both in float32.

    python benchmarks/predict.py path/to/class-folders --peer path/to/python [--times 10]

`--peer` is the Python of an environment with torchvision. Times are of whole processes. Linux.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from whole_process import measure


def torchvision_script(folder: str, weights: str, channels_last: bool) -> None:
    import torch
    import torchvision

    layout = torch.channels_last if channels_last else torch.contiguous_format
    net = torchvision.models.vgg16()
    net.load_state_dict(torch.load(weights))
    net.eval().to(memory_format=layout)
    images = torchvision.datasets.ImageFolder(folder, torchvision.models.VGG16_Weights.DEFAULT.transforms())
    with torch.inference_mode():
        for batch, _ in torch.utils.data.DataLoader(images, batch_size=32, num_workers=2):
            print(net(batch.to(memory_format=layout)).softmax(1).topk(5).indices.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--peer", required=True)
    parser.add_argument("--times", type=int, default=10, help="how often the folder is repeated for the memory check")
    options = parser.parse_args()
    ours = (sys.executable, "-m", "plainnet", "predict", "vgg16")
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "vgg16.pth")
        save = "import plainnet, sys, torch; torch.save(plainnet.load('vgg16').net.state_dict(), sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, weights], check=True)
        subprocess.run([*ours, next(Path(options.folder).glob("*/*.jpg"))], check=True, capture_output=True)
        print("| Command | Seconds | Peak MB |\n| --- | --- | --- |")
        measure("plainnet", *ours, options.folder)
        for layout in ("usual", "channels last"):
            measure(f"torchvision, {layout}", options.peer, __file__, "peer", options.folder, weights, layout)
        measure(f"plainnet, {options.times} times the images", *ours, *[options.folder] * options.times)


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        torchvision_script(*sys.argv[2:4], channels_last=sys.argv[4] != "usual")
    else:
        main()
