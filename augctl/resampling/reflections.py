"""Find the mirrored copies of a source box that lie in a sample's field of view.

Replay depends on the arithmetic of this module, including its order of operations.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Borders


def iter_visible_reflections(
    geometry: Geometry, borders: Borders, low: Sequence[float], high: Sequence[float]
) -> Iterator[tuple[int, ...]]:
    """Yield the (z, y, x) sides of each visible copy of the box from voxel `low` to `high`, inclusive.

    A side is -1 before the source, 1 after it, and 0 along an axis that is not mirrored. Copies that are
    mirrored along one axis come first. The test is conservative: it may yield a copy just outside the
    field of view, but it misses no visible copy adjacent to the source.
    """
    # For so few values, Python floats are several times faster than NumPy.
    output_centre = [(length - 1) / 2 for length in geometry.shape]
    margins = geometry.max_warp_displacement.tolist()
    view_radii = [radius + margin for radius, margin in zip(output_centre, margins, strict=True)]
    box_radii = [(stop - start + 1) / 2 for start, stop in zip(low, high, strict=True)]
    # This is a separating-axis test on the face normals of both boxes. The source's axes come first.
    candidates = []  # For each axis: the sides, with their offsets from the centre of the field of view.
    for axis, (a, b, c, translation) in enumerate(geometry.affine[:3].tolist()):
        view_centre = a * output_centre[0] + b * output_centre[1] + c * output_centre[2] + translation
        last = geometry.source.shape[axis] - 1
        view_radius = abs(a) * view_radii[0] + abs(b) * view_radii[1] + abs(c) * view_radii[2]
        box_centre = (low[axis] + high[axis]) / 2
        offsets = [(0, box_centre - view_centre)]
        if borders[axis] == "mirror" and last:  # The edge voxel lies on the mirror plane and is not a copy.
            if view_centre - view_radius < -0.5:
                offsets.append((-1, -box_centre - view_centre))
            if view_centre + view_radius > last + 0.5:
                offsets.append((1, 2 * last - box_centre - view_centre))
        max_offset = box_radii[axis] + view_radius
        candidates.append([(side, offset) for side, offset in offsets if abs(offset) < max_offset])
    if all(side == 0 for axis_candidates in candidates for side, _ in axis_candidates):
        return
    view_faces = [
        (a, b, c, abs(a) * box_radii[0] + abs(b) * box_radii[1] + abs(c) * box_radii[2] + radius)
        for (a, b, c, _), radius in zip(geometry.inverse.tolist(), view_radii, strict=False)
    ]
    copies = [((k, j, i), z, y, x) for (k, z), (j, y), (i, x) in product(*candidates) if k or j or i]
    for sides, z, y, x in sorted(copies, key=lambda copy: -copy[0].count(0)):
        for a, b, c, max_offset in view_faces:
            if abs(a * z + b * y + c * x) >= max_offset:
                break
        else:
            yield sides
