"""Blur, sharpening and simulated low resolution. Thick slices are filtered only within the slice plane."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from augctl.core.errors import UsageError
from augctl.core.grid import AXES, Array, reverse_axes, to_triple
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import params
from augctl.ops.base import IntensityOp, Settings, get_unbounded_margin
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import Param, RangeParam
from augctl.resampling.geometry import Geometry

MAX_SIGMA = 64  # In voxels.
KERNEL_RADIUS_SIGMAS = 3  # Replay depends on this value.


class Blur(IntensityStep, frozen=True, tag="blur"):
    sigma: Sequence[float]  # In voxels, along (x, y, z).


class Sharpen(IntensityStep, frozen=True, tag="sharpen"):
    sigma: Sequence[float]
    amount: float


class LowResolution(IntensityStep, frozen=True, tag="low_resolution"):
    factor: float
    axes: str = ""  # The axes that are downsampled. Manifests of format 1 omit them.


def sample_blur(rng: RandomStream, settings: Settings, context: SamplingContext) -> Blur:
    length = params.sample_length(rng, settings["sigma"])
    free_axes = context.geometry.free_axes
    sigma = [round(context.to_voxels(length, axis), 4) * (axis in free_axes) for axis in range(3)]
    if max(sigma) > MAX_SIGMA:
        raise UsageError(f"sigma is {max(sigma):.0f} voxels, over the limit of {MAX_SIGMA}; lower it")
    return Blur(reverse_axes(sigma))


def _compute_radii(step: Blur | Sharpen) -> list[int]:
    """Return the kernel radius in voxels along (z, y, x). An axis with radius 0 is unchanged."""
    return [int(KERNEL_RADIUS_SIGMAS * sigma + 0.5) for sigma in reverse_axes(step.sigma)]


def apply_blur(values: Array, step: Blur, context: ApplyContext) -> Array:
    from augctl.resampling import filter_kernels

    sigmas, radii = reverse_axes(step.sigma), _compute_radii(step)
    kernels = to_triple(_build_gaussian_kernel(sigmas[axis], radii[axis], values.dtype) for axis in range(3))
    plane_buffer = np.empty(values[0].size, values.dtype)
    row_buffer = np.empty(values.shape[2] + len(kernels[2]), values.dtype)
    blurred = np.empty(values.shape, values.dtype)
    filter_kernels.convolve_separable(
        values.reshape(-1), kernels, values.dtype.type(-0.0), plane_buffer, row_buffer, blurred
    )
    return blurred


@lru_cache(maxsize=16)
def _build_gaussian_kernel(sigma: float, radius: int, dtype: np.dtype[np.floating]) -> Array:
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)
    return np.asarray(weights / weights.sum(), dtype)


def _sample_sharpen(rng: RandomStream, settings: Settings, context: SamplingContext) -> Sharpen:
    return Sharpen(sample_blur(rng, settings, context).sigma, params.sample_uniform(rng, settings["amount"]))


def _apply_sharpen(values: Array, step: Sharpen, context: ApplyContext) -> Array:
    result = values - apply_blur(values, Blur(step.sigma), context)
    result *= step.amount
    result += values
    return np.asarray(np.clip(result, context.zero_level, np.inf, out=result))


def _resize_linear(values: Array, shape: Sequence[int]) -> Array:
    """Resize `values` to `shape` one axis at a time, which is several times faster than the resampler."""
    from augctl.resampling import filter_kernels

    for axis in (2, 1, 0) if max(len(values), shape[0]) > 1 else (2, 1):
        old_size = values.shape[axis]
        new_size = shape[axis]
        leading_shape = values.shape[:axis]
        stride = old_size / new_size
        coordinates, offset = stride * np.arange(new_size), (stride - 1) / 2
        # Replay depends on this rounding, which matches that of the resampler: twice along x.
        if axis == 2:
            coordinates = coordinates.astype(np.float32) + np.float32(offset)
        else:
            coordinates = (coordinates + offset).astype(np.float32)
        coordinates = coordinates.clip(0, old_size - 1)
        lower_indices = np.minimum(np.floor(coordinates), max(old_size - 2, 0))
        cells, fractions = lower_indices.astype(np.uint32), (coordinates - lower_indices).astype(values.dtype)
        resized = np.empty((*leading_shape, new_size, *values.shape[axis + 1 :]), values.dtype)
        if axis == 2:
            filter_kernels.interpolate_rows(
                values.reshape(-1, old_size), cells, fractions, resized.reshape(-1, new_size)
            )
        else:
            lines = values.reshape(math.prod(leading_shape), old_size, -1)
            filter_kernels.interpolate_axis(
                lines, cells, fractions, resized.reshape(len(lines), new_size, -1)
            )
        values = resized
    return values


def _compute_coarse_shape(geometry: Geometry, step: LowResolution) -> list[int]:
    axes = step.axes or _infer_format_1_axes(geometry)
    return [
        max(1, round(size / step.factor)) if name in axes else size
        for name, size in zip(AXES, geometry.shape, strict=True)
    ]


def _infer_format_1_axes(geometry: Geometry) -> str:
    """Return the axes of a step from a format 1 manifest, which omits them. Only a replay calls this.

    They exclude the slice axis if the slices are thick, or are few compared with their width.
    """
    shape, spacing = geometry.shape, geometry.spacing
    slice_axis = None
    # Replay depends on these values.
    if min(shape) > 1 and max(spacing) > 3 * min(spacing):
        slice_axis = spacing.index(max(spacing))
    elif min(shape) == 1 or (min(shape) <= 8 and max(shape) > 3 * min(shape)):
        slice_axis = shape.index(min(shape))
    return "".join(name for axis, name in enumerate(AXES) if axis != slice_axis)


def _sample_low_resolution(rng: RandomStream, settings: Settings, context: SamplingContext) -> LowResolution:
    axes = "".join(AXES[axis] for axis in reversed(context.geometry.free_axes))
    step = LowResolution(params.sample_uniform(rng, settings["factor"]), axes)
    if tuple(_compute_coarse_shape(context.geometry, step)) == context.geometry.shape:
        return LowResolution(1, axes)
    return step


def _apply_low_resolution(values: Array, step: LowResolution, context: ApplyContext) -> Array:
    coarse_shape = _compute_coarse_shape(context.geometry, step)
    return _resize_linear(_resize_linear(values, coarse_shape), values.shape)


SIGMA_PARAM = Param(["0.4px", "1px"], "the standard deviation of the Gaussian", params.validate_length_range)
OPERATIONS = (
    IntensityOp(
        Blur,
        "Smooth with a Gaussian.",
        {"sigma": SIGMA_PARAM},
        sample_blur,
        apply_blur,
        "volume",
        get_row_margin=lambda step: _compute_radii(step)[1],
        is_neutral=lambda step: not any(_compute_radii(step)),
    ),
    IntensityOp(
        Sharpen,
        "Add the difference from a blurred copy (an unsharp mask).",
        {
            "amount": RangeParam([0.3, 1.0], "the multiplier of the difference", 0, 100),
            "sigma": SIGMA_PARAM,
        },
        _sample_sharpen,
        _apply_sharpen,
        "volume",
        get_row_margin=lambda step: _compute_radii(step)[1],
        is_neutral=lambda step: step.amount == 0 or not any(_compute_radii(step)),
    ),
    IntensityOp(
        LowResolution,
        "Downsample, then upsample to the original grid.",
        {"factor": RangeParam([1.2, 2.0], "the downsampling factor", 1, 64)},
        _sample_low_resolution,
        _apply_low_resolution,
        "volume",
        get_row_margin=get_unbounded_margin,
        is_neutral=lambda step: step.factor == 1,
    ),
)
