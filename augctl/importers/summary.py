"""Describe a conversion: its structures, what was left out, and what needs the user's decision."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.reports import make_warning
from augctl.core.strings import format_count, format_keyword, format_list
from augctl.discovery.description import DESCRIPTION_FILE, load_description
from augctl.discovery.layouts.other_files import summarize_paths
from augctl.discovery.tree import CREDIT_FILE_PATTERN
from augctl.importers.classes import suggest_rules
from augctl.importers.model import MAX_LISTED_PATHS, Export, Source
from augctl.importers.plan import NO_REGION, NOT_ANNOTATED, Plan

MAX_LISTED_CLASSES = 60
MAX_CASE_WARNINGS = 20
OMISSION_TEXTS = {NOT_ANNOTATED: "that nobody annotated", NO_REGION: "whose annotations cover no pixel"}


def describe_input(source: Source, export: Export, plan: Plan) -> Iterator[Notice]:
    """Yield notices of everything in SOURCE that does not reach DATA."""
    unread = [
        path for path in source.files if path not in export.used_files and path.lower() != DESCRIPTION_FILE
    ]
    if unread := [path for path in unread if not CREDIT_FILE_PATTERN.fullmatch(path)]:
        yield Notice(f"files that are neither images nor annotations: {summarize_paths(unread)}")
    case_warnings = [
        f"{case.location}: {text}" for case, result in plan.rasterized for text in result.warnings
    ]
    yield from map(WarningNotice, case_warnings[:MAX_CASE_WARNINGS])
    if len(case_warnings) > MAX_CASE_WARNINGS:
        yield WarningNotice(
            f"and {format_count(len(case_warnings) - MAX_CASE_WARNINGS, 'more warning')} like these"
        )
    if shape_counts := Counter(shape for _, result in plan.rasterized for shape in result.skipped_shapes):
        counts = (
            f"{count:,} {shape}{'' if count == 1 else 'es' if shape.endswith('x') else 's'}"
            for shape, count in shape_counts.most_common()
        )
        locations = format_list(
            (case.location for case, result in plan.rasterized if result.skipped_shapes), 3
        )
        yield WarningNotice(
            f"not rasterized, as they are not regions: {format_list(counts, 8)}, in {locations}"
        )
    if empty := [
        f"{name} of {case.location}" for case, result in plan.rasterized for name in result.empty_names
    ]:
        yield WarningNotice(f"these cover no pixel of their image: {format_list(empty)}")
    if dropped := sorted(
        {name for _, result in plan.rasterized for name in result.structures} - plan.classes.keys()
    ):
        yield Notice(f"treated as background: {format_list(dropped, MAX_LISTED_CLASSES)}")
    for reason, omitted in group_by_key(plan.omitted, lambda item: item[1]).items():
        locations = format_list((case.location for case, _ in omitted), MAX_LISTED_PATHS)
        yield WarningNotice(
            f"left out {format_count(len(omitted), 'image')} {OMISSION_TEXTS[reason]}: {locations};"
            " if one shows nothing to label, name it with `negative_cases`"
        )


def describe_classes(export: Export, plan: Plan, case_ids: Sequence[str]) -> Iterator[Notice]:
    if not plan.has_labels:
        yield WarningNotice("the export has no annotations, so only images are converted")
    structure_counts = Counter(name for _, result in plan.rasterized for name in result.structures)
    members = group_by_key(plan.classes, plan.classes.__getitem__)
    for entry, names in list(members.items())[:MAX_LISTED_CLASSES]:
        counts = [case.voxel_counts[entry.id] for case in plan.cases if entry.id in case.voxel_counts]
        title = f"class {entry.id}, {entry.name}" if entry.name else f"class {entry.id}"
        text = f"{title}: {len(counts):,} of {format_count(len(plan.cases), 'case')}"
        origins = format_list((f"{name} ({structure_counts[name]:,})" for name in names), MAX_LISTED_CLASSES)
        is_renamed = entry.name and names != [entry.name]
        yield Notice(
            f"{text}, {format_count(sum(counts), 'voxel')}{f', from {origins}' if is_renamed else ''}"
        )
    if len(members) > MAX_LISTED_CLASSES:
        yield Notice(f"and {len(members) - MAX_LISTED_CLASSES:,} more classes")
    if overlapping := [
        case_id for case_id, case in zip(case_ids, plan.cases, strict=True) if case.has_overlap
    ]:
        yield Notice(f"structures overlap in {format_list(overlapping, 3)}, so each has a file of its own")

    unmerged_names = {names[0] for names in members.values() if len(names) == 1}
    unmerged = [unmerged_names & result.structures.keys() for _, result in plan.rasterized]
    if rules := [] if export.has_class_ids else list(suggest_rules(unmerged)):
        cause = "some names are alike and never occur in one case, but are separate classes"
        yield make_warning(cause, Remedy("if each set is one structure", options={"classes": rules}))
    # A treatment plan has only the structures that it needs, so one that is missing may well be in the image.
    for entry in [] if export.is_exhaustive else list(members)[:MAX_LISTED_CLASSES]:
        pairs = zip(case_ids, plan.cases, strict=True)
        if lacking := [
            case_id for case_id, case in pairs if entry.id not in case.classes and not case.is_negative
        ]:
            yield WarningNotice(
                f"{entry.name} is missing from {format_list(lacking)}, where it is written as"
                " background; if it has another name there, merge them with `classes`"
            )
    modalities = Counter(case.source.modalities[:1] for case in plan.cases)
    if len(modalities) > 1:
        options = " or ".join(
            format_keyword("series", word) for (word,) in modalities if word and word != "adc"
        )
        yield WarningNotice(
            "the cases have different modalities, which cannot share a channel; select one with"
            f" {options or '`series`'}, or combine them with `channels`"
        )


def describe_changed_ids(data_directory: Path, plan: Plan) -> Iterator[Notice]:
    """Warn of the classes that had other ids in DATA, as options and trained models refer to those."""
    with suppress(DataError):  # The commands that read DATA report an invalid description.
        earlier_ids = {name: key for key, name in load_description(data_directory, None).classes.items()}
        changes = [
            f"{entry.name} from {earlier_ids[entry.name]} to {entry.id}"
            for entry in plan.output_classes
            if earlier_ids.get(entry.name, entry.id) != entry.id
        ]
        if changes:
            yield WarningNotice(
                f"class ids change: {format_list(changes)}; to fix their order, list them with `classes`"
            )
