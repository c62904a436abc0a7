"""Erase a lesion of the host by mirroring the tissue around it into it, in images, labels and masks alike.

The result shows only where neither the donor's lesion nor its margin covers it. Replay depends on all of
this module.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from augctl.analysis.lesion_crop import CaseCrop
from augctl.analysis.tissue import AIR_THRESHOLD_HU, label_mask_components
from augctl.core.cache import CacheSpec
from augctl.core.grid import Array, Vector, find_bounding_box, to_box, to_slices
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.ops.mix.carvemix_step import Interval, Replacement, TissueRule
from augctl.ops.mix.lesion_region import FADE_VOXELS, get_lesion_region, stack_real_values
from augctl.ops.mix.paste import compute_feather_weights
from augctl.resampling.distance import compute_distance_to_mask

# A difference of this fraction of the tissue tolerance is structure or speckle, rather than noise.
VISIBLE_FRACTION = 0.3
SPECKLE_PASSES = 2
HASH_MULTIPLIER = 2654435761  # Knuth's, which scatters consecutive indices.


@dataclass(frozen=True, eq=False)
class Erasure:
    """A crop of the host without the lesion, and arrays of its shape."""

    crop: CaseCrop
    is_changed: Array
    is_freed: Array  # the changed voxels of the lesion, which the donor's lesion may always cover
    # How artificial the fill looks, which only the plausibility check uses. It rises from 0 at the surface to
    # 1 at a depth of four voxels, and is three times as high where there is no mirror image.
    fill_errors: Array
    min_weights: Array  # of the donor's margin, which extends over the lesion


ERASURE_CACHE: CacheSpec[Erasure] = CacheSpec(
    64 * 2**20, lambda erasure: 2000 + erasure.crop.nbytes + 10 * erasure.is_changed.size, working_set_size=2
)


def get_erasure(
    host: Source, options: MixOptions, replacement: Replacement, rules: Sequence[TissueRule]
) -> Erasure:
    key = options, replacement, tuple(rules)
    return host.get_or_compute(ERASURE_CACHE, key, lambda: _erase_lesion(host, options, replacement, rules))


def find_in_range(image: Array, intervals: Sequence[Interval], mask: Array) -> Array:
    """Return a copy of `mask` without the voxels where a smoothed channel is outside its interval."""
    from augctl.resampling import blend_kernels

    mask = mask.copy()
    blend_kernels.restrict_to_range(image, to_limits(intervals), np.empty(mask.shape[2], np.float32), mask)
    return mask


def to_limits(intervals: Sequence[Interval]) -> Array:
    """Convert `intervals` to an array shaped (n, 2), in which None is an infinity."""
    limits = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in intervals]
    return np.array(limits, np.float32)


def _erase_lesion(
    host: Source, options: MixOptions, replacement: Replacement, rules: Sequence[TissueRule]
) -> Erasure:
    from augctl.resampling import blend_kernels

    region, rim = get_lesion_region(host, options, replacement.lesion), replacement.rim_mm
    crop, distance = region.crop, region.distance
    image = stack_real_values(crop.channels, host.stats.intensity_channels)
    is_healthy = region.in_tissue & make_class_mask(crop.classes, replacement.classes)
    is_editable = is_healthy
    if (region_mask := crop.masks.get(options.placement_region or "")) is not None:
        is_editable = is_healthy & (region_mask != 0)
    if replacement.halo_mm:
        is_alike = find_in_range(
            image, replacement.halo_values, is_editable & (distance < replacement.halo_mm)
        )
        distance = _extend_lesion(distance, is_alike, region.grid.spacing)
    is_source = find_in_range(image, replacement.values, is_healthy & (distance >= rim))
    is_rim = find_in_range(
        image, [rule.values for rule in rules], is_editable & (distance > 0) & (distance < rim)
    )
    is_lesion = distance < 0
    is_freed = find_in_range(
        image, [(None, rule.values[1] if rule.is_ct else None) for rule in rules], is_lesion
    )
    sources = np.full(distance.shape, -1, np.int32)
    class_codes = np.zeros(distance.shape, np.uint8)  # 0 is outside the organ.
    for code, class_id in enumerate(options.organ_class_ids[:255], 1):
        class_codes[crop.classes == class_id] = code
    spacing = np.array(region.grid.spacing)
    blend_kernels.find_mirror_sources(
        distance, spacing, rim, is_rim | is_lesion, is_source, class_codes, sources
    )

    _preserve_rim_structures(sources, is_rim, is_lesion, image, rules)

    # A voxel whose mirror image is unsuitable, as in bone, takes a pseudo-random voxel of typical tissue.
    candidates = next(
        np.flatnonzero(mask)
        for mask in (is_source & (class_codes > 0), is_source, is_healthy, ~is_lesion)
        if mask.any()
    )
    candidates = candidates[:: 1 + len(candidates) // 1024]
    candidates = candidates[np.argsort(image[0].take(candidates), kind="stable")]
    candidates = candidates[len(candidates) // 4 : len(candidates) - len(candidates) // 4]
    is_random = is_lesion & (sources < 0)
    unfilled = np.flatnonzero(is_random)
    sources.put(unfilled, candidates[(unfilled**2 % 2**31 * HASH_MULTIPLIER >> 16) % len(candidates)])

    _remove_speckle(sources, is_lesion, image[0], rules[0].tolerance)

    fade_width = FADE_VOXELS * region.grid.median_spacing
    box = find_bounding_box(distance < rim + fade_width)
    assert box
    window = to_slices(box)
    is_changed = sources[window] >= 0
    indices = sources[window][is_changed]

    def fill_array(array: Array, is_filled: Array = is_changed) -> Array:
        filled = array[window].copy()
        filled[is_changed] = array.take(indices)
        return filled if is_filled is is_changed else np.where(is_filled, filled, array[window])

    is_filled_image = is_changed & (is_freed | ~is_lesion)[window]
    filled_crop = CaseCrop(
        to_box(np.add(box, crop.box[0])),
        [fill_array(channel, is_filled_image) for channel in crop.channels],
        fill_array(crop.classes),
        {name: fill_array(label) for name, label in crop.extra_labels.items()},
        {name: fill_array(mask) for name, mask in crop.masks.items()},
    )
    min_weights = compute_feather_weights(np.minimum((distance[window] - rim) / np.float32(fade_width), 1))
    fill_errors = np.clip((-distance[window] / np.float32(region.grid.median_spacing) - 1) / 3, 0, 1)
    fill_errors[is_random[window]] *= 3
    return Erasure(filled_crop, is_changed, is_freed[window].copy(), fill_errors, min_weights)


def _preserve_rim_structures(
    sources: Array, is_rim: Array, is_lesion: Array, image: Array, rules: Sequence[TissueRule]
) -> None:
    """Remove the source of each rim voxel that is a neighbouring structure, not the lesion's blurred edge."""
    targets = np.flatnonzero(is_rim & (sources >= 0))
    is_preserved = np.zeros(len(targets), bool)
    for rule, values in zip(rules, image, strict=True):
        level, own, mirrored = (
            np.median(values[is_lesion]),
            values.take(targets),
            values.take(sources.take(targets)),
        )
        # A sulcus is less like the lesion than its mirror image is.
        is_preserved |= np.abs(own - level) - np.abs(mirrored - level) > VISIBLE_FRACTION * (
            rule.tolerance or np.inf
        )
        if rule.is_ct:  # A vessel or a wall beside a lung tumour must not become air.
            is_preserved |= (own > AIR_THRESHOLD_HU / 2) & (mirrored < AIR_THRESHOLD_HU / 2)
    sources.put(targets[is_preserved], -1)


def _extend_lesion(distance: Array, is_alike: Array, spacing: Vector) -> Array:
    """Return the signed distance from the lesion together with the `is_alike` voxels that connect to it."""
    component_ids, component_count = label_mask_components(is_alike | (distance < 0))
    is_connected = np.bincount(component_ids[distance < 0], minlength=component_count + 1) > 0
    mask = is_connected[component_ids]
    if mask.all():
        return distance
    return np.asarray(compute_distance_to_mask(mask, spacing) - compute_distance_to_mask(~mask, spacing))


def _remove_speckle(sources: Array, is_lesion: Array, values: Array, tolerance: float | None) -> None:
    """Give a lesion voxel that stands out from its slice's fill the source of its neighbourhood's median."""
    targets = np.flatnonzero(sources >= 0)
    filled, width = values.copy(), sources.shape[2]
    filled.put(targets, values.take(sources.take(targets)))
    targets = targets[is_lesion.take(targets)]
    offsets = np.add.outer([-width, 0, width], [-1, 0, 1]).reshape(-1, 1)
    means = sum(filled.take(targets + offset, mode="clip") for offset in offsets[1::2, 0]) / 4
    targets = targets[np.abs(filled.take(targets) - means) > VISIBLE_FRACTION * (tolerance or np.inf)]
    for _ in range(SPECKLE_PASSES):
        neighbours = (targets + offsets).clip(0, sources.size - 1)
        medians = np.take_along_axis(
            neighbours, filled.take(neighbours).argsort(axis=0, kind="stable")[4:5], 0
        )[0]
        is_filled = sources.take(medians) >= 0
        sources.put(targets[is_filled], sources.take(medians[is_filled]))
        filled.put(targets[is_filled], filled.take(medians[is_filled]))
