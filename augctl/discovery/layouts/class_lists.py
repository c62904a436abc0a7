"""Class names from the lists that labelling tools write beside their masks."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass

from augctl.core.class_ids import parse_colour_class
from augctl.core.errors import DataError
from augctl.discovery.model import Discovery, OutputCase
from augctl.discovery.tree import CLASS_LIST_PATTERN, FileTree
from augctl.io.tables import parse_tables
from augctl.io.text import decode_text, read_bytes

PER_CASE_FILE = "label_names.txt"  # written by labelme, whose class ids differ per image


@dataclass(frozen=True)
class _ClassListWriter:
    class_names: list[str]
    host_ids: frozenset[str]  # the cases that have a list of their own

    def format_files(self, output_cases: Sequence[OutputCase]) -> dict[str, str]:
        labels = (case.label for case in output_cases if case.label and case.host.id in self.host_ids)
        text = "".join(f"{name}\n" for name in self.class_names)
        return {posixpath.join(posixpath.dirname(label), PER_CASE_FILE): text for label in labels}


def apply_class_lists(discovery: Discovery, tree: FileTree) -> Discovery:
    """Return `discovery` with the class names from a list for the dataset, or from one per case."""
    for path in filter(CLASS_LIST_PATTERN.fullmatch, tree.files):
        if not discovery.class_names:
            discovery = replace(discovery, class_names=_parse_class_list(_read_lines(tree, path), path))
    cases, list_paths = [], {}
    for case in discovery.cases:
        list_path = tree.find_file(posixpath.join(posixpath.dirname(case.label or ""), PER_CASE_FILE))
        if list_path and len(case.labels) == 1:
            list_paths[case.id] = list_path
            label = replace(case.labels[0], class_names=tuple(_read_lines(tree, list_path)))
            case = replace(case, labels=(label,))
        cases.append(case)
    if not list_paths:
        return discovery
    # Dataset-wide class ids follow the order in which the names first occur.
    labels = (label for case in cases for label in case.labels)
    class_names = list(dict.fromkeys(name for label in labels for name in label.class_names))
    return replace(
        discovery,
        cases=tuple(cases),
        class_names=dict(enumerate(class_names)),
        metadata_writers=(*discovery.metadata_writers, _ClassListWriter(class_names, frozenset(list_paths))),
        rewritten_paths=discovery.rewritten_paths | {*list_paths.values()},
    )


def _read_lines(tree: FileTree, path: str) -> list[str]:
    """Return the non-blank lines of `path`, or none if it cannot be read."""
    with suppress(DataError):
        lines = decode_text(path, read_bytes(tree.root / path)).splitlines()
        return [line.strip() for line in lines if line.strip()]
    return []


def _parse_class_list(lines: list[str], path: str) -> dict[int, str]:
    """Return names by class id, from one name per line, or rows of a name and an id or RGB colour."""
    if path.lower().endswith("names.txt"):
        return dict(enumerate(lines))
    class_names = {}
    # CVAT's labelmap.txt has colons between its fields, and commas between red, green and blue.
    text = "\n".join(re.sub("[:;\t]", ",", line) for line in lines if not line.startswith("#"))
    for row in parse_tables(".csv", text.encode()).tables[0].rows:
        numbers = [int(cell) for cell in row.cells if cell.isdecimal() and len(cell) < 6]
        words = [cell for cell in row.cells if cell and not cell.isdecimal()]
        if len(words) == 1 and len(numbers) == 1:
            class_names[numbers[0]] = words[0]
        elif len(words) == 1 and len(numbers) == 3 and max(numbers) < 256:
            class_names[parse_colour_class(f"#{bytes(numbers).hex()}")] = words[0]
    # Repeated names indicate a table of cases, such as diagnoses, and not of classes.
    return class_names if len(set(class_names.values())) == len(class_names) else {}
