"""Compiled kernels for the digital topology of labels, with 26-connectivity.

A subset of a voxel's 3 x 3 x 3 neighbourhood is stored as the bits of one integer, in which the offset
(z, y, x) is bit 9 z + 3 y + x + 13. `plane` is the subset in which topology is evaluated, from
`get_plane_bits`. Arrays of points are shaped (n, 3).

Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

import numpy as np
from numpy import uint64

from augctl.core.grid import Array, Shape
from augctl.resampling.jit import compile_helper, compile_inline, compile_kernel

OFFSETS = np.array(list(np.ndindex(3, 3, 3))) - 1


def _pack_bits(mask: Array) -> int:
    return sum(1 << int(bit) for bit in np.flatnonzero(mask))


CENTRE_BIT = 13
COPY_INDEX_SHIFT = 27  # The bits of a link above its neighbourhood hold the index of a mirrored copy.
_L1_NORMS = np.abs(OFFSETS).sum(axis=1)
ALL_NEIGHBOURS = _pack_bits(_L1_NORMS > 0)
FACES = _pack_bits(_L1_NORMS == 1)
FACES_AND_EDGES = _pack_bits((_L1_NORMS > 0) & (_L1_NORMS < 3))
NOT_X_FIRST, NOT_X_LAST = _pack_bits(OFFSETS[:, 2] > -1), _pack_bits(OFFSETS[:, 2] < 1)
NOT_Y_FIRST, NOT_Y_LAST = _pack_bits(OFFSETS[:, 1] > -1), _pack_bits(OFFSETS[:, 1] < 1)
ON_PATH, ADDED = 1, 2  # A path voxel was already in its component, or was added to it.
# A voxel with more neighbours is taken to be in a wall and not in a line. This is a judgement.
# Replay depends on this value.
MAX_LINE_NEIGHBOURS = 5


def get_plane_bits(axis: int | None) -> int:
    """Return the neighbours in a voxel's own slice along `axis`, or all neighbours if `axis` is None."""
    return ALL_NEIGHBOURS if axis is None else ALL_NEIGHBOURS & _pack_bits(OFFSETS[:, axis] == 0)


@compile_helper
def _match_neighbours(label: Array, z: int, y: int, x: int, value: Any) -> int:
    """Return the bits of the neighbours of (z, y, x) that equal `value`."""
    bits, (depth, height, width) = 0, label.shape
    for k in range(max(z - 1, 0), min(z + 2, depth)):
        slice_bits = 0
        if 0 < y < height - 1 and 0 < x < width - 1:  # LLVM unrolls loops of a fixed length.
            for j in range(3):
                for i in range(3):
                    is_equal = label[uint64(k), uint64(y - 1 + j), uint64(x - 1 + i)] == value
                    slice_bits |= int(is_equal) << (3 * j + i)
        else:
            for j in range(max(y - 1, 0), min(y + 2, height)):
                for i in range(max(x - 1, 0), min(x + 2, width)):
                    slice_bits |= int(label[k, j, i] == value) << (3 * (j - y + 1) + i - x + 1)
        bits |= slice_bits << (9 * (k - z + 1))
    return bits & ALL_NEIGHBOURS


@compile_inline
def _shift_along_x(bits: int) -> int:
    return ((bits << 1) & NOT_X_FIRST) | ((bits >> 1) & NOT_X_LAST)


@compile_inline
def _shift_along_y(bits: int) -> int:
    return ((bits << 3) & NOT_Y_FIRST) | ((bits >> 3) & NOT_Y_LAST)


@compile_inline
def _is_connected(bits: int) -> bool:
    """Return whether `bits` is exactly one component, by a flood fill from its lowest bit."""
    filled, previous = bits & -bits, 0
    while filled != previous:
        previous = filled
        filled |= _shift_along_x(filled)
        filled |= _shift_along_y(filled)
        filled = (filled | (filled << 9) | (filled >> 9)) & bits
    return bits != 0 and filled == bits


@compile_inline
def _is_simple(bits: int) -> bool:
    """Return whether a voxel with the neighbours `bits` is a simple point.

    Removing a simple point neither splits nor deletes a component, and opens no hole.
    """
    background = ~bits & FACES_AND_EDGES
    faces = background & FACES
    filled, previous = faces & -faces, 0
    while filled != previous:
        previous = filled
        filled |= _shift_along_x(filled) | _shift_along_y(filled) | (filled << 9) | (filled >> 9)
        filled &= background
    return faces != 0 and filled & faces == faces and _is_connected(bits)


@compile_inline
def _count_bits(bits: int) -> int:
    total = 0
    while bits:
        bits, total = bits & (bits - 1), total + 1
    return total


@compile_kernel
def analyze_neighbourhoods(
    label: Array, core: Array, points: Array, plane: int, class_bits: Array, core_bits: Array, is_cut: Array
) -> None:
    """Analyze the neighbourhood of each of `points` in `label`.

    `class_bits` receives its neighbours of the same class, and `core_bits` those of them in `plane` and
    `core`. `is_cut` receives whether those in `plane` are anything but one component.
    """
    for index in range(len(points)):
        z, y, x = points[index, 0], points[index, 1], points[index, 2]
        class_bits[index] = _match_neighbours(label, z, y, x, label[z, y, x])
        core_bits[index] = class_bits[index] & _match_neighbours(core, z, y, x, True) & plane
        is_cut[index] = not _is_connected(class_bits[index] & plane)


@compile_inline
def _compute_spline_taps(
    position: float, node_count: int, length: int
) -> tuple[int, tuple[float, float, float, float]]:
    """Return `spline._compute_taps` for one position. The two round differently, so both must remain."""
    if node_count == 1 or length == 1:
        return 0, (1.0, 0.0, 0.0, 0.0)
    node_position = min(max(position * (node_count - 1) / (length - 1), 0.0), node_count - 1.0)
    first = min(int(node_position), node_count - 2)
    t = node_position - first
    u = 1 - t
    return first, (u * u * u / 6, (4 + t * t * (3 * t - 6)) / 6, (4 + u * u * (3 * u - 6)) / 6, t * t * t / 6)


@compile_kernel
def invert_warp(
    points: Array, coefficients: Array, node_counts: Shape, shape: Shape, to_field: Array
) -> None:
    """Replace each point p of `points` with the q that solves q + field(q) = p, by fixed-point iteration.

    `points` have been mapped to the output by the affine part of a geometry. `coefficients` is the field's
    spline, shaped (z, y, x, 3) and in output voxels. `to_field` maps an output index to the field's volume,
    which has `shape`.
    """
    dz = dy = dx = 0.0  # Consecutive points are adjacent, so each displacement initializes the next.
    for index in range(len(points)):
        z, y, x = points[index, 0], points[index, 1], points[index, 2]
        for _ in range(30):
            k, wz = _compute_spline_taps((z - dz) * to_field[0, 0] + to_field[0, 3], node_counts[0], shape[0])
            j, wy = _compute_spline_taps((y - dy) * to_field[1, 1] + to_field[1, 3], node_counts[1], shape[1])
            i, wx = _compute_spline_taps((x - dx) * to_field[2, 2] + to_field[2, 3], node_counts[2], shape[2])
            fz = fy = fx = 0.0
            for a in range(4 if node_counts[0] > 1 else 1):
                for b in range(4):
                    for c in range(4):
                        weight, node = wz[a] * wy[b] * wx[c], coefficients[k + a, j + b, i + c]
                        fz, fy, fx = fz + weight * node[0], fy + weight * node[1], fx + weight * node[2]
            error = max(abs(fz - dz), abs(fy - dy), abs(fx - dx))
            dz, dy, dx = dz + 0.8 * (fz - dz), dy + 0.8 * (fy - dy), dx + 0.8 * (fx - dx)
            if error < 0.1:
                break
        points[index, 0], points[index, 1], points[index, 2] = z - dz, y - dy, x - dx


@compile_helper
def _get_neighbours_if_removable(
    label: Array, z: int, y: int, x: int, plane: int, removable_z: tuple[int, int]
) -> int:
    """Return the equal neighbours in `plane` of a voxel whose removal preserves topology, and otherwise 0."""
    bits = _match_neighbours(label, z, y, x, label[z, y, x])
    # Within a line, a small loop of voxels is not a hole to preserve, so connectivity suffices.
    is_in_line = plane == ALL_NEIGHBOURS and _count_bits(bits) <= MAX_LINE_NEIGHBOURS
    is_removable = removable_z[0] <= z < removable_z[1] and (
        _is_connected(bits) if is_in_line else _is_simple(bits & plane)
    )
    return bits & plane if is_removable and (plane == ALL_NEIGHBOURS or _is_connected(bits)) else 0


@compile_kernel
def reconnect_components(
    components: Array,
    start: int,
    removable_z: tuple[int, int],
    plane: int,
    points: Array,
    component_ids: Array,
    links: Array,
    link_vectors: Array,
    marks: Array,
    path: Array,
    changed: Array,
) -> int:
    """Reconnect `components`, a chunk of ids resampled by nearest neighbour, and preserve their sizes.

    The chunk begins at output slice `start`. Voxels are removed only from its slices in the range
    `removable_z`, which excludes those whose neighbours are in another chunk.

    `points` are the output positions of the source's thin voxels, sorted by `component_ids`. `links` has
    the bits of the neighbours to which each must stay connected, and above them an index into
    `link_vectors`, which has the output offsets of the neighbours, shaped (copy, 27, 3).

    `marks` must be all zeros. `path` is a scratch buffer with rows of (z, y, x, previous id). The indices of
    the modified voxels are written to `changed`, and their count is returned.
    """
    depth, height, width = components.shape
    index = changed_count = 0
    while index < len(points):
        component_id, path_length = component_ids[index], 0
        # Rasterize the component's links. They may disconnect only a component with a lower id.
        while index < len(points) and component_ids[index] == component_id:
            bits = links[index] & (ALL_NEIGHBOURS | 1 << CENTRE_BIT)
            while bits:
                vector = link_vectors[links[index] >> COPY_INDEX_SHIFT, _count_bits((bits & -bits) - 1)]
                bits &= bits - 1
                step_count = int(max(abs(vector[0]), abs(vector[1]), abs(vector[2])) + 0.999)
                for step in range(1 if step_count else 0, step_count + 1):
                    fraction = step / max(step_count, 1)
                    z = int(np.floor(points[index, 0] + fraction * vector[0] + 0.5)) - start
                    y = int(np.floor(points[index, 1] + fraction * vector[1] + 0.5))
                    x = int(np.floor(points[index, 2] + fraction * vector[2] + 0.5))
                    is_inside = 0 <= z < depth and 0 <= y < height and 0 <= x < width
                    if not is_inside or marks[z, y, x] or changed_count + 2 * path_length + 2 > len(path):
                        continue
                    other_id = components[z, y, x]
                    if other_id <= component_id or _is_connected(
                        _match_neighbours(components, z, y, x, other_id)
                    ):
                        marks[z, y, x] = ON_PATH if other_id == component_id else ADDED
                        path[path_length, 0], path[path_length, 1], path[path_length, 2] = z, y, x
                        path[path_length, 3], components[z, y, x] = other_id, component_id
                        path_length += 1
            index += 1
        used_path, kept = path[:path_length], changed[changed_count:]
        added_count = _prune_path(components, removable_z, plane, marks, used_path, kept)
        changed_count += added_count
        removed = changed[changed_count : changed_count + added_count]
        changed_count += _remove_excess_voxels(
            components, removable_z, plane, marks, used_path, component_id, removed
        )
        for path_index in range(path_length):
            marks[path[path_index, 0], path[path_index, 1], path[path_index, 2]] = 0
    return changed_count


@compile_inline
def _prune_path(
    components: Array, removable_z: tuple[int, int], plane: int, marks: Array, path: Array, kept: Array
) -> int:
    """Revert the added voxels that topology does not require. List the rest in `kept`; return their count."""
    kept_count, previous_count = 0, -1
    while kept_count != previous_count:
        kept_count, previous_count = 0, kept_count
        for index in range(len(path)):
            z, y, x = path[index, 0], path[index, 1], path[index, 2]
            if marks[z, y, x] != ADDED:
                continue
            bits = _get_neighbours_if_removable(components, z, y, x, plane, removable_z)
            if path[index, 3] and not _match_neighbours(components, z, y, x, path[index, 3]):
                bits = 0  # Reverting would leave an isolated voxel of the previous component.
            # Keep the endpoint of a line that resampling dropped, or pruning would erode the whole line.
            if bits and not (_count_bits(bits) == 1 and bits & _match_neighbours(marks, z, y, x, ADDED)):
                components[z, y, x], marks[z, y, x] = path[index, 3], 0
            else:
                kept[kept_count, 0], kept[kept_count, 1], kept[kept_count, 2] = z, y, x
                kept_count += 1
    return kept_count


@compile_inline
def _remove_excess_voxels(
    components: Array,
    removable_z: tuple[int, int],
    plane: int,
    marks: Array,
    path: Array,
    component_id: Any,
    removed: Array,
) -> int:
    """Remove up to `len(removed)` voxels from the component, list them there, and return their count.

    This compensates for the added voxels. Voxels adjacent to `path` are tried first, then its corners.
    """
    # A voxel with more neighbours is in a thick part.
    max_neighbours = 4 if plane != ALL_NEIGHBOURS or len(components) == 1 else 10
    removed_count = 0
    for is_adjacent_pass in (True, False):
        for index in range(len(path)):
            if removed_count == len(removed):
                break
            z, y, x = path[index, 0], path[index, 1], path[index, 2]
            candidates = 1 << CENTRE_BIT
            if is_adjacent_pass:
                candidates = _match_neighbours(components, z, y, x, component_id) & plane
                candidates &= ~_match_neighbours(marks, z, y, x, ON_PATH)
            for bit in range(27 if candidates else 0):
                k, j, i = z + bit // 9 - 1, y + bit // 3 % 3 - 1, x + bit % 3 - 1
                is_candidate = (candidates >> bit) & 1 != 0 and components[k, j, i] == component_id
                if not is_candidate or removed_count == len(removed):
                    continue
                bits = _get_neighbours_if_removable(components, k, j, i, plane, removable_z)
                is_thin = 1 < _count_bits(bits) <= max_neighbours
                if is_thin and _try_reassign_voxel(components, k, j, i, ~bits & plane):
                    removed[removed_count, 0], removed[removed_count, 1], removed[removed_count, 2] = k, j, i
                    removed_count += 1
    return removed_count


@compile_inline
def _try_reassign_voxel(components: Array, z: int, y: int, x: int, other_bits: int) -> bool:
    """Give a voxel the id of a neighbour in `other_bits`, if that id touches at least two of its faces.

    Return whether the voxel changed. A voxel at the edge of `components` never does.
    """
    depth, height, width = components.shape
    if not ((0 < z < depth - 1 or depth == 1) and 0 < y < height - 1 and 0 < x < width - 1):
        return False
    for bit in (12, 14, 10, 16):  # These are the face neighbours along x and y.
        other_id = components[z, y + bit // 3 % 3 - 1, x + bit % 3 - 1]
        is_other = (other_bits >> bit) & 1
        if is_other and _count_bits(_match_neighbours(components, z, y, x, other_id) & FACES) > 1:
            components[z, y, x] = other_id
            return True
    return False
