"""Resample arrays through a geometry, completely or in chunks of slices."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from augctl.core.grid import Array, Shape
from augctl.core.options import Interpolation
from augctl.resampling.block_copy import ExactResampler
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Border, Borders, Layer


class Resampler(Protocol):
    chunk_depth: int  # the number of slices per chunk that is fastest

    def resample_chunk(self, start: int, stop: int) -> list[Array]:
        """Return output slices `start` to `stop` of each layer, shaped (z, y, x, bands).

        The arrays are new, or read-only views of the layers where no copy is needed.
        """


def create_resampler(
    geometry: Geometry,
    layers: Sequence[Layer],
    borders: Borders,
    foreground: ForegroundBounds | None = None,
    origin: Shape = (0, 0, 0),
) -> Resampler:
    """Return the fastest resampler for `geometry`. Outside `foreground`, every layer must equal its fill.

    Along an axis whose border is "fill", the layers may be cropped to `foreground.get_read_box`. `origin`
    is then the source index of their first voxel.
    """
    if geometry.is_exact:
        return ExactResampler(geometry, layers, borders, foreground, origin)
    from augctl.resampling.interpolate import Interpolator

    return Interpolator(geometry, layers, borders, foreground, origin)


def resample_array(
    voxels: Array,
    geometry: Geometry,
    method: Interpolation,
    fill: float | None = None,
    z_range: tuple[int, int] | None = None,
) -> Array:
    """Resample one array, shaped (z, y, x), onto all output slices or those in `z_range`.

    Points outside the array get `fill`, or the nearest edge value if `fill` is None.
    """
    layer = make_layer(voxels, method, fill or 0)
    return resample_layers([layer], geometry, "edge" if fill is None else "fill", z_range=z_range)[0]


def make_layer(voxels: Array, method: Interpolation, fill: float = 0) -> Layer:
    """Return the layer of an array shaped (z, y, x). Its interpolated values are not rounded."""
    is_finite = method == "nearest" or voxels.dtype.kind != "f" or bool(np.isfinite(voxels.sum()))
    value_range = (0.0, 0.0)
    if method == "cubic":  # Cubic overshoot is clipped to `value_range`.
        finite_values = voxels if is_finite else voxels[np.isfinite(voxels)]
        if finite_values.size:
            value_range = float(finite_values.min()), float(finite_values.max())
    voxels, fill_array = np.ascontiguousarray(voxels)[..., None], np.array([fill], voxels.dtype)
    return Layer(voxels, fill_array, method, value_range, is_finite, is_rounded=False)


def resample_layers(
    layers: Sequence[Layer],
    geometry: Geometry,
    border: Border,
    foreground: ForegroundBounds | None = None,
    z_range: tuple[int, int] | None = None,
) -> list[Array]:
    """Resample layers from `make_layer` into new arrays. Points outside `foreground` may get the fill."""
    resampler = create_resampler(geometry, layers, (border, border, border), foreground)
    results = [array[..., 0] for array in resampler.resample_chunk(*z_range or (0, geometry.shape[0]))]
    return [array if array.flags.writeable else array.copy() for array in results]
