"""Warnings with remedies, and one error from several."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.notices import WarningNotice
from augctl.core.remedies import Remedy, append_remedies


@dataclass(frozen=True)
class RemedyWarning(WarningNotice):
    """A warning whose text ends with `remedy`."""

    remedy: Remedy = field(compare=False)


def make_warning(cause: str, remedy: Remedy) -> RemedyWarning:
    [text] = append_remedies([cause], [remedy])
    return RemedyWarning(text, remedy)


def merge_errors(errors: Sequence[DataError]) -> DataError:
    """Return one error that reports all `errors`.

    Those with the same choice of remedies share them, because a description cannot repeat a key.
    """
    groups = group_by_key(errors, lambda error: tuple(remedy.text for remedy in error.remedies))
    group_errors = [
        DataError(
            *dict.fromkeys(cause for error in group for cause in error.causes),
            remedies=list(map(_merge_remedies, zip(*(error.remedies for error in group), strict=True))),
        )
        for group in groups.values()
    ]
    merged = DataError(*(line for error in group_errors for line in error.args))
    merged.remedies = tuple(remedy for error in group_errors for remedy in error.remedies)
    return merged


def _merge_remedies(remedies: Sequence[Remedy]) -> Remedy:
    """Return the first of `remedies`, with the union of their entries, which must be lists or tables."""
    first, *others = remedies
    entries = dict(first.entries)
    for other in others:
        for key, value in other.entries.items():
            is_table = isinstance(value, dict)
            entries[key] = entries[key] | value if is_table else [*dict.fromkeys(entries[key] + value)]
    return Remedy(first.text, entries, first.options)
