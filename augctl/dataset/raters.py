"""Distinguish a second rater's masks, whose values are classes, from binary masks such as a brain mask.

One case cannot decide this: a rater's mask with only class 1 has the same values as a brain mask.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from augctl.core.cache import Caches
from augctl.core.grid import Array, find_bounding_box
from augctl.core.label_maps import count_classes
from augctl.core.options import ClassPairs
from augctl.dataset.model import Dataset
from augctl.io.antialiasing import BINARY_FOREGROUND_VALUES
from augctl.io.case_reader import read_labels

# Each mask name is classified from this many cases in which the mask is not empty. It limits the read time.
MAX_SAMPLED_CASES = 12
# A mask outlines a class if their Dice coefficient exceeds this. The value is a judgement: it separates a
# second outline of the same structure from a brain or body mask, which is several times larger.
MIN_DICE = 0.5


class _MaskSummary(NamedTuple):
    foreground_values: set[int]
    matches_class: bool  # Whether its only value outlines that class, and not both classes of a swapped pair.


def find_rater_masks(dataset: Dataset, swaps: ClassPairs, caches: Caches) -> tuple[str, ...]:
    """Return the names of the masks in which a mirrored sample exchanges the classes of `swaps`."""
    partners = {class_id: partner_id for pair in swaps for class_id, partner_id in (pair, pair[::-1])}
    summaries: dict[str, list[_MaskSummary]] = defaultdict(list)
    for case in dataset.training_cases if swaps else ():
        if all(len(summaries[mask.name]) >= MAX_SAMPLED_CASES for mask in case.masks):
            continue
        decoded = read_labels(dataset.root, dataset.get_source(case.id).files, caches).case
        for name, mask in decoded.masks.items():
            if values := count_classes(mask, find_bounding_box(mask), 0).keys() - {0, dataset.background}:
                # If each structure has its own label file, 1 in a mask means foreground and not class 1.
                is_comparable = len(values) == 1 and len(case.labels) == 1
                matches_class = is_comparable and _matches_class(mask, decoded.label, min(values), partners)
                summaries[name].append(_MaskSummary(values, matches_class))
    class_ids = {*dataset.training_class_ids, *partners}
    return tuple(sorted(name for name in summaries if _has_class_values(summaries[name], class_ids)))


def _matches_class(mask: Array, label: Array, value: int, partners: dict[int, int]) -> bool:
    def compute_dice(reference: Array) -> float:
        return float(2 * np.count_nonzero(foreground & reference) / (foreground.sum() + reference.sum()))

    foreground, class_mask = mask == value, label == value
    dice = compute_dice(class_mask)
    return dice > MIN_DICE and dice >= compute_dice(class_mask | (label == partners.get(value, value)))


def _has_class_values(summaries: list[_MaskSummary], class_ids: set[int]) -> bool:
    """Return whether the masks of one name hold class ids.

    Most must hold only `class_ids`. If each of those could be a binary mask, most must match their label.
    """
    valid = [summary for summary in summaries if summary.foreground_values <= class_ids]
    if 2 * len(valid) <= len(summaries):
        return False
    if any(
        len(summary.foreground_values) > 1 or summary.foreground_values.isdisjoint(BINARY_FOREGROUND_VALUES)
        for summary in valid
    ):
        return True
    return 2 * sum(summary.matches_class for summary in valid) > len(valid)
