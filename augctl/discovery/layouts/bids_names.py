"""The entities in a BIDS file name, such as `run-1`, and the position of a sample's tag among them.

A sample keeps its subject, so participants.tsv stays valid. Its tag goes in the `rec` entity or, for
microscopy, which has none, in `acq`.
"""

import posixpath
import re
from collections.abc import Iterable

from augctl.core.sample_names import TAG_PATTERN, TAG_PLACEHOLDER
from augctl.discovery.layouts import names
from augctl.io.formats import get_output_path, split_extension

SESSION_PATTERN = re.compile(r"sub-[a-z0-9]+(_ses-[a-z0-9]+)?", re.IGNORECASE)
# The entities that precede `acq` and `rec` in the BIDS specification.
BEFORE_ACQ = ("sub", "tpl", "ses", "cohort", "sample", "task", "tracksys")
BEFORE_REC = (*BEFORE_ACQ, "acq", "nuc", "voi", "ce", "trc", "stain")


def parse_entities(path: str) -> dict[str, str]:
    """Return the entities of `path`, without sample tags. The last word is the suffix, even with a dash."""
    pairs = (word.partition("-") for word in _get_stem(path).split("_")[:-1])
    values = {key.lower(): TAG_PATTERN.sub("", value) for key, _, value in pairs}
    for key in ("run", "chunk"):
        if values.get(key):
            values[key] = values[key].lstrip("0") or "0"
    return {key: value for key, value in values.items() if value}


def is_subject_file(path: str) -> bool:
    """Return whether `path` is named after a subject, and lies in a subject's directory."""
    *directories, name = path.lower().split("/")
    return bool(SESSION_PATTERN.match(name)) and any(text.startswith("sub-") for text in directories)


def get_suffix(path: str) -> str:
    return _get_stem(path).rpartition("_")[2]


def collect_scan_suffixes(paths: Iterable[str]) -> set[str]:
    """Return the suffixes of the subjects' scans, such as `T1w` and `bold`."""
    subject_paths = (path for path in paths if SESSION_PATTERN.match(posixpath.basename(path)))
    return set(map(get_suffix, subject_paths)) - {"scans", "sessions"}


def _get_stem(path: str) -> str:
    return names.get_stem(path) if split_extension(path)[1] else posixpath.basename(path).partition(".")[0]


def parse_session_and_tags(path: str) -> tuple[str, tuple[str, ...]]:
    name = names.get_stem(path)
    session = SESSION_PATTERN.match(name)
    assert session
    tag_entities = "".join(re.findall(r"_(?:acq|rec)-[^_]+", name, re.IGNORECASE))
    return session[0], tuple(TAG_PATTERN.findall(tag_entities))


def make_template(path: str) -> str:
    """Return the path of the samples of `path`, with a placeholder for the tag."""
    directory, name = posixpath.split(get_output_path(path))
    stem, extension = split_extension(name)
    words, key = stem.split("_"), "acq" if "micr" in directory.lower().split("/") else "rec"
    keys = [word.partition("-")[0].lower() if "-" in word else "" for word in words]
    if key in keys:
        words[keys.index(key)] += TAG_PLACEHOLDER
    else:
        preceding_keys = BEFORE_ACQ if key == "acq" else BEFORE_REC
        last_index = max(index for index, word_key in enumerate(keys) if word_key in preceding_keys)
        words.insert(last_index + 1, f"{key}-{TAG_PLACEHOLDER}")
    return posixpath.join(directory, "_".join(words) + extension)
