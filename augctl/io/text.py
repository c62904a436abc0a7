"""Read and format the small text files of a dataset: recipes, dataset.json, splits, tables and lists."""

import io
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, override

from augctl.core import limits
from augctl.core.errors import DataError

# Spreadsheets and Windows editors save these. Latin-1 keeps the ASCII names of any other encoding readable.
TABLE_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


class DocumentError(DataError):
    """A text file or table that cannot be read or parsed."""

    def __init__(self, path: Path | str, reason: str, remedy: str = "") -> None:
        super().__init__(f"{path}: {reason}; {remedy}" if remedy else f"{path}: {reason}")
        self.path = str(path)
        self.reason = reason
        self.remedy = remedy

    @override
    def add_context(self, context: object) -> Self:
        return type(self)(f"{context}: {self.path}", self.reason, self.remedy)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.reason, self.remedy)


def read_bytes(path: Path) -> bytes:
    """Read a file up to the size limit for text, or stdin if `path` is `-`."""
    try:
        is_stdin = str(path) == "-"
        with open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file:
            content = file.read(limits.MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise DocumentError(path, str(error.strerror)) from None
    if len(content) > limits.MAX_TEXT_BYTES:
        raise DocumentError(path, f"over the limit of {limits.MAX_TEXT_BYTES >> 20} MB for a text file")
    return content


def read_text(path: Path) -> str:
    """Read a UTF-8 file, or stdin if `path` is `-`, with universal newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise DocumentError(path, "this is not UTF-8 text", "save it with the UTF-8 encoding") from None


def decode_text(name: str, content: bytes) -> str:
    """Decode `content` in the best of `TABLE_ENCODINGS`. `name` identifies the file in errors."""
    if b"\0" not in content:  # Detection would take short Chinese text in UTF-8 for Windows-1252.
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig")
    from charset_normalizer import from_bytes  # This is imported late, as few datasets need it.

    if (match := from_bytes(content, cp_isolation=TABLE_ENCODINGS, threshold=10).best()) is None:
        raise DocumentError(name, "it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(match)


def read_json(path: Path) -> Any:
    return parse_json(str(path), read_text(path))


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DocumentError(name, f"not valid JSON ({error})", "correct it") from None


def format_json(value: object) -> str:
    """Return indented JSON with unsorted keys, because nnU-Net's regions depend on their order."""
    return json.dumps(value, indent=2) + "\n"
