"""The evidence that one case gives for the modality of each of its images."""

from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

from msgspec import Struct

from augctl.analysis import modality
from augctl.analysis.modality import Acquisition, infer_modality_from_name
from augctl.core.case import Case, Image
from augctl.core.options import Modality
from augctl.core.statistics import ChannelStats, ImageStats

COLOUR_PROBE_SIDE = 16  # voxels sampled along each axis
# A colour image has unequal bands in over this fraction of its voxels. The value is a judgement that
# separates it from a grey scan with coloured annotations.
MIN_COLOUR_FRACTION = 0.25


class ImageDeclaration(NamedTuple):
    """What is stated about an image, without its voxels."""

    specified: Modality | None  # by the user
    channel_name: str
    file_name: str
    named: Acquisition  # by its sidecars or its path

    def infer_modality(self) -> Modality | None:
        """Return None if the voxels have to show whether the image is CT."""
        from_channel, from_file = map(infer_modality_from_name, (self.channel_name, self.file_name))
        if self.specified or from_channel == "raw":
            return self.specified or from_channel
        if self.named.is_stated and self.named.technique == "MRI":
            return "quantitative" if "quantitative" in (from_channel, from_file) else "relative"
        if self.named.is_stated:
            return "ct" if self.named.technique == "CT" else "quantitative"
        # "MR" in a file name may be a patient's initials.
        return from_channel or (None if from_file == "relative" else from_file)


class ImageEvidence(Struct, frozen=True):
    channel_index: int  # of its first band, in `ImageStats.channels`
    channel_name: str
    named: Acquisition
    has_ct_intensities: bool  # False if the user specified another modality
    is_colour: bool


def collect_evidence(
    case: Case, channels: Sequence[ChannelStats], declarations: Sequence[ImageDeclaration]
) -> tuple[ImageEvidence, ...]:
    def collect_for_image(channel_index: int, channel: ChannelStats) -> ImageEvidence:
        image, declaration = case.images[channel.image_index], declarations[channel.image_index]
        is_ct = False
        if channel.scaling.to_real(channel.min_value) < 0 and declaration.specified in (None, "ct"):
            is_ct = channel.modality == "ct"
            if declaration.infer_modality():  # The voxels have not been tested yet.
                is_ct = modality.has_ct_intensities(channel.get_voxels(case), image)
        name = declaration.channel_name
        return ImageEvidence(channel_index, name, declaration.named, is_ct, _is_colour(image))

    return tuple(collect_for_image(*item) for item in enumerate(channels) if item[1].band_index == 0)


def mark_pet_channels(stats: ImageStats, declarations: Sequence[ImageDeclaration]) -> ImageStats:
    """Make a greyscale channel quantitative if only its path names it as PET, and it is not CT."""
    colour_indices = {channel.image_index for channel in stats.channels if channel.band_index}

    def mark_channel(channel: ChannelStats) -> ChannelStats:
        declaration = declarations[channel.image_index]
        is_pet = declaration.named.technique == "PET" and channel.image_index not in colour_indices
        if is_pet and channel.modality == "relative" and not declaration.infer_modality():
            return replace(channel, modality="quantitative")
        return channel

    return replace(stats, channels=tuple(map(mark_channel, stats.channels)))


def is_constant(case: Case, channel: ChannelStats) -> bool:
    """Return whether `channel` has one value. The bands of a colour image share their recorded range."""
    if channel.min_value == channel.max_value or channel.std > 0:
        return channel.min_value == channel.max_value
    values = channel.get_voxels(case)
    return bool(values.min() == values.max())


def _is_colour(image: Image) -> bool:
    if image.band_count - image.has_alpha != 3 and not image.palette:
        return False
    slices = (slice(None, None, 1 + length // COLOUR_PROBE_SIDE) for length in image.voxels.shape[:3])
    colours = image.apply_palette(image.voxels[*slices]).reshape(-1, max(3, image.band_count))
    is_coloured = (colours[:, 0] != colours[:, 1]) | (colours[:, 1] != colours[:, 2])
    return int(is_coloured.sum()) > MIN_COLOUR_FRACTION * len(colours)
