"""Checks of the roles that file names propose against the voxels of a few cases."""

import itertools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from augctl.analysis.channels import measure_images
from augctl.analysis.tissue import segment_tissue
from augctl.core.case import LABEL, Case
from augctl.core.errors import DataError
from augctl.core.grid import Array, compute_side_length
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.core.options import DecodeOptions
from augctl.discovery.layouts.file_groups import FileGroup
from augctl.discovery.tree import FileTree
from augctl.io import conform, labels, structures
from augctl.io.antialiasing import is_label_like
from augctl.io.formats.base import StoredImage

DEFAULT_CASE_COUNT = 3
MAX_CASE_COUNT = 12  # More than the default are read while some group has only empty files.
LARGE_CASE_VOXELS = 2**22  # One case above this size is enough, unless a label is empty in it.
MAX_SUMMARY_VOXELS = 2**20  # Larger arrays are subsampled to about this size.
SUMMARY_DECODE_OPTIONS = DecodeOptions((), trust_label_grid=True, exif="shown")

# These thresholds are judgements, not measurements.
# Two images are copies, up to compression, above this Pearson correlation and below this mean absolute
# difference, which is a fraction of the intensity range.
MIN_COPY_CORRELATION = 0.9
MAX_COPY_DIFFERENCE = 0.05
# Above this mean correlation, two images are channels of one scene and not unrelated images.
MIN_SCENE_CORRELATION = 0.5
# An overlay has at least this correlation with its base image, away from the label.
MIN_OVERLAY_CORRELATION = 0.4
# A pixel is altered if its residual exceeds both this many 8-bit levels and this multiple of the median
# residual away from the label. That separates an overlay from compression noise.
MIN_OVERLAY_RESIDUAL = 12
MIN_OVERLAY_RESIDUAL_RATIO = 5
# An overlay alters more than this fraction of the pixels at the label's boundary.
MIN_ALTERED_FRACTION = 0.1
# An overlay is opaque if more than this fraction of the altered values equal their median.
MIN_OPAQUE_FRACTION = 0.8


@dataclass
class FileSummary:
    """One group's file in one case. Its arrays are subsampled if the file is large."""

    is_label_like: bool
    shape: tuple[int, ...]  # (z, y, x), before subsampling
    class_count: int = 0  # without the background; 0 unless the file is label-like
    foreground: Array | None = None  # a (z, y, x) mask; None if it is not on the image's grid
    intensities: Array | None = None  # an image's first frame, shaped (z, y, x, bands)


@dataclass
class CaseSummary:
    """The files of one case."""

    tissue: Array  # the (z, y, x) foreground mask of the case's image
    files: dict[FileGroup, FileSummary] = field(default_factory=dict)
    _packed_masks: dict[FileGroup | None, tuple[int, int] | None] = field(default_factory=dict)

    def pack_mask(self, group: FileGroup | None) -> tuple[int, int] | None:
        """Return the foreground of `group`, or the tissue for None, as a bit set and its voxel count.

        The result is None if there is no such mask. It is cached, because many pairs are compared.
        """
        if group not in self._packed_masks:
            mask = self.tissue if group is None else None
            if group is not None and group in self.files:
                mask = self.files[group].foreground
            bits = int.from_bytes(np.packbits(mask).tobytes()) if mask is not None else 0
            self._packed_masks[group] = None if mask is None else (bits, bits.bit_count())
        return self._packed_masks[group]


type Summaries = Sequence[CaseSummary]


def are_label_like(tree: FileTree, paths: Sequence[str]) -> bool | None:
    """Return whether the first readable, non-constant file is label-like; None if none is readable."""
    result = None
    for path in paths:
        with suppress(DataError):
            image = tree.read_image(path)
            result = _is_label_like(image)
            if image.voxels.min() != image.voxels.max():
                break
    return result


def _is_label_like(image: StoredImage) -> bool:
    volume = image.split_frames()[0].apply_palette(image.voxels[0])
    if image.header.has_alpha and np.ptp(volume[..., :-1]):  # An opaque alpha band would hide the colours.
        volume = volume[..., :-1]
    return bool(image.header.segments) or is_label_like(volume, image.header.is_lossy)


def summarize_cases(tree: FileTree, groups: Sequence[FileGroup]) -> list[CaseSummary]:
    """Summarize a few cases, preferring those that have the most `groups`.

    A case with a damaged file is skipped here, and reported by the dataset analysis.
    """
    keys = [key for key in groups[0].files if any(key in group.files for group in groups[1:])]
    keys = keys[:: 1 + len(keys) // 200]

    def rank_case(key: Hashable) -> tuple[int, int]:
        """Rank by file count, then by the smallest file size, because an empty mask is a small file."""
        paths = [tree.root / group.files[key][0] for group in groups if key in group.files]
        return len(paths), min((path.stat().st_size for path in paths if path.exists()), default=0)

    keys.sort(key=rank_case, reverse=True)
    summaries: list[CaseSummary] = []
    pending_groups, target_count = set(groups), DEFAULT_CASE_COUNT
    for _ in range(MAX_CASE_COUNT):
        if not keys or (len(summaries) >= target_count and not pending_groups):
            break
        key = max(keys, key=lambda key: sum(key in group.files for group in pending_groups))
        keys.remove(key)
        with suppress(DataError):
            case_paths = {group: group.files[key] for group in groups if key in group.files}
            summaries.append(_summarize_case(tree, case_paths))
            files = summaries[-1].files
            pending_groups -= {
                group for group, file in files.items() if file.class_count or not file.is_label_like
            }
            if np.prod(files[groups[0]].shape) > LARGE_CASE_VOXELS:
                target_count = 1
                if len(summaries) >= DEFAULT_CASE_COUNT:
                    pending_groups.clear()
    return summaries


def _summarize_case(tree: FileTree, paths_by_group: dict[FileGroup, list[str]]) -> CaseSummary:
    # A BIDS session has several images, and only one of them needs to be on the label's grid.
    images = [tree.read_image(path) for path in next(iter(paths_by_group.values()))]
    grid = images[0].header.grid
    stride = max(1, round(compute_side_length(grid.voxel_count / MAX_SUMMARY_VOXELS, grid.shape)))
    subsample = (slice(None, None, stride),) * 3
    summary, reference = CaseSummary(np.zeros(0)), None
    for index, (group, paths) in enumerate(paths_by_group.items()):
        image = images[0] if not index else tree.read_image(paths[0])
        file = summary.files[group] = FileSummary(_is_label_like(image), image.header.grid.shape)
        if not (file.is_label_like and index):
            file.intensities = image.split_frames()[0].apply_palette(image.voxels[0][subsample]).copy()
            continue
        for candidate in [reference] if reference else images:
            with suppress(DataError):
                file.class_count, foreground = _decode_foreground(image, candidate)
                file.foreground, reference = foreground[subsample].copy(), candidate
                break
    image = reference or images[0]
    grid = image.header.grid
    case = Case(grid, tuple(image.split_frames()[:1]), {LABEL: np.zeros(grid.shape, np.uint8)})
    stats = measure_images(case, [None])
    # An image that was ever a JPEG has faint artefacts in its constant background.
    if grid.is_2d_image:
        channels = (replace(channel, has_constant_background=False) for channel in stats.channels)
        stats = replace(stats, channels=tuple(channels))
    summary.tissue = segment_tissue(case, stats, subsample, fill_holes=True)
    return summary


def _decode_foreground(label: StoredImage, image: StoredImage) -> tuple[int, Array]:
    """Return the class count of `label`, and its (z, y, x) foreground mask on the grid of `image`."""
    class_count, foreground = 0, np.zeros(image.header.grid.shape, bool)
    for plane in structures.split_planes(label):
        decoded = labels.decode_label(plane, SUMMARY_DECODE_OPTIONS)
        background = structures.detect_background_value(decoded)
        mask = decoded.classes != background
        class_count += len(np.unique(decoded.classes[mask]))
        stored = StoredImage(decoded.header, mask.view(np.uint8)[None, ..., None])
        conformed = conform.conform_label(stored, image.header, Path(), SUMMARY_DECODE_OPTIONS)[0]
        foreground |= conformed.voxels[0, ..., 0] > 0
    return class_count, foreground


def count_overlap(summaries: Summaries, first: FileGroup, second: FileGroup | None) -> tuple[int, int, int]:
    """Return the voxel counts of the intersection, of `first` and of `second`, over the cases with both.

    If `second` is None, the image's tissue is used.
    """
    shared_total = first_total = second_total = 0
    for summary in summaries:
        first_mask, second_mask = summary.pack_mask(first), summary.pack_mask(second)
        if first_mask and second_mask:
            (first_bits, first_count), (second_bits, second_count) = first_mask, second_mask
            shared_total += (first_bits & second_bits).bit_count()
            first_total += first_count
            second_total += second_count
    return shared_total, first_total, second_total


def _list_image_pairs(
    summaries: Summaries, first: FileGroup, second: FileGroup
) -> list[tuple[Array, Array, CaseSummary]]:
    """Return both groups' float32 intensities and the summary, for each case where their shapes agree."""
    pairs = []
    for summary in summaries:
        if first in summary.files and second in summary.files:
            image, other = summary.files[first].intensities, summary.files[second].intensities
            if image is not None and other is not None and image.shape[:3] == other.shape[:3]:
                image, other = (np.nan_to_num(array.astype(np.float32)) for array in (image, other))
                pairs.append((image, other, summary))
    return pairs


def _compute_correlation(first: Array, second: Array) -> float:
    first, second = first - first.mean(), second - second.mean()
    norm = np.sqrt((first * first).sum()) * np.sqrt((second * second).sum())
    return float((first * second).sum() / (norm or 1))


def are_copies(summaries: Summaries, first: FileGroup, second: FileGroup) -> bool:
    """Return whether two groups have nearly equal grey levels in every summarized case."""
    pairs = _list_image_pairs(summaries, first, second)
    for image, other, _ in pairs:
        grey, other_grey = image[..., :3].mean(-1), other[..., :3].mean(-1)
        is_close = np.abs(grey - other_grey).mean() < MAX_COPY_DIFFERENCE * np.ptp(image)
        if not (is_close and _compute_correlation(grey, other_grey) > MIN_COPY_CORRELATION):
            return False
    return bool(pairs)


def are_same_scene(summaries: Summaries, first: FileGroup, second: FileGroup) -> bool:
    """Return whether two groups correlate within a case, beyond what all cases have in common."""
    pairs = _list_image_pairs(summaries, first, second)
    greys = [(image.mean(-1), other.mean(-1)) for image, other, _ in pairs]
    correlations = [
        abs(_compute_correlation(first_image - next_first, second_image - next_second))
        for (first_image, second_image), (next_first, next_second) in itertools.pairwise(greys)
        if first_image.shape == next_first.shape
    ]
    # Cases of different shapes cannot be subtracted, so their gradients along x are correlated instead.
    correlations = correlations or [
        _compute_correlation(*(np.abs(np.diff(grey, axis=2)) for grey in pair)) for pair in greys
    ]
    return bool(correlations) and bool(np.mean(correlations) > MIN_SCENE_CORRELATION)


def score_overlay(summaries: Summaries, first: FileGroup, second: FileGroup, label: FileGroup) -> float:
    """Return a score above 0 if `first` is `second` with an overlay of `label`; below 0 for the reverse."""
    score = 0.0
    for first_image, second_image, summary in _list_image_pairs(summaries, first, second):
        foreground = summary.files[label].foreground if label in summary.files else None
        if foreground is not None and foreground.shape == first_image.shape[:3] and foreground.any():
            score += _score_case_overlay(first_image, second_image, foreground)
            score -= _score_case_overlay(second_image, first_image, foreground)
    return score


def has_colour_at_label(summaries: Summaries, image: FileGroup, labels: Sequence[FileGroup]) -> bool:
    """Return whether any labelled pixel of `image` is not grey."""
    for pixels, _, summary in _list_image_pairs(summaries, image, image):
        for foreground in (summary.files[label].foreground for label in labels if label in summary.files):
            if foreground is not None and foreground.shape == pixels.shape[:3]:
                colours = pixels[foreground][:, : 3 if pixels.shape[-1] > 2 else 1]
                if (np.ptp(colours, axis=1) > MIN_OVERLAY_RESIDUAL).any():
                    return True
    return False


def _score_case_overlay(image: Array, base: Array, foreground: Array) -> float:
    """Return a score from 1 to 2 if `image` is `base` with an overlay of `foreground`, and otherwise 0.

    The overlay may be filled or an outline. Both images are shaped (z, y, x, bands).
    """
    with SCIPY_IMPORT_LOCK:
        from scipy import ndimage

    dilated = ndimage.maximum_filter(foreground, 5)
    boundary = dilated & ~ndimage.minimum_filter(foreground, 5)
    # Away from the label an overlay equals its base image, though perhaps grey, dimmed or compressed.
    if (
        dilated.all()
        or image.max() > 255
        or _compute_correlation(image[~dilated].mean(-1), base[~dilated].mean(-1)) < MIN_OVERLAY_CORRELATION
    ):
        return 0
    design_matrix = np.column_stack([base.reshape(foreground.size, -1), np.ones(foreground.size)])
    target, is_distant = image.reshape(foreground.size, -1), ~dilated.ravel()
    coefficients = np.linalg.lstsq(design_matrix[is_distant], target[is_distant], rcond=None)[0]
    residual = np.abs(design_matrix @ coefficients - target).max(axis=1).reshape(foreground.shape)
    threshold = max(MIN_OVERLAY_RESIDUAL, MIN_OVERLAY_RESIDUAL_RATIO * np.median(residual[~dilated]))
    altered = image[boundary & (residual > threshold)]
    if len(altered) <= MIN_ALTERED_FRACTION * np.count_nonzero(boundary):
        return 0
    if np.mean(altered == np.median(altered, axis=0)) > MIN_OPAQUE_FRACTION:
        return 2
    # A grey image that differs at the boundary is another contrast. In colour, an overlay has the sharper
    # edge.
    edge_strengths = [
        np.abs(np.diff(values, axis=2)).max(-1)[boundary[..., 1:]].mean() for values in (image, base)
    ]
    return 1 + float(edge_strengths[0] > edge_strengths[1]) / 2 if np.ptp(altered[:, :3], axis=1).any() else 0
