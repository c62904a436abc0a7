"""Find classes that may be one structure: their origin is suspect, they never co-occur, and look alike."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from augctl.analysis.case_stats import CaseStats
from augctl.analysis.label_stats import LabelStats
from augctl.core.class_ids import get_class_key
from augctl.core.label_maps import unpack_colours
from augctl.core.options import DecodeOptions
from augctl.discovery.description import match_pattern
from augctl.discovery.model import AS_GIVEN, Discovery
from augctl.io.class_inventory import MAX_CLASS_COUNT, MIN_GREY_LEVEL

# These values are judgements.
# Levels this close are rounding variants of one grey or colour, such as 127 and 128 for half of 255.
MAX_LEVEL_DIFFERENCE = 2
MAX_LEVEL_VARIANTS = 4  # A longer run of adjacent levels is a numbering.
# Two classes look different if their means in any channel are more standard deviations apart than this, at
# which their histograms overlap by about a third.
MIN_SEPARATION = 2


def find_suspect_groups(
    discovery: Discovery,
    options: DecodeOptions,
    label_stats: Sequence[LabelStats],
    named_ids: Collection[int],
) -> list[list[int]]:
    """Return groups of classes that no case has two of, and that differ by a level or a file name's token."""
    case_indices: dict[int, set[int]] = defaultdict(set)
    for index, stats in enumerate(label_stats):
        for class_id in stats.class_voxel_counts:
            case_indices[class_id].add(index)
    if discovery.description.instances or len(case_indices) > MAX_CLASS_COUNT:
        return []
    if options.structure_class_ids:
        return _group_structures(discovery, options, label_stats, {*case_indices} - {*named_ids})
    named_ids = {*named_ids, *(value for stats in label_stats for value in stats.header_names)}
    named_ids |= {value for stats in label_stats if stats.has_palette for value in stats.display_colours}
    groups: list[list[int]] = []
    for level in sorted(value for value in case_indices if value >= MIN_GREY_LEVEL):
        adjacent_groups = (
            group
            for group in groups
            if np.abs(unpack_colours(group) - unpack_colours([level])).max(axis=1).min()
            <= MAX_LEVEL_DIFFERENCE
        )
        if group := next(adjacent_groups, None):
            group.append(level)
        else:
            groups.append([level])
    return [
        sorted(group, key=lambda level: -len(case_indices[level]))
        for group in groups
        if 1 < len(group) <= MAX_LEVEL_VARIANTS
        and not {*group} <= named_ids
        and all(case_indices[a].isdisjoint(case_indices[b]) for a, b in itertools.combinations(group, 2))
    ]


def _group_structures(
    discovery: Discovery, options: DecodeOptions, label_stats: Sequence[LabelStats], class_ids: set[int]
) -> list[list[int]]:
    """Group those of `class_ids` that are label files with an inferred name, and that no case has two of."""
    optional_patterns = discovery.description.optional_structures
    ids_by_key = {get_class_key(name): class_id for name, class_id in options.structure_class_ids or ()}
    case_indices: dict[int, set[int]] = defaultdict(set)
    for role in discovery.roles:
        is_specified = role.evidence == AS_GIVEN or any(
            match_pattern(text, role.name) for text in optional_patterns
        )
        class_id = ids_by_key.get(get_class_key(role.name), 0)
        if role.role == "label" and not is_specified and class_id and class_id in class_ids:
            case_indices[class_id] |= {
                index for index, stats in enumerate(label_stats) if role.name in stats.stored_values
            }
    groups: list[list[int]] = []
    for class_id in sorted(case_indices, key=lambda class_id: -len(case_indices[class_id])):
        for group in groups:
            if all(case_indices[class_id].isdisjoint(case_indices[other]) for other in group):
                group.append(class_id)
                break
        else:
            groups.append([class_id])
    return [group for group in groups if len(group) > 1]


def select_similar_classes(group: Sequence[int], case_stats: Mapping[str, CaseStats]) -> list[int]:
    """Return the first class of `group` that looks like later ones, followed by those; or an empty list."""
    for index, class_id in enumerate(group):
        if others := [
            other for other in group[index + 1 :] if _have_similar_intensities(class_id, other, case_stats)
        ]:
            return [class_id, *others]
    return []


def _have_similar_intensities(first_id: int, second_id: int, case_stats: Mapping[str, CaseStats]) -> bool:
    samples = [
        [
            stats.class_intensities[class_id]
            for stats in case_stats.values()
            if class_id in stats.class_intensities
        ]
        for class_id in (first_id, second_id)
    ]
    if not all(samples) or not (channel_count := min(map(len, itertools.chain(*samples)))):
        return True
    # Each array is shaped (case, channel, 2), with a mean and a variance on the last axis.
    first, second = (np.array([case[:channel_count] for case in sample]) for sample in samples)
    variance = np.maximum(
        *(array[..., 1].mean(axis=0) + array[..., 0].var(axis=0) for array in (first, second))
    )
    difference = np.abs(first[..., 0].mean(axis=0) - second[..., 0].mean(axis=0))
    return bool((difference <= MIN_SEPARATION * np.sqrt(variance)).all())
