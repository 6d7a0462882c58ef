"""Every network as a table: stages of convolutions, each closed by a pool, and then dense layers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from plainnet.errors import check_choice


@dataclass(frozen=True)
class Conv:
    """A convolution and the activation that follows it."""

    name: str
    filters: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    groups: int = 1
    lrn: bool = False
    """Whether local response normalisation follows the activation."""


@dataclass(frozen=True)
class Pool:
    kernel: int
    stride: int = 2
    padding: int = 0
    average: bool = False


@dataclass(frozen=True)
class Stage:
    convs: tuple[Conv, ...]
    pool_name: str
    pool: Pool


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Literal["alexnet", "vgg"]
    stages: tuple[Stage, ...]
    size: int
    """Side of the square input, in pixels."""
    in_channels: int = 3
    classes: int = 1000
    """How many outputs there are unless the user says otherwise."""
    activation: str = "relu"
    batch_norm: bool = False
    """Whether batch norm stands between each convolution and its activation."""
    head: str = "dense"
    """`pooled` has no hidden dense layers: its one linear layer reads the last three stages."""
    final_side: int | None = None
    """The last map is averaged to this side. None stands for the side that it has at `size`."""
    dense: tuple[int, ...] = (4096, 4096)
    """The hidden dense layers."""
    dropout: float = 0.5
    dropout_first: bool = False
    """Whether dropout comes before each hidden dense layer, as in torchvision's AlexNet, instead of after."""

    @property
    def convs(self) -> list[Conv]:
        return [conv for stage in self.stages for conv in stage.convs]


# a / (k + alpha * mean of a^2 over `size` neighbouring channels) ^ beta, with the constants of the authors' code.
LRN: dict[str, Any] = {"size": 5, "alpha": 1e-4, "beta": 0.75, "k": 2.0}


def _alexnet_stages(*convs: Conv, pool: Pool) -> tuple[Stage, ...]:
    return Stage(convs[:1], "pool1", pool), Stage(convs[1:2], "pool2", pool), Stage(convs[2:], "pool5", pool)


def _papers_alexnet(groups: int, lrn: bool) -> Architecture:
    """Krizhevsky, Sutskever and Hinton (2012), section 3.5. Each group is one of the paper's two GPUs."""
    stages = _alexnet_stages(
        Conv("conv1", 96, kernel=11, stride=4, padding=0, lrn=lrn),
        Conv("conv2", 256, kernel=5, padding=2, groups=groups, lrn=lrn),
        Conv("conv3", 384),
        Conv("conv4", 384, groups=groups),
        Conv("conv5", 256, groups=groups),
        pool=Pool(3),
    )
    return Architecture(family="alexnet", stages=stages, size=227)


_TORCHVISIONS_ALEXNET = Architecture(
    family="alexnet",
    stages=_alexnet_stages(
        Conv("conv1", 64, kernel=11, stride=4, padding=2),
        Conv("conv2", 192, kernel=5, padding=2),
        Conv("conv3", 384),
        Conv("conv4", 256),
        Conv("conv5", 256),
        pool=Pool(3),
    ),
    size=224,
    final_side=6,
    dropout_first=True,
)

_SMALL_ALEXNET = Architecture(
    family="alexnet",
    stages=_alexnet_stages(
        Conv("conv1", 64, lrn=True),
        Conv("conv2", 128, lrn=True),
        Conv("conv3", 256),
        Conv("conv4", 256),
        Conv("conv5", 128),
        pool=Pool(3, padding=1),
    ),
    size=32,
    classes=10,
    dense=(512, 512),
)

# Simonyan and Zisserman (2014), table 1: the kernel of each convolution, stage by stage.
_VGG_WIDTHS = (64, 128, 256, 512, 512)
_VGG_KERNELS = {
    "A": ((3,), (3,), (3, 3), (3, 3), (3, 3)),
    "B": ((3, 3), (3, 3), (3, 3), (3, 3), (3, 3)),
    "C": ((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1)),
    "D": ((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)),
    "E": ((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3)),
}


def _vgg(column: str, lrn: bool = False) -> Architecture:
    stages = []
    for stage, (width, kernels) in enumerate(zip(_VGG_WIDTHS, _VGG_KERNELS[column], strict=True), start=1):
        convs = (
            Conv(f"conv{stage}_{place}", width, kernel, padding=kernel // 2, lrn=lrn and stage == place == 1)
            for place, kernel in enumerate(kernels, start=1)
        )
        stages.append(Stage(tuple(convs), f"pool{stage}", Pool(2)))
    return Architecture(family="vgg", stages=tuple(stages), size=224, final_side=7)


_VGGS = {"vgg11": _vgg("A"), "vgg13": _vgg("B"), "vgg16": _vgg("D"), "vgg19": _vgg("E")}

ARCHITECTURES = {
    **_VGGS,
    **{f"{name}_bn": replace(vgg, batch_norm=True) for name, vgg in _VGGS.items()},
    **{
        f"{name}_cifar": replace(vgg, batch_norm=True, size=32, classes=10, final_side=1, dense=())
        for name, vgg in _VGGS.items()
    },
    "vgg11_lrn": _vgg("A", lrn=True),
    "vgg16_c": _vgg("C"),
    "alexnet": _TORCHVISIONS_ALEXNET,
    "alexnet_2012": _papers_alexnet(groups=2, lrn=True),
    "alexnet_ungrouped": _papers_alexnet(groups=1, lrn=False),
    "alexnet_cifar": _SMALL_ALEXNET,
}

WITH_PUBLIC_WEIGHTS = ("alexnet", *_VGGS, *(f"{name}_bn" for name in _VGGS))
LARGEST_SMALL_INPUT = 64
"""Networks for images up to this side are treated like those for CIFAR."""


def find_architecture(name: str) -> Architecture:
    check_choice("architecture", name, ARCHITECTURES)
    return ARCHITECTURES[name]
