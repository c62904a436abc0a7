"""Round off a lesion where the donor's field of view truncates it, as the face would be flat in a host.

Replay depends on all of this module.
"""

import numpy as np

from augctl.core.grid import Array, Box, Grid, find_bounding_box

DOME_HEIGHT = 0.7  # The height of the dome that rounds a truncated face, as a fraction of the depth.


def trim_to_dome(mask: Array, voxel_depths: Array, truncation_distance: Array) -> Array:
    """Trim `mask` in place, and return those of its `voxel_depths` that remain."""
    depth = float(voxel_depths.max())
    dome = DOME_HEIGHT * depth * (1 - np.sqrt(1 - (1 - voxel_depths / depth) ** 2))
    is_kept = np.broadcast_to(truncation_distance, mask.shape)[mask] >= dome
    if not is_kept.any():
        return voxel_depths
    mask[mask.copy()] = is_kept
    return np.asarray(voxel_depths[is_kept])


def compute_truncation_distance(tissue_mask: Array, box: Box, grid: Grid) -> Array | None:
    """Return the distance in mm to the nearest plane that truncates the tissue in `box`, if any.

    Such a plane is a border of the image, or the start of padding. The axis across thick slices is skipped,
    as truncation is not visible there. The result broadcasts to the shape of `tissue_mask`.
    """
    tissue_box = find_bounding_box(tissue_mask)
    assert tissue_box
    min_distance = None
    for axis in grid.fine_axes:
        length = tissue_mask.shape[axis]
        indices: Array = np.indices(tissue_mask.shape, np.float32, sparse=True)[axis]
        start, stop = tissue_box[0][axis], tissue_box[1][axis]
        for last_index, next_index in ((start, start - 1), (stop - 1, stop)):
            if 0 <= box[0][axis] + next_index < grid.shape[axis]:
                # A body tapers towards its end, whereas padding begins across most of the plane.
                ends_in_box = 0 <= next_index < length
                if not ends_in_box or tissue_mask.take(last_index, axis).mean() < 0.5:
                    continue
            distance = (np.abs(indices - last_index) + 0.5) * grid.spacing[axis]
            min_distance = distance if min_distance is None else np.minimum(min_distance, distance)
    return min_distance
