"""The parameters of recipe steps: validators for each type of value, and functions that sample ranges."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from augctl.core.grid import ANATOMICAL_AXES, AXES
from augctl.core.random import RandomStream
from augctl.core.validators import make_choice_validator, make_number_validator, make_usage_error

LENGTH_PATTERN = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(px|mm|%)\s*", re.IGNORECASE)
MAX_LENGTH = 100_000  # In any unit.
AXIS_NAMES = {name.lower(): name for name in (*AXES[::-1], *ANATOMICAL_AXES, "plane", "normal", "all")}
DECIMAL_DIGITS = 6  # Sampled values are rounded, so that a manifest records exactly what was applied.


@dataclass(frozen=True)
class Param:
    """One key of a recipe."""

    default: Any  # It is None if the operation derives the default from the case.
    help: str
    validator: Callable[[Any], Any]  # It returns the normalized value, or raises UsageError.


class NumberParam(Param):
    """A number from `low` to `high`, inclusive."""

    def __init__(self, default: Any, help: str, low: float, high: float, integer: bool = False) -> None:
        super().__init__(default, help, make_number_validator(low, high, integer))


class RangeParam(Param):
    """A number or a [min, max] range to sample from, within the bounds `low` and `high`."""

    def __init__(self, default: Any, help: str, low: float, high: float, integer: bool = False) -> None:
        validate_bound = make_number_validator(low, high, integer)

        def validate_range(value: Any) -> Any:
            if not isinstance(value, list):
                return validate_bound(value)
            if len(value) != 2 or validate_bound(value[0]) > validate_bound(value[1]):
                raise make_usage_error("one number, or a range [min, max] with min <= max", value)
            return value

        super().__init__(default, help, validate_range)


def validate_length(value: Any) -> str:
    """Return `value`, a length such as "5 MM", in its normalized form "5mm"."""
    match = LENGTH_PATTERN.fullmatch(value) if isinstance(value, str) else None
    if not match or float(match[1]) > MAX_LENGTH:
        expectation = f'a length up to {MAX_LENGTH} with its unit, such as "10px", "5mm" or "2%"'
        raise make_usage_error(expectation, value)
    return match[1] + match[2].lower()


def validate_length_range(value: Any) -> Any:
    """Return `value`, a length or a [min, max] range of lengths, normalized."""
    if not isinstance(value, list):
        return validate_length(value)
    bounds = [parse_length(validate_length(bound)) for bound in value]
    if len(bounds) != 2 or bounds[0][1] != bounds[1][1] or bounds[0][0] > bounds[1][0]:
        raise make_usage_error("one length, or a range [min, max] in one unit with min <= max", value)
    return [validate_length(bound) for bound in value]


def build_per_axis_validator(validate_item: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a validator of one value for all axes, or of a list for x, y and optionally z."""

    def validate_items(value: Any) -> Any:
        if isinstance(value, list) and len(value) not in (2, 3):
            raise make_usage_error("one value, or a list for x, y and optionally z", value)
        return [validate_item(item) for item in value] if isinstance(value, list) else validate_item(value)

    return validate_items


def validate_axes(value: Any) -> list[str]:
    """Return `value`, an axis name or a list of them, as a list of canonical names."""
    names = value if isinstance(value, list) else [value]
    if not names:
        raise make_usage_error("at least one axis", value)
    return [AXIS_NAMES[make_choice_validator(*AXIS_NAMES)(name)] for name in names]


def validate_channel_indices(value: Any) -> Any:
    """Return `value` as "all" or as a sorted list of distinct channel indices."""
    if isinstance(value, str):
        return make_choice_validator("all")(value)
    indices = value if isinstance(value, list) else [value]
    if not indices:
        raise make_usage_error("at least one channel", value)
    return sorted({make_number_validator(0, 9999, integer=True)(index) for index in indices})


@lru_cache(maxsize=1024)
def parse_length(text: str) -> tuple[float, str]:
    """Return the number and the unit of a validated length."""
    match = LENGTH_PATTERN.fullmatch(text)
    assert match
    return float(match[1]), match[2]


def sample_uniform(rng: RandomStream, value: Any) -> float:
    """Sample uniformly from the range `value`, or return `value` if it is a single number."""
    return round(rng.sample_uniform(*value), DECIMAL_DIGITS) if isinstance(value, list) else value


def sample_integer(rng: RandomStream, value: Any) -> int:
    """Sample uniformly from the inclusive range `value`, or return `value` if it is a single integer."""
    return rng.sample_integer(*value) if isinstance(value, list) else value


def sample_length(rng: RandomStream, value: Any) -> str:
    """Sample uniformly from the range of lengths `value`, or return `value` if it is a single length."""
    if not isinstance(value, list):
        return str(value)
    (low, unit), (high, _) = map(parse_length, value)
    return f"{rng.sample_uniform(low, high):.{DECIMAL_DIGITS}f}{unit}"
