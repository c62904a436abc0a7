"""CarveMix (Zhang et al. 2021): the mix mask is the donor's lesion with a margin of random width.

An exact mix pastes the mask at the same voxel coordinates, with a hard edge. A fitted mix pastes each
component of the lesion with its own transform and intensity maps, and feathers the margin.
"""

from augctl.analysis.lesion_crop import get_lesion_crop
from augctl.analysis.tissue import compute_confinement_mask
from augctl.core.grid import Array, to_slices
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.ops.base import MixOp
from augctl.ops.mix.carvemix_step import CarveMix, make_step_error
from augctl.ops.mix.chunked import paste_with_hard_edge
from augctl.ops.mix.fitted import apply_fitted_components
from augctl.ops.mix.indexed_components import apply_indexed_components
from augctl.ops.mix.placement import Placement
from augctl.ops.patch import Patch


def _apply_carvemix(step: CarveMix, host: Source, donor: Source, options: MixOptions) -> Patch:
    if step.pieces:
        apply_pieces = apply_fitted_components if step.tissue else apply_indexed_components
        return apply_pieces(step, host, donor, options)
    lesion = get_lesion_crop(donor, options)
    if lesion is None:
        raise make_step_error("donor", step.donor, "a case with both a lesion and other tissue")
    donor_mask = lesion.distance <= step.lambda_mm
    if not donor_mask.any():
        raise make_step_error("lambda_mm", step.lambda_mm, f"at least {-lesion.depth:g} for this donor")
    placement = Placement.from_mask(lesion, step.transform, host.load_case().grid, donor_mask)

    def find_mix_mask(chunk: Placement) -> Array:
        mix_mask = chunk.resample_mask(donor_mask)
        if options.confine_to_tissue:
            mix_mask &= compute_confinement_mask(host.load_case(), host.stats, options, to_slices(chunk.box))
        return mix_mask

    return paste_with_hard_edge(step, host, donor, options, placement, find_mix_mask)


OPERATIONS = (
    MixOp(
        CarveMix,
        "Fit a donor's lesion into the host, with a margin of random width.",
        {},
        _apply_carvemix,
        needs_lesion=True,
    ),
)
