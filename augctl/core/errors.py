"""User-facing errors. Each message states the actual value, the expected one, and a remedy.

A message names an option as its Python keyword, in backticks: `overwrite=True`. The command line
prints that as the flag.
"""

from collections.abc import Sequence
from typing import Self, override

from augctl.core.remedies import Remedy, append_remedies


class DataError(Exception):
    """Invalid data or a failed check. `args` has the lines of the report: the causes, then the remedies."""

    exit_status = 1

    def __init__(self, *causes: str, remedies: Sequence[Remedy] = ()) -> None:
        super().__init__(*append_remedies(causes, remedies))
        self.causes, self.remedies = causes, tuple(remedies)

    @override
    def __str__(self) -> str:
        return "\n".join(self.args)

    def add_context(self, location: object) -> Self:
        """Return a copy with each cause prefixed by `location`, such as a file, a case or a step."""
        return type(self)(*(f"{location}: {line}" for line in self.causes), remedies=self.remedies)


class CaseError(DataError):
    """An error that fails one case, while the run continues with the others."""


class UnreadableError(CaseError):
    """A file that cannot be read or decoded."""


class GridMismatchError(DataError):
    """A label whose grid differs from its image's."""


class ChannelGridError(DataError):
    """A channel whose grid differs from that of the other channels of its case."""


class ExifOrientationError(DataError):
    """A case whose files may align either as they are shown or as they are stored."""


class UsageError(DataError):
    """An invalid option or recipe."""

    exit_status = 2
