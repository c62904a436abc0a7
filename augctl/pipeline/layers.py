"""Convert a case to the layers of the resampler, each with an interpolation method and a fill value."""

import math
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from augctl.core.case import Case, Chunk, Image
from augctl.core.grid import Array, Shape, to_box, to_slices
from augctl.core.label_maps import CHUNK_VOXEL_COUNT
from augctl.core.options import RenderingVersion, RenderOptions
from augctl.core.statistics import ImageStats
from augctl.ops.patch import MIX_MASK_NAME, Patch
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.layer import Borders, Layer, round_and_clip


@dataclass(frozen=True, eq=False)
class LayerStack:
    """The images, labels and masks of a case, as layers."""

    volume: Chunk  # All slices of all arrays.
    layers: list[Layer]  # One layer per array of `volume`, in the same order.
    get_foreground_bounds: Callable[[], ForegroundBounds | None]  # Where any array differs from its fill.
    origin: Shape = (0, 0, 0)  # The (z, y, x) index, in the case, of the first voxel of the arrays.

    def read_chunk(self, start: int, stop: int, patch: Patch | None) -> Chunk:
        """Return the slices from `start` up to `stop`, with `patch` pasted into them."""
        chunk = self.volume.with_arrays([layer.voxels[start:stop] for layer in self.layers])
        return patch.overlay_chunk(chunk, (start, 0, 0)) if patch else chunk

    def with_patch(self, patch: Patch, borders: Borders) -> LayerStack:
        """Return a copy with `patch` pasted in, and with intensity limits that cover the donor's values.

        The constant background is cropped along the axes whose border mode is "fill".
        """
        shape, bounds = self.volume.images[0].shape[:3], self.get_foreground_bounds()
        bounds = bounds.extend_to_box(patch.box) if bounds and bounds.trim_rows else None
        box = to_box([(0, 0, 0), shape])
        if bounds:
            box = to_box(np.where(np.array(borders) == "fill", bounds.get_read_box(shape[2]), box))
        cropped = self.volume.with_arrays([layer.voxels[to_slices(box)] for layer in self.layers])
        volume = patch.overlay_chunk(cropped, box[0])
        layers = [
            replace(layer, voxels=voxels)
            for layer, voxels in zip(self.layers, volume.list_arrays(), strict=True)
        ]
        window = to_slices(to_box(np.subtract(patch.box, box[0])))
        for index, image in enumerate(image[window] for image in volume.images):
            layer, patch_range = layers[index], (float(image.min()), float(image.max()))
            if not (is_finite := all(map(math.isfinite, patch_range))):
                values = image[np.isfinite(image)]
                patch_range = (float(values.min()), float(values.max())) if values.size else layer.value_range
            limits = min(patch_range[0], layer.value_range[0]), max(patch_range[1], layer.value_range[1])
            layers[index] = replace(layer, value_range=limits, is_finite=layer.is_finite and is_finite)
        return LayerStack(volume, layers, lambda: bounds, box[0])


def build_layer_stack(
    case: Case,
    stats: ImageStats,
    options: RenderOptions,
    class_ids: Sequence[int],
    is_soft: bool,
    patch: Patch | None,
    include_mix_mask: bool,
) -> LayerStack:
    """Return the layers of `case`, with empty arrays for the labels and the mix mask that `patch` adds.

    The dtype of the labels is widened to fit `class_ids`, which must be sorted.
    """
    image_layers = case.get_or_compute(
        ("image layers", stats, options),
        lambda: [_build_image_layer(image, index, stats, options) for index, image in enumerate(case.images)],
    )
    # A donor has more label maps than the host if more of its structures overlap.
    donor_only_names = (
        name for name in (patch.get_chunk(0).labels if patch else ()) if name not in case.labels
    )
    labels = {**case.labels, **{name: np.zeros(case.grid.shape, np.uint8) for name in donor_only_names}}
    label_layers = {
        name: _build_label_layer(label, options, class_ids, is_soft) for name, label in labels.items()
    }
    masks = case.masks
    if include_mix_mask and patch:
        masks = {**masks, MIX_MASK_NAME: np.zeros(case.grid.shape, np.uint8)}
    mask_layers = {
        name: Layer(mask[..., None], np.array([get_mask_fill_value(mask, options)], mask.dtype), "nearest")
        for name, mask in masks.items()
    }
    volume = Chunk(
        [layer.voxels for layer in image_layers],
        {name: layer.voxels for name, layer in label_layers.items()},
        {name: layer.voxels for name, layer in mask_layers.items()},
    )
    layers = [*image_layers, *label_layers.values(), *mask_layers.values()]
    return LayerStack(volume, layers, lambda: _get_foreground_bounds(case, stats, options))


def get_mask_fill_value(mask: Array, options: RenderOptions) -> int:
    """Return the label's background if `mask` starts with it, as a rater's mask does, or else 0."""
    return options.background if mask.flat[0] == options.background else 0


def _build_image_layer(image: Image, image_index: int, stats: ImageStats, options: RenderOptions) -> Layer:
    channels = [channel for channel in stats.channels if channel.image_index == image_index]
    fill = np.array([channel.fill_value for channel in channels])
    if not isinstance(options.border, str):
        border_value = image.scaling.to_stored(options.border)
        fill = np.where([channel.modality in ("fixed", "binary") for channel in channels], fill, border_value)
    if image.voxels.dtype.kind != "f":
        fill = round_and_clip(fill, *image.value_range)
    min_value = min(channel.min_value for channel in channels)
    max_value = max(channel.max_value for channel in channels)
    return Layer(
        image.voxels,
        fill.astype(image.voxels.dtype),
        "nearest" if image.palette or channels[0].modality == "binary" else options.interpolation,
        value_range=(min_value, max_value),
        is_finite=all(channel.is_finite for channel in channels),
    )


def _build_label_layer(
    label: Array, options: RenderOptions, class_ids: Sequence[int], is_soft: bool
) -> Layer:
    voxels = label[..., None]
    if is_soft:
        return Layer((voxels != options.background).astype(np.float32), np.zeros(1, np.float32), "linear")
    dtype = np.result_type(voxels, np.min_scalar_type(class_ids[0]), np.min_scalar_type(class_ids[-1]))
    fill = np.array([options.label_fill], dtype)
    return Layer(voxels.astype(dtype, copy=False), fill, options.label_interpolation)


def _get_foreground_bounds(case: Case, stats: ImageStats, options: RenderOptions) -> ForegroundBounds | None:
    """Return where any array differs from its fill value, so that the resampler can skip the rest.

    The result is None unless every channel has a constant, finite background that is also its fill.
    """

    def compute_mask(z_range: slice) -> Array:
        foreground = np.zeros(case.label[z_range].shape, bool)
        for label in case.labels.values():
            foreground |= label[z_range] != options.label_fill
        for mask in case.masks.values():
            foreground |= mask[z_range] != get_mask_fill_value(mask, options)
        for channel in stats.channels:
            foreground |= channel.make_tissue_mask(channel.get_voxels(case)[z_range])
        return foreground

    def compute_bounds() -> ForegroundBounds | None:
        depth = max(1, CHUNK_VOXEL_COUNT // case.label[0].size)
        masks = (compute_mask(slice(z, z + depth)) for z in range(0, case.grid.shape[0], depth))
        # Only a replay of `RenderingVersion.V1` resamples the whole bounding box instead of trimming rows.
        return ForegroundBounds.from_mask_chunks(masks, trim_rows=options.version > RenderingVersion.V1)

    has_constant_background = isinstance(options.border, str) and all(
        channel.has_constant_background and channel.is_finite and channel.fill is None
        for channel in stats.channels
    )
    if not has_constant_background:
        return None
    return case.get_or_compute(("foreground bounds", stats, options), compute_bounds)
