"""Elastic deformations: the displacement grids of the U-Net and Kerfoot, and Simard's smoothed noise."""

import math
from collections.abc import Callable, Sequence
from copy import replace

import numpy as np

from augctl.core import limits, validators
from augctl.core.errors import UsageError
from augctl.core.grid import Array, Shape, reverse_axes
from augctl.core.random import RandomStream
from augctl.core.step import SpatialStep
from augctl.ops import noise_arrays, params
from augctl.ops.base import Settings, SpatialOp
from augctl.ops.context import SamplingContext
from augctl.ops.params import NumberParam, Param
from augctl.resampling.geometry import Geometry
from augctl.resampling.spline import SplineField, apply_axis_matrices

MAX_ATTEMPTS = 8
SHRINK_FACTOR = 0.8
MAX_DISPLACEMENT_STDS = 3  # A displacement rarely exceeds this many standard deviations.
# Replay depends on these values.
NODES_PER_SIGMA = 1.5  # Smoothed noise has no detail that nodes this close would miss.
MAX_NOISE_NODES_PER_AXIS = 1024


class Elastic(SpatialStep, frozen=True, tag="elastic"):
    # Displacements in voxels, indexed [component][z][y][x], with the components in (x, y, z) order.
    nodes: list[list[list[list[float]]]]
    shrunk: float = 1.0  # The factor on the displacements that prevents folding.

    def build_field(self, shape: Shape) -> SplineField:
        return SplineField(np.array(self.nodes, float)[::-1] * self.shrunk, shape)


class Simard(SpatialStep, frozen=True, tag="simard"):
    sigma: Sequence[float]  # The standard deviation of the Gaussian along (x, y, z), in voxels.
    size: Sequence[float]  # The standard deviation of the displacement along (x, y, z), in voxels.
    seed: int
    shrunk: float = 1.0

    def build_field(self, shape: Shape) -> SplineField:
        array_sigmas = reverse_axes(self.sigma)
        node_counts = [
            min(axis_size, math.ceil(NODES_PER_SIGMA * axis_size / axis_sigma) + 1) if axis_sigma else 1
            for axis_size, axis_sigma in zip(shape, array_sigmas, strict=True)
        ]
        if math.prod(node_counts) > limits.MAX_FIELD_NODES or max(node_counts) > MAX_NOISE_NODES_PER_AXIS:
            raise UsageError(
                f"sigma needs {' x '.join(map(str, reverse_axes(node_counts)))} nodes, over the limit of"
                f" {limits.MAX_FIELD_NODES:,} in total or {MAX_NOISE_NODES_PER_AXIS:,} per axis; raise it"
            )
        filters = list(map(_build_smoothing_matrix, node_counts, shape, array_sigmas, strict=True))
        noise_shape = (3, *(matrix.shape[1] for matrix in filters))
        noise = noise_arrays.generate_uniform([self.seed], noise_shape) * math.sqrt(3)
        size = np.array(reverse_axes(self.size)) * self.shrunk
        return SplineField(apply_axis_matrices(noise, *filters) * size[:, None, None, None], shape)


def _sample_without_folding[WarpStep: (Elastic, Simard)](
    sample_warp: Callable[[], WarpStep], shape: Shape
) -> WarpStep:
    """Call `sample_warp` until its field does not fold. If every attempt folds, shrink the last field."""
    for _ in range(MAX_ATTEMPTS):
        step = sample_warp()
        if not step.build_field(shape).has_folding():
            return step
    while step.build_field(shape).has_folding():
        step = replace(step, shrunk=step.shrunk * SHRINK_FACTOR)
    return step


def _sample_elastic(rng: RandomStream, settings: Settings, context: SamplingContext) -> Elastic:
    axes = context.resolve_movable_axes(settings["axes"])
    grid = settings["grid"]
    shape = context.geometry.shape
    requested_counts = reverse_axes([*grid, 1][:3]) if isinstance(grid, list) else [grid] * 3
    node_counts = [min(requested_counts[axis], shape[axis]) if axis in axes else 1 for axis in range(3)]
    movable_slices = tuple(
        slice(1, -1) if settings["fixed_border"] and node_count > 1 else slice(None)
        for node_count in node_counts
    )

    def sample_unit_value() -> float:
        return rng.sample_uniform(-1, 1) if settings["max"] else rng.sample_normal()

    def sample_warp() -> Elastic:
        nodes = np.zeros((3, *node_counts))
        for axis in axes:
            movable_nodes = nodes[axis][movable_slices]
            requested = context.to_voxels(settings["max"] or settings["sigma"], axis)
            limit = context.get_max_displacement(axis, settings["axes"])
            amplitude = min(requested, limit if settings["max"] else limit / MAX_DISPLACEMENT_STDS)
            movable_nodes.flat = [amplitude * sample_unit_value() for _ in range(movable_nodes.size)]
        return Elastic(nodes[::-1].round(3).tolist())

    return _sample_without_folding(sample_warp, shape)


def _sample_simard(rng: RandomStream, settings: Settings, context: SamplingContext) -> Simard:
    axes = context.resolve_movable_axes(settings["axes"])
    sigma = [max(0.5, context.to_voxels(settings["sigma"], axis)) if axis in axes else 0 for axis in range(3)]
    if settings["alpha"] is None:
        size = [context.to_voxels(settings["size"], axis) if axis in axes else 0 for axis in range(3)]
    else:  # The paper's alpha multiplies uniform noise whose variance the smoothing has reduced.
        smoothed_std = math.sqrt(1 / 3 / math.prod(2 * math.sqrt(math.pi) * sigma[axis] for axis in axes))
        size = [settings["alpha"] * smoothed_std * (axis in axes) for axis in range(3)]
    size = [
        min(size[axis], context.get_max_displacement(axis, settings["axes"]) / MAX_DISPLACEMENT_STDS)
        for axis in range(3)
    ]
    sigma, size = (np.round(reverse_axes(values), 3).tolist() for values in (sigma, size))
    return _sample_without_folding(lambda: Simard(sigma, size, rng.sample_seed()), context.geometry.shape)


def _build_smoothing_matrix(node_count: int, axis_size: int, sigma: float) -> Array:
    """Return a Gaussian filter that preserves unit variance, shaped (node_count, node_count + 2 * radius).

    `sigma` is in voxels. The input noise extends beyond both ends of the axis, so there is no edge effect.
    """
    if node_count == 1:
        return np.ones((1, 1))
    # Replay depends on these values: the limit on sigma, and the radius of 3 standard deviations.
    sigma = min(sigma * (node_count - 1) / (axis_size - 1), 4 * node_count)
    radius = math.ceil(3 * sigma)
    distance = np.arange(node_count)[:, None] - np.arange(-radius, node_count + radius)
    weights = np.exp(-0.5 * (distance / sigma) ** 2) * (np.abs(distance) <= radius)
    return np.asarray(weights / np.linalg.norm(weights, axis=1, keepdims=True))


def _apply_warp(geometry: Geometry, step: Elastic | Simard) -> Geometry:
    field = step.build_field(geometry.shape)
    return geometry.append_warp(field) if field.nodes.any() else geometry


AXES_PARAM = Param(
    None, "the axes to warp; by default all but the normal of thick slices", params.validate_axes
)
OPERATIONS = (
    SpatialOp(
        Elastic,
        "Warp by random displacements on a grid of nodes, interpolated by a cubic spline.",
        {
            "grid": Param(
                3,
                "the number of nodes per axis",
                params.build_per_axis_validator(
                    validators.make_number_validator(2, limits.MAX_NODES_PER_AXIS, integer=True)
                ),
            ),
            "sigma": Param(
                "2%", "the displacements' standard deviation along each axis", params.validate_length
            ),
            "max": Param(
                None, "sample uniformly up to this length, instead of `sigma`", params.validate_length
            ),
            "fixed_border": Param(False, "keep the outermost nodes fixed", validators.validate_boolean),
            "axes": AXES_PARAM,
        },
        _sample_elastic,
        _apply_warp,
    ),
    SpatialOp(
        Simard,
        "Warp by uniform noise smoothed with a Gaussian (Simard et al. 2003).",
        {
            "sigma": Param("6%", "the standard deviation of the Gaussian", params.validate_length),
            "size": Param("1%", "the displacement's standard deviation", params.validate_length),
            "alpha": NumberParam(None, "the paper's factor, in px, instead of `size`", 0, 1e6),
            "axes": AXES_PARAM,
        },
        _sample_simard,
        _apply_warp,
    ),
)
