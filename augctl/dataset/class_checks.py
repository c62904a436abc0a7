"""Check the classes of the labels against the whole dataset."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from augctl.analysis import class_roles, label_values
from augctl.analysis.label_stats import VOID_VALUE
from augctl.core.class_ids import format_class_id, format_class_ids, get_class_key
from augctl.core.notices import Notice
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list, split_words
from augctl.dataset.alignment_checks import OVERRIDE
from augctl.dataset.analysis import DatasetAnalysis
from augctl.dataset.case_patterns import find_case_patterns, make_skip_entry
from augctl.dataset.class_map import map_class_names
from augctl.dataset.inventory import Inventory
from augctl.dataset.similar_classes import select_similar_classes
from augctl.discovery.description import match_pattern, to_class_value
from augctl.discovery.merged_labels import get_file_map
from augctl.discovery.model import TRAIN, CaseFiles
from augctl.io.labels import EXPORT_REMEDY
from augctl.io.structures import MIN_INVERTED_BORDER_FRACTION

# A lesion has no file where it is absent if at least this fraction of the cases lack the file. The value is a
# judgement: a smaller fraction may as well have been lost.
MIN_ABSENT_FRACTION = 0.25
# A structure is lesion-like if the standard deviation of its log voxel count exceeds this, in at least that
# many cases. Organs measured 0.11 to 0.31 (hippocampus, kidney), and tumours 0.47 to 2.0 (glioma, sarcoma,
# kidney tumour).
MIN_LESION_LOG_SIZE_STD, MIN_MEASURED_CASES = 0.7, 3
# Objects that cover more of the border indicate tiles, where one may cover all of it. It is a judgement.
MAX_OBJECT_BORDER_FRACTION = 0.6


def check_classes(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem | Notice]:
    yield from _check_jpeg_classes(inventory, analysis)
    yield from _check_graded_labels(inventory, analysis)
    yield from _check_inverted_masks(inventory, analysis)
    yield from _check_void_value(inventory, analysis)
    case_stats = {case_id: case.stats for case_id, case in analysis.cases.items()}
    groups = [
        ids for group in analysis.labels.similar_groups if (ids := select_similar_classes(group, case_stats))
    ]
    yield from _check_similar_classes(inventory, analysis, groups)
    yield from _check_missing_structures(
        inventory, analysis, {class_id for ids in groups for class_id in ids}
    )


def list_resolved_entries(inventory: Inventory, analysis: DatasetAnalysis) -> dict[str, Any]:
    """Return the entries that OUT needs, because its samples distort the evidence or are already mapped."""
    description, labels = inventory.discovery.description, analysis.labels
    entries: dict[str, Any] = {}
    is_void_named = VOID_VALUE in inventory.discovery.class_names
    if VOID_VALUE in class_roles.find_ignored_class_ids(labels.class_names) and not is_void_named:
        entries["ignore"] = VOID_VALUE
    if missing_names := list(_find_missing_structures(inventory)):
        entries["optional_structures"] = missing_names
    file_map = get_file_map(inventory.discovery)
    if description.classes and description.class_map:
        names = {class_id: name for class_id, name in description.classes.items() if name not in file_map}
        names = map_class_names(names, dict(labels.options.class_map))
        entries["classes"] = {format_class_id(class_id): name for class_id, name in names.items()} or None
    if file_map:  # A pattern may match no file in OUT, whose manifest has the role of each remaining one.
        entries |= dict.fromkeys(("images", "labels", "masks"))
    return entries


def _make_classes_entry(inventory: Inventory, class_ids: Collection[int]) -> dict[str, Any]:
    """Return the entry `classes`, with a placeholder name for each of `class_ids` that has none."""
    names = {
        format_class_id(class_id): f"class_{format_class_id(class_id).lstrip('#')}"
        if class_id
        else "background"
        for class_id in class_ids
        if class_id not in inventory.discovery.class_names
    }
    return inventory.discovery.description.extend_entry("classes", names)


def _check_jpeg_classes(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem]:
    """JPEG alters colours and blurs them together, so the user must confirm more than two classes."""
    class_ids, paths = analysis.labels.options.class_values, analysis.labels.lossy_paths
    if paths and len(class_ids) > 2 and {*class_ids} - {0, *inventory.discovery.class_names}:
        cause = (
            "a JPEG mask must be black and white unless its classes are named, but these have"
            f" {format_class_ids(class_ids)}"
        )
        remedies = (
            Remedy("if those are all the classes", _make_classes_entry(inventory, class_ids)),
            EXPORT_REMEDY,
        )
        yield Problem(tuple(paths[:2]), cause, ProblemType.AMBIGUOUS_CLASSES, remedies)


def _check_graded_labels(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem]:
    graded = analysis.labels.graded
    labelled_count = sum(len(stats.class_voxel_counts) > 1 for stats in analysis.labels.stats.values())
    values = sorted({value for stats in graded.values() for value in stats.class_voxel_counts})
    if 2 * len(graded) > labelled_count and {*values} - {0, *inventory.discovery.class_names}:
        cause = f"the values {format_class_ids(values)} rise towards each object, as in a soft label"
        remedies = (
            Remedy("if it is a mean of raters, to binarize it", {"threshold": math.ceil(values[-1] / 2)}),
            Remedy("if each value is a class", _make_classes_entry(inventory, values)),
        )
        yield Problem(tuple(graded)[:2], cause, ProblemType.AMBIGUOUS_CLASSES, remedies)


def _check_inverted_masks(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem]:
    """In binary masks whose objects lie inside the image, one value fills every border."""
    labels = analysis.labels
    class_ids = {class_id for stats in labels.stats.values() for class_id in stats.class_voxel_counts}
    if len(class_ids) != 2 or 0 not in class_ids or not inventory.discovery.description.check_alignment:
        return
    fractions = {
        case_id: 1 - stats.border_voxel_counts.get(0, 0) / sum(stats.border_voxel_counts.values())
        for case_id, stats in labels.stats.items()
        if not stats.has_structures and len(stats.class_voxel_counts) == 2
    }
    light_ids = [
        case_id for case_id, fraction in fractions.items() if fraction > MIN_INVERTED_BORDER_FRACTION
    ]
    dark_count = sum(fraction < 1 - MIN_INVERTED_BORDER_FRACTION for fraction in fractions.values())
    mixed_count = sum(
        MAX_OBJECT_BORDER_FRACTION < fraction <= MIN_INVERTED_BORDER_FRACTION
        for fraction in fractions.values()
    )
    if light_ids and dark_count and mixed_count <= len(light_ids) / 4:
        # A mask of the foreground value alone is then an inverted empty one.
        light_ids += [case_id for case_id, stats in labels.stats.items() if 0 not in stats.class_voxel_counts]
        cause = (
            f"{format_class_id(max(class_ids))} surrounds the objects of {format_list(light_ids, 3)},"
            f" but 0 surrounds those of {format_count(dark_count, 'other case')}"
        )
        patterns = find_case_patterns({*light_ids}, inventory.cases)
        remedies = (
            Remedy(
                "if those masks are inverted",
                inventory.discovery.description.extend_entry("inverted_cases", patterns),
            ),
            OVERRIDE,
        )
        yield Problem(("",), cause, ProblemType.AMBIGUOUS_CLASSES, remedies)


def _list_label_paths(inventory: Inventory, analysis: DatasetAnalysis, class_id: int) -> list[str]:
    stats = analysis.labels.stats
    cases = (
        case for case in inventory.cases if case.id in stats and class_id in stats[case.id].class_voxel_counts
    )
    return [case.label for case in cases if case.label]


def _check_void_value(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem]:
    description, labels = inventory.discovery.description, analysis.labels
    stats = list(labels.stats.values())
    if description.ignore is not None or class_roles.find_ignored_class_ids(labels.class_names):
        return
    names = labels.options.structure_names
    names |= {value: name for label in stats for value, name in label.header_names.items()}
    void_id = label_values.find_void_candidate(stats, names | labels.class_names)
    if void_id != VOID_VALUE or description.background == VOID_VALUE:
        return
    class_ids = sorted({value for label in stats for value in label.class_voxel_counts} - {VOID_VALUE})
    cause = f"{VOID_VALUE} beside the values {format_class_ids(class_ids)} may be a class, or mean unlabelled"
    reading = "the background" if labels.background == VOID_VALUE else "a class"
    remedies = (
        Remedy(f"if it is {reading}", {"ignore": False}),
        Remedy("if it marks unlabelled voxels", {"ignore": VOID_VALUE}),
    )
    paths = _list_label_paths(inventory, analysis, VOID_VALUE)
    yield Problem(tuple(paths[:1]), cause, ProblemType.AMBIGUOUS_CLASSES, remedies)


def _check_similar_classes(
    inventory: Inventory, analysis: DatasetAnalysis, groups: list[list[int]]
) -> Iterator[Problem]:
    names = analysis.labels.options.structure_names
    class_map = {
        names.get(class_id, format_class_id(class_id)): names.get(target_id, to_class_value(target_id))
        for target_id, *class_ids in groups
        for class_id in class_ids
    }
    all_ids = [class_id for group in groups for class_id in group]
    if names:
        distinct = inventory.discovery.description.extend_entry(
            "optional_structures", [names[class_id] for class_id in all_ids]
        )
        condition = "if they are different classes, and each is absent where it has no file"
    else:
        distinct, condition = _make_classes_entry(inventory, all_ids), "if they are different classes"
    remedies = (
        Remedy("if they are one class", inventory.discovery.description.extend_entry("class_map", class_map)),
        Remedy(condition, distinct),
    )
    for group in groups:
        paths = [_list_label_paths(inventory, analysis, class_id) for class_id in group]
        texts = (
            f"{names.get(class_id, format_class_id(class_id))} ({format_count(len(class_paths), 'case')})"
            for class_id, class_paths in zip(group, paths, strict=True)
        )
        cause = (
            f"the classes {format_list(texts)} look alike in the images, no case has more than one, and only"
            f" {'their file names differ' if names else 'their values differ slightly'}"
        )
        yield Problem(tuple(paths[-1][:1]), cause, ProblemType.AMBIGUOUS_CLASSES, remedies)


def _find_missing_structures(inventory: Inventory) -> dict[str, list[CaseFiles]]:
    """Return, by a structure's name, the labelled cases that have no file for any spelling of it."""
    missing: dict[str, list[CaseFiles]] = defaultdict(list)
    for case in inventory.cases:
        if names := [label.name for label in case.labels if label.name and not label.paths]:
            present_keys = {get_class_key(label.name) for label in case.labels if label.paths}
            for name in names:
                if present_keys and get_class_key(name) not in present_keys:
                    missing[name].append(case)
    return missing


def _is_lesion_like(name: str, class_id: int | None, analysis: DatasetAnalysis) -> bool:
    counts = (label.class_voxel_counts for label in analysis.labels.stats.values())
    sizes = [case_counts[class_id] for case_counts in counts if class_id in case_counts]
    varies = len(sizes) >= MIN_MEASURED_CASES and np.log(sizes).std() > MIN_LESION_LOG_SIZE_STD
    return bool(varies) or any(map(class_roles.LESION_PATTERN.search, split_words(name)))


def _check_missing_structures(
    inventory: Inventory, analysis: DatasetAnalysis, questioned_ids: Collection[int]
) -> Iterator[Problem]:
    """A missing file may mean that the structure is absent, or that nobody labelled it."""
    patterns, stats = inventory.discovery.description.optional_structures, analysis.labels.stats
    ids_by_key = {
        get_class_key(name): value for name, value in analysis.labels.options.structure_class_ids or ()
    }
    empty_names = {
        name for label in stats.values() for name, values in label.stored_values.items() if not values
    }
    unexplained = {}
    for name, cases in _find_missing_structures(inventory).items():
        class_id = ids_by_key.get(get_class_key(name))
        is_often_absent = len(cases) >= MIN_ABSENT_FRACTION * len(stats) and name not in empty_names
        # Further findings are numbered, as in `other1`, and most cases have none.
        is_enumerated = (
            name[-1].isdigit()
            and 2 * len(cases) > len(stats)
            and not class_roles.infer_roles_from_names({0: name}, [0])[0]
        )
        if not (
            class_id in questioned_ids
            or any(match_pattern(pattern, name) for pattern in patterns)
            or (is_often_absent and (is_enumerated or _is_lesion_like(name, class_id, analysis)))
        ):
            unexplained[name] = [case.id for case in cases]
    if not unexplained:
        return
    case_ids = list(dict.fromkeys(case_id for ids in unexplained.values() for case_id in ids))
    absent = inventory.discovery.description.extend_entry("optional_structures", list(unexplained))
    remedies = [Remedy("if a structure without a file is absent from the image", absent)]
    if {case.id for case in inventory.cases if case.split == TRAIN} - {*case_ids}:
        skipped = make_skip_entry(case_ids, inventory)
        remedies.append(Remedy("if it was not labelled, to leave out those cases", skipped))
    if all(
        any(label.paths and label.name not in unexplained for label in case.labels)
        for case in inventory.cases
        if case.labels
    ):
        dropped = inventory.discovery.description.extend_entry(
            "class_map", dict.fromkeys(unexplained, "background")
        )
        remedies.append(Remedy("to leave out the structure in every case", dropped))
    for name, ids in unexplained.items():
        evidence = ", although other cases have an empty one" if name in empty_names else ""
        cause = f"{name} has no file in {format_list(ids, 3)}{evidence}, so it would become background there"
        yield Problem(("",), cause, ProblemType.MISSING_STRUCTURE, tuple(remedies))
