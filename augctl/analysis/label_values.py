"""Decide what a label's values mean, so that they mean the same in every case of a dataset."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from typing import NamedTuple

from augctl.analysis.label_stats import VOID_VALUE, LabelStats
from augctl.core.class_ids import format_class_id, get_class_key
from augctl.core.label_maps import is_colour_class
from augctl.core.options import DecodeOptions
from augctl.core.strings import normalize_class_name
from augctl.io.class_inventory import BINARY_FOREGROUND_VALUES, infer_classes

# If a dataset has more palette colours than this, and than indices, they are taken to be generated per file
# and identify no class. The value is a judgement; labelme's PASCAL VOC examples have 8.
MAX_CLASS_COLOURS = 32
# A class other than 0 is the background if it has at least the first fraction of all border voxels, and 0 has
# less than the second. A background of 0 had 0.83 to 1.0 of them in 15 public datasets. In ISBI 2012, the
# cells (255) have 0.85 and the membranes (0) have 0.15, so the second condition keeps 0 as the background.
MIN_BACKGROUND_BORDER_FRACTION = 0.8
MAX_ZERO_BORDER_FRACTION = 0.05
BACKGROUND_NAMES = ("background", "bg")
# `VOID_VALUE` is an outline if it has this fraction of the classes' boundaries, and a margin if this fraction
# of its voxels lie in complete rows or columns. The value is a judgement that stands for nearly all.
MIN_VOID_PATTERN_FRACTION = 0.9


class SpecifiedClasses(NamedTuple):
    """What the description and the metadata state about the classes. No inference overrides it."""

    names: Mapping[int, str]
    ids: Collection[int]  # those that `ignore`, `background` or `class_map` mention
    merged_labels: Collection[str]  # the names of the label files into which `class_map` merges others
    are_instances: bool


def refine_decode_options(
    options: DecodeOptions, label_stats: Sequence[LabelStats], specified: SpecifiedClasses
) -> tuple[DecodeOptions, str]:
    """Return the decode options that `label_stats` require, and the text of a notice, which may be empty.

    Each call makes one change at most, because the labels must be measured again after it.
    """
    exif_modes = {stats.exif_mode for stats in label_stats} - {""}
    if len(exif_modes) == 1 and not options.exif:
        return replace(options, exif="shown" if "shown" in exif_modes else "stored"), ""
    if any(stats.pages_are_channels for stats in label_stats) and not options.pages_are_channels:
        notice = "the pages of each TIFF image are read as channels, because its label has one page"
        return replace(options, pages_are_channels=True), notice
    if options.threshold is None and not (options.class_values or specified.are_instances):
        inventories = [stats.inventory for stats in label_stats if stats.inventory]
        has_palette = any(stats.has_palette for stats in label_stats)
        class_values = infer_classes(
            inventories, {*specified.names, *specified.ids} if not has_palette else ()
        )
        if class_values or any(stats.is_lossy for stats in label_stats):
            return replace(options, class_values=class_values or (0, 255), by_colour=has_palette), ""
    multiclass_labels = _find_multiclass_labels(label_stats, specified.merged_labels)
    if multiclass_labels and not options.multiclass_labels:
        return replace(options, multiclass_labels=multiclass_labels, structure_class_ids=()), ""
    if _should_identify_by_name(label_stats):
        named_values = [(name, value) for stats in label_stats for value, name in stats.class_names.items()]
        assigned_keys = {get_class_key(name) for name, _ in options.structure_class_ids or ()}
        if not assigned_keys.issuperset(get_class_key(name) for name, _ in named_values):
            return replace(options, structure_class_ids=assign_class_ids(named_values, specified.names)), ""
    elif not (options.foreground_value or options.files_are_instances):
        if foreground_value := _find_common_foreground_value(label_stats, specified):
            notice = f"the binary masks differ in foreground value; all are read as class {foreground_value}"
            return replace(options, foreground_value=foreground_value), notice
        if not options.by_colour and _should_identify_by_colour(label_stats):
            notice = (
                "the masks store one colour under several palette indices, so each colour is a class;"
                " read OUT's masks by colour too"
            )
            return replace(options, by_colour=True), notice
    return options, ""


def _find_multiclass_labels(
    label_stats: Sequence[LabelStats], merged_labels: Collection[str]
) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return the name and the foreground values of each label file that holds several classes."""
    values_by_name, multiclass_names = defaultdict(set), set()
    for stats in label_stats:
        for name, values in stats.stored_values.items():
            values_by_name[name].update(values)
            if len(values) > 1:
                multiclass_names.add(name)
    for name, all_values in values_by_name.items():
        if len(all_values) > 1 and not all_values <= {*BINARY_FOREGROUND_VALUES}:
            multiclass_names.add(name)
    return tuple(
        (name, tuple(sorted(values_by_name[name]))) for name in sorted(multiclass_names - {*merged_labels})
    )


def _should_identify_by_name(label_stats: Sequence[LabelStats]) -> bool:
    """Return whether the labels have structures, or their files disagree on which value has which name."""
    file_counts = Counter(
        (get_class_key(name), value) for stats in label_stats for value, name in stats.class_names.items()
    )
    # A name that occurs in only one file may be a patient's, so it cannot conflict with another name.
    recurring_values = [value for (_, value), file_count in file_counts.items() if file_count > 1]
    return (
        any(stats.has_structures for stats in label_stats)
        or len({name for name, _ in file_counts}) < len(file_counts)
        or len(set(recurring_values)) < len(recurring_values)
    )


def assign_class_ids(
    named_values: Iterable[tuple[str, int]], class_names: Mapping[int, str]
) -> tuple[tuple[str, int], ...]:
    """Return a (name, class id) pair for each distinct name in `named_values`, sorted by class id.

    A name gets its id in `class_names`, or else its first value if that is unused, or the lowest unused id.
    """
    specified_ids = {get_class_key(name): class_id for class_id, name in class_names.items()}
    named_values, used_ids = list(named_values), {0}
    used_ids |= {
        specified_ids[key] for name, _ in named_values if (key := get_class_key(name)) in specified_ids
    }
    assignments: dict[str, tuple[str, int]] = {}
    for name, value in named_values:
        if (key := get_class_key(name)) not in assignments:
            unused_ids = (candidate for candidate in range(1, len(used_ids) + 1) if candidate not in used_ids)
            class_id = specified_ids.get(key) or (value if value not in used_ids else next(unused_ids))
            assignments[key] = name, class_id
            used_ids.add(class_id)
    return tuple(sorted(assignments.values(), key=lambda pair: pair[1]))


def _find_common_foreground_value(
    label_stats: Sequence[LabelStats], specified: SpecifiedClasses
) -> int | None:
    """Return one class id for binary masks that store their foreground differently, as 1, 255 or 65535."""
    values_by_case = [{*stats.class_voxel_counts} - {0} for stats in label_stats]
    values = set().union(*values_by_case)
    are_named = values <= {*specified.names} or not values.isdisjoint(specified.ids)
    # If palette index 0 is not black, the nonzero index need not be the foreground.
    has_nonblack_zero = any(stats.display_colours.get(0, 0) for stats in label_stats)
    if (
        len(values) > 1
        and values <= {*BINARY_FOREGROUND_VALUES}
        and max(map(len, values_by_case)) == 1
        and not are_named
        and not has_nonblack_zero
    ):
        return 255 if 255 in values else 1
    return None


def _should_identify_by_colour(label_stats: Sequence[LabelStats]) -> bool:
    """Return whether a colour has several palette indices, and colours are at least as consistent."""
    palettes = [
        {index: stats.display_colours.get(index, index) for index in stats.class_voxel_counts}
        for stats in label_stats
    ]
    entries = {entry for palette in palettes for entry in palette.items()}
    colours, indices = {colour for _, colour in entries}, {index for index, _ in entries}
    if len(entries) == len(colours) or any(len({*palette.values()}) < len(palette) for palette in palettes):
        return False
    # The most common value on a label's border is its background, which should be the same in every case.
    border_indices = [
        max(stats.border_voxel_counts, key=stats.border_voxel_counts.__getitem__) for stats in label_stats
    ]
    border_colours = [palette[index] for palette, index in zip(palettes, border_indices, strict=True)]
    is_consistent = max(Counter(border_colours).values()) >= max(Counter(border_indices).values())
    return len(colours) <= max(len(indices), MAX_CLASS_COLOURS) and is_consistent


def find_void_candidate(label_stats: Sequence[LabelStats], class_names: Mapping[int, str]) -> int | None:
    """Return a value that may mark unlabelled voxels: -1, or `VOID_VALUE` if all class ids are small."""
    values = {value for stats in label_stats for value in stats.class_voxel_counts}
    if {value for value in values if value < 0} == {-1} and 0 in values and -1 not in class_names:
        return -1
    class_ids = values - {VOID_VALUE}
    # This limit is a judgement. It separates ids that count from 0, with gaps, from grey levels that are
    # distributed over 0 to 255, where 255 is the last class.
    id_limit = min(VOID_VALUE // 2, 4 * len(class_ids) + 32)
    has_small_ids = len(class_ids) > 1 and min(class_ids) >= 0 and max(class_ids) < id_limit
    return VOID_VALUE if has_small_ids and VOID_VALUE in values and VOID_VALUE not in class_names else None


def has_void_pattern(label_stats: Sequence[LabelStats]) -> bool:
    """Return whether `VOID_VALUE` lies as no structure does: in outlines, in margins, or around scribbles."""
    # A palette's classes count up from 0, so a last entry with a colour of its own is reserved.
    if any(is_colour_class(stats.display_colours.get(VOID_VALUE, 0)) for stats in label_stats):
        return True
    counts = Counter[int]()
    margin_count = 0
    for stats in label_stats:
        counts.update(stats.class_voxel_counts)
        is_unlabelled = stats.class_voxel_counts.keys() == {VOID_VALUE}
        margin_count += (
            stats.class_voxel_counts[VOID_VALUE] if is_unlabelled else stats.void.margin_voxel_count
        )
    void_count, class_count = counts[VOID_VALUE], counts.total() - counts[VOID_VALUE] - counts[0]
    boundary_count = sum(stats.void.boundary_count for stats in label_stats)
    outlined_count = sum(stats.void.outlined_count for stats in label_stats)
    is_outline = outlined_count > MIN_VOID_PATTERN_FRACTION * boundary_count and void_count < class_count
    # Without any 0, the value that surrounds the classes may be the background.
    is_sparse = margin_count > MIN_VOID_PATTERN_FRACTION * void_count or 2 * void_count > counts.total()
    return is_outline or (is_sparse and counts[0] > 0)


def detect_background_class(
    label_stats: Sequence[LabelStats], class_names: Mapping[int, str], ignore_id: int | None
) -> tuple[int, str]:
    """Return the background's class id, and the text of a notice if an id other than 0 was inferred."""
    for class_id, name in class_names.items():
        if normalize_class_name(name) in BACKGROUND_NAMES:
            return class_id, ""
    if not label_stats or any(stats.has_structures or stats.class_names for stats in label_stats):
        return 0, ""
    voxel_counts: Counter[int] = Counter()
    border_voxels: Counter[int] = Counter()
    for stats in label_stats:
        voxel_counts.update(stats.class_voxel_counts)
        border_voxels.update(stats.border_voxel_counts)
    if ignore_id is not None:
        del voxel_counts[ignore_id], border_voxels[ignore_id]
    if not border_voxels:
        return 0, ""
    [(class_id, voxel_count)] = border_voxels.most_common(1)
    if (
        class_id
        and voxel_count >= MIN_BACKGROUND_BORDER_FRACTION * border_voxels.total()
        and border_voxels[0] < MAX_ZERO_BORDER_FRACTION * border_voxels.total()
    ):
        return class_id, f"the background is {format_class_id(class_id)}, which fills the labels' borders"
    if 0 in voxel_counts or 0 in class_names:
        return 0, ""
    # Padding a sample with 0 would add a class that no label has.
    [(class_id, _)] = voxel_counts.most_common(1)
    notice = f"no label contains 0, so the background is the most common class, {format_class_id(class_id)}"
    return class_id, notice
