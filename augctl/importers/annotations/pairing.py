"""Find the image of each annotation among the files of SOURCE. A recorded path is never opened itself."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from augctl.core.grouping import group_by_key
from augctl.core.strings import format_list, normalize_name
from augctl.discovery.layouts import names
from augctl.importers.annotations.model import Annotation
from augctl.io.formats import split_extension


class Match(NamedTuple):
    paths: tuple[str, ...]  # More than one is ambiguous.
    strength: tuple[int, ...]


def list_name_references(path: str) -> list[str | None]:
    """Return the file's stem, parts of it and its directory, for a format that records no image."""
    directory, name = posixpath.split(path)
    stem = posixpath.splitext(name)[0]
    separators = list(re.finditer(r"[-_. ]+", stem))
    prefixes = [stem[: match.start()] for match in reversed(separators)]
    suffixes = [stem[match.end() :] for match in separators]
    return [*filter(None, (stem, *prefixes, *suffixes, posixpath.basename(directory))), None]


def _list_context(directories: Sequence[str]) -> set[str]:
    """Return the directory names that could distinguish two images. A split has one spelling."""
    splits = (
        names.infer_split_from_name(name) or ("" if names.infer_role(name) else name) for name in directories
    )
    return set(filter(None, splits))


def _normalize_stem(name: str) -> str:
    """Return the stem of `name` as it is after an upload, which may encode it or replace its spaces."""
    return normalize_name(unquote(split_extension(name)[0])).replace(" ", "_")


def _get_recorded_directory(annotation: Annotation) -> set[str]:
    return _list_context(normalize_name(annotation.references[0] or "").replace("\\", "/").split("/")[-2:-1])


class ImageIndex:
    def __init__(self, paths: Sequence[str], annotations: Sequence[Annotation]) -> None:
        self._parts = {path: normalize_name(path).split("/") for path in paths}
        self._contexts = {path: _list_context(parts[:-1]) for path, parts in self._parts.items()}
        self._known_context = set[str]().union(*self._contexts.values())
        # If some directories that a file records are present, its others count too, and are missing.
        for siblings in group_by_key(annotations, lambda annotation: annotation.path).values():
            if (recorded := set[str]().union(*map(_get_recorded_directory, siblings))) & self._known_context:
                self._known_context |= recorded
        self._by_name = group_by_key(paths, lambda path: self._parts[path][-1])
        self._by_stem = group_by_key(paths, lambda path: _normalize_stem(self._parts[path][-1]))
        self._by_path = group_by_key(paths, normalize_name)
        self._by_path_stem = group_by_key(paths, lambda path: normalize_name(split_extension(path)[0]))
        self._by_directory = group_by_key(paths, lambda path: normalize_name(posixpath.dirname(path)))

    def find_image(self, annotation: Annotation) -> Match | None:
        directory = normalize_name(posixpath.dirname(annotation.path))
        for index, reference in enumerate(annotation.references):
            if match := self._match_reference(directory, reference, annotation.subset):
                # The parts of one name are equally weak evidence.
                precedence = -min(index, 1) - (reference is None) if annotation.references[-1] is None else 0
                return match._replace(strength=(precedence, *match.strength))
        return None

    def _match_reference(self, directory: str, reference: str | None, subset: str | None) -> Match | None:
        if reference is None:
            nearby = self._by_directory.get(directory) or self._by_directory.get(
                posixpath.dirname(directory), []
            )
            return Match(tuple(nearby), ()) if len(nearby) == 1 else None
        reference = normalize_name(reference.strip()).replace("\\", "/")
        relative_path = posixpath.normpath(posixpath.join(directory, reference))
        stem = split_extension(relative_path)[0]
        if candidates := self._by_path.get(relative_path) or self._by_path_stem.get(stem):
            return Match(tuple(candidates), (2,))
        *directories, name = reference.split("/")
        if directories == ["."] and not split_extension(name)[1]:
            return None
        # An image in another patient's or split's directory has the same name only by chance.
        context = _list_context([*directory.split("/"), *directories[-1:]]) & self._known_context
        subset_context = _list_context([normalize_name(subset or "")])

        def rank_image(path: str) -> tuple[int, ...]:
            parts = self._parts[path]
            common_suffix = names.find_common_prefix([parts[-2::-1], directories[::-1]])
            is_mask = any(names.infer_role(part) == "label" for part in parts[:-1])
            return not is_mask, len(common_suffix), len(subset_context & self._contexts[path])

        for candidates in (self._by_name.get(name, []), self._by_stem.get(_normalize_stem(name), [])):
            if ranks := group_by_key(
                (path for path in candidates if context <= self._contexts[path]), rank_image
            ):
                return Match(tuple(ranks[max(ranks)]), (1, len(context), *max(ranks)))
        return None


class Pairing(NamedTuple):
    annotations_by_image: dict[str, list[Annotation]]  # An embedded image has its annotation's path.
    unpaired: list[str]  # a message for each annotation that has shapes but no image


def pair_annotations(annotations: Sequence[Annotation], image_paths: Sequence[str]) -> Pairing:
    """Pair each annotation. One whose image is missing must not take a namesake that fits another better."""
    annotations = [annotation for annotation in annotations if annotation.references]
    index = ImageIndex(image_paths, annotations)
    matches = [(annotation, index.find_image(annotation)) for annotation in annotations]
    best_strengths: dict[str, tuple[int, ...]] = {}
    for _, match in matches:
        if match and len(match.paths) == 1:
            best_strengths[match.paths[0]] = max(
                match.strength, best_strengths.get(match.paths[0], match.strength)
            )
    paths_by_position = {
        position: match.paths[0]
        for position, (_, match) in enumerate(matches)
        if match and len(match.paths) == 1 and match.strength == best_strengths[match.paths[0]]
    }
    # Two images that one file records apart are not both the same file.
    claims = {
        (annotations[position].path, path, annotations[position].references[0])
        for position, path in paths_by_position.items()
    }
    claim_counts = Counter(claim[:2] for claim in claims)
    pairing = Pairing({}, [])
    for position, (annotation, match) in enumerate(matches):
        path = paths_by_position.get(position)
        if path and claim_counts[annotation.path, path] == 1:
            pairing.annotations_by_image.setdefault(path, []).append(annotation)
        elif path:
            pairing.unpaired.append(
                f"{annotation.path}: its image '{annotation.references[0]}' and another both"
                f" match only {path}"
            )
        elif annotation.has_embedded_image:
            pairing.annotations_by_image[annotation.path] = [annotation]
        elif annotation.regions or annotation.skipped_shapes:
            references = [reference for reference in annotation.references if reference]
            name = next((name for name in references if split_extension(name)[1]), references[0])
            is_ambiguous = match and len(match.paths) > 1
            outcome = (
                f"could be any of {format_list(match.paths, 3)}" if match and is_ambiguous else "is missing"
            )
            pairing.unpaired.append(f"{annotation.path}: its image '{name}' {outcome}")
    return pairing
