"""The changes to a network that the papers experiment with."""

from dataclasses import dataclass, replace

from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.architectures import Architecture, Conv, Pool, Stage, find_architecture
from plainnet.nets.layers import ACTIVATIONS, LARGEST_SIZE
from plainnet.options import Declared, option

POOLINGS = {"plain": Pool(2), "overlapping": Pool(3, padding=1), "average": Pool(2, average=True)}
_MOST_DENSE_LAYERS = 8


@dataclass(frozen=True, kw_only=True)
class Options(Declared):
    """None leaves a part as the architecture has it."""

    activation: str | None = option("NAME", "Network: relu, tanh or sigmoid.", choices=ACTIVATIONS)
    lrn: bool | None = option("", "Network: LRN after AlexNet's first two convolutions, or VGG's first.")
    pooling: str | None = option("NAME", "Network: plain, overlapping or average.", choices=POOLINGS)
    dropout: float | None = option("RATE", "Network: dropout in the hidden dense layers.", within=(0, 0.999))
    batch_norm: bool | None = option("", "Network: batch norm after each convolution.")
    width: float | None = option("FACTOR", "Network: multiply every convolution's filters.", within=(0.001, 8.0))
    widths: tuple[int, ...] | None = option("N,N,...", "Network: each convolution's filters.", within=(1, 4096))
    in_channels: int | None = option("N", "Network: the input's channels; 1 for grey.", within=(1, 4096))
    dense: tuple[int, ...] | None = option("N,N,...", "Network: hidden dense sizes, or `none`.", within=(1, 32_768))
    head: str | None = option("NAME", "Network: pooled, or the papers' dense layers.", choices=("pooled", "dense"))
    size: int | None = option("N", "Network: the input's side in pixels.", within=(1, LARGEST_SIZE))
    drop_conv: str | None = option("LAYER", "Network: leave this convolution out.")
    kernel: int | None = option("5|7", "Network: one such kernel for each stack of 3x3 ones.", choices=(5, 7))

    def network_options(self) -> "Options":
        """Without the other options of a subclass."""
        return Options(**{name: getattr(self, name) for name in Options.declarations()})

    def changed_by(self, changes: "Options") -> "Options":
        """A pooled head takes the dense layers' options away with them."""
        kept = replace(self, dense=None, dropout=None) if changes.head == "pooled" else self
        return replace(kept, **changes.given())


def vary(name: str, options: Options) -> Architecture:
    """The table of the architecture `name` with `options` applied."""
    base = find_architecture(name)
    table = replace(base, **{key: value for key, value in options.given().items() if hasattr(base, key)})
    if table.head == "pooled":
        if options.dense or options.dropout:
            raise PlainnetError("--dense and --dropout are for hidden dense layers, which --head pooled has none of.")
        table = replace(table, dense=())
    if len(table.dense) > _MOST_DENSE_LAYERS:
        raise PlainnetError(f"dense must be at most {_MOST_DENSE_LAYERS} sizes, not {len(table.dense)}.")
    if options.dropout and not table.dense:
        raise PlainnetError(f"{name} has no hidden dense layer for dropout to act on. Add some, as in --dense 512,512.")
    if options.drop_conv is not None:
        check_choice(f"convolution of {name}:", options.drop_conv, [conv.name for conv in base.convs])
    if options.kernel and not any(_can_merge(stage.convs, options.kernel) for stage in base.stages):
        raise PlainnetError(f"{name} has no stack of {options.kernel // 2} 3x3 convolutions for kernel to replace.")
    table = replace(table, stages=tuple(_vary_stage(stage, options) for stage in base.stages))
    convs = table.convs
    if options.widths is not None:
        if len(options.widths) != len(convs) or options.width is not None:
            raise PlainnetError(f"widths must be {len(convs)} numbers, one for each convolution, in place of width.")
        convs = [replace(conv, filters=filters) for conv, filters in zip(convs, options.widths, strict=True)]
    if options.lrn is not None:
        normalised = 2 if base.family == "alexnet" else 1
        convs = [replace(conv, lrn=options.lrn and index < normalised) for index, conv in enumerate(convs)]
    varied = iter(convs)
    stages = (replace(stage, convs=tuple(next(varied) for _ in stage.convs)) for stage in table.stages)
    return replace(table, stages=tuple(stages))


def _vary_stage(stage: Stage, options: Options) -> Stage:
    convs = tuple(_widen(conv, options.width or 1) for conv in stage.convs if conv.name != options.drop_conv)
    pool = POOLINGS[options.pooling] if options.pooling else stage.pool
    if pool.average or pool.kernel == stage.pool.kernel:  # the network's own window keeps its shapes
        pool = replace(stage.pool, average=pool.average)
    return Stage(_merge(convs, options.kernel) if options.kernel else convs, stage.pool_name, pool)


def _widen(conv: Conv, width: float) -> Conv:
    return replace(conv, filters=2 * max(1, round(conv.filters * width / 2)))  # even, for AlexNet's two groups


def _can_merge(convs: tuple[Conv, ...], kernel: int) -> bool:
    return kernel // 2 <= len(convs) and all(conv.kernel == 3 for conv in convs[: kernel // 2])


def _merge(convs: tuple[Conv, ...], kernel: int) -> tuple[Conv, ...]:
    """One 5x5 sees as far as two 3x3 convolutions, and one 7x7 as three."""
    if not _can_merge(convs, kernel):
        return convs
    stack = kernel // 2
    merged = replace(convs[0], filters=convs[stack - 1].filters, kernel=kernel, padding=stack)
    return merged, *_merge(convs[stack:], kernel)
