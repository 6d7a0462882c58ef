"""Decide how a convolution is cut up.

All that touches the arithmetic follows from shapes alone: the scheme, the blocks and the order of every sum. The thread
count decides only how blocks and panels are dealt into tasks, so results do not depend on it.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from plainnet.engine.cpu.pointwise import padded, unchanged
from plainnet.kernels import transforms
from plainnet.kernels.filters import prepare_filters
from plainnet.kernels.products import multiply
from plainnet.kernels.quantise import FEWEST_QUANTISED_TERMS, pairs_in, quantise
from plainnet.kernels.schemes import SCHEMES, choose_scheme
from plainnet.kernels.target import INT16_PRODUCT, LANES, PANEL, ROWS, VECTORS
from plainnet.kernels.tiles import RUN, SQUARES, Plan, prepare_patches
from plainnet.kernels.transforms import transform_grids, transform_windows

_TILES_PER_BLOCK = 48
_TASKS_PER_THREAD = 8  # so that a slow core holds no other up
_FEWEST_TASKS_PER_THREAD = 3  # where more would cost a pass through memory
_GRADIENT_TASKS = 16
_FEWEST_TILES_PER_INPUT = 8  # with fewer, the parts of a filter gradient would outweigh shared patches
_FEWEST_WIDE_OUTPUTS = 256  # for so many, sharing patches costs little beside the products
_SHARED_FLOATS_PER_THREAD = 1 << 23
_MOST_TILES_STREAMED = 66
_STREAMED_CHANNELS = 32
_SUMMED_CHANNELS = 64
# Winograd magnifies the rounding of its sums, and short sums round less.
_TERMS = 64
_TERMS_IN_TRAINING = 32
_CACHED_FLOATS = 200_000  # a larger panel of filters is worth prefetching
_ZEROS = unchanged(RUN).table[0]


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


class _Tasks(NamedTuple):
    block: int
    blocks_per_task: int
    shares_patches: bool
    shares_filters: bool


def _deal_gradient(tiles: int, inputs: int, panels: int, largest_block: int) -> _Tasks:
    """Each part of the tiles is summed by itself, so here the thread count has no say at all."""
    shares_patches = tiles < _FEWEST_TILES_PER_INPUT * inputs
    parts = min(ceil_divide(_GRADIENT_TASKS, panels if shares_patches else 1), ceil_divide(tiles, largest_block))
    blocks_per_task = ceil_divide(tiles, parts * largest_block)
    return _Tasks(ceil_divide(tiles, parts * blocks_per_task), blocks_per_task, shares_patches, False)


def _deal(problem: Problem, tiles: int, points: int, largest_block: int, streamed: bool) -> _Tasks:
    """Tasks share one of the two transformed arrays, which goes through memory. For more tasks they share both."""
    workers = problem.workers
    block = ROWS * ceil_divide(tiles, ceil_divide(tiles, largest_block) * ROWS)
    blocks = ceil_divide(tiles, block)
    panels = ceil_divide(problem.outputs, PANEL)
    are_patches_smaller = tiles <= problem.outputs and not problem.frozen  # frozen filters cost nothing to share
    if streamed or (are_patches_smaller and panels >= 2 * workers):
        return _Tasks(block, blocks, True, False)
    enough = _TASKS_PER_THREAD if problem.outputs >= _FEWEST_WIDE_OUTPUTS else _FEWEST_TASKS_PER_THREAD
    has_room = tiles * points**2 * problem.inputs <= workers * _SHARED_FLOATS_PER_THREAD
    shares_patches = blocks < enough * workers and panels > 1 and has_room
    parts = ceil_divide(workers * _TASKS_PER_THREAD, panels if shares_patches else 1)
    return _Tasks(block, max(1, blocks // parts), shares_patches, True)


@lru_cache(maxsize=1024)
def make_plan(problem: Problem) -> Plan:
    images, height, width, inputs, outputs, taps, padding, pooled, purpose, frozen, precision, _ = problem
    summing = purpose == "filter gradient"
    is_deep = inputs >= FEWEST_QUANTISED_TERMS
    fast = precision == "fast" and INT16_PRODUCT is not None
    is_trained = purpose != "inference" and not frozen  # then batch statistics and long sums magnify rounding
    roomy = not is_trained and not (fast and is_deep)
    scheme = choose_scheme(images, height, width, taps, padding, pooled, roomy)
    side, points = SCHEMES[scheme].output.shape
    down = ceil_divide(height, side)
    across = ceil_divide(width, side)
    tiles = images * down * across
    panels = ceil_divide(outputs, PANEL)

    # For a few tiles, each span of filters is used as soon as it is transformed, and never leaves the cache.
    are_few = tiles <= min(outputs, _MOST_TILES_STREAMED) and not summing
    streamed = are_few and not frozen
    quantised = fast and is_deep and not streamed and (not summing or tiles >= FEWEST_QUANTISED_TERMS)
    is_cached = points**2 * inputs * outputs <= _CACHED_FLOATS * (1 + quantised)  # then the tiles must leave it room
    largest_block = _TILES_PER_BLOCK * (1 + quantised)
    if not summing and outputs < _FEWEST_WIDE_OUTPUTS:
        largest_block = _TILES_PER_BLOCK // 2 if is_cached else _TILES_PER_BLOCK * VECTORS // 4
    if summing:
        tasks = _deal_gradient(tiles, inputs, panels, largest_block)
    else:
        tasks = _deal(problem, tiles, points, tiles if are_few else largest_block, streamed)

    block = tasks.block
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
    last_vectors = (padded(outputs) - (panels - 1) * PANEL) // LANES
    output_transform = (
        transform_windows(transforms.OUTPUT_GRADIENT, scheme) if summing else transform_grids(transforms.OUTPUT, scheme)
    )
    return Plan(
        scheme=scheme,
        taps=taps,
        points=points,
        side=side,
        border=padding - SCHEMES[scheme].built_in_padding,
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
        shares_patches=tasks.shares_patches,
        shares_filters=tasks.shares_filters,
        piece_tiles=ROWS if tasks.shares_patches and not summing else block,
        piece_channels=_SUMMED_CHANNELS if summing else RUN if tasks.shares_patches else inputs,
        streamed=streamed,
        blocks_per_task=tasks.blocks_per_task,
        panels_per_task=1 if tasks.shares_patches else panels,
        prefetch_operands=tasks.shares_patches or not is_cached,
        zeros=_ZEROS.data_ptr(),
        prepare_patches=prepare_patches.address,
        prepare_filters=0 if summing else prepare_filters.address,
        quantise_across=quantise(True).address if quantised and not summing else 0,
        quantise_lanes=quantise(False).address if quantised else 0,
        transform_input=transform_windows(transforms.INPUT, scheme).address,
        transform_filter=transform_grids(transforms.FILTER_GRADIENT if summing else transforms.FILTER, scheme).address,
        transform_output=output_transform.address,
        multiply=multiply(quantised, summing, VECTORS if panels > 1 else last_vectors).address,
        multiply_last=multiply(quantised, summing, last_vectors).address,
    )
