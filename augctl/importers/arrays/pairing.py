"""Give each array a role, by its name or else its values, and pair the images with their labels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import permutations
from typing import Literal, NamedTuple

import numpy as np

from augctl.core.errors import UsageError
from augctl.core.grid import Array
from augctl.core.grouping import group_by_key
from augctl.core.strings import format_list, has_digit
from augctl.discovery.description import match_pattern
from augctl.discovery.layouts import names
from augctl.discovery.tree import list_path_suffixes
from augctl.importers.arrays.containers import ArrayRef
from augctl.importers.model import Source
from augctl.splits.case_index import tokenize_name

# A label is constant between at least this fraction of its neighbouring voxels, where either is not 0. In
# real images the fraction is far lower.
MIN_CONSTANT_FRACTION = 0.5
MAX_THIN_LABEL_VALUES = 8  # An array of so few values is a label, however thin its structures are.
# Training code names its inputs and targets with these, in addition to the words of a directory.
ROLE_BY_TOKEN: dict[str, Literal["image", "label"]] = {
    "x": "image",
    "raw": "image",
    "y": "label",
    "target": "label",
}

WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

type Tokens = tuple[str, ...]


class NamedArray(NamedTuple):
    ref: ArrayRef
    role: str | None
    tokens: Tokens  # of its path and its key, without those that name a role
    parent_length: int  # the number of tokens before those of its own key; 0 for an npy file


class ArrayGroup(NamedTuple):
    """The arrays of one case, or of one stack of cases. Each has the name that distinguishes it there."""

    images: list[tuple[str, ArrayRef]]
    labels: list[tuple[str, ArrayRef]]


class ArrayPairing(NamedTuple):
    groups: list[ArrayGroup]
    unpaired: list[str]
    unused: list[str]


def is_label_like(values: Array) -> bool:
    values = np.squeeze(values)
    values = values[:: 1 + values.size // 2**22]
    if not np.array_equal(values, np.rint(values.astype(np.float32)) if values.dtype.kind == "f" else values):
        return False
    if len(np.unique(values)) <= MAX_THIN_LABEL_VALUES:
        return True
    values = np.moveaxis(values, np.argmax(values.shape[1:]) + 1, 0)
    is_set = (values[1:] != values.flat[0]) | (values[:-1] != values.flat[0])
    return bool((values[1:] == values[:-1])[is_set].mean() > MIN_CONSTANT_FRACTION)


def _infer_word_role(word: str, is_first: bool) -> str | None:
    return names.infer_role(word) or (ROLE_BY_TOKEN.get(word.lower()) if is_first else None)


def strip_role_words(part: str, other_words: Collection[str] = ()) -> str:
    """Return a part of a path or a key without the words for a role, so that it names only the case."""
    if names.SPLIT_ABBREVIATION.fullmatch(part):
        return names.extract_words(part)[1]

    def strip_word(match: re.Match[str]) -> str:
        is_role = match[0].lower() in other_words or _infer_word_role(match[0], match.start() == 0)
        return "" if is_role else match[0]

    return WORD_PATTERN.sub(strip_word, part).strip("-_. ")


def list_parts(ref: ArrayRef) -> tuple[list[str], list[str]]:
    """Return the parts of an array's path, without its extension, and those of its key."""
    return posixpath.splitext(ref.path)[0].split("/"), [*filter(None, ref.key.split("/"))]


def _infer_role(parts: Sequence[str]) -> str | None:
    """Return the role that the innermost of `parts` with a word for one names."""
    for part in reversed(parts):
        words = WORD_PATTERN.findall(part)
        roles = {_infer_word_role(word, index == 0) for index, word in enumerate(words)}
        if role := next((role for role in ("label", "image") if role in roles), None):
            return role
    return None


def _name_array(ref: ArrayRef, source: Source, role_directories: Collection[str] = ()) -> NamedArray:
    path_parts, key_parts = list_parts(ref)
    parts = [*path_parts, *key_parts]
    # A container's name says nothing of the arrays in it.
    role, pattern_words = _infer_role(key_parts or path_parts), set()
    if (source.images and role == "image") or (source.labels and role == "label"):
        role = "unused"
    for candidate, patterns in (("image", source.images), ("label", source.labels)):
        for pattern in patterns:
            if match_pattern(pattern, *list_path_suffixes(ref.name), *list_path_suffixes("/".join(parts))):
                role = candidate
                # The words of several patterns name the channels or the structures, so they stay.
                pattern_words = set(WORD_PATTERN.findall(pattern.lower()) if len(patterns) == 1 else ())
    token_lists = [
        tokenize_name(strip_role_words(part, pattern_words)) for part in parts if part not in role_directories
    ]
    parent_length = sum(map(len, token_lists[:-1])) if ref.key else 0
    return NamedArray(ref, role, tuple(token for tokens in token_lists for token in tokens), parent_length)


def pair_arrays(
    refs: Sequence[ArrayRef], source: Source, has_label_values: Callable[[ArrayRef], bool]
) -> ArrayPairing:
    arrays = [_name_array(ref, source) for ref in refs]
    for role, patterns in (("image", source.images), ("label", source.labels)):
        if patterns and not any(array.role == role for array in arrays):
            listing = format_list((ref.name for ref in refs), 8)
            raise UsageError(f"`{role}s`: no array matches {format_list(patterns)}; there are {listing}")
    has_named_labels = any(array.role == "label" for array in arrays)
    files_with_images = {array.ref.path for array in arrays if array.role == "image"}
    for index, array in enumerate(arrays):
        if array.role is None and has_label_values(array.ref):
            arrays[index] = array._replace(role="unused" if has_named_labels else "label")
        elif array.role is None:
            is_unused = source.images or array.ref.path in files_with_images
            arrays[index] = array._replace(role="unused" if is_unused else "image")
    # A directory that has all arrays of one role and none of the other names the role, whatever its name.
    directories = {
        role: [set(array.ref.path.split("/")[:-1]) for array in arrays if array.role == role] or [set()]
        for role in ("image", "label")
    }
    role_directories = {
        name
        for own, other in permutations(directories.values())
        for name in set.intersection(*own).difference(*other)
        if not has_digit(name)
    }
    arrays = [_name_array(array.ref, source, role_directories)._replace(role=array.role) for array in arrays]
    by_role = group_by_key(arrays, lambda array: array.role)
    images_by_prefix: dict[Tokens, list[NamedArray]] = defaultdict(list)
    for image in by_role["image"]:
        for length in range(len(image.tokens) + 1):
            images_by_prefix[image.tokens[:length]].append(image)

    groups: dict[tuple[ArrayRef, ...], ArrayGroup] = {}
    unpaired = []
    for label in by_role["label"]:
        if not (match := _find_images(label, images_by_prefix)):
            unpaired.append(f"{label.ref.name}: a label with no image")
            continue
        length, images = match
        channels = [("".join(image.tokens[length:]), image.ref) for image in images]
        group = groups.setdefault(tuple(ref for _, ref in channels), ArrayGroup(channels, []))
        group.labels.append((" ".join(label.tokens[length:]), label.ref))
    paired = {ref for key in groups for ref in key}
    unlabelled = group_by_key(
        (image for image in by_role["image"] if image.ref not in paired),
        # Arrays of one shape side by side in a container are channels, unless they are numbered.
        lambda image: (
            (image.ref.path, posixpath.dirname(image.ref.key), image.ref.shape)
            if image.ref.key
            and not re.search(r"\d\d|[_-]\d|^\d", posixpath.basename(image.ref.key))
            and not names.infer_split_from_name(image.ref.key)
            else image.ref
        ),
    )
    other_groups = [
        ArrayGroup([("".join(image.tokens[image.parent_length :]), image.ref) for image in images], [])
        for images in unlabelled.values()
    ]
    return ArrayPairing(
        [*groups.values(), *other_groups], unpaired, [array.ref.name for array in by_role["unused"]]
    )


def _find_images(
    label: NamedArray, images_by_prefix: dict[Tokens, list[NamedArray]]
) -> tuple[int, list[NamedArray]] | None:
    """Return the number of tokens that name a label's case, and the case's images.

    After those tokens, an image's name may go on with its channel, or the label's with its structure. Only in
    one group of a container may both. A number that follows names another case.
    """
    for length in reversed(range(len(label.tokens) + 1)):
        structure = label.tokens[length:]
        if not (candidates := images_by_prefix.get(label.tokens[:length])):
            continue
        images = [image for image in candidates if len(image.tokens) == length]
        if not images and not structure:
            images = [image for image in candidates if not image.tokens[length].isdigit()]
        siblings = [
            image
            for image in candidates
            if label.ref.key and image.ref.path == label.ref.path and image.parent_length <= length
        ]
        if (
            not images
            and length >= label.parent_length
            and (len(siblings) == 1 or not (structure and structure[0].isdigit()))
        ):
            return (length, siblings) if siblings else None
        is_other_case = bool(structure) and structure[0].isdigit() and not label.ref.key
        # Of namesakes in several files, the one in the label's own file or format is meant.
        own_images = [image for image in images if image.ref.path == label.ref.path]
        if images and not is_other_case:
            return length, own_images or [
                i for i in images if bool(i.ref.key) == bool(label.ref.key)
            ] or images
        return None
    return None
