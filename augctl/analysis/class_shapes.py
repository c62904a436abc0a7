"""Distinguish lesions from organs by how they vary between patients.

An organ varies too: the field of view moves and truncates it, and in 2D slices it tapers or is absent. So a
class is a lesion only on evidence that none of those explains.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from augctl.analysis.class_roles import ClassRole
from augctl.analysis.lesion_stats import ClassShape, LesionStats, merge_class_shapes
from augctl.analysis.surroundings import compare_surroundings
from augctl.core.grid import find_nonsingleton_axes

type ShapeRole = Literal["lesion", "organ", "unclear"]
type Occurrence = tuple[LesionStats, ClassShape]
type Patients = Sequence[Sequence[LesionStats]]  # the labelled cases of each patient

# The measurements below are from public datasets of gliomas, sarcomas, polyps, and breast and kidney tumours,
# and of hearts, hippocampi, kidneys, livers, spleens and vessels. Slices were not grouped by patient.

# Size variation is the standard deviation of the log volume. The lesions have 0.68 to 1.43, except 4 BraTS
# tumours with 0.46. The organs have up to 0.42, and up to 0.58 as slices.
MIN_LESION_SIZE_VARIATION = 0.6
# Position variation is the standard deviation of the centroid, in RMS radii of the class. The lesions have
# 0.83 to 6.8. The organs have up to 0.81, and up to 2.0 as slices or in a randomly shifted field of view.
MAX_STATIONARY_POSITION_VARIATION = 0.8
MIN_LESION_POSITION_VARIATION = 1.3
MIN_LESION_TOTAL_VARIATION = 1.4  # The sum of both variations is 1.9 or more for the lesions.
# A difference of correlations. It is 0.17 to 0.68 for brain tumours and polyps, and -0.19 to 0.18 for hearts
# and hippocampi. Abdominal organs have up to 0.41, so it is no evidence on its own.
MIN_BODY_ALIGNMENT_GAIN = 0.2
# If other classes touch more than this fraction of the lesions' surface, in voxel faces, the lesions lie in
# an organ. Kidney touches 0.25 of the tumours' surface in 6 cases of KiTS19. The two parts of the
# hippocampus, which are only adjacent, touch over 0.05 and 0.06 in the Medical Segmentation Decathlon.
MIN_ORGAN_CONTACT_FRACTION = 0.15
# A class with less contact than this fraction may be an adjacent organ: myocardium touches 0.34 of the right
# ventricle's outline. Relative to the adjacent class, the position variation of that ventricle is up to 1.3,
# and that of kidney tumours is 6.4.
MIN_ENCLOSED_CONTACT_FRACTION = 0.5
MIN_EXOPHYTIC_POSITION_VARIATION = 3

# The following values are judgements.
MAX_CONSTANT_SIZE_VARIATION = 0.15  # A disc whose radius is uniform within 13 % has this value.
# If the larger slices have less than this fraction of the size variation of all, one object tapers.
MAX_TAPERING_VARIATION_RATIO = 0.4
MIN_SURROUNDINGS_T_STATISTIC = 2.5  # Above it, the label's surroundings correlate by more than chance.
MAX_ABSENT_FRACTION = 0.24  # A class that more of the patients lack, such as one of four, may be no organ.
MIN_CASE_COUNT = 4  # In fewer cases, a lesion may have a constant size and position by chance.
# In fewer cases than this, a single class is a lesion unless the sum of both variations, or the gain of
# aligning the bodies, is as low as that of an organ.
MIN_CONCLUSIVE_CASE_COUNT = 8
MAX_ORGAN_TOTAL_VARIATION = 1.0
MAX_ORGAN_BODY_ALIGNMENT_GAIN = -0.05
MIN_FITTED_SIZE_COUNT = 6  # the minimum number of points of the probability plot


def infer_roles_from_shapes(
    class_ids: Sequence[int], named_roles: Mapping[int, ClassRole], patients: Patients
) -> dict[int, ShapeRole]:
    """Return the role of each of `class_ids`. `named_roles` has those of the other foreground classes."""
    cases = [case for patient in patients for case in patient]
    if len(class_ids) == 1 and not named_roles and len(cases) < MIN_CASE_COUNT:
        return {class_ids[0]: "lesion"}
    if len(patients) < MIN_CASE_COUNT:
        patients = [[case] for case in cases]
    if class_ids and "organ" not in named_roles.values():
        if len(all_ids := [*class_ids, *named_roles]) == 1:
            is_lesion = _is_single_class_a_lesion(all_ids[0], patients)
        else:
            is_lesion = _is_union_a_lesion(all_ids, patients)
        if is_lesion:
            return dict.fromkeys(class_ids, "lesion")
    roles: dict[int, ShapeRole] = {
        class_id: "organ" if _has_organ_size(class_id, patients) else "unclear" for class_id in class_ids
    }
    organ_ids = [class_id for class_id, role in {**named_roles, **roles}.items() if role == "organ"]
    for class_id in class_ids:
        if _is_lesion_in_organ(class_id, organ_ids, patients):
            roles[class_id] = "lesion"
    return roles


def count_contact_faces(class_ids: Collection[int], cases: Sequence[LesionStats]) -> Counter[int]:
    """Return, by class id, how many voxel faces each other class shares with `class_ids` in all `cases`."""
    face_counts: Counter[int] = Counter()
    for case in cases:
        for class_id in case.class_shapes.keys() & class_ids:
            face_counts.update(case.class_shapes[class_id].contacts)
    return Counter({class_id: count for class_id, count in face_counts.items() if class_id not in class_ids})


def _is_single_class_a_lesion(class_id: int, patients: Patients) -> bool:
    occurrences = _select_largest_occurrences([class_id], patients)
    if _is_scattered(occurrences):
        return True
    size, position = _measure_size_variation(occurrences), _measure_position_variation(occurrences)
    has_few_cases = sum(map(len, patients)) < MIN_CONCLUSIVE_CASE_COUNT
    if size + position <= (MAX_ORGAN_TOTAL_VARIATION if has_few_cases else MIN_LESION_TOTAL_VARIATION):
        return False
    if size > MIN_LESION_SIZE_VARIATION:
        return True
    similarity = compare_surroundings(occurrences)
    has_fixed_surroundings = similarity.label_t_statistic > MIN_SURROUNDINGS_T_STATISTIC
    if has_few_cases:
        return not (has_fixed_surroundings and similarity.body_alignment_gain < MAX_ORGAN_BODY_ALIGNMENT_GAIN)
    evidence = (  # An organ may show any one of these.
        position > MIN_LESION_POSITION_VARIATION,
        similarity.body_alignment_gain > MIN_BODY_ALIGNMENT_GAIN,
        _has_varying_size(occurrences) and not has_fixed_surroundings,
    )
    return sum(evidence) >= 2


def _is_union_a_lesion(class_ids: Sequence[int], patients: Patients) -> bool:
    """Return whether `class_ids` are the subregions or the types of one lesion."""
    occurrences = _select_largest_occurrences(class_ids, patients)
    if len(occurrences) < 2:
        return False
    if _is_scattered(occurrences):
        return True
    size, position = _measure_size_variation(occurrences), _measure_position_variation(occurrences)
    organ_sized_parts = [
        _select_largest_occurrences([class_id], patients)
        for class_id in class_ids
        if _has_organ_size(class_id, patients)
    ]
    if size + position <= MIN_LESION_TOTAL_VARIATION or any(
        _measure_position_variation(part) < MAX_STATIONARY_POSITION_VARIATION for part in organ_sized_parts
    ):
        return False
    # The slices of an organ with several parts vary in size as much as those of a tumour with subregions.
    are_sliced_parts = _are_2d(occurrences) and any(
        len(case.class_shapes.keys() & class_ids) > 1 for case, _ in occurrences
    )
    if size > MIN_LESION_SIZE_VARIATION and not (organ_sized_parts or are_sliced_parts):
        return True
    return (
        _has_varying_size(occurrences)
        and position > MIN_LESION_POSITION_VARIATION
        and compare_surroundings(occurrences).body_alignment_gain > MIN_BODY_ALIGNMENT_GAIN
    )


def _is_lesion_in_organ(class_id: int, organ_ids: Sequence[int], patients: Patients) -> bool:
    """Return whether the class lies in one of `organ_ids`, and varies in size and position within it."""
    occurrences = _select_largest_occurrences([class_id], patients)
    face_counts = count_contact_faces([class_id], [case for case, _ in occurrences])
    contact_fraction = sum(face_counts[organ_id] for organ_id in organ_ids) / max(1, face_counts.total())
    if contact_fraction <= MIN_ORGAN_CONTACT_FRACTION:
        return False
    organ_id = max(organ_ids, key=face_counts.__getitem__)
    occurrences = [(case, shape) for case, shape in occurrences if organ_id in case.class_shapes]
    if len(occurrences) < 2:
        return False
    position = min(_measure_position_variation(occurrences, origin_id) for origin_id in (None, organ_id))
    if contact_fraction < MIN_ENCLOSED_CONTACT_FRACTION:
        return position > MIN_EXOPHYTIC_POSITION_VARIATION
    size = _measure_size_variation(occurrences)
    return (
        position > MIN_LESION_POSITION_VARIATION
        or (size > MIN_LESION_SIZE_VARIATION and position > MAX_STATIONARY_POSITION_VARIATION)
        or _is_scattered(occurrences)
    )


def _has_organ_size(class_id: int, patients: Patients) -> bool:
    """Return whether nearly every patient has the class, with the size variation of an organ."""
    occurrences = _select_largest_occurrences([class_id], patients)
    if len(occurrences) < max(2, (1 - MAX_ABSENT_FRACTION) * len(patients)) or _is_scattered(occurrences):
        return False
    return _measure_size_variation(occurrences) <= MIN_LESION_SIZE_VARIATION


def _has_varying_size(occurrences: Sequence[Occurrence]) -> bool:
    """Return whether the sizes differ at all, other than as the slices of one object do."""
    variation = _measure_size_variation(occurrences, fit_all=True)
    is_tapering = _measure_size_variation(occurrences) < MAX_TAPERING_VARIATION_RATIO * variation
    return variation > MAX_CONSTANT_SIZE_VARIATION and not is_tapering


def _select_largest_occurrences(class_ids: Sequence[int], patients: Patients) -> list[Occurrence]:
    """Return, for each patient who has any of `class_ids`, the case in which their union is largest."""
    selected = []
    for cases in patients:
        occurrences = [
            (case, merge_class_shapes(parts))
            for case in cases
            if (parts := [shape for class_id, shape in case.class_shapes.items() if class_id in class_ids])
        ]
        if occurrences:
            selected.append(max(occurrences, key=lambda occurrence: occurrence[1].voxel_count))
    return selected


def _are_2d(occurrences: Sequence[Occurrence]) -> bool:
    return all(len(find_nonsingleton_axes(case.grid.shape)) < 3 for case, _ in occurrences)


def _is_scattered(occurrences: Sequence[Occurrence]) -> bool:
    return 2 * sum(shape.is_scattered for _, shape in occurrences) >= len(occurrences)


def _measure_size_variation(occurrences: Sequence[Occurrence], fit_all: bool = False) -> float:
    """Return the standard deviation of the log volume, as the slope of its normal probability plot.

    Unless `fit_all`, the plot of 2D cases has only the larger half, because any object has small slices.
    """
    grids = [case.grid for case, _ in occurrences]
    voxel_counts = np.array([shape.voxel_count for _, shape in occurrences])
    sizes = [voxel_counts * [grid.voxel_volume for grid in grids]]
    # Without a physical spacing, a larger image may be the same view at a higher resolution.
    if not any(grid.is_metric for grid in grids):
        sizes.append(voxel_counts / [grid.voxel_count for grid in grids])
    fitted_count = count = len(occurrences)
    if _are_2d(occurrences):
        fitted_count = count if fit_all else max(MIN_FITTED_SIZE_COUNT, count // 2)
    else:
        # If the field of view usually truncates the class along an axis, its cross-section is compared too.
        is_truncated = np.mean([shape.is_truncated for _, shape in occurrences], axis=0) > 0.5
        lengths = [np.add(shape.position_std, 0.5) * case.grid.spacing for case, shape in occurrences]
        sizes += [sizes[0] / length for length in np.transpose(lengths)[is_truncated]]
    # These are Blom's approximations of the expected order statistics.
    quantiles = [NormalDist().inv_cdf((rank + 0.625) / (count + 0.25)) for rank in range(count)]
    log_sizes = np.sort(np.log(sizes), axis=1).T
    return float(np.polyfit(quantiles[-fitted_count:], log_sizes[-fitted_count:], 1)[0].min())


def _measure_position_variation(occurrences: Sequence[Occurrence], origin_id: int | None = None) -> float:
    """Return the standard deviation of the centroid, in RMS radii of the shape.

    The origin is the centroid of the class `origin_id`, or else that of the body.
    """
    positions, radii = [], []
    reference_grid = occurrences[0][0].grid
    are_2d_images = all(case.grid.is_2d_image for case, _ in occurrences)
    for case, shape in occurrences:
        # 2D images of different sizes are assumed to show the same view, and are scaled to one size.
        spacing = np.divide(reference_grid.shape, case.grid.shape) if are_2d_images else case.grid.spacing
        to_world = case.grid.compute_axis_directions() * spacing
        origin = case.body if origin_id is None else case.class_shapes[origin_id]
        positions.append(to_world @ np.subtract(shape.centre, origin.centre))
        radii.append(np.abs(to_world) @ shape.position_std)
    radius = float(np.linalg.norm(np.mean(radii, axis=0))) or min(reference_grid.spacing)
    return float(np.linalg.norm(np.std(positions, axis=0, ddof=1))) / radius
