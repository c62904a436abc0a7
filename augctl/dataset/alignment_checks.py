"""Check that the labels of a dataset align with its images, and propose the interpretation that does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from augctl.analysis.alignment import MIN_CASES, AlignmentTest, Reorientation
from augctl.analysis.edges import EdgeSample
from augctl.core.grid import find_nonsingleton_axes
from augctl.core.grouping import group_by_key
from augctl.core.orientation import Orientation, describe_orientation, format_orientation, parse_orientation
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.dataset.case_patterns import make_skip_entry
from augctl.dataset.inventory import Inventory
from augctl.discovery.model import CaseFiles
from augctl.splits.lineage import Lineage

MAX_WORST_CASES = 5
MAX_WORST_RANK = 0.9  # A label that beats more of its decoys is not listed among the worst.
# Matches are offered as a pairing only if they cover this fraction of the doubtful cases, or form cycles.
MIN_MATCHED_FRACTION = 0.75
OVERRIDE = Remedy("if the labels are right as they are", {"check_alignment": False})


@dataclass(frozen=True)
class AlignmentReport:
    """A rank is the fraction of other cases' labels that a label beats on its own image."""

    mean_rank: float | None = None  # None if there are too few cases
    worst_ranks: tuple[tuple[str, float], ...] = ()  # (case id, rank), worst first
    problem: Problem | None = None


def check_alignment(
    inventory: Inventory, samples: Mapping[str, EdgeSample], lineage: Lineage
) -> AlignmentReport:
    """Test the cases that have an entry in `samples`, which is by id."""
    cases_by_axes = group_by_key(
        (case for case in inventory.cases if case.id in samples),
        lambda case: tuple(find_nonsingleton_axes(samples[case.id].shape)),
    )
    cases = max(cases_by_axes.values(), key=len, default=[])
    if len(cases) < MIN_CASES:
        return AlignmentReport()
    groups = [min(lineage.get_group_ids(lineage.get_origins(case.id)[:1])) for case in cases]
    test = AlignmentTest([samples[case.id] for case in cases], groups)
    return AlignmentReport(
        float(test.ranking.ranks.mean()),
        tuple(list_worst_ranks(test, [case.id for case in cases])),
        _find_problem(test, cases, inventory) if inventory.discovery.description.check_alignment else None,
    )


def list_worst_ranks(test: AlignmentTest, case_ids: Sequence[str]) -> list[tuple[str, float]]:
    """Return the id and the rank of the cases whose labels align worst. `case_ids` are in `test`'s order."""
    ranks = test.ranking.ranks
    indices = np.lexsort((test.ranking.z_scores, ranks))[:MAX_WORST_CASES]
    return [(case_ids[index], float(ranks[index])) for index in indices if ranks[index] < MAX_WORST_RANK]


def _find_problem(test: AlignmentTest, cases: Sequence[CaseFiles], inventory: Inventory) -> Problem | None:
    problem_type = ProblemType.MISPAIRED_LABELS
    if reorientation := test.find_reorientation():
        problem_type = ProblemType.MISALIGNED_LABELS
        cause, remedy = _explain_reorientation(reorientation, cases, inventory)
    elif offset := _find_offset(test, cases, inventory):
        cause, remedy = _explain_offset(offset, cases, inventory)
    elif test.rematch.is_conclusive:
        cause, remedy = _explain_rematch(test, cases, inventory)
    elif test.is_at_chance():
        problem_type = ProblemType.MISALIGNED_LABELS
        cause = (
            f"on its image, a case's own label beats {test.ranking.ranks.mean():.0%} of the other cases'"
            " labels, which is no better than chance"
        )
        remedy = Remedy(
            "check in a viewer how the labels are named, shifted and resized, and export them again"
        )
    else:
        return None
    cause = f"labels and images do not align: {cause}"
    return Problem(("",), cause, problem_type, (remedy, OVERRIDE))


def make_orientation_entry(changes: Mapping[str, Orientation], inventory: Inventory) -> dict[str, Any]:
    """Return the `label_orientation` that adds `changes`, which are by case id, to the current one."""
    labelled = _list_labelled_cases(inventory)
    texts = {case.id: case.labels[0].orientation for case in labelled if case.labels[0].orientation}
    for case_id, change in changes.items():
        current = parse_orientation(texts.get(case_id, "x,y"))
        assert current
        texts[case_id] = format_orientation(current.compose(change))
    is_uniform = len(texts) == len(labelled) and len({*texts.values()}) == 1
    return {"label_orientation": next(iter(texts.values())) if is_uniform else texts}


def _explain_reorientation(
    reorientation: Reorientation, cases: Sequence[CaseFiles], inventory: Inventory
) -> tuple[str, Remedy]:
    orientation, indices, undecided = reorientation
    case_ids = [cases[index].id for index in indices]
    subject = f"the labels of {format_list(case_ids)}"
    if len(indices) == len(cases):
        case_ids, subject = [case.id for case in _list_labelled_cases(inventory)], "the labels"
    entries = make_orientation_entry(dict.fromkeys(case_ids, orientation), inventory)
    entries |= make_skip_entry([cases[index].id for index in undecided], inventory)
    cause = f"{subject} follow the images' edges when they are {describe_orientation(orientation)}"
    return cause, Remedy("to correct them in OUT", entries)


def _list_labelled_cases(inventory: Inventory) -> list[CaseFiles]:
    return [case for case in inventory.cases if case.label]


def _sort_naturally(cases: Sequence[CaseFiles]) -> list[CaseFiles]:
    return sorted(cases, key=lambda case: (len(case.id), case.id))


def _find_offset(
    test: AlignmentTest, cases: Sequence[CaseFiles], inventory: Inventory
) -> dict[str, CaseFiles]:
    """Return, by case id, the case at a constant offset in name order, if its label aligns better."""
    labelled, indices = _list_labelled_cases(inventory), {case.id: index for index, case in enumerate(cases)}
    for order in (labelled, _sort_naturally(labelled)) if test.rematch.likely_label_by_image else ():
        positions = {case.id: position for position, case in enumerate(order)}
        [(offset, _)] = Counter(
            (positions[cases[label].id] - positions[cases[image].id]) % len(order)
            for image, label in test.rematch.likely_label_by_image.items()
        ).most_common(1)
        owners = {case.id: order[(position + offset) % len(order)] for position, case in enumerate(order)}
        pairing = {
            indices[case.id]: indices[owners[case.id].id] for case in cases if owners[case.id].id in indices
        }
        if test.is_better_pairing(pairing):
            return owners
    return {}


def _explain_offset(
    owners: Mapping[str, CaseFiles], cases: Sequence[CaseFiles], inventory: Inventory
) -> tuple[str, Remedy]:
    examples = format_list((f"{case.images[0]} with {owners[case.id].label}" for case in cases[:2]), 2)
    cause = f"each image aligns with the label at a constant offset in name order, such as {examples}"
    return cause, Remedy("to pair them so in OUT", _make_pairing_entry(owners, inventory))


def _explain_rematch(
    test: AlignmentTest, cases: Sequence[CaseFiles], inventory: Inventory
) -> tuple[str, Remedy]:
    matches, _, doubtful, _ = test.rematch
    examples = format_list(
        (f"{cases[image].images[0]} with {cases[label].label}" for image, label in matches.items()), 2
    )
    cause = f"another case's label fits {format_count(len(matches), 'image')} far better, such as {examples}"
    unmatched = (
        [] if matches.keys() == {*matches.values()} else [index for index in doubtful if index not in matches]
    )
    if len(matches) < MIN_MATCHED_FRACTION * (len(matches) + len(unmatched)):
        return cause, Remedy("give each label the name of its image, or list the pairs in a CSV (`pairs`)")
    entries = _make_pairing_entry(
        {cases[image].id: cases[label] for image, label in matches.items()}, inventory
    )
    if unmatched:  # One that loses its label is no longer a case, so it is selected by its path.
        entries |= inventory.discovery.description.extend_entry(
            "skipped_cases", [cases[index].images[0] for index in unmatched]
        )
    return cause, Remedy("to pair them so in OUT", entries)


def _make_pairing_entry(owners: Mapping[str, CaseFiles], inventory: Inventory) -> dict[str, Any]:
    """Return the `label_pairing` that gives each case id the label of its entry in `owners`."""
    paths = {case_id: owner.label for case_id, owner in owners.items()}
    return inventory.discovery.description.extend_entry("label_pairing", paths)
