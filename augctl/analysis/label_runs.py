"""Reduce a case, chunk by chunk, to its label's runs of equal voxels along x and one intensity for each."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from augctl.core.case import Case
from augctl.core.grid import Array, Grid
from augctl.core.statistics import ImageStats

MAX_CHANNELS = 8  # A diffusion or time series may have hundreds.
# A class is measured on up to one run per this many voxels of the grid, within the limits below. The values
# are judgements that keep the statistics to a few percent of the time to write a sample.
VOXELS_PER_RUN = 1024
MIN_RUN_BUDGET, MAX_RUN_BUDGET = 256, 1024
CHUNK_VOXEL_COUNT = 2**19
ROW_SAMPLING_STEP = 16  # The runs of a 2D image are first estimated from rows this far apart.
GOLDEN_FRACTION_16_BIT = 40503  # Its multiples modulo 2**16 are evenly distributed.


class LabelRuns:
    """The runs of the foreground, and evenly spaced voxels of the background as runs of length 1.

    They do not depend on the depths of the chunks.
    """

    def __init__(self, grid: Grid, stats: ImageStats, background: int) -> None:
        self.grid, self.channels = grid, stats.intensity_channels[:MAX_CHANNELS]
        self.run_budget = min(max(grid.voxel_count // VOXELS_PER_RUN, MIN_RUN_BUDGET), MAX_RUN_BUDGET)
        self.foreground_count = 0  # in voxels
        self.row_shift = (
            0  # If above 0, the label has one class, and only every 2**`row_shift`-th row is kept.
        )
        # For each chunk, the flat start indices, the lengths and the class ids, then each channel's values.
        self.chunks: list[list[Array]] = []
        self._background = background
        self._offset = 0  # the flat index of the next chunk's first voxel
        self._point_step = max(1, grid.voxel_count // self.run_budget)
        while math.gcd(self._point_step, grid.voxel_count) > 1:  # Otherwise the points form a few columns.
            self._point_step += 1

    @classmethod
    def from_case(cls, case: Case, stats: ImageStats, background: int) -> Self:
        runs, chunk_depth = cls(case.grid, stats, background), max(1, CHUNK_VOXEL_COUNT // case.label[0].size)
        for start in range(0, len(case.label), chunk_depth):
            chunk = np.s_[start : start + chunk_depth]
            runs.add_chunk(case.label[chunk], [image.voxels[chunk] for image in case.images])
        return runs

    def add_chunk(self, label: Array, images: Sequence[Array]) -> None:
        """Add the next slices of the label, and of each image, which is shaped (z, y, x, band)."""
        flat = label.reshape(-1)
        points = np.arange(-self._offset % self._point_step, len(flat), self._point_step)
        starts = points = points[flat.take(points) == self._background]
        lengths = np.ones_like(points)
        foreground_count = int(np.count_nonzero(flat != self._background if self._background else flat))
        if foreground_count:
            run_starts, run_lengths = self._find_runs(flat, foreground_count)
            # One voxel represents each run's intensity. Its position in the run varies from row to row.
            fractions = (run_starts + self._offset) // self.grid.shape[2] * GOLDEN_FRACTION_16_BIT & 0xFFFF
            points = np.concatenate((run_starts + (fractions * run_lengths >> 16), points))
            starts, lengths = np.concatenate((run_starts, starts)), np.concatenate((run_lengths, lengths))
        values = [
            images[channel.image_index][..., channel.band_index].reshape(-1)[points]
            for channel in self.channels
        ]
        self.chunks.append([starts + self._offset, lengths, flat.take(points), *values])
        self.foreground_count += foreground_count
        self._offset += len(flat)

    def _find_runs(self, flat: Array, foreground_count: int) -> tuple[Array, Array]:
        """Return the start indices and the lengths of the foreground's runs."""
        depth, _, width = self.grid.shape
        if depth == 1:
            # Listing every run of a texture, such as membranes, would take a tenth of the sample's time.
            sampled_rows = flat.reshape(-1, width)[::ROW_SAMPLING_STEP]
            boundary_count = ROW_SAMPLING_STEP * np.count_nonzero(sampled_rows[:, 1:] != sampled_rows[:, :-1])
            if (excess := int(boundary_count) // (2 * self.run_budget)) > 1:
                rows = flat.reshape(-1, width)[:: 1 << excess.bit_length()]
                class_id = rows.max() if rows.max() != self._background else rows.min()
                if class_id != self._background and np.count_nonzero(flat == class_id) == foreground_count:
                    self.row_shift, flat = excess.bit_length(), rows.reshape(-1)
        is_boundary = np.empty(len(flat) + 1, bool)
        np.not_equal(flat[1:], flat[:-1], out=is_boundary[1:-1])
        is_boundary[0] = is_boundary[-1] = True
        is_boundary[:-1:width] |= flat[::width] != self._background
        boundaries = is_boundary.nonzero()[0]
        run_indices = (flat.take(boundaries[:-1]) != self._background).nonzero()[0]
        starts = boundaries.take(run_indices)
        lengths = boundaries[1:].take(run_indices) - starts
        if self.row_shift:
            starts += starts // width * (width * ((1 << self.row_shift) - 1))
        return starts, lengths
