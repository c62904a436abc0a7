"""Inference of roles and splits from the words in a path, and the construction of case ids."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from functools import lru_cache
from itertools import takewhile

from augctl.core.errors import DataError
from augctl.core.sample_names import SUFFIX_PLACEHOLDER
from augctl.core.strings import normalize_name, split_words
from augctl.discovery.model import TEST, TRAIN, VAL, CaseFiles, Split
from augctl.io.formats import get_output_path, split_extension

IMAGE_WORDS = "images?|imgs?|imaging|volumes?|scans?|inputs?"
LABEL_WORDS = (
    "labels?|masks?|msk|gt|(?:ground[-_ ]?)?truth|anno|annotations?|segmentations?|seg[sm]?|lbl|manual"
)
LABEL_SUFFIX = re.compile(f"(.+?)[-_. ]({LABEL_WORDS})", re.IGNORECASE)
# Format-1 manifests store no splits, so their migration also uses these words and `infer_split`.
SPLIT_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation"), VAL)
SPLIT_ABBREVIATION = re.compile(
    f"({IMAGE_WORDS}|{LABEL_WORDS})[-_]?(tr|ts|va|val|(?-i:(?<![-_])Aug))", re.IGNORECASE
)
TRAINVAL = "trainval"  # for training, unless another statement holds the case out
SPLIT_FILLER_WORDS = {"is", "in", "for", "set", "data", "split", "list", "cases", "fold"}


@lru_cache(maxsize=4096)
def extract_words(name: str) -> tuple[str, ...]:
    """Return the words of a directory or column name. `imagesTr` gives `images` and `train`."""
    if abbreviation := SPLIT_ABBREVIATION.fullmatch(name):
        split = {"tr": TRAIN, "aug": TRAIN, "ts": TEST}.get(abbreviation[2].lower(), VAL)
        return abbreviation[1].lower(), split
    return tuple(word for word in split_words(name) if not word.isdigit())


@lru_cache(maxsize=4096)
def infer_role(name: str) -> str | None:
    """Return "label" or "image" if a word of `name` indicates that role, and otherwise None."""
    for candidate, pattern in (("label", LABEL_WORDS), ("image", IMAGE_WORDS)):
        if any(re.fullmatch(pattern, word) for word in (*extract_words(name), "".join(extract_words(name)))):
            return candidate
    return None


def infer_split_from_name(name: str) -> Split | None:
    return next((SPLIT_WORDS[word] for word in reversed(extract_words(name)) if word in SPLIT_WORDS), None)


def infer_split(path: str) -> Split:
    """Return the split that the innermost directory of `path` with a split word names; by default TRAIN."""
    return _infer_directory_split(path.rpartition("/")[0])


@lru_cache(maxsize=4096)
def _infer_directory_split(directory: str) -> Split:
    return next(filter(None, map(infer_split_from_name, directory.split("/")[::-1])), TRAIN)


def list_grouping_directories(path: str) -> tuple[str, ...]:
    """Return the directory names in `path`, except those that name a role or a split."""
    directories = path.split("/")[:-1]
    return tuple(name for name in directories if not infer_role(name) and name.lower() not in SPLIT_WORDS)


def find_common_prefix(sequences: Iterable[Sequence[str]]) -> list[str]:
    columns = takewhile(lambda column: len({*column}) == 1, zip(*sequences, strict=False))
    return [column[0] for column in columns]


def get_stem(path: str) -> str:
    return split_extension(posixpath.basename(path))[0]


def relocate_sample(template: str) -> str:
    """Return `template` with a directory such as `imagesTr/` replaced by `imagesAug/`."""
    directory, separator, rest = template.partition("/")
    abbreviation = SPLIT_ABBREVIATION.fullmatch(directory)
    if separator and abbreviation and abbreviation[2].lower() == "tr":
        return f"{abbreviation[1]}Aug/{rest}"
    return template


def normalize_patient_id(text: str) -> str:
    """Return `text` normalized for letter case, whitespace, full-width forms and a trailing period."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def compile_word_pattern(name: str) -> re.Pattern[str]:
    """Return a regular expression that matches `name` as a whole word: `p1` does not match in `p12`."""
    return re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])")


def make_template(path: str, case_id: str) -> str:
    """Return the sample path for `path`. The tag follows `case_id` if that starts the stem, or the stem."""
    directory, name = posixpath.split(get_output_path(path))
    base, extension = split_extension(name)
    starts_with_id = normalize_name(base[: len(case_id)]) == normalize_name(case_id)
    tag_offset = len(case_id) if starts_with_id else len(base)
    return posixpath.join(directory, base[:tag_offset] + SUFFIX_PLACEHOLDER + base[tag_offset:] + extension)


def prefix_ids_with_directories(
    cases: Sequence[CaseFiles], include_role_directories: bool = False
) -> list[CaseFiles]:
    """Prefix each case id with the directory names that it lacks, except those common to all cases.

    Directories that name a role are used only with `include_role_directories`.
    """

    def list_directories(case: CaseFiles) -> list[str]:
        directories = [name for name in case.images[0].split("/")[:-1] if name.lower() not in SPLIT_WORDS]
        return [name for name in directories if include_role_directories or not infer_role(name)]

    common = find_common_prefix(list_directories(case) for case in cases if case.split == TRAIN)
    prefixed_cases = []
    for case in cases:
        directories = list_directories(case)
        directories = directories[len(common) :] if directories[: len(common)] == common else directories
        missing = [name for name in directories if not compile_word_pattern(name).search(case.id)]
        prefixed_cases.append(replace(case, id="_".join((*missing, case.id))))
    return prefixed_cases


def finalize_cases(cases: Sequence[CaseFiles]) -> tuple[CaseFiles, ...]:
    """Make the case ids distinct, and return the cases sorted by id."""
    for include_role_directories in (False, True):
        if len({(case.split, normalize_name(case.id)) for case in cases}) < len(cases):
            cases = prefix_ids_with_directories(cases, include_role_directories)
    id_counts = Counter(normalize_name(case.id) for case in cases)
    cases_by_id: dict[str, CaseFiles] = {}
    for case in cases:
        if id_counts[normalize_name(case.id)] > 1 and case.split != TRAIN:
            case = replace(case, id=f"{case.split}_{case.id}")
        if other := cases_by_id.get(normalize_name(case.id)):
            raise DataError(
                f"{case.images[0]} and {other.images[0]} both have the case id '{case.id}'; rename one"
            )
        cases_by_id[normalize_name(case.id)] = case
    return tuple(sorted(cases_by_id.values(), key=lambda case: case.id))


def make_case_pattern(path: str, case_id: str) -> str:
    """Return `path` with `case_id` replaced by `{case}`."""
    return compile_word_pattern(case_id).sub("{case}", path)


@lru_cache(maxsize=4096)
def find_split_word(text: str) -> str | None:
    """Return the split that the words of a file name or a JSON key name, or None."""
    tokens = extract_words(text)
    splits = {SPLIT_WORDS[word] for word in tokens if word in SPLIT_WORDS}
    if TRAINVAL in tokens or splits == {TRAIN, VAL}:
        return TRAINVAL
    return None if TRAIN in splits and TEST in splits else min(splits, default=None)


@lru_cache(maxsize=4096)
def parse_split(cell: str) -> str | None:
    """Return the split that a whole cell names, such as `Train`, `testA` or `validation set`, or None."""
    cell = unicodedata.normalize("NFKC", cell)
    other_words = [word for word in extract_words(cell) if not find_split_word(word)]
    has_only_filler = all(len(word) == 1 or word in SPLIT_FILLER_WORDS for word in other_words)
    return find_split_word(cell) if has_only_filler else None
