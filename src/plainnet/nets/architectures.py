"""Every network as a table: stages of convolutions, each closed by a max pool."""

from dataclasses import dataclass

from plainnet.errors import check_choice


@dataclass(frozen=True)
class Conv:
    """A convolution and the ReLU that follows it."""

    filters: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1


@dataclass(frozen=True)
class Pool:
    kernel: int = 2
    stride: int = 2


@dataclass(frozen=True)
class Stage:
    convs: tuple[Conv, ...]
    pool: Pool = Pool()


@dataclass(frozen=True, kw_only=True)
class Architecture:
    stages: tuple[Stage, ...]
    input_size: int
    """Side of the square RGB input, in pixels."""
    batch_norm: bool
    """Whether batch norm stands between each convolution and its ReLU."""


# Simonyan and Zisserman (2014), table 1: columns A, B, D and E.
VGG_WIDTHS = (64, 128, 256, 512, 512)
VGG_CONVS_PER_STAGE = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}


def vgg_stages(convs_per_stage: tuple[int, ...]) -> tuple[Stage, ...]:
    return tuple(Stage((Conv(width),) * count) for width, count in zip(VGG_WIDTHS, convs_per_stage, strict=True))


ARCHITECTURES = {
    f"{name}_cifar": Architecture(stages=vgg_stages(counts), input_size=32, batch_norm=True)
    for name, counts in VGG_CONVS_PER_STAGE.items()
}


def find_architecture(name: str) -> Architecture:
    check_choice("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]
