"""Choose the remedies for unpaired files. Skipping is never advised for a label that may have an image."""

import posixpath
from collections.abc import Sequence
from copy import replace
from pathlib import PurePosixPath

import numpy as np

from augctl.core.grouping import group_by_key
from augctl.core.problems import Problem, ProblemType
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.discovery.analogy import NAME_TOKEN
from augctl.discovery.layouts import names, role_detection, voxel_checks
from augctl.discovery.model import TRAIN, CaseFiles, Discovery
from augctl.discovery.pair_scores import score_files
from augctl.discovery.tree import FileTree, get_parent_directories
from augctl.io.formats import split_extension

MAX_SCORED_FILES = 200  # of each role
# A label is proposed for an image if it scores this much, and by this margin more than for any other pair of
# either. The median true pair scores 1.2 or more in 19 of 20 real datasets, and decoys vary by about 0.3.
MIN_MATCH_SCORE, MIN_MATCH_MARGIN = 1.0, 0.3
SKIP_UNPAIRED = {"skip_unpaired": True}


def add_unpaired_remedies(
    problems: Sequence[Problem],
    cases: Sequence[CaseFiles],
    other_paths: Sequence[str],
    discovery: Discovery,
    tree: FileTree,
) -> list[Problem]:
    """Return the unpaired `problems` with their remedies. `other_paths` are the files that nothing uses."""
    labels = [problem.paths[0] for problem in problems if problem.type == ProblemType.LABEL_WITHOUT_IMAGE]
    images = [problem.paths[0] for problem in problems if problem.type != ProblemType.LABEL_WITHOUT_IMAGE]
    assigned_paths = {
        path for role in discovery.roles if role.role in ("mask", "none") for path in role.files
    }
    unused = [
        path
        for path in other_paths
        if split_extension(path)[1] and path not in assigned_paths and names.infer_split(path) == TRAIN
    ]
    # A label that no name identifies is among the images, or among the files in other directories.
    roles: dict[str, str | None] = {}
    if images and not voxel_checks.are_label_like(tree, cases[0].images):  # A phantom resembles a label.
        roles = role_detection.infer_from_voxels(replace(tree, files=(*images, *unused)))
    unrecognized = [path for path, role in roles.items() if role == "label"]
    images = [path for path in images if roles.get(path) != "label"]
    unrecognized += _list_unreadable_labels(images, other_paths, cases)
    if images and labels + unrecognized:
        remedies = _advise_pairing(images, labels + unrecognized, problems, discovery, tree)
    elif images:
        remedies = _advise_negatives(images, problems, cases, discovery)
    else:
        remedies = _advise_extra_labels(labels + unrecognized, cases, discovery)
    return [
        replace(
            problem, cause="a label with no image", type=ProblemType.LABEL_WITHOUT_IMAGE, remedies=remedies
        )
        if roles.get(problem.paths[0]) == "label"
        else replace(problem, remedies=remedies)
        for problem in problems
    ]


def _list_unreadable_labels(
    images: Sequence[str], other_paths: Sequence[str], cases: Sequence[CaseFiles]
) -> list[str]:
    """Return the files in label directories that are named after `images`, in formats that are not read."""
    directories = get_parent_directories(case.label for case in cases if case.label)
    directories -= get_parent_directories(case.images[0] for case in cases)
    stems = {*map(names.get_stem, images)}
    return [
        path
        for path in other_paths
        if posixpath.dirname(path) in directories
        and not split_extension(path)[1]
        and posixpath.basename(path).partition(".")[0] in stems
    ]


def _advise_negatives(
    images: Sequence[str], problems: Sequence[Problem], cases: Sequence[CaseFiles], discovery: Discovery
) -> tuple[Remedy, ...]:
    skip = Remedy("to go on without them", options=SKIP_UNPAIRED)
    if any(problem.type == ProblemType.INCOMPLETE_CASE for problem in problems):
        return Remedy("add the missing files"), skip
    # A held-out split with no label at all is unlabelled, and has no negatives.
    labelled_splits = {case.split for case in cases if case.labels}
    images = [
        *images,
        *(case.images[0] for case in cases if not case.labels and case.split in labelled_splits),
    ]
    other_cases = (case for case in cases if case.labels or case.split not in labelled_splits)
    used_directories = {
        parent for case in other_cases for path in case.images for parent in PurePosixPath(path).parents
    }
    patterns: list[str] = []
    for directory, paths in group_by_key(images, posixpath.dirname).items():
        patterns += paths if PurePosixPath(directory) in used_directories else [f"{directory}/*"]
    return Remedy(
        "if they have no label because they show nothing to label",
        discovery.description.extend_entry("negative_cases", patterns),
    ), skip


def _advise_pairing(
    images: Sequence[str],
    labels: Sequence[str],
    problems: Sequence[Problem],
    discovery: Discovery,
    tree: FileTree,
) -> tuple[Remedy, ...]:
    rename = Remedy(
        f"if {format_list(labels, 2)} may be their labels, give each label the name of its image, or specify"
        " the files with `images` and `labels`, or in a CSV (`pairs`)"
    )
    readable = [path for path in labels if split_extension(path)[1]]
    can_score = readable and max(len(images), len(readable)) <= MAX_SCORED_FILES
    pairing = _match_files(images, readable, tree) if can_score else {}
    paired = {*pairing, *pairing.values()}
    skipped = [problem.paths[0] for problem in problems if problem.paths[0] not in paired]
    skip_entry = discovery.description.extend_entry("skipped_cases", skipped) if skipped else {}
    if pairing:
        entries = discovery.description.extend_entry("label_pairing", pairing) | skip_entry
        return rename, Remedy("to pair them as their edges align", entries)
    return rename, Remedy("if none of them belong together", skip_entry)


def _match_files(images: Sequence[str], labels: Sequence[str], tree: FileTree) -> dict[str, str]:
    """Return, by image, the label that aligns with it clearly better than either does with any other."""
    scores = np.nan_to_num(score_files(tree, images, labels))
    pairing = {}
    for row, column in enumerate(scores.argmax(axis=1)):
        rivals = np.append(np.delete(scores[row], column), np.delete(scores[:, column], row))
        if scores[row, column] > max(MIN_MATCH_SCORE, rivals.max(initial=0) + MIN_MATCH_MARGIN):
            pairing[images[row]] = labels[column]
    return pairing


def _advise_extra_labels(
    labels: Sequence[str], cases: Sequence[CaseFiles], discovery: Discovery
) -> tuple[Remedy, ...]:
    """Every image has a label, so these lack their images, or are further labels of a case that they name."""
    cases_by_words = {_split_name(case.id): case for case in cases if case.label}
    lengths = sorted({len(words) for words in cases_by_words}, reverse=True)
    pairing: dict[str, list[str]] = {}
    for path in labels:
        words = _split_name(split_extension(path)[0])
        runs = (words[start : start + length] for length in lengths for start in range(len(words)))
        if case := next(filter(None, map(cases_by_words.get, runs)), None):
            pairing.setdefault(case.id, list(case.labels[0].paths)).append(path)
    if not pairing:
        return (Remedy("if their images are not part of this dataset", options=SKIP_UNPAIRED),)
    skip = Remedy("if they are not targets", discovery.description.extend_entry("skipped_cases", labels))
    if len(cases[0].labels) > 1 or sum(map(len, pairing.values())) - len(pairing) < len(labels):
        return Remedy("if they belong to a case, name them as its other labels are named"), skip
    return Remedy(
        "if they are further parts of the labels of the cases that they name",
        discovery.description.extend_entry("label_pairing", pairing),
    ), skip


def _split_name(name: str) -> tuple[str, ...]:
    return tuple(word for word in NAME_TOKEN.findall(name.casefold()) if word.isalnum())
