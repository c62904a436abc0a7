"""Intensity curves, whose output depends only on the value of the same voxel."""

from collections.abc import Sequence

import numpy as np

from augctl.core.grid import Array
from augctl.core.options import RenderingVersion
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import params
from augctl.ops.base import IntensityOp, Settings, make_uniform_sampler
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import NumberParam, RangeParam

# Replay depends on these values, which are in HU. They are judgements that separate fat, organs and
# contrast-enhanced vessels, which are shifted in full, from air and dense bone, which are not shifted.
SOFT_TISSUE_HU = (-200, 300)
FALLOFF_HU = 400  # The distance beyond that range over which a window shift falls to zero.


class Gamma(IntensityStep, frozen=True, tag="gamma"):
    gamma: float


class Curve(IntensityStep, frozen=True, tag="curve"):
    weights: Sequence[float]  # One value per harmonic, starting with the first.


class Brightness(IntensityStep, frozen=True, tag="brightness"):
    factor: float
    shift: float


class Contrast(IntensityStep, frozen=True, tag="contrast"):
    factor: float


class Invert(IntensityStep, frozen=True, tag="invert"):
    pass


class WindowShift(IntensityStep, frozen=True, tag="window_shift"):
    hu: float


def _apply_gamma(values: Array, step: Gamma, context: ApplyContext) -> Array:
    low = context.channel.min_value
    # An earlier step may have produced values below the channel's range. That undershoot is preserved.
    result = np.clip(values, low, np.inf)
    undershoot = values - result
    result -= low
    result /= context.value_range
    # Both pairs are faster than np.power. NumPy has AVX2 code only for the second, which is twice as fast.
    log, exp = (np.log2, np.exp2) if context.version <= RenderingVersion.V2 else (np.log, np.exp)
    log(result, out=result)
    result *= step.gamma
    exp(result, out=result)
    result *= context.value_range
    result += low
    result += undershoot
    return np.asarray(result)


def _sample_curve(rng: RandomStream, settings: Settings, context: SamplingContext) -> Curve:
    max_weight = settings["strength"] / settings["waves"]
    return Curve([params.sample_uniform(rng, [-max_weight, max_weight]) for _ in range(settings["waves"])])


def _apply_curve(values: Array, step: Curve, context: ApplyContext) -> Array:
    """Add sine waves to the identity. Their slopes sum to less than 1, so the curve is increasing."""
    angle = np.clip((values - context.channel.min_value) * (np.pi / context.value_range), 0, np.pi)
    for harmonic, weight in enumerate(step.weights, 1):
        values = values + np.sin(harmonic * angle) * (weight * context.value_range / (harmonic * np.pi))
    return values


def _apply_brightness(values: Array, step: Brightness, context: ApplyContext) -> Array:
    result = values * step.factor
    result += context.zero_level * (1 - step.factor) + step.shift * context.channel.std
    return result


def _apply_contrast(values: Array, step: Contrast, context: ApplyContext) -> Array:
    result = values * step.factor
    result += context.channel.mean * (1 - step.factor)
    return np.asarray(np.clip(result, context.zero_level, np.inf, out=result))


def _apply_window_shift(values: Array, step: WindowShift, context: ApplyContext) -> Array:
    hounsfield = context.channel.scaling.to_real(values)
    distance = np.maximum(SOFT_TISSUE_HU[0] - hounsfield, hounsfield - SOFT_TISSUE_HU[1])
    shift = context.channel.scaling.to_stored_difference(step.hu)
    return np.asarray(values + np.clip(1 - distance / FALLOFF_HU, 0, 1) * shift)


OPERATIONS = (
    IntensityOp(
        Gamma,
        "Apply gamma correction over the channel's range.",
        {"gamma": RangeParam([0.7, 1.5], "the exponent; below 1 brightens", 0.1, 10)},
        make_uniform_sampler(Gamma),
        _apply_gamma,
        "value",
        is_neutral=lambda step: step.gamma == 1,
        remaps_values=True,
    ),
    IntensityOp(
        Curve,
        "The U-Net's intensity variation: a smooth, increasing curve that keeps the minimum and maximum.",
        {
            "strength": NumberParam(0.6, "the maximum deviation of the slope from 1", 0.001, 1),
            "waves": NumberParam(2, "the number of sine waves", 1, 16, integer=True),
        },
        _sample_curve,
        _apply_curve,
        "value",
        remaps_values=True,
    ),
    IntensityOp(
        Brightness,
        "Multiply the signal, and add an offset.",
        {
            "factor": RangeParam([0.85, 1.15], "the multiplier", 0, 100),
            "shift": RangeParam(0, "the offset, in standard deviations of the tissue", -100, 100),
        },
        make_uniform_sampler(Brightness),
        _apply_brightness,
        "value",
        is_neutral=lambda step: step.factor == 1 and step.shift == 0,
        remaps_values=True,
    ),
    IntensityOp(
        Contrast,
        "Scale intensities about the mean of the tissue, clipping at zero signal.",
        {"factor": RangeParam([0.8, 1.25], "the multiplier; above 1 increases contrast", 0, 100)},
        make_uniform_sampler(Contrast),
        _apply_contrast,
        "value",
        is_neutral=lambda step: step.factor == 1,
        remaps_values=True,
    ),
    IntensityOp(
        Invert,
        "Invert intensities within the channel's range.",
        {},
        make_uniform_sampler(Invert),
        lambda values, step, context: (context.channel.min_value + context.channel.max_value) - values,
        "value",
        remaps_values=True,
    ),
    IntensityOp(
        WindowShift,
        "CT only: shift soft tissue (-200 to 300 HU), with a falloff to zero before air and dense bone.",
        {"hu": RangeParam([-15, 15], "the shift, in Hounsfield units", -300, 300)},
        make_uniform_sampler(WindowShift),
        _apply_window_shift,
        "value",
        is_neutral=lambda step: step.hu == 0,
        only_ct=True,
    ),
)
