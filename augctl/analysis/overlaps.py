"""Measure where structures overlap, and infer which of them contain others."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from augctl.core.case import LABEL, Case

# A structure is inside another if this fraction of its voxels are. The value is a judgement that allows for
# two contours that were drawn separately.
MIN_CONTAINED_FRACTION = 0.9

# By the class that the label map shows, and then by a larger structure that it covers, the voxel count.
type Overlaps = dict[int, dict[int, int]]


def measure_overlaps(case: Case) -> Overlaps:
    overlaps: Overlaps = {}
    for name, covered in case.labels.items():
        if name.startswith(f"{LABEL} "):
            is_covered = covered != 0
            pairs = case.label[is_covered].astype(np.int64) << 32 | covered[is_covered].astype(np.int64)
            for pair, voxel_count in zip(*np.unique_counts(pairs), strict=True):
                class_id, covered_id = divmod(int(pair), 2**32)
                counts = overlaps.setdefault(class_id, {})
                counts[covered_id] = counts.get(covered_id, 0) + int(voxel_count)
    return overlaps


def find_parts(cases: Iterable[tuple[Mapping[int, int], Overlaps]]) -> dict[int, list[int]]:
    """Return, for each structure that any class covers, the classes that lie inside it, largest first.

    Each of `cases` has its voxel count by class, and its overlaps. A structure that is always completely
    covered consists of the classes that lie mostly inside it, or else of the one that covers most of it.
    """
    cases = list(cases)
    shown_ids = {class_id for voxel_counts, _ in cases for class_id in voxel_counts}
    inside_counts: Counter[tuple[int, int]] = Counter()
    for _, overlaps in cases:
        for part_id, counts in overlaps.items():
            inside_counts.update({(parent_id, part_id): count for parent_id, count in counts.items()})
    total_counts: Counter[tuple[int, int]] = Counter()
    for voxel_counts, overlaps in cases:
        present_ids = set(voxel_counts).union(*overlaps.values())
        # A case that lacks the parent is no evidence against containment.
        total_counts.update(
            {pair: voxel_counts.get(pair[1], 0) for pair in inside_counts if pair[0] in present_ids}
        )
    parts: dict[int, list[int]] = {}
    for (parent_id, part_id), inside_count in inside_counts.most_common():
        part_ids = parts.setdefault(parent_id, [])
        min_fraction = MIN_CONTAINED_FRACTION if parent_id in shown_ids else 0.5 * bool(part_ids)
        if inside_count >= min_fraction * total_counts[parent_id, part_id]:
            part_ids.append(part_id)
    return parts
