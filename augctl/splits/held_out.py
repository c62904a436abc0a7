"""Assign each case to a split. A case is used for training only if the evidence is unambiguous."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from itertools import islice
from typing import NamedTuple

from augctl.core import sample_names
from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.reports import make_warning
from augctl.core.strings import format_count, format_list
from augctl.discovery.description import match_pattern
from augctl.discovery.layouts import names
from augctl.discovery.layouts.names import TRAINVAL
from augctl.discovery.model import TEST, TRAIN, VAL, CaseFiles, Discovery, Split
from augctl.splits.case_tables import CaseTable, get_column_name
from augctl.splits.columns import HELD_OUT_WORD, UNKNOWN_SPLIT, normalize_heading
from augctl.splits.statements import SplitStatements, find_test_cases

MAX_WARNINGS = 20


class _SplitEvidence:
    """The evidence for the split of each case, by case id. Each reason is a phrase for a notice."""

    def __init__(self) -> None:
        self.training: set[str] = set()
        self.held_out: dict[str, tuple[Split, str]] = {}
        # The next two have a reason, and a `training` pattern that selects the case.
        # Only the description overrides an unknown split.
        self.unknown: dict[str, tuple[str, str]] = {}
        # Any evidence that the case is for training overrides an unspecified split.
        self.unspecified: dict[str, tuple[str, str]] = {}

    def add_held_out(self, case_id: str, split: Split, reason: str) -> None:
        """Record that a case is held out. TEST takes precedence over VAL."""
        if case_id not in self.held_out or (self.held_out[case_id][0], split) == (VAL, TEST):
            self.held_out[case_id] = split, reason


class SplitAssignment(NamedTuple):
    cases: list[CaseFiles]
    held_out_images: list[str]  # the unpaired files that the description holds out
    notices: list[Notice]


def assign_splits(
    discovery: Discovery,
    statements: SplitStatements,
    other_tables: Sequence[CaseTable],
    recorded_splits: Mapping[str, Split],
) -> SplitAssignment:
    """Return the cases with their splits. A case whose split is ambiguous is held out for testing.

    `recorded_splits` has the splits in DATA's own manifest, by the path of each case's first image.
    """
    evidence = _SplitEvidence()
    _add_path_evidence(discovery.cases, evidence)
    _add_document_evidence(discovery.cases, statements, evidence)
    for case in discovery.cases:
        if (split := recorded_splits.get(case.images[0])) == TRAIN:
            evidence.training.add(case.id)
        elif split:  # The layout of an earlier run's output may not show the split.
            evidence.held_out[case.id] = split, "listed in manifest.jsonl"
    for table in other_tables:
        if table.implied_split == UNKNOWN_SPLIT and any(
            used.file is table.file for used in statements.tables
        ):
            reason = f"{table.path} lists them under '{table.table.keys[-1]}'"
            evidence.unspecified |= {case_id: (reason, "*") for ids in table.case_ids for case_id in ids}
    tables = [*statements.tables, *other_tables]
    held_out_images, notices = _apply_description(discovery, tables, evidence, bool(recorded_splits))

    unspecified = evidence.unspecified.items()
    ambiguities = {case_id: value for case_id, value in unspecified if case_id not in evidence.training}
    ambiguities |= evidence.unknown
    held_out_by_reason: dict[str, list[str]] = defaultdict(list)
    ids_by_ambiguity, cases = defaultdict(list), []
    for case in discovery.cases:
        ambiguity = ambiguities.get(case.id)
        # A sample that a list omits is excluded only if its original is, through the lineage.
        is_sample = sample_names.parse_ancestry(case.id).original != case.id
        if case.id in evidence.held_out:
            split, reason = evidence.held_out[case.id]
            held_out_by_reason[reason] += [case.id] if case.split == TRAIN else []
            if case.split != TEST or reason == "by the description":
                case = replace(case, split=split)
        elif case.split == TRAIN and ambiguity and not (is_sample and ambiguity[1] == "*"):
            ids_by_ambiguity[ambiguity].append(case.id)
            case = replace(case, split=TEST)
        cases.append(case)
    ambiguous_ids = set().union(*ids_by_ambiguity.values())
    warnings = []
    for (reason, pattern), ids in islice(ids_by_ambiguity.items(), MAX_WARNINGS):
        # A pattern such as `*` may also select cases that are ambiguous for another reason.
        is_exact = _select_by_pattern(pattern, discovery.cases, tables) & ambiguous_ids == {*ids}
        remedy = Remedy("if they are for training", {"training": pattern if is_exact else ids})
        warnings.append(
            make_warning(f"{format_list(ids, 3)} will not be trained on, because {reason}", remedy)
        )
    if warnings and not any(case.split == TRAIN for case in cases):
        error = DataError(*map(str, warnings), f"{discovery.root}: no case is known to be for training")
        error.remedies = tuple(warning.remedy for warning in warnings)  # The lines include them.
        raise error
    notices += [
        Notice(f"held out {format_count(len(ids), 'case')} {reason}")
        for reason, ids in held_out_by_reason.items()
        if ids
    ]
    return SplitAssignment(cases, held_out_images, [*notices, *warnings])


def _add_path_evidence(cases: Sequence[CaseFiles], evidence: _SplitEvidence) -> None:
    """Update `evidence` from the split names in the cases' file and directory names."""
    name_splits = {case.id: names.infer_split_from_name(names.get_stem(case.images[0])) for case in cases}
    held_out = {case_id: split for case_id, split in name_splits.items() if split and split != TRAIN}
    if len(held_out) < len(cases) and all(case.split == TRAIN for case in cases):
        evidence.held_out |= {case_id: (split, "by their names") for case_id, split in held_out.items()}

    directories = {case.id: case.images[0].split("/")[:-1] for case in cases if case.split == TRAIN}
    for case_id, parts in directories.items():
        if part := next((part for part in parts if HELD_OUT_WORD.search(normalize_heading(part))), None):
            evidence.unspecified[case_id] = f"they are in {part}/", part
    if len(evidence.unspecified) == len(directories):  # The word is part of the dataset's name.
        evidence.unspecified.clear()
    training_directories = {}  # by the path of their parent
    for case_id, parts in directories.items():
        for depth, part in enumerate(parts):
            if names.infer_split_from_name(part) == TRAIN:
                evidence.training.add(case_id)
                training_directories[tuple(parts[:depth])] = part
    for case_id, parts in directories.items() if training_directories else ():
        for depth in range(len(parts) + 1):
            if sibling := training_directories.get(tuple(parts[:depth])):
                location = "/".join(parts[: depth + 1])
                reason = f"they are {f'in {parts[depth]}/, ' if parts[depth:] else ''}next to {sibling}/"
                evidence.unspecified[case_id] = reason, f"{location}/*" if location else "*"


def _add_document_evidence(
    cases: Sequence[CaseFiles], statements: SplitStatements, evidence: _SplitEvidence
) -> None:
    """Update `evidence` from the split fields and fold sets of the documents."""
    training_paths = []
    for split_field in statements.non_fold_fields:
        table, column = split_field
        cells = table.get_cells(table.key_column if column is None else column)
        for ids, split, cell in zip(table.case_ids, table.get_splits(column), cells, strict=True):
            for case_id in ids if split else ():
                if split in (TRAIN, TRAINVAL):
                    evidence.training.add(case_id)
                    training_paths.append(table.path)
                elif split == UNKNOWN_SPLIT and column is not None:
                    reason = f"{table.describe_column(column)} has the unknown split '{cell}'"
                    evidence.unknown[case_id] = reason, f"{get_column_name(table.headings, column)}={cell}"
                else:
                    evidence.add_held_out(case_id, VAL if split == VAL else TEST, f"listed in {table.path}")
    for fold_set in statements.fold_sets:
        for case_id in find_test_cases(fold_set.splits) if fold_set.splits else ():
            evidence.add_held_out(case_id, TEST, f"listed in {fold_set.name}")
        listed_ids = (ids for fold in fold_set.splits for ids in fold.values())
        evidence.training.update(fold_set.indices, *listed_ids)
        # splits_final.json has no `paths`. A case that it omits is in no fold, so it need not be held out.
        training_paths += fold_set.paths
    if training_paths:
        ambiguity = f"{training_paths[0]} lists other cases for training, but not these", "*"
        evidence.unspecified = {case.id: ambiguity for case in cases} | evidence.unspecified


def _apply_description(
    discovery: Discovery, tables: Sequence[CaseTable], evidence: _SplitEvidence, is_output: bool
) -> tuple[list[str], list[Notice]]:
    """Update `evidence` from the description's `training` and `held_out` patterns.

    Return the unpaired files that `held_out` matches, and any warnings.
    """
    description = discovery.description
    held_out_images: list[str] = []
    notices: list[Notice] = []
    for key, patterns in (("training", description.training), ("held_out", description.held_out)):
        for pattern in patterns:
            ids = _select_by_pattern(pattern, discovery.cases, tables)
            paths = (path for problem in discovery.unpaired for path in problem.paths)
            unpaired = [path for path in paths if key == "held_out" and match_path(pattern, path)]
            if not (ids or unpaired):
                examples = format_list((case.id for case in discovery.cases), 3)
                message = f"{key}: '{pattern}' matches no case of {discovery.root}, which has {examples}"
                if not is_output:  # An output may have been written without its held-out cases.
                    raise UsageError(message)
                notices.append(WarningNotice(message))
            split = VAL if names.infer_split_from_name(pattern.rpartition("=")[2]) == VAL else TEST
            for case_id in ids:
                # A held-out original's samples are excluded through the lineage, and never validated on.
                original = sample_names.parse_ancestry(case_id).original
                if key == "held_out" and (original == case_id or original not in ids):
                    evidence.held_out[case_id] = split, "by the description"
                evidence.training.add(case_id)
                evidence.unknown.pop(case_id, None)
            held_out_images += unpaired
    return held_out_images, notices


def list_selectors(path: str, *other_names: str) -> list[str]:
    """Return the texts by which a pattern selects the file at `path`."""
    texts = (*other_names, path, names.get_stem(path), *path.split("/")[:-1])
    return list(map(sample_names.strip_tags, texts))


def match_path(pattern: str, path: str, *other_names: str) -> bool:
    return match_pattern(pattern, *list_selectors(path, *other_names))


def select_case_ids(pattern: str, cases: Sequence[CaseFiles]) -> set[str]:
    """Return the ids of the cases that `pattern` matches by name, directory or path, ignoring sample tags."""
    return {case.id for case in cases if match_path(pattern, case.images[0], case.id)}


def _select_by_pattern(pattern: str, cases: Sequence[CaseFiles], tables: Sequence[CaseTable]) -> set[str]:
    return select_case_ids(pattern, cases) or set(_select_by_cell(pattern, tables))


def _select_by_cell(pattern: str, tables: Sequence[CaseTable]) -> Iterator[str]:
    """Yield the case ids of the rows that match `pattern`: HEADING=VALUE, or a split or fold value."""
    for table in tables:
        for column in range(len(table.headings)):
            is_split = table.roles.get(column) in ("split", "fold")
            for ids, cell in zip(table.case_ids, table.get_cells(column), strict=True):
                bare_values = [cell] if is_split else []
                if match_pattern(pattern, f"{get_column_name(table.headings, column)}={cell}", *bare_values):
                    yield from ids
