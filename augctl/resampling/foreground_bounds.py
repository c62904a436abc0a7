"""The extent of a source's foreground in each row, which lets a resampler skip a constant background."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from augctl.core.grid import Array, Box, expand_box, find_bounding_box, to_slices, to_triple

# No interpolation method reads farther from a point's nearest voxel. Replay depends on this value.
INTERPOLATION_RADIUS = 2  # voxels
EMPTY_ROW_START = 2**30  # An empty row starts at this index and stops at its negative.


@dataclass(frozen=True, eq=False)
class ForegroundBounds:
    """The x range of the foreground in each row of a volume."""

    starts: Array  # (z, y); the index of the first foreground voxel
    stops: Array  # (z, y); one past the index of the last
    margin: int = INTERPOLATION_RADIUS  # in voxels; points this close to the foreground are interpolated
    trim_rows: bool = True  # If False, only the points outside `box` are skipped.

    @classmethod
    def from_mask_chunks(
        cls, mask_chunks: Iterable[Array], margin: int = INTERPOLATION_RADIUS, trim_rows: bool = True
    ) -> ForegroundBounds | None:
        """Return the bounds of a mask that is split into consecutive chunks, or None if it is empty."""
        starts, stops = [], []
        for mask in mask_chunks:
            nonempty = mask.any(axis=2)
            rows = mask[nonempty]
            start = np.full(nonempty.shape, EMPTY_ROW_START)
            stop = -start
            start[nonempty] = rows.argmax(axis=1)
            stop[nonempty] = mask.shape[2] - rows[:, ::-1].argmax(axis=1)
            starts.append(start)
            stops.append(stop)
        bounds = cls(np.concatenate(starts), np.concatenate(stops), margin, trim_rows)
        return bounds if bounds.stops.max() > 0 else None

    def extend_to_box(self, box: Box) -> ForegroundBounds:
        """Return a copy of the bounds that also covers `box`."""
        starts, stops, rows = self.starts.copy(), self.stops.copy(), to_slices(box)[:2]
        starts[rows], stops[rows] = np.minimum(starts[rows], box[0][2]), np.maximum(stops[rows], box[1][2])
        return ForegroundBounds(starts, stops, self.margin, self.trim_rows)

    @cached_property
    def box(self) -> Box:
        """The bounding box of the foreground."""
        row_box = find_bounding_box(self.stops[None] > 0)
        assert row_box
        (_, z_start, y_start), (_, z_stop, y_stop) = row_box
        return (z_start, y_start, int(self.starts.min())), (z_stop, y_stop, int(self.stops.max()))

    def get_read_box(self, width: int) -> Box:
        """Return the box of all voxels that a resampler may read from a source of `width`."""
        return expand_box(self.box, [INTERPOLATION_RADIUS + 1] * 3, to_triple((*self.starts.shape, width)))

    @cached_property
    def row_spans(self) -> Array:
        """The centre and half-length of the x range to interpolate in each row, shaped (z * y, 2)."""
        ends = np.stack([self.starts, -self.stops], axis=-1).astype(np.float32)
        # Dilate along z and y, by one row per iteration.
        for rows in (ends, ends.transpose(1, 0, 2)) * self.margin:
            pair_minima = np.minimum(rows[1:], rows[:-1])
            rows[1:] = pair_minima
            np.minimum(rows[:-1], pair_minima, out=rows[:-1])
        low, high = ends[..., 0] - self.margin - 1, self.margin - ends[..., 1]
        return np.stack([(low + high) / 2, (high - low) / 2], axis=-1).reshape(-1, 2)
