"""Compiled kernels that rearrange the bands and pixels of a colour image, at which NumPy is slow.

Arrays are flat. The band count is the length of a tuple, so that it is a constant and LLVM vectorizes loops.
"""

from numpy import uint64

from augctl.core.grid import Array
from augctl.resampling.jit import compile_kernel

TILE_SIDE = 64  # pixels; a transposed tile of this size stays in the CPU cache


@compile_kernel
def split_bands(pixels: Array, planes: tuple[Array, ...]) -> None:
    for i in range(len(planes[0])):
        for band in range(len(planes)):
            planes[band][i] = pixels[len(planes) * i + band]


@compile_kernel
def merge_bands(planes: tuple[Array, ...], pixels: Array) -> None:
    for i in range(len(planes[0])):
        for band in range(len(planes)):
            pixels[len(planes) * i + band] = planes[band][i]


@compile_kernel
def copy_pixels(
    source: Array,
    first: int,
    strides: tuple[int, int, int],
    shape: tuple[int, int],
    band_tuple: tuple[int, ...],
    out: Array,
) -> None:
    """Copy an image of `shape` whose first value is `source[first]` to `out`.

    `strides` are those of the source's rows and pixels, which may be negative, and of the rows of `out`.
    """
    (y_stride, x_stride, out_stride), (height, width), band_count = strides, shape, len(band_tuple)
    if x_stride == -band_count:
        for y in range(height):
            row, target = source[first + y * y_stride - band_count * (width - 1) :], out[y * out_stride :]
            for x in range(width):
                for band in range(band_count):
                    target[uint64(band_count * x + band)] = row[uint64(band_count * (width - 1 - x) + band)]
        return
    for y0 in range(0, height, TILE_SIDE):
        for x0 in range(0, width, TILE_SIDE):
            for y in range(y0, min(y0 + TILE_SIDE, height)):
                index, out_index = first + y * y_stride + x0 * x_stride, y * out_stride + band_count * x0
                for _ in range(min(TILE_SIDE, width - x0)):
                    for band in range(band_count):
                        out[uint64(out_index + band)] = source[uint64(index + band)]
                    index, out_index = index + x_stride, out_index + band_count
