"""Decide how a convolution is cut up. Only shapes and the thread count have a say, so results repeat."""

from functools import lru_cache
from typing import Literal, NamedTuple

from plainnet.engine.cpu.pointwise import padded, unchanged
from plainnet.engine.cpu.quantise import FEWEST_QUANTISED_TERMS, pairs_in
from plainnet.engine.cpu.schemes import SCHEMES, choose_scheme
from plainnet.engine.cpu.target import INT16_PRODUCT, LANES, PANEL, ROWS
from plainnet.engine.cpu.tiles import RUN, SQUARES, Plan

_TILES_PER_BLOCK = 48
_TASKS_PER_THREAD = 8  # so that a slow core holds no other up
_MOST_TILES_STREAMED = 66
_STREAMED_CHANNELS = 32
# Winograd magnifies the rounding of its sums, and short sums round less.
_TERMS = 64
_TERMS_IN_TRAINING = 32
_CACHED_FLOATS = 200_000  # a larger panel of filters is worth prefetching
_ZEROS = unchanged(LANES).centre


class Problem(NamedTuple):
    """One group of one convolution."""

    images: int
    height: int
    width: int
    """Of the output, before any pooling."""
    inputs: int
    outputs: int
    taps: int
    padding: int
    pooled: bool
    purpose: Literal["inference", "training", "filter gradient"]
    frozen: bool
    precision: str
    workers: int


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


@lru_cache(maxsize=1024)
def make_plan(problem: Problem) -> Plan:
    images, height, width, inputs, outputs, taps, padding, pooled, purpose, frozen, precision, workers = problem
    summing = purpose == "filter gradient"
    is_deep = inputs >= FEWEST_QUANTISED_TERMS
    fast = precision == "fast" and INT16_PRODUCT is not None
    is_trained = purpose != "inference" and not frozen  # then batch statistics and long sums magnify rounding
    roomy = not is_trained and not (fast and is_deep)
    index = choose_scheme(images, height, width, taps, padding, pooled, roomy)
    side, points = SCHEMES[index].output.shape
    down = ceil_divide(height, side)
    across = ceil_divide(width, side)
    tiles = images * down * across
    panels = ceil_divide(outputs, PANEL)

    # Tasks share one of the two transformed arrays, which goes through memory, so that is the smaller one.
    most_parts = ceil_divide(tiles, _TILES_PER_BLOCK)  # each part reads all the filters, or keeps sums for them
    most_shared = min(outputs, _MOST_TILES_STREAMED) if frozen else outputs  # frozen filters cost nothing to share
    by_filters = tiles <= most_shared and panels >= min(workers, most_parts)
    # For a few tiles, each span of filters is used as soon as it is transformed, and never leaves the cache.
    is_one_block = by_filters and tiles <= _MOST_TILES_STREAMED and not summing
    streamed = is_one_block and not frozen
    quantised = fast and is_deep and not streamed and (not summing or tiles >= FEWEST_QUANTISED_TERMS)

    parts = 1 if by_filters else min(workers, most_parts)
    tasks = parts if summing or by_filters else workers * _TASKS_PER_THREAD
    is_cached = points**2 * inputs * outputs <= _CACHED_FLOATS * (1 + quantised)  # then the tiles must leave it room
    largest_block = _TILES_PER_BLOCK // 2 if is_cached and not summing else _TILES_PER_BLOCK * (1 + quantised)
    blocks = 1 if is_one_block else parts * ceil_divide(tiles, parts * largest_block)
    block = ROWS * ceil_divide(tiles, blocks * ROWS)
    span = _STREAMED_CHANNELS if streamed else inputs
    depth = inputs
    patch_row = padded(inputs)
    filter_rows = min(span, inputs)
    terms = block if summing else _TERMS_IN_TRAINING if is_trained else _TERMS
    if quantised and not summing:
        depth = pairs_in.py_func(inputs)  # type: ignore[attr-defined]
        runs = ceil_divide(inputs, RUN)
        terms = RUN // 2
        patch_row = depth + runs * LANES
        filter_rows = depth + runs
    patch_row |= LANES  # an odd number of vectors, like the spare ones below, keeps steps from crowding one cache set
    return Plan(
        scheme=index,
        taps=taps,
        points=points,
        side=side,
        border=padding - SCHEMES[index].built_in_padding,
        down=down,
        across=across,
        tiles=tiles,
        block=block,
        inputs=inputs,
        outputs=padded(outputs),
        depth=depth,
        span=span,
        terms=terms,
        quantised=quantised,
        summing=summing,
        patch_row=patch_row,
        patch_step=block * patch_row | LANES,
        filter_step=filter_rows * PANEL + LANES,
        product_step=block * PANEL + LANES,
        staging=SQUARES + (points**2 * (RUN + 1) * LANES if quantised and not summing else 0),
        by_filters=by_filters,
        streamed=streamed,
        blocks_per_task=ceil_divide(ceil_divide(tiles, block), tasks),
        panels_per_task=1 if by_filters else panels,
        prefetch_operands=by_filters or not is_cached,
        zeros=_ZEROS.data_ptr(),
    )
