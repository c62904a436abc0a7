"""Format the parts of messages, and normalize and tokenize names."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

# C0 and C1 controls, line separators, bidirectional controls, and surrogates (undecodable bytes of a path).
# `str.isprintable` also rejects characters that are harmless in a name, such as U+00A0 and U+200C.
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the closest match to a mistyped `word`, or all `choices` if none is close."""
    choices = list(choices)
    matches = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(choices)}"


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the count of any others."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def format_count(quantity: int, noun: str) -> str:
    """Return `quantity` with `noun` in the singular or plural, such as `1 case` or `1,200 cases`."""
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"


def format_keyword(name: str, value: object) -> str:
    """Format an option as a Python keyword argument in backticks, which the CLI prints as a flag."""
    return f"`{name}={value!r}`"


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def quote_argument(text: str) -> str:
    """Quote `text` for a POSIX shell, with any control character as `$'...'` escapes."""
    if not CONTROL_CHARACTER.search(text):
        return shlex.quote(text)
    escaped = re.sub(rb"[^\w ./{}*-]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(text))
    return f"$'{escaped.decode()}'"


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for spellings of a class name, like `Liver tumour` and `liver_tumor`."""
    # Replay depends on this value: decoding looks up the class of a named structure by it.
    return re.sub(r"[\W_]+", "", name.casefold()).replace("tumour", "tumor") or name


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words and numbers: `leftKidney_2` gives left, kidney and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
