"""Track whose data each case contains: its originals, their patients and their near-duplicates."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, starmap

from augctl.core import sample_names
from augctl.core.errors import DataError, UsageError
from augctl.core.grouping import group_by_key, merge_overlapping_sets
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_keyword
from augctl.discovery.layouts.names import normalize_patient_id
from augctl.discovery.model import BY_OPTION, BY_TABLE, TRAIN, CaseFiles
from augctl.parallel.pool import Pool
from augctl.splits.case_index import strip_split_prefix
from augctl.splits.near_duplicates import PairPredicate, find_near_duplicates

# The donor of a mix whose manifest is missing. Manifests record this value in `origins`.
UNKNOWN_ORIGIN = "?"


@dataclass(frozen=True)
class Lineage:
    """The relations between cases that determine leakage."""

    origins: dict[str, tuple[str, ...]]  # by training case id; an original's only origin is itself
    patients: dict[str, str]  # by original, including those that are no longer in DATA
    held_out: dict[str, str] = field(default_factory=dict)  # the patient of each held-out case
    evidence: dict[str, str] = field(default_factory=dict)  # by patient; absent for an ungrouped case
    categories: dict[str, str] = field(default_factory=dict)  # the diagnosis or site of each original
    near_duplicates: tuple[tuple[str, ...], ...] = ()  # sets of originals and held-out cases

    @cached_property
    def all_patients(self) -> dict[str, str]:
        """The patient of each original and each held-out case."""
        return self.patients | self.held_out

    @cached_property
    def group_ids(self) -> dict[str, str]:
        """The group id of each original and held-out case. The cases of a group must share a fold.

        A group is the transitive closure of having the same patient and of being near-duplicates.
        """
        patients = self.all_patients
        links = ([patients[case_id] for case_id in case_ids] for case_ids in self.near_duplicates)
        return _merge_patients(patients, merge_overlapping_sets(links))

    @cached_property
    def originals_by_group(self) -> dict[str, list[str]]:
        return group_by_key(self.patients, self.group_ids.__getitem__)

    def get_origins(self, case_id: str) -> tuple[str, ...]:
        """Return the originals that a case derives from. A held-out or unknown case is its own origin."""
        return self.origins.get(case_id, (case_id,))

    def collect_origins(self, case_ids: Iterable[str]) -> set[str]:
        return {origin for case_id in case_ids for origin in self.get_origins(case_id)}

    def get_group_ids(self, origins: Iterable[str]) -> set[str]:
        return {self.group_ids.get(origin, origin) for origin in origins}

    def group_originals(self, case_ids: Sequence[str]) -> list[list[str]]:
        """Group the originals among these training cases by group id, or all of them if none is one."""
        originals = [case_id for case_id in case_ids if self.origins[case_id] == (case_id,)]
        groups = group_by_key(
            originals or case_ids, lambda case_id: min(self.get_group_ids(self.origins[case_id]))
        )
        return list(groups.values())

    def list_excluded_for_leakage(self) -> list[str]:
        """Return the training cases that have an origin in the group of a held-out case."""
        groups = self.get_group_ids(self.held_out)
        return [case_id for case_id, origins in self.origins.items() if self.get_group_ids(origins) & groups]

    def add_absent_held_out(self, related_cases: Mapping[str, str]) -> Lineage:
        """Return a copy with held-out cases that are not in DATA.

        `related_cases` maps each of those to a case of the same patient.
        """
        absent = {
            name: self.patients[case_id]
            for name, case_id in related_cases.items()
            if case_id in self.patients
        }
        return replace(self, held_out=absent | self.held_out)

    def select_cases(self, case_ids: Collection[str]) -> Lineage:
        """Return the lineage of only these training and held-out cases."""
        origins = {case_id: value for case_id, value in self.origins.items() if case_id in case_ids}
        used_origins = {origin for case_origins in origins.values() for origin in case_origins}
        patients = {case_id: patient for case_id, patient in self.patients.items() if case_id in used_origins}
        held_out = {case_id: patient for case_id, patient in self.held_out.items() if case_id in case_ids}
        used_patients = {*patients.values(), *held_out.values()}
        near_duplicates = (
            tuple(case_id for case_id in group if case_id in patients or case_id in held_out)
            for group in self.near_duplicates
        )
        return Lineage(
            origins,
            patients,
            held_out,
            {patient: evidence for patient, evidence in self.evidence.items() if patient in used_patients},
            {case_id: category for case_id, category in self.categories.items() if case_id in patients},
            tuple(group for group in near_duplicates if len(group) > 1),
        )

    def add_near_duplicates(
        self, signatures: Mapping[str, bytes], pool: Pool, are_distinct: PairPredicate | None = None
    ) -> Lineage:
        """Return a copy with the near-duplicates that are detected in `signatures`, which is by case id.

        A sample represents its original only if the original has no signature.
        """
        compared = {case_id: signatures[case_id] for case_id in self.held_out if case_id in signatures}
        for case_id in sorted(self.origins.keys() & signatures.keys(), key=lambda name: (len(name), name)):
            if len(self.origins[case_id]) == 1:
                compared.setdefault(self.origins[case_id][0], signatures[case_id])
        # Discard a recorded set if the user has since declared two of its cases distinct.
        recorded_sets = [
            group
            for group in self.near_duplicates
            if not (are_distinct and any(starmap(are_distinct, combinations(group, 2))))
        ]
        detected_sets = find_near_duplicates(compared, are_distinct or (lambda first, second: False), pool)
        return replace(self, near_duplicates=merge_overlapping_sets([*recorded_sets, *detected_sets]))

    def list_unlinking_remedies(self, is_sufficient: Callable[[Lineage], bool]) -> list[Remedy]:
        """Return each minimal setting that removes links between cases, until `is_sufficient` holds."""
        entries, options = {"distinct": ["*"]}, {"group_by": ".*"}
        remedies = []
        if is_sufficient(replace(self, near_duplicates=())):
            remedies.append(Remedy("if the near-duplicates are different images", entries))
        patients, held_out = ({case_id: case_id for case_id in ids} for ids in (self.patients, self.held_out))
        if is_sufficient(replace(self, patients=patients, held_out=held_out)):
            remedies.append(Remedy("if each case is a different patient", options=options))
        return remedies or [
            Remedy("if each case is a different patient and a different image", entries, options)
        ]

    def describe_patients(self) -> str:
        """Describe the patient count of the training cases, and the evidence for the patients."""
        counts = Counter(self.evidence.get(patient) for patient in set(self.patients.values()))
        total = format_count(counts.total(), "patient")
        if len(counts) == 1:
            return f"{total}, one for each case" if None in counts else f"{total}, from {next(iter(counts))}"
        ungrouped_count = counts.pop(None, 0)
        parts = [f"{count:,} from {evidence}" for evidence, count in sorted(counts.items(), key=str)]
        if ungrouped_count:
            parts.append(f"and {ungrouped_count:,} with one case each")
        return f"{total}: {', '.join(parts)}"


def _merge_patients(patients: Mapping[str, str], groups: Iterable[Sequence[str]]) -> dict[str, str]:
    """Return `patients`, which is by case id, with each member of a group replaced by its first member."""
    representatives = {patient: group[0] for group in groups for patient in group}
    return {case_id: representatives.get(patient, patient) for case_id, patient in patients.items()}


def trace_lineage(cases: Sequence[CaseFiles], group_by: str | None, recorded_lineage: Lineage) -> Lineage:
    """Build the lineage of `cases`, without searching for near-duplicates.

    `group_by` is the user's patient expression. `recorded_lineage` is from DATA's own manifest, and its
    `origins` are by label path.
    """
    origins, cases_by_host = {}, defaultdict(list)
    for case in cases:
        if case.split == TRAIN:
            original, is_mixed = sample_names.parse_ancestry(case.id)
            inferred_origins = (original, UNKNOWN_ORIGIN) if is_mixed else (original,)
            origins[case.id] = recorded_lineage.origins.get(case.label or "", inferred_origins)
            cases_by_host[origins[case.id][0]].append(case)
    spellings: dict[str, str] = {}
    evidence, categories = {}, dict(recorded_lineage.categories)

    def resolve_patient(case_id: str, case: CaseFiles | None, recorded_patient: str | None) -> str:
        patient, patient_evidence = (case.patient, case.evidence) if case else (None, "")
        if recorded_patient in recorded_lineage.evidence:
            patient, patient_evidence = recorded_patient, recorded_lineage.evidence[recorded_patient]
        if group_by and (matched_patient := match_patient(group_by, case_id, case)):
            patient, patient_evidence = matched_patient, BY_OPTION
        elif group_by and (case is None or case.split == TRAIN):
            raise DataError(
                f"{format_keyword('group_by', group_by)} matches neither the name nor the path of the case"
                f" '{case_id}'; it must match every training case"
            )
        patient = spellings.setdefault(normalize_patient_id(patient or case_id), patient or case_id)
        if patient_evidence:
            evidence[patient] = patient_evidence
        return patient

    patients = {}
    for case_id in sorted(set().union(*origins.values()) - {UNKNOWN_ORIGIN}):
        # Prefer the original to its samples, because its path is better evidence of the patient.
        host = min(cases_by_host.get(case_id, ()), key=lambda case: case.id != case_id, default=None)
        patients[case_id] = resolve_patient(case_id, host, recorded_lineage.patients.get(case_id))
        if host and host.category:
            categories.setdefault(case_id, host.category)
    held_out = {
        case.id: resolve_patient(case.id, case, recorded_lineage.held_out.get(case.id))
        for case in cases
        if case.split != TRAIN
    }
    if recorded_lineage.evidence and not group_by:
        # A table that was added after the manifest was written can merge recorded patients.
        all_patients = patients | held_out
        links = defaultdict(list)
        for case in cases:
            patient = all_patients.get(case.id)
            if case.evidence == BY_TABLE and patient is not None and evidence.get(patient) != BY_OPTION:
                links[case.patient].append(patient)
        groups = merge_overlapping_sets(links.values())
        patients, held_out = _merge_patients(patients, groups), _merge_patients(held_out, groups)
    lineage = Lineage(origins, patients, held_out, evidence, categories, recorded_lineage.near_duplicates)
    return lineage.select_cases({case.id for case in cases})


def match_patient(expression: str, case_id: str, case: CaseFiles | None) -> str | None:
    """Return the patient that `expression` matches in the case id, or else in the first image's path."""
    try:
        pattern = re.compile(expression)
    except re.error as error:
        raise UsageError(
            f"{format_keyword('group_by', expression)} is not a valid regular expression ({error})"
        ) from None
    texts = [case_id]
    if case:
        texts = [strip_split_prefix(case), case_id, sample_names.strip_tags(case.images[0])]
    group = pattern.groupindex.get("patient", min(1, pattern.groups))
    matched_names = [match[group] for match in map(pattern.search, texts) if match and match[group]]
    # An expression that matches the whole id, such as `.*`, must distinguish train/a from val/a.
    return case_id if case_id in matched_names else next(iter(matched_names), None)
