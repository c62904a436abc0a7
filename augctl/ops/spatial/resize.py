"""Cropping, padding and resampling. The header is updated, so that world coordinates are preserved."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from augctl.core import limits, validators
from augctl.core.errors import UsageError
from augctl.core.grid import AXES, Regrid, Shape, reverse_axes, to_triple
from augctl.core.random import RandomStream
from augctl.core.step import SpatialStep
from augctl.ops import params
from augctl.ops.base import Settings, SpatialOp
from augctl.ops.context import SamplingContext
from augctl.ops.params import Param
from augctl.resampling.geometry import Geometry


class Crop(SpatialStep, frozen=True, tag="crop"):
    start: Sequence[int]  # In voxels, along (x, y, z), as is `size`. It is negative for padding.
    size: Sequence[int]


class Resample(SpatialStep, frozen=True, tag="resample"):
    step: Sequence[float]  # The size of an output voxel along (x, y, z), in input voxels.


def _convert_to_voxels(value: Any, context: SamplingContext) -> dict[int, float]:
    """Return the length `value` in voxels, by array axis. A scalar skips the normal of thick slices."""
    if isinstance(value, list):
        axes = context.resolve_movable_axes(reverse_axes(AXES)[: len(value)])
        return {axis: context.to_voxels(value[2 - axis], axis) for axis in axes}
    return {axis: context.to_voxels(value, axis) for axis in context.resolve_movable_axes(None)}


def _validate_shape(shape: list[int]) -> Shape:
    if math.prod(shape) > limits.MAX_VOXELS or max(shape) > limits.MAX_AXIS_LENGTH:
        raise UsageError(
            f"the output has {' x '.join(map(str, reverse_axes(shape)))} voxels, over the limit of"
            f" {limits.MAX_VOXELS:,} in total or {limits.MAX_AXIS_LENGTH:,} per axis"
        )
    return to_triple(shape)


def _sample_crop(rng: RandomStream, settings: Settings, context: SamplingContext) -> Crop:
    shape = context.geometry.shape
    label_points = [point for extent in context.label_extents for point in extent.points]
    requested_sizes = _convert_to_voxels(settings["size"], context)
    size = _validate_shape([max(1, round(requested_sizes.get(axis, shape[axis]))) for axis in range(3)])
    centre = None
    if label_points and rng.random() < settings["labelled"]:
        point = np.array(rng.choose_item(label_points), float)
        centre = context.geometry.map_from_source(point[:, None])[:, 0].tolist()
    start = []
    for axis in range(3):
        low, high = sorted((0, shape[axis] - size[axis]))
        position = rng.sample_integer(low, high) if centre is None else round(centre[axis]) - size[axis] // 2
        start.append(min(max(position, low), high))
    return Crop(reverse_axes(start), reverse_axes(size))


def _apply_crop(geometry: Geometry, step: Crop) -> Geometry:
    shape = _validate_shape(reverse_axes(step.size))
    return geometry.append_regrid(Regrid(shape, offset=to_triple(reverse_axes(step.start))))


def _sample_resample(rng: RandomStream, settings: Settings, context: SamplingContext) -> Resample:
    strides = _convert_to_voxels(settings["spacing"], context)
    if 0 in strides.values():
        raise UsageError(f"spacing: expected a length above 0, found {settings['spacing']!r}")
    return Resample(reverse_axes([strides.get(axis, 1.0) for axis in range(3)]))


def _apply_resample(geometry: Geometry, step: Resample) -> Geometry:
    strides = to_triple(reverse_axes(step.step))
    sizes = geometry.shape
    shape = _validate_shape([max(1, round(sizes[axis] / strides[axis])) for axis in range(3)])
    offset = to_triple((sizes[axis] - 1 - (shape[axis] - 1) * strides[axis]) / 2 for axis in range(3))
    return geometry.append_regrid(Regrid(shape, strides, offset))


def _validate_crop_size(value: Any) -> str:
    return params.validate_length(f"{value}px" if isinstance(value, int) else value)


def _validate_labelled(value: Any) -> float:
    return validators.make_number_validator(0, 1)(int(value) if isinstance(value, bool) else value)


OPERATIONS = (
    SpatialOp(
        Crop,
        "Crop or pad to a size, at a random position.",
        {
            "size": Param(
                "80%",
                "one length or number of voxels, or one for each of x, y, z",
                params.build_per_axis_validator(_validate_crop_size),
            ),
            "labelled": Param(
                0, "the probability of centring the crop on a labelled voxel", _validate_labelled
            ),
        },
        _sample_crop,
        _apply_crop,
    ),
    SpatialOp(
        Resample,
        "Resample to a spacing, over the same field of view.",
        {
            "spacing": Param(
                "1.5px",
                "the output spacing, or one for each of x, y, z",
                params.build_per_axis_validator(params.validate_length),
            )
        },
        _sample_resample,
        _apply_resample,
    ),
)
