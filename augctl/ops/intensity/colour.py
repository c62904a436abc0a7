"""Colour operations, which take RGB bands shaped (3, z, y, x). Greyscale images are skipped."""

import math
from collections.abc import Sequence

import numpy as np

from augctl.core.grid import Array
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import params
from augctl.ops.base import IntensityOp, Settings, get_unbounded_margin, make_uniform_sampler
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import NumberParam, RangeParam

# Replay depends on these values.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
IDENTITY = np.eye(3)
GREY_PROJECTION = np.outer(LUMA_WEIGHTS, np.ones(3))
GREY_AXIS_CROSS_MATRIX = np.cross(np.ones(3), np.eye(3))
# Optical densities of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston 2001).
STAIN_VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
MAX_COVARIANCE_PIXELS = 2**16  # A larger image is subsampled to estimate its colour covariance.


class HueSaturation(IntensityStep, frozen=True, tag="hue_saturation"):
    hue: float  # In degrees.
    saturation: float


class Stain(IntensityStep, frozen=True, tag="stain"):
    factor: Sequence[float]  # One value per row of STAIN_VECTORS.
    shift: Sequence[float]


class PcaColour(IntensityStep, frozen=True, tag="pca_colour"):
    weights: Sequence[float]  # One value per principal axis, in order of increasing variance.


def _apply_colour_matrix(rgb: Array, matrix: Array) -> Array:
    """Return `matrix.T @ rgb` for each voxel."""
    from augctl.resampling import pointwise_kernels

    result = np.empty(rgb.shape, rgb.dtype)
    pointwise_kernels.mix_colours(
        rgb.reshape(3, -1), matrix.astype(rgb.dtype), rgb.dtype.type(0), result.reshape(3, -1)
    )
    return result


def _broadcast_to_bands(values: Array, rgb: Array) -> Array:
    """Reshape one value per band, so that it broadcasts against `rgb`."""
    return values.astype(rgb.dtype)[:, None, None, None]


def _apply_hue_saturation(rgb: Array, step: HueSaturation, context: ApplyContext) -> Array:
    """Rotate and scale the difference between each colour and the grey of equal luma."""
    angle = math.radians(step.hue)
    hue_rotation = math.cos(angle) * IDENTITY + math.sin(angle) / math.sqrt(3) * GREY_AXIS_CROSS_MATRIX
    matrix = GREY_PROJECTION + step.saturation * hue_rotation @ (IDENTITY - GREY_PROJECTION)
    return _apply_colour_matrix(rgb, matrix)


def _sample_stain(rng: RandomStream, settings: Settings, context: SamplingContext) -> Stain:
    factor = [params.sample_uniform(rng, settings["factor"]) for _ in STAIN_VECTORS]
    shift = [params.sample_uniform(rng, settings["shift"]) for _ in STAIN_VECTORS]
    return Stain(factor, shift)


def _apply_stain(rgb: Array, step: Stain, context: ApplyContext) -> Array:
    density = -np.log((np.maximum(rgb, 0) + 1) / (context.max_value + 1))
    density = _apply_colour_matrix(density, np.linalg.inv(STAIN_VECTORS) * step.factor @ STAIN_VECTORS)
    density += _broadcast_to_bands(np.array(step.shift) @ STAIN_VECTORS, rgb)
    return np.asarray(np.exp(-density) * (context.max_value + 1) - 1)


def _sample_pca_colour(rng: RandomStream, settings: Settings, context: SamplingContext) -> PcaColour:
    return PcaColour([round(rng.sample_normal() * settings["std"], params.DECIMAL_DIGITS) for _ in range(3)])


def _apply_pca_colour(rgb: Array, step: PcaColour, context: ApplyContext) -> Array:
    pixels = rgb.reshape(3, -1).T
    subsample = pixels[:: 1 + len(pixels) // MAX_COVARIANCE_PIXELS]
    variances, eigenvectors = np.linalg.eigh(np.cov(subsample.T / context.max_value, bias=True))
    # LAPACK may return either sign, so make the largest component of each eigenvector positive.
    eigenvectors *= np.sign(eigenvectors[np.abs(eigenvectors).argmax(axis=0), range(3)])
    shift = eigenvectors @ (variances * step.weights) * context.max_value
    return np.asarray(rgb + _broadcast_to_bands(shift, rgb))


OPERATIONS = (
    IntensityOp(
        HueSaturation,
        "Rotate the hue and scale the saturation, at constant luma.",
        {
            "hue": RangeParam([-10, 10], "the rotation, in degrees", -180, 180),
            "saturation": RangeParam([0.8, 1.25], "the multiplier; 0 gives grey", 0, 10),
        },
        make_uniform_sampler(HueSaturation),
        _apply_hue_saturation,
        "colour",
        is_neutral=lambda step: step.hue == 0 and step.saturation == 1,
    ),
    IntensityOp(
        Stain,
        "H&E jitter: separate the stains by optical density, and vary the concentration of each.",
        {
            "factor": RangeParam([0.9, 1.1], "each stain's multiplier", 0, 10),
            "shift": RangeParam([-0.03, 0.03], "the optical density added to each stain", -3, 3),
        },
        _sample_stain,
        _apply_stain,
        "colour",
        is_neutral=lambda step: step.factor == [1, 1, 1] and step.shift == [0, 0, 0],
    ),
    IntensityOp(
        PcaColour,
        "Shift along the image's principal colour axes (Krizhevsky et al. 2012).",
        {"std": NumberParam(0.1, "the standard deviation of the factor on each eigenvalue", 0.001, 100)},
        _sample_pca_colour,
        _apply_pca_colour,
        "colour",
        get_row_margin=get_unbounded_margin,
    ),
)
