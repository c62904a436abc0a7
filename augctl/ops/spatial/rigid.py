"""Flips, transposes, 90-degree rotations and shifts. Only a subvoxel shift interpolates."""

import math
from collections.abc import Sequence

import numpy as np

from augctl.analysis.case_stats import Extent
from augctl.core import validators
from augctl.core.errors import UsageError
from augctl.core.grid import AXES, Axis, Regrid, list_box_corners, reverse_axes, to_triple
from augctl.core.random import RandomStream
from augctl.core.step import SpatialStep
from augctl.ops import params
from augctl.ops.base import Settings, SpatialOp
from augctl.ops.context import SamplingContext
from augctl.ops.params import Param, RangeParam
from augctl.resampling.geometry import Geometry, apply_affine


class Flip(SpatialStep, frozen=True, tag="flip"):
    axes: Sequence[Axis]


class Transpose(SpatialStep, frozen=True, tag="transpose"):
    axes: tuple[Axis, Axis]


class Rot90(SpatialStep, frozen=True, tag="rot90"):
    axes: tuple[Axis, Axis]
    turns: int  # The number of 90-degree rotations.


class Shift(SpatialStep, frozen=True, tag="shift"):
    voxels: Sequence[float]  # Along (x, y, z).


def _sample_flip(rng: RandomStream, settings: Settings, context: SamplingContext) -> Flip | None:
    axes = [axis for axis in context.resolve_axes(settings["axes"]) if context.geometry.shape[axis] > 1]
    flipped_axes = [AXES[axis] for axis in axes if rng.random() < settings["p"]]
    return Flip(flipped_axes) if flipped_axes else None


def _apply_flip(geometry: Geometry, step: Flip) -> Geometry:
    matrix = np.eye(4)
    for axis in map(AXES.index, step.axes):
        matrix[axis, axis], matrix[axis, 3] = -1, geometry.shape[axis] - 1
    return geometry.append_affine(matrix)


def _sample_transpose(rng: RandomStream, settings: Settings, context: SamplingContext) -> Transpose:
    axes = context.resolve_axes(settings["axes"])
    if len(axes) != 2:
        raise UsageError(f"axes: expected the two axes of a plane, found {len(axes)}")
    if 0 in axes and context.geometry.shape[0] == 1:
        raise UsageError("axes: expected x and y for a 2D image, found z")
    return Transpose((AXES[axes[0]], AXES[axes[1]]))


def _apply_transpose(geometry: Geometry, step: Transpose) -> Geometry:
    first, second = map(AXES.index, step.axes)
    permutation = [0, 1, 2]
    permutation[first], permutation[second] = second, first
    shape = to_triple(geometry.shape[axis] for axis in permutation)
    scale = to_triple(
        geometry.spacing[old_axis] / geometry.source.spacing[new_axis]
        for new_axis, old_axis in enumerate(permutation)
    )
    return geometry.append_affine(np.eye(4)[[*permutation, 3]], Regrid(shape, scale, geometry.regrid.offset))


def _sample_rot90(rng: RandomStream, settings: Settings, context: SamplingContext) -> Rot90:
    axes = _sample_transpose(rng, settings, context).axes
    return Rot90(axes, params.sample_integer(rng, settings["turns"]))


def _apply_rot90(geometry: Geometry, step: Rot90) -> Geometry:
    first, second = step.axes
    flipped = _apply_flip(geometry, Flip({1: [second], 2: [first, second], 3: [first]}[step.turns]))
    return flipped if step.turns == 2 else _apply_transpose(flipped, Transpose(step.axes))


def _sample_shift(rng: RandomStream, settings: Settings, context: SamplingContext) -> Shift | None:
    geometry, is_integer = context.geometry, settings["whole"]
    clearances = _compute_label_clearances(geometry, context.label_extents if settings["keep_labels"] else ())
    shift: list[float] = [0, 0, 0]
    for axis in context.resolve_axes(settings["axes"] or ["all"]):
        limit = context.get_max_displacement(axis, settings["axes"])
        requested = min(context.to_voxels(settings["max"], axis), limit)
        max_shift = min(requested + 1e-9, geometry.shape[axis] - 1)
        max_backward, max_forward = (min(max_shift, clearance) for clearance in clearances[axis])
        if is_integer or axis not in geometry.free_axes:
            shift[axis] = rng.sample_integer(-int(max_backward), int(max_forward))
        else:
            shift[axis] = params.sample_uniform(rng, [-max_backward, max_forward])
    return Shift(reverse_axes(shift)) if any(shift) else None


def _compute_label_clearances(geometry: Geometry, extents: Sequence[Extent]) -> list[tuple[float, float]]:
    """Return the largest (backward, forward) shift, in voxels per axis, that keeps `extents` in view."""
    clearances = [(math.inf, math.inf)] * 3
    for extent in extents:
        low, high = extent.box
        output_corners = apply_affine(geometry.inverse, list_box_corners(low, [stop - 1 for stop in high]))
        max_displacement = geometry.max_warp_displacement
        for axis, source_axis in enumerate(np.abs(geometry.affine[:3, :3]).argmax(axis=0)):
            # A label that already touches an edge does not limit the shift. A box that is not tight may
            # touch one edge while its label does not, so it is exempt only if it touches both.
            free_end_count = (low[source_axis] > 0) + (high[source_axis] < geometry.source.shape[source_axis])
            if free_end_count >= (2 if extent.is_tight else 1):
                gaps = output_corners[axis].min(), geometry.shape[axis] - 1 - output_corners[axis].max()
                backward, forward = (max(0.0, float(gap - max_displacement[axis]) + 1e-9) for gap in gaps)
                clearances[axis] = min(backward, clearances[axis][0]), min(forward, clearances[axis][1])
    return clearances


def _apply_shift(geometry: Geometry, step: Shift) -> Geometry:
    matrix = np.eye(4)
    matrix[:3, 3] -= reverse_axes(step.voxels)
    return geometry.append_affine(matrix)


PLANE_PARAM = Param(["plane"], "the two axes of the plane", params.validate_axes)
OPERATIONS = (
    SpatialOp(
        Flip,
        "Mirror along each axis, each with probability `p`.",
        {"axes": Param(["all"], "the axes that may flip", params.validate_axes)},
        _sample_flip,
        _apply_flip,
        mirrors=True,
        handles_probability=True,
    ),
    SpatialOp(
        Transpose,
        "Swap two axes, which mirrors the image.",
        {"axes": PLANE_PARAM},
        _sample_transpose,
        _apply_transpose,
        mirrors=True,
    ),
    SpatialOp(
        Rot90,
        "Rotate by a multiple of 90 degrees, from the first axis towards the second.",
        {
            "axes": PLANE_PARAM,
            "turns": RangeParam([1, 3], "the number of 90-degree rotations", 1, 3, integer=True),
        },
        _sample_rot90,
        _apply_rot90,
    ),
    SpatialOp(
        Shift,
        "Translate along each axis, uniformly in both directions.",
        {
            "max": Param("10%", "the maximum shift", params.validate_length),
            "axes": Param(
                None,
                "the axes to shift along; by default all, with a small limit across a slab",
                params.validate_axes,
            ),
            "whole": Param(
                True,
                "shift by whole voxels; false allows subvoxel shifts, which interpolate",
                validators.validate_boolean,
            ),
            "keep_labels": Param(
                False,
                "keep labels in the field of view, unless they already touch an edge",
                validators.validate_boolean,
            ),
        },
        _sample_shift,
        _apply_shift,
    ),
)
