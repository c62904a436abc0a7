"""CutMix and Mixup, the baselines of the CarveMix paper."""

import numpy as np

from augctl.analysis.lesion_crop import get_uncropped_view
from augctl.core.case import Chunk
from augctl.core.grid import Array, Box, Shape, reverse_axes, to_box, to_triple
from augctl.core.options import MixOptions
from augctl.core.source import Source
from augctl.core.step import MixStep
from augctl.ops.base import MixOp
from augctl.ops.mix.chunked import make_lazy_patch, paste_with_hard_edge
from augctl.ops.mix.paste import MixCompositor
from augctl.ops.mix.placement import Placement
from augctl.ops.mix.transforms import from_rows, map_box_to_host
from augctl.ops.patch import Patch


class CutMix(MixStep, frozen=True, tag="cutmix"):
    """The mix mask is the box from `start` to `stop`, in the host's voxels and in x, y, z order."""

    start: Shape
    stop: Shape

    @property
    def box(self) -> Box:
        return to_triple(reverse_axes(self.start)), to_triple(reverse_axes(self.stop))


class Mixup(MixStep, frozen=True, tag="mixup"):
    """The sample is `weight` times the donor plus `1 - weight` times the host."""

    weight: float


def _make_donor_placement(step: MixStep, host: Source, donor: Source, bounds: Box | None = None) -> Placement:
    """Return the placement on the box around the donor, clipped to any `bounds` but never empty."""
    crop = get_uncropped_view(donor)
    box = map_box_to_host(crop.box, from_rows(step.transform), host.load_case().grid)
    if bounds:
        start = np.maximum(box[0], bounds[0])
        box = to_box([start, np.maximum(np.minimum(box[1], bounds[1]), start + 1)])
    return Placement(crop, step.transform, box)


def _find_field_of_view(chunk: Placement) -> Array:
    """Return the mask of the voxels that the donor covers."""
    # An array of zeros that is only read takes no memory.
    zeros = chunk.get_or_compute(_find_field_of_view, lambda: np.zeros(chunk.crop.classes.shape, bool))
    return ~chunk.resample_mask(zeros, fill=True)


def _apply_cutmix(step: CutMix, host: Source, donor: Source, options: MixOptions) -> Patch:
    placement = _make_donor_placement(step, host, donor, step.box)
    return paste_with_hard_edge(step, host, donor, options, placement, _find_field_of_view)


def _apply_mixup(step: Mixup, host: Source, donor: Source, options: MixOptions) -> Patch:
    """Blend the images, and replace the label by the blended fraction of foreground."""

    def composite_chunk(chunk: Placement) -> Chunk:
        compositor, mix_mask = (
            MixCompositor(host, donor.stats, chunk.box, options),
            _find_field_of_view(chunk),
        )
        compositor.blend_images(chunk, mix_mask, step.intensity, step.weight)
        host_foreground = compositor.get_host_classes(chunk.box) != options.background
        donor_foreground = chunk.resample_nearest(chunk.crop.classes) != options.background
        weights = np.float32(step.weight) * mix_mask
        return compositor.to_chunk(weights * donor_foreground + (1 - weights) * host_foreground)

    return make_lazy_patch(_make_donor_placement(step, host, donor), set(), composite_chunk)


OPERATIONS = (
    MixOp(CutMix, "Paste a random box of a donor.", {}, _apply_cutmix),
    MixOp(Mixup, "Blend with a donor, labels included.", {}, _apply_mixup, soft_label=True),
)
