"""The mixing equation X = X_donor M + X_host (1 - M), for images, labels and masks.

It is evaluated only within the bounding box of the mix mask M. A `Placement` resamples the donor onto that
box, and a `MixCompositor` writes the result into a copy of the host's voxels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from augctl.analysis.lesion_crop import CaseCrop
from augctl.core.case import LABEL, Case, Chunk, Image
from augctl.core.grid import Array, Box, to_slices, to_triple
from augctl.core.label_maps import (
    find_values,
    iter_new_instance_ids,
    make_class_mask,
    make_mask_without_class,
    remap_classes,
)
from augctl.core.options import Interpolation, MixOptions
from augctl.core.scaling import UNSCALED
from augctl.core.source import Source
from augctl.core.statistics import ChannelStats, ImageStats
from augctl.io.antialiasing import BINARY_FOREGROUND_VALUES
from augctl.ops.mix.placement import Placement
from augctl.ops.patch import MIX_MASK_NAME, Patch
from augctl.resampling.layer import round_and_clip, to_float_limits

# A fitted mix rounds floats, as they would not compress otherwise. The step is a power of two that is at most
# 1/256 of the tissue's standard deviation, and 1/128 of the value itself.
# Replay depends on these values.
FLOAT_STEP_PER_STD, MIN_STEPS_PER_FLOAT = 2**-8, 2**7

type IntensityMaps = Sequence[tuple[float, float]]  # A gain and an offset for each donor channel.


class MixCompositor:
    """A copy of the host's voxels in `box`, into which placements within that box are composited.

    Every `mask` parameter is a boolean array with the shape of its placement's box.
    """

    def __init__(self, host: Source, donor_stats: ImageStats, box: Box, options: MixOptions) -> None:
        self._host = host.load_case()
        self._box = box
        self._options = options
        self._host_channels = host.stats.intensity_channels
        self._donor_channels = donor_stats.intensity_channels
        self._images = [image.voxels[to_slices(box)].copy() for image in self._host.images]
        self._labels = {name: label[to_slices(box)].copy() for name, label in self._host.labels.items()}
        self._masks = {name: mask[to_slices(box)].copy() for name, mask in self._host.masks.items()}
        self._mix_mask = np.zeros(self._labels[LABEL].shape, bool)
        self._pasted_class_ids: set[int] = set()

    @cached_property
    def _unused_ids(self) -> Iterator[int]:
        return iter_unused_instance_ids(self._host, self._options)

    def _get_slices(self, box: Box) -> tuple[slice, slice, slice]:
        return to_triple(
            slice(start - origin, stop - origin)
            for start, stop, origin in zip(*box, self._box[0], strict=True)
        )

    def get_host_classes(self, box: Box) -> Array:
        """Return a view of the label in `box`, including what was already pasted."""
        return self._labels[LABEL][self._get_slices(box)]

    def blend_images(
        self,
        placement: Placement,
        mask: Array,
        intensity_maps: IntensityMaps | None,
        weights: Array | float | None = None,
        method: Interpolation = "linear",
    ) -> None:
        """Blend the donor's channels into the images within `mask`, and add `mask` to the mix mask.

        `weights` is the donor's weight: a scalar, or one value per voxel of `mask`. None replaces the
        host's values.
        """
        window = self._get_slices(placement.box)
        self._mix_mask[window] |= mask
        intensity_maps = intensity_maps or [(1.0, 0.0)] * len(self._host_channels)
        methods: list[Interpolation] = [
            "nearest" if channel.modality == "binary" else method for channel in self._host_channels
        ]
        donor_arrays = placement.iter_channels(methods)
        for host, donor, (gain, offset) in zip(
            self._host_channels, self._donor_channels, intensity_maps, strict=True
        ):
            target = self._images[host.image_index][window][..., host.band_index]
            values = next(donor_arrays)[mask]
            values = _to_host_units(values, donor, host, gain, offset)
            if weights is not None:
                weight = np.rint(weights) if host.modality == "binary" and np.ndim(weights) else weights
                blended = weight * values + (1 - weight) * target[mask]
                values = blended if host.is_finite else np.where(weight == 1, values, blended)
            if target.dtype.kind != "f" and values.dtype != target.dtype:
                limits = self._host.images[host.image_index].value_range
                values = round_and_clip(np.nan_to_num(values.astype(float), nan=host.min_value), *limits)
            target[mask] = values

    def blend_real_values(self, placement: Placement, channels: Array, weights: Array) -> None:
        """Blend `channels`, in the host's real units, into the images with the donor's `weights`."""
        from augctl.resampling import blend_kernels

        window = self._get_slices(placement.box)
        self._mix_mask[window] |= weights > 0
        for channel, values in zip(self._host_channels, channels, strict=True):
            image = self._host.images[channel.image_index]
            blend_kernels.blend_channel(
                values,
                np.rint(weights) if channel.modality == "binary" else weights,
                (float(channel.scaling.slope), float(channel.scaling.intercept)),
                _choose_rounding(image, channel),
                (window[0].start, window[1].start, window[2].start, channel.band_index),
                self._images[channel.image_index],
            )

    def paste_host_crop(self, crop: CaseCrop, mask: Array) -> None:
        """Copy `crop`, an edited crop of the host, within `mask`, and add `mask` to the mix mask."""
        window = self._get_slices(crop.box)
        self._mix_mask[window] |= mask
        for channel, values in zip(self._host_channels, crop.channels, strict=True):
            np.copyto(self._images[channel.image_index][window][..., channel.band_index], values, where=mask)
        for targets, arrays in (
            (self._labels, {LABEL: crop.classes, **crop.extra_labels}),
            (self._masks, crop.masks),
        ):
            for name, values in arrays.items():
                np.copyto(targets[name][window], values, where=mask)

    def paste_labels(
        self, placement: Placement, mask: Array, donor_classes: Array, id_map: dict[int, int] | None = None
    ) -> None:
        """Replace the labels within `mask` by the donor's. An extra label map that one case lacks is all 0.

        `donor_classes` is the donor's resampled label. Its instances get new ids, from any `id_map`.
        """
        options, extra_labels = self._options, placement.crop.extra_labels
        values = donor_classes[mask]
        if options.instances and values.size:
            id_map = id_map or number_instances(find_values(values), self._unused_ids, options)
            values = remap_classes(values, id_map, np.dtype(np.int64))
        self._write_label(LABEL, placement, mask, values)
        for name in sorted({*self._labels, *extra_labels} - {LABEL}):
            if name in extra_labels:
                values = placement.resample_nearest(extra_labels[name])[mask]
            else:
                values = np.zeros(1, np.uint8)
            self._write_label(name, placement, mask, values)

    def _write_label(self, name: str, placement: Placement, mask: Array, values: Array) -> None:
        """Assign `values` to the label map `name` within `mask`, and widen its dtype if they need it."""
        class_ids = find_values(values)
        self._pasted_class_ids.update(class_ids)
        label = self._labels[name] if name in self._labels else np.zeros(self._mix_mask.shape, np.uint8)
        dtype = np.result_type(label, *map(np.min_scalar_type, class_ids))
        self._labels[name] = label = label.astype(dtype, copy=False)
        label[self._get_slices(placement.box)][mask] = values

    def paste_masks(self, placement: Placement, mask: Array) -> None:
        """Replace the masks that both cases have by the donor's, within `mask`."""
        window = self._get_slices(placement.box)
        for name in self._masks.keys() & placement.crop.masks.keys():
            donor_mask = placement.get_or_compute(
                name, partial(_match_foreground_value, placement.crop.masks[name], self._host.masks[name])
            )
            self._masks[name][window][mask] = placement.resample_nearest(donor_mask)[mask]

    def to_chunk(self, soft_label: Array | None = None) -> Chunk:
        """Return the composited voxels. A `soft_label` replaces all label maps."""
        labels = self._labels if soft_label is None else {LABEL: soft_label}
        return Chunk(
            self._images,
            {name: label[..., None] for name, label in labels.items()},
            {name: mask[..., None] for name, mask in {**self._masks, MIX_MASK_NAME: self._mix_mask}.items()},
        )

    def to_patch(self) -> Patch:
        chunk = self.to_chunk()
        return Patch(self._box, self._pasted_class_ids, len(self._mix_mask), lambda _: chunk)


def iter_unused_instance_ids(host: Case, options: MixOptions) -> Iterator[int]:
    """Return the ids above the host's largest."""
    is_annotated = make_mask_without_class(host.label, options.ignore_class_id)
    return iter_new_instance_ids(int(host.label.max(initial=0, where=is_annotated)), options.ignore_class_id)


def number_instances(
    class_ids: Iterable[int], unused_ids: Iterator[int], options: MixOptions
) -> dict[int, int]:
    """Map each of the donor's `class_ids` to its id in the host. Replay depends on their order."""
    kept_ids = options.background, options.ignore_class_id
    return {
        class_id: class_id if class_id in kept_ids else next(unused_ids) for class_id in sorted(class_ids)
    }


def find_shared_organ(host_classes: Array, donor_classes: Array, options: MixOptions) -> Array:
    """Return the mask of the voxels where both cases have the organ."""
    organ_ids = options.organ_class_ids
    return np.asarray(make_class_mask(host_classes, organ_ids) & make_class_mask(donor_classes, organ_ids))


def compute_feather_weights(position: Array) -> Array:
    """Return the donor's weight, a smoothstep from 1 at `position` <= 0 down to 0 at `position` 1."""
    # Replay depends on this polynomial.
    position = np.maximum(position, 0)
    return np.asarray(1 - position * position * (3 - 2 * position))


def _choose_rounding(image: Image, channel: ChannelStats) -> Array:
    """Return the `rounding` of `blend_channel` for a channel of `image`."""
    if image.voxels.dtype.kind != "f":
        return np.array([1, 0, *to_float_limits(np.float64, *image.value_range)])
    is_exact = channel.modality == "binary" or not channel.std
    step = 0 if is_exact else 2.0 ** math.floor(math.log2(FLOAT_STEP_PER_STD * channel.std))
    return np.array([step, MIN_STEPS_PER_FLOAT, -np.inf, np.inf])


def _match_foreground_value(mask: Array, reference_mask: Array) -> Array:
    """Return a binary `mask` with the foreground value of `reference_mask`, and any other mask unchanged.

    One mask may have been saved with 1 bit per voxel, and the other with 8.
    """
    value, reference_value = mask.max(), reference_mask.max()
    are_binary = value in BINARY_FOREGROUND_VALUES and reference_value in BINARY_FOREGROUND_VALUES
    if are_binary and value != reference_value and not ((mask != 0) & (mask != value)).any():
        return np.asarray((mask != 0) * reference_value)
    return mask


def _to_host_units(
    values: Array, donor: ChannelStats, host: ChannelStats, gain: float, offset: float
) -> Array:
    """Convert the donor's stored `values` to the host's. `gain` and `offset` apply to real values."""
    scaling = donor.scaling.append_linear_map(gain, offset).compute_conversion_to(host.scaling)
    if not donor.is_finite and host.is_finite:  # The donor's NaN becomes the host's background.
        values = np.where(np.isfinite(values), values, scaling.to_stored(host.background_value))
    return values if scaling == UNSCALED else scaling.to_real(values)
