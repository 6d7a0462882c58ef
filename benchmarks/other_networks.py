"""`accelerate` on other people's code, against that code as it is: the usual loop over `features`, and 20 networks.

    python benchmarks/other_networks.py [NAME ...]

Run it where torchvision and timm are installed. The two sides take turns, and the ratio is the median of the turns'.
"""

import itertools
import sys
from functools import partial

import timm
import torch
import torchvision
from cases import print_headings, print_row
from turns import speed, step

import plainnet

TORCHVISION = [
    *("alexnet", "vgg11_bn", "vgg16", "resnet18", "resnet50", "resnext50_32x4d", "densenet121", "googlenet"),
    *("squeezenet1_1", "mobilenet_v3_large", "shufflenet_v2_x1_0", "efficientnet_b0", "regnet_y_800mf"),
]
TIMM = ["resnet34d", "convnext_atto", "repvgg_a0", "dla34", "ese_vovnet19b_dw", "ghostnet_100", "vit_tiny_patch16_224"]
SHAPES = [(1, 3, 64, 64), (16, 3, 128, 128)]


def loop(features: torch.nn.Module, x: torch.Tensor) -> None:
    loss = 0
    for index, layer in enumerate(features):
        x = layer(x)
        if index in (3, 8, 15, 22, 29):
            loss += x.mean()
    loss.backward()


def build(name: str) -> torch.nn.Module:
    if name in TIMM:
        return timm.create_model(name, **{"dynamic_img_size": True} if name.startswith("vit") else {})
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    return torchvision.models.get_model(name, **options)


def main() -> None:
    names = sys.argv[1:] or ["loop", *TORCHVISION, *TIMM]
    if "loop" in names:
        names.remove("loop")
        features = build("vgg16").features.eval().requires_grad_(False)
        for frozen, shape in itertools.product((False, True), [(1, 3, 256, 256), (4, 3, 256, 256)]):
            x = torch.rand(shape, requires_grad=True)
            sides = (partial(loop, each, x) for each in (features, plainnet.accelerate(features, frozen=frozen)))
            print(f"The loop over features and its gradient, {shape}, {frozen=}: {speed(*sides):.2f}x")
    cases = list(itertools.product((False, True), SHAPES))
    print_headings("Network", *(f"{'Training' if trains else 'Inference'}, {shape}" for trains, shape in cases))
    for name in names:
        net = build(name)
        sides = net, plainnet.accelerate(net)
        speeds = []
        for trains, shape in cases:
            net.train(trains)
            speeds.append(speed(*(partial(step, each, torch.randn(shape)) for each in sides)))
        print_row(name, *speeds)


if __name__ == "__main__":
    main()
