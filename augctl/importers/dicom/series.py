"""Sort the frames of image files into volumes: by position, and apart for each orientation and phase."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from augctl.core.grouping import group_by_key
from augctl.importers.dicom.headers import CONSTANT_PHASE_ATTRIBUTES, FileHeader, Frame, ImageHeader
from augctl.importers.dicom.placement import cluster_offsets
from augctl.importers.dicom.volume import MAX_JITTER_MM

# The next two values are judgements that separate rounding and jitter from a real difference.
MAX_DIRECTION_ERROR = 0.005
MAX_SPACING_ERROR = 0.001  # relative
# A missing slice doubles a step, so this multiple of the usual step is a gap.
GAP_RATIO = 1.5


class Slice(NamedTuple):
    file: FileHeader
    frame_index: int
    offset: float = 0  # in mm along the normal of its stack

    @property
    def image(self) -> ImageHeader:
        assert self.file.image
        return self.file.image

    @property
    def frame(self) -> Frame:
        return self.image.frames[self.frame_index]


class Stack(NamedTuple):
    """The slices of one volume in ascending order, or one 2D image."""

    slices: list[Slice]
    phase: int = 0  # from 1, if its series has several
    is_auxiliary: bool = False
    error: str = ""


def sort_stacks(files: Sequence[FileHeader]) -> Iterator[Stack]:
    def get_series_key(file: FileHeader) -> tuple[str, str]:
        return file.patient, file.attributes.get("SeriesInstanceUID") or file.path.rpartition("/")[0]

    for series_files in group_by_key(files, get_series_key).values():
        stacks = list(_sort_series(series_files))
        has_volume = any(len(stack.slices) > 1 and stack.slices[0].frame.plane for stack in stacks)
        for stack in stacks:
            # A single slice in another orientation than its series shows where the volume lies.
            is_reference = has_volume and len(stack.slices) == 1
            yield stack._replace(is_auxiliary=is_reference or stack.slices[0].image.is_auxiliary)


def _sort_series(files: Sequence[FileHeader]) -> Iterator[Stack]:
    positioned: dict[object, Slice] = {}
    for file in files:
        assert file.image
        slices = [Slice(file, index) for index in range(len(file.image.frames))]
        # A classic multi-frame file has one position at most, which is that of its first frame.
        has_positions = all(frame.plane for frame in file.image.frames) and not file.image.has_one_position
        if has_positions:
            for item in slices:  # A file that was copied twice counts once.
                positioned.setdefault((file.sop_uid or file.path, item.frame), item)
        elif file.image.frame_spacing or len(slices) == 1:
            yield Stack(
                [item._replace(offset=item.frame_index * file.image.frame_spacing) for item in slices]
            )
        else:
            yield from (Stack([item], item.frame_index + 1) for item in slices)
    for group in _group_parallel(list(positioned.values())):
        assert group[0].frame.plane
        normal = group[0].frame.plane.normal
        offsets = np.array([item.frame.plane.origin for item in group if item.frame.plane]) @ normal
        ordered = [item._replace(offset=offset) for item, offset in zip(group, offsets.tolist(), strict=True)]
        phases = _separate_phases(sorted(ordered, key=lambda item: item.offset))
        for number, phase in enumerate(phases, start=1):
            yield Stack(phase, number if len(phases) > 1 else 0, error=_find_irregularity(phase))


def _group_parallel(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group the slices that have the same size, pixel spacing and orientation."""

    def are_alike(first: Slice, second: Slice) -> bool:
        a, b = first.frame, second.frame
        assert a.plane and b.plane
        return (
            (first.image.size, first.image.is_auxiliary) == (second.image.size, second.image.is_auxiliary)
            and math.dist(
                a.plane.x_direction + a.plane.y_direction, b.plane.x_direction + b.plane.y_direction
            )
            < MAX_DIRECTION_ERROR
            and math.dist(a.spacing or (1, 1), b.spacing or (1, 1))
            < MAX_SPACING_ERROR * max(a.spacing or (1,))
        )

    groups: list[list[Slice]] = []
    for item in slices:
        if group := next((group for group in reversed(groups) if are_alike(group[0], item)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups


def _group_positions(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group sorted `slices` by position.

    In microscopic slices, the tolerance is a part of their thickness.
    """
    tolerance = min(MAX_JITTER_MM, (slices[0].frame.thickness or math.inf) / 4)
    positions, indices = cluster_offsets(np.array([item.offset for item in slices]), tolerance)
    groups: list[list[Slice]] = [[] for _ in positions]
    for item, index in zip(slices, indices, strict=True):
        groups[index].append(item)
    return groups


def _rank_phase(item: Slice) -> tuple[str, tuple[float, ...], tuple[float, ...]]:
    return item.frame.frame_type, item.frame.phase, item.frame.time


def _separate_phases(slices: list[Slice]) -> list[list[Slice]]:
    positions = _group_positions(slices)
    if len(positions) < len(slices) and len(set(map(len, positions))) == 1:
        if len(positions) > 1 and any(len(set(map(_rank_phase, group))) < len(group) for group in positions):
            return [slices]  # Nothing shows which slices belong together, which is reported.
        ranked = (sorted(group, key=_rank_phase) for group in positions)
        return [list(phase) for phase in zip(*ranked, strict=True)]
    if not _find_irregularity(slices) and _is_evenly_spaced(slices):
        return [slices]
    # The phases have different positions, so only an attribute can separate them.
    for index in range(1 + len(CONSTANT_PHASE_ATTRIBUTES)):
        groups: dict[Any, list[Slice]] = {}
        for item in slices:
            groups.setdefault((item.frame.frame_type, *item.frame.phase)[index], []).append(item)
        phases = [groups[key] for key in sorted(groups)]
        if 1 < len(phases) <= len(slices) / 2 and all(
            _have_common_range(*pair) for pair in combinations(phases, 2)
        ):
            return [part for phase in phases for part in _separate_phases(phase)]
    return [slices]


def _have_common_range(first: Sequence[Slice], second: Sequence[Slice]) -> bool:
    return max(first[0].offset, second[0].offset) < min(first[-1].offset, second[-1].offset)


def _is_evenly_spaced(slices: Sequence[Slice]) -> bool:
    return len(slices) < 3 or bool(np.ptp(np.diff([item.offset for item in slices])) < 2 * MAX_JITTER_MM)


def _find_irregularity(slices: Sequence[Slice]) -> str:
    """Describe a missing or repeated slice in sorted `slices`, or return "" if they form a volume."""
    positions = _group_positions(slices)
    if len(positions) < len(slices):
        fewest, most = min(positions, key=len), max(positions, key=len)
        if len(fewest) == len(most):
            return f"it has {len(most)} slices at each position, but no attribute that separates their phases"
        return (
            f"it has {len(most)} slices at {most[0].offset:.6g} mm ({most[0].file.path}), but"
            f" {len(fewest)} at"
            f" {fewest[0].offset:.6g} mm ({fewest[0].file.path}), so a phase lacks a slice or a"
            " slice is repeated"
        )
    if len(slices) < 3:
        return ""
    # Where a series changes its slice thickness, its step changes in proportion.
    steps = np.diff([item.offset for item in slices])
    thicknesses = np.array([item.frame.thickness for item in slices])
    thicknesses = thicknesses if thicknesses.all() and not _is_evenly_spaced(slices) else np.ones(len(slices))
    thicker, thinner = (select(thicknesses[1:], thicknesses[:-1]) for select in (np.maximum, np.minimum))
    expected_steps = thicker * (steps / thinner).min()
    section_steps = np.zeros(len(steps))
    # Without such evidence, a section has a step of its own if that recurs, and is no multiple of the finest.
    for start in range(len(steps) - 2):
        ratio = steps[start] / expected_steps[start]
        if np.ptp(steps[start : start + 3]) < 2 * MAX_JITTER_MM and abs(ratio - round(ratio)) > 0.1:
            section = slice(max(0, start - 1), start + 4)
            section_steps[section] = np.maximum(section_steps[section], steps[start])
    expected_steps = np.maximum(expected_steps, section_steps)
    index = int(np.argmax(steps / expected_steps))
    if steps[index] < GAP_RATIO * expected_steps[index]:
        return ""
    before, after = slices[index : index + 2]
    return (
        f"slices are missing: there is a gap of {steps[index]:.4g} mm, where"
        f" {expected_steps[index]:.4g} mm is"
        f" expected, between {before.file.path} at {before.offset:.6g} mm and {after.file.path} at"
        f" {after.offset:.6g} mm"
    )
