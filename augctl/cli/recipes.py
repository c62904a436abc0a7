import click

from augctl.cli import console


@click.command("recipes")
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the recipes and operations, or print one.

    A recipe's NAME prints it as TOML, as a template for your own. An operation's NAME prints a step
    with all its keys.

    \b
    augctl recipes
    augctl recipes mri > mine.toml
    augctl recipes elastic >> mine.toml
    """
    from augctl.pipeline.recipes import reference

    console.print_lines(reference.format_as_toml(name).splitlines() if name else reference.format_listing())
