"""Derive the names of a case's files by analogy with those of another case."""

import re
from collections.abc import Callable, Iterator, Mapping

from augctl.discovery.layouts.names import find_common_prefix
from augctl.io.formats import split_extension

NAME_TOKEN = re.compile(r"[^\W\d_]+|\d+|.", re.DOTALL)


def make_renamer(model_path: str, path: str) -> Callable[[str], str]:
    """Return a function that changes a name or a path as `model_path` must change to become `path`.

    For `images/img7_t1.png` and `images/img12_t1.png`, it turns `masks/seg-7.png` into `masks/seg-12.png`.
    """
    model_parts, parts = (split_extension(text)[0].split("/")[::-1] for text in (model_path, path))
    pairs = list(zip(model_parts, parts, strict=False))
    directories = dict(pairs[1:])
    differences = [list(_iter_differences(old, new)) for old, new in reversed(pairs) if old != new]
    # A bare number may change a file name, but not a directory such as `manual1`.
    for_directories = dict(texts[0] for texts in differences)
    for_names = dict(pair for texts in differences for pair in reversed(texts))

    def rename(text: str) -> str:
        stem, extension = split_extension(text)
        *parents, name = stem.split("/")
        renamed = (directories.get(part) or _replace_longest(part, for_directories) for part in parents)
        return "/".join([*renamed, _replace_longest(name, for_names)]) + extension

    return rename


def _iter_differences(old_name: str, new_name: str) -> Iterator[tuple[str, str]]:
    """Yield (old, new) texts that another file's name may repeat, from the most to the least specific."""
    old, new = NAME_TOKEN.findall(old_name), NAME_TOKEN.findall(new_name)
    suffix_length = min(len(old) - 1, len(new) - 1, len(find_common_prefix([old[::-1], new[::-1]])))
    old, new = old[: len(old) - suffix_length], new[: len(new) - suffix_length]
    yield "".join(old), "".join(new)
    start = min(len(old) - 1, len(new) - 1, len(find_common_prefix([old, new])))
    yield "".join(old[start:]), "".join(new[start:])
    for old_token, new_token in zip(old, new, strict=True) if len(old) == len(new) else ():
        if old_token != new_token:
            yield old_token, new_token
            if old_token.isdecimal() and new_token.isdecimal():
                yield str(int(old_token)), str(int(new_token))


def _replace_longest(text: str, replacements: Mapping[str, str]) -> str:
    """Replace the first occurrence of the longest key that `text` has, other than within a number."""
    for old in sorted(replacements, key=len, reverse=True):
        if match := re.search(rf"(?<!\d){re.escape(old)}(?!\d)", text):
            return text[: match.start()] + replacements[old] + text[match.end() :]
    return text
