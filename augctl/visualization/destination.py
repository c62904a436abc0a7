"""Check the path that a contact sheet or a report is written to."""

from pathlib import Path

from augctl.core.errors import UsageError

MAX_TAG_OFFSET = 200  # in bytes


def check_replaceable(path: Path, software_tag: str, noun: str, overwrite: bool) -> None:
    """Raise `UsageError` if `path` exists without `software_tag` near its start, unless `overwrite`."""
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if software_tag.encode() not in file.read(MAX_TAG_OFFSET):
                raise UsageError(
                    f"{path}: the file exists, and is not an earlier {noun};"
                    " choose another file, or add `overwrite=True`"
                )
