"""Messages and progress that a job reports while it runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, override


@dataclass(frozen=True)
class Notice:
    """A one-line message about what augctl detected, decided or wrote."""

    text: str

    @override
    def __str__(self) -> str:
        return self.text


class WarningNotice(Notice):
    """A notice that the user should act on. It is shown even if other notices are suppressed."""


class DataWarning(UserWarning):
    """The category of the Python warning that is issued for a `WarningNotice` if `notify` is not set."""


type NoticeCallback = Callable[[Notice], None]
# Takes an iterable of a phase's results, the phase's name and the result count, and yields the same results.
type ProgressCallback = Callable[[Iterable[Any], str, int], Iterable[Any]]
