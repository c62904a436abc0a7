"""Find the voxels of a label that nearest-neighbour resampling could disconnect or drop.

The core of a label is its morphological opening, class by class, with a block that resampling preserves.
A cut voxel is one whose neighbours of the same class are connected only through it.

Replay depends on the arithmetic of this module, including its order of operations.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array, Box, Shape, expand_box, find_bounding_box, to_slices, to_triple
from augctl.core.label_maps import count_classes
from augctl.resampling import topology
from augctl.resampling.components import label_components
from augctl.resampling.geometry import Geometry

# Replay depends on these values. The measurements use a block of 2 voxels per side, on five hippocampus
# labels, four whole retinal vessel labels and one cardiac label.
# The width, in output voxels, from which a structure is taken to survive any rotation. It is a judgement,
# between the diagonals of a pixel and of a voxel.
SAFE_WIDTH = 1.6
# A class is thin if this fraction of its voxels neither lies in the core nor touches it, as in a sheet.
# Hippocampi measure at most 0.004, and the three cardiac classes 0.002, 0.06 and 0.10.
MIN_SHEET_FRACTION = 0.05
# A class is also thin if this fraction of its voxels are cut voxels, or if one component outside the core
# has this many. Hippocampi measure at most 0.0012 and 2; retinal vessels at least 0.011 and 95.
MIN_CUT_FRACTION, MIN_LINE_CUT_COUNT = 0.002, 20
MAX_BLOCK_WIDTH = 16  # In source voxels. This judgement bounds the cost of the morphological opening.

# The neighbours that follow a voxel in storage order.
FORWARD_NEIGHBOURS = topology.ALL_NEIGHBOURS >> topology.CENTRE_BIT << topology.CENTRE_BIT


@dataclass(frozen=True, eq=False)
class ThinVoxels:
    """The voxels of a label that may need reconnection, and the label's connected components."""

    components: Array  # (z, y, x, 1); component ids, which are lowest for the largest class
    class_ids: Array  # the class id for each component id; entry 0 is the background
    points: Array  # (n, 3); the indices of the thin voxels
    component_ids: Array  # (n,); the component id of each point
    links: Array  # (n,); the bits of the neighbours to which each point must stay connected
    foreground_box: Box  # the bounding box of all components

    @cached_property
    def point_bounds(self) -> Array:
        """The minimum and maximum of `points` along each axis, shaped (2, 3)."""
        return np.array([self.points.min(axis=0), self.points.max(axis=0)])


def compute_safe_block_shape(geometry: Geometry) -> Shape:
    """Return the shape, in source voxels, of a block that resampling through `geometry` preserves."""
    strides = [math.sqrt(z * z + y * y + x * x) for z, y, x, _ in geometry.affine[:3].tolist()]
    return to_triple(
        1
        if axis == geometry.preserved_axis
        else min(length, MAX_BLOCK_WIDTH, max(2, math.ceil(SAFE_WIDTH * stride)))
        for axis, (stride, length) in enumerate(zip(strides, geometry.source.shape, strict=True))
    )


def _compute_core(label: Array, foreground: Array, block_shape: Shape) -> Array:
    """Return the mask of the `foreground` voxels that lie in a block of `block_shape` of a single class."""
    core, values = foreground.copy(), label.reshape(-1)
    flat = core.reshape(-1)  # NumPy is fastest on a flat array, in which a neighbour is one stride away.
    for axis, (width, stride) in enumerate(zip(block_shape, core.strides, strict=True)):  # erosion
        for _ in range(width - 1):
            flat[:-stride] &= flat[stride:] & (values[:-stride] == values[stride:])
            core.swapaxes(0, axis)[-1] = False
    for width, stride in zip(block_shape, core.strides, strict=True):  # dilation
        for _ in range(width - 1):
            flat[stride:] |= flat[:-stride].copy()
    return core


class _Neighbourhoods(NamedTuple):
    """The neighbourhoods of n voxels of a label."""

    points: Array  # (n, 3)
    class_ids: Array
    class_bits: Array  # the neighbours of the same class
    core_bits: Array  # the neighbours of the same class that are in the core
    is_cut: Array


def _collect_neighbourhoods(label: Array, core: Array, mask: Array, block_shape: Shape) -> _Neighbourhoods:
    indices = np.flatnonzero(mask)
    plane = topology.get_plane_bits(block_shape.index(1) if 1 in block_shape else None)
    points = np.stack(np.unravel_index(indices, label.shape), axis=1)
    (class_bits, core_bits), is_cut = np.empty((2, len(points)), np.int64), np.empty(len(points), bool)
    topology.analyze_neighbourhoods(label, core, points, plane, class_bits, core_bits, is_cut)
    is_cut &= class_bits & plane != 0
    return _Neighbourhoods(points, label.ravel()[indices], class_bits, core_bits, is_cut)


def _find_thin_classes(residue: _Neighbourhoods, residue_ids: Array, class_sizes: Mapping[int, int]) -> Array:
    """Return the ids of the thin classes.

    `residue` has the foreground voxels outside the core, and `residue_ids` has their component ids.
    """
    class_ids, class_indices = np.unique(residue.class_ids, return_inverse=True)
    voxel_counts = np.array([class_sizes[class_id] for class_id in class_ids.tolist()])
    in_long_line = np.bincount(residue_ids, residue.is_cut)[residue_ids] >= MIN_LINE_CUT_COUNT
    has_sheets = np.bincount(class_indices, residue.core_bits == 0) >= MIN_SHEET_FRACTION * voxel_counts
    has_lines = np.bincount(class_indices, residue.is_cut) >= np.maximum(2, MIN_CUT_FRACTION * voxel_counts)
    return np.asarray(class_ids[has_sheets | has_lines | (np.bincount(class_indices, in_long_line) > 0)])


def find_thin_voxels(full_label: Array, background: int, block_shape: Shape) -> ThinVoxels | None:
    """Return the thin voxels of `full_label`, shaped (z, y, x), or None if it has none.

    They are the voxels of thin classes outside the core, the cut voxels on the core's rim in those classes,
    and the components of any class that have no core.
    """
    shape = to_triple(full_label.shape)
    foreground_box = find_bounding_box(full_label != background if background else full_label)
    if foreground_box is None:
        return None
    box = expand_box(foreground_box, (1, 1, 1), shape)
    label = np.ascontiguousarray(full_label[to_slices(box)])
    foreground = label != background
    core = _compute_core(label, foreground, block_shape)
    outside_core = foreground & ~core
    residue = _collect_neighbourhoods(label, core, outside_core, block_shape)
    if not (residue.is_cut | (residue.core_bits == 0)).any():
        return None
    residue_ids = label_components(label, outside_core)[0][tuple(residue.points.T)]
    class_sizes = count_classes(label, ((0, 0, 0), to_triple(label.shape)), background)
    thin_classes = _find_thin_classes(residue, residue_ids, class_sizes)

    # Of a class that is not thin, select only the components without a core. A component at the edge of the
    # field of view does not count, as it may be the tip of a larger structure.
    at_edge = (residue.points + box[0] == 0) | (residue.points + box[0] == np.subtract(shape, 1))
    is_attached = (residue.core_bits != 0) | at_edge[:, np.array(block_shape) > 1].any(axis=1)
    selected = np.isin(residue.class_ids, thin_classes) | ~np.isin(residue_ids, residue_ids[is_attached])
    if not selected.any():
        return None
    points = residue.points[selected]
    links = (residue.class_bits & (FORWARD_NEIGHBOURS | residue.core_bits))[selected]
    if len(thin_classes):  # Two parts of the core may touch only at a corner.
        wider_block = to_triple(width + (width > 1) for width in block_shape)
        rim_mask = core & ~_compute_core(label, foreground, wider_block) & np.isin(label, thin_classes)
        rim = _collect_neighbourhoods(label, core, rim_mask, block_shape)
        points = np.concatenate([points, rim.points[rim.is_cut]])
        links = np.append(links, rim.class_bits[rim.is_cut])

    components, class_ids = _rank_components(label, foreground, background, class_sizes)
    padded = np.zeros((*shape, 1), components.dtype)
    padded[to_slices(box)] = components[..., None]
    links |= 1 << topology.CENTRE_BIT
    return ThinVoxels(padded, class_ids, points + box[0], components[tuple(points.T)], links, foreground_box)


def _rank_components(
    label: Array, foreground: Array, background: int, class_sizes: Mapping[int, int]
) -> tuple[Array, Array]:
    """Return the map of component ids, ordered by descending class size, and the class id of each."""
    components, component_count = label_components(label, foreground)
    class_ids = np.full(component_count + 1, background, label.dtype)
    class_ids[components[foreground]] = label[foreground]
    negated_sizes = [-class_sizes[class_id] for class_id in class_ids[1:].tolist()]
    order = np.append(0, 1 + np.argsort(negated_sizes, kind="stable"))
    return np.argsort(order).astype(np.min_scalar_type(component_count))[components], class_ids[order]
