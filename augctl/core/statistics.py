"""The statistics of a case's channels, which the manifest records and rendering uses."""

import math

import numpy as np
from msgspec import Struct

from augctl.core.case import Case
from augctl.core.grid import Array
from augctl.core.options import Modality
from augctl.core.scaling import UNSCALED, Scaling


class ChannelStats(Struct, frozen=True):
    """The statistics of one channel, in stored values, before `scaling` is applied."""

    image_index: int  # in `Case.images`
    band_index: int
    group_id: int  # Channels of one group, such as the bands of a colour image, share sampled parameters.
    modality: Modality
    min_value: float
    max_value: float
    mean: float  # of the tissue
    std: float  # of the tissue
    background: float | None  # None represents NaN.
    has_constant_background: bool
    tolerance: float  # the maximum deviation of noise from `background`; negative without a background
    is_finite: bool  # False if any voxel is NaN or infinite
    scaling: Scaling = UNSCALED
    fill: float | None = None  # the value of a filled border, if it differs from `background`

    @property
    def background_value(self) -> float:
        """The background as a number."""
        return math.nan if self.background is None else self.background

    @property
    def fill_value(self) -> float:
        """The value of a filled border."""
        return self.background_value if self.fill is None else self.fill

    def get_voxels(self, case: Case) -> Array:
        """Return a view of this channel of `case`, shaped (z, y, x)."""
        return case.images[self.image_index].voxels[..., self.band_index]

    def make_tissue_mask(self, values: Array) -> Array:
        """Return the mask of the `values` that are finite and are not a constant background."""
        if not self.has_constant_background:
            return np.ones(values.shape, bool) if self.is_finite else np.asarray(np.isfinite(values))
        if not self.is_finite:
            return np.asarray(np.isfinite(values) & (values != self.background_value))
        # Comparing integers with a float converts every element. Only 64-bit dtypes need that.
        background = (
            values.dtype.type(self.background_value) if values.itemsize < 8 else self.background_value
        )
        return np.asarray(values != background)


class ImageStats(Struct, frozen=True):
    """Everything that rendering needs from a case other than its voxels."""

    channels: tuple[ChannelStats, ...]
    has_background_ends: tuple[bool, bool, bool]  # whether both ends of z, y and x are background
    # If most of the border is labelled, its most common class other than the background.
    border_class_id: int | None = None

    @property
    def intensity_channels(self) -> list[ChannelStats]:
        """The channels other than alpha bands and palette indices."""
        return [channel for channel in self.channels if channel.modality != "fixed"]
