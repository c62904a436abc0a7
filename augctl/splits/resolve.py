"""Assign splits and patients to the discovered cases, from all the evidence in DATA."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from pathlib import Path
from typing import NamedTuple

from augctl.core.errors import DataError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.reports import merge_errors
from augctl.core.sample_names import parse_ancestry
from augctl.core.strings import format_list
from augctl.discovery.model import TEST, TRAIN, VAL, CaseFiles, Discovery, Split
from augctl.discovery.tree import FileTree
from augctl.io.text import read_bytes
from augctl.splits import table_groups
from augctl.splits.case_index import CaseIndex, MatchLevel
from augctl.splits.documents import (
    DocumentScan,
    is_split_document,
    make_ignore_remedy,
    scan_documents,
    select_documents,
)
from augctl.splits.folds import read_splits
from augctl.splits.held_out import assign_splits
from augctl.splits.lineage import match_patient
from augctl.splits.patients import assign_patients
from augctl.splits.statements import FoldSet, SplitStatements, collect_statements


class ResolvedSplits(NamedTuple):
    cases: Sequence[CaseFiles]  # with their splits and patients
    statements: SplitStatements  # The folds of `splits_path` come first.
    held_out_images: list[str]  # the unpaired files that the description holds out
    # Maps each held-out case that is in a table but not in DATA to a case of the same patient.
    absent_held_out: Mapping[str, str]
    notices: list[Notice]


def resolve_splits(
    discovery: Discovery, tree: FileTree, splits_path: Path | None, recorded_splits: Mapping[str, Split]
) -> ResolvedSplits:
    """Return the cases with their splits and patients, or raise DataError if those are ambiguous.

    `splits_path` is the user's fold file. `recorded_splits` is as in `assign_splits`.
    """
    scan, index = _scan_dataset(discovery, tree, splits_path)
    statements = collect_statements(scan.tables, discovery.cases)
    if splits_path:
        user_folds = _read_fold_file(splits_path, index)
        statements = replace(statements, fold_sets=[user_folds, *statements.fold_sets])
    notices, errors = _report_unused(discovery, scan)
    if errors := [*scan.errors, *errors]:
        raise merge_errors(
            [
                DataError(*(f"{discovery.root}/{cause}" for cause in error.causes), remedies=error.remedies)
                for error in errors
            ]
        )
    notices += () if recorded_splits else _report_unknown_names(discovery, statements)
    assignment = assign_splits(discovery, statements, scan.unused_tables, recorded_splits)
    notices = [*dict.fromkeys(scan.notices), *notices, *assignment.notices]

    trusts_table = "patient" in discovery.description.columns.values()
    cases, errors = assign_patients(
        assignment.cases, table_groups.read_group_links(scan.tables), trusts_table
    )
    cases_by_id = {case.id: case for case in cases}
    errors += table_groups.find_unused_identifiers([*scan.tables, *scan.unused_tables], cases_by_id)
    # A `patient` expression or a manifest overrides all other evidence, so nothing is ambiguous.
    if errors and not (discovery.description.patient or recorded_splits):
        raise merge_errors([error.add_context(discovery.root) for error in errors])
    absent_held_out = {}
    if not discovery.description.patient:
        notices += _report_missing_patients(discovery, scan, cases)
        absent_held_out = table_groups.find_absent_held_out(statements)
    return ResolvedSplits(cases, statements, assignment.held_out_images, absent_held_out, notices)


def _scan_dataset(
    discovery: Discovery, tree: FileTree, splits_path: Path | None
) -> tuple[DocumentScan, CaseIndex]:
    """Match the documents in DATA to the cases.

    One table may split the patients that another defines, so the scan is repeated if a table has groups.
    """
    description, cases = discovery.description, discovery.cases
    paths = [
        path
        for path in select_documents(tree.files, description)
        if not ("/" in path and path in discovery.rewritten_paths)
        and not (splits_path and (tree.root / path).resolve() == splits_path.resolve())
    ]
    index = CaseIndex(cases)
    if paths or splits_path:
        patient_names = {
            case.id: [case.patient, description.patient and match_patient(description.patient, case.id, case)]
            for case in assign_patients(cases, {}).cases
        }
        index.add_patient_names({case_id: filter(None, names) for case_id, names in patient_names.items()})

    def scan_paths() -> DocumentScan:
        return scan_documents(
            paths, lambda path: read_bytes(tree.root / path), index, description, discovery.pairs_table
        )

    scan = scan_paths()
    if links := table_groups.read_group_links(scan.tables):
        index.add_patient_names({case_id: [link.name for link in links[case_id]] for case_id in links})
        scan = scan_paths()
    return scan, index


def _read_fold_file(path: Path, index: CaseIndex) -> FoldSet:
    """Read folds and resolve their names to case ids.

    Unmatched names are kept. They may be originals that an earlier run omitted from DATA.
    """
    known_ids = {name for case in index.cases for name in (case.id, parse_ancestry(case.id).original)}

    def resolve_name(name: str) -> list[str]:
        match = None if name in known_ids or parse_ancestry(name).original != name else index.find_cases(name)
        return [case.id for case in match.cases] if match else [name]

    splits = [
        {key: [case_id for name in names for case_id in resolve_name(name)] for key, names in fold.items()}
        for fold in read_splits(path)
    ]
    return FoldSet(str(path), (), splits)


def _report_unused(discovery: Discovery, scan: DocumentScan) -> tuple[list[Notice], list[DataError]]:
    """Return a notice of the unused tables, and an error for each whose file name suggests a split."""
    used_paths = {table.path for table in scan.tables}
    unused_paths = dict.fromkeys(
        table.path
        for table in scan.unused_tables
        if table.path not in used_paths | discovery.rewritten_paths
        and any(match and match.level != MatchLevel.NUMBER for match in table.matches)
    )
    reason = "no column of splits, folds or patients"
    errors = [
        DataError(
            f"{path}: it refers to cases, but has {reason}, such as one with the heading 'split'",
            remedies=[make_ignore_remedy(path)],
        )
        for path in filter(is_split_document, unused_paths)
    ]
    notice = Notice(f"not used, because it refers to cases but has {reason}: {format_list(unused_paths, 3)}")
    return [notice] if unused_paths else [], errors


def _report_unknown_names(discovery: Discovery, statements: SplitStatements) -> Iterator[Notice]:
    """Warn of held-out names that match no case, because a misspelled case would be trained on."""
    unmatched_cells = defaultdict(list)
    for table, column in statements.non_fold_fields:
        if table.path in discovery.rewritten_paths:
            continue
        rows = zip(table.case_ids, table.get_splits(column), table.get_cells(table.key_column), strict=True)
        for ids, split, cell in rows:
            if split in (VAL, TEST) and cell and not ids:
                unmatched_cells[table.path].append(cell)
    for path, cells in unmatched_cells.items():
        listing = format_list(dict.fromkeys(cells), 3)
        yield WarningNotice(f"{path} holds out {listing}, which DATA does not contain; check their spelling")


def _report_missing_patients(
    discovery: Discovery, scan: DocumentScan, cases: Sequence[CaseFiles]
) -> list[Notice]:
    paths = [table.path for table in scan.tables if table.get_columns("patient")]
    ungrouped_ids = [
        case.id
        for case in cases
        if case.split == TRAIN and not case.patient and parse_ancestry(case.id).original == case.id
    ]
    if not (paths and ungrouped_ids):
        return []
    if discovery.pairs_table and discovery.pairs_table.path in paths:
        path = discovery.root / discovery.pairs_table.path
        raise DataError(
            f"{path}: the row of {ungrouped_ids[0]} has no patient, but other rows do; fill it in"
        )
    message = f"{paths[0]} has no patient for {format_list(ungrouped_ids, 3)}"
    return [WarningNotice(f"{message}, so each is treated as a separate patient")]
