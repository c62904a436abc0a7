"""Change the memory layout of images, by the fastest method for their size and strides."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from augctl.core.grid import Array
from augctl.resampling.layer import view_voxels_as_items

MIN_KERNEL_SIZE = 2**14  # A smaller array is not worth compiling for, or loading numba.
MAX_KERNEL_BANDS = 4
TRANSPOSED_COLUMNS = 32  # Copying this many at a time keeps the rows that they come from in the CPU cache.


def _should_use_kernel(chunk: Array) -> bool:
    return 1 < chunk.shape[-1] <= MAX_KERNEL_BANDS and chunk.size >= MIN_KERNEL_SIZE


def _view_flat(array: Array, is_input: bool = False) -> Array:
    """Return a flat view of a type that depends only on the item size, as each type is compiled anew."""
    view = array.reshape(-1).view(f"u{array.itemsize}")
    view.flags.writeable = not is_input
    return view


def split_bands(chunk: Array) -> Array:
    """Convert a chunk shaped (z, y, x, bands) to planes shaped (bands, z, y, x). One band gives a view."""
    planes = chunk.transpose(3, 0, 1, 2)
    if not _should_use_kernel(chunk):
        return np.ascontiguousarray(planes)
    from augctl.resampling import layout_kernels

    out = np.empty(planes.shape, chunk.dtype)
    layout_kernels.split_bands(_view_flat(chunk, is_input=True), tuple(map(_view_flat, out)))
    return out


def merge_bands(planes: Array) -> Array:
    """Convert planes shaped (bands, z, y, x) to a contiguous chunk shaped (z, y, x, bands)."""
    chunk = planes.transpose(1, 2, 3, 0)
    if not _should_use_kernel(chunk):
        return np.ascontiguousarray(chunk)
    from augctl.resampling import layout_kernels

    out = np.empty(chunk.shape, chunk.dtype)
    layout_kernels.merge_bands(tuple(_view_flat(plane, is_input=True) for plane in planes), _view_flat(out))
    return out


def copy_block(out: Array, values: Array) -> None:
    """Assign `values`, which may be flipped, transposed or broadcast, to `out`. Both are (z, y, x, bands)."""
    pixel_bytes = out.shape[3] * out.itemsize
    if values.strides[2] == pixel_bytes:
        out[...] = values
    elif pixel_bytes in (1, 2, 4, 8):
        _copy_items(view_voxels_as_items(out), view_voxels_as_items(values))
    elif values.shape == out.shape and _should_use_kernel(out[0]):
        for target, source in zip(out, values, strict=True):
            _copy_pixels(target, source)
    else:  # NumPy is slow to gather items of other sizes.
        for band in range(out.shape[3]):
            out[..., band] = values[..., band]


def _copy_items(out: Array, values: Array) -> None:
    is_large = values.shape == out.shape and out[0].size >= MIN_KERNEL_SIZE
    if is_large and out.itemsize == 1 and values.strides[2] == -1:  # Swapping bytes reverses eight at a time.
        width = out.shape[2] // 8 * 8
        out[..., :width].view("<u8")[...] = values[..., :width][..., ::-1].view(">u8")[..., ::-1]
        out[..., width:] = values[..., width:]
    elif is_large and out.itemsize < 4 and abs(values.strides[2]) > out.itemsize:
        for x in range(0, out.shape[2], TRANSPOSED_COLUMNS):
            out[..., x : x + TRANSPOSED_COLUMNS] = values[..., x : x + TRANSPOSED_COLUMNS]
    else:
        out[...] = values


def _copy_pixels(out: Array, values: Array) -> None:
    """Copy one slice, shaped (y, x, bands), whose bands are adjacent in memory."""
    from augctl.resampling import layout_kernels

    def view_memory(image: Array) -> tuple[Array, int]:
        """Return all items from the lowest address of `image` to its highest, and the index of its first."""
        spans = [
            stride * (length - 1) // image.itemsize
            for stride, length in zip(image.strides, image.shape, strict=True)
        ]
        unflipped = image[*(slice(None, None, -1 if span < 0 else 1) for span in spans)]
        memory = as_strided(unflipped, (sum(map(abs, spans)) + 1,), (image.itemsize,))
        return _view_flat(memory, is_input=image is values), -sum(min(span, 0) for span in spans)

    (height, width, band_count), (y_stride, x_stride, _) = values.shape, values.strides
    strides = y_stride // out.itemsize, x_stride // out.itemsize, out.strides[0] // out.itemsize
    layout_kernels.copy_pixels(
        *view_memory(values), strides, (height, width), (0,) * band_count, view_memory(out)[0]
    )
