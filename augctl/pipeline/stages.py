"""Stages, which are runs of consecutive intensity steps on one image.

A stage takes and returns planes, shaped (bands, z, y, x), in the dtype of the image.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import stringzilla

from augctl.core.errors import UsageError
from augctl.core.grid import Array
from augctl.core.grouping import group_by_key
from augctl.core.options import RenderingVersion
from augctl.core.statistics import ChannelStats
from augctl.core.step import IntensityStep
from augctl.ops.base import IntensityOp
from augctl.ops.context import ApplyContext
from augctl.resampling import pointwise_kernels
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import to_float_limits

# Replay depends on these values.
# A step with `gentle` set changes a CT as if its whole range were this wide, in HU. The width is a judgement:
# it is about a third of the standard deviation of soft tissue (69 to 86 HU in five real scans).
LIMITED_CT_RANGE_HU = 25
MAX_CT_CHANGE_FRACTION = 0.05  # Such a step applies at most this fraction of its change; a judgement.
# A CT whose minimum is at or below this value, in HU, contains air. Five real scans had -1207 to -1000 HU.
AIR_HU = -900

type BackgroundMasks = dict[int, Array]  # By band index, a mask of the constant or non-finite background.


class Tile(NamedTuple):
    """A chunk or tile: the indices of its first slice and first row in the sample, and its classes."""

    slice_index: int
    row_index: int
    classes: Array | None = None  # as in `ApplyContext`


ANY_TILE = Tile(0, 0)  # Curves do not depend on the position of a voxel, so any tile is valid for them.


class ChannelStep(NamedTuple):
    """An intensity step with its operation and the statistics of its channel."""

    step: IntensityStep
    operation: IntensityOp[Any]
    channel: ChannelStats

    @property
    def is_curve(self) -> bool:
        """Whether each output value depends only on the input value of the same voxel."""
        return self.operation.support == "value"


class TableStage:
    """Any number of curves, composed into one lookup table per band."""

    in_place = True

    def __init__(self, tables: Array, min_value: int) -> None:
        """`tables` is shaped (bands, entries), and entry 0 is the output for the input `min_value`."""
        self._tables, self._min_value = tables, min_value
        self.is_shared = len({table.tobytes() for table in tables}) == 1  # All bands have the same table.

    def apply_shared(self, chunk: Array) -> Array:
        """Look up `chunk`, of any shape, in the table that all bands share. It is in place if writable."""
        if chunk.dtype == np.uint8 and not chunk.flags.writeable:  # This saves a copy.
            mapped = stringzilla.translate(chunk.reshape(-1).data, self._tables[0].tobytes())
            return np.frombuffer(mapped, np.uint8).reshape(chunk.shape)
        return self.apply(np.require(chunk, requirements="W").reshape(1, -1), {}, ANY_TILE).reshape(
            chunk.shape
        )

    def apply(self, planes: Array, background_masks: BackgroundMasks, tile: Tile) -> Array:
        """Look up `planes` in place, except for the voxels in `background_masks`."""
        for band, (plane, table) in enumerate(zip(planes, self._tables, strict=False)):
            values = plane.reshape(-1)
            original = values.copy() if band in background_masks else values
            if values.dtype == np.uint8:
                stringzilla.translate(values.data, table.tobytes(), inplace=True)
            else:
                pointwise_kernels.apply_lookup_table(values, table, self._min_value, values)
            if band in background_masks:
                pointwise_kernels.restore_masked(original, background_masks[band].reshape(-1), values)
        return planes


class FloatStage:
    """Steps that are computed in floating point. An integer image is rounded once, after the last step."""

    def __init__(
        self,
        steps: Sequence[ChannelStep],
        geometry: Geometry,
        precision: type[np.floating],
        integer_limits: tuple[int, int] | None,
        should_clip: bool,
        version: RenderingVersion,
    ) -> None:
        """`integer_limits` is the range of the image's dtype, or None for a floating-point image.

        With `should_clip`, the result of each step is clipped to physically possible values.
        """
        self._steps, self._geometry, self._precision = steps, geometry, precision
        self._integer_limits, self._should_clip, self._version = integer_limits, should_clip, version
        channels = {entry.channel.band_index: entry.channel for entry in steps}
        self._bands_by_group = group_by_key(sorted(channels), lambda band: channels[band].group_id)
        self._are_all_in_place = all(entry.operation.in_place for entry in steps)
        self.in_place = self._are_all_in_place
        if not integer_limits:  # A floating-point image is not copied by a cast.
            self.in_place |= any(entry.operation.in_place for entry in steps)

    def apply(self, planes: Array, background_masks: BackgroundMasks, tile: Tile) -> Array:
        """Return `planes` after the steps. If `in_place` is set, `planes` itself may be modified."""
        needs_cast = self._integer_limits and not self._are_all_in_place
        bands = list(planes.astype(self._precision) if needs_cast else planes)
        cache: dict[Hashable, Array] = {}
        with np.errstate(all="ignore"):
            for entry in self._steps:
                self._apply_step(entry, bands, background_masks, tile, cache)
        if self._are_all_in_place:
            return planes
        flat_bands = [band.reshape(-1) for band in bands]
        if self._integer_limits:
            result = np.empty(planes.shape, planes.dtype)
            limits = to_float_limits(self._precision, *self._integer_limits)
            finite_flags = [
                pointwise_kernels.round_to_integers(values, limits, plane.reshape(-1))
                for values, plane in zip(flat_bands, result, strict=True)
            ]
        else:
            result = bands[0][None] if len(bands) == 1 else np.stack(bands)
            finite_flags = list(map(pointwise_kernels.is_all_finite, flat_bands))
        if not all(finite_flags):
            raise UsageError(
                f"the recipe's intensity steps together overflow {np.dtype(self._precision)}, but every"
                " voxel must stay finite; use fewer or milder ones"
            )
        return result

    def _apply_step(
        self,
        entry: ChannelStep,
        bands: list[Array],
        background_masks: BackgroundMasks,
        tile: Tile,
        cache: dict[Hashable, Array],
    ) -> None:
        """Replace the items of `bands` that the step changes."""
        step, operation, channel = entry
        mask = background_masks.get(channel.band_index)
        linked = [bands[band] for band in self._bands_by_group[channel.group_id]]
        max_value = self._integer_limits[1] if self._integer_limits else 1.0
        context = ApplyContext(channel, self._geometry, *tile, mask, linked, max_value, cache, self._version)
        is_colour = operation.support == "colour"
        before = np.stack(bands[:3]) if is_colour else bands[channel.band_index]
        after = operation.apply(before, step, context)
        if operation.in_place:
            return
        if self._should_clip and not is_colour:
            after = _clip_to_physical_range(before, after, channel, operation)
        if step.gentle and channel.modality == "ct":
            limited_change = channel.scaling.to_stored_difference(LIMITED_CT_RANGE_HU / context.value_range)
            after = before + (after - before) * min(MAX_CT_CHANGE_FRACTION, abs(limited_change))
        after = np.ascontiguousarray(after, before.dtype)
        for band, result in enumerate(after) if is_colour else [(channel.band_index, after)]:
            if step.keep_background and band in background_masks:
                pointwise_kernels.restore_masked(
                    bands[band].reshape(-1), background_masks[band].reshape(-1), result.reshape(-1)
                )
            bands[band] = result


def _clip_to_physical_range(
    before: Array, after: Array, channel: ChannelStats, operation: IntensityOp[Any]
) -> Array:
    """Clip `after`, so that a step creates no negative uptake or signal, and no CT value below air."""
    scaling = channel.scaling
    physical_min = scaling.to_real(channel.min_value)
    if channel.modality == "ct":
        lower_bound = channel.min_value if physical_min <= AIR_HU else None
    elif channel.modality == "quantitative" or (physical_min >= 0 and not operation.remaps_values):
        lower_bound = min(channel.min_value, scaling.stored_zero)
    else:
        lower_bound = None
    if lower_bound is None or scaling.slope < 0:
        return after
    if channel.modality == "quantitative" and operation.support == "position" and not operation.remaps_values:
        # Clip noise symmetrically, because a lower bound alone would raise the mean of low-uptake voxels.
        return np.asarray(np.clip(after, lower_bound, np.maximum(2 * before - lower_bound, lower_bound)))
    # With a scalar bound, `clip` is several times faster than `minimum` or `maximum`.
    if operation.remaps_values:
        return np.asarray(np.maximum(after, np.clip(before, -np.inf, lower_bound)))
    return np.asarray(np.clip(after, lower_bound, np.inf))
