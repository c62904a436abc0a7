"""Validate the keywords that `core/keywords.py` declares, and convert them to the inputs of a run."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from copy import replace
from pathlib import Path
from typing import Any

from msgspec import UNSET

from augctl.core import validators
from augctl.core.errors import UsageError
from augctl.core.keywords import (
    ALL_OPTIONS,
    AxisLetters,
    ClassPatterns,
    ClassSwaps,
    ClassValue,
    ClassValues,
    DatasetPath,
    MixOutputKeywords,
    ModalityNames,
    Option,
    PathLike,
    PathPatterns,
    RecipeSource,
    SampleKeywords,
    SampleList,
    SeriesSelectors,
    get_options,
)
from augctl.core.notices import NoticeCallback, ProgressCallback
from augctl.core.options import ClassPairs, MixRequest, Modality, RunOptions
from augctl.core.strings import format_keyword, suggest_choice
from augctl.dataset.inventory import Selection
from augctl.discovery import description
from augctl.discovery.description import Description, parse_class_id, parse_modality
from augctl.discovery.tree import get_data_root
from augctl.pipeline import recipes
from augctl.pipeline.recipes import Recipe


def _make_integer_validator(low: int, high: int) -> Callable[[Any], int]:
    validate_range = validators.make_number_validator(low, high, integer=True)

    def validate_integer(value: Any) -> int:
        # NumPy's integers are accepted. True is `Integral` too, but is rejected.
        if isinstance(value, numbers.Integral) and value is not True:
            value = int(value)
        return int(validate_range(value))

    return validate_integer


def _make_type_validator(expected_type: Any, expectation: str) -> Callable[[Any], Any]:
    def validate_type(value: Any) -> Any:
        if not isinstance(value, expected_type):
            raise validators.make_usage_error(expectation, value)
        return value

    return validate_type


_validate_string = _make_type_validator(str, "a string")
_validate_name = _make_type_validator(str | os.PathLike, "a sample name")
_validate_callable = _make_type_validator(Callable, "a callable")


def _parse_path(value: Any) -> Path:
    return Path(_make_type_validator(str | os.PathLike, "a path")(value))


def _to_list(value: Any) -> list[Any]:
    """Convert an iterable, a single value or a comma-separated string to a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def _parse_patterns(value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(map(_validate_string, _to_list(value)))


def _parse_sample_list(value: Any) -> Path | tuple[str, ...]:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    return tuple(os.fspath(_validate_name(name)) for name in _to_list(value))


def _parse_modalities(value: Any) -> tuple[Modality, ...]:
    return tuple(map(parse_modality, _to_list(value or ())))


def _parse_swaps(value: Any) -> ClassPairs:
    if isinstance(value, str) and value.strip().lower() == "none":
        return ()
    items = _to_list(value.items() if isinstance(value, Mapping) else value)
    pairs = [item.split(":") if isinstance(item, str) else _to_list(item) for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise validators.make_usage_error("pairs such as '2:3,4:5', or 'none'", value)
    swaps = tuple((parse_class_id(first), parse_class_id(second)) for first, second in pairs)
    if len({class_id for pair in swaps for class_id in pair}) < 2 * len(swaps):
        raise validators.make_usage_error("each class at most once", value)
    return swaps


def _parse_selectors(value: Any) -> tuple[str, ...]:
    selectors = tuple(map(_validate_string, _to_list(value or ())))
    if not all(selectors) or len(set(selectors)) < len(selectors):
        raise validators.make_usage_error("distinct series, such as 'ct,pet'", value)
    return selectors


def _parse_class_patterns(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    items = (
        value.items()
        if isinstance(value, Mapping)
        else (text.partition("=")[::2] for text in _parse_patterns(value))
    )
    rules = tuple(
        (_validate_string(name).strip(), tuple(map(str, _to_list(patterns)))) for name, patterns in items
    )
    if not all(name and patterns and all(patterns) for name, patterns in rules):
        raise validators.make_usage_error("a name and patterns, such as 'tumour=GTV*,CTV'", value)
    return rules


def _parse_axes(value: Any) -> str:
    axes: str = _validate_string(value).strip().lower()
    if not {*"yx"} <= {*axes} <= {*"nczyx"} or len({*axes}) < len(axes):
        raise validators.make_usage_error("y, x and any of n, c and z, such as 'nyxc'", value)
    return axes


VALIDATORS_BY_TYPE: dict[Any, Callable[[Any], Any]] = {
    bool: validators.validate_boolean,
    str: _validate_string,
    PathLike: _parse_path,
    DatasetPath: _parse_path,
    RecipeSource: lambda value: value if isinstance(value, str) else str(_parse_path(value)),
    SampleList: _parse_sample_list,
    PathPatterns: _parse_patterns,
    ModalityNames: _parse_modalities,
    ClassValue: parse_class_id,
    ClassValues: lambda value: tuple(sorted(set(map(parse_class_id, _to_list(value))))),
    ClassSwaps: _parse_swaps,
    ClassPatterns: _parse_class_patterns,
    SeriesSelectors: _parse_selectors,
    AxisLetters: _parse_axes,
    NoticeCallback: _validate_callable,
    ProgressCallback: _validate_callable,
}
DEFAULTS = {name: option.default for name, option in ALL_OPTIONS.items()}
FILE_KEYWORDS = [
    name for name, option in ALL_OPTIONS.items() if option.value_type in (PathLike, RecipeSource, SampleList)
]


def _get_validator(option: Option) -> Callable[[Any], Any]:
    """Return a function that normalizes a value of `option`, or raises `UsageError`."""
    if option.bounds:
        return _make_integer_validator(*option.bounds)
    if option.choices:
        return validators.make_choice_validator(*option.choices)
    return VALIDATORS_BY_TYPE[option.value_type]


class ParsedOptions:
    """Validated keywords. One that is omitted or None takes its value from `base`, or its default."""

    def __init__(
        self, keywords: Mapping[str, Any], keywords_type: type, base: ParsedOptions | None = None
    ) -> None:
        self._values: dict[str, Any] = dict(base._values if base else DEFAULTS)
        options = get_options(keywords_type)
        for name, value in keywords.items():
            if name not in options:
                raise UsageError(f"unexpected keyword '{name}'; {suggest_choice(name, options)}")
            try:
                if value is not None:
                    self._values[name] = _get_validator(options[name])(value)
            except UsageError as error:
                raise error.add_context(f"`{name}`") from None
        self._check_conflicts()

    def _check_conflicts(self) -> None:
        if self["copies"] is not None and self["count"]:
            raise UsageError(
                f"{format_keyword('copies', self['copies'])} and {format_keyword('count', self['count'])}"
                " are mutually exclusive; pass only one"
            )
        if self["exact"] and self["align"] not in (None, "auto"):
            raise UsageError(
                "`exact=True` does not align the donor,"
                f" so it excludes {format_keyword('align', self['align'])}; pass only one"
            )
        if self["lesion_mode"] not in (None, "auto") and (
            self["exact"] or self["method"] not in (None, "carvemix")
        ):
            other = "`exact=True`" if self["exact"] else format_keyword("method", self["method"])
            raise UsageError(
                f"{format_keyword('lesion_mode', self['lesion_mode'])} applies to a fitted carvemix,"
                f" so it excludes {other}; pass only one"
            )
        stdin_keywords = [f"`{name}`" for name in FILE_KEYWORDS if str(self[name]) == "-"]
        if len(stdin_keywords) > 1:
            raise UsageError(
                f"{' and '.join(stdin_keywords)} are set to '-', but only one option can read stdin;"
                " pass a file instead"
            )

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def _get_or_fallback(self, name: str) -> Any:
        return ALL_OPTIONS[name].fallback if self[name] is None else self[name]

    def copy_with_defaults(self, *names: str) -> ParsedOptions:
        """Return a copy in which the keywords in `names` are reset to their defaults."""
        copy = ParsedOptions({}, SampleKeywords, base=self)
        copy._values |= {name: DEFAULTS[name] for name in names}
        return copy

    def list_non_default(self, names: Iterable[str]) -> list[str]:
        """Return the keywords in `names` whose values differ from their defaults."""
        return [name for name in names if self[name] != DEFAULTS[name]]

    def list_file_paths(self) -> list[Path]:
        """Return the paths of the files that the keywords name."""
        return [Path(self[name]) for name in FILE_KEYWORDS if isinstance(self[name], str | Path)]

    def reject_mix_options(self, required_option: str) -> None:
        """Raise `UsageError` if a mix option is set. `required_option` is the keyword that enables mixing."""
        if names := self.list_non_default(get_options(MixOutputKeywords)):
            option = format_keyword(names[0], False) if self[names[0]] is False else f"`{names[0]}`"
            raise UsageError(f"{option} applies only to mixing; add {required_option}")

    def load_description(self, data: Path) -> Description:
        """Load the description of `data`, and override the keys that have a corresponding keyword set."""
        loaded = description.load_description(get_data_root(data), self["dataset"])
        values = {
            "patient": self["group_by"],
            "background": self["background_label"],
            "modality": tuple(("", modality) for modality in self["modality"]) or None,
            "instances": self["instances"],
        }
        overrides: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        for key in ("images", "labels", "masks"):
            # A table of pairs replaces the description's image and label patterns.
            if self[key] or (self["pairs"] and key != "masks"):
                overrides[key] = tuple(("", pattern) for pattern in self[key])
        retained_entries = {key: value for key, value in loaded.raw_entries.items() if key not in overrides}
        return replace(loaded, **overrides, raw_entries=retained_entries)

    def build_selection(self, data: Path) -> Selection:
        return Selection(
            self.load_description(data),
            self["pairs"],
            self["cases"],
            self["skip_unpaired"],
            self["splits"],
            self["layout"] == "nnunet",
        )

    def load_recipe(self, is_mixing: bool) -> Recipe:
        """Load the recipe. If `recipe` is unset, mixes and runs with `copies=0` get an empty one."""
        if (is_mixing or self["copies"] == 0) and not self["recipe"]:
            return Recipe()
        return recipes.load_recipe(self["recipe"] or "default")

    def build_run_options(self, is_mixing: bool, dataset_description: Description) -> RunOptions:
        mix = MixRequest(
            method=self._get_or_fallback("method"),
            exact=self["exact"],
            align=self._get_or_fallback("align"),
            harmonize=self["harmonize"] and not self["exact"],
            lesion_labels=self["lesion_labels"],
            save_regions=self["save_regions"],
            lesion_mode=UNSET if self["lesion_mode"] in (None, "auto") else self["lesion_mode"],
        )
        if self["copies"] == 0 and (is_mixing or not self["originals"] or self["layout"] != "nnunet"):
            raise UsageError(
                "`copies`: expected an integer of at least 1, found 0,"
                " which is valid only for expand with `layout='nnunet'` and the originals"
            )
        return RunOptions(
            copies=None if self["count"] else self._get_or_fallback("copies"),
            count=self["count"],
            originals=self["originals"],
            layout=self["layout"],
            modality=dataset_description.unnamed_modalities,
            background_label=dataset_description.background,
            swap_labels=self["swap_labels"],
            instances=dataset_description.instances if self["instances"] is None else self["instances"],
            group_by=dataset_description.patient,
            mix=mix if is_mixing else None,
            balance=self["balance"] or UNSET,
        )
