"""Find 2D copies whose faint texture was lost to compression or noise, by correlating whole thumbnails.

Different patients can correlate as well as such copies do, so the dataset's own cases give the chance level.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from augctl.analysis.keypoints import THUMBNAIL_SIDES
from augctl.analysis.registration import normalize_detail
from augctl.analysis.separable import resize_cells
from augctl.analysis.similarity import is_only_noise_shared
from augctl.analysis.thumbnail import Signature
from augctl.core.grid import Array

RESIZED_SIDE, DETAIL_SIGMA = 32, 0.5  # in cells
# Correlations. Nine in ten of the real JPEG or noisy copies that alignment misses reach the first. No two
# patients in random subsets of twelve real sets exceed the median best match of a case by the second.
MIN_CORRELATION, MIN_MARGIN = 0.65, 0.4
MIN_CASE_COUNT, MAX_REFERENCE_COUNT = 10, 256
# The fraction of the cells that have the most frequent value. Above it, the outline against the background
# dominates the correlation, and skull-stripped brains of different people pass.
MAX_CONSTANT_FRACTION = 0.15


class ThumbnailCorrelator:
    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._signatures = signatures

    def are_copies(self, first: Signature, second: Signature) -> bool:
        if len(self._signatures) < MIN_CASE_COUNT or not (
            _has_no_background(first) and _has_no_background(second)
        ):
            return False
        correlation = _correlate_all([first, second])[0, 1]
        if correlation < MIN_CORRELATION or correlation < self._chance_level + MIN_MARGIN:
            return False
        cells, other = (
            resize_cells(item.cells.astype(np.float32), (THUMBNAIL_SIDES[2],) * 2) for item in (first, second)
        )
        oriented = max(_list_orientations(other[None]), key=lambda candidate: np.vdot(candidate, cells))[0]
        return not is_only_noise_shared(cells, oriented, np.ones(cells.shape, bool))

    @cached_property
    def _chance_level(self) -> float:
        """The median, over evenly spaced cases, of the correlation with the most similar other case."""
        correlations = _correlate_all(self._signatures[:: 1 + len(self._signatures) // MAX_REFERENCE_COUNT])
        np.fill_diagonal(correlations, 0)
        return float(np.median(correlations.max(axis=1)))


def _has_no_background(signature: Signature) -> bool:
    cells = signature.cells
    if cells.ndim != 2 or min(cells.shape) < RESIZED_SIDE:
        return False
    return bool(np.bincount(cells.ravel()).max() < MAX_CONSTANT_FRACTION * cells.size)


def _correlate_all(signatures: Sequence[Signature]) -> Array:
    """Return the correlation matrix of the detail of `signatures`, maximized over mirrors and rotations."""
    resized = (
        resize_cells(signature.cells.astype(np.float32), (RESIZED_SIDE, RESIZED_SIDE))
        for signature in signatures
    )
    details = np.array([normalize_detail(cells, np.full(2, DETAIL_SIGMA)) for cells in resized])
    details /= np.linalg.norm(details, axis=(1, 2), keepdims=True) + 1e-9
    rows = details.reshape(len(details), -1)
    return np.asarray(
        np.max([rows @ oriented.reshape(rows.shape).T for oriented in _list_orientations(details)], axis=0)
    )


def _list_orientations(images: Array) -> list[Array]:
    """Return the 8 mirrors and right-angle rotations of `images`, shaped (image, row, column)."""
    return [np.rot90(stack, count, (1, 2)) for stack in (images, images[:, ::-1]) for count in range(4)]
