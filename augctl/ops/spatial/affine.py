"""Rotation, scaling and shear about the centre, in physical space. Thick slices stay in their plane."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from augctl.core import validators
from augctl.core.errors import UsageError
from augctl.core.grid import AXES, Array, reverse_axes
from augctl.core.random import RandomStream
from augctl.core.step import SpatialStep
from augctl.ops import params
from augctl.ops.base import Settings, SpatialOp
from augctl.ops.context import SamplingContext
from augctl.ops.params import Param, RangeParam
from augctl.resampling.geometry import Geometry


class Rotate(SpatialStep, frozen=True, tag="rotate"):
    degrees: Sequence[float]  # About x, y and z.


class Scale(SpatialStep, frozen=True, tag="scale"):
    factor: Sequence[float]


class Shear(SpatialStep, frozen=True, tag="shear"):
    degrees: dict[str, float]  # By pair of axes: "xy" displaces x in proportion to y.


def _sample_rotate(rng: RandomStream, settings: Settings, context: SamplingContext) -> Rotate:
    geometry = context.geometry
    axes = context.resolve_axes(settings["axes"]) if settings["axes"] else list(geometry.rotation_axes)
    if 1 in geometry.shape and axes != [geometry.normal_axis]:
        raise UsageError(
            f"axes: a single slice can only be rotated about {AXES[geometry.normal_axis]},"
            f" found {', '.join(AXES[axis] for axis in axes)}; omit axes"
        )
    degrees = [
        _sample_angle(rng, settings, context, (axis + 1) % 3, (axis + 2) % 3) if axis in axes else 0
        for axis in (2, 1, 0)
    ]
    return Rotate(degrees)


def _sample_angle(
    rng: RandomStream, settings: Settings, context: SamplingContext, first_axis: int, second_axis: int
) -> float:
    """Sample an angle, in degrees, between two axes. For a slab, the range is scaled to the maximum tilt."""
    angle = params.sample_uniform(rng, settings["degrees"])
    max_requested = float(np.abs(settings["degrees"]).max())
    max_tilt = context.get_max_tilt(first_axis, second_axis, settings["axes"])
    if max_requested <= max_tilt:
        return angle
    return round(angle * max_tilt / max_requested, params.DECIMAL_DIGITS)


def build_rotation_matrix(degrees: Sequence[float]) -> Array:
    """Return the matrix, in (z, y, x) order, of right-handed rotations by `degrees` about x, y, then z."""
    (cx, sx), (cy, sy), (cz, sz) = (
        (math.cos(math.radians(angle)), math.sin(math.radians(angle))) for angle in degrees
    )
    return np.array(
        [
            (cy * cx, cy * sx, -sy),
            (sz * sy * cx - cz * sx, sz * sy * sx + cz * cx, sz * cy),
            (cz * sy * cx + sz * sx, cz * sy * sx - sz * cx, cz * cy),
        ]
    )


def _sample_scale(rng: RandomStream, settings: Settings, context: SamplingContext) -> Scale:
    factors, shared_factor = [1.0] * 3, params.sample_uniform(rng, settings["factor"])
    for axis in context.resolve_movable_axes(settings["axes"]):
        factor = params.sample_uniform(rng, settings["factor"]) if settings["per_axis"] else shared_factor
        max_change = 2 * context.get_max_displacement(axis, settings["axes"]) / context.geometry.shape[axis]
        min_factor = round(1 / (1 + max_change), params.DECIMAL_DIGITS)
        max_factor = round(1 + max_change, params.DECIMAL_DIGITS)
        factors[axis] = min(max(factor, min_factor), max_factor)
    return Scale(reverse_axes(factors))


def _sample_shear(rng: RandomStream, settings: Settings, context: SamplingContext) -> Shear:
    degrees = {}
    for first, second in itertools.combinations(context.resolve_movable_axes(settings["axes"]), 2):
        degrees[AXES[first] + AXES[second]] = _sample_angle(rng, settings, context, first, second)
    return Shear(degrees)


def _apply_shear(geometry: Geometry, step: Shear) -> Geometry:
    matrix = np.eye(3)
    for pair, angle in step.degrees.items():
        sheared_axis, reference_axis = map(AXES.index, pair)
        matrix[sheared_axis, reference_axis] = math.tan(math.radians(angle))
    return geometry.append_centred_linear(np.linalg.inv(matrix))


AXES_PARAM = Param(
    None, "the axes to transform; by default all but the normal of thick slices", params.validate_axes
)
OPERATIONS = (
    SpatialOp(
        Rotate,
        "Rotate about the centre, by an angle for each axis.",
        {
            "degrees": RangeParam([-15, 15], "the angle", -360, 360),
            "axes": Param(
                None, "the rotation axes; by default all, or the normal of thick slices", params.validate_axes
            ),
        },
        _sample_rotate,
        lambda geometry, step: geometry.append_centred_linear(build_rotation_matrix(step.degrees).T),
    ),
    SpatialOp(
        Scale,
        "Enlarge or shrink the anatomy on the same grid.",
        {
            "factor": RangeParam([0.9, 1.1], "the scale factor; above 1 enlarges", 0.1, 10),
            "per_axis": Param(False, "sample a factor for each axis", validators.validate_boolean),
            "axes": AXES_PARAM,
        },
        _sample_scale,
        lambda geometry, step: geometry.append_centred_linear(
            np.diag([1 / factor for factor in reverse_axes(step.factor)])
        ),
    ),
    SpatialOp(
        Shear,
        "Shear: displace x in proportion to y and z, and y in proportion to z.",
        {
            "degrees": RangeParam([-8, 8], "the angle, for each pair of axes", -60, 60),
            "axes": AXES_PARAM,
        },
        _sample_shear,
        _apply_shear,
    ),
)
