"""LPIPS and DISTS with their gradients, and a step of style transfer: by plainnet, and as their authors have them.

Run by itself, it prints the loss that style transfer reaches on each side.
"""

from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import DISTS_pytorch
import lpips
import torch
import torchvision
from cells import CELLS, Cell
from torch.nn import functional as F

import plainnet

STYLE = {"relu1_1": 1, "relu2_1": 6, "relu3_1": 11, "relu4_1": 18, "relu5_1": 25}
CONTENT = {"relu4_2": 20}
STYLE_WEIGHT = 1e5
Loss = Callable[[torch.Tensor], torch.Tensor]


def backbone(cell: Cell) -> plainnet.Model:
    """AlexNet's weights are random."""
    torch.manual_seed(0)
    return plainnet.load("vgg16" if cell.network == "vgg16" else plainnet.build("alexnet", dense=(1,)))


def weights_file(cell: Cell) -> Path:
    if cell.task == "dists":
        return Path(DISTS_pytorch.__file__).with_name("weights.pt")
    return Path(lpips.__file__).parent / "weights" / "v0.1" / f"{_short(cell)}.pth"


def _short(cell: Cell) -> str:
    return {"vgg16": "vgg", "alexnet": "alex"}[cell.network]


def ours(cell: Cell, precision: str, target: torch.Tensor) -> Loss:
    if cell.task == "style":
        styles = dict.fromkeys(STYLE, STYLE_WEIGHT)
        loss = plainnet.PerceptualLoss(backbone(cell), CONTENT.keys(), styles, precision=precision)
        kept = loss.target(target, style=target.square())
        return lambda x: loss(x, kept)
    options = {"weights": weights_file(cell), "backbone": backbone(cell), "precision": precision}
    metric = plainnet.DISTS(**options) if cell.task == "dists" else plainnet.LPIPS(_short(cell), **options)
    return lambda x: metric(x, target)


def theirs(cell: Cell, target: torch.Tensor) -> Loss:
    net = torch.nn.Module()
    net.features = backbone(cell).net.features.requires_grad_(False).to(memory_format=torch.channels_last)
    for layer in net.features:
        layer.inplace = True  # as torchvision's ReLUs are
    if cell.task == "style":
        return _gatys(net.features, target)
    with patch.object(torchvision.models, cell.network, lambda **_: net):
        is_dists = cell.task == "dists"
        metric = DISTS_pytorch.DISTS(False) if is_dists else lpips.LPIPS(net=_short(cell), pretrained=False)
    metric.load_state_dict(torch.load(weights_file(cell), "cpu", weights_only=False), strict=False)
    metric.requires_grad_(False).to(memory_format=torch.channels_last)
    return lambda x: metric(x, target, **{"require_grad" if is_dists else "normalize": True})


def _gatys(features: torch.nn.Sequential, target: torch.Tensor) -> Loss:
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    layers = list(features[: max(STYLE.values()) + 1])

    def describe(x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        x = (x - mean) / std
        grams = []
        for index, layer in enumerate(layers):
            x = layer(x)
            if index in CONTENT.values():
                content = x
            if index in STYLE.values():
                rows = x.flatten(2)
                grams.append(rows @ rows.mT / rows[0].numel())
        return content, grams

    content, _ = describe(target)
    _, style = describe(target.square())

    def loss(x: torch.Tensor) -> torch.Tensor:
        own, grams = describe(x)
        return F.mse_loss(own, content) + STYLE_WEIGHT * sum(map(F.mse_loss, grams, style))

    return loss


def make_loss(name: str, precision: str, cell: Cell) -> tuple[Loss, torch.Tensor]:
    """With an image to call it on."""
    seeded = torch.Generator().manual_seed(0)
    coarse = torch.rand(2 * cell.batch, 3, 16, 16, generator=seeded)
    images = F.interpolate(coarse, cell.size, mode="bilinear")
    images = 0.9 * images + 0.1 * torch.rand(images.shape, generator=seeded)
    x, target = images.contiguous(memory_format=torch.channels_last).chunk(2)
    loss = ours(cell, precision, target) if name == "plainnet" else theirs(cell, target)
    return torch.compile(loss) if name == "PyTorch compiled" else loss, x


def make_step(name: str, precision: str, cell: Cell) -> Callable[[], float]:
    loss, x = make_loss(name, precision, cell)
    Path("/proc/self/clear_refs").write_text("5")  # the peak of memory is not to be that of loading
    x.requires_grad_()

    def step() -> float:
        x.grad = None
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            value = loss(x).sum()
        value.backward()
        return value.item()

    return step


def descend(name: str, precision: str, steps: int = 25) -> None:
    loss, x = make_loss(name, precision, CELLS["style"])
    x = x.contiguous().requires_grad_()
    optimiser = torch.optim.Adam([x], 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        (value := loss(x)).backward()
        optimiser.step()
    print(f"{name} {precision}: a loss of {value.item():.5g} at step {steps}")


if __name__ == "__main__":
    for contestant in (("PyTorch", "float32"), ("plainnet", "exact"), ("plainnet", "fast")):
        descend(*contestant)
