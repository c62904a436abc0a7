"""The reference text that `augctl recipes` prints, generated from the recipes and the operation table."""

import json
from collections.abc import Iterator

from augctl.core.errors import UsageError
from augctl.core.strings import suggest_choice
from augctl.ops import FAMILIES, MIXES, OPERATIONS
from augctl.pipeline.recipes import BUILT_IN_RECIPES, ONE_OF, PROBABILITY_PARAM

ONE_OF_HELP = "Apply one of the steps in its `steps` list, selected with equal probability."


def read_recipe_summary(name: str) -> str:
    """Return the first comment line of the built-in recipe `name`."""
    return BUILT_IN_RECIPES[name].read_text("utf-8").partition("\n")[0].removeprefix("# ")


def format_listing() -> Iterator[str]:
    """Yield the lines that list every recipe and operation with its summary."""
    yield "Recipes"
    yield from (f"  {name:<16}{read_recipe_summary(name)}" for name in BUILT_IN_RECIPES)
    for family, operations in FAMILIES.items():
        yield from ("", family, *(f"  {operation.name:<16}{operation.help}" for operation in operations))
    yield from ("", "Choice", f"  {ONE_OF:<16}{ONE_OF_HELP}")


def format_as_toml(name: str) -> str:
    """Return the TOML of the built-in recipe `name`, or of a step of that operation with its defaults."""
    name = name.lower()
    if name in BUILT_IN_RECIPES:
        return BUILT_IN_RECIPES[name].read_text("utf-8")
    if name == ONE_OF:
        return (
            f'# {ONE_OF_HELP}\n[[steps]]\nop = "{ONE_OF}"\nsteps = [{{ op = "blur" }}, {{ op = "sharpen" }}]'
        )
    if name not in OPERATIONS:
        hint = suggest_choice(name, [*BUILT_IN_RECIPES, *OPERATIONS, ONE_OF])
        raise UsageError(f"'{name}' is neither a recipe nor an operation; {hint}")
    if name in MIXES:
        return f"# {MIXES[name].help}\n# It precedes any recipe: augctl carvemix DATA OUT --method {name}"
    lines = [f"# {OPERATIONS[name].help}", "[[steps]]", f'op = "{name}"']
    for key, param in {"p": PROBABILITY_PARAM, **OPERATIONS[name].params}.items():
        if param.default is None:
            lines.append(f"# {key}: {param.help}")
        else:
            lines.append(f"{key} = {json.dumps(param.default)}  # {param.help}")
    return "\n".join(lines)
