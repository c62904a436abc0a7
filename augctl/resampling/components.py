"""Connected-component labelling with 26-connectivity, by union-find on runs of equal voxels along x.

Replay depends on the order of the component ids.
"""

import numpy as np
from numpy import uint64

from augctl.core.grid import Array
from augctl.resampling.jit import compile_inline, compile_kernel

ROW, START, STOP, PARENT = range(4)  # The columns of the table of runs.


@compile_inline
def _find_root(runs: Array, run: int) -> int:
    while runs[run, PARENT] != run:
        runs[run, PARENT] = runs[runs[run, PARENT], PARENT]
        run = runs[run, PARENT]
    return run


@compile_kernel
def _label_runs(
    label: Array, mask: Array, height: int, first_runs: Array, runs: Array, components: Array
) -> int:
    """Merge each run with those that it touches in earlier rows, and return the component count.

    `label`, `mask` and the output `components` are shaped (z * y, x). `first_runs`, the index of each row's
    first run, and `runs` are scratch buffers.
    """
    run_count, width = 0, label.shape[1]
    for row in range(len(label)):
        first_runs[row], values, row_mask, x, has_foreground = run_count, label[row], mask[row], 0, False
        for i in range(width):
            has_foreground |= row_mask[i]
        while has_foreground and x < width:
            start, x = x, x + 1
            if row_mask[uint64(start)]:
                while x < width and row_mask[uint64(x)] and values[uint64(x)] == values[uint64(start)]:
                    x += 1
                runs[run_count, ROW], runs[run_count, START], runs[run_count, STOP] = row, start, x
                runs[run_count, PARENT], run_count = run_count, run_count + 1
        y = row % height
        # Visit the previous row of this slice, and the three adjacent rows of the previous slice.
        for slice_offset, dy in ((0, -1), (height, -1), (height, 0), (height, 1)):
            other_row = row - slice_offset + dy
            if row < slice_offset or not 0 <= y + dy < height:
                continue
            candidate = first_runs[other_row]
            for run in range(first_runs[row], run_count):
                while candidate < first_runs[other_row + 1] and runs[candidate, STOP] < runs[run, START]:
                    candidate += 1
                for other_run in range(candidate, first_runs[other_row + 1]):
                    if runs[other_run, START] > runs[run, STOP]:
                        break
                    if label[other_row, runs[other_run, START]] == values[runs[run, START]]:
                        own_root, other_root = _find_root(runs, run), _find_root(runs, other_run)
                        runs[max(own_root, other_root), PARENT] = min(own_root, other_root)
    component_count = 0
    for run in range(run_count):
        root = _find_root(runs, run)
        component_count += root == run
        component_id = component_count if root == run else components[runs[root, ROW], runs[root, START]]
        target = components[runs[run, ROW], runs[run, START] : runs[run, STOP]]
        for i in range(len(target)):
            target[i] = component_id
    return component_count


def label_components(label: Array, mask: Array) -> tuple[Array, int]:
    """Return the component id of each voxel of `label`, shaped (z, y, x), and the component count.

    A component is a connected set of equal voxels within `mask`. Ids count from 1, in the storage order of
    each component's first voxel. Voxels outside `mask` get 0.
    """
    components, (_, height, width) = np.zeros(label.shape, np.int32), label.shape
    label, mask = (np.ascontiguousarray(array).reshape(-1, width) for array in (label, mask))
    first_runs, runs = np.empty(len(label), np.int64), np.empty((np.count_nonzero(mask), 4), np.int32)
    return components, _label_runs(label, mask, height, first_runs, runs, components.reshape(-1, width))
