from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import ExpandKeywords


@click.command("expand", params=options.build_options(ExpandKeywords, options.JSON_LINES))
@click.argument("data", type=options.EXISTING_PATH)
@click.argument("out", type=options.ANY_PATH)
def command(**parameters: Any) -> None:
    """Write new samples of each case, using a recipe.

    OUT gets DATA's layout and format, folds that cannot leak, and a manifest. Repeat the
    command to resume an interrupted run or to update OUT. The recipe is `default` unless you name one.

    \b
    augctl expand data out
    augctl expand data out -n 20 -r mri --seed 1
    augctl expand data $nnUNet_raw/Dataset501_Mine --layout nnunet
    """
    console.print_result(augctl.expand(**options.to_keywords(parameters)), parameters["as_json"])
