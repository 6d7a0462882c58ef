"""The work that is compared, and who takes part."""

from typing import NamedTuple


class Cell(NamedTuple):
    title: str
    task: str
    """inference, training, lpips, dists or style."""
    network: str
    batch: int
    size: int = 0
    """The side of the images, if it is not the network's own."""


CELLS = {
    "vgg16-1": Cell("VGG16 inference, batch 1", "inference", "vgg16", 1),
    "vgg16-16": Cell("VGG16 inference, batch 16", "inference", "vgg16", 16),
    "alexnet-1": Cell("AlexNet inference, batch 1", "inference", "alexnet", 1),
    "alexnet-64": Cell("AlexNet inference, batch 64", "inference", "alexnet", 64),
    "train-cifar": Cell("vgg16_cifar training, batch 128", "training", "vgg16_cifar", 128),
    "train-vgg16": Cell("vgg16 training, batch 16", "training", "vgg16", 16),
    "train-alexnet": Cell("alexnet training, batch 128", "training", "alexnet", 128),
    "train-2012": Cell("alexnet_2012 training, batch 128", "training", "alexnet_2012", 128),
    "lpips-64": Cell("LPIPS-VGG, 64 px, batch 8", "lpips", "vgg16", 8, 64),
    "lpips-256": Cell("LPIPS-VGG, 256 px", "lpips", "vgg16", 1, 256),
    "lpips-1024": Cell("LPIPS-VGG, 1,024 px", "lpips", "vgg16", 1, 1024),
    "lpips-alex": Cell("LPIPS-AlexNet, 256 px, batch 8", "lpips", "alexnet", 8, 256),
    "dists": Cell("DISTS, 256 px", "dists", "vgg16", 1, 256),
    "style": Cell("A step of style transfer, 512 px", "style", "vgg16", 1, 512),
}
OURS = ("plainnet exact", "plainnet fast")


def peers_for(cell: Cell) -> list[str]:
    """Each name ends in its precision."""
    peers = [f"{name} {precision}" for name in ("PyTorch", "PyTorch compiled") for precision in ("float32", "bf16")]
    if cell.task == "inference":
        peers += ["ONNX Runtime float32", "OpenVINO float32", "OpenVINO bf16", "ncnn float32", "ncnn bf16"]
        peers += ["MNN float32", "MNN low"] + ["OpenVINO int8"] * (cell.network == "vgg16")
    return peers
