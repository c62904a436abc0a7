"""Validators of single values in options, descriptions and recipes.

A validator returns the normalized value, or raises `UsageError`.
"""

from collections.abc import Callable
from typing import Any

from augctl.core.errors import UsageError
from augctl.core.strings import suggest_choice


def make_usage_error(expectation: str, value: object) -> UsageError:
    return UsageError(f"expected {expectation}, found {value!r}")


def make_number_validator(low: float, high: float, integer: bool = False) -> Callable[[Any], float]:
    """Return a validator of numbers from `low` to `high`, inclusive. It rejects booleans."""

    def validate_number(value: Any) -> float:
        number_types = int if integer else int | float
        if isinstance(value, bool) or not isinstance(value, number_types) or not low <= value <= high:
            if integer:
                raise make_usage_error(f"an integer from {int(low):,} to {int(high):,}", value)
            raise make_usage_error(f"a number from {low:g} to {high:g}", value)
        return value

    return validate_number


def validate_boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise make_usage_error("true or false", value)
    return value


def make_choice_validator(*choices: str) -> Callable[[Any], str]:
    """Return a validator that matches `choices`, ignoring letter case and surrounding whitespace."""

    def validate_choice(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise UsageError(f"{value!r} is not known; {suggest_choice(str(value), choices)}")
        return value.strip().lower()

    return validate_choice
