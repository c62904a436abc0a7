"""Restrict a run to the cases in the user's case list, or omit those that the description skips."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from augctl.core.errors import DataError, UsageError
from augctl.core.problems import Problem
from augctl.core.strings import format_list, normalize_name, suggest_choice
from augctl.discovery.layouts import names
from augctl.discovery.model import TRAIN, CaseFiles, list_training_cases
from augctl.io.text import read_text
from augctl.splits.path_index import PathIndex

MAX_SUGGESTED_CASES = 9


class CaseSelection(NamedTuple):
    cases: Sequence[CaseFiles]
    held_out_images: Sequence[str]  # held-out files that belong to no case
    unpaired: Sequence[Problem]
    omitted_cases: Sequence[CaseFiles] = ()
    omitted_files: Sequence[str] = ()  # the unpaired files, which cannot be listed


def select_listed_cases(candidates: CaseSelection, list_path: Path, root: Path) -> CaseSelection:
    """Keep the cases listed in `list_path`, and every held-out split of which no case is listed."""
    listed_ids = _read_case_list(list_path, candidates.cases, root)
    listed_splits = {TRAIN, *(case.split for case in candidates.cases if case.id in listed_ids)}
    cases = [case for case in candidates.cases if case.id in listed_ids or case.split not in listed_splits]
    if not list_training_cases(cases):
        raise DataError(f"{list_path}: no training case is listed; list at least one, one per line")
    held_out_images = [
        path for path in candidates.held_out_images if names.infer_split(path) not in listed_splits
    ]
    omitted = [case for case in candidates.cases if case.id not in listed_ids and case.split in listed_splits]
    omitted_files = [path for problem in candidates.unpaired for path in problem.paths]
    return CaseSelection(cases, held_out_images, (), omitted, omitted_files)


def omit_skipped_cases(candidates: CaseSelection, patterns: Sequence[str]) -> CaseSelection:
    """Omit the cases and the unpaired files that the description's `skipped_cases` selects."""
    all_cases = [*candidates.cases, *candidates.omitted_cases]
    unpaired_paths = [path for problem in candidates.unpaired for path in problem.paths]
    index = PathIndex(
        [*((case.images[0], case.id) for case in all_cases), *((path, path) for path in unpaired_paths)]
    )
    skipped: set[str] = set()  # case ids and unpaired paths
    for pattern in patterns:
        if not (keys := index.select_keys(pattern)):
            examples = format_list(case.id for case in candidates.cases)
            raise UsageError(f"skipped_cases: '{pattern}' matches no case; the cases are {examples}")
        skipped |= keys
    cases = [case for case in candidates.cases if case.id not in skipped]
    if not list_training_cases(cases):
        raise UsageError(f"skipped_cases: {format_list(patterns)} selects every training case")
    return CaseSelection(
        cases,
        candidates.held_out_images,
        [problem for problem in candidates.unpaired if skipped.isdisjoint(problem.paths)],
        [*candidates.omitted_cases, *(case for case in candidates.cases if case.id in skipped)],
        [*candidates.omitted_files, *(path for path in unpaired_paths if path in skipped)],
    )


def _read_case_list(list_path: Path, cases: Sequence[CaseFiles], root: Path) -> set[str]:
    """Return the ids of the listed cases. Each line has ids or paths, separated by `,`, `;` or tabs."""
    ids_by_name = {
        normalize_name(name): case.id
        for case in cases
        for name in (*map(names.get_stem, case.files), case.id)
    }
    listed_ids = set()
    for raw_line in read_text(list_path).splitlines():
        line = raw_line.strip().strip('"')
        cells = [line] if normalize_name(line) in ids_by_name else re.split("[,;\t]", line)
        for cell in cells:
            path = posixpath.normpath(cell.strip(' "').replace("\\", "/"))
            name = names.get_stem(path) if cell.strip() else ""
            if normalize_name(name) in ids_by_name:
                listed_ids.add(ids_by_name[normalize_name(name)])
            elif name and not line.startswith("#"):
                case_ids = [case.id for case in cases]
                hint = f"its cases are {format_list(case_ids)}"
                if len(case_ids) <= MAX_SUGGESTED_CASES:
                    hint = suggest_choice(name, case_ids)
                raise DataError(f"{list_path}: '{name}' is not a complete case of {root}; {hint}")
    return listed_ids
