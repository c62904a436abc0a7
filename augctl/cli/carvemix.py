from typing import Any

import click

import augctl
from augctl.cli import console, options
from augctl.core.keywords import CarvemixKeywords


@click.command("carvemix", params=options.build_options(CarvemixKeywords, options.JSON_LINES))
@click.argument("data", type=options.EXISTING_PATH)
@click.argument("out", type=options.ANY_PATH)
def command(**parameters: Any) -> None:
    """Write new samples that paste a donor's lesion into a host.

    Each case is the host of --copies mixes, whose donors are other patients. A recipe is applied
    after the mix if you name one.

    \b
    augctl carvemix data out
    augctl carvemix data out --count 500 -r default
    augctl carvemix liver out --lesion-labels 2
    augctl carvemix hearts out --method splice
    """
    console.print_result(augctl.carvemix(**options.to_keywords(parameters)), parameters["as_json"])
