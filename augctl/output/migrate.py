"""Convert a manifest of an earlier format to the current one while it is read."""

import json
import re
from collections.abc import Callable, Iterator
from copy import replace
from typing import Any

import msgspec
from msgspec import Struct

from augctl.discovery.layouts import names
from augctl.discovery.model import BY_EARLIER_RUN, BY_OPTION, TEST, TRAIN, VAL
from augctl.output.schema import FORMAT, DecodeOptionsEntry, FileEntry, ManifestHeader, Record


class _RecipeStep(Struct):
    op: str
    steps: list[_RecipeStep] = []


class _Recipe(Struct):
    """The keys of a format 1 recipe that its migration reads."""

    steps: list[_RecipeStep]
    labels: str


class _RecipeHeader(Struct):
    recipe: _Recipe


def migrate_lines(format_version: int, lines: Iterator[bytes]) -> Iterator[bytes]:
    """Convert a manifest's lines, header first, from `format_version` to the current format.

    An invalid line raises `msgspec.DecodeError` when it is reached.
    """
    for old_version in range(format_version, FORMAT):
        lines = MIGRATIONS[old_version](lines)
    return lines


def _migrate_format_1(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Add `evidence`, `reading` and each held-out case's `split`. Format 1's other keys are format 2's."""
    header_line = next(lines)
    header = msgspec.json.decode(header_line, type=ManifestHeader)
    old_recipe = msgspec.json.decode(header_line, type=_RecipeHeader).recipe
    group_by = header.options.group_by
    evidence = {
        patient: BY_OPTION if group_by else BY_EARLIER_RUN
        for case_id, patient in header.patients.items()
        if group_by or patient != case_id
    }
    # A rerun compares its recipe with the recorded one, so the defaults must have their current spelling.
    recipe = header.recipe | {
        "steps": list(map(_update_step_defaults, header.recipe["steps"])),
        "labels": old_recipe.labels.replace("nearest", "auto"),
    }
    test_paths = {path for file in header.files for path in _find_test_entries(file)}
    reading = DecodeOptionsEntry(basic_headers=True)  # Replay depends on this value.
    yield msgspec.json.encode(replace(header, format=2, recipe=recipe, evidence=evidence, reading=reading))

    for record in map(msgspec.json.Decoder(Record).decode, lines):
        if record.origins:  # Only a held-out case has none.
            yield msgspec.json.encode(record)
            continue
        path = record.images[0].path
        split = names.infer_split(path)
        if split == TRAIN:  # The directory does not identify the split.
            split = TEST if path in test_paths or not record.label else VAL
        yield msgspec.json.encode(replace(record, split=split))


def _update_step_defaults(step: dict[str, Any]) -> dict[str, Any]:
    if "steps" in step:
        return step | {"steps": list(map(_update_step_defaults, step["steps"]))}
    return step | {"axes": None} if (step["op"], step.get("axes")) == ("shift", ["all"]) else step


def _find_test_entries(file: FileEntry) -> Iterator[str]:
    """Yield the paths that a dataset.json lists as test cases, or every cell of a table's test rows."""
    text = file.text or ""
    if file.path == "dataset.json" and text:
        try:
            document = msgspec.convert(json.loads(text), dict[str, Any])
        except json.JSONDecodeError, msgspec.ValidationError:
            raise msgspec.ValidationError("Expected a JSON object as the `text` of dataset.json") from None
        yield from re.findall(r'"\./(.+?)"', json.dumps(document.get("test"), ensure_ascii=False))
    elif file.path.lower().endswith((".csv", ".tsv")):
        for row in text.splitlines():
            cells = [cell.strip('"') for cell in re.split(r"[,;\t|]", row)]
            if any(names.SPLIT_WORDS.get(cell.lower()) == TEST for cell in cells):
                yield from cells


MIGRATIONS: dict[int, Callable[[Iterator[bytes]], Iterator[bytes]]] = {1: _migrate_format_1}
