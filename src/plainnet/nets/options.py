"""The changes to a network that the papers experiment with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from plainnet.arguments import as_type
from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.architectures import Architecture, Conv, Pool, Stage, find_architecture

ACTIVATIONS = ("relu", "tanh", "sigmoid")
POOLINGS = {"plain": Pool(2), "overlapping": Pool(3, padding=1)}
LARGEST_SIZE, LARGEST_WIDTH, LARGEST_DENSE, MOST_DENSE_LAYERS = 4096, 8, 32_768, 8


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a part as the architecture has it."""

    activation: str | None = None
    lrn: bool | None = None
    """After AlexNet's first two convolutions, or VGG's first."""
    pooling: str | None = None
    dropout: float | None = None
    batch_norm: bool | None = None
    width: float | None = None
    """Multiplies the filters of every convolution."""
    dense: tuple[int, ...] | None = None
    """The sizes of the hidden dense layers."""
    size: int | None = None
    drop_conv: str | None = None
    """The name of a convolution to leave out."""
    kernel: int | None = None
    """5 or 7: one convolution of this side replaces each stack of two or three 3x3 ones, which sees as far."""

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, as_type(option.name, getattr(self, option.name), option.type))
        for name, choices in (("activation", ACTIVATIONS), ("pooling", POOLINGS)):
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), choices)
        rules: dict[str, tuple[str, Callable[[Any], bool]]] = {
            "dropout": ("at least 0 and below 1", lambda rate: 0 <= rate < 1),
            "width": (f"above 0 and at most {LARGEST_WIDTH}", lambda width: 0 < width <= LARGEST_WIDTH),
            "size": (f"a whole number from 1 to {LARGEST_SIZE}", lambda size: 1 <= size <= LARGEST_SIZE),
            "kernel": ("5 or 7", lambda kernel: kernel in (5, 7)),
            "dense": (
                f"at most {MOST_DENSE_LAYERS} sizes from 1 to {LARGEST_DENSE}",
                lambda sizes: len(sizes) <= MOST_DENSE_LAYERS and all(1 <= size <= LARGEST_DENSE for size in sizes),
            ),
        }
        for name, (rule, holds) in rules.items():
            if (value := getattr(self, name)) is not None and not holds(value):
                raise PlainnetError(f"{name} must be {rule}, not {value}.")
        if self.dense is not None:
            object.__setattr__(self, "dense", tuple(self.dense))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        for name in keywords:
            check_choice("option", name, [field.name for field in fields(cls)])
        return cls(**keywords)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def vary(name: str, options: Options) -> Architecture:
    """The table of the architecture `name` with `options` applied."""
    base, given = find_architecture(name), options.given()
    whole = {key: given[key] for key in ("activation", "dropout", "batch_norm", "dense", "size") if key in given}
    if options.dropout and not whole.get("dense", base.dense):
        raise PlainnetError(f"{name} has no hidden dense layer for dropout to act on. Add some, as in --dense 512,512.")
    if options.drop_conv is not None:
        check_choice(f"convolution of {name}:", options.drop_conv, [conv.name for conv in base.convs])
    stages = tuple(_vary_stage(stage, options) for stage in base.stages)
    if options.kernel and not any(_can_merge(stage.convs, options) for stage in base.stages):
        raise PlainnetError(f"{name} has no stack of {options.kernel // 2} 3x3 convolutions for kernel to replace.")
    varied = replace(base, stages=stages, **whole)
    if options.lrn is None:
        return varied
    normalised = varied.convs[: 2 if base.family == "alexnet" else 1] if options.lrn else []
    stages = tuple(replace(s, convs=tuple(replace(c, lrn=c in normalised) for c in s.convs)) for s in stages)
    return replace(varied, stages=stages)


def _vary_stage(stage: Stage, options: Options) -> Stage:
    convs = tuple(_widen(conv, options.width or 1) for conv in stage.convs if conv.name != options.drop_conv)
    pool = POOLINGS[options.pooling] if options.pooling else stage.pool
    return Stage(_merge(convs, options), stage.pool_name, stage.pool if pool.kernel == stage.pool.kernel else pool)


def _widen(conv: Conv, width: float) -> Conv:
    return replace(conv, filters=2 * max(1, round(conv.filters * width / 2)))  # even, for AlexNet's two groups


def _can_merge(convs: tuple[Conv, ...], options: Options) -> bool:
    stack = (options.kernel or 0) // 2
    return 0 < stack <= len(convs) and all(conv.kernel == 3 for conv in convs[:stack])


def _merge(convs: tuple[Conv, ...], options: Options) -> tuple[Conv, ...]:
    if options.kernel is None or not _can_merge(convs, options):
        return convs
    stack = options.kernel // 2
    merged = replace(convs[0], filters=convs[stack - 1].filters, kernel=options.kernel, padding=stack)
    return merged, *_merge(convs[stack:], options)
