"""Apply a sample's intensity steps to the chunks of one image.

The general path splits a chunk into bands and computes every step in floating point. The fast paths give
identical bytes. Each states its speedup over the path that would run without it: the median ratio of process
CPU times for the intensity steps alone, in alternating runs on one core.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from augctl.core.case import Image
from augctl.core.grid import Array
from augctl.core.options import RenderingVersion, RenderOptions
from augctl.core.statistics import ChannelStats
from augctl.core.step import IntensityStep
from augctl.ops import get_operation
from augctl.pipeline.stages import ANY_TILE, BackgroundMasks, ChannelStep, FloatStage, TableStage, Tile
from augctl.resampling import band_layout, pointwise_kernels
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Layer

MAX_TABLE_ENTRIES = 2**17
# These counts of values keep a tile of a 2D image, or a batch of foreground voxels, in the CPU cache.
TILE_VALUES = 2**19
FOREGROUND_BATCH_VALUES = 2**16


class IntensityPipeline:
    """The intensity steps of one image, grouped into stages. `apply` is the only entry point."""

    def __init__(
        self,
        steps: Sequence[IntensityStep],
        channels: Sequence[ChannelStats],
        image_index: int,
        image: Image,
        layer: Layer,
        geometry: Geometry,
        options: RenderOptions,
    ) -> None:
        """`steps` and `channels` cover the whole case; `image_index` selects those of `image`."""
        self._steps = [
            ChannelStep(step, get_operation(step), channels[step.channel])
            for step in steps
            if channels[step.channel].image_index == image_index
        ]
        self._layer, self._geometry, self._version = layer, geometry, options.version
        self._integer_limits = None if layer.voxels.dtype.kind == "f" else image.value_range
        # These channels have a constant or non-finite background, which is restored after the steps.
        image_channels = [channel for channel in channels if channel.image_index == image_index]
        self._masked_channels = [
            channel for channel in image_channels if channel.has_constant_background or not channel.is_finite
        ]
        self._keeps_background = all(entry.step.keep_background for entry in self._steps)
        self._can_skip_background = self._keeps_background and len(self._masked_channels) == image.band_count
        self._has_only_curves = all(entry.is_curve for entry in self._steps)
        self._is_in_place = layer.is_finite and all(entry.operation.in_place for entry in self._steps)
        self._tile_margin = _compute_tile_margin(self._steps)
        self.needs_volume = any(entry.operation.support in ("volume", "colour") for entry in self._steps)
        self.needs_classes = any(entry.operation.needs_classes for entry in self._steps)

        self._stages: list[FloatStage | TableStage] = []
        if options.version != RenderingVersion.V1:
            self._add_stages(channels)
        elif self._steps:  # A replay of V1 has all steps in one unclipped stage.
            self._add_stage(self._steps, should_clip=False)

    def apply(self, chunk: Array, start: int, classes: Array | None) -> Array:
        """Apply the steps to `chunk`, shaped (z, y, x, bands), whose first slice has index `start`.

        A writable `chunk` may be modified in place. `classes` is required if `needs_classes` is set.
        """
        if not self._stages:
            return chunk
        if self._has_only_curves:
            if isinstance(stage := self._stages[0], TableStage):
                return _apply_table(stage, chunk)
            if self._can_skip_background and chunk.shape[-1] == 1 and self._masked_channels[0].is_finite:
                return self._apply_to_foreground(chunk)
        if self._is_in_place:
            return self._apply_in_place(chunk, start)
        return self._apply_in_tiles(chunk, start, classes)

    def _add_stages(self, channels: Sequence[ChannelStats]) -> None:
        """Group the steps into stages. An integer image is rounded at the end of each stage."""
        dtype = self._layer.voxels.dtype
        # An unsigned dtype cannot be negative, so it needs clipping only if intensities have a unit.
        should_clip = dtype.kind != "u" or any(channel.modality != "relative" for channel in channels)
        # Consecutive curves of an 8- or 16-bit image form a stage of their own, which can be a lookup table.
        # Replay depends on this condition, because it decides where values are rounded.
        should_split = (
            self._integer_limits is not None
            and dtype.itemsize <= 2
            and (self._keeps_background or not self._masked_channels)
        )
        for _, steps in itertools.groupby(self._steps, lambda entry: should_split and entry.is_curve):
            self._add_stage(list(steps), should_clip)

    def _add_stage(self, steps: Sequence[ChannelStep], should_clip: bool) -> None:
        limits = self._integer_limits
        stage = FloatStage(steps, self._geometry, self._layer.precision, limits, should_clip, self._version)
        has_only_curves = all(entry.is_curve for entry in steps)
        table = self._build_table(stage, limits) if limits and has_only_curves else None
        self._stages.append(table or stage)

    def _build_table(self, curves: FloatStage, limits: tuple[int, int]) -> TableStage | None:
        """Evaluate `curves` on every possible input value, or return None if there are too many values.

        Speedup: 13x to 39x for curves alone on 8-bit 2D images and 10x on an int32 CT; 4x to 6x for curves
        after a blur and a colour step.
        """
        layer, is_first_stage = self._layer, not self._stages
        dtype, band_count = layer.voxels.dtype, len(layer.fill)
        extremes = (*layer.value_range, *layer.fill.tolist()) if is_first_stage else limits
        low, high = (0, 255) if dtype == np.uint8 else (int(min(extremes)), int(max(extremes)))
        if high - low >= min(MAX_TABLE_ENTRIES, layer.voxels.size) or abs(low) >= 2**53:
            return None
        values = np.tile((np.arange(high + 1 - low) + low).astype(dtype), (band_count, 1, 1, 1))
        # Only before the first stage does a value identify the background. Later stages are passed masks.
        background_masks = self._compute_background_masks(values) if is_first_stage else {}
        table = curves.apply(values, background_masks, ANY_TILE)
        return TableStage(table.reshape(band_count, -1), low)

    def _apply_to_foreground(self, chunk: Array) -> Array:
        """Apply curves only to the blocks of voxels that contain foreground.

        Speedup: 3.4x on float32 skull-stripped brain MRI, most of which is background.
        """
        chunk = _ensure_writable(chunk)
        values, fill = chunk.reshape(-1), self._layer.precision(self._masked_channels[0].background_value)
        packed = np.empty_like(values)
        block_starts = np.empty(len(values) // pointwise_kernels.BLOCK_VOXELS + 1, np.int64)
        packed_count = pointwise_kernels.pack_blocks(values, fill, packed, block_starts)
        for offset in range(0, packed_count, FOREGROUND_BATCH_VALUES):
            batch = packed[offset : min(packed_count, offset + FOREGROUND_BATCH_VALUES)].reshape(1, 1, 1, -1)
            result = self._stages[0].apply(batch, {}, ANY_TILE)
            first_block = offset // pointwise_kernels.BLOCK_VOXELS
            pointwise_kernels.unpack_blocks(result.reshape(-1), fill, block_starts[first_block:], values)
        return chunk

    def _apply_in_place(self, chunk: Array, start: int) -> Array:
        """Apply steps that only assign voxels, such as `cutout`, without splitting bands or masking.

        Speedup: 14x on 1-megapixel RGB images and 4.3x on brain MRI.
        """
        chunk = _ensure_writable(chunk)
        self._stages[0].apply(chunk.transpose(3, 0, 1, 2), {}, Tile(start, 0))
        return chunk

    def _apply_in_tiles(self, chunk: Array, start: int, classes: Array | None) -> Array:
        """Apply the stages to a large slice in overlapping tiles of rows, or to any other chunk at once.

        Speedup: 1.6x to 2.2x on 1-megapixel RGB images, with at most a quarter of the peak memory.
        """
        (depth, height, width, band_count), margin = chunk.shape, self._tile_margin or 0
        tile_count = math.ceil(height / max(TILE_VALUES // (width * band_count), 8 * margin, 1))
        if depth > 1 or self._tile_margin is None or tile_count == 1:
            return self._apply_stages(chunk, Tile(start, 0, classes))
        tile_height, result = math.ceil(height / tile_count), np.empty_like(chunk)
        for row in range(0, height, tile_height):
            top_margin = min(row, margin)
            tile = chunk[:, row - top_margin : row + tile_height + margin]
            tile.flags.writeable = False  # The next tile reads the last rows of this one.
            tile = self._apply_stages(tile, Tile(start, row - top_margin))
            result[:, row : row + tile_height] = tile[:, top_margin : top_margin + tile_height]
        return result

    def _apply_stages(self, chunk: Array, tile: Tile) -> Array:
        """Apply every stage to `chunk`. This is the general path."""
        planes = band_layout.split_bands(chunk)
        background_masks = self._compute_background_masks(planes)
        # Speedup: 1.3x for a bias field, gamma and noise on brain MRI with 11 to 25 % of its chunks empty.
        if self._can_skip_background and all(mask.all() for mask in background_masks.values()):
            return chunk
        background_masks = {band: mask for band, mask in background_masks.items() if mask.any()}
        # Replace non-finite values while the steps run, so that no filter spreads them.
        nonfinite_voxels = []
        for channel in self._masked_channels:
            if not channel.is_finite:
                planes, band = _ensure_writable(planes), channel.band_index
                mask = ~np.isfinite(planes[band])
                nonfinite_voxels.append((band, mask, planes[band][mask]))
                planes[band][mask] = channel.min_value
        for index, stage in enumerate(self._stages):
            if stage.in_place:
                planes = _ensure_writable(planes)
            # The table of a first stage already maps the background value to itself.
            needs_masks = index > 0 or isinstance(stage, FloatStage)
            planes = stage.apply(planes, background_masks if needs_masks else {}, tile)
        for band, mask, values in nonfinite_voxels:
            planes[band][mask] = values
        return band_layout.merge_bands(planes)

    def _compute_background_masks(self, planes: Array) -> BackgroundMasks:
        return {
            channel.band_index: ~channel.make_tissue_mask(planes[channel.band_index])
            for channel in self._masked_channels
        }


def _apply_table(stage: TableStage, chunk: Array) -> Array:
    """Apply a lookup table that is the only stage, without masks or tiles.

    Speedup: 3x on 1-megapixel RGB images, of which 1.6x comes from not splitting bands that share a table.
    """
    if stage.is_shared:
        return stage.apply_shared(chunk)
    planes = _ensure_writable(band_layout.split_bands(chunk))
    return band_layout.merge_bands(stage.apply(planes, {}, ANY_TILE))


def _compute_tile_margin(steps: Sequence[ChannelStep]) -> int | None:
    """Return the number of rows that a tile needs on each side, or None if a step cannot be tiled."""
    margin_by_band: Counter[int] = Counter()
    for step, operation, channel in steps:
        if (margin := operation.get_row_margin(step)) is None:
            return None
        if operation.support == "colour":  # A colour step propagates the edge errors of each band to all.
            max_margin = max(margin_by_band.values(), default=0)
            margin_by_band = Counter(dict.fromkeys(margin_by_band.keys() | range(3), max_margin))
        margin_by_band[channel.band_index] += margin
    return max(margin_by_band.values(), default=0)


def _ensure_writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()
