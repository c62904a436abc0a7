"""Infer the modality of a channel from its name or its intensities."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

import numpy as np

from augctl.analysis.subsample import subsample_voxels
from augctl.core.case import Image
from augctl.core.grid import Array
from augctl.core.options import Modality
from augctl.core.statistics import ChannelStats

type Technique = Literal["CT", "PET", "MRI", "colour"]

CT_WORDS = ("ct", "cta", "ccta", "cect", "ncct", "ctres")
PET_WORDS = ("pet", "suv")
MRI_WORDS = ("mri", "mr")
MODALITY_BY_WORD: dict[str, Modality] = {
    **dict.fromkeys(CT_WORDS, "ct"),
    **dict.fromkeys((*PET_WORDS, "adc", "t1map", "t2map", "cbf", "cbv", "quantitative"), "quantitative"),
    **dict.fromkeys((*MRI_WORDS, "t1", "t2", "t1w", "t2w", "flair", "dwi", "relative"), "relative"),
    "nonorm": "raw",
}
TECHNIQUE_BY_WORD: dict[str, Technique] = {
    **dict.fromkeys(CT_WORDS, "CT"),
    **dict.fromkeys(PET_WORDS, "PET"),
    **dict.fromkeys(MRI_WORDS, "MRI"),
}
# DICOM's code for PET. It also abbreviates patient, as in `pt_01`, so alone it counts only as a last word.
PET_CODE = "pt"
SEQUENCE_PATTERN = re.compile(r"t[12](w|n|c|ce|gd|f|star|starw|map)?|flair|dwi|adc|swi|lge|b?ssfp")

# CT is detected from these values, in Hounsfield units, and fractions of voxels. In four real CT volumes, 44
# to 84 % of the voxels are air or fat, and 90 to 95 % of the body is soft tissue. In 18 real MRI and PET
# volumes no value is below -4, although two are z-scored.
AIR_OR_FAT_MAX_HU = -50
MIN_AIR_OR_FAT_FRACTION = 0.01
BODY_MIN_HU = -500
SOFT_TISSUE_MIN_HU, SOFT_TISSUE_MAX_HU = -200, 300
MIN_SOFT_TISSUE_FRACTION = 0.5
MIN_SOFT_TISSUE_STD_HU = 5  # a judgement; z-scored intensities have about 1
# z-scored intensities stay above this value, and so does any magnitude image.
MIN_UNITLESS_VALUE = -5


@dataclass(frozen=True)
class Acquisition:
    """How an image was acquired. `Modality`, by contrast, is how its values may be changed."""

    technique: Technique | None = None
    sequence: str | None = None  # of MRI, in upper case
    is_stated: bool = False  # whether the evidence overrules the voxels, as a sidecar's does


def _split_name(name: str) -> list[str]:
    words = re.findall(r"t[12](?!\d)[a-z]*|[a-z]+|\d+", unicodedata.normalize("NFKC", name).lower())
    return [*words[:-1], "pet"] if words[-1:] == [PET_CODE] else words


def infer_modality_from_name(name: str) -> Modality | None:
    """Return the modality of the last word in `name` that denotes one: `PETCT_01_SUV` is quantitative."""
    words = reversed(_split_name(name))
    return next((MODALITY_BY_WORD[word] for word in words if word in MODALITY_BY_WORD), None)


def parse_acquisition(name: str) -> Acquisition:
    """Return the last technique in `name`. A sequence implies MRI if there is none: `CT_t1` is a visit."""
    words = _split_name(name)[::-1]
    technique = next((TECHNIQUE_BY_WORD[word] for word in words if word in TECHNIQUE_BY_WORD), None)
    sequence = next(filter(SEQUENCE_PATTERN.fullmatch, words), None)
    if sequence and technique in (None, "MRI"):
        return Acquisition("MRI", sequence.upper().removesuffix("W"))
    return Acquisition(technique)


def has_air(channel: ChannelStats) -> bool:
    return channel.scaling.to_real(channel.min_value) <= BODY_MIN_HU


def can_be_ct(channel: ChannelStats, has_cropped_ct: bool) -> bool:
    """Return whether a channel that fails `has_ct_intensities` may be a crop of CT, such as of one organ.

    `has_cropped_ct` is whether any case that passes it has no air.
    """
    minimum, mean = map(channel.scaling.to_real, (channel.min_value, channel.mean))
    std = abs(channel.scaling.slope) * channel.std
    if has_air(channel) or mean > SOFT_TISSUE_MAX_HU or std < MIN_SOFT_TISSUE_STD_HU:
        return has_air(channel)
    if minimum <= AIR_OR_FAT_MAX_HU or channel.has_constant_background:
        return minimum <= AIR_OR_FAT_MAX_HU
    # The darkest voxel of a tissue is in the tail of its noise, whereas a magnitude image is bounded by 0.
    return minimum < MIN_UNITLESS_VALUE or (has_cropped_ct and mean - minimum > 2 * std)


def has_ct_intensities(values: Array, image: Image) -> bool:
    """Return whether `values`, in real units, have air or fat well below 0 and mostly soft tissue near 0."""
    if image.band_count > 1 or image.scaling.to_real(float(values.min())) > AIR_OR_FAT_MAX_HU:
        return False
    real_values = image.scaling.to_real(subsample_voxels(values))
    body = real_values[real_values > BODY_MIN_HU]
    soft_tissue = body[(body > SOFT_TISSUE_MIN_HU) & (body < SOFT_TISSUE_MAX_HU)]
    return bool(
        np.mean(real_values < AIR_OR_FAT_MAX_HU) > MIN_AIR_OR_FAT_FRACTION
        and soft_tissue.size > MIN_SOFT_TISSUE_FRACTION * body.size
        and soft_tissue.std() > MIN_SOFT_TISSUE_STD_HU
    )
