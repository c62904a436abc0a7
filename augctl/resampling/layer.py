"""An array to resample, its border modes, and helpers for its data type."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from augctl.core.grid import Array, Box
from augctl.core.options import Interpolation

type Border = Literal["fill", "mirror", "edge"]
type Borders = tuple[Border, Border, Border]

# Integers of smaller magnitude are computed in float32, whose 24-bit significand then leaves two bits for
# the fraction. Replay depends on this value.
FLOAT32_INTEGER_LIMIT = 2**22


@dataclass(frozen=True, eq=False)
class Layer:
    """One array to resample, with its interpolation method and fill value."""

    voxels: Array  # (z, y, x, bands)
    fill: Array  # one value per band, with the dtype of `voxels`
    method: Interpolation
    value_range: tuple[float, float] = (0.0, 0.0)  # the minimum and maximum of the finite values
    is_finite: bool = True  # False if `voxels` contains NaN or infinity
    foreground_box: Box | None = None  # a box outside which all voxels equal `fill`, if one is known
    is_rounded: bool = True  # If False, interpolating integers gives floats.

    @cached_property
    def precision(self) -> type[np.floating]:
        """The floating-point type in which to compute."""
        dtype = self.voxels.dtype
        if not self.is_rounded:
            return np.result_type(dtype, np.float32).type
        is_small_integer = dtype.kind != "f" and max(map(abs, self.value_range)) < FLOAT32_INTEGER_LIMIT
        return np.float32 if dtype == np.float32 or is_small_integer else np.float64

    @cached_property
    def interpolated_dtype(self) -> np.dtype[Any]:
        keeps_dtype = self.is_rounded or self.method in ("nearest", "smooth")
        return self.voxels.dtype if keeps_dtype else np.dtype(self.precision)

    @cached_property
    def fill_item(self) -> Array:
        """`fill` in `interpolated_dtype`, as one item."""
        return view_voxels_as_items(self.fill.astype(self.interpolated_dtype)[None])

    @cached_property
    def clip_limits(self) -> Array:
        """The range of the interpolated values, in `precision`."""
        if self.interpolated_dtype.kind == "f":
            return np.array(self.value_range, self.precision)
        low, high = map(int, self.value_range)
        return to_float_limits(self.precision, low, min(high, np.iinfo(self.voxels.dtype).max))


@lru_cache
def get_item_dtype(byte_count: int) -> np.dtype[Any]:
    """Return a dtype whose items are copied as `byte_count` opaque bytes."""
    return np.dtype(f"u{byte_count}" if byte_count in (1, 2, 4, 8) else [("bytes", f"S{byte_count}")])


def view_voxels_as_items(array: Array) -> Array:
    """View the last axis of `array`, a voxel's bands, as one item, which is copied several times faster."""
    return array.view(get_item_dtype(array.shape[-1] * array.itemsize))[..., 0]


def to_float_limits(float_type: type[np.floating], low: int, high: int) -> Array:
    """Convert the integer limits `low` and `high` to `float_type`, without rounding `high` upwards."""
    float_high = high if int(float_type(high)) <= high else np.nextafter(float_type(high), float_type(0))
    return np.array([low, float_high], float_type)


def round_and_clip(values: Array, low: int, high: int) -> Array:
    """Round the floats `values` to integer values and clip them to [`low`, `high`], keeping their dtype."""
    return np.asarray(np.clip(np.rint(values), *to_float_limits(values.dtype.type, low, high)))
