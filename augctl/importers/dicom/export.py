"""Read the headers of a DICOM export, and make a case of each volume."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import replace
from functools import partial
from pathlib import PurePosixPath

from augctl.core.errors import DataError, UnreadableError
from augctl.core.grid import Grid, to_affine_rows
from augctl.core.grouping import group_by_key
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import format_count, format_list
from augctl.importers.classes import make_distinct
from augctl.importers.dicom.case import DicomCase
from augctl.importers.dicom.headers import FileHeader, read_file_header
from augctl.importers.dicom.linking import link_labels
from augctl.importers.dicom.placement import LabelLink
from augctl.importers.dicom.selection import Series, combine_channels, select_series
from augctl.importers.dicom.series import Stack, sort_stacks
from augctl.importers.dicom.volume import DEFAULT_PLANE, SliceSource, Volume, fit_grid
from augctl.importers.model import MAX_LISTED_PATHS, Export, Source, make_exclusion_remedy
from augctl.importers.privacy import Identifiers

# Parsing a header takes about as long as this many of the pool's work items.
ITEMS_PER_HEADER = 2

type IdentifiersByPatient = dict[str, set[tuple[str, str]]]


def read_export(source: Source) -> Export:
    read_header, paths = partial(read_file_header, source.root), source.format_files
    headers = source.pool.map_tasks(
        read_header, paths, FileHeader, 0, ITEMS_PER_HEADER * len(paths), "headers"
    )
    files = group_by_key(headers, lambda file: file.role)
    if damaged := files["damaged"]:
        remedy = make_exclusion_remedy(file.path for file in damaged)
        raise DataError(*(file.description for file in damaged), remedies=[remedy])
    all_series = [Series(stack) for stack in sort_stacks(files["image"])]
    selected = select_series(all_series, source.series, "series") if source.series else all_series
    series_by_channel = {
        name: [
            series for series in select_series(selected, name, "channels") if not series.stack.is_auxiliary
        ]
        for name in source.channels
    }
    if series_by_channel:
        selected = list(dict.fromkeys(series for channel in series_by_channel.values() for series in channel))
    linking = link_labels(files["label"], all_series, set(selected))
    notices = list(linking.notices)
    auxiliary = {series for series in selected if series.stack.is_auxiliary and series not in linking.links}
    channel_sets = [[series] for series in selected if series not in auxiliary]
    if series_by_channel:
        channel_sets, incomplete = combine_channels(series_by_channel, set(linking.links))
        if incomplete:
            notices.append(
                WarningNotice(f"left out, for lack of a channel: {format_list(incomplete, MAX_LISTED_PATHS)}")
            )

    identifiers = _collect_identifiers([*files["image"], *files["label"]])
    identifying_directories = _find_identifying_directories([*files["image"], *files["label"]], identifiers)
    series_counts = Counter(series.directory for series in all_series if not series.stack.phase > 1)
    channel_names = _name_channels(source.channels)
    cases = []
    unused_paths: list[str] = []
    for channel_set in channel_sets:
        # Each series may have its own outline of the same structure, so only one's labels are used.
        first, *others = [linking.links[series] for series in channel_set if series in linking.links] or [[]]
        unused_paths += {link.path for links in others for link in links} - {link.path for link in first}
        if channel_set[0] not in linking.links:
            first = [LabelLink(link.path, link.modality, False, False) for link in first]
        is_alone = series_counts[channel_set[0].directory] == 1
        own_identifiers = identifiers[channel_set[0].file.patient]
        name_parts = _list_name_parts(channel_set, is_alone, identifying_directories, own_identifiers)
        case = _build_case(channel_set, first)
        own_items = tuple(sorted(own_identifiers)) if first else ()
        cases.append(replace(case, name_parts=name_parts, channel_names=channel_names, identifiers=own_items))
    if unused_paths:
        notices.append(
            WarningNotice(f"not used, as an earlier channel has labels: {format_list(sorted(unused_paths))}")
        )
    notices += _describe_files(files["other"], auxiliary, len(all_series) - len(selected))
    notices += _describe_series(
        [series for channel_set in channel_sets for series in channel_set], cases, source
    )
    return Export(cases, set(paths), linking.unpaired, notices, is_exhaustive=False)


def _name_channels(selectors: Sequence[str]) -> tuple[str, ...]:
    """Return the names of the channels. Those of their files must divide in one way only, so have no `_`."""
    used_keys: set[str] = set()
    names = (
        make_distinct(re.sub(r"[\W_]+", "-", text).strip("-") or "channel", used_keys, "-")
        for text in selectors
    )
    return tuple(names) if len(selectors) > 1 else ()


def _collect_identifiers(files: Sequence[FileHeader]) -> IdentifiersByPatient:
    return {
        patient: {item for file in own_files for item in file.attributes.items()}
        for patient, own_files in group_by_key(files, lambda file: file.patient).items()
    }


def _find_identifying_directories(files: Sequence[FileHeader], identifiers: IdentifiersByPatient) -> set[str]:
    """Return the directories whose names repeat an identifier of any patient who has a file below them."""
    directories = set()
    for patient, own_files in group_by_key(files, lambda file: file.patient).items():
        own_identifiers = Identifiers(identifiers[patient])
        paths = {PurePosixPath(path) for path in {posixpath.dirname(file.path) for file in own_files}}
        ancestors = {ancestor for path in paths for ancestor in (path, *path.parents)}
        directories |= {str(path) for path in ancestors if own_identifiers.occur_in(path.name)}
    return directories


def _list_name_parts(
    channels: Sequence[Series],
    is_alone: bool,
    identifying_directories: set[str],
    identifiers: set[tuple[str, str]],
) -> tuple[str, ...]:
    """Return what names a case, or nothing if any of it identifies a patient.

    `is_alone` is whether the first channel is the only series in its directory.
    """
    series = channels[0]
    directory = PurePosixPath(posixpath.commonpath([channel.directory for channel in channels]))
    if identifying_directories & {*map(str, (directory, *directory.parents))}:
        return ()
    parts = list(directory.parts)
    if series.path == series.file.path and not (is_alone and parts):
        file = PurePosixPath(series.path)
        parts.append(file.stem if file.suffix[1:].isalpha() else file.name)
        if Identifiers([*identifiers, ("SOPInstanceUID", series.file.sop_uid)]).occur_in(parts[-1]):
            return ()
    return (*parts[:-1], f"{parts[-1]}_{series.phase_name}".rstrip("_")) if parts else ()


def _build_volume(stack: Stack) -> Volume:
    first = stack.slices[0]
    sources = [
        SliceSource(
            item.file.path, item.frame_index, item.file.sop_uid, item.frame.slope, item.frame.intercept
        )
        for item in stack.slices
    ]
    spacing = first.frame.spacing or (1.0, 1.0)
    if first.frame.plane and not first.image.has_one_position:
        planes = [item.frame.plane for item in stack.slices if item.frame.plane]
        grid, positions = fit_grid(planes, first.image.size, spacing, first.frame.thickness)
        return Volume(grid, sources, positions, True, first.file.attributes.get("FrameOfReferenceUID", ""))
    steps = (first.image.frame_spacing if len(sources) > 1 else 1.0), *spacing
    affine = to_affine_rows((first.frame.plane or DEFAULT_PLANE).build_affine(steps))
    return Volume(
        Grid((len(sources), *first.image.size), steps, bool(first.frame.spacing), affine), sources, [], False
    )


def _build_case(channels: Sequence[Series], links: Sequence[LabelLink]) -> DicomCase:
    series, first = channels[0], channels[0].stack.slices[0]
    volumes, error = [], next((channel.stack.error for channel in channels if channel.stack.error), "")
    try:
        volumes = [] if error else [_build_volume(channel.stack) for channel in channels]
    except UnreadableError as size_error:
        error = str(size_error)
    if "MOSAIC" in first.frame.frame_type:
        error = "its slices are tiled as a Siemens mosaic, which is not read; convert it with dcm2niix"
    if len(channels) > 1 and not all(volume.has_position for volume in volumes):
        error = "a channel has no position in the patient, so it cannot be aligned"

    series_uid = first.file.attributes.get("SeriesInstanceUID", "")
    return DicomCase(
        path=series.path,
        key=f"{series.file.patient} {series_uid} {first.file.sop_uid} {first.frame_index}",
        has_annotation=bool(links),
        decoded_bytes=2 * sum(math.prod(volume.grid.shape) for volume in volumes),
        title=" with ".join(channel.title for channel in channels),
        patient=series.file.patient,
        modalities=tuple(channel.modality_word for channel in channels),
        virtual_path="/".join(filter(None, (series.path, series.phase_name or "series"))),
        selector=series_uid,
        error=error,
        volumes=tuple(volumes),
        links=tuple(links),
        is_photograph=first.image.is_8_bit and len(series.stack.slices) == 1 and not first.frame.plane,
    )


def _describe_files(
    others: Sequence[FileHeader], auxiliary: set[Series], unselected_count: int
) -> Iterator[Notice]:
    counts = [
        format_count(count, f"{modality} file")
        for modality, count in sorted(Counter(f.modality for f in others).items())
    ]
    if auxiliary:
        counts.append(f"{len(auxiliary):,} localiser or screenshot series")
    if counts:
        yield Notice(f"not images to segment: {format_list(counts, MAX_LISTED_PATHS)}")
    if unselected_count:
        yield Notice(f"not selected: {unselected_count:,} series")


def _describe_series(
    used_series: Sequence[Series], cases: Sequence[DicomCase], source: Source
) -> Iterator[Notice]:
    if resampled := [case.location for case in cases if any(volume.positions for volume in case.volumes)]:
        yield Notice(
            "resampled onto an orthogonal grid, for gantry tilt or uneven slices:"
            f" {format_list(resampled, 3)}"
        )
    if with_text := [series.location for series in used_series if series.stack.slices[0].image.may_show_text]:
        yield WarningNotice(
            f"the pixels may show a name or a date, so look before you share: {format_list(with_text, 3)}"
        )
    studies = {series.file.attributes.get("StudyInstanceUID") for series in used_series}
    if not source.group_by and len(studies) > 2 and len({series.file.patient for series in used_series}) == 1:
        yield WarningNotice(
            f"all {len(studies)} studies have one PatientID, so they are one patient; if an"
            " anonymizer did that, pass `group_by` with an expression for the patient in their paths"
        )
