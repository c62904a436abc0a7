"""The description of a dataset: the user's settings in augctl.toml. Every key is optional."""

import math
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct

from augctl.analysis.modality import MODALITY_BY_WORD, PET_CODE
from augctl.core import validators
from augctl.core.class_ids import format_class_id, parse_colour_class
from augctl.core.errors import DataError, UsageError
from augctl.core.grid import Vector, to_triple
from augctl.core.label_maps import is_colour_class
from augctl.core.options import Modality
from augctl.core.orientation import format_orientation, parse_orientation
from augctl.core.remedies import format_entry
from augctl.core.strings import normalize_name, suggest_choice
from augctl.io import formats
from augctl.io.text import read_text

DESCRIPTION_FILE = "augctl.toml"
CLASS_PATTERN = re.compile(r"-?\d{1,10}|#[0-9a-fA-F]{6}")
SUGGESTED_MODALITIES = ("ct", "mri", "pet", "adc", "relative", "quantitative")
# These keys are already applied to the files in OUT, so OUT's description omits them.
APPLIED_KEYS = (
    "spacing",
    "threshold",
    "label_grid",
    "channel_grid",
    "label_orientation",
    "label_pairing",
    "case_spacing",
    "class_map",
    "alpha",
    "exif",
    "skipped_cases",
    "inverted_cases",
    "negative_cases",
)
type ColumnRole = Literal["case", "split", "fold", "patient", "group", "ignore"]
type NamedPatterns = tuple[tuple[str, str], ...]  # (name, pattern) pairs; the name may be empty


class Description(Struct, frozen=True):
    images: NamedPatterns = ()
    labels: NamedPatterns = ()
    masks: NamedPatterns | None = None
    patient: str | None = None
    held_out: tuple[str, ...] = ()
    training: tuple[str, ...] = ()
    skipped_cases: tuple[str, ...] = ()
    inverted_cases: tuple[str, ...] = ()
    negative_cases: tuple[str, ...] = ()
    columns: dict[str, ColumnRole] = {}  # by case-folded heading
    ignored_tables: tuple[str, ...] = ()
    distinct: tuple[tuple[str, ...], ...] = ()
    folds: str | Literal[False] | None = None
    classes: dict[int, str] = {}
    class_map: tuple[tuple[int | str, int | str], ...] = ()  # (class, its replacement) pairs, by id or name
    optional_structures: tuple[str, ...] = ()
    alpha: Literal["mask", "ignore"] | None = None
    background: int | None = None
    ignore: int | Literal["none"] | None = None
    instances: bool | None = None
    lesion: tuple[int | str, ...] = ()
    region: tuple[int | str, ...] = ()
    modality: tuple[tuple[str, Modality], ...] = ()  # (channel name or "", modality) pairs
    channel_names: tuple[str, ...] = ()
    spacing: Vector | None = None
    case_spacing: tuple[tuple[str, Vector], ...] = ()  # (pattern of cases, spacing) pairs
    threshold: float | None = None
    label_grid: Literal["image", "header", "resize"] | None = None
    label_orientation: tuple[tuple[str, str], ...] = ()  # (pattern of cases, orientation) pairs
    label_pairing: tuple[tuple[str, tuple[str, ...]], ...] = ()  # (case or image, label paths) pairs
    channel_grid: Literal["header"] | None = None
    check_alignment: bool = True
    exif: Literal["shown", "stored"] | None = None
    raw_entries: dict[str, Any] = {}  # the unvalidated TOML values, by normalized key

    @property
    def unnamed_modalities(self) -> tuple[Modality, ...]:
        """The modalities that name no channel: one for all channels, or one per channel in order."""
        return tuple(modality for name, modality in self.modality if not name)

    def extend_entry(self, key: str, value: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
        """Return the entry `key` with the items of `value` added, for a remedy. TOML allows a key once."""
        current = self.raw_entries.get(key)
        if isinstance(value, Mapping):
            return {key: {**(current or {}), **value}}
        return {key: [*_to_list(current or []), *value]}


def parse_class_id(value: Any) -> int:
    text = str(value).strip()
    if not CLASS_PATTERN.fullmatch(text):
        raise validators.make_usage_error("a class such as 2, or a colour such as #ff0000", value)
    return parse_colour_class(text) if text.startswith("#") else int(text)


def to_class_value(class_id: int) -> int | str:
    """Return the class as a description spells it: a colour such as "#ff0000", or else the integer."""
    return format_class_id(class_id) if is_colour_class(class_id) else class_id


def parse_modality(value: Any) -> Modality:
    name = _parse_text(value).lower()
    name = "pet" if name == PET_CODE else name
    if name not in MODALITY_BY_WORD:
        raise UsageError(f"the modality '{name}' is not known; {suggest_choice(name, SUGGESTED_MODALITIES)}")
    return MODALITY_BY_WORD[name]


def _parse_text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise validators.make_usage_error("text in quotes", value)
    return value.strip()


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_parse_text, _to_list(value)))


def _make_named_parser(parse_item: Callable[[Any], Any]) -> Callable[[Any], tuple[tuple[str, Any], ...]]:
    """Return a parser of one value, a list or a table, which gives (name, parsed value) pairs."""

    def parse_values(value: Any) -> tuple[tuple[str, Any], ...]:
        items = value.items() if isinstance(value, dict) else [("", item) for item in _to_list(value)]
        return tuple((name, parse_item(item)) for name, item in items)

    return parse_values


def _parse_class_names(value: Any) -> dict[int, str]:
    if not isinstance(value, dict):
        raise validators.make_usage_error('a table such as { 1 = "kidney", 2 = "tumour" }', value)
    # nnU-Net writes the name before the class id, so either order is accepted.
    pairs = [(key, item) if isinstance(item, int) else (item, key) for key, item in value.items()]
    return {parse_class_id(class_id): _parse_text(name) for name, class_id in pairs}


def _parse_column_roles(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise validators.make_usage_error('a table such as { PID = "patient", batch = "ignore" }', value)
    check_role = validators.make_choice_validator(*get_args(ColumnRole.__value__))
    return {normalize_name(heading.strip()): check_role(role) for heading, role in value.items()}


def _parse_class_list(value: Any) -> tuple[int | str, ...]:
    return tuple(
        parse_class_id(item) if CLASS_PATTERN.fullmatch(str(item)) else _parse_text(item)
        for item in _to_list(value)
    )


def _parse_class_map(value: Any) -> tuple[tuple[int | str, ...], ...]:
    if not isinstance(value, dict):
        raise validators.make_usage_error('a table such as { 128 = 127, cyst = "background" }', value)
    return tuple(_parse_class_list([source, target]) for source, target in value.items())


def _parse_ignore_class(value: Any) -> int | str:
    return "none" if value is False or str(value).lower() == "none" else parse_class_id(value)


def _parse_spacing(value: Any) -> Vector:
    """Parse a spacing in mm in (x, y[, z]) order, and return it in (z, y, x) order."""
    if not isinstance(value, list) or len(value) not in (2, 3):
        raise validators.make_usage_error(
            "a size in mm for x, y and perhaps z, such as [1.4, 1.4, 10]", value
        )
    return to_triple(float(validators.make_number_validator(1e-9, 1e6)(size)) for size in [*value, 1][2::-1])


def _parse_case_spacing(value: Any) -> tuple[tuple[str, Vector], ...]:
    if not isinstance(value, dict):
        raise validators.make_usage_error('a table such as { "sub-03*" = [0.5, 0.5] }', value)
    return tuple((pattern, _parse_spacing(spacing)) for pattern, spacing in value.items())


def _parse_orientations(value: Any) -> tuple[tuple[str, str], ...]:
    pairs = []
    for pattern, text in value.items() if isinstance(value, dict) else [("*", value)]:
        if not (orientation := parse_orientation(_parse_text(text))):
            raise validators.make_usage_error(
                'the label\'s axes along x, y and perhaps z, such as "x,-y"', text
            )
        pairs.append((pattern, format_orientation(orientation)))
    return tuple(pairs)


def _parse_pairing(value: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not isinstance(value, dict) or not all(value.values()):
        raise validators.make_usage_error('a table such as { case1 = "masks/task-8.png" }', value)
    return tuple((name, _parse_texts(paths)) for name, paths in value.items())


PARSERS: dict[str, Callable[[Any], Any]] = {
    "images": _make_named_parser(_parse_text),
    "labels": _make_named_parser(_parse_text),
    "masks": _make_named_parser(_parse_text),
    "patient": _parse_text,
    "held_out": _parse_texts,
    "training": _parse_texts,
    "skipped_cases": _parse_texts,
    "inverted_cases": _parse_texts,
    "negative_cases": _parse_texts,
    "columns": _parse_column_roles,
    "ignored_tables": _parse_texts,
    "distinct": lambda value: tuple(map(_parse_texts, _to_list(value))),
    "folds": lambda value: False if value is False else _parse_text(value),
    "classes": _parse_class_names,
    "class_map": _parse_class_map,
    "optional_structures": _parse_texts,
    "alpha": validators.make_choice_validator("mask", "ignore"),
    "background": parse_class_id,
    "ignore": _parse_ignore_class,
    "instances": validators.validate_boolean,
    "lesion": _parse_class_list,
    "region": _parse_class_list,
    "modality": _make_named_parser(parse_modality),
    "channel_names": _parse_texts,
    "spacing": _parse_spacing,
    "case_spacing": _parse_case_spacing,
    "threshold": lambda value: float(validators.make_number_validator(math.ulp(0), 2**32)(value)),
    "label_grid": validators.make_choice_validator("image", "header", "resize"),
    "channel_grid": validators.make_choice_validator("header"),
    "label_orientation": _parse_orientations,
    "label_pairing": _parse_pairing,
    "check_alignment": validators.validate_boolean,
    "exif": validators.make_choice_validator("shown", "stored"),
}


def load_description(root: Path, path: Path | None) -> Description:
    """Load the description at `path`, or else the one in `root`. Return an empty one if there is none."""
    if path is None and root.is_dir():
        path = next((file for file in sorted(root.iterdir()) if file.name.lower() == DESCRIPTION_FILE), None)
    if path is None:
        return Description()
    try:
        table = tomllib.loads(read_text(path))
    except DataError as error:
        raise UsageError(*error.args) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path}: not valid TOML ({error}); inspect with `describe=True` prints an example"
        ) from None
    entries = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(entries) < len(table):
        raise UsageError(
            f"{path}: two of the keys {', '.join(table)} differ only in letter case, spaces or dashes;"
            " keep one"
        )
    parsed = {}
    for key, value in entries.items():
        if key not in PARSERS:
            raise UsageError(f"{path}: unknown key '{key}'; {suggest_choice(key, PARSERS)}")
        try:
            parsed[key] = PARSERS[key](value)
        except UsageError as error:
            raise error.add_context(f"{path}: {key}") from None
    return Description(**parsed, raw_entries=entries)


def match_pattern(pattern: str, *texts: str) -> bool:
    """Return whether `pattern` matches any of `texts`, ignoring case. Only `*` and `?` are wildcards."""
    escaped = normalize_name(pattern).replace("[", "[[]")
    return any(fnmatchcase(normalize_name(text), escaped) for text in texts)


def format_output_description(description: Description, resolved_entries: Mapping[str, Any] = {}) -> str:
    """Return the text of OUT's description. Patterns of read-only formats get the extension in OUT.

    `resolved_entries` replace those of `description`, and None removes one.
    """

    def convert_extensions(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: convert_extensions(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(convert_extensions, value))
        return formats.get_output_path(value) if formats.split_extension(value)[1] else value

    entries = {key: value for key, value in description.raw_entries.items() if key not in APPLIED_KEYS}
    entries |= resolved_entries
    if description.folds:  # OUT's documents all agree with its splits_final.json.
        del entries["folds"]
    patterns = (*description.images, *description.labels, *(description.masks or ()))
    # Files that differ only in their extension are renamed in OUT, so their patterns are omitted.
    are_distinct = len({convert_extensions(pattern) for _, pattern in patterns}) == len(patterns)
    for key in entries.keys() & {"images", "labels", "masks"}:
        entries[key] = convert_extensions(entries[key]) if are_distinct and entries[key] else None
    return "".join(f"{format_entry(key, value)}\n" for key, value in entries.items() if value is not None)
