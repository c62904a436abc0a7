"""Build cross-validation folds without leakage, in nnU-Net's format."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from augctl.core.errors import DataError, UsageError
from augctl.core.grouping import group_by_key
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.reports import make_warning
from augctl.core.sample_names import parse_ancestry
from augctl.core.strings import format_count, format_list, has_digit
from augctl.discovery.layouts.names import parse_split
from augctl.discovery.model import BY_DIRECTORIES, TEST, TRAIN, VAL
from augctl.io.text import decode_text, parse_json, read_bytes
from augctl.splits.lineage import UNKNOWN_ORIGIN, Lineage
from augctl.splits.statements import FoldSet, Splits

# nnU-Net splits with `KFold(5, shuffle=True, random_state=12345)`. If it is asked for a fold that
# splits_final.json lacks, it splits at random, so OUT never has fewer folds.
FOLD_COUNT = 5
NNUNET_SEED = 12345
REPETITION_NOTE = f"so the folds are repeated to make {FOLD_COUNT}"
# The patient and the fold index of each original in the previous run into OUT.
type EarlierFolds = Mapping[str, tuple[str, int]]


@dataclass(frozen=True)
class Fold:
    val: tuple[str, ...]  # originals
    train: frozenset[str]  # originals; a sample is trained on if all its origins are among them
    test: tuple[str, ...] = ()  # the originals that are held out for testing in this fold only

    def can_train_on(self, origins: Iterable[str]) -> bool:
        return self.train.issuperset(origins)


@dataclass(frozen=True)
class Folds:
    folds: tuple[Fold, ...] = ()
    is_user_specified: bool = False
    fold_by_patient: dict[str, int] = field(default_factory=dict)  # fold indices, which a rerun keeps
    notices: tuple[Notice, ...] = ()
    uses_validation_split: bool = False  # whether every fold is DATA's own validation split
    # The user's folds without repetition, including those with no training or no validation cases.
    user_folds: tuple[Fold, ...] = ()
    fold_indices: dict[str, int] = field(default_factory=dict)  # each original's index in a fold column
    # By original. If readers assign a sample to its host's folds, only originals with equal keys are mixed.
    mixing_keys: dict[str, Hashable] = field(default_factory=dict)

    def list_case_splits(self, case_id: str, origins: Sequence[str]) -> tuple[str, ...]:
        """Return the case's split in each fold, in DATA's fold order, or "" where it is unused.

        `origins` is empty for a held-out case.
        """
        return tuple(
            split_by_case.get(case_id) or (TRAIN if origins and fold.can_train_on(origins) else "")
            for fold, split_by_case in self._evaluation_splits
        )

    @cached_property
    def _evaluation_splits(self) -> list[tuple[Fold, dict[str, str]]]:
        """Each fold, with the split (VAL or TEST) of each case that it evaluates."""
        return [
            (fold, dict.fromkeys(fold.test, TEST) | dict.fromkeys(fold.val, VAL))
            for fold in self.user_folds or self.folds
        ]

    def can_mix(self, origins: Iterable[str]) -> bool:
        """Return whether a mix of `origins` is allowed, which requires a fold that trains on it.

        Folds that augctl assigned allow any mix, because with two patients they would otherwise allow none.
        """
        origins = tuple(origins)
        if len(set(map(self.mixing_keys.get, origins))) > 1:
            return False
        return not self.is_user_specified or any(fold.can_train_on(origins) for fold in self.folds)

    def build_splits(self, origins: Mapping[str, Sequence[str]]) -> Splits:
        """Return the content of splits_final.json for the cases in `origins` and all their originals."""
        originals = {origin: (origin,) for case_origins in origins.values() for origin in case_origins}
        cases = sorted((originals | {case_id: tuple(origins[case_id]) for case_id in origins}).items())
        distinct_origins = {case_origins for _, case_origins in cases}
        splits = []
        for fold in self.folds:
            trainable = set(filter(fold.can_train_on, distinct_origins))
            train = [case_id for case_id, case_origins in cases if case_origins in trainable]
            splits.append(
                {"train": train, "val": list(fold.val)} | ({"test": list(fold.test)} if fold.test else {})
            )
        return splits


def read_splits(path: Path) -> Splits:
    return parse_splits(str(path), read_bytes(path))


def parse_splits(document_name: str, content: bytes) -> Splits:
    """Parse folds in nnU-Net's format. A list under any other key is treated as the fold's test cases."""
    folds = parse_json(document_name, decode_text(document_name, content))
    folds = [folds] if isinstance(folds, dict) else folds
    splits: Splits = []
    for fold in folds if isinstance(folds, list) and all(isinstance(fold, dict) for fold in folds) else ():
        splits.append({})
        for key, case_ids in fold.items():
            if isinstance(case_ids, list):
                split = parse_split(key)
                splits[-1].setdefault(split if split in (TRAIN, VAL) else TEST, []).extend(map(str, case_ids))
    if not splits or not all(TRAIN in fold and VAL in fold for fold in splits):
        raise DataError(
            f'{document_name}: expected a list of folds, each {{"train": [names], "val": [names]}};'
            " correct it"
        )
    return splits


def choose_fold_set(fold_sets: Sequence[FoldSet], path: str | None, lineage: Lineage) -> FoldSet:
    """Return the fold set that `path`, the description's `folds`, refers to.

    Without `path`, return the first, and raise DataError unless all have the same validation sets.
    """
    for fold_set in fold_sets if path else ():
        if path in (*fold_set.paths, fold_set.name, Path(fold_set.name).name):
            return fold_set
    if path:
        raise UsageError(
            f"folds: '{path}' specifies no folds; expected one of"
            f" {format_list(fold_set.name for fold_set in fold_sets)}"
        )

    def list_validation_sets(fold_set: FoldSet) -> set[frozenset[str]]:
        indices = fold_set.indices
        validation_sets = [fold[VAL] for fold in fold_set.splits] or group_by_key(
            indices, indices.get
        ).values()
        return {frozenset(lineage.patients.keys() & case_ids) for case_ids in validation_sets} - {frozenset()}

    first, *others = fold_sets
    for other in others:
        if list_validation_sets(other) != list_validation_sets(first):
            remedies = [
                Remedy(f"to write all from {fold_set.name}", {"folds": _get_description_name(fold_set)})
                for fold_set in fold_sets
            ]
            raise DataError(f"{first.name} and {other.name} specify different folds", remedies=remedies)
    return first


def _get_description_name(fold_set: FoldSet) -> str:
    """Return the value of the description's `folds` that selects `fold_set`."""
    if not fold_set.splits:
        return fold_set.name
    return fold_set.paths[0] if fold_set.paths else Path(fold_set.name).name


def build_folds_from_set(
    chosen_set: FoldSet, fold_sets: Sequence[FoldSet], lineage: Lineage, validation_ids: Collection[str]
) -> Folds:
    """Build folds from `chosen_set`, constrained so that all `fold_sets` can be rewritten from them.

    `validation_ids` are the cases of DATA's own validation split.
    """
    fold_indices, notices = _unify_group_folds(chosen_set.indices, lineage, chosen_set.name)
    splits = chosen_set.splits or _build_splits_from_indices(fold_indices, lineage)
    folds = _build_user_folds(splits, lineage, validation_ids, chosen_set.name)
    if chosen_set.splits:
        index_by_group = {
            lineage.group_ids[case_id]: index
            for index, fold in reversed([*enumerate(folds.user_folds)])
            for case_id in fold.val
        }
        fold_indices = {
            case_id: index_by_group[group]
            for group, case_ids in lineage.originals_by_group.items()
            if group in index_by_group
            for case_id in case_ids
        }
    directory_indices = next((fold_set.indices for fold_set in fold_sets if fold_set.is_from_directories), {})
    mixing_keys: dict[str, Hashable] = {
        case_id: (
            fold_indices.get(case_id),
            directory_indices.get(case_id),
            *(case_id in fold.train for fold in folds.user_folds),
        )
        for case_id in lineage.patients
        if any(fold_set.inherits_folds for fold_set in fold_sets)
    }
    all_notices = (*notices, *folds.notices)
    return replace(folds, fold_indices=fold_indices, mixing_keys=mixing_keys, notices=all_notices)


def _build_user_folds(
    splits: Splits, lineage: Lineage, validation_ids: Collection[str], document_name: str
) -> Folds:
    """Build folds from the user's `splits`, without the training cases that would leak.

    A fold may validate on `validation_ids`, the cases of DATA's own validation split.
    """
    listed_ids = {case_id for fold in splits for case_ids in fold.values() for case_id in case_ids}
    # An earlier run may have omitted samples of known originals, which needs no warning.
    known_ids = {*lineage.patients, *lineage.origins, *lineage.held_out}
    absent_ids = sorted(
        name for name in listed_ids - known_ids if parse_ancestry(name).original not in known_ids
    )
    user_folds, leaking_ids = [], set()
    for lists in splits:
        val = tuple(name for name in lists[VAL] if name in lineage.patients or name in validation_ids)
        test = tuple(name for name in lists.get(TEST, ()) if name in lineage.patients)
        evaluated_groups = lineage.get_group_ids(lineage.collect_origins([*lists[VAL], *lists.get(TEST, ())]))
        # A listed sample implies its originals, even if they are not in DATA.
        originals = lineage.collect_origins(lists[TRAIN]) & lineage.patients.keys()
        train = frozenset(name for name in originals if lineage.group_ids[name] not in evaluated_groups)
        leaking_ids |= originals - train
        user_folds.append(Fold(val, train, test))
    folds = [fold for fold in user_folds if fold.val and fold.train]
    if not folds:
        detail = f" (not in DATA: {format_list(absent_ids)}; its cases are {format_list(lineage.origins, 3)})"
        raise DataError(
            f"{document_name}: no fold has both a training patient and a different validation patient"
            f"{detail if absent_ids else ''}; correct it"
        )
    warnings = []
    if absent_ids:
        warnings.append(f"lists {format_list(absent_ids)}, which are not in this run; OUT's folds omit them")
    if leaking_ids:
        warnings.append(
            f"trains on {format_list(sorted(leaking_ids))} in folds that validate on the same patient or on"
            " a near-duplicate; OUT's folds do not"
        )
    used_ids = listed_ids.union(leaking_ids, *(fold.train for fold in folds))
    if unlisted_ids := sorted(lineage.patients.keys() - used_ids):
        warnings.append(f"does not list {format_list(unlisted_ids)}, so no fold uses them or their samples")
    notices: list[Notice] = [WarningNotice(f"{document_name} {warning}") for warning in warnings]
    if len(folds) < FOLD_COUNT:
        notices.append(Notice(f"only {format_count(len(folds), 'fold')} specified, {REPETITION_NOTE}"))
    repeated_folds = tuple(folds[index % len(folds)] for index in range(max(FOLD_COUNT, len(folds))))
    return Folds(repeated_folds, is_user_specified=True, notices=tuple(notices), user_folds=tuple(user_folds))


def _unify_group_folds(
    specified: Mapping[str, int], lineage: Lineage, document_name: str
) -> tuple[dict[str, int], list[Notice]]:
    """Return each original's fold index, which is the most common one in its group, and any warning."""
    # A sample's index applies to its host, unless the host has its own.
    indices = {
        lineage.origins[name][0]: index for name, index in specified.items() if name in lineage.origins
    }
    indices |= {name: index for name, index in specified.items() if name in lineage.patients}
    fold_indices: dict[str, int] = {}
    for case_ids in lineage.originals_by_group.values():
        index_counts = Counter(indices[case_id] for case_id in case_ids if case_id in indices)
        for fold_index, _ in index_counts.most_common(1):
            fold_indices |= dict.fromkeys(case_ids, fold_index)
    moved_ids = sorted(case_id for case_id, index in fold_indices.items() if indices.get(case_id) != index)
    message = (
        f"the folds of {document_name} leak, so in OUT {format_list(moved_ids)} are moved to the fold of"
        " their patient or near-duplicate"
    )
    return fold_indices, [WarningNotice(message)] if moved_ids else []


def _build_splits_from_indices(fold_indices: Mapping[str, int], lineage: Lineage) -> Splits:
    """Return one fold for each distinct index, except any that would have no training cases."""
    indices = sorted({*fold_indices.values()})
    splits = [split_by_index(lineage.patients, fold_indices, index) for index in indices]
    return [fold for fold in splits if fold[TRAIN]]


def split_by_index(case_ids: Collection[str], indices: Mapping[str, int], index: int) -> dict[str, list[str]]:
    """Return the fold that validates on the `case_ids` with that `index`, and trains on the others."""
    return {
        TRAIN: [case_id for case_id in case_ids if indices.get(case_id) != index],
        VAL: [case_id for case_id in case_ids if indices.get(case_id) == index],
    }


def assign_folds(lineage: Lineage, earlier_folds: EarlierFolds) -> Folds:
    """Assign the groups to folds, keeping `earlier_folds` where possible.

    If every group is one case, and there are no categories or earlier folds, the result equals nnU-Net's.
    """
    cases_by_group = group_by_key(sorted(lineage.patients), lineage.group_ids.__getitem__)
    if len(cases_by_group) < 2:
        is_one_patient = len(set(lineage.patients.values())) == 1
        subject = "one patient" if is_one_patient else "patients who are all linked by near-duplicates"
        message = f"{subject} cannot be split, so there are no folds; validate on other data"
        return Folds(notices=(WarningNotice(message),))
    fold_by_group, notices = _keep_earlier_folds(cases_by_group, earlier_folds)
    if len(set(fold_by_group.values())) == 1 < len(fold_by_group):  # All remaining patients were in one fold.
        fold_by_group = {}
    if not fold_by_group and len(set(lineage.categories.values())) < 2:
        fold_by_group = _assign_k_fold(list(cases_by_group))
    _assign_remaining_groups(cases_by_group, lineage.categories, fold_by_group)

    fold_by_case = {case_id: fold_by_group[lineage.group_ids[case_id]] for case_id in lineage.patients}
    used_indices = sorted(set(fold_by_group.values()))
    folds = []
    for index in range(FOLD_COUNT):
        fold_index = index if index in used_indices else used_indices[index % len(used_indices)]
        lists = split_by_index(fold_by_case, fold_by_case, fold_index)
        folds.append(Fold(tuple(lists[VAL]), frozenset(lists[TRAIN])))
    if len(used_indices) < FOLD_COUNT:
        message = f"only {format_count(len(used_indices), 'fold')} can differ, {REPETITION_NOTE}"
        notices.append(Notice(message))
    if mix_ids := [case_id for case_id, origins in lineage.origins.items() if UNKNOWN_ORIGIN in origins]:
        message = f"no manifest records the donors of {format_list(mix_ids, 3)}, so no fold trains on them"
        notices.append(WarningNotice(message))
    word_directories = [
        patient
        for patient, evidence in lineage.evidence.items()
        if evidence == BY_DIRECTORIES and not has_digit(patient)
    ]
    has_large_groups = len(lineage.patients) > 2 * len(cases_by_group)
    if word_directories and len(cases_by_group) < FOLD_COUNT and has_large_groups:
        remedy = Remedy("if they are categories such as diagnoses", options={"group_by": ".*"})
        cause = f"the directories {format_list(word_directories)} are treated as patients"
        notices.append(make_warning(cause, remedy))
    fold_by_patient = {patient: fold_by_case[case_id] for case_id, patient in lineage.patients.items()}
    return Folds(tuple(folds), fold_by_patient=dict(sorted(fold_by_patient.items())), notices=tuple(notices))


def _keep_earlier_folds(
    cases_by_group: Mapping[str, list[str]], earlier_folds: EarlierFolds
) -> tuple[dict[str, int], list[Notice]]:
    """Return the fold index of each group that keeps one from `earlier_folds`, and warnings of changes."""
    groups_by_patient = defaultdict(set)
    for group, case_ids in cases_by_group.items():
        for case_id in earlier_folds.keys() & case_ids:
            groups_by_patient[earlier_folds[case_id][0]].add(group)
    divided_patients = {patient for patient, groups in groups_by_patient.items() if len(groups) > 1}
    fold_by_group, moved_ids = {}, []
    for group, case_ids in cases_by_group.items():
        earlier_indices = {
            case_id: earlier_folds[case_id][1] % FOLD_COUNT
            for case_id in case_ids
            if case_id in earlier_folds and earlier_folds[case_id][0] not in divided_patients
        }
        if earlier_indices:
            [(kept_index, _)] = Counter(earlier_indices.values()).most_common(1)
            fold_by_group[group] = kept_index
            moved_ids += [case_id for case_id, index in earlier_indices.items() if index != kept_index]
    notices: list[Notice] = []
    if moved_ids:
        message = (
            f"OUT's folds leaked, so they are regrouped: {format_list(moved_ids)} moved to the fold of their"
            " patient or near-duplicate. Scores from the old folds are too high"
        )
        notices.append(WarningNotice(message))
    if divided_patients:
        message = (
            f"OUT's folds treated each of {format_list(sorted(divided_patients))} as one patient,"
            " so they are regrouped"
        )
        notices.append(WarningNotice(message))
    return fold_by_group, notices


def _assign_remaining_groups(
    cases_by_group: Mapping[str, list[str]], categories: Mapping[str, str], fold_by_group: dict[str, int]
) -> None:
    """Add the unassigned groups to `fold_by_group`, largest first.

    Each goes to the fold with the fewest cases of its categories, and then the fewest cases in total.
    """
    # Case counts by fold index and category. The category None is the total of the fold.
    case_counts: Counter[tuple[int, str | None]] = Counter()
    groups = list(cases_by_group)
    order = np.random.RandomState(NNUNET_SEED).permutation(len(groups))
    remaining_groups = [groups[index] for index in order if groups[index] not in fold_by_group]
    for group in (*fold_by_group, *sorted(remaining_groups, key=lambda group: -len(cases_by_group[group]))):
        group_categories = [categories.get(case_id, "") for case_id in cases_by_group[group]]
        if group not in fold_by_group:
            fold_by_group[group] = min(
                range(FOLD_COUNT),
                key=lambda fold_index: (
                    sum(case_counts[fold_index, category] for category in group_categories),
                    case_counts[fold_index, None],
                ),
            )
        case_counts.update((fold_by_group[group], category) for category in group_categories)
        case_counts[fold_by_group[group], None] += len(group_categories)


def _assign_k_fold(groups: list[str]) -> dict[str, int]:
    """Return each group's fold index as scikit-learn's shuffled KFold assigns it.

    NumPy guarantees that the stream of RandomState does not change between releases.
    """
    order = np.random.RandomState(NNUNET_SEED).permutation(len(groups))
    folds = np.array_split(order, FOLD_COUNT)
    return {groups[index]: fold_index for fold_index, indices in enumerate(folds) for index in indices}
