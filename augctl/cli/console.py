"""Terminal output. Results go to stdout; progress, summaries and errors go to stderr."""

import io
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, override

import click

from augctl.core.flags import convert_keywords_to_flags
from augctl.core.notices import Notice, WarningNotice
from augctl.core.strings import CONTROL_CHARACTER

if TYPE_CHECKING:
    from augctl import Result


class _BestEffortFile(io.FileIO):
    """A file that discards the data of a failed write."""

    @override
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def guard_standard_streams() -> None:
    """Keep a closed stream, or a failed write to stderr, from changing the run or its exit status."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # Occupy the descriptor, or an output file would be opened on it.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, open(descriptor, "w", closefd=False))  # noqa: SIM115
    if not sys.stderr.isatty():
        buffer = io.BufferedWriter(_BestEffortFile(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(buffer, sys.stderr.encoding, "backslashreplace", line_buffering=True)


def _escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file name cannot inject terminal escapes or line breaks."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_notice(notice: Notice) -> None:
    prefix = _apply_colour("warning: ", "yellow") if isinstance(notice, WarningNotice) else ""
    _print_message(prefix, notice.text)


def print_if_warning(notice: Notice) -> None:
    if isinstance(notice, WarningNotice):
        print_notice(notice)


def print_error(*lines: str) -> None:
    for line in lines:
        _print_message(_apply_colour("error: ", "red"), line)


def _print_message(prefix: str, text: str) -> None:
    click.echo(prefix + _escape_control_characters(convert_keywords_to_flags(text)), err=True)


def _apply_colour(text: str, colour: str) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, fg=colour, bold=True)


def print_lines(lines: Iterable[str | bytes]) -> None:
    """Print `lines` to stdout. A pipe that its reader has closed, as `head` does, is not an error."""
    try:
        for line in lines:
            sys.stdout.buffer.write(
                f"{_escape_control_characters(line)}\n".encode() if isinstance(line, str) else line
            )
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_lines(result.json_lines())
    elif result.manifest:
        print_lines([str(result.manifest)])


def show_progress(results: Iterable[Any], label: str, total: int) -> Iterable[Any]:
    """Wrap `results` in a progress bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        return results
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its monitor thread would be running when the workers fork.
    bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(results, label, total, leave=False, bar_format=bar_format)
