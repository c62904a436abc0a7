"""Find the names, dates, ids and UIDs of DICOM attributes in the names of directories and structures."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

# A shorter name counts only as a whole word, and a shorter id only if it is the patient's. The lengths are
# judgements: a false match costs a case its name, whereas a missed one reveals a person.
MIN_SUBSTRING_LENGTH = 4
MIN_UID_DIGITS = 5  # TCIA ends a directory's name with the last five digits of a UID.
SEPARATORS = r"[\W_]*"
UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "ß": "ss", "æ": "ae"})
# Unicode does not decompose these into a letter and an accent.
STROKED_LETTERS = str.maketrans("øłđðı", "olddi")


def _fold_text(text: str) -> str:
    """Return `text` in lower case and without accents, with one character for each of its own."""
    return "".join(unicodedata.normalize("NFKD", character)[0].lower()[0] for character in text).translate(
        STROKED_LETTERS
    )


def _list_expressions(keyword: str, value: str) -> Iterator[str]:
    if keyword.endswith("Date"):
        if match := re.fullmatch(r"(\d\d)(\d\d)\D?(\d\d)\D?(\d\d)", value):
            century, year, month, day = match.groups()
            # A complete year counts alone, so that every order and every spelling of the month is found.
            day_and_month = rf"(?<!\d)\d\d?{SEPARATORS}(?:\d\d?|[a-z]{{3}}){SEPARATORS}"
            yield rf"(?:{day_and_month})?{century}{year}(?:{SEPARATORS}\d\d){{0,2}}"
            yield from map(SEPARATORS.join, ((year, month, day), (day, month, year), (month, day, year)))
        return
    is_name = "Name" in keyword and keyword != "InstitutionName"
    for spelling in {_fold_text(value), _fold_text(value.lower().translate(UMLAUTS))}:
        parts = re.split(r"[\^=\\ ,-]" if is_name else r"\\", spelling)
        if "Name" in keyword:  # Its first two words are also written as one, in either order.
            words = re.findall(r"[^\W\d_]+", spelling)[:2]
            parts += [" ".join(words), " ".join(words[::-1])] if len(words) == 2 else []
        else:  # An id's number is also written without its letters, or in groups.
            numbers = (digits.lstrip("0") for digits in re.findall(r"\d+", spelling))
            yield from (SEPARATORS.join(digits) for digits in numbers if len(digits) >= MIN_SUBSTRING_LENGTH)
        for part in parts:
            tokens = re.findall(r"\d+|[^\W\d_]+", part)
            expression = SEPARATORS.join(
                f"0*{token.lstrip('0') or '0'}" if token.isdigit() else token for token in tokens
            )
            length = len("".join(token.lstrip("0") for token in tokens))
            if length >= MIN_SUBSTRING_LENGTH or (length and not part.isascii()):
                yield expression
            elif length and (keyword == "PatientID" or (is_name and length > 1)):
                before, after = (r"\d" if token.isdigit() else "[a-z]" for token in (tokens[0], tokens[-1]))
                yield f"(?<!{before}){expression}(?!{after})"


class Identifiers:
    def __init__(self, attributes: Iterable[tuple[str, str]]) -> None:
        """`attributes` are pairs of a DICOM keyword and its value."""
        attributes = list(attributes)
        self._uids = " ".join(value for keyword, value in attributes if keyword.endswith("UID"))
        expressions = {
            expression
            for keyword, value in attributes
            if not keyword.endswith("UID")
            for expression in _list_expressions(keyword, value)
        }
        self._pattern = re.compile(
            "|".join(sorted(expressions, key=lambda text: (-len(text), text))) or "(?!)"
        )

    def _find_spans(self, text: str) -> list[tuple[int, int]]:
        spans = [match.span() for match in self._pattern.finditer(_fold_text(text))]
        for match in re.finditer(r"\d[\d.]*\d", text):
            parts = (match[0], *match[0].split("."))
            if any(len(part) >= MIN_UID_DIGITS and part in self._uids for part in parts):
                spans.append(match.span())
        return spans

    def occur_in(self, text: str) -> bool:
        return bool(self._find_spans(text))

    def redact_text(self, text: str, replacement: str) -> str:
        """Return `text` with `replacement` in place of each stretch of identifiers."""
        characters = list(text)
        for start, stop in self._find_spans(text):
            characters[start:stop] = "\0" * (stop - start)
        return re.sub(rf"\0(?:{SEPARATORS}\0)*", replacement, "".join(characters))
