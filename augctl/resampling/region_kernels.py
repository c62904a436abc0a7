"""Compiled kernels that divide a volume into regions, and apply a linear map to the values of each.

Replay depends on the arithmetic of this module, including its order of operations.
"""

from typing import Any

from augctl.core.grid import Array
from augctl.resampling.jit import compile_kernel

PLANES_PER_GROUP = 2
REGIONS_PER_GROUP = 2**PLANES_PER_GROUP


@compile_kernel
def assign_regions(
    values: Array,
    is_excluded: Array,
    thresholds: Array,
    classes: Array,
    group_by_class: Array,
    planes: Array,
    regions: Array,
) -> None:
    """Write each voxel's region index, from 1, to `regions`, except where `is_excluded` is true.

    A voxel's group is `group_by_class[classes]` if that is nonzero, or else the number of `thresholds` below
    its value. The group's `planes` divide it into regions. They are shaped (groups, `PLANES_PER_GROUP`, 4),
    and hold the coefficients of z, y, x and 1. The volumes are shaped (z, y, x).
    """
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            for x in range(values.shape[2]):
                if is_excluded[z, y, x]:
                    continue
                group = group_by_class[classes[z, y, x]]
                if not group:
                    for index in range(len(thresholds)):
                        group += values[z, y, x] > thresholds[index]
                region = group
                for index in range(PLANES_PER_GROUP):
                    plane = planes[group, index]
                    region = 2 * region + (plane[0] * z + plane[1] * y + plane[2] * x + plane[3] > 0)
                regions[z, y, x] = region + 1


@compile_kernel
def sum_regions(values: Array, regions: Array, sums: Array, counts: Array) -> None:
    """Add the flat `values` to `sums`, and their number to `counts`, by region. Region 0 is skipped."""
    for i in range(len(values)):
        region = regions[i]
        if region:
            sums[region] += values[i]
            counts[region] += 1


@compile_kernel
def map_regions(
    values: Array, regions: Array, gains: Array, offsets: Array, low: Any, high: Any, out: Array
) -> None:
    """Write `gains[regions] * values + offsets[regions]`, clipped to `low` and `high`, to the flat `out`."""
    for i in range(len(values)):
        out[i] = min(max(gains[regions[i]] * values[i] + offsets[regions[i]], low), high)
