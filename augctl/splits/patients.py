"""Group cases by the union of all evidence: patterns, tables, directories and names.

Ambiguous evidence groups cases: too much grouping only unbalances the folds, whereas too little leaks.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import replace
from typing import NamedTuple

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key, merge_overlapping_sets
from augctl.core.remedies import Remedy
from augctl.core.sample_names import parse_ancestry
from augctl.core.strings import format_list, has_digit
from augctl.discovery.layouts import names
from augctl.discovery.model import BY_DIRECTORIES, BY_NAMES, BY_PATTERN, BY_TABLE, TRAIN, CaseFiles
from augctl.splits.case_index import strip_split_prefix, tokenize_name
from augctl.splits.columns import are_restarting_numbers
from augctl.splits.directories import NAMED_PATIENT, CaseLocation, infer_case_locations, is_category_name
from augctl.splits.lineage import match_patient
from augctl.splits.name_patterns import find_patients_in_names

# This order selects the name of a group for which there are several types of evidence.
EVIDENCE_PRECEDENCE = BY_PATTERN, BY_TABLE, BY_DIRECTORIES, BY_NAMES


class GroupLink(NamedTuple):
    """A case's membership of a group. Cases with equal keys share a fold."""

    key: tuple[Hashable, ...]
    name: str
    evidence: str
    is_patient: bool = True  # False for a video, a study or a recurring name


type _CaseLink = tuple[CaseFiles, GroupLink]


class PatientAssignment(NamedTuple):
    cases: tuple[CaseFiles, ...]  # each with its patient, if one was detected, and its category
    errors: list[DataError]


def make_patient_link(name: str, evidence: str, tokens: tuple[str, ...] | None = None) -> GroupLink:
    return GroupLink((tokens or tokenize_name(name) or (name,),), name, evidence)


def assign_patients(
    cases: Sequence[CaseFiles], table_links: Mapping[str, Sequence[GroupLink]], trusts_table: bool = False
) -> PatientAssignment:
    """Set the patient, evidence and category of each case. `table_links` is by case id.

    With `trusts_table`, nothing is inferred from paths if the tables have the patient of every case.
    """
    links = {case.id: list(table_links.get(case.id, ())) for case in cases}
    for case in cases:
        links[case.id] += [make_patient_link(case.patient, case.evidence)] if case.patient else []
    locations = _demote_directories(infer_case_locations(cases), links)
    errors = _report_ambiguous_level(
        cases, [location for case_id, location in locations.items() if not links[case_id]]
    )
    if not (trusts_table and all(any(link.is_patient for link in links[case.id]) for case in cases)):
        for case_id, link in _scope_restarted_numbers(_infer_links(cases, locations), locations):
            links[case_id].append(link)
    groups = _choose_group_links(links)

    def update_case(case: CaseFiles) -> CaseFiles:
        patient, evidence = (link.name, link.evidence) if (link := groups.get(case.id)) else (None, "")
        category = "/".join(locations[case.id].categories)
        return replace(case, patient=patient, evidence=evidence, category=category)

    return PatientAssignment(tuple(map(update_case, cases)), errors)


def _report_ambiguous_level(cases: Sequence[CaseFiles], locations: Sequence[CaseLocation]) -> list[DataError]:
    """Return one error for all of `locations` whose patient level is ambiguous, or none."""
    children = {location.patient or "": location.ambiguity for location in locations if location.ambiguity}
    if not children:
        return []
    child, directories = next(iter(children.values())), "|".join(map(re.escape, children))
    expressions = {
        "if each directory is a patient": f"(?:^|/)({directories})/",
        "if equal names are one patient": f"(?:^|/)(?:{directories})/{child.pattern}",
        "if no cases are related": ".*",
    }
    # An expression replaces all other evidence, so it must match the cases outside those directories too.
    remedies = [
        Remedy(condition, {"patient": expression})
        for condition, expression in expressions.items()
        if all(match_patient(expression, case.id, case) for case in cases if case.split == TRAIN)
    ]
    cause = (
        f"names such as '{child.name}' recur in the directories {format_list(children)},"
        " so the patient level is ambiguous"
    )
    return [
        DataError(cause, remedies=[*remedies, Remedy("or add a table with the columns 'case' and 'patient'")])
    ]


def _demote_directories(
    locations: dict[str, CaseLocation], links: Mapping[str, list[GroupLink]]
) -> dict[str, CaseLocation]:
    """Reclassify patient directories without digits as categories, if any has several specified patients."""
    keys_by_directory = defaultdict(set)
    for case_id, location in locations.items():
        if location.patient and not has_digit(location.patient):
            patient_keys = [link.key for link in links[case_id] if link.is_patient]
            keys_by_directory[location.patient].update(patient_keys[:1])
    if all(len(keys) < 2 for keys in keys_by_directory.values()):
        return locations
    return {
        case_id: CaseLocation(None, (*location.categories, location.patient), location.series)
        if location.patient in keys_by_directory and location.patient
        else location
        for case_id, location in locations.items()
    }


def _get_identity(case: CaseFiles, location: CaseLocation) -> str:
    """Return the patient directory, or else the case id without its split and directory prefixes."""
    name = parse_ancestry(strip_split_prefix(case)).original
    for directory in case.images[0].split("/")[:-1]:
        if directory in (*location.categories, *location.series) or names.infer_role(directory):
            name = name.removeprefix(f"{directory}_")
    return location.patient or name


def _infer_links(cases: Sequence[CaseFiles], locations: Mapping[str, CaseLocation]) -> list[_CaseLink]:
    identities = {case.id: _get_identity(case, locations[case.id]) for case in cases}
    held_out_identities = {identities[case.id] for case in cases if case.split != TRAIN}
    patient_by_identity = find_patients_in_names({*identities.values()}, held_out_identities)
    recurring_ids = _find_recurring_names(cases, locations, identities)
    links = []
    for case in cases:
        location, identity = locations[case.id], identities[case.id]
        patient_names = [patient_by_identity.get(identity)]
        if case.id in recurring_ids:
            links.append((case, make_patient_link(identity, BY_NAMES)._replace(is_patient=False)))
        if location.patient:
            links.append((case, make_patient_link(location.patient, BY_DIRECTORIES)))
            match = NAMED_PATIENT.search(case.images[0].partition(location.patient)[2])
            patient_names.append(match[0] if match else None)
        links += [(case, make_patient_link(name, BY_NAMES)) for name in dict.fromkeys(patient_names) if name]
    return links


def _find_recurring_names(
    cases: Sequence[CaseFiles], locations: Mapping[str, CaseLocation], identities: Mapping[str, str]
) -> set[str]:
    """Return the ids of cases whose name recurs in another series, or in a split that is not renumbered."""
    tokens = {case_id: tokenize_name(identity) for case_id, identity in identities.items()}
    numbers_by_split: dict[str, list[int]] = defaultdict(list)
    for case in cases:
        numbers_by_split[case.split] += [int(token) for token in tokens[case.id] if token.isdecimal()][-1:]
    continuing_splits = {split for split, values in numbers_by_split.items() if values and min(values) > 1}
    recurring_ids: set[str] = set()
    cases_by_name = group_by_key(cases, lambda case: (locations[case.id].categories, tokens[case.id]))
    for same_name_cases in cases_by_name.values():
        splits = {case.split for case in same_name_cases}
        series = {locations[case.id].series for case in same_name_cases}
        if len(series) > 1 or (len(splits) > 1 and splits & continuing_splits):
            recurring_ids.update(case.id for case in same_name_cases)
    return recurring_ids


def _scope_restarted_numbers(
    links: list[_CaseLink], locations: Mapping[str, CaseLocation]
) -> list[tuple[str, GroupLink]]:
    """Return each case id and link, qualified by category or split where patient numbers restart.

    For example, if each diagnosis is numbered from 1, `benign/patient1` and `malignant/patient1` differ.
    """

    def get_name_format(case_link: _CaseLink) -> Hashable:
        return tuple("#" if token.isdecimal() else token for token in tokenize_name(case_link[1].name))

    def get_category(case: CaseFiles) -> str:
        return "/".join(filter(is_category_name, locations[case.id].categories))

    scoped_links = []
    for case_links in group_by_key(links, get_name_format).values():
        links_by_category = {"": case_links}
        if are_restarting_numbers(_list_patient_numbers(case_links, get_category)):
            links_by_category = group_by_key(case_links, lambda case_link: get_category(case_link[0]))
        for category, category_links in links_by_category.items():
            restarts_per_split = _is_renumbered_per_split(category_links)
            for case, link in category_links:
                split = case.split if restarts_per_split and case.split != TRAIN else ""
                if scope := "/".join(filter(None, (category, split))):
                    link = link._replace(key=(*link.key, scope), name=f"{scope}/{link.name}")
                scoped_links.append((case.id, link))
    return scoped_links


def _list_patient_numbers(links: list[_CaseLink], get_scope: Callable[[CaseFiles], str]) -> list[set[int]]:
    """Return, for each scope, the set of the last numbers in its patients' names."""
    numbers_by_scope = defaultdict(set)
    for case, link in links:
        numbers = [int(token) for token in tokenize_name(link.name) if token.isdecimal()]
        numbers_by_scope[get_scope(case)].update(numbers[-1:])
    return list(filter(None, numbers_by_scope.values()))


def _is_renumbered_per_split(case_links: list[_CaseLink]) -> bool:
    """Return whether each split numbers its patients independently.

    A split by slice or by visit also repeats patient numbers. But its file names are disjoint, whereas
    renumbered ones collide, and it often has every patient in each split. An unlabelled test set is assumed
    to be independent of the labelled cases.
    """
    numbers_by_split = _list_patient_numbers(case_links, lambda case: case.split)
    if not are_restarting_numbers(numbers_by_split):
        return False
    splits_by_name = defaultdict(set)
    for case, _ in case_links:
        path = case.images[0]
        splits_by_name[names.list_grouping_directories(path), names.get_stem(path)].add(case.split)
    has_name_collision = max(map(len, splits_by_name.values())) > 1
    is_unlabelled = not any(case.labels for case, _ in case_links if case.split != TRAIN)
    has_same_numbers = all(numbers == numbers_by_split[0] for numbers in numbers_by_split)
    has_same_patients = has_same_numbers and any(link.is_patient for _, link in case_links)
    return is_unlabelled or (has_name_collision and not has_same_patients)


def group_by_link(links: Mapping[str, list[GroupLink]]) -> dict[Hashable, set[str]]:
    """Return the ids of the linked cases, by link key. `links` is by case id."""
    members_by_key: dict[Hashable, set[str]] = defaultdict(set)
    for case_id, case_links in links.items():
        for link in case_links:
            members_by_key[link.key].add(case_id)
    return members_by_key


def _choose_group_links(links: Mapping[str, list[GroupLink]]) -> dict[str, GroupLink]:
    """Merge linked cases, and return by case id the link that names its group: the one with most cases."""
    members_by_key = group_by_link(links)

    def rank_link(link: GroupLink) -> tuple[int, bool, int, str]:
        precedence = EVIDENCE_PRECEDENCE.index(link.evidence)
        return -len(members_by_key[link.key]), not link.is_patient, precedence, link.name

    groups: dict[str, GroupLink] = {}
    used_names = set()
    for group in merge_overlapping_sets(members_by_key.values()):
        best_link = min((link for case_id in group for link in links[case_id]), key=rank_link)
        if names.normalize_patient_id(best_link.name) in used_names:
            best_link = best_link._replace(name=f"{best_link.name} ({group[0]})")
        used_names.add(names.normalize_patient_id(best_link.name))
        groups |= dict.fromkeys(group, best_link)
    return groups
