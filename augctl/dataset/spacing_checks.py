"""Check that either all cases have a spacing, or none."""

import statistics
from collections.abc import Iterator

from augctl.core.grid import Grid
from augctl.core.notices import Notice, WarningNotice
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.dataset.analysis import DatasetAnalysis
from augctl.dataset.case_patterns import find_case_patterns
from augctl.dataset.inventory import Inventory
from augctl.discovery.model import TRAIN, CaseFiles

# NIfTI, NRRD and MetaImage files always have a spacing, which libraries set to 1 mm by default. That value
# counts as missing if every other case's pixels are finer or coarser by this factor, which is a judgement.
MIN_DEFAULT_SPACING_RATIO = 10


def check_spacing(inventory: Inventory, analysis: DatasetAnalysis) -> Iterator[Problem | Notice]:
    """Yield a problem, or only a warning if the spacing is merely a calibration in some 2D images' headers.

    A sample of such an image keeps its own header, so only a run that compares spacings needs to stop.
    """
    if problem := find_spacing_problem(inventory, analysis):
        are_2d = all(1 in case.stats.grid.shape for case in analysis.cases.values())
        if are_2d and not any(case.spacing for case in inventory.cases):
            yield WarningNotice(f"{problem.cause}; mixing them or converting them needs `case_spacing`")
        else:
            yield problem


def find_spacing_problem(inventory: Inventory, analysis: DatasetAnalysis) -> Problem | None:
    description = inventory.discovery.description
    cases = [case for case in inventory.cases if case.id in analysis.cases]
    grids = {case.id: analysis.cases[case.id].stats.grid for case in cases}

    def has_default_spacing(case: CaseFiles) -> bool:
        return grids[case.id].spacing == (1, 1, 1) and not case.spacing

    known = [grids[case.id] for case in cases if grids[case.id].is_metric and not has_default_spacing(case)]
    is_far_from_default = bool(known) and all(
        max(min(grid.spacing), 1 / min(grid.spacing)) >= MIN_DEFAULT_SPACING_RATIO for grid in known
    )
    missing = [
        case
        for case in cases
        if not grids[case.id].is_metric or (is_far_from_default and has_default_spacing(case))
    ]
    if len(missing) in (0, len(cases)):
        return None
    missing_ids = {case.id for case in missing}
    known = [grid for case_id, grid in grids.items() if case_id not in missing_ids]
    spacing = _get_median_spacing(known, is_3d=any(grids[case_id].shape[0] > 1 for case_id in missing_ids))
    patterns = find_case_patterns(missing_ids, inventory.cases)
    entries = description.extend_entry("case_spacing", dict.fromkeys(patterns, spacing))
    remedies = [Remedy("to give them a spacing in mm, such as that one", entries)]
    if any(case.split == TRAIN and case.id not in missing_ids for case in cases):
        remedies.append(Remedy("to go on without them", description.extend_entry("skipped_cases", patterns)))
    remedies.append(Remedy("to give every case 1 mm", {"case_spacing": {"*": [1] * len(spacing)}}))
    cause = (
        f"no spacing is specified for {format_count(len(missing), 'case')}"
        f" ({format_list((case.images[0] for case in missing), 3)}),"
        f" whereas the median of the other {len(known):,} is {' x '.join(map(str, spacing))} mm"
    )
    return Problem(("",), cause, ProblemType.MISSING_SPACING, tuple(remedies))


def _get_median_spacing(grids: list[Grid], is_3d: bool) -> list[float]:
    """Return a spacing that one of `grids` has, in (x, y[, z]) order."""
    spacing = statistics.median_low(grid.spacing[::-1] for grid in grids)
    return [float(f"{step:.6g}") for step in spacing[: 3 if is_3d else 2]]
