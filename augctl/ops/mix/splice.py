"""Splice: the mix mask is a smooth random shape that covers about half of the field of view.

The images are blended across a feathered edge. The label changes in the middle of that edge.
"""

from collections.abc import Sequence

import numpy as np

from augctl.analysis.lesion_crop import get_uncropped_view
from augctl.analysis.tissue import find_unpadded_voxels
from augctl.core.grid import Array, Box, find_bounding_box, to_slices
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.step import MixStep
from augctl.ops.base import MixOp
from augctl.ops.mix.chunked import MixMasks, get_chunk_depth, paste_donor
from augctl.ops.mix.paste import compute_feather_weights
from augctl.ops.mix.placement import Placement, find_mask_bounds
from augctl.ops.mix.seam import Lattice, Seam, find_seam, sample_lattice
from augctl.ops.mix.transforms import from_rows, map_box_to_host
from augctl.ops.patch import Patch


class Splice(MixStep, frozen=True, tag="splice"):
    # Values on a regular (z, y, x) grid that spans the host's field of view. The natural cubic spline
    # through them is positive in the mix mask.
    nodes: Sequence[Sequence[Sequence[float]]]
    whole_lesions: bool = False  # whether the seam is moved so that it cuts through no lesion
    # Whether a lesion may displace the seam towards the end of the donor's field of view.
    prioritize_lesions: bool = False


def find_step_seam(
    step: Splice, host: Source, donor: Source, options: MixOptions, lattice: Lattice | None = None
) -> Seam:
    """Return the seam of `step`. A caller that has its `lattice` can pass it."""
    lattice = lattice or sample_lattice(from_rows(step.transform), host, donor, options)
    return find_seam(
        np.array(step.nodes), lattice, step.whole_lesions, step.prioritize_lesions, host, donor, options
    )


def _find_padding(donor: Source, box: Box, options: MixOptions) -> Array:
    """Return the mask of the voxels in `box`, the whole donor, that are never pasted."""
    (depth, height, width), chunk_depth = box[1], get_chunk_depth(box)
    is_padding = np.zeros(box[1], bool)  # It takes no memory where it is not written.
    for z in range(0, depth, chunk_depth) if options.confine_to_tissue else ():
        chunk_box = (z, 0, 0), (z + chunk_depth, height, width)
        in_tissue = find_unpadded_voxels(donor.load_case(), donor.stats, chunk_box)
        if not in_tissue.all():
            np.logical_not(in_tissue, out=is_padding[to_slices(chunk_box)])
    return is_padding


def _apply_splice(step: Splice, host: Source, donor: Source, options: MixOptions) -> Patch:
    host_case, crop = host.load_case(), get_uncropped_view(donor)
    is_padding = _find_padding(donor, crop.box, options)
    chunks = np.split(is_padding, range(0, len(is_padding), get_chunk_depth(crop.box))[1:])
    bounds = find_mask_bounds(map(np.logical_not, chunks), is_padding.size)
    tissue_box = bounds.box if bounds else find_bounding_box(~is_padding) or crop.box
    box = map_box_to_host(tissue_box, from_rows(step.transform), host_case.grid)
    placement, seam = Placement(crop, step.transform, box, bounds), find_step_seam(step, host, donor, options)

    def find_masks(chunk: Placement, donor_classes: Array) -> MixMasks:
        depths = seam.interpolate_depths(box, chunk.z_range)
        # Replay depends on the depth thresholds below.
        mix_mask = (depths > -1) & ~chunk.resample_mask(is_padding, fill=True)
        if options.confine_to_tissue:
            mix_mask &= find_unpadded_voxels(host_case, host.stats, chunk.box)
        return MixMasks(
            mix_mask, mix_mask & (depths > 0), compute_feather_weights((1 - depths[mix_mask]) / 2)
        )

    return paste_donor(step, host, donor, options, placement, find_masks, placement.interpolation)


OPERATIONS = (
    MixOp(Splice, "Take a smooth random half of the field of view from a donor.", {}, _apply_splice),
)
