"""Apply flips, 90-degree rotations and integer shifts as block copies, without interpolation."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from augctl.core.grid import Array, Shape
from augctl.resampling import band_layout
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Border, Borders, Layer

# The output indices along one axis and their source indices. None stands for the fill value.
type CopyRun = tuple[slice, slice | None]


@lru_cache(maxsize=4096)
def _split_into_runs(first: int, step: int, count: int, length: int, border: Border) -> tuple[CopyRun, ...]:
    """Split `count` indices, from `first` in steps of 1 or -1, into slices of a source axis of `length`."""
    runs: list[CopyRun] = []
    offset = 0
    while offset < count:
        index, direction, last = first + offset * step, step, length - 1
        if border == "mirror" and last:
            index %= 2 * last
            if index > last or (index == last and step > 0):
                index, direction = 2 * last - index, -step
            elif index == 0:
                direction = 1
        if 0 <= index <= last:
            run_length = min(count - offset, length - index if direction > 0 else index + 1)
            stop = index + run_length * direction
            source: slice | None = slice(index, stop if stop >= 0 else None, direction)
        else:
            nearest = 0 if index < 0 else last
            run_length = min(count - offset, abs(index - nearest) if (index < 0) == (step > 0) else count)
            source = None if border == "fill" else slice(nearest, nearest + 1)
        runs.append((slice(offset, offset + run_length), source))
        offset += run_length
    return tuple(runs)


class ExactResampler:
    """A resampler for a geometry in which every output voxel is exactly one source voxel."""

    chunk_depth = 1

    def __init__(
        self,
        geometry: Geometry,
        layers: Sequence[Layer],
        borders: Borders,
        foreground: ForegroundBounds | None,
        origin: Shape,
    ) -> None:
        matrix = np.rint(geometry.matrix).astype(int)
        source_axes = np.abs(matrix[:3, :3]).argmax(axis=0).tolist()
        self._shape = geometry.shape
        # For each output axis: the first index within the crop, the step, the crop's length and the border.
        self._axis_maps: list[tuple[int, int, int, Border]] = []
        crop = []
        for output_axis, axis in enumerate(source_axes):
            start, stop = 0, geometry.source.shape[axis]
            # Filling is faster than copying a constant background.
            if foreground and borders[axis] == "fill":
                start, stop = foreground.box[0][axis], foreground.box[1][axis]
            first, step = int(matrix[axis, 3]) - start, int(matrix[axis, output_axis])
            self._axis_maps.append((first, step, stop - start, borders[axis]))
            crop.append(slice(start - origin[axis], stop - origin[axis]))
        self._layers = [(layer.voxels.transpose(*source_axes, 3)[*crop], layer.fill) for layer in layers]

    def resample_chunk(self, start: int, stop: int) -> list[Array]:
        shape = (stop - start, *self._shape[1:])
        runs_by_axis = [
            _split_into_runs(first + offset * step, step, count, length, border)
            for (first, step, length, border), offset, count in zip(
                self._axis_maps, (start, 0, 0), shape, strict=True
            )
        ]
        copied_runs = [
            [(target, source) for target, source in runs if source is not None] for runs in runs_by_axis
        ]
        blocks = [tuple(zip(*block, strict=True)) for block in itertools.product(*copied_runs)]
        needs_fill = any(source is None for runs in runs_by_axis for _, source in runs)
        chunks = []
        for voxels, fill in self._layers:
            if len(blocks) == 1 and not needs_fill:
                view = voxels[blocks[0][1]]
                if view.shape[:3] == shape and view.flags.c_contiguous:  # No copy is needed.
                    view.flags.writeable = False
                    chunks.append(view)
                    continue
            chunk = np.empty((*shape, len(fill)), voxels.dtype)
            if needs_fill:
                fill_row = fill if len(fill) == 1 else np.tile(fill, shape[2])
                chunk.reshape(-1, shape[2] * len(fill))[:] = fill_row
            for target_slices, source_slices in blocks:
                band_layout.copy_block(chunk[target_slices], voxels[source_slices])
            chunks.append(chunk)
        return chunks
