"""Infer which directory level identifies the patients."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from augctl.analysis.modality import infer_modality_from_name
from augctl.core.grouping import group_by_key
from augctl.core.sample_names import parse_ancestry
from augctl.core.strings import has_digit
from augctl.discovery.layouts import names
from augctl.discovery.model import TRAIN, CaseFiles
from augctl.splits.case_index import tokenize_name

DIAGNOSIS = re.compile(
    r"benign|malignant|(ab)?normals?|healthy|controls?|diseased?|sick|positive|negative|yes|no|[hl]gg|gbm|covid"
    r"|pneumonia|tuberculosis|cancer(ous)?|tumou?rs?|lesions?|polyps?|cysts?|nev(us|i)|stroke|mild|moderate"
    r"|severe|(?:[a-z]{3,}(?:omas?|itis|osis|pathy|plasia|plastic|emia))"
)
# Words for a part of a dataset that contains many patients.
BATCH = re.compile(
    r"(site|cent(er|re)|hospital|institution|vendor|scanner|batch|part|fold|split|class|grade|stage|type|group"
    r"|cohort|(data|sub)?set|year)s?"
)
SEPARATORS, WORD_START = r"[-_ .]*", r"(?<![^\W\d_])"
NAMED_PATIENT = re.compile(
    rf"{WORD_START}(?:(?:patient|subject|subj|participant|volunteer|mouse|animal){SEPARATORS}(?:id{SEPARATORS})?\d+"
    r"|sub-[a-z0-9]+|brats-[a-z]+-\d+)",
    re.IGNORECASE,
)
IDENTIFIER = re.compile(rf"{WORD_START}(?:case|pat|pt|p|id|sub|video|vid){SEPARATORS}\d+", re.IGNORECASE)
VISIT = re.compile(r"visit|session|ses|timepoint|tp|phase|day|week|month|baseline|follow|followup|pre|post")
SLICE = re.compile(rf"slice|frame|section|tile|patch|view|im|z|t|{names.IMAGE_WORDS}")
# The count of sibling directories from which they are more likely patients than sequences or visits. It is a
# judgement, not a measurement.
MIN_PATIENT_DIRECTORIES = 5


class RecurringChild(NamedTuple):
    """A name that recurs in sibling directories, so that either it or they may identify the patient."""

    name: str
    pattern: str  # matches the path below such a directory, with the name as its group


class CaseLocation(NamedTuple):
    """The roles of the directories in a case's path."""

    patient: str | None = None  # the name of the patient directory
    categories: tuple[str, ...] = ()  # the directories above the patient's, such as a diagnosis or a site
    series: tuple[str, ...] = ()  # the directories that contain one sequence or visit of many patients
    ambiguity: RecurringChild | None = None  # set if the patient level is ambiguous


type _CasePath = tuple[CaseFiles, tuple[str, ...]]  # a case, and its directories that are not yet classified
type _LevelRole = Literal["patient", "category", "series", "ambiguous"]


def is_category_name(name: str) -> bool:
    """Return whether a directory is named after a diagnosis or a batch. `tumor_001` is a patient."""
    return _is_batch_name(name) or (_is_diagnosis_name(name) and not re.search(r"\d$", name))


def infer_case_locations(cases: Sequence[CaseFiles]) -> dict[str, CaseLocation]:
    """Return the location of each case, by case id.

    The patient level is the highest one that divides the cases by something other than category or series.
    """
    return _classify_directories([(case, _list_directories(case)) for case in cases], CaseLocation())


def _list_directories(case: CaseFiles) -> tuple[str, ...]:
    """Return the directories of the case's first image, except those that only name a role or a split."""

    def is_informative(name: str) -> bool:
        words = names.extract_words(name)
        if names.SPLIT_WORDS.keys() & words:
            return has_digit(name)
        return has_digit(name) or not (words and all(map(names.infer_role, words)))

    directories = filter(is_informative, case.images[0].split("/")[:-1])
    return tuple(parse_ancestry(name).original for name in directories)


def _classify_directories(case_paths: list[_CasePath], parent: CaseLocation) -> dict[str, CaseLocation]:
    """Return each case's location, by case id. `parent` has the directories that are already classified."""
    # Skip the levels that all training cases share, with their counterparts such as `set2019test`.
    while len(top := {path[:1] for case, path in case_paths if case.split == TRAIN}) == 1 and () not in top:
        if names.infer_split_from_name(min(top)[0]):
            top |= {path[:1] for _, path in case_paths if path and names.infer_split_from_name(path[0])}
        case_paths = [(case, path[1:] if path[:1] in top else path) for case, path in case_paths]
    by_directory = group_by_key(case_paths, lambda case_path: case_path[1][:1])
    locations = {case.id: parent for case, _ in by_directory.pop((), ())}
    level = {name: [(case, path[1:]) for case, path in paths] for (name,), paths in by_directory.items()}
    level_role = _classify_level(level) if level else None
    for name, paths in level.items():
        if level_role == "category":
            locations |= _classify_directories(paths, parent._replace(categories=(*parent.categories, name)))
        elif level_role == "series":
            locations |= _classify_directories(paths, parent._replace(series=(*parent.series, name)))
        else:
            ambiguity = _find_recurring_child(paths[0], name) if level_role == "ambiguous" else None
            locations |= {case.id: parent._replace(patient=name, ambiguity=ambiguity) for case, _ in paths}
    return locations


def _get_child_name(case_path: _CasePath) -> str:
    """Return the part of the next directory name, or of the file name, that may identify a patient."""
    case, path = case_path
    name = path[0] if path else parse_ancestry(names.get_stem(case.images[0])).original
    match = NAMED_PATIENT.search(name) or IDENTIFIER.search(name) or re.match(r"\D*\d+", name)
    return match[0] if match else name


def _is_batch_name(name: str) -> bool:
    words = names.extract_words(name)
    return bool(words and BATCH.fullmatch(words[0])) and len(words) < 3


def _is_diagnosis_name(name: str) -> bool:
    return any(map(DIAGNOSIS.fullmatch, names.extract_words(name)))


def _is_slice_name(name: str) -> bool:
    return any(map(SLICE.fullmatch, names.extract_words(name)))


def _is_series_name(name: str) -> bool:
    return bool(infer_modality_from_name(name)) or any(map(VISIT.fullmatch, names.extract_words(name)))


def is_identifier_name(name: str) -> bool:
    return bool(NAMED_PATIENT.search(name) or IDENTIFIER.match(name))


def _classify_level(level: Mapping[str, list[_CasePath]]) -> _LevelRole:
    """Return the role of sibling directories, from their names and the child names that recur in them.

    `level` maps the name of each directory to the cases in it.
    """
    words = list(map(names.extract_words, level))
    are_numbered = len({*words}) < len(words) or all(map(has_digit, level))
    # Patient directories share their words and differ in a number: tumor_001, tumor_002.
    if len({*words}) == len(words) and any(map(_is_diagnosis_name, level)):
        return "category"
    if all(map(_is_batch_name, level)):
        return "category"
    children = [set(map(_get_child_name, paths)) for paths in level.values()]
    directory_counts = Counter(key for siblings in children for key in set(map(tokenize_name, siblings)))
    recurring_names = {name for name in set().union(*children) if directory_counts[tokenize_name(name)] > 1}
    names_recur = 2 * len(recurring_names) >= min(map(len, children))
    are_few = len(level) < max(MIN_PATIENT_DIRECTORIES, len(recurring_names))
    has_multiple_children = max(map(len, children)) > 1
    are_identifiers = all(map(is_identifier_name, level))
    if not any(map(has_digit, level)) and any(map(names.infer_role, level)):  # fixed_images, moving_images
        return "series"
    are_slices = names_recur and all(map(_is_slice_name, recurring_names))
    if has_multiple_children and not (are_identifiers or are_slices):
        # `T1` and `visit2` are series, whereas the siblings `CT1` and `CT2` identify scans.
        modalities = [
            re.sub(r"(?i)(?<!\bt)\d+", "", name) for name in filter(infer_modality_from_name, level)
        ]
        are_series = all(_is_series_name(name) and not re.search(r"\d{3}", name) for name in level)
        if are_series and (are_few or modalities) and len({*modalities}) == len(modalities):
            return "series"
        has_modality = bool(modalities) and not are_numbered
        if are_few and names_recur and (has_modality or all(map(is_identifier_name, recurring_names))):
            return "series"
    for child_paths in level.values():
        matches = (NAMED_PATIENT.search("/".join((*path, case.id))) for case, path in child_paths)
        if len({tokenize_name(match[0]) for match in matches if match}) > 1:
            return "category"
    # Directories without digits that each occur in several splits contain many patients.
    in_several_splits = all(len({case.split == TRAIN for case, _ in paths}) > 1 for paths in level.values())
    if len(level) > 1 and in_several_splits and not any(map(has_digit, level)):
        return "series" if names_recur else "category"
    are_parts = all(_is_series_name(name) or _is_slice_name(name) for name in recurring_names)
    is_unambiguous = are_numbered or are_parts or len(level) >= MIN_PATIENT_DIRECTORIES
    return "ambiguous" if names_recur and has_multiple_children and not is_unambiguous else "patient"


def _find_recurring_child(case_path: _CasePath, directory: str) -> RecurringChild:
    """Return the name below `directory` that may identify the patient of a case, and its pattern."""
    case, path = case_path
    name = _get_child_name(case_path)
    components = [parse_ancestry(component).original for component in case.images[0].split("/")]
    components = components[components.index(directory) + 1 :]
    depth = components.index(path[0]) if path else len(components) - 1
    pattern = "([^/.]*?[0-9]+|[^/.]+)"
    if not components[depth].startswith(name):
        pattern = f"[^/]*?({re.escape(name.rstrip(string.digits))}[0-9]+)"
    return RecurringChild(name, "[^/]+/" * depth + pattern)
