"""Problems that validation finds in a dataset. They are data, and only this module turns them into text."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from augctl.core.errors import (
    ChannelGridError,
    DataError,
    ExifOrientationError,
    GridMismatchError,
    UnreadableError,
)
from augctl.core.grouping import group_by_key
from augctl.core.remedies import Remedy, append_remedies
from augctl.core.strings import format_count

MAX_LISTED_PROBLEMS = 50  # of those that share their remedies


class ProblemType(Enum):
    IMAGE_WITHOUT_LABEL = auto()
    LABEL_WITHOUT_IMAGE = auto()
    INCOMPLETE_CASE = auto()  # It lacks a channel, or a file that a table or dataset.json lists.
    UNREADABLE_CASE = auto()  # A file is missing or damaged. A run still writes the other cases.
    INVALID_CASE = auto()
    GRID_MISMATCH = auto()
    CHANNEL_GRID_MISMATCH = auto()
    AMBIGUOUS_ORIENTATION = auto()
    CHANNEL_MISMATCH = auto()
    MIXED_MODALITIES = auto()
    MISSING_SPACING = auto()
    AMBIGUOUS_CLASSES = auto()
    MISSING_STRUCTURE = auto()
    MISALIGNED_LABELS = auto()
    MISPAIRED_LABELS = auto()
    LEAKAGE = auto()
    INVALID_FOLDS = auto()


@dataclass(frozen=True)
class Problem:
    # Relative to DATA, where "" is DATA itself. Empty if `cause` is an error that names its own paths.
    paths: tuple[str, ...]
    cause: str
    type: ProblemType
    remedies: tuple[Remedy, ...] = ()  # Any one of them resolves the problem.
    case_id: str | None = None


TYPE_BY_ERROR = {
    UnreadableError: ProblemType.UNREADABLE_CASE,
    GridMismatchError: ProblemType.GRID_MISMATCH,
    ChannelGridError: ProblemType.CHANNEL_GRID_MISMATCH,
    ExifOrientationError: ProblemType.AMBIGUOUS_ORIENTATION,
}


def convert_error(error: DataError, default_type: ProblemType, case_id: str | None = None) -> Problem:
    problem_type = TYPE_BY_ERROR.get(type(error), default_type)
    return Problem((), "\n".join(error.causes), problem_type, error.remedies, case_id)


def make_unpaired_problem(path: str, is_label: bool) -> Problem:
    if is_label:
        return Problem((path,), "a label with no image", ProblemType.LABEL_WITHOUT_IMAGE)
    return Problem((path,), "an image with no label", ProblemType.IMAGE_WITHOUT_LABEL)


def make_error(problems: Sequence[Problem], root: Path) -> DataError:
    error = DataError(*format_problems(problems, root))  # Those lines include the remedies.
    error.remedies = tuple(dict.fromkeys(remedy for problem in problems for remedy in problem.remedies))
    return error


def format_problem(problem: Problem, root: Path = Path()) -> str:
    """Return the paths and the cause of `problem`, without its remedies."""
    location = ", ".join(str(root / path) for path in problem.paths)
    return f"{location}: {problem.cause}" if location else problem.cause


def format_problems(problems: Sequence[Problem], root: Path) -> list[str]:
    """Return a line for each problem. Those that have the same remedies are followed by them once."""
    lines = []
    for group in group_by_key(problems, lambda problem: problem.remedies).values():
        causes = [format_problem(problem, root) for problem in group[:MAX_LISTED_PROBLEMS]]
        if len(group) > len(causes):
            causes.append(f"and {format_count(len(group) - len(causes), 'more problem')}")
        lines += append_remedies(causes, group[0].remedies)
    return lines
