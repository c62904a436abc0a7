"""Assignment of a role to each file group.

Names propose the roles, and voxels confirm them. If two interpretations remain, the error lists the options
that select each.
"""

import itertools
import posixpath
import re
from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from augctl.analysis.modality import infer_modality_from_name
from augctl.core.errors import DataError
from augctl.core.remedies import Remedy
from augctl.core.strings import format_count, format_list
from augctl.discovery.layouts import names, voxel_checks
from augctl.discovery.layouts.file_groups import FileGroup, generalize_patterns, select_groups
from augctl.discovery.layouts.voxel_checks import FileSummary, Summaries, count_overlap
from augctl.discovery.model import AS_GIVEN, TRAIN
from augctl.discovery.tree import FileTree, get_parent_directories
from augctl.io.formats import split_extension

FOREGROUND_WORDS = re.compile(r"(brain|head|body|skull|fov|roi|field|tissue|icv|bet|valid)(mask)?s?")
CONSENSUS_WORDS = re.compile(r"consensus|staple|majority|gold|final|merged|fused")
RATER_WORDS = re.compile(
    r"(rater|reader|observer|expert|annotator|doctor|grader|radiologist|user)s?|[ra]|(st|nd|rd|th)(ho)?|first|second"
)
OVERLAY_WORDS = re.compile(
    r"viz|vis|visuali[sz]\w+|overlay\w*|overlaid|painted|contours?|outlined?|preview\w*|blend\w*"
)
CHANNEL_WORDS = re.compile(
    r"red|green|blue|yellow|nir|dapi|gfp|rfp|hoechst|ch|chan|channel|c|w|pd|t|phase|pre|post"
)
STRUCTURE_WORDS = {"structures", "organs", "rois"}
DEFAULT_EVIDENCE = {
    "image": "it pairs with the labels, and neither its name nor its voxels indicate a label",
    "label": "it pairs with the images, and its name or its voxels indicate a label",
}

# These thresholds are judgements, not measurements.
# Above this Dice with the image's tissue, a binary file is a foreground mask and not a structure.
# For comparison, a multiple sclerosis lesion label scored 0.09.
MIN_FOREGROUND_DICE = 0.9
# Above this Dice, two files may be segmentations of the same structure.
MIN_SIMILAR_DICE = 0.6
# Above this Dice, two files segment the same structure, so no error suggests them as separate classes.
MIN_IDENTICAL_DICE = 0.95
# One mask contains another if it covers this fraction of the other's voxels.
MIN_CONTAINED_FRACTION = 0.7
# More groups than this in one label directory are taken as structures. It also limits suggestions.
MAX_COMPARED_GROUPS = 8


def assign_roles(tree: FileTree, groups: Sequence[FileGroup], are_masks_specified: bool) -> None:
    """Confirm or change the role of each of `groups`, in place, and set its evidence.

    Each group has the role that its names propose. The first group is an image of most cases.
    """
    images, labels = select_groups(groups, "image"), select_groups(groups, "label")
    for group in groups:
        if not group.evidence:
            group.evidence = AS_GIVEN if group.is_user_specified else DEFAULT_EVIDENCE[group.role]
    unconfirmed = [
        group
        for group in images
        if not group.is_user_specified and (group.name or not group.is_known_channel)
    ]
    label_directories = get_parent_directories(group.display_name for group in labels)
    # This many files in a label directory are structures, and decoding them all would be slow.
    has_many_structures = (
        len(labels) > MAX_COMPARED_GROUPS
        and len(label_directories) == 1
        and names.infer_role(posixpath.basename(min(label_directories))) == "label"
    )
    are_labels_specified = all(group.is_user_specified for group in labels)
    are_labels_resolved = len(labels) == 1 or has_many_structures or are_labels_specified
    may_have_2d_copies = len(images) > 1 and not any(".nii" in group.paths[0].lower() for group in images)
    if are_labels_resolved and (len(images) == 1 or not (unconfirmed or may_have_2d_copies)):
        return
    compared_labels = labels[:1] if has_many_structures else labels
    summaries = voxel_checks.summarize_cases(tree, [*images, *compared_labels])
    # The first image group is the reference for the others.
    reference = next((group for group in images if not _is_label_like(summaries, group)), None)
    if reference and reference is not images[0] and images[0] in unconfirmed:
        images.sort(key=lambda group: group is not reference)
        summaries = voxel_checks.summarize_cases(tree, [*images, *compared_labels])
    for group in unconfirmed:
        if reference and _is_label_like(summaries, group):
            evidence = "it has piecewise constant values, unlike an image"
            group.set_role("mask" if has_many_structures else "label", evidence)
    if not has_many_structures:
        _assign_labels(tree.root, summaries, groups, are_masks_specified)
    labels = select_groups(groups, "label")[:MAX_COMPARED_GROUPS]
    _drop_copies(tree.root, summaries, select_groups(images, "image"), labels)
    _confirm_channels(tree.root, summaries, select_groups(images, "image"), labels)


def _list_files(summaries: Summaries, group: FileGroup) -> list[FileSummary]:
    return [summary.files[group] for summary in summaries if group in summary.files]


def _is_label_like(summaries: Summaries, group: FileGroup) -> bool | None:
    """Return whether `group` is label-like in every summarized case, or None if it is in none of them."""
    files = _list_files(summaries, group)
    return all(file.is_label_like for file in files) if files else None


def _has_word(group: FileGroup, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, group.words))


def _is_named_as_label(group: FileGroup) -> bool:
    return "label" in map(names.infer_role, group.words) or bool(group.words & STRUCTURE_WORDS)


def _contains_mask(summaries: Summaries, whole: FileGroup, part: FileGroup) -> bool:
    """Return whether the foreground of `whole` contains most of that of `part`."""
    shared_count, _, part_count = count_overlap(summaries, whole, part)
    return shared_count >= MIN_CONTAINED_FRACTION * part_count


def _compute_dice(counts: tuple[int, int, int]) -> float:
    shared_count, first_count, second_count = counts
    return 2 * shared_count / (first_count + second_count or 1)


def _assign_labels(
    root: Path, summaries: Summaries, groups: Sequence[FileGroup], are_masks_specified: bool
) -> None:
    candidates = select_groups(groups, "label")
    label_like = [
        group
        for group in candidates
        if group.is_user_specified or _is_label_like(summaries, group) is not False
    ] or candidates
    for group in (group for group in candidates if group not in label_like):
        group.set_role("none", "it is named like a label, but has intensities, perhaps with a label overlay")
    if any(group.is_user_specified for group in label_like):
        evidence = "it is label-like, and another file was specified as the label"
        mask_evidence = {group: evidence for group in label_like if not group.is_user_specified}
    else:
        mask_evidence = _find_foreground_masks(root, summaries, label_like, groups)
        remaining = [group for group in label_like if group not in mask_evidence]
        mask_evidence |= _find_secondary_labels(root, summaries, remaining, groups)
    for group, evidence in mask_evidence.items():
        if are_masks_specified:
            group.set_role("none", "it is not among the specified labels or masks")
        elif any(file.foreground is None for file in _list_files(summaries, group)):
            group.set_role("none", f"{evidence}, and it is not on the image's grid")
        else:
            group.set_role("mask", evidence)


def _has_multiple_classes(summaries: Summaries, group: FileGroup) -> bool:
    return any(file.class_count > 1 for file in _list_files(summaries, group))


def _find_foreground_masks(
    root: Path, summaries: Summaries, candidates: Sequence[FileGroup], groups: Sequence[FileGroup]
) -> dict[FileGroup, str]:
    """Return the evidence for each candidate that is a foreground mask; nothing if all of them are."""
    mask_evidence = {}
    for group in (group for group in candidates if not _has_multiple_classes(summaries, group)):
        if _compute_dice(count_overlap(summaries, group, None)) > MIN_FOREGROUND_DICE:
            mask_evidence[group] = "it matches the image's foreground"
        elif _has_word(group, FOREGROUND_WORDS) and all(
            _contains_mask(summaries, group, other) for other in candidates
        ):
            mask_evidence[group] = "its name indicates a foreground mask, and it contains the label"
    remaining = [group for group in candidates if group not in mask_evidence]
    misnamed = [
        group
        for group in mask_evidence
        if _is_named_as_label(group) and not _has_word(group, FOREGROUND_WORDS)
    ]
    if remaining and misnamed and not any(map(_is_named_as_label, remaining)):
        reason = f"{misnamed[0].display_name} is named like the label, but {mask_evidence[misnamed[0]]}"
        raise _make_ambiguity_error(root, groups, reason, [remaining, misnamed[:1]])
    return mask_evidence if remaining else {}


def _find_secondary_labels(
    root: Path, summaries: Summaries, candidates: Sequence[FileGroup], groups: Sequence[FileGroup]
) -> dict[FileGroup, str]:
    """Choose one candidate as the label, and return the evidence for each that becomes a mask.

    The result is empty if the candidates are separate structures, or parts of one multi-class label.
    """
    if len(candidates) == 1:
        candidates[0].evidence = "it is label-like, and no other file could be the label"
        return {}
    multiclass = [group for group in candidates if _has_multiple_classes(summaries, group)]
    binary = [group for group in candidates if group not in multiclass]
    if len(multiclass) == 1 < len(binary) and all(
        _contains_mask(summaries, multiclass[0], part) for part in binary
    ):
        multiclass[0].evidence = "it has several classes, each of which is also a separate file"
        for part in binary:
            part.set_role("none", f"it is a part of {multiclass[0].display_name}")
        return {}

    overlaps = {pair: count_overlap(summaries, *pair) for pair in itertools.combinations(candidates, 2)}
    similar_pairs = [pair for pair, counts in overlaps.items() if _compute_dice(counts) > MIN_SIMILAR_DICE]
    nested_pairs = [pair for pair, (shared, *counts) in overlaps.items() if shared > min(counts) / 2]
    overlapping = {*itertools.chain(*nested_pairs)}
    named_as_label = [group for group in candidates if _is_named_as_label(group)]
    consensus = [group for group in candidates if _has_word(group, CONSENSUS_WORDS) and group in overlapping]
    are_in_different_directories = len({posixpath.dirname(group.display_name) for group in candidates}) > 1
    max_case_count = max(len(group.files) for group in candidates)
    words = [group.words for group in candidates]
    differing_words = frozenset.union(*words) - frozenset.intersection(*words)
    if len(consensus) == 1:
        chosen, evidence = consensus[0], "it segments the same structure as the raters' consensus"
    elif (
        all(map(RATER_WORDS.fullmatch, differing_words))
        and nested_pairs
        and (len(similar_pairs) == len(overlaps) or _has_word(candidates[0], RATER_WORDS))
    ):
        chosen = min(candidates, key=lambda group: group.name)
        evidence = "it is another rater's segmentation of the same structure"
    elif (
        len(named_as_label) == 1
        and len(named_as_label[0].files) >= max_case_count
        and (are_in_different_directories or not {"mask", "masks"} & named_as_label[0].words)
    ):
        chosen, evidence = named_as_label[0], "it is label-like, and another file is named as the label"
    elif (
        similar_pairs
        or len(named_as_label) == 1
        or (nested_pairs and are_in_different_directories)
        or overlapping.intersection(multiclass)
    ):
        first, second = (similar_pairs or nested_pairs or list(overlaps))[0]
        interpretations: list[Sequence[FileGroup]] = [[group] for group in candidates[:MAX_COMPARED_GROUPS]]
        if not similar_pairs or _compute_dice(overlaps[first, second]) <= MIN_IDENTICAL_DICE:
            interpretations.append(candidates)
        reason = f"both {first.display_name} and {second.display_name} could be the label"
        raise _make_ambiguity_error(root, groups, reason, interpretations)
    else:
        for group in candidates:
            group.evidence = "it segments voxels that no other label does, so it is one of several structures"
        return {}
    chosen.evidence = "it is label-like, and its name takes precedence over the other candidates"
    return {group: evidence for group in candidates if group is not chosen}


def _drop_copies(
    root: Path, summaries: Summaries, images: Sequence[FileGroup], labels: Sequence[FileGroup]
) -> None:
    """Give the role "none" to each image that duplicates another, as an overlay or in another format."""
    for first, second in itertools.combinations(images, 2):
        if "none" in (first.role, second.role):
            continue
        extensions = [split_extension(group.paths[0])[1].lower() for group in (first, second)]
        score = 0.0
        if all(file.shape[0] == 1 for group in (first, second) for file in _list_files(summaries, group)):
            score = sum(voxel_checks.score_overlay(summaries, first, second, label) for label in labels)
        unspecified = (group for group in (first, second) if not group.is_user_specified)
        named = [group for group in unspecified if _has_word(group, OVERLAY_WORDS)]
        if score or len(named) == 1:
            scored_overlay = second if score < 0 else first
            overlay = named[0] if len(named) == 1 else scored_overlay
            # A channel may saturate on the lesion, so only a name or a colour proves that it is an overlay.
            if len(named) != 1 and not voxel_checks.has_colour_at_label(summaries, overlay, labels):
                if overlay.is_user_specified:
                    continue
                reason = (
                    f"{overlay.display_name} could be a channel that saturates on the label,"
                    " or an image with the label painted on it"
                )
                raise _make_input_error(
                    root, reason, [images, [group for group in images if group is not overlay]], labels
                )
            if overlay.is_user_specified:
                raise DataError(
                    f"{root}: {overlay.display_name} is an overlay of the label, so it cannot be an input;"
                    " remove it from the images"
                )
            if score:
                overlay.set_role("none", "it is the image with an overlay of the label")
            else:
                overlay.set_role("none", "its name indicates a visualization of the label")
        elif (
            extensions[0] != extensions[1]
            and not second.is_user_specified
            and voxel_checks.are_copies(summaries, first, second)
        ):
            duplicate = first if extensions[0] in (".jpg", ".jpeg") else second
            duplicate.set_role("none", "it is a copy of the image in another format")


def _confirm_channels(
    root: Path, summaries: Summaries, images: Sequence[FileGroup], labels: Sequence[FileGroup]
) -> None:
    """Confirm each further image group as a channel, or drop it. Raise `DataError` if that is ambiguous."""
    first, *others = images
    ambiguous = []
    for group in (group for group in others if not group.is_user_specified):
        shapes = [
            (summary.files[first].shape, summary.files[group].shape)
            for summary in summaries
            if {first, group} <= summary.files.keys()
        ]
        # If one of two volumes is named after a modality, the other is a channel whatever its name.
        are_volumes = all(first_shape[0] > 1 for first_shape, _ in shapes)
        is_named_as_channel = (any if are_volumes else all)(
            infer_modality_from_name(member.name) or _has_word(member, CHANNEL_WORDS)
            for member in (first, group)
        )
        in_image_directory = [
            any(names.infer_role(directory) == "image" for directory in member.display_name.split("/")[:-1])
            for member in (first, group)
        ]
        if any(first_shape != shape and shape[0] == 1 for first_shape, shape in shapes):
            group.set_role("none", "it is a 2D image whose size differs from the image's")
        elif in_image_directory == [True, False] and infer_modality_from_name(group.name):
            ambiguous.append(group)
        elif in_image_directory == [True, False]:
            group.set_role("none", "it is outside the image directory")
        elif (
            group.is_known_channel
            or is_named_as_channel
            or (
                voxel_checks.are_same_scene(summaries, first, group)
                and not voxel_checks.are_copies(summaries, first, group)
            )
        ):
            group.evidence = first.evidence = "it has intensities, and is one of several channels"
        else:
            ambiguous.append(group)
    if ambiguous:
        candidates = select_groups(images, "image")
        interpretations = [*([group] for group in candidates[:MAX_COMPARED_GROUPS]), candidates]
        reason = (
            f"{format_list(group.display_name for group in candidates)} could be channels of one image,"
            " or separate images"
        )
        raise _make_input_error(root, reason, interpretations, labels)


def _make_input_error(
    root: Path, reason: str, interpretations: Sequence[Sequence[FileGroup]], labels: Sequence[FileGroup]
) -> DataError:
    """Return an error with a remedy for each interpretation, which is a choice of image groups."""
    remedies = [
        Remedy(
            f"to use {format_list(group.name or group.display_name for group in chosen)} as input",
            options=_make_options("images", chosen, labels),
        )
        for chosen in interpretations
    ]
    return DataError(f"{root}: {reason}", remedies=remedies)


def _make_ambiguity_error(
    root: Path, groups: Sequence[FileGroup], reason: str, interpretations: Sequence[Sequence[FileGroup]]
) -> DataError:
    """Return an error with a remedy for each interpretation, which is a choice of label groups."""
    images = select_groups(groups, "image")[:1]
    remedies = []
    for chosen in interpretations:
        unlabelled = _collect_training_keys(images).difference(*(group.files for group in chosen))
        omission = (
            f", without the {format_count(len(unlabelled), 'image')} that lack it" if unlabelled else ""
        )
        outcome = f"to train on {'this' if len(chosen) == 1 else 'these, as a class each'}{omission}"
        options = _make_options("labels", chosen, images)
        # `{case}_mask.png` also matches `a_colour_mask.png`, unless a pattern of its own takes that file.
        others = [group for group in groups if group.role in ("label", "mask") and group not in chosen]
        if any(
            fnmatchcase(other.pattern, group.pattern.replace("{case}", "*"))
            for group in chosen
            for other in others
        ):
            options["masks"] = [other.pattern for other in others]
        remedies.append(Remedy(outcome, options=options))
    return DataError(
        f"{root}: {reason}; choose one, and the other candidates become masks", remedies=remedies
    )


def _make_options(
    option_name: str, chosen: Sequence[FileGroup], partners: Sequence[FileGroup]
) -> dict[str, object]:
    """Return the options that select `chosen`, with `skip_unpaired` if files would then be unpaired."""
    patterns = [group.pattern for group in chosen]
    if option_name == "labels" and len(chosen) > MAX_COMPARED_GROUPS:
        patterns = [generalize_patterns(patterns).replace("*", "{class}", 1)]
    options: dict[str, object] = {option_name: patterns if len(patterns) > 1 else patterns[0]}
    if _collect_training_keys(chosen) != _collect_training_keys(partners):
        options["skip_unpaired"] = True
    return options


def _collect_training_keys(groups: Sequence[FileGroup]) -> set[Hashable]:
    return {
        key for group in groups for key, paths in group.files.items() if names.infer_split(paths[0]) == TRAIN
    }
