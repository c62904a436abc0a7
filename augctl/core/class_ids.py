"""Format and parse class ids, which may encode colours, and compare class names."""

import re
from collections.abc import Iterable

from augctl.core.label_maps import COLOUR_CLASS_OFFSET, is_colour_class
from augctl.core.options import RenderingVersion
from augctl.core.strings import format_list, normalize_class_name

# A digit group, or a sign that distinguishes names such as CD4+ and CD4-.
SIGNIFICANT_NAME_PART = re.compile(r"\d+|[+<>']|-(?![\s_-]*\w)")


def format_class_id(class_id: int) -> str:
    """Return `class_id` as #rrggbb if it encodes a colour, and otherwise in decimal."""
    return f"#{class_id - COLOUR_CLASS_OFFSET:06x}" if is_colour_class(class_id) else str(class_id)


def format_class_ids(class_ids: Iterable[int], max_count: int = 8) -> str:
    return format_list(map(format_class_id, class_ids), max_count)


def parse_colour_class(text: str) -> int:
    """Return the class id of a colour that is written as #rrggbb."""
    red, green, blue = bytes.fromhex(text[1:])
    return red if red == green == blue else COLOUR_CLASS_OFFSET + int(text[1:], 16)


def get_class_key(name: str, version: RenderingVersion = RenderingVersion.CURRENT) -> str:
    """Return a key that is equal for spellings of one class name, but differs for `C1-2` and `C12`."""
    parts = SIGNIFICANT_NAME_PART.findall(name) if version == RenderingVersion.CURRENT else []
    return " ".join([normalize_class_name(name), *parts])
