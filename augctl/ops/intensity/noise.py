"""Additive noise, and occlusion by random boxes."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from augctl.core.grid import Array, reverse_axes
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import noise_arrays, params
from augctl.ops.base import IntensityOp, Settings
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import Param, RangeParam

# The largest standard deviation, in HU, that scales the noise of a CT. Air inflates that of a whole scan:
# five real scans had 393 to 465 HU, against 69 to 86 HU in soft tissue. Replay depends on this value.
MAX_CT_STD_HU = 100


class Noise(IntensityStep, frozen=True, tag="noise"):
    std: float
    seed: int


class Rician(IntensityStep, frozen=True, tag="rician"):
    std: float
    seed: int


class CutoutBox(Struct, frozen=True):
    start: Sequence[int]  # In voxels, along (x, y, z), as is `size`.
    size: Sequence[int]


class Cutout(IntensityStep, frozen=True, tag="cutout"):
    boxes: Sequence[CutoutBox]


def _sample_noise(rng: RandomStream, settings: Settings, context: SamplingContext) -> Noise:
    return Noise(params.sample_uniform(rng, settings["std"]), rng.sample_seed())


def _sample_rician(rng: RandomStream, settings: Settings, context: SamplingContext) -> Rician:
    return Rician(params.sample_uniform(rng, settings["std"]), rng.sample_seed())


def _generate_noise(
    shape: tuple[int, ...], step: Noise | Rician, context: ApplyContext, component: int = 0
) -> Array:
    """Return Gaussian noise for a chunk or tile of `shape`.

    `component` is 0 for real and 1 for imaginary noise. Each reads its own range of the chunk's random
    stream, at an offset that makes the noise independent of tiling.
    """
    channel, (_, height, width) = context.channel, context.geometry.shape
    channel_std = channel.std
    if channel.modality == "ct":
        channel_std = min(channel_std, abs(channel.scaling.to_stored_difference(MAX_CT_STD_HU)))
    offset = (component * shape[0] * height + context.first_row) * width
    noise = noise_arrays.generate_normal([step.seed, context.first_slice], shape, offset)
    noise *= step.std * (channel_std or context.value_range)
    return noise


def _apply_rician(values: Array, step: Rician, context: ApplyContext) -> Array:
    real, imaginary = (_generate_noise(values.shape, step, context, component) for component in (0, 1))
    real = real + (values - context.zero_level)
    return np.asarray(np.sqrt(real * real + imaginary * imaginary) + context.zero_level)


def _sample_cutout(rng: RandomStream, settings: Settings, context: SamplingContext) -> Cutout:
    geometry, boxes = context.geometry, []
    for _ in range(params.sample_integer(rng, settings["count"])):
        size = list(geometry.shape)
        for axis in geometry.free_axes:
            requested_size = round(context.to_voxels(params.sample_length(rng, settings["size"]), axis))
            size[axis] = min(max(requested_size, 1), size[axis])
        start = [rng.sample_integer(0, geometry.shape[axis] - size[axis]) for axis in range(3)]
        boxes.append(CutoutBox(reverse_axes(start), reverse_axes(size)))
    return Cutout(boxes)


def _apply_cutout(values: Array, step: Cutout, context: ApplyContext) -> Array:
    channel = context.channel
    fill = channel.min_value if math.isnan(channel.fill_value) else channel.fill_value
    for box in step.boxes:
        (column, row, z_start), (width, height, depth) = box.start, box.size
        z_start, z_stop = max(0, z_start - context.first_slice), max(0, z_start + depth - context.first_slice)
        y_start, y_stop = max(0, row - context.first_row), max(0, row + height - context.first_row)
        values[z_start:z_stop, y_start:y_stop, column : column + width] = fill
    return values


NOISE_PARAMS = {
    "std": RangeParam(
        [0.02, 0.1],
        "the standard deviation, relative to that of the tissue; for CT, in units of 100 HU",
        0,
        100,
    )
}
OPERATIONS = (
    IntensityOp(
        Noise,
        "Add Gaussian noise.",
        NOISE_PARAMS,
        _sample_noise,
        lambda values, step, context: values + _generate_noise(values.shape, step, context),
        "position",
        is_neutral=lambda step: step.std == 0,
    ),
    IntensityOp(
        Rician,
        "Add Rician noise, as in a magnitude MR image.",
        NOISE_PARAMS,
        _sample_rician,
        _apply_rician,
        "position",
        is_neutral=lambda step: step.std == 0,
    ),
    IntensityOp(
        Cutout,
        "Fill boxes with the colour of a filled border, in all channels. The label is unchanged.",
        {
            "count": RangeParam([1, 3], "the number of boxes", 1, 100, integer=True),
            "size": Param(["10%", "20%"], "the side length of a box", params.validate_length_range),
        },
        _sample_cutout,
        _apply_cutout,
        "position",
        shares_step=True,
        in_place=True,
    ),
)
