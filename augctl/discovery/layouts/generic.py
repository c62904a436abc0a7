"""The generic layout: file groups that are inferred from the paths, and matched by their keys."""

from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import cache, partial
from typing import NamedTuple

from augctl.analysis.modality import infer_modality_from_name
from augctl.core.problems import Problem, make_unpaired_problem
from augctl.discovery.layouts import names, role_detection, roles
from augctl.discovery.layouts.brats import SEQUENCES
from augctl.discovery.layouts.case_naming import CaseNaming, infer_group_names, make_group_pattern
from augctl.discovery.layouts.file_groups import assemble_cases, select_groups
from augctl.discovery.layouts.matching import SplitPath, WordGroup, find_paired_keys, match_files
from augctl.discovery.layouts.numbered_files import CHANNEL_NUMBER, MatchedGroup, list_file_groups
from augctl.discovery.layouts.patterns import RoleOverrides
from augctl.discovery.layouts.tokens import ParsedPath
from augctl.discovery.model import TRAIN, CaseFiles, Discovery
from augctl.discovery.pair_scores import score_pairing
from augctl.discovery.tree import FileTree

type RoleDetector = Callable[[str], str | None]  # maps a path to "image", "label" or None


class _MatchResult(NamedTuple):
    groups: list[MatchedGroup]
    unmatched: list[SplitPath]


def discover_generic(tree: FileTree, overrides: RoleOverrides, layout: str = "") -> Discovery | None:
    """Return the cases of any layout whose images and labels match by key, or None.

    Roles come from names alone if those match every file to one image group and one label group. Otherwise
    voxels are read too. The dataset analysis later checks the roles against every case.
    """
    get_voxel_roles = cache(lambda: role_detection.infer_from_voxels(tree))

    def infer_role_from_voxels(path: str) -> str | None:
        return get_voxel_roles()[path]

    def try_detectors(*detectors: RoleDetector) -> _MatchResult | None:
        return _match_groups(tree, overrides, detectors)

    result = None
    for detector in (_infer_role_from_path, role_detection.infer_from_name):
        if result := try_detectors(detector):
            if (result.unmatched or len(result.groups) > 2) and not all(map(detector, tree.images)):
                result = try_detectors(detector, infer_role_from_voxels) or result
            break
    result = result or try_detectors(infer_role_from_voxels)
    if not result:
        return None
    groups, unmatched = result
    roles.assign_roles(tree, groups, overrides.are_masks_specified)
    label_groups = [group for group in groups if group.role == "label" and not group.is_user_specified]
    # Now that roles are assigned, label names need not differ from mask names.
    for group, name in infer_group_names(label_groups).items():
        group.name = name
    used_groups = [group for group in groups if group.role != "none"]
    naming = CaseNaming(used_groups)
    discovery = assemble_cases(tree, layout or naming.layout, groups, naming.ids, naming.templates)
    cases: Sequence[CaseFiles] = discovery.cases
    if not naming.is_named_by_directory:
        cases = names.prefix_ids_with_directories(cases)
    problems = (*discovery.unpaired, *_iter_unpaired_problems(unmatched, used_groups))
    return replace(discovery, cases=names.finalize_cases(cases), unpaired=problems)


def _infer_role_from_path(path: str) -> str | None:
    return role_detection.infer_from_directory(path) or role_detection.infer_from_name(path)


def _match_groups(
    tree: FileTree, overrides: RoleOverrides, detectors: Sequence[RoleDetector]
) -> _MatchResult | None:
    """Match the files, with roles from the first detector that decides. Return None if none are paired."""
    images: list[str] = []
    labels: list[str] = []
    for path in tree.images:
        if path in overrides.roles:
            (images if overrides.roles[path][0] == "image" else labels).append(path)
        elif next(filter(None, (detect(path) for detect in detectors)), None) == "label":
            labels.append(path)
        elif not overrides.are_images_specified:
            images.append(path)
    word_groups = (
        match_files(images, labels, overrides.roles, partial(score_pairing, tree))
        if images and labels
        else None
    )
    if not word_groups:
        return None
    paired_keys = find_paired_keys({word_group: word_group.split_paths for word_group in word_groups})
    groups: list[MatchedGroup] = []
    unmatched: list[SplitPath] = []
    for word_group in sorted(word_groups, key=lambda word_group: -len(word_group.files)):
        is_paired = any(split_path.key in paired_keys for split_path in word_group.split_paths)
        if not is_paired and not _is_held_out(word_group, word_groups):
            unmatched += word_group.split_paths
            continue
        for group in list_file_groups(word_group):
            if existing := next((other for other in groups if _are_equivalent(other, group)), None):
                existing.files |= group.files
                existing.split_paths += group.split_paths
            else:
                groups.append(group)
    image_groups = select_groups(groups, "image")
    # A few images that share keys with the others by chance are not a channel.
    for group in image_groups[1:]:
        is_channel = group.is_known_channel or infer_modality_from_name(group.split_paths[0].file.parts[0])
        if len(group.files) < len(image_groups[0].files) / 2 and not is_channel:
            unmatched += group.split_paths
            groups.remove(group)
    return _MatchResult(_name_and_sort_groups(groups), unmatched)


def _is_held_out(word_group: WordGroup, word_groups: Sequence[WordGroup]) -> bool:
    """Return whether `word_group` has only held-out images, which need no labels."""

    def has_training_file(group: WordGroup) -> bool:
        return any(split_path.key[0] == TRAIN for split_path in group.split_paths)

    if word_group.is_label or has_training_file(word_group):
        return False
    training_groups = (other for other in word_groups if not other.is_label and has_training_file(other))
    return _get_directory_words(word_group) in map(_get_directory_words, training_groups)


def _get_directory_words(word_group: WordGroup) -> set[str]:
    return {word for is_in_directory, word in word_group.words if is_in_directory}


def _are_equivalent(first: MatchedGroup, second: MatchedGroup) -> bool:
    """Return whether two groups with no common case are one, such as `_mask` and `_seg` files."""
    if first.role != second.role or first.name != second.name:
        return False
    if first.is_user_specified != second.is_user_specified or first.files.keys() & second.files.keys():
        return False
    tokens = (*first.split_paths[0].file.tokens, *second.split_paths[0].file.tokens)
    differing_words = (first.words ^ second.words) & {token.text for token in tokens if not token.depth}
    differ_only_in_role_words = all(map(names.infer_role, differing_words))
    if first.role == "image":
        return differ_only_in_role_words or not (first.is_known_channel and second.is_known_channel)
    # A word of a directory, as in `masks_liver` and `masks_kidney`, may name a structure too.
    directory_words = (first.words ^ second.words) & {token.text for token in tokens if token.depth}
    are_generic = all(names.infer_role(word) or word in names.SPLIT_WORDS for word in directory_words)
    return differ_only_in_role_words and are_generic and first.words != second.words


def _name_and_sort_groups(groups: Sequence[MatchedGroup]) -> list[MatchedGroup]:
    """Set each group's name and pattern. Return the image groups in channel order, then the others."""
    images, others = select_groups(groups, "image"), [group for group in groups if group.role != "image"]
    for group, name in infer_group_names(images).items():
        is_channel = len(images) > 1 or group.is_known_channel or infer_modality_from_name(name)
        if is_channel and not CHANNEL_NUMBER.fullmatch(name.rpartition("_")[2]):
            group.name = group.name or name
    for group, name in infer_group_names(others).items():
        group.name = group.name or name or "mask"
    for group in groups:
        group.pattern = make_group_pattern(group.split_paths)
    images.sort(
        key=lambda group: (role_detection.infer_from_directory(group.paths[0]) != "image", min(group.paths))
    )
    if all(group.name.lower() in SEQUENCES and not group.is_known_channel for group in images):
        images.sort(key=lambda group: SEQUENCES.index(group.name.lower()))
    return images + sorted(others, key=lambda group: group.name)


def _iter_unpaired_problems(unmatched: list[SplitPath], used_groups: list[MatchedGroup]) -> Iterator[Problem]:
    """Yield a problem for each unmatched file that is in a directory of the cases' images or labels."""

    def get_directory_words(file: ParsedPath) -> set[str]:
        return {token.text for token in file.tokens if token.depth and token.type == "word"}

    def is_named_as_label(path: str) -> bool:
        return "label" in (role_detection.infer_from_name(path), role_detection.infer_from_directory(path))

    locations = []
    for group in (group for group in used_groups if group.role != "mask"):
        depth = min(len(split_path.file.parts) for split_path in group.split_paths)
        locations.append((group.role, get_directory_words(group.split_paths[0].file) & group.words, depth))
    files = [split_path.file for split_path in unmatched if split_path.key[0] == TRAIN]
    # This many unmatched labels may be the true labels, whichever directory they are in.
    label_paths = [file.path for file in files if is_named_as_label(file.path)]
    has_user_labels = any(group.is_user_specified and group.role == "label" for group in used_groups)
    if len(label_paths) > max(1, len(used_groups[0].files) / 2) and not has_user_labels:
        yield from (make_unpaired_problem(path, is_label=True) for path in label_paths)
        files = [file for file in files if not is_named_as_label(file.path)]
    for file in files:
        file_words = get_directory_words(file)
        candidates = {
            role for role, words, depth in locations if words <= file_words and len(file.parts) >= depth
        }
        if candidates:
            is_label = "label" in candidates and ("image" not in candidates or is_named_as_label(file.path))
            yield make_unpaired_problem(file.path, is_label=is_label)
