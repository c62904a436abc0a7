"""Decide which of a host's tissues a pasted lesion may cover, from where the real lesions lie."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from augctl.analysis.body import SOFT_TISSUE_HU
from augctl.analysis.point_samples import PointSamples
from augctl.analysis.tissue import AIR_THRESHOLD_HU
from augctl.core.grid import Array
from augctl.core.label_maps import make_class_mask
from augctl.mixing.context import MixContext
from augctl.mixing.intensity_scale import IntensityScale, get_zero_level
from augctl.mixing.landmarks import get_landmarks
from augctl.mixing.lesion_effects import MIN_LESION_CONTRAST
from augctl.mixing.lesion_features import compute_quantiles
from augctl.mixing.lesion_reference import TISSUE_QUANTILES, LesionReference
from augctl.mixing.lesions import Lesion
from augctl.ops.mix.carvemix_step import Interval, TissueRule

# These values are judgements. All but the last are in the unit of `IntensityScale`.
# Tissue within the first of the real lesions' range is like theirs. Beyond the second, it is preserved.
SUBSTRATE_PADDING, TRIMMING_PADDING = 0.15, 0.35
MAX_ENHANCEMENT = 0.45  # In CT, both extend this far upwards, as a contrast agent brightens a tissue.
MIN_TISSUE_DIFFERENCE = 0.6  # Intensities that are this far apart are different tissues.
MAX_UNLIT_SIGNAL = 0.15  # Below this, a 2D image shows no tissue.
MIN_ENCLOSED_FRACTION = 0.9  # An organ encloses a lesion if it has this fraction of the perilesional region.


class Substrate(NamedTuple):
    """The healthy tissue that a lesion may cover, and with which it is filled if it is replaced."""

    class_ids: tuple[int, ...]
    limits: Array  # the lowest and the highest intensity, shaped (2, channel)

    def contains(self, samples: PointSamples) -> Array:
        mask = samples.allowed & make_class_mask(samples.classes, self.class_ids)
        for index, (low, high) in enumerate(self.limits.T.tolist()):
            mask &= (samples.values[..., index] >= low) & (samples.values[..., index] <= high)
        return np.asarray(mask)


class TissueModel:
    """The tissue that lesions lie in, as intensities of one host.

    Attributes:
        rules: Those of the step. In a volume, a lesion is trimmed around other tissue, such as bone. In a 2D
            image, where highlights and shadows are no other tissue, it is trimmed only where nothing is lit.
    """

    def __init__(
        self, context: MixContext, reference: LesionReference, scale: IntensityScale, replaced: list[Lesion]
    ) -> None:
        options, tissues = context.options, context.host.body.tissue
        self._units, self._options, self._class_ids = scale.units, options, reference.replaced_classes
        limits = _find_tissue_limits(context, reference, scale, replaced)
        enhancements = np.array([MAX_ENHANCEMENT * tissue.is_hounsfield for tissue in tissues])
        self._range, trimmed_range = (
            np.array(
                [
                    limits[0] - padding * scale.units,
                    limits[1] + np.maximum(padding, enhancements) * scale.units,
                ]
            )
            for padding in (SUBSTRATE_PADDING, TRIMMING_PADDING)
        )
        zero_levels = np.array(
            [None if tissue.is_hounsfield else get_zero_level(tissue) for tissue in tissues], float
        )
        is_tomographic = 1 not in context.host.grid.shape or enhancements.any()
        if not (options.confine_to_tissue and is_tomographic):
            trimmed_range = np.full(limits.shape, np.nan)
            if options.confine_to_tissue:
                index = scale.levels.argmax()
                trimmed_range[0, index] = np.minimum(
                    self._range[0], zero_levels + MAX_UNLIT_SIGNAL * scale.units
                )[index]
        elif not (options.organ_class_ids or options.placement_region):
            # The scale varies with the mixture of tissues in the field of view, so the range may reach air.
            dark_levels = [
                np.array([tissue.healthy_quartiles[0] for tissue in tissues]),
                *(lesion.perilesional_level for lesion in replaced),
            ]
            for values in (self._range, trimmed_range):
                values[0] = np.fmax(values[0], (zero_levels + np.min(dark_levels, axis=0)) / 2)
        # Lesions as dense as bone, such as stones, must not be taken for bone, and preserved.
        is_dense = np.array(reference.tissue_range[1]) > SOFT_TISSUE_HU[1] / scale.units
        trimmed_range[1, is_dense & (enhancements > 0)] = np.nan
        tolerances = np.maximum(MIN_TISSUE_DIFFERENCE * scale.units, [2 * tissue.noise for tissue in tissues])
        whites = (
            scale.whites.tolist() if scale.is_colour and options.confine_to_tissue else [None] * len(tissues)
        )
        self.rules = [
            TissueRule(interval, _round_finite(tolerance), tissue.is_hounsfield, white)
            for interval, tolerance, tissue, white in zip(
                to_intervals(trimmed_range), tolerances, tissues, whites, strict=True
            )
        ]

    def find_substrate(
        self, lesion: Lesion, to_host_intensities: Callable[[Array], Array] = np.asarray
    ) -> Substrate:
        """Return the tissue that one lesion lies in. A lesion that its organ encloses stays enclosed.

        It excludes tissue that looks like a conspicuous lesion, such as the chest wall beside a lung tumour.
        """
        options, class_ids, limits = self._options, self._class_ids, self._range.copy()
        if (
            options.organ_class_ids
            and make_class_mask(lesion.perilesional.classes, options.organ_class_ids).mean()
            >= MIN_ENCLOSED_FRACTION
        ):
            class_ids = tuple(class_id for class_id in class_ids if class_id != options.background)
        values = to_host_intensities(lesion.perilesional_values)
        level = np.minimum(np.maximum(values, limits[0]), limits[1]).sum(axis=0) / len(values)
        lesion_level = to_host_intensities(lesion.interior_level)
        contrasts = (lesion_level - level) / self._units
        index = int(np.abs(contrasts).argmax())
        if abs(contrasts[index]) > MIN_LESION_CONTRAST and not options.organ_class_ids:
            limits[int(contrasts[index] > 0), index] = (level[index] + lesion_level[index]) / 2
        return Substrate(class_ids, limits)


def _find_tissue_limits(
    context: MixContext, reference: LesionReference, scale: IntensityScale, replaced: list[Lesion]
) -> Array:
    """Return the real lesions' tissue range in the host's units, widened by what the host itself shows."""
    is_bounded = np.isfinite(scale.units)
    ranges = [np.array(reference.tissue_range) * np.where(is_bounded, scale.units, 0) + scale.levels]
    ranges += [compute_quantiles(lesion.interior.values.T, TISSUE_QUANTILES) for lesion in replaced]
    # A lesion lies in its surroundings, unless those are the air or the bone that it touches in a CT.
    is_ct = np.array([tissue.is_hounsfield for tissue in context.host.body.tissue])
    for level in (lesion.perilesional_level for lesion in replaced):
        if ((level > AIR_THRESHOLD_HU) & (level < SOFT_TISSUE_HU[1]))[is_ct].all():
            ranges.append(level[None])
    if context.options.organ_class_ids:  # The label locates the organ, whatever its contrast phase.
        organ_values = get_landmarks(context.host_case, context.host, context.options).candidate_sites.values
        ranges += [compute_quantiles(organ_values.T, TISSUE_QUANTILES)] if len(organ_values) else []
    values = np.vstack(ranges)
    return np.array([values.min(axis=0), values.max(axis=0)])


def to_intervals(limits: Array) -> tuple[Interval, ...]:
    """Convert `limits`, shaped (2, channel), to what a step stores. NaN is unbounded."""
    return tuple((_round_finite(low), _round_finite(high)) for low, high in limits.T.tolist())


def _round_finite(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
