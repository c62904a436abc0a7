from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import WriteKeywords


@click.command("replay", params=options.build_options(WriteKeywords, options.JSON_LINES))
@click.argument("manifest", type=options.ANY_PATH)
@click.argument("data", type=options.EXISTING_PATH)
@click.argument("out", type=options.ANY_PATH)
@click.option(
    "--only", multiple=True, metavar="ID[,...]", help="Add or repair only these cases. May be repeated."
)
def command(**parameters: Any) -> None:
    """Rebuild a dataset from its manifest and the originals.

    The hashes of the originals are checked before the run, and those of the outputs after it.

    \b
    augctl replay manifest.jsonl data out
    augctl replay manifest.jsonl data out --only case07_aug003
    """
    console.print_result(augctl.replay(**options.to_keywords(parameters)), parameters["as_json"])
