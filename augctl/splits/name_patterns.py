"""Infer patients from case names: an explicit patient id, a copy suffix, or a shared stem."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from augctl.analysis.modality import MODALITY_BY_WORD
from augctl.core.grouping import group_by_key
from augctl.core.strings import has_digit
from augctl.discovery.layouts import names
from augctl.splits.case_index import tokenize_name
from augctl.splits.directories import BATCH, DIAGNOSIS, NAMED_PATIENT, SEPARATORS, WORD_START

# Exporters append the original extension and a hash, and file managers append the word "copy".
COPY_SUFFIX = re.compile(r"[._](?:png|jpe?g|bmp|tiff?|nii|dcm)(?![^\W_]).*|[-_ ]+\(?copy\b.*", re.IGNORECASE)
SLICE_NUMBER = re.compile(rf"{WORD_START}(?:slice|frame){SEPARATORS}\d+", re.IGNORECASE)
VISIT_NUMBER = re.compile(
    rf"{WORD_START}(?:visit|session|ses|timepoint|tp|phase){SEPARATORS}\d+", re.IGNORECASE
)
# These words denote a part only after a patient number. At the start of a name they often identify a patient.
PART_SUFFIX = re.compile(
    rf"(?<=\d){SEPARATORS}(?:study|series|scan|view|tile|patch){SEPARATORS}\d+.*", re.IGNORECASE
)
MODALITY_PREFIX = re.compile(rf"^(?:{'|'.join(MODALITY_BY_WORD)})[-_ .]+(?=\D+\d)", re.IGNORECASE)
LATERALITY_SUFFIX = re.compile(r"(?<=\d)[-_]?(?:l|r|left|right|od|os)$", re.IGNORECASE)
TOKEN = re.compile(r"[^\W_]*\d(?=[^\W\d_]$)|[^\W_]+")  # `12a` has the tokens `12` and `a`.
YEAR = re.compile(r"(19|20)\d\d")
# Stems name patients, and not batches of patients, if there are many stems or few names per stem. Both counts
# are judgements, not measurements.
MIN_STEM_COUNT = 5
MAX_NAMES_PER_STEM = 4  # on average


def find_patients_in_names(identities: set[str], held_out_identities: set[str]) -> dict[str, str]:
    """Return the patient of each of `identities` (case or directory names) that indicates one."""
    patients, base_names = {}, {}
    for identity in sorted(identities):
        name = COPY_SUFFIX.sub("", identity) or identity
        if match := NAMED_PATIENT.search(name):
            patients[identity] = match[0]
        else:
            base_names[identity] = _strip_part_name(name)
    tokenized_names = [_TokenizedName.from_text(name) for name in sorted({*base_names.values()})]
    stems = dict(_find_shared_stems(tokenized_names, 0, set(map(base_names.get, held_out_identities))))
    shortened_names = {tokenize_name(name) for identity, name in base_names.items() if name != identity}
    for identity, name in base_names.items():
        if name in stems or tokenize_name(name) in shortened_names:
            patients[identity] = stems.get(name, name)
    spellings: dict[tuple[str, ...], str] = {}
    return {identity: spellings.setdefault(tokenize_name(name), name) for identity, name in patients.items()}


def _strip_part_name(name: str) -> str:
    """Remove the slice, visit, modality or laterality from `name`."""
    for pattern, needs_number in ((SLICE_NUMBER, False), (VISIT_NUMBER, True)):
        if match := pattern.search(name):
            remainder = name[: match.start()].strip("-_ .") or name[match.end() :].strip("-_ .")
            # `liver_visit3` identifies no patient, whereas `liver_slice3` is a slice of the volume `liver`.
            if has_digit(remainder) or (not needs_number and match.start() and remainder):
                name = remainder
    return LATERALITY_SUFFIX.sub("", PART_SUFFIX.sub("", MODALITY_PREFIX.sub("", name)))


class _TokenizedName(NamedTuple):
    text: str
    tokens: tuple[tuple[str, ...], ...]
    ends: tuple[int, ...]  # the end offset of each token in `text`

    @classmethod
    def from_text(cls, text: str) -> _TokenizedName:
        matches = list(TOKEN.finditer(text))
        tokens = tuple(tokenize_name(match[0]) for match in matches)
        return cls(text, tokens, tuple(match.end() for match in matches))


def _find_shared_stems(
    group: list[_TokenizedName], depth: int, held_out_names: set[str | None]
) -> Iterator[tuple[str, str]]:
    """Yield each name that shares a patient stem, with that stem.

    All names in `group` have the same first `depth` tokens.
    """
    longer_names = (name for name in group if len(name.tokens) > depth)
    branches = group_by_key(longer_names, lambda name: name.tokens[depth])
    for is_numbered in (True, False):
        siblings = {
            token: branch for token, branch in branches.items() if any(map(str.isdigit, token)) == is_numbered
        }
        are_patients = _are_patient_stems(siblings, depth, held_out_names, is_numbered)
        for branch in siblings.values():
            if len(branch) > 1 and are_patients and any(len(name.tokens) > depth + 1 for name in branch):
                yield from ((name.text, name.text[: name.ends[depth]]) for name in branch)
            elif len(branch) > 1:
                yield from _find_shared_stems(branch, depth + 1, held_out_names)


def _are_patient_stems(
    stems: Mapping[tuple[str, ...], list[_TokenizedName]],
    depth: int,
    held_out_names: set[str | None],
    is_numbered: bool,
) -> bool:
    """Return whether `stems`, which differ in their last token, identify patients and not batches."""
    words = {word for token in stems for word in token}
    previous_token = next(iter(stems.values()))[0].tokens[depth - 1] if depth and stems else ()
    if len(stems) < 2 or any(map(BATCH.fullmatch, (*words, *previous_token))):
        return False
    # Suffixes that restart for each stem are slice indices. Suffixes that never repeat may be patient ids.
    suffix_counts = Counter(
        suffix for branch in stems.values() for suffix in {name.tokens[depth + 1 :] for name in branch}
    )
    suffixes_restart = (
        sum(count for count in suffix_counts.values() if count > 1) >= suffix_counts.total() / 2
    )
    if not is_numbered:
        has_category_word = any(DIAGNOSIS.fullmatch(word) or word in names.SPLIT_WORDS for word in words)
        return suffixes_restart and len(stems) >= MIN_STEM_COUNT and not has_category_word
    cross_split_count = sum(
        len({name.text in held_out_names for name in branch}) > 1 for branch in stems.values()
    )
    if cross_split_count > len(stems) / 2 or all(map(YEAR.fullmatch, words)):
        return suffixes_restart
    has_few_names = suffix_counts.total() <= MAX_NAMES_PER_STEM * len(stems)
    return suffixes_restart or len(stems) >= MIN_STEM_COUNT or has_few_names
