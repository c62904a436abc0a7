"""Remedies for a stop. They are data, so that tests can apply each one that a user is shown."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from augctl.core.strings import format_keyword


@dataclass(frozen=True)
class Remedy:
    """One interpretation of the data, with the settings that select it.

    Without settings, `text` is an instruction that the user must carry out, such as "export them as PNG".
    """

    text: str  # a condition or a purpose, such as "if they are one structure"
    entries: dict[str, Any] = field(
        default_factory=dict, hash=False
    )  # keys of the description, with TOML values
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # keywords of the command that stopped


def format_remedy(remedy: Remedy) -> str:
    actions = []
    if remedy.entries:
        entries = (format_entry(key, value) for key, value in remedy.entries.items())
        actions.append(f"add to augctl.toml {' and '.join(entries)}")
    if remedy.options:
        actions.append(f"pass {' '.join(format_keyword(*option) for option in remedy.options.items())}")
    return f"{remedy.text}, {' and '.join(actions)}" if actions else remedy.text


def append_remedies(causes: Sequence[str], remedies: Sequence[Remedy]) -> list[str]:
    """Return the lines of a report. A setting always ends its line, so that it is easy to copy."""
    texts = list(map(format_remedy, remedies))
    return [f"{causes[0]}; {texts[0]}"] if len(causes) == len(texts) == 1 else [*causes, *texts]


def format_toml_value(value: Any) -> str:
    """Return `value` as inline TOML."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(format_entry(str(key), item) for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def format_entry(key: str, value: Any) -> str:
    """Return `key = value` as TOML, such as a line of a description for a message to suggest."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", key):
        key = format_toml_value(key)
    return f"{key} = {format_toml_value(value)}"
