"""`load_dataset`, the one validation that every entry point shares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import replace

from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.options import MixOptions
from augctl.core.problems import Problem, ProblemType, convert_error
from augctl.core.remedies import Remedy, format_remedy
from augctl.core.strings import format_count, format_list
from augctl.dataset.alignment_checks import check_alignment
from augctl.dataset.analysis import DatasetAnalysis, analyze_dataset, read_thumbnails
from augctl.dataset.channel_checks import check_channels
from augctl.dataset.class_checks import check_classes
from augctl.dataset.grid_advice import add_grid_remedies
from augctl.dataset.inventory import Inventory
from augctl.dataset.model import Dataset
from augctl.discovery.model import VAL, CaseFiles, list_training_cases
from augctl.io import formats
from augctl.parallel.pool import Pool
from augctl.splits import folds
from augctl.splits.distinct import DistinctCases
from augctl.splits.folds import Fold, Folds
from augctl.splits.lineage import Lineage


def load_dataset(inventory: Inventory, pool: Pool, mix: MixOptions | None = None) -> Dataset:
    """Analyze and validate every case, and exclude the training cases that would leak a held-out one.

    Problems are collected in the result, and not raised. With `mix`, lesions are measured in the same pass.
    """
    analysis = analyze_dataset(inventory, pool, mix)
    full_lineage, case_problems = _find_near_duplicates(inventory, analysis, pool)
    ordered_excluded_ids = tuple(full_lineage.list_excluded_for_leakage())
    excluded_ids = set(ordered_excluded_ids)
    cases = tuple(case for case in inventory.cases if case.id not in excluded_ids)
    lineage = full_lineage.select_cases({case.id for case in cases})
    alignment = check_alignment(inventory, analysis.edges, full_lineage)
    case_problems = add_grid_remedies(case_problems, inventory, analysis, full_lineage, pool)
    if any(problem.type == ProblemType.MISPAIRED_LABELS for problem in case_problems):
        alignment = replace(alignment, problem=None)  # That one covers more cases.
    findings = [*check_channels(inventory, analysis), *check_classes(inventory, analysis), alignment.problem]
    problems = [
        *inventory.unpaired,
        # No run uses an excluded case, so it may be unreadable.
        *(
            problem
            for problem in case_problems
            if problem.type != ProblemType.UNREADABLE_CASE or problem.case_id not in excluded_ids
        ),
        *(finding for finding in findings if isinstance(finding, Problem)),
    ]
    predefined_folds = None
    if not list_training_cases(cases):
        problems.append(_make_total_leakage_problem(full_lineage))
    else:
        try:
            predefined_folds = _get_predefined_folds(inventory, cases, lineage)
        except UsageError:
            raise
        except DataError as error:
            problems.append(convert_error(error, ProblemType.INVALID_FOLDS))
    storages = (analysis.cases[case.id].storage for case in cases if case.id in analysis.cases)
    repairs = Counter(repair for storage in storages for repair in storage.repairs.values())
    notices = (
        *inventory.notices,
        *analysis.labels.notices,
        *(finding for finding in findings if isinstance(finding, Notice)),
        *(Notice(f"{repair} ({format_count(file_count, 'file')})") for repair, file_count in repairs.items()),
        *_report_leakage(full_lineage, ordered_excluded_ids),
    )
    return Dataset(
        inventory=inventory,
        analysis=analysis,
        cases=cases,
        lineage=lineage,
        near_duplicates=full_lineage.near_duplicates,
        excluded_ids=ordered_excluded_ids,
        predefined_folds=predefined_folds,
        notices=notices,
        alignment=alignment,
        problems=tuple(problems),
    )


def _find_near_duplicates(
    inventory: Inventory, analysis: DatasetAnalysis, pool: Pool
) -> tuple[Lineage, list[Problem]]:
    """Return the lineage with its near-duplicates, and the problems of single cases.

    An unreadable held-out image could hide a near-duplicate, so it stops a run unless `distinct` exempts it.
    """
    root, entries = inventory.discovery.root, inventory.discovery.description.distinct
    distinct = DistinctCases(entries, [*inventory.cases, *inventory.other_held_out])
    other_cases = [case for case in inventory.other_held_out if case.id not in distinct.exempt_ids]
    thumbnails, errors = read_thumbnails(root, other_cases, pool)
    thumbnails |= {case_id: case.thumbnail for case_id, case in analysis.cases.items()}
    copyable_ids = {
        case.id for case in inventory.cases if case.id in distinct.exempt_ids and _can_copy(case, inventory)
    }
    problems = []
    for problem in analysis.problems:
        case_id = problem.case_id or ""
        if problem.type != ProblemType.UNREADABLE_CASE or case_id not in inventory.lineage.held_out:
            problems.append(problem)
        elif case_id not in distinct.exempt_ids:
            errors[case_id] = problem.cause
        elif case_id not in copyable_ids:
            problems.append(problem)
    for case_id, error in errors.items():
        cause = f"{error}. It is held out, and cannot be checked for near-duplicates among the training cases"
        remedy = Remedy("if it has none", {"distinct": [case_id]})
        problems.append(Problem((), cause, ProblemType.LEAKAGE, (remedy,), case_id))
    lineage = inventory.lineage.add_near_duplicates(
        thumbnails, pool, distinct.are_distinct if entries else None
    )
    return lineage, problems


def _can_copy(case: CaseFiles, inventory: Inventory) -> bool:
    """Return whether a case can go to OUT without being decoded."""
    has_one_file_each = all(len(part.paths) < 2 for part in (*case.labels, *case.masks))
    is_hashed = case.id in inventory.inputs.case_hashes
    return has_one_file_each and is_hashed and all(map(formats.can_copy, case.files))


def _make_total_leakage_problem(lineage: Lineage) -> Problem:
    patients = format_list(sorted(set(lineage.patients.values())), 3)
    cause = (
        f"every training case shares a patient ({patients}) or an image with a held-out one,"
        " so no training case remains"
    )
    remedies = (
        Remedy("split DATA by patient"),
        *lineage.list_unlinking_remedies(
            lambda other: len(other.list_excluded_for_leakage()) < len(other.origins)
        ),
    )
    return Problem(("",), cause, ProblemType.LEAKAGE, remedies)


def _report_leakage(lineage: Lineage, excluded_ids: Sequence[str]) -> Iterator[Notice]:
    if lineage.near_duplicates:
        examples = format_list(map(" = ".join, lineage.near_duplicates), 3)
        remedy = Remedy("To separate a false pair", {"distinct": [lineage.near_duplicates[0][:2]]})
        yield Notice(
            f"near-duplicates, which are never split or mixed with each other: {examples}."
            f" {format_remedy(remedy)}"
        )
    if excluded_ids:
        yield WarningNotice(
            f"DATA's own split leaks, so {format_list(excluded_ids)} will be excluded as source and donor,"
            " and omitted from OUT: each shares a patient or an image with a held-out case"
        )


def _get_predefined_folds(inventory: Inventory, cases: Sequence[CaseFiles], lineage: Lineage) -> Folds | None:
    """Return the user's folds or else DATA's own validation split, if there is either."""
    validation_ids = tuple(case.id for case in cases if case.split == VAL and case.labels)
    fold_sets, choice = inventory.fold_sets, inventory.discovery.description.folds
    if fold_sets or choice:
        if inventory.has_chosen_folds:
            chosen = fold_sets[0]
        else:
            chosen = folds.choose_fold_set(fold_sets, choice or None, lineage)
        return folds.build_folds_from_set(chosen, fold_sets, lineage, set(validation_ids))
    if validation_ids:
        fold = Fold(validation_ids, frozenset(lineage.patients))
        notice = Notice("all five folds validate on DATA's own validation split")
        return Folds((fold,) * folds.FOLD_COUNT, uses_validation_split=True, notices=(notice,))
    return Folds() if choice is False else None
