"""Resolve the value of a table cell to the cases that it refers to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from augctl.discovery.layouts import names
from augctl.discovery.model import TRAIN, CaseFiles
from augctl.io.formats import split_extension

# These values are judgements, not measurements.
# A cell of at least this many characters holds data, such as an encoded mask, and not a name or a path.
MAX_CELL_LENGTH = 500
# The count of trailing path components that are compared. It covers `patient/visit/role/file`.
MAX_PATH_DEPTH = 4
OTHER_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,3}$")
SPREADSHEET_INTEGER = re.compile(r"(\d+)[.,]0+")


class MatchLevel(IntEnum):
    """What a cell refers to, in order of increasing strength of evidence."""

    NUMBER = 0  # only the number in a name, as 7 for `patient007`
    PATIENT = 1  # a patient, a directory or the leading part of a name
    CASE = 2


class CaseMatch(NamedTuple):
    cases: tuple[CaseFiles, ...]
    level: MatchLevel


@lru_cache(maxsize=4096)
def tokenize_name(text: str) -> tuple[str, ...]:
    """Return the words and numbers of `text`, which are equal for `Patient_07` and `patient7`."""
    tokens = re.findall(r"\d+|[^\W\d_]+", _normalize_text(text))
    return tuple(token.lstrip("0") or "0" for token in tokens)


def normalize_cell(cell: str) -> str:
    """Convert `7.0` to `7`. Pandas writes the former for an integer column with missing values."""
    return match[1] if (match := SPREADSHEET_INTEGER.fullmatch(cell)) else cell


def strip_split_prefix(case: CaseFiles) -> str:
    """Return the case id without the prefix that distinguishes it from a training case of the same name."""
    return case.id if case.split == TRAIN else case.id.removeprefix(f"{case.split}_")


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _split_path(path: str) -> list[str]:
    """Return the case-folded components of `path`, without any image file extension."""
    stem = split_extension(_normalize_text(path).replace("\\", "/"))[0]
    return [part for part in stem.split("/") if part.strip(".")]


class CaseIndex:
    """Looks up cases by id, file path, patient name or number."""

    def __init__(self, cases: Sequence[CaseFiles]) -> None:
        self.cases = cases
        self._patient_names: dict[str, set[str]] = defaultdict(set)
        self._match_cache: dict[str, CaseMatch | None] = {}

    def add_patient_names(self, patient_names: Mapping[str, Iterable[str]]) -> None:
        """Register patient names, by case id, in addition to those in each case's path."""
        for case_id, new_names in patient_names.items():
            self._patient_names[case_id].update(new_names)
        vars(self).pop("_cases_by_patient", None)
        self._match_cache.clear()

    def find_cases(self, cell: str) -> CaseMatch | None:
        """Return the cases that `cell` refers to, or None.

        Letter case, Unicode normalization, file extensions and leading directories are ignored. Separators
        and leading zeros are significant only where they distinguish two cases.
        """
        if cell not in self._match_cache:
            parts = _split_path(normalize_cell(cell)) if len(cell) < MAX_CELL_LENGTH else []
            self._match_cache[cell] = self._match_path(parts) if parts else None
        return self._match_cache[cell]

    def score_cell(self, cell: str) -> int:
        """Return the `MatchLevel` of `cell`, or 0 if it matches no case."""
        return match.level if (match := self.find_cases(cell)) else 0

    def _match_path(self, parts: list[str]) -> CaseMatch | None:
        *directories, name = parts
        stems = dict.fromkeys((name, OTHER_EXTENSION.sub("", name)))
        for key in (*stems, *map(tokenize_name, stems)):
            for depth in reversed(range(min(MAX_PATH_DEPTH, len(parts)))):
                cases = self._cases_by_path.get((*directories[len(directories) - depth :], key), ())
                # A match of several cases counts only if it includes every directory in the cell.
                if len(cases) == 1 or (1 < len(cases) < len(self.cases) and depth == len(directories)):
                    return CaseMatch(tuple(cases), MatchLevel.CASE)
        for tokens in map(tokenize_name, stems):
            if cases := self._cases_by_patient.get(tokens, ()):
                return CaseMatch(tuple(cases), MatchLevel.PATIENT)
        cases = self._cases_by_number.get(tokenize_name(name), ()) if parts[0].isdecimal() else ()
        return CaseMatch(tuple(cases), MatchLevel.NUMBER) if cases else None

    @cached_property
    def _cases_by_path(self) -> dict[tuple[Hashable, ...], list[CaseFiles]]:
        index = defaultdict(list)
        for case in self.cases:
            keys: set[tuple[Hashable, ...]] = set()
            for *directories, name in map(_split_path, {case.id, strip_split_prefix(case), *case.files}):
                for stem in {name, name.removesuffix("_0000") or name}:
                    for depth in range(min(MAX_PATH_DEPTH, len(directories) + 1)):
                        tail = directories[len(directories) - depth :]
                        keys |= {(*tail, stem), (*tail, tokenize_name(stem) or stem)}
            for key in keys:
                index[key].append(case)
        return index

    @cached_property
    def _cases_by_patient(self) -> dict[tuple[str, ...], list[CaseFiles]]:
        index = defaultdict(list)
        for case in self.cases:
            directories = names.list_grouping_directories(case.images[0])
            keys = set(map(tokenize_name, (*directories, *self._patient_names[case.id])))
            for tokens in map(tokenize_name, (strip_split_prefix(case), names.get_stem(case.images[0]))):
                keys |= {tokens[: index + 1] for index, token in enumerate(tokens[:-1]) if token.isdigit()}
            for key in keys - {()}:
                index[key].append(case)
        return index

    @cached_property
    def _cases_by_number(self) -> dict[tuple[str, ...], list[CaseFiles]]:
        """The cases by the first number in their ids that varies, such as 12 in `BraTS2021_00012`."""
        numbers = [[token for token in tokenize_name(case.id) if token.isdigit()] for case in self.cases]
        varying_index = len(names.find_common_prefix(numbers))
        if varying_index == min(map(len, numbers), default=0):
            varying_index = 0
        index: dict[tuple[str, ...], list[CaseFiles]] = defaultdict(list)
        for case, case_numbers in zip(self.cases, numbers, strict=True):
            index[tuple(case_numbers[varying_index : varying_index + 1])].append(case)
        return index
