from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.errors import DataError
from augctl.core.keywords import ExecutionKeywords
from augctl.core.strings import format_count


@click.command("verify", params=options.build_options(ExecutionKeywords))
@click.argument("out", type=options.EXISTING_PATH)
def command(**parameters: Any) -> None:
    """Check files against the manifest, and the folds and splits for leaks.

    OUT is the dataset's directory or its manifest. A line is printed for each missing, changed or
    untracked ("stray") file, and for each leak in a file that defines folds or splits. The exit status
    is then 1.
    """
    errors = augctl.verify(**options.to_keywords(parameters))
    console.print_lines(errors)
    if errors:
        raise DataError(
            f"{parameters['out']}: {format_count(len(errors), 'verification error')};"
            " repeat the command that wrote it with --overwrite to repair all but untracked files"
        )
