"""Build click options from the declarations in `core/keywords.py`."""

from functools import cache
from pathlib import Path
from typing import Any

import click

from augctl.cli import console
from augctl.core.flags import convert_keywords_to_flags
from augctl.core.keywords import (
    ClassPatterns,
    DatasetPath,
    Option,
    PathLike,
    PathPatterns,
    RecipeSource,
    SampleList,
    get_options,
)

EXISTING_PATH = click.Path(exists=True, path_type=Path)
ANY_PATH = click.Path(path_type=Path)
TEXT_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
JSON_LINES = click.Option(["--json", "as_json"], is_flag=True, help="Print the records as JSON Lines.")
QUIET = click.Option(["-q", "--quiet"], is_flag=True, help="Print no progress or summary, only warnings.")


def build_options(keywords_type: type, *extra_options: click.Option) -> list[click.Parameter]:
    """Return the flags of a function's keywords, then `extra_options`, --jobs and --quiet."""
    declared = get_options(keywords_type)
    options = {name: _build_option(name, option) for name, option in declared.items() if option.has_flag}
    jobs = options.pop("jobs")
    return [*options.values(), *extra_options, jobs, QUIET]


@cache
def _build_option(name: str, option: Option) -> click.Option:
    flag = option.flag or name.replace("_", "-")
    declaration, help_text = f"--{flag}", convert_keywords_to_flags(option.help)
    settings: dict[str, Any] = {"metavar": option.metavar}
    if option.value_type is bool:
        settings |= {"is_flag": True, "default": option.default}
        if option.default is None:
            declaration = f"--{flag}/--no-{flag}"
        elif option.default:
            declaration, settings["flag_value"] = f"--no-{flag}", False
    elif option.bounds:
        settings |= {"type": click.IntRange(*option.bounds), "metavar": "N"}
    elif option.choices:
        settings["type"] = click.Choice(option.choices, case_sensitive=False)
    elif option.value_type in (PathLike, SampleList):
        settings["type"] = TEXT_FILE
    elif option.value_type is DatasetPath:
        settings["type"] = EXISTING_PATH
    elif option.value_type in (PathPatterns, ClassPatterns):
        settings |= {"multiple": True, "metavar": option.metavar or "PATTERN"}
        help_text += " May be repeated."
    elif option.value_type is RecipeSource:
        settings["shell_complete"] = _complete_recipe
    default = option.default_text or option.fallback or option.default
    if default not in (None, ()) and not isinstance(default, bool):
        help_text += f"  [default: {default}]"
    short_flags = [option.short_flag] if option.short_flag else []
    return click.Option([*short_flags, declaration, name], help=help_text, **settings)


def _complete_recipe(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    # Importing `pipeline.recipes` for these names would import NumPy.
    built_in = (path.stem for path in (Path(__file__).parents[1] / "pipeline/recipes").glob("*.toml"))
    padded = Path(prefix + "x")  # The padding keeps `Path` from dropping a trailing separator.
    files = (str(path) for path in padded.parent.glob("*.toml") if path.name.startswith(padded.name[:-1]))
    return sorted([*(name for name in built_in if name.startswith(prefix)), *files])


def to_keywords(parameters: dict[str, Any]) -> Any:
    """Convert a command's parsed parameters to the keywords of its public function."""
    keywords = {name: value for name, value in parameters.items() if name not in ("as_json", "quiet")}
    if parameters["quiet"]:
        return keywords | {"notify": console.print_if_warning}
    return keywords | {"notify": console.print_notice, "progress": console.show_progress}
