"""Recipes: the built-in TOML files, and the parser, which validates steps against the operation table."""

import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from augctl.core import limits, validators
from augctl.core.errors import DataError, UsageError
from augctl.core.options import Interpolation
from augctl.core.strings import format_keyword, suggest_choice
from augctl.io.text import read_text
from augctl.ops import MIXES, OPERATIONS
from augctl.ops.base import SpatialOp
from augctl.ops.params import NumberParam, Param

BUILT_IN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
ONE_OF = "one_of"
PROBABILITY_PARAM = NumberParam(1, "the probability of the step", 0, 1)


class RecipeStep(Struct, frozen=True):
    op: str
    settings: dict[str, Any]  # `p` and the keys of the operation, with all defaults filled in.
    choices: tuple[RecipeStep, ...] = ()  # The alternatives of a `one_of` step.

    @property
    def p(self) -> float:
        return float(self.settings["p"])


class Recipe(Struct, frozen=True):
    """A validated recipe. The fields are its TOML keys, which `SETTINGS` describes."""

    steps: tuple[RecipeStep, ...] = ()
    border: str | float = "auto"
    interpolation: Interpolation = "linear"
    labels: Literal["auto", "nearest", "smooth"] = "auto"
    label_fill: int | str | None = None
    meant_for: str | None = None
    mix_fraction: float = 1

    def get_mix_number(self, sample_index: int) -> int:
        """Return which of its host's mixes a sample of a mixing run is, from 1, or 0 if it is not mixed."""
        previous, current = (
            math.ceil(round(index * self.mix_fraction, 6)) for index in (sample_index - 1, sample_index)
        )
        return current if current > previous else 0

    @property
    def active_steps(self) -> list[RecipeStep]:
        """The steps and choices with a nonzero probability."""
        return [step for step in _walk_steps(self.steps) if step.p]

    @property
    def has_mirroring_step(self) -> bool:
        """Whether any step with a nonzero probability mirrors the sample."""
        operations = (OPERATIONS.get(step.op) for step in self.active_steps)
        return any(isinstance(operation, SpatialOp) and operation.mirrors for operation in operations)


def _validate_border(value: Any) -> Any:
    if isinstance(value, str):
        return validators.make_choice_validator("auto", "background", "mirror", "edge")(value)
    return float(validators.make_number_validator(-1e30, 1e30)(value))


def _validate_label_fill(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return validators.make_number_validator(0, 2**16 - 1, integer=True)(value)


SETTINGS = {
    "border": Param(
        "auto", "the border mode: auto, background, mirror, edge, or a fill value", _validate_border
    ),
    "interpolation": Param(
        "linear",
        "the interpolation of images: linear or cubic",
        validators.make_choice_validator("linear", "cubic"),
    ),
    "labels": Param(
        "auto",
        "the interpolation of labels: nearest; auto, which also reconnects thin structures; or smooth,"
        " which takes the class with the largest weight",
        validators.make_choice_validator("auto", "nearest", "smooth"),
    ),
    "label_fill": Param(
        None, "the class, by id or name, of a filled border; by default background", _validate_label_fill
    ),
    "meant_for": Param(
        None,
        "ct, mri, histology or microscopy; other data gets a warning",
        validators.make_choice_validator("ct", "mri", "histology", "microscopy"),
    ),
    "mix_fraction": NumberParam(
        1, "the fraction of the samples of carvemix that are mixed; the others get only the steps", 0.01, 1
    ),
}


def resolve_recipe_path(name: str) -> Path:
    """Return the path for `name`, which is a built-in recipe, a path, or `-` for standard input."""
    if name.lower() in BUILT_IN_RECIPES and not Path(name).is_file():
        return BUILT_IN_RECIPES[name.lower()]
    if name != "-" and not Path(name).exists():
        raise UsageError(
            f"recipe '{name}' is neither a file nor a built-in name; {suggest_choice(name, BUILT_IN_RECIPES)}"
        )
    return Path(name)


def load_recipe(name: str) -> Recipe:
    """Read and parse the recipe `name`, which is a built-in recipe, a path, or `-`."""
    path = resolve_recipe_path(name)
    try:
        text = read_text(path)
    except DataError as error:
        raise UsageError(*error.args) from None
    try:
        return parse_recipe(text)
    except UsageError as error:
        raise error.add_context(f"recipe {name}") from None


def parse_recipe(text: str) -> Recipe:
    """Parse and validate the TOML `text`. Raise `UsageError` if it is not a valid recipe."""
    try:
        table = _normalize_keys(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not valid TOML ({error}); `augctl recipes default` prints an example") from None
    step_tables = table.pop("steps", None)
    settings = _validate_settings(table, SETTINGS, "steps")
    steps = _parse_steps(step_tables, "step ", depth=0)
    _validate_step_count(sum(1 for _ in _walk_steps(steps)))
    return Recipe(tuple(steps), **settings)


def _walk_steps(steps: Sequence[RecipeStep]) -> Iterator[RecipeStep]:
    """Yield `steps` and, recursively, their choices."""
    for step in steps:
        yield step
        yield from _walk_steps(step.choices)


def _validate_step_count(step_count: int) -> None:
    if step_count > limits.MAX_STEPS:
        raise UsageError(f"there are at least {step_count} steps, over the limit of {limits.MAX_STEPS}")


def _normalize_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    normalized = {_normalize_key(key): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise UsageError(f"two of the keys {', '.join(table)} differ only in spelling; keep one")
    return normalized


def _validate_settings(
    table: Mapping[str, Any], params: Mapping[str, Param], *other_keys: str
) -> dict[str, Any]:
    """Return the defaults of `params`, updated with the validated values of `table`.

    `other_keys` are valid keys that the caller handles. They are only suggested for an unknown key.
    """
    values = {key: param.default for key, param in params.items()}
    for key, value in table.items():
        if key not in params:
            if key in SETTINGS:
                raise UsageError(f"unknown key '{key}'; put it above the first step")
            raise UsageError(f"unknown key '{key}'; {suggest_choice(key, [*params, *other_keys])}")
        try:
            values[key] = params[key].validator(value)
        except UsageError as error:
            raise error.add_context(key) from None
    return values


def _parse_steps(tables: Any, location_prefix: str, depth: int) -> list[RecipeStep]:
    """Parse a list of step tables, which is nested in `depth` levels of `one_of`."""
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError("expected one or more [[steps]] tables, each with an op")
    _validate_step_count(max(len(tables), depth))
    steps = []
    for index, table in enumerate(tables, 1):
        location = f"{location_prefix}{index}"
        try:
            settings = _normalize_keys(table)
            name = _normalize_key(str(settings.pop("op", "")))
            if name != ONE_OF and name not in OPERATIONS:
                problem = f"unknown op '{name}'" if name else "the key 'op' is missing"
                raise UsageError(f"{problem}; {suggest_choice(name, [*OPERATIONS, ONE_OF])}")
            location += f" ({name})"
            if name in MIXES:
                raise UsageError(
                    f"a mix cannot be a step of a recipe; run carvemix with {format_keyword('method', name)}"
                )
            if name == ONE_OF:
                choices = settings.pop("steps", None)
                settings = _validate_settings(settings, {"p": PROBABILITY_PARAM}, "steps")
                steps.append(RecipeStep(name, settings, tuple(_parse_steps(choices, "choice ", depth + 1))))
            else:
                settings = _validate_settings(settings, {"p": PROBABILITY_PARAM, **OPERATIONS[name].params})
                steps.append(RecipeStep(name, settings))
        except UsageError as error:
            raise error.add_context(location) from None
    return steps
