from pathlib import Path
from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import ReportKeywords


@click.command("report", params=options.build_options(ReportKeywords))
@click.argument("out", type=options.EXISTING_PATH)
@click.argument("html", type=click.Path(dir_okay=False, path_type=Path))
def command(**parameters: Any) -> None:
    """Write one HTML page that reviews OUT's samples, the most unusual first.

    OUT may also be a dataset that augctl did not write. The options that describe a dataset apply only then.

    \b
    augctl report out report.html
    augctl report out report.html --data data
    """
    console.print_lines([str(augctl.report(**options.to_keywords(parameters)))])
