"""Kernels that copy images into and out of the layout of maps."""

from typing import Any, NamedTuple

from plainnet.kernels.jit import kernel
from plainnet.kernels.microkernels import transpose
from plainnet.kernels.pointwise import Maps, clear, pixel
from plainnet.kernels.simd import Floats
from plainnet.kernels.target import LANES

STRIP = 1024  # pixels that one task transposes
BAND = 32  # and channels
ROWS_PER_TASK = 4


class TransposeJob(NamedTuple):
    planes: Floats
    """(images, channels, pixels), at least LANES of each."""
    maps: Floats
    """(images, pixels, channels), the channels being whole vectors."""
    channels: int
    pixels: int
    to_planes: int


@kernel(TransposeJob)
def transpose_strip(jobs: Any, task: int, scratch: Floats) -> None:
    planes, maps, channels, pixels, to_planes = jobs[0]
    strips = max(1, pixels // STRIP)
    line, band = divmod(task, -(-channels // BAND))
    image, strip = divmod(line, strips)
    end = pixels if strip == strips - 1 else (strip + 1) * STRIP
    for channel in range(band * BAND, min((band + 1) * BAND, channels), LANES):
        for start in range(strip * STRIP, end, LANES):
            first = min(start, end - LANES)  # the last square overlaps the one before
            in_planes = planes + ((image * channels + channel) * pixels + first)
            in_maps = maps + ((image * pixels + first) * channels + channel)
            if to_planes:
                transpose(in_maps, channels, in_planes, pixels)
            else:
                transpose(in_planes, pixels, in_maps, channels)


class FoldJob(NamedTuple):
    """Each `stride` x `stride` square of the padded input becomes one pixel, with channels (channel, row, column)."""

    x: Floats
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    stride: int
    padding: int
    maps: Maps


@kernel(FoldJob)
def fold_rows(jobs: Any, task: int, scratch: Floats) -> None:
    x, (_, channels, height, width), (per_image, per_channel, per_row, per_column), stride, padding, folded = jobs[0]
    image, strip = divmod(task, -(-folded.height // ROWS_PER_TASK))
    for row in range(strip * ROWS_PER_TASK, min((strip + 1) * ROWS_PER_TASK, folded.height)):
        line = pixel(folded, image, row, 0)
        clear(line, folded.width * folded.channels)
        for channel in range(channels):
            for down in range(max(0, padding - row * stride), min(stride, height + padding - row * stride)):
                source = x + (image * per_image + channel * per_channel + (row * stride + down - padding) * per_row)
                for across in range(stride):
                    target = line + ((channel * stride + down) * stride + across)
                    shift = across - padding
                    for column in range(-(shift // stride), min(folded.width, -((shift - width) // stride))):
                        target[column * folded.channels] = source[(column * stride + shift) * per_column]
