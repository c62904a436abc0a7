"""Composite a mix one chunk of slices at a time, as its box may cover the whole of a large volume."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from augctl.core.case import Chunk
from augctl.core.grid import Array, Box, to_slices
from augctl.core.label_maps import find_values
from augctl.core.options import Interpolation, MixOptions
from augctl.core.source import Source
from augctl.core.step import MixStep
from augctl.ops.mix.paste import (
    MixCompositor,
    find_shared_organ,
    iter_unused_instance_ids,
    number_instances,
)
from augctl.ops.mix.placement import Placement
from augctl.ops.patch import Patch

CHUNK_VOXELS = 2**19


class MixMasks(NamedTuple):
    """Where one chunk takes the donor's voxels."""

    images: Array
    labels: Array  # and masks
    weights: Array | None = None  # as in `MixCompositor.blend_images`


def get_chunk_depth(box: Box) -> int:
    (_, y0, x0), (_, y1, x1) = box
    return max(1, CHUNK_VOXELS // ((y1 - y0) * (x1 - x0)))


def make_lazy_patch(
    placement: Placement, pasted_class_ids: set[int], composite_chunk: Callable[[Placement], Chunk]
) -> Patch:
    depth = get_chunk_depth(placement.box)
    get_chunk = lru_cache(1)(lambda start: composite_chunk(placement.select_chunk(start, start + depth)))
    return Patch(placement.box, pasted_class_ids, depth, get_chunk)


def paste_donor(
    step: MixStep,
    host: Source,
    donor: Source,
    options: MixOptions,
    placement: Placement,
    find_masks: Callable[[Placement, Array], MixMasks],
    method: Interpolation = "linear",
) -> Patch:
    """Return the patch with the masks that `find_masks` returns for each chunk and its donor's classes."""
    crop, host_case = placement.crop, host.load_case()
    # The class ids decide the format of the sample's files, so they are needed before the first chunk.
    donor_ids = set().union(*map(find_values, (crop.classes, *crop.extra_labels.values())))
    has_new_ids = options.instances or not donor_ids <= host_case.class_ids
    class_ids: set[int] = set()
    extra_ids: set[int] = set()
    depth = get_chunk_depth(placement.box)
    for start in range(0, placement.z_range[1], depth) if has_new_ids else ():
        chunk = placement.select_chunk(start, start + depth)
        donor_classes = chunk.resample_nearest(crop.classes)
        mask = find_masks(chunk, donor_classes).labels
        class_ids |= find_values(donor_classes[mask])
        for label in crop.extra_labels.values():
            extra_ids |= find_values(chunk.resample_nearest(label)[mask])
    id_map = None
    if options.instances:
        id_map = number_instances(class_ids, iter_unused_instance_ids(host_case, options), options)
        class_ids = set(id_map.values())

    def composite_chunk(chunk: Placement) -> Chunk:
        donor_classes = chunk.resample_nearest(crop.classes)
        masks = find_masks(chunk, donor_classes)
        compositor = MixCompositor(host, donor.stats, chunk.box, options)
        compositor.blend_images(chunk, masks.images, step.intensity, masks.weights, method)
        compositor.paste_labels(chunk, masks.labels, donor_classes, id_map)
        compositor.paste_masks(chunk, masks.labels)
        return compositor.to_chunk()

    return make_lazy_patch(placement, class_ids | extra_ids, composite_chunk)


def paste_with_hard_edge(
    step: MixStep,
    host: Source,
    donor: Source,
    options: MixOptions,
    placement: Placement,
    find_mix_mask: Callable[[Placement], Array],
) -> Patch:
    """Replace the host's images, labels and masks by the donor's within the mix mask, without blending."""

    def find_masks(chunk: Placement, donor_classes: Array) -> MixMasks:
        label_mask = mix_mask = find_mix_mask(chunk)
        if options.organ_class_ids:  # Within both organs, the host's class is kept, so that left stays left.
            host_classes = host.load_case().label[to_slices(chunk.box)]
            label_mask = mix_mask & ~find_shared_organ(host_classes, donor_classes, options)
        return MixMasks(mix_mask, label_mask)

    return paste_donor(step, host, donor, options, placement, find_masks)
