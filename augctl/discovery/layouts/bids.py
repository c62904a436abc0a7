"""The BIDS layout: one case per scan of a session, with labels beside the images or in derivatives/."""

import posixpath
import re
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from copy import replace

from augctl.core.errors import DataError
from augctl.core.grouping import group_by_key
from augctl.core.strings import format_list, split_words
from augctl.discovery.layouts import bids_files, bids_names, names, roles
from augctl.discovery.layouts.bids_names import SESSION_PATTERN, get_suffix, parse_entities
from augctl.discovery.layouts.file_groups import FileGroup, assemble_cases, generalize_patterns
from augctl.discovery.layouts.patterns import RoleOverrides
from augctl.discovery.layouts.role_detection import infer_from_directory
from augctl.discovery.model import Discovery, Role
from augctl.discovery.tree import FileTree

BIDS = "BIDS"
LABEL_PATTERN = re.compile(f"dseg|roi|lesion|{names.LABEL_WORDS}", re.IGNORECASE)
LESION_NAME_PATTERN = re.compile(r"lesion|label-L(?![a-z])|_msk", re.IGNORECASE)
# These entities name the structure that a label shows.
STRUCTURE_PATTERN = re.compile(r"_(?:label|desc|seg)-([^_.]+)", re.IGNORECASE)
NON_ANATOMICAL = {"func", "fmap"}  # directory names
# Files that differ in these entities are never channels of one case.
SCAN_ENTITIES = ("sample", "run", "chunk")


def discover_bids(tree: FileTree, overrides: RoleOverrides) -> Discovery | None:
    roles_by_path: dict[str, tuple[Role, str]] = {}
    raw_stems = {names.get_stem(path) for path in tree.images if not _is_derivative(path)}
    for path in tree.images:
        if bids_names.is_subject_file(path) and NON_ANATOMICAL.isdisjoint(path.lower().split("/")[:-1]):
            default_role: Role = "label" if _is_label(path, raw_stems) else "image"
            role, user_name = overrides.roles.get(path, (default_role, ""))
            if role != "image" or path in overrides.roles or not overrides.are_images_specified:
                roles_by_path[path] = role, user_name
    case_ids: dict[str, str] = {}
    for paths in group_by_key(roles_by_path, bids_names.parse_session_and_tags).values():
        label_paths = {path for path in paths if roles_by_path[path][0] != "image"}
        case_ids |= _assign_case_ids(tree, paths, label_paths)

    image_group = FileGroup("", "image", is_user_specified=True)
    image_group.evidence = "its BIDS path identifies it as an image"
    label_groups: dict[Hashable, FileGroup] = {}
    for path, (role, user_name) in roles_by_path.items():
        if role == "image":
            image_group.files.setdefault(case_ids[path], []).append(path)
            continue
        entities, _, suffix = names.get_stem(path).rpartition("_")
        name = user_name or "_".join((*STRUCTURE_PATTERN.findall(entities), suffix))
        words = frozenset(split_words(name))
        group = FileGroup(name, role, is_user_specified=path in overrides.roles, words=words)
        # The same name may occur in the directories of several pipelines, or in several spaces.
        while case_ids[path] in (group := label_groups.setdefault((group.name, role), group)).files:
            group = replace(group, name=f"{group.name}_again", files={})
        group.files[case_ids[path]] = [path]
    for paths in image_group.files.values():
        raw_paths = [path for path in paths if not _is_derivative(path)]
        paths[:] = sorted(raw_paths or paths, key=lambda path: get_suffix(path).lower())
    if not any(group.files.keys() & image_group.files.keys() for group in label_groups.values()):
        return None
    groups = [image_group, *_merge_label_groups(label_groups.values())]
    for group in groups[1:]:
        group.pattern = generalize_patterns(_make_pattern(paths[0]) for paths in group.files.values())
    roles.assign_roles(tree, groups, overrides.are_masks_specified)
    templates = {path: bids_names.make_template(path) for group in groups for path in group.paths}
    discovery = assemble_cases(tree, BIDS, groups, {key: str(key) for key in image_group.files}, templates)
    cases = [
        replace(case, channel_names=tuple(map(get_suffix, case.images)), own_grids=True)
        for case in discovery.cases
    ]
    return bids_files.attach_metadata(replace(discovery, cases=names.finalize_cases(cases)), tree)


def _is_derivative(path: str) -> bool:
    return "derivatives" in path.lower().split("/")


def _is_label(path: str, raw_stems: Container[str]) -> bool:
    """Return whether a word of the suffix names a label, as in `_seg-axon-manual`, or the directory does.

    In the latter case the name must extend that of a raw image, as `_SEM_axon` does.
    """
    source_stem, _, suffix = names.get_stem(path).rpartition("_")
    if any(map(LABEL_PATTERN.fullmatch, suffix.split("-"))):
        return True
    return source_stem in raw_stems and _is_derivative(path) and infer_from_directory(path) == "label"


def _assign_case_ids(tree: FileTree, paths: Sequence[str], label_paths: set[str]) -> dict[str, str]:
    """Return the case id of each of a session's `paths`, with the entities that distinguish its scans."""
    session, tags = bids_names.parse_session_and_tags(paths[0])
    entities_by_path = {path: parse_entities(path) for path in paths}
    label_entities = {path: entities_by_path[path] for path in paths if path in label_paths}
    scan_keys = [key for key in SCAN_ENTITIES if _is_distinguishing_entity(key, entities_by_path)]
    # Images that differ in any other entity, such as `acq`, are channels, unless each has its own label.
    image_keys = (
        key
        for path in paths
        if path not in label_paths and not _is_derivative(path)
        for key in entities_by_path[path]
    )
    other_keys = [key for key in dict.fromkeys(image_keys) if key not in SCAN_ENTITIES]
    scan_keys += [key for key in other_keys if _is_distinguishing_entity(key, label_entities)]
    scans = {
        path: {key: entities[key] for key in scan_keys if key in entities}
        for path, entities in entities_by_path.items()
    }
    image_scans = [scans[path] for path in paths if path not in label_paths]
    for path in label_entities:
        matching_scans = {tuple(scan.items()) for scan in image_scans if scans[path].items() < scan.items()}
        if len(matching_scans) > 1:
            scan_names = format_list(sorted("_".join(map("-".join, scan)) for scan in matching_scans))
            raise DataError(
                f"{tree.root / path}: the name does not specify which of {scan_names} this label belongs to;"
                " add that entity to the name, or select the images with `images`"
            )
        scans[path] = dict(matching_scans.pop()) if matching_scans else scans[path]
    # An image that lacks an entity, such as a FLAIR with a single run, joins a labelled scan.
    for path in paths:
        supersets = (scans[label] for label in label_entities if scans[path].items() <= scans[label].items())
        scans[path] = next(supersets, scans[path])
    return {path: "_".join((session, *map("-".join, scans[path].items()), *tags)) for path in paths}


def _is_distinguishing_entity(key: str, entities_by_path: Mapping[str, dict[str, str]]) -> bool:
    """Return whether files differ in the entity `key`.

    Runs may be numbered across contrasts, so only files of the same contrast are compared.
    """

    def get_contrast(path: str) -> object:
        return key == "sample" or (get_suffix(path).lower(), *STRUCTURE_PATTERN.findall(names.get_stem(path)))

    values = {path: entities[key] for path, entities in entities_by_path.items() if key in entities}
    return any(
        len({values[path] for path in paths}) > 1 for paths in group_by_key(values, get_contrast).values()
    )


def _merge_label_groups(groups: Iterable[FileGroup]) -> list[FileGroup]:
    """Merge label groups that share no case, as spellings of one label. Prefer a sole lesion group."""
    merged: list[FileGroup] = []
    for group in groups:
        for other in merged:
            is_same_type = other.role == group.role and _has_lesion_path(other) == _has_lesion_path(group)
            if is_same_type and other.files.keys().isdisjoint(group.files):
                other.files |= group.files
                break
        else:
            merged.append(group)
    lesion_groups = [group for group in merged if LESION_NAME_PATTERN.search(names.get_stem(group.paths[0]))]
    if len(lesion_groups) == 1 and not any(group.is_user_specified for group in merged):
        lesion_groups[0].is_user_specified = True
        lesion_groups[0].evidence = "its name identifies it as the lesion"
    return merged


def _has_lesion_path(group: FileGroup) -> bool:
    return bool(LESION_NAME_PATTERN.search(group.paths[0]))


def _make_pattern(path: str) -> str:
    directory, name = posixpath.split(path)
    directory = re.sub(r"\b(sub|ses)-[^/]+", r"\1-*", directory)
    return posixpath.join(directory, SESSION_PATTERN.sub("{case}", name, count=1))
