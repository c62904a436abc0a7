"""Three detectors of a file's role. Each gives "image", "label", or None if it cannot decide."""

from collections import Counter, defaultdict

from augctl.analysis.modality import infer_modality_from_name
from augctl.discovery.layouts import names, voxel_checks
from augctl.discovery.layouts.tokens import parse_path
from augctl.discovery.tree import FileTree
from augctl.io.formats import split_extension

# Limits on the number of groups whose voxels are read, with and without rare words in the grouping.
MAX_UNFILTERED_GROUPS = 24
MAX_PROBED_GROUPS = 200


def infer_from_directory(path: str) -> str | None:
    """Return the role that the innermost directory of `path` with a role word names."""
    return next(filter(None, map(names.infer_role, path.split("/")[-2::-1])), None)


def infer_from_name(path: str) -> str | None:
    name = names.get_stem(path)
    if name.lower().endswith("mask") or path.lower().endswith(".seg.nrrd"):
        return "label"
    is_modality = infer_modality_from_name(name) and len(names.extract_words(name)) == 1
    return names.infer_role(name) or ("image" if is_modality else None)


def infer_from_voxels(tree: FileTree) -> dict[str, str | None]:
    """Return each path's role, from the voxels of a few of the files with the same words and extension."""
    words_by_path = {path: parse_path(path).words for path in tree.images}
    word_counts = Counter(word for words in words_by_path.values() for word in words)
    min_count = 1
    while True:  # Rare words are case names, so raise `min_count` until there are few groups.
        groups = defaultdict(list)
        for path, words in words_by_path.items():
            frequent_words = frozenset(word for word in words if word_counts[word] >= min_count)
            groups[split_extension(path)[1].lower(), frequent_words].append(path)
        max_groups = MAX_PROBED_GROUPS if min_count > 1 else MAX_UNFILTERED_GROUPS
        if len(groups) <= max_groups or min_count > len(words_by_path):
            break
        min_count = max(3, 2 * min_count)
    role_by_result = {True: "label", False: "image", None: None}
    roles: dict[str, str | None] = {}
    for paths in groups.values():
        result = voxel_checks.are_label_like(tree, paths[:: 1 + len(paths) // 4])
        roles |= dict.fromkeys(paths, role_by_result[result])
    return roles
