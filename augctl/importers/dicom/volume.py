"""The grid of a stack, and reading its voxels. A tilted or unevenly spaced stack gets an orthogonal grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, to_affine_rows
from augctl.core.grouping import group_by_key
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.importers.dicom.files import Instance, Plane, open_dataset
from augctl.importers.dicom.pixels import decode_display_frames
from augctl.importers.model import report_damage
from augctl.io.conform import MAX_LATTICE_ERROR
from augctl.io.formats.base import check_size
from augctl.resampling.layer import FLOAT32_INTEGER_LIMIT

# A slice that is this close to its voxels on the grid is not resampled. It is a judgement, above the jitter
# and rounding of positions.
MAX_JITTER_MM = 0.05
# The orientation of an image that has no position: rows run to the patient's left, and columns to the back.
DEFAULT_PLANE = Plane((0, 0, 0), (-1, 0, 0), (0, -1, 0))


class SliceSource(Struct, frozen=True, array_like=True):
    path: str
    frame_index: int
    sop_uid: str
    slope: float
    intercept: float


class Volume(Struct, frozen=True):
    """A stack on its output grid."""

    grid: Grid
    sources: list[SliceSource]
    # The (z, y, x) index on `grid` of each source's first pixel. It is empty if the sources are the slices.
    positions: list[list[float]] = []
    has_position: bool = True  # whether `grid` is in the patient's coordinates
    frame_of_reference_uid: str = ""

    @property
    def source_offsets(self) -> Array:
        """The z index of each source."""
        return np.array([z for z, _, _ in self.positions] or range(len(self.sources)), float)

    @property
    def slice_indices(self) -> dict[Instance, int]:
        """The index of each source, by both forms of a reference to it."""
        return {
            (source.sop_uid, number): index
            for index, source in reversed(list(enumerate(self.sources)))
            for number in (0, source.frame_index + 1)
        }


def fit_grid(
    planes: Sequence[Plane], size: tuple[int, int], pixel_spacing: tuple[float, float], thickness: float
) -> tuple[Grid, list[list[float]]]:
    """Return the orthogonal grid that contains the slices at `planes`, and `Volume.positions`."""
    origins = np.array([plane.origin for plane in planes])
    offsets = (origins - origins[0]) @ planes[0].normal
    step, depth = (offsets[-1] / (len(planes) - 1) if len(planes) > 1 else thickness or 1.0), len(planes)
    is_even = np.abs(offsets - step * np.arange(depth)).max() <= max(MAX_JITTER_MM, MAX_LATTICE_ERROR * step)
    if not is_even:  # The finest spacing loses no slice.
        depth = round(offsets[-1] / np.diff(offsets).min()) + 1
        step = offsets[-1] / (depth - 1)
    spacing = float(step), *pixel_spacing
    affine = planes[0].build_affine(spacing)
    positions = np.linalg.solve(affine[:3, :3], (origins - origins[0]).T).T
    is_upright = (
        np.abs(positions[:, 1:]) <= np.maximum(MAX_LATTICE_ERROR, MAX_JITTER_MM / np.array(pixel_spacing))
    ).all(axis=0)
    positions[:, 1:][:, is_upright] = 0
    if is_even:
        positions[:, 0] = np.arange(depth)
    low, high = np.floor(positions[:, 1:].min(axis=0) + 1e-6), np.ceil(positions[:, 1:].max(axis=0) - 1e-6)
    affine[:3, 3] += affine[:3, 1:3] @ low
    positions[:, 1:] -= low
    height, width = (np.add(size, high - low)).astype(int).tolist()
    check_size((width, height, depth))
    grid = Grid((depth, height, width), spacing, True, to_affine_rows(affine))
    return grid, [] if is_even and is_upright.all() else positions.tolist()


def read_voxels(root: Path, volume: Volume) -> Array:
    """Return the rescaled voxels, shaped (z, y, x, bands)."""
    stored = None
    for path, indices in group_by_key(
        range(len(volume.sources)), lambda index: volume.sources[index].path
    ).items():
        with report_damage(root / path, "DICOM"):
            frame_indices = [volume.sources[index].frame_index for index in indices]
            for index, frame in zip(
                indices, decode_display_frames(open_dataset(root / path), frame_indices), strict=True
            ):
                if stored is None:
                    stored = np.empty((len(volume.sources), *frame.shape), frame.dtype)
                if frame.shape != stored.shape[1:]:
                    raise UnreadableError(
                        "its colour bands differ from those of the other slices of its series"
                    )
                if not np.can_cast(frame.dtype, stored.dtype):
                    stored = stored.astype(np.result_type(frame.dtype, stored.dtype))
                stored[index] = frame
    assert stored is not None
    voxels = _rescale_slices(stored, volume.sources)
    return _resample_slices(voxels, volume) if volume.positions else voxels


def _rescale_slices(stored: Array, sources: Sequence[SliceSource]) -> Array:
    """Apply each slice's own rescale, in the smallest type that keeps all its values distinct."""
    slopes, intercepts = np.array([(source.slope, source.intercept) for source in sources]).T
    if stored.shape[3] > 1 or ((slopes == 1).all() and not intercepts.any()):
        return stored
    stored_range = np.array([[frame.min(), frame.max()] for frame in stored], float).T
    values = stored_range * slopes + intercepts
    dtype: type[np.number] = np.float64
    if stored.dtype.kind != "f" and not (slopes % 1).any() and not (intercepts % 1).any():
        integer_types = (np.int16, np.uint16, np.int32)
        fitting = (
            t for t in integer_types if np.iinfo(t).min <= values.min() and values.max() <= np.iinfo(t).max
        )
        dtype = next(fitting, np.float64)
    elif stored.dtype != np.float64 and np.abs(values / slopes).max() < FLOAT32_INTEGER_LIMIT:
        dtype = np.float32
    voxels = (
        stored.view(dtype) if np.dtype(dtype).itemsize == stored.itemsize else np.empty(stored.shape, dtype)
    )
    for index, (slope, intercept) in enumerate(zip(slopes, intercepts, strict=True)):
        if slope == 1 and voxels.base is stored and stored.dtype.kind != "f" and voxels.dtype.kind != "f":
            voxels[index] += np.int64(intercept).astype(
                dtype
            )  # The sum is in range, so any overflow cancels.
        else:
            voxels[index] = stored[index] * slope + intercept
    return voxels


def _resample_slices(slices: Array, volume: Volume) -> Array:
    """Interpolate linearly: within each slice to undo a tilt, and between slices if they are uneven."""
    with SCIPY_IMPORT_LOCK:
        from scipy import ndimage

    depth, height, width = volume.grid.shape
    fill = float(slices.min())

    def shift_slice(index: int) -> Array:
        offset = -volume.positions[index][1], -volume.positions[index][2]
        bands = [
            ndimage.affine_transform(
                band.astype(float),
                np.eye(2),
                offset,
                (height, width),
                order=1,
                mode="grid-constant",
                cval=fill,
            )
            for band in np.moveaxis(slices[index], 2, 0)
        ]
        return np.stack(bands, axis=2)

    voxels = np.empty((depth, height, width, slices.shape[3]), slices.dtype)
    coordinates = np.interp(np.arange(depth), volume.source_offsets, np.arange(len(slices))).round(4)
    for z, coordinate in enumerate(coordinates.tolist()):
        values = shift_slice(index := math.floor(coordinate))
        if weight := coordinate - index:
            values += weight * (shift_slice(index + 1) - values)
        voxels[z] = values if slices.dtype.kind == "f" else np.rint(values)
    return voxels
