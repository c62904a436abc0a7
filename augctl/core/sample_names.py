"""Sample names: the host's name, an underscore, and a tag such as `aug001` or `mix012`."""

import re
from typing import NamedTuple

AUGMENTED_PREFIX, MIXED_PREFIX = "aug", "mix"
TAG_PATTERN = re.compile(rf"(?:{AUGMENTED_PREFIX}|{MIXED_PREFIX})\d{{3,}}")
_SAMPLE_NAME_PATTERN = re.compile(rf"(.+?)((?:_{TAG_PATTERN.pattern})+)")

# Placeholders in a path template. They are control characters, so that they do not collide with file names.
SUFFIX_PLACEHOLDER = "\0"  # for `_aug001`
TAG_PLACEHOLDER = "\1"  # for `aug001`, where the naming scheme allows no underscore


class Ancestry(NamedTuple):
    original: str  # the name without its tags
    is_mixed: bool  # whether it also derives from a donor, which the name does not identify


def format_suffix(sample_index: int, is_mixed: bool) -> str:
    return f"_{MIXED_PREFIX if is_mixed else AUGMENTED_PREFIX}{sample_index:03}"


def parse_index(name: str) -> int:
    """Return the index in the last tag of a sample's `name`, or 0 if the name does not end with a tag."""
    tag = name.rpartition("_")[2]
    return int(tag[len(MIXED_PREFIX) :]) if TAG_PATTERN.fullmatch(tag) else 0


def fill_template(template: str, suffix: str) -> str:
    """Return a sample's path from its host's `template`. An empty `suffix` gives the original's path."""
    return template.replace(SUFFIX_PLACEHOLDER, suffix).replace(TAG_PLACEHOLDER, suffix.lstrip("_"))


def strip_tags(path: str) -> str:
    """Remove every tag, with its underscore, from a sample's `path`."""
    return re.sub(f"_{TAG_PATTERN.pattern}", "", path)


def parse_ancestry(name: str) -> Ancestry:
    """Infer a case's ancestry from the tags in `name`. A name without tags is its own original."""
    match = _SAMPLE_NAME_PATTERN.fullmatch(name)
    return Ancestry(match[1], f"_{MIXED_PREFIX}" in match[2]) if match else Ancestry(name, False)
