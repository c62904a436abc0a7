from pathlib import Path
from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import SheetKeywords


@click.command("preview", params=options.build_options(SheetKeywords))
@click.argument("data", type=options.EXISTING_PATH)
@click.argument("png", type=click.Path(dir_okay=False, path_type=Path))
def command(**parameters: Any) -> None:
    """Plot a contact sheet of the samples that a run would write.

    \b
    augctl preview data sheet.png -r mri
    augctl preview data sheet.png --carvemix
    """
    console.print_lines([str(augctl.contact_sheet(**options.to_keywords(parameters)))])
