"""Decide which cases are converted, and with which classes, from their rasterized structures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from augctl.core.errors import DataError, UsageError
from augctl.core.grid import Shape
from augctl.core.grouping import group_by_key
from augctl.core.strings import format_keyword, format_list
from augctl.importers.classes import ClassRules, OutputClass, assign_classes
from augctl.importers.model import Export, Source, SourceCase, make_exclusion_remedy
from augctl.importers.runs import count_shared_voxels, count_voxels, merge_runs, pack_runs, unpack_runs
from augctl.importers.source import match_case
from augctl.importers.tasks import RasterizedCase, map_cases, rasterize_case

MAX_LISTED_ERRORS = 50
# The reasons for which a case is left out.
NOT_ANNOTATED, NO_REGION = "no annotation", "no region"


@dataclass(frozen=True)
class PlannedCase:
    source: SourceCase
    shape: Shape
    classes: dict[int, bytes]  # the packed runs by class id
    voxel_counts: dict[int, int]
    has_overlap: bool
    is_negative: bool  # whether the user said that it has nothing to label


@dataclass(frozen=True)
class Plan:
    cases: list[PlannedCase]
    classes: dict[str, OutputClass]  # by the name of each structure, in the order of their ids
    has_labels: bool
    omitted: list[tuple[SourceCase, str]] = field(default_factory=list)  # each with the reason
    rasterized: list[tuple[SourceCase, RasterizedCase]] = field(default_factory=list)

    @property
    def output_classes(self) -> list[OutputClass]:
        return list(dict.fromkeys(self.classes.values()))

    @property
    def has_overlaps(self) -> bool:
        return any(case.has_overlap for case in self.cases)


def truncate_causes(causes: Sequence[str]) -> list[str]:
    """Return the first `MAX_LISTED_ERRORS` causes, and a line with the count of any others."""
    omitted_count = len(causes) - MAX_LISTED_ERRORS
    return [*causes[:MAX_LISTED_ERRORS], *([f"and {omitted_count:,} more"] if omitted_count > 0 else [])]


def raise_case_errors(errors: Sequence[tuple[SourceCase, str]]) -> None:
    if errors:
        causes = truncate_causes(list(dict.fromkeys(error for _, error in errors)))
        raise DataError(
            *causes, remedies=[make_exclusion_remedy(case.selector or case.path for case, _ in errors)]
        )


def make_plan(source: Source, export: Export, rules: ClassRules, negative_patterns: Sequence[str]) -> Plan:
    negative_keys = set()
    for pattern in negative_patterns:
        if not (keys := {case.key for case in export.cases if match_case(pattern, case)}):
            raise UsageError(f"{format_keyword('negative_cases', pattern)} matches no image in {source.root}")
        negative_keys |= keys
    has_labels = bool(negative_keys or export.unpaired) or any(case.has_annotation for case in export.cases)
    used = group_by_key(
        export.cases, lambda case: not has_labels or case.has_annotation or case.key in negative_keys
    )
    results = map_cases(
        source.pool, partial(rasterize_case, source.root), used[True], used[True], RasterizedCase, "labels"
    )
    rasterized = list(zip(used[True], results, strict=True))
    raise_case_errors([(case, result.error) for case, result in rasterized if result.error])
    channel_sets = group_by_key(used[True], lambda case: case.channel_names)
    if len(channel_sets) > 1:
        examples = (
            f"{cases[0].location} has {format_list(names) or 'one'}" for names, cases in channel_sets.items()
        )
        raise DataError(
            f"{source.root}: the cases differ in their channels: {'; '.join(examples)}; select some"
            " with `images`"
        )

    classes = assign_classes([(case, result.structures) for case, result in rasterized], rules, export)
    plan = Plan([], classes, has_labels, [(case, NOT_ANNOTATED) for case in used[False]], rasterized)
    for case, result in rasterized:
        names_by_id = group_by_key(result.structures.keys() & classes.keys(), lambda name: classes[name].id)
        masks = {
            class_id: merge_runs(unpack_runs(result.structures[name]) for name in names)
            for class_id, names in sorted(names_by_id.items())
        }
        # If only dropped structures were outlined, the kept ones are absent only where all that show are
        # outlined.
        is_known_empty = result.is_complete or (export.is_exhaustive and result.structures)
        if masks or is_known_empty or case.key in negative_keys or not has_labels:
            plan.cases.append(
                PlannedCase(
                    case,
                    result.shape,
                    {class_id: pack_runs(runs) for class_id, runs in masks.items()},
                    {class_id: count_voxels(runs) for class_id, runs in masks.items()},
                    count_shared_voxels(masks.values()) > 0,
                    not masks and case.key in negative_keys,
                )
            )
        else:
            plan.omitted.append((case, NO_REGION))
    return plan
