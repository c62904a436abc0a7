"""From the names of structures to classes. Names are merged only by the user's rules, never by a guess."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations, count
from typing import NamedTuple

import numpy as np

from augctl.core.errors import UsageError
from augctl.core.grouping import group_by_key
from augctl.core.strings import CONTROL_CHARACTER, format_list, normalize_class_name, normalize_name
from augctl.discovery.description import match_pattern
from augctl.importers.model import Export, SourceCase
from augctl.importers.privacy import Identifiers
from augctl.importers.runs import Runs, count_shared_voxels, merge_runs

type ClassRules = Sequence[tuple[str, Sequence[str]]]  # each class's name, and the patterns of its structures

REDACTED = "anonymous"
MAX_NAME_BYTES = 100  # of a class or a case; it leaves room for an extension and a sample's tag


class OutputClass(NamedTuple):
    id: int
    name: str  # empty if the export has only the id
    file_stem: str


def is_background_name(name: str) -> bool:
    return normalize_class_name(name) == "background"


def make_file_stem(name: str, extra_characters: str = "") -> str:
    """Return `name` as one component of a path, which no shell or spreadsheet takes for anything else."""
    stem = re.sub(rf"[^\w.{re.escape(extra_characters)}-]+", "_", name)
    return stem.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip("-_. ").lstrip("+")


def make_distinct(name: str, used_keys: set[str], separator: str = "_") -> str:
    """Return `name`, with a number if its key is in `used_keys`, to which the key is added."""
    candidates = (f"{name}{separator}{number}" if number > 1 else name for number in count(1))
    name = next(candidate for candidate in candidates if normalize_class_name(candidate) not in used_keys)
    used_keys.add(normalize_class_name(name))
    return name


def merge_layers(layers: Sequence[Mapping[str, Runs]], warnings: list[str]) -> dict[str, Runs]:
    """Combine the annotation files of one case.

    Namesakes that are identical are copies, and those that are apart are objects of one class. Those that
    overlap are two opinions, whose union nobody drew, so the later one gets a number.
    """
    structures: dict[str, Runs] = {}
    for layer in layers:
        for name, runs in layer.items():
            name = " ".join(CONTROL_CHARACTER.sub(" ", name).split()) or "unnamed"
            for number in count(1):
                key = name if number == 1 else f"{name} (version {number})"
                if key not in structures or np.array_equal(structures[key], runs):
                    structures[key] = runs
                elif count_shared_voxels([structures[key], runs]):
                    continue
                else:
                    if len(runs) and len(structures[key]):
                        warnings.append(f"several files have regions named {key}, which become one class")
                    structures[key] = merge_runs([structures[key], runs])
                if number > 1:
                    warnings.append(
                        f"two annotations of {name} overlap, so one is the separate class '{key}'"
                    )
                break
    return structures


def assign_classes(
    structures: Sequence[tuple[SourceCase, Collection[str]]], rules: ClassRules, export: Export
) -> dict[str, OutputClass]:
    """Return the class of each structure name, in the order of their ids. One that is dropped has none."""
    name_counts = Counter(name for _, names in structures for name in names)
    _check_rules(rules, [*name_counts, *export.class_order])
    spellings = _unify_spellings(name_counts, [names for _, names in structures])

    def get_class_name(name: str) -> str:
        matches = (
            target for target, patterns in rules if any(match_pattern(text, name) for text in patterns)
        )
        return next(matches, spellings[name])

    members = group_by_key(name_counts, get_class_name)
    rule_names = [name for name, _ in rules]
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys([*rule_names, *export.class_order]))}
    class_names = [name for name in members if not is_background_name(name)]
    class_names.sort(key=lambda name: (ranks.get(name, len(ranks)), _split_numbers(name)))
    redactions = _redact_names(structures) | {name: name for name in rule_names}
    are_ids = export.has_class_ids and all(re.fullmatch(r"-?\d+", name) for name in name_counts)
    classes: dict[str, OutputClass] = {}
    used_keys = {"background"}
    for number, name in enumerate(class_names, start=1):
        class_id = min(map(int, members[name])) if are_ids else number
        if are_ids and name not in rule_names:
            output_class = OutputClass(class_id, "", name)
        else:
            output_class = _make_named_class(class_id, redactions[name], used_keys)
        classes |= dict.fromkeys(members[name], output_class)
    return dict(sorted(classes.items(), key=lambda item: item[1].id))


def _check_rules(rules: ClassRules, names: Sequence[str]) -> None:
    for target, patterns in rules:
        if not (is_background_name(target) or any(match_pattern(pattern, *names) for pattern in patterns)):
            raise UsageError(
                f"`classes`: no structure matches '{','.join(patterns)}' of {target}; there are"
                f" {format_list(dict.fromkeys(names), 30) or 'none'}"
            )


def _make_named_class(class_id: int, name: str, used_keys: set[str]) -> OutputClass:
    """Return a class whose name identifies it even as a file's stem, without punctuation or letter case."""
    spelled_name = re.sub(r"(?<=\w)\+(?!\w)", " plus", name)  # CD8+ and CD8- would be one.
    stem = make_distinct(make_file_stem(spelled_name, " +()") or "class", used_keys, " ")
    return OutputClass(
        class_id, name if normalize_class_name(name) == normalize_class_name(stem) else stem, stem
    )


def _split_numbers(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts `rib 2` before `rib 10`."""
    return [
        (text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", normalize_name(name))
    ]


def _unify_spellings(name_counts: Counter[str], names_by_case: Sequence[Collection[str]]) -> dict[str, str]:
    """Map each name to its commonest spelling. Spellings differ in letter case, or in a space for `_`."""

    def normalize_spelling(name: str) -> str:
        return normalize_name(name).replace("_", " ")

    # Two spellings in one case are two structures.
    distinct_keys = {
        key for names in names_by_case for key, n in Counter(map(normalize_spelling, names)).items() if n > 1
    }
    groups = group_by_key(
        sorted(name_counts, key=lambda name: (-name_counts[name], name)), normalize_spelling
    )
    return {
        name: name if key in distinct_keys else group[0] for key, group in groups.items() for name in group
    }


def _redact_names(structures: Sequence[tuple[SourceCase, Collection[str]]]) -> dict[str, str]:
    """Return the names that repeat an identifier, without it. A name that another patient has is anatomy."""
    redactions: dict[str, str] = {}
    for case, names in structures:
        # A patient's id of a digit or two is no evidence that `GTV-1` repeats it.
        identifiers = Identifiers(
            item for item in case.identifiers if not re.fullmatch(r"0*\d{1,3}", item[1])
        )
        for name in names:
            if redactions.get(name) != name:
                redactions[name] = identifiers.redact_text(name, REDACTED)
    return redactions


def suggest_rules(names_by_case: Sequence[Collection[str]]) -> Iterator[str]:
    """Yield a rule for each set of names that start with one word, and of which no case has two."""
    all_names = sorted({name for names in names_by_case for name in names})

    def get_first_word(name: str) -> str:
        return match[0] if (match := re.match(r"[^\W\d_]{2,}", name)) else ""

    for word, family in group_by_key(all_names, lambda name: get_first_word(name).casefold()).items():
        if not word or len(family) < 2:
            continue
        pairs = {pair for names in names_by_case for pair in combinations(sorted({*family} & {*names}), 2)}
        exclusive: list[str] = []
        for name in family:
            exclusive += [] if any((other, name) in pairs for other in exclusive) else [name]
        word = get_first_word(family[0])
        if exclusive == [name for name in all_names if match_pattern(f"{word}*", name)]:
            yield f"{word}={word}*"
        elif len(exclusive) > 1:
            yield f"{word}={','.join(name.replace(',', '?') for name in exclusive)}"
