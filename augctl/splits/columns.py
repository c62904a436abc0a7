"""Recognize the headings and cells that denote a split, a fold, a patient or another group of cases."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

from augctl.core.strings import split_words
from augctl.discovery.layouts import names

UNKNOWN_SPLIT = "unknown"
MISSING_VALUE = re.compile(r"|-+|\?|#?n/?a|nan|null|none|unknown", re.IGNORECASE)
BOOLEANS = {"1": True, "true": True, "yes": True, "y": True, "x": True}
BOOLEANS |= dict.fromkeys(("0", "false", "no", "n", ""), False)
HASH_OR_UID = re.compile(r"(?=.*[a-f])(?=.*\d)[\da-f-]+|(\d+\.){4}[\d.]+")
FOLD_NUMBER = re.compile(r"(?:(?:fold|split|cv|f)[-_ ]*)?(\d{1,6})(?:\.0*)?", re.IGNORECASE)

# Headings are matched in lower case, with one space between words and no numbers.
_ID = r"(?:u?id|no|nr|num|number|name|code|key|index|idx|identifier|hash|instance|ref)"
_PATIENT = r"(?:patient|subject|subj|participant|person|individual|volunteer|animal|mouse|donor|pid|mrn)"
_GROUP = r"(?:video|clip|study|exam|examination|accession|slide|wsi|case)"


def _compile_heading(nouns: str, abbreviations: str) -> re.Pattern[str]:
    """Compile a pattern for a noun, or for a noun or abbreviation with an id suffix (`TCIA patient ID`)."""
    return re.compile(rf"(?:{_ID} (?:of )?)?{nouns}s?|(?:\w+ )*(?:{nouns}|{abbreviations})(?: ?{_ID})+")


PATIENT_HEADING = _compile_heading(_PATIENT, "p|pt|pat|sub")
GROUP_HEADING = _compile_heading(_GROUP, "vid|seq|sequence|series|scan|volume|lesion")
CASE_HEADING = re.compile(
    rf"(?:\w+ )*(?:(?:case|file|sample|frame|{names.IMAGE_WORDS})(?: ?(?:{_ID}|path))*|path|u?id|name)"
)
ID_HEADING = re.compile(rf"(?:\w+ )*(?:{_ID}|[a-z]u?id)")
INDEX_HEADING = re.compile(r"|unnamed|index|idx|row|no|nr")
SPLIT_HEADING = re.compile(r"(?:\w+ )*(?:split|partition)s?(?: \w+)?")
SUBSET_HEADING = re.compile(r"(?:\w+ )?(?:sub|data)?set")
FOLD_HEADING = re.compile(rf"(?:\w+ )*k?folds?(?: {_ID})?|cv(?: split)?")
SITE_HEADING = re.compile(rf"(?:site|cent(?:er|re)|hospital|institution)(?: {_ID})?")
# Attributes of a case or a patient. Their values repeat, but are not identifiers.
ATTRIBUTE_HEADING = re.compile(
    r"(?:\w+ )*(?:age|sex|gender|grade|stage|scanner|vendor|manufacturer|model|device|site|cent(?:er|re)"
    r"|hospital|institution|class|category|label|diagnosis|type|year|date|width|height|size|slice|visit"
    r"|session|rater|annotator|score)s?(?: \w+)*"
)
# A list or a directory with one of these words in its name is not for training.
HELD_OUT_WORD = re.compile(r"\b(h[oe]ld ?out|external|eval|evaluation|dev|unseen)\b")
# The minimum count of distinct values for an unknown column to be an identifier and not a category. Codes
# such as `K07` need fewer than words or integers do, because scales and diagnoses have up to about five
# levels. Both values are judgements, not measurements.
MIN_CODE_COUNT = 3
MIN_VALUE_COUNT = 6
MIN_HASH_LENGTH = 8  # In characters, for a hash or a DICOM UID. It is a judgement that excludes short words.


@lru_cache(maxsize=4096)
def normalize_heading(heading: str) -> str:
    words = split_words(unicodedata.normalize("NFKC", heading))
    return " ".join(word for word in words if not word.isdigit())


def is_known_heading(heading: str) -> bool:
    patterns = PATIENT_HEADING, GROUP_HEADING, CASE_HEADING, SPLIT_HEADING, SUBSET_HEADING, FOLD_HEADING
    return any(pattern.fullmatch(normalize_heading(heading)) for pattern in patterns)


def is_missing(cell: str) -> bool:
    return bool(MISSING_VALUE.fullmatch(cell))


def parse_fold(cell: str) -> int | None:
    return int(match[1]) if (match := FOLD_NUMBER.fullmatch(cell)) else None


def are_restarting_numbers(numbers_by_scope: Collection[Collection[int]]) -> bool:
    """Return whether there are several scopes, all numbered from 0 or all from 1.

    Only the largest scope may have gaps in its numbers.
    """
    scopes = sorted(map(set, numbers_by_scope), key=len)
    starts = set(map(min, scopes))
    is_consecutive = all(1 < len(scope) == max(scope) - min(scope) + 1 for scope in scopes[:-1])
    return len(scopes) > 1 and starts in ({0}, {1}) and is_consecutive


def is_identifier_column(heading: str, values: Sequence[str]) -> bool:
    """Return whether `values`, in row order, form many small groups, as identifiers do.

    Categories, ordinal scales and measurements that repeat by chance are rejected.
    """
    counts = Counter(values)
    if ATTRIBUTE_HEADING.fullmatch(normalize_heading(heading)) or len(counts) == len(values):
        return False
    value_formats = {re.sub(r"\d+", "0", value.casefold()) for value in counts}
    are_codes = (
        (len(value_formats) == 1 and re.fullmatch(r"[^\W\d_]+[-_ ]?0.*", min(value_formats)))
        or (value_formats == {"0"} and any(len(value) > 2 and value.startswith("0") for value in counts))
        or all(len(value) >= MIN_HASH_LENGTH and HASH_OR_UID.fullmatch(value) for value in counts)
    )
    has_small_groups = len(values) <= 2 * len(counts) ** 2 or len(counts) >= 2 * MIN_VALUE_COUNT
    if are_codes or ID_HEADING.fullmatch(normalize_heading(heading)):
        return len(counts) >= MIN_CODE_COUNT and has_small_groups
    is_contiguous = sum(1 for _ in itertools.groupby(values)) == len(counts)
    is_regular = (is_contiguous and 2 * len(counts) <= len(values)) or len({*counts.values()}) == 1
    is_measurement = any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in counts)
    return len(counts) >= MIN_VALUE_COUNT and has_small_groups and is_regular and not is_measurement
