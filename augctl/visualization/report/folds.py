"""Count the patients, cases, samples and classes of each fold, and find the classes that a fold lacks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from augctl.core.grouping import group_by_key
from augctl.core.strings import format_list
from augctl.discovery.model import TRAIN, VAL
from augctl.visualization.report.model import Subject


class PartCounts(NamedTuple):
    """The contents of the training or the validation part of a fold."""

    patient_count: int
    case_count: int  # of originals
    sample_count: int
    class_counts: Counter[int] | None  # the cases and samples that contain each class; None if unknown


type FoldCounts = dict[str, PartCounts]  # by TRAIN and VAL


def count_folds(subject: Subject) -> list[FoldCounts]:
    cases = subject.cases_by_id

    def count_part(case_ids: Sequence[str]) -> PartCounts:
        known = [cases[case_id] for case_id in case_ids if case_id in cases]
        patients = {subject.patients.get(case_id, case_id) for case_id in case_ids if case_id not in cases}
        patients.update(*(case.patients for case in known))
        sample_count = sum(bool(case.source_ids) for case in known)
        class_counts = Counter(summary.class_id for case in known for summary in case.statistics)
        is_complete = len(known) == len(case_ids)
        return PartCounts(
            len(patients), len(case_ids) - sample_count, sample_count, class_counts if is_complete else None
        )

    return [{part: count_part(fold[part]) for part in (TRAIN, VAL)} for fold in subject.splits]


def describe_class_gaps(folds: Sequence[FoldCounts], subject: Subject) -> Iterator[str]:
    """Yield a sentence for each set of folds that never train or never validate on some classes."""
    target_ids = [key for key in subject.class_ids if key != subject.summary_options.ignore_class_id]
    for part, verb in ((TRAIN, "train"), (VAL, "validate")):

        def find_lacking_folds(class_id: int, part: str = part) -> tuple[int, ...]:
            counts = (fold[part].class_counts for fold in folds)
            return tuple(
                index for index, count in enumerate(counts) if count is not None and not count[class_id]
            )

        for indices, class_ids in group_by_key(target_ids, find_lacking_folds).items():
            if indices:
                names = format_list(map(subject.get_class_name, class_ids), 12)
                if len(indices) == 1:
                    yield f"Fold {indices[0]} never {verb}s on {names}."
                else:
                    yield f"Folds {format_list(indices, 20)} never {verb} on {names}."
