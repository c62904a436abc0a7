"""Name the cases and number the patients. The table beside DATA records both, and so keeps them stable."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

from augctl.core.errors import DataError
from augctl.core.strings import has_digit, normalize_name
from augctl.discovery.layouts import names
from augctl.importers.classes import make_file_stem
from augctl.importers.model import SourceCase
from augctl.io import tables
from augctl.io.text import read_bytes

SOURCES_SUFFIX = ".sources.csv"
# A spreadsheet alters ids and paths, so rows are matched by hashes that it leaves alone.
CASE_KEY, PATIENT_KEY = "case_key", "patient_key"
HEADINGS = "case", "patient", "status", "source", "description", "source_patient", CASE_KEY, PATIENT_KEY
CONVERTED, ABSENT = "converted", "not in the last run"


def hash_key(text: str) -> str:
    return "k" + hashlib.sha256(normalize_name(text).encode()).hexdigest()[:16]


def format_csv(headings: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    table = tables.Table([])
    cells = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    file = tables.TableFile([table], ",")
    return tables.format_tables("", file, {table: [tables.Row(tuple(row)) for row in cells]}).encode()


class SourcesTable:
    """DATA.sources.csv. A row is never removed, so no name or number is ever given to another case."""

    def __init__(self, data_directory: Path) -> None:
        self.path = data_directory.with_name(data_directory.name + SOURCES_SUFFIX)
        self._headings: list[str] = list(HEADINGS)
        self._rows: dict[str, dict[str, str]] = {}
        self._earlier_keys: set[str] = set()  # of the cases and the patients of the last run
        if self.path.exists():
            self._read_rows()
        self._patient_numbers = {
            row[PATIENT_KEY]: int(row["patient"]) for row in self._rows.values() if row["patient"]
        }
        self._free_numbers = count(max(self._patient_numbers.values(), default=0) + 1)

    def _read_rows(self) -> None:
        def normalize_heading(cell: str) -> str:
            key = "_".join(cell.lower().replace("-", " ").split())
            return key if key in HEADINGS else cell

        file = tables.parse_tables(
            str(self.path), read_bytes(self.path), lambda cell: normalize_heading(cell) in HEADINGS
        )
        rows = (row.cells for row in file.tables[0].rows)
        required = {"case", "patient", CASE_KEY, PATIENT_KEY}
        headings = tables.find_header(rows, required, normalize_heading)
        remedy = "restore it or, to number the cases anew, move it away"
        if not headings:
            raise DataError(f"{self.path}: expected the columns {', '.join(sorted(required))}; {remedy}")
        self._headings += [heading for heading in headings if heading and heading not in HEADINGS]
        for cells in rows:
            row = dict(zip(headings, cells, strict=True))
            row |= {key: row[key].lower() for key in (CASE_KEY, PATIENT_KEY)}
            row["patient"] = row["patient"].removesuffix(".0")
            if not row[CASE_KEY].startswith("k"):  # This is a note, a total or a repeated header.
                continue
            if not (row["patient"] or "0").isdecimal() or row["case"] != make_file_stem(row["case"]):
                raise DataError(
                    f"{self.path}: the case '{row['case']}' or its patient '{row['patient']}' is"
                    f" invalid; {remedy}"
                )
            if row.get("status", "").lower() == CONVERTED:
                self._earlier_keys |= {row[CASE_KEY], row[PATIENT_KEY]}
            self._rows[row[CASE_KEY]] = row | {"status": ABSENT}
        case_ids = [normalize_name(row["case"]) for row in self._rows.values() if row["case"]]
        if len(set(case_ids)) < len(case_ids):
            raise DataError(f"{self.path}: two rows have one case name; {remedy}")

    def is_of_other_source(self, cases: Sequence[SourceCase]) -> bool:
        """Return whether the last run converted none of `cases`, and none of their patients."""
        keys = {hash_key(text) for case in cases for text in (case.key, case.patient)}
        return bool(self._earlier_keys) and self._earlier_keys.isdisjoint(keys)

    def record_case(self, case: SourceCase, status: str) -> dict[str, str]:
        key = hash_key(case.key)
        row = self._rows.setdefault(key, {"case": "", "patient": "", CASE_KEY: key, PATIENT_KEY: ""})
        row |= {
            "status": status,
            "source": case.path or ".",
            "description": case.title,
            "source_patient": case.patient,
        }
        return row

    def name_cases(self, cases: Sequence[SourceCase], patients: Sequence[str]) -> list[tuple[str, int]]:
        """Return the name and the patient number of each case."""
        used_names = {normalize_name(row["case"]) for row in self._rows.values()}
        has_mixed_modalities = len({case.modalities for case in cases}) > 1
        case_numbers = count(1 + sum(name.startswith("case") for name in used_names))
        identities = []
        for case, patient, name in zip(cases, patients, _propose_names(cases), strict=True):
            row = self.record_case(case, CONVERTED)
            if not row["case"]:
                suffix = f"_{case.modalities[0]}" if has_mixed_modalities and case.modalities[0] else ""
                candidates = (
                    (f"{name}_{number}" if number > 1 else name for number in count(1))
                    if name
                    else (f"case{number:03}{suffix}" for number in case_numbers)
                )
                row["case"] = next(
                    candidate for candidate in candidates if normalize_name(candidate) not in used_names
                )
                used_names.add(normalize_name(row["case"]))
            if (key := hash_key(patient)) not in self._patient_numbers:
                self._patient_numbers[key] = next(self._free_numbers)
            row |= {"patient": str(self._patient_numbers[key]), PATIENT_KEY: key}
            identities.append((row["case"], self._patient_numbers[key]))
        return identities

    def format_content(self) -> bytes:
        return format_csv(self._headings, self._rows.values())


def _propose_names(cases: Sequence[SourceCase]) -> list[str]:
    """Return the shortest names from `name_parts` that distinguish the cases; "" for one to be numbered."""
    named = [case.name_parts for case in cases if case.name_parts]
    prefix, suffix = (names.find_common_prefix(parts[::step] for parts in named) for step in (1, -1))
    # A part that all cases share and that has no number, such as `DICOM`, names none of them.
    shared = {part for part in (*prefix, *suffix) if not has_digit(part)}

    def list_candidates(case: SourceCase) -> list[str]:
        varying = [part for part in case.name_parts if part not in shared] or case.name_parts
        informative = [part for part in varying if not names.parse_split(part) or has_digit(part)] or varying
        levels = [case.name_parts[-1:] if case.is_named_by_stem else informative, informative, varying]
        return [make_file_stem("_".join(parts)) for parts in levels]

    levels = list(zip(*map(list_candidates, cases), strict=True))
    distinct_levels = (
        level for level in levels if len({normalize_name(name) for name in level if name}) == len(named)
    )
    # In a table, a name such as `train` would be read as a split.
    return [
        name if has_digit(name) or not names.parse_split(name) else ""
        for name in next(distinct_levels, levels[-1])
    ]
