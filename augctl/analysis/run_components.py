"""Connected components of runs of voxels. Unlike `resampling/components.py`, this does not load numba."""

import numpy as np

from augctl.core.grid import Array


def find_component_roots(starts: Array, stops: Array, row_offsets: Array) -> Array:
    """Return, for each run, the index of the first run of its connected component.

    The runs are the sorted, disjoint intervals [`starts`, `stops`) of flat indices. Two runs are connected if
    they overlap after one is moved by one of `row_offsets`, which must contain the negative of each offset.
    """
    # Of two runs that overlap, at least one is the first in its row that overlaps the other.
    offsets = row_offsets[:, None]
    neighbours = stops.searchsorted(starts + offsets, "right")
    is_edge = np.append(starts, np.iinfo(np.int64).max)[neighbours] < stops + offsets
    roots = np.arange(len(starts))
    first, second = is_edge.nonzero()[1], neighbours[is_edge]
    while len(first):
        roots[np.maximum(first, second)] = np.minimum(first, second)
        while ((ancestors := roots[roots]) != roots).any():
            roots = ancestors[ancestors]
        first, second = roots[first], roots[second]
        is_unmerged = first != second
        first, second = first[is_unmerged], second[is_unmerged]
    return roots
