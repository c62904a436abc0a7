"""Tokenization of a path into words and numbers, and the spans that remain when tokens are removed."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

from augctl.core.sample_names import TAG_PATTERN
from augctl.core.strings import normalize_name
from augctl.discovery.layouts import names
from augctl.io.formats import split_extension

LETTER = r"(?:[^\W\d_]|[\u0300-\u036f])"
ALPHANUMERIC_PATTERN = re.compile(rf"(?:{LETTER}|\d)+")
RUN_PATTERN = re.compile(rf"{TAG_PATTERN.pattern}|{LETTER}+|\d+")
HEXADECIMAL_PATTERN = re.compile(r"(?=.*\d)(?=.*[a-f])[0-9a-f]{6,}", re.IGNORECASE)
CAMEL_CASE_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
SEPARATORS = "-_. "
LEADING_SEPARATOR, TRAILING_SEPARATOR = re.compile(r" *([-_. ])\1* *"), re.compile(r" *([-_. ])\1* *$")
# An alphanumeric string with more runs of letters and digits than this is a random code, such as a hash. The
# value is a judgement: `t1ce` has three runs.
MAX_RUNS = 4
# A stop word, such as a split's name, identifies neither a case nor a group.
type TokenType = Literal["word", "number", "code", "stop_word"]


class Token(NamedTuple):
    depth: int  # 0 in the file name, 1 in its directory's name, and so on
    start: int  # the offset within that name
    end: int
    text: str  # in lower case
    type: TokenType


class ParsedPath(NamedTuple):
    path: str
    parts: tuple[str, ...]  # by depth: the stem, then the directory names
    tokens: tuple[Token, ...]  # in the path's order

    @property
    def words(self) -> set[str]:
        return {token.text for token in self.tokens if token.type == "word"}


def parse_path(path: str) -> ParsedPath:
    parts = tuple(reversed(split_extension(path)[0].split("/")))
    depths = reversed(range(len(parts)))
    tokens = tuple(token for depth in depths for token in _tokenize_component(parts[depth], depth))
    return ParsedPath(path, parts, tokens)


@lru_cache(maxsize=4096)
def _tokenize_component(part: str, depth: int) -> tuple[Token, ...]:
    tokens = []
    for string in ALPHANUMERIC_PATTERN.finditer(part):
        runs = list(RUN_PATTERN.finditer(part, *string.span()))
        if len(runs) > MAX_RUNS or (len(runs) > 1 and HEXADECIMAL_PATTERN.fullmatch(string[0])):
            tokens.append(Token(depth, *string.span(), string[0].lower(), "code"))
            continue
        for run in runs:
            if run[0][-1].isdigit():
                tokens.append(Token(depth, *run.span(), run[0], "number" if run[0].isdigit() else "code"))
            else:
                for start, end, text, is_split_word in _split_letters(run[0]):
                    token_type: TokenType = "stop_word" if depth and is_split_word else "word"
                    tokens.append(Token(depth, run.start() + start, run.start() + end, text, token_type))
    # In `images_tr`, the split's abbreviation is a separate token.
    if depth and len(tokens) == 2 and names.SPLIT_ABBREVIATION.fullmatch(part):
        tokens[1] = tokens[1]._replace(type="stop_word")
    return tuple(tokens)


@lru_cache(maxsize=4096)
def _split_letters(letters: str) -> list[tuple[int, int, str, bool]]:
    """Return (start, end, text, is a split word) for each word in `letters`.

    CamelCase is split only if one of its words names a role or a split.
    """
    if abbreviation := names.SPLIT_ABBREVIATION.fullmatch(letters):
        return [(*abbreviation.span(group), abbreviation[group].lower(), group == 2) for group in (1, 2)]
    words = [(*match.span(), match[0].lower()) for match in CAMEL_CASE_WORD.finditer(letters)]
    has_known_word = any(names.infer_role(text) or text in names.SPLIT_WORDS for _, _, text in words)
    if not (has_known_word and letters.isascii()):
        words = [(0, len(letters), normalize_name(letters))]
    return [(start, end, text, text in names.SPLIT_WORDS) for start, end, text in words]


def find_remaining_spans(part: str, removed: Collection[Token]) -> list[tuple[int, int]]:
    """Return the (start, end) spans of `part` between the `removed` tokens, without adjacent separators."""
    offsets = [0, *(offset for token in removed for offset in (token.start, token.end)), len(part)]
    spans = []
    for start, end in zip(offsets[::2], offsets[1::2], strict=True):
        if start and (separator := LEADING_SEPARATOR.match(part, start, end)):
            start = separator.end()
        if end < len(part) and (separator := TRAILING_SEPARATOR.search(part, start, end)):
            end = separator.start()
        if start < end and (not removed or ALPHANUMERIC_PATTERN.search(part, start, end)):
            spans.append((start, end))
    return spans
