"""The edge directions of an image and the contour of its label, on a coarse grid, and how well they agree."""

from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from augctl.core.case import Case, Image
from augctl.core.grid import Array, Shape, find_nonsingleton_axes, to_triple
from augctl.core.orientation import Orientation

# Cells along each axis, by the number of axes. With 48 and 24, real vessels and lung tumours were too thin.
CELL_COUNTS = {2: 64, 3: 32}
MAX_IMAGES = 8  # further channels and frames are not read
CONTOUR_POINT_COUNT = 128
HASH_MULTIPLIER = np.uint32(2654435761)  # Knuth's; it spreads class ids over the high bytes
INT8_SCALE = 127
# A gradient is a sharp edge if its squared norm exceeds this, which is 3 times the median magnitude. That
# holds for 0.6 % of the cells of Gaussian noise at any scale, and for 3 to 28 % in 16 of 17 real datasets.
MIN_SHARP_ENERGY = 0.9


class EdgeSample(Struct, frozen=True):
    """One case's image and label, in the form in which they pass from a worker."""

    shape: Shape  # of the case
    cell_shape: tuple[int, ...] = ()  # without the axes of length 1
    gradients: bytes = b""  # int8, shaped (axis, *cell_shape); a clear edge has a norm near `INT8_SCALE`
    contour: bytes = b""  # float32, shaped (positions and normals, axis, point)


class Contours(NamedTuple):
    """Points on the class boundaries of several labels. Both arrays are shaped (axis, label, point)."""

    positions: Array  # as fractions of the field of view
    normals: Array  # scaled so that scores have the same variance on white noise, for any length of contour

    def select_labels(self, indices: Array | Sequence[int]) -> Contours:
        return Contours(self.positions[:, indices], self.normals[:, indices])

    def reorient(self, orientation: Orientation, shape: Shape) -> Contours:
        """Return the contours of the reoriented labels. `shape` shows which of their axes have length 1."""
        axes = list(find_nonsingleton_axes(shape))
        order = [axes.index(orientation.axes[axis]) for axis in axes]
        signs = np.array([-1 if orientation.is_reversed[axis] else 1 for axis in axes], np.float32)[
            :, None, None
        ]
        return Contours(0.5 + signs * (self.positions[order] - 0.5), signs * self.normals[order])


def sample_edges(case: Case) -> EdgeSample | None:
    """Return the edges of `case`, or None if its label has no visible contour."""
    if len(find_nonsingleton_axes(case.grid.shape)) not in CELL_COUNTS:
        return None
    class_ids = _subsample_grid(case.label[..., None]).astype(np.uint32)
    contour = _sample_contour((class_ids * HASH_MULTIPLIER).view(np.uint8)[..., 2:])
    return replace(sample_image(case.images), contour=contour) if contour else None


def sample_image(images: Sequence[Image]) -> EdgeSample:
    """Return the edges of the channels of one case, which have two or three axes, without a contour."""
    bands = [_sum_cells(image.apply_palette(_subsample_grid(image.voxels))) for image in images[:MAX_IMAGES]]
    gradients, energies = _compute_gradients(np.concatenate(bands))
    if energies.any():  # A faint edge counts like a strong one, down to about the median magnitude.
        gradients *= INT8_SCALE / np.sqrt(energies + np.median(energies[energies > 0]))
    return EdgeSample(
        to_triple(images[0].voxels.shape[:3]), energies.shape, np.rint(gradients).astype(np.int8).tobytes()
    )


def sample_label_file(image: Image) -> EdgeSample:
    """Return the contour of a label whose stored values have not been decoded to classes."""
    contour = _sample_contour(image.apply_palette(_subsample_grid(image.voxels)))
    return EdgeSample(to_triple(image.voxels.shape[:3]), contour=contour)


def _subsample_grid(voxels: Array) -> Array:
    """Select evenly spaced voxels: two per cell along each axis that is long enough.

    `voxels` is shaped (z, y, x, band). The result lacks the spatial axes of length 1.
    """
    voxels = voxels.squeeze(tuple(axis for axis in range(3) if voxels.shape[axis] == 1))
    cell_count = CELL_COUNTS[voxels.ndim - 1]
    for axis, length in enumerate(voxels.shape[:-1]):
        count = 2 * cell_count if length >= 2 * cell_count else cell_count
        if count < length:
            voxels = voxels.take((2 * np.arange(count) + 1) * length // (2 * count), axis)
    return voxels


def _sum_cells(voxels: Array) -> Array:
    """Return the cells of a subsample with its bands first, each scaled to unit variance."""
    cells = np.moveaxis(voxels, -1, 0).astype(np.float32, order="C")
    if voxels.dtype.kind == "f":
        np.nan_to_num(cells, copy=False, posinf=0, neginf=0)
    for axis in range(1, cells.ndim):
        if cells.shape[axis] > CELL_COUNTS[cells.ndim - 1]:
            leading = (slice(None),) * axis
            cells = cells[*leading, ::2] + cells[*leading, 1::2]
    deviations = cells.std(axis=tuple(range(1, cells.ndim)), keepdims=True)
    return np.asarray(cells / np.where(deviations > 0, deviations, np.inf))


def _compute_gradients(bands: Array) -> tuple[Array, Array]:
    """Return each cell's gradient in the band where it is steepest, axes first, and its squared norm."""
    steepest = energies = np.zeros((), np.float32)
    for band in bands:
        gradients = np.array(np.gradient(band))
        band_energies = np.square(gradients).sum(axis=0)
        steepest = np.where(band_energies > energies, gradients, steepest)
        energies = np.maximum(band_energies, energies)
    return steepest, energies


def _sample_contour(subsample: Array) -> bytes:
    """Return evenly spaced points on the boundaries in a label's `subsample`, or b"" if it has none."""
    normals, energies = _compute_gradients(_sum_cells(subsample))
    if not len(cells := np.flatnonzero(energies)):
        return b""
    norms = np.sqrt(energies.ravel()[cells])
    cumulative = np.cumsum(norms)
    chosen = np.searchsorted(
        cumulative, (np.arange(CONTOUR_POINT_COUNT) + 0.5) / CONTOUR_POINT_COUNT * cumulative[-1]
    )
    positions = (np.array(np.unravel_index(cells[chosen], energies.shape)).T + 0.5) / energies.shape
    unit_normals = normals.reshape(len(normals), -1)[:, cells[chosen]] / norms[chosen]
    # A short contour repeats its cells. A score is a sum of squares of the normals, hence the fourth root.
    scale = np.square(np.bincount(chosen)).sum() ** -0.25
    return np.array([positions.T, scale * unit_normals], np.float32).tobytes()


def stack_contours(samples: Sequence[EdgeSample]) -> Contours:
    """Return the contours of `samples`, which must have the same number of axes."""
    shape = len(samples), 2, -1, CONTOUR_POINT_COUNT
    values = np.frombuffer(b"".join(sample.contour for sample in samples), np.float32).reshape(shape)
    return Contours(*np.ascontiguousarray(values.transpose(1, 2, 0, 3)))


def score_contours(sample: EdgeSample, contours: Contours, sharp_only: bool = False) -> Array:
    """Return how well the image's edges follow each of `contours`. Unrelated directions average 0."""
    axis_count = len(sample.cell_shape)
    cells = np.zeros((), np.intp)
    for positions, length in zip(contours.positions, sample.cell_shape, strict=True):
        cells = cells * length + (positions * length).astype(np.intp)
    gradients = np.frombuffer(sample.gradients, np.int8).reshape(axis_count, -1).take(
        cells, axis=1
    ) / np.float32(INT8_SCALE)
    energies = np.square(gradients).sum(axis=0)
    across = np.square((gradients * contours.normals).sum(axis=0))
    scores = across - energies * np.square(contours.normals[..., :1]).sum(axis=0) / axis_count
    return np.asarray(scores.sum(axis=-1, where=energies > MIN_SHARP_ENERGY if sharp_only else True))
