"""MRI acquisition artefacts. None displaces the anatomy, so the label remains valid."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from augctl.core.grid import AXES, Array, Axis, Grid, reverse_axes, to_triple
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.core.random import RandomStream
from augctl.core.step import IntensityStep
from augctl.ops import params
from augctl.ops.base import IntensityOp, Settings, get_unbounded_margin
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import NumberParam, Param, RangeParam
from augctl.ops.spatial.affine import build_rotation_matrix
from augctl.resampling.geometry import Geometry
from augctl.resampling.resample import resample_array
from augctl.resampling.spline import apply_axis_matrices

# The range of the fraction of k-space that is acquired before a movement. The centre of k-space defines the
# position of the anatomy, so the minimum keeps the image aligned with its label. Both are judgements.
MOTION_ONSET_RANGE = [0.1, 0.6]
SPIKE_FREQUENCY_RANGE = [0.03, 0.3]  # In cycles per voxel.


class BiasField(IntensityStep, frozen=True, tag="bias_field"):
    order: int
    weights: Sequence[float]  # One coefficient per term of the polynomial.


class Movement(Struct, frozen=True):
    at: float  # The fraction of k-space that is acquired before the movement.
    degrees: Sequence[float]
    voxels: Sequence[float]


class Motion(IntensityStep, frozen=True, tag="motion"):
    axis: Axis  # The phase-encoding axis.
    moves: Sequence[Movement]


class Ghosting(IntensityStep, frozen=True, tag="ghosting"):
    axis: Axis
    ghosts: int
    strength: float


class Spike(IntensityStep, frozen=True, tag="spike"):
    frequency: Sequence[float]  # In cycles per voxel.
    phase: float  # In cycles.
    strength: float


class Gibbs(IntensityStep, frozen=True, tag="gibbs"):
    keep: float  # The fraction of frequencies that is kept.
    axes: Sequence[Axis]


def _get_voxel_indices(context: ApplyContext, values: Array) -> list[Array]:
    """Return the indices in the sample of the voxels of `values`, along (z, y, x)."""
    starts = context.first_slice, context.first_row, 0
    return [np.arange(size) + start for size, start in zip(values.shape, starts, strict=True)]


def _list_exponents(order: int) -> list[tuple[int, ...]]:
    """Return the (z, y, x) exponents of each non-constant term of a polynomial of degree `order`."""
    return [exponents for exponents in np.ndindex((order + 1,) * 3) if 0 < sum(exponents) <= order]


def _sample_bias_field(rng: RandomStream, settings: Settings, context: SamplingContext) -> BiasField:
    order, max_weight = settings["order"], settings["strength"]
    weights = [params.sample_uniform(rng, [-max_weight, max_weight]) for _ in _list_exponents(order)]
    return BiasField(order, weights)


def _apply_bias_field(values: Array, step: BiasField, context: ApplyContext) -> Array:
    if (key := ("gain", *step.weights)) not in context.cache:
        context.cache[key] = _compute_gain_field(values, step, context)
    signal = values - context.zero_level
    signal *= context.cache[key]
    signal += context.zero_level
    return signal


def _compute_gain_field(values: Array, step: BiasField, context: ApplyContext) -> Array:
    size = step.order + 1
    weights = np.zeros((size, size, size), values.dtype)
    weights[tuple(zip(*_list_exponents(step.order), strict=True))] = step.weights
    powers = []
    for indices, axis_size in zip(_get_voxel_indices(context, values), context.geometry.shape, strict=True):
        coordinates = (2 * indices - (axis_size - 1)) / max(axis_size - 1, 1)
        powers.append(np.vander(coordinates, size, increasing=True).astype(values.dtype))
    if context.geometry.shape[0] == 1:  # z is 0, so the terms in it vanish.
        return np.asarray(np.exp(powers[1] @ (weights[:1] @ powers[2].T)))
    return np.asarray(np.exp(apply_axis_matrices(weights, *powers)))


def _sample_phase_axis(rng: RandomStream, settings: Settings, context: SamplingContext) -> Axis:
    return AXES[rng.choose_item(context.resolve_axes(settings["axes"]))]


def _to_kspace(values: Array, axis: int) -> Array:
    """Return the spectrum along `axis`, with its lines on the first axis, from the centre outwards."""
    with SCIPY_IMPORT_LOCK:
        from scipy import fft

    return np.moveaxis(fft.rfft(values, axis=axis), axis, 0)


def _from_kspace(lines: Array, axis: int, length: int) -> Array:
    with SCIPY_IMPORT_LOCK:
        from scipy import fft

    return fft.irfft(np.moveaxis(lines, 0, axis), length, axis=axis, overwrite_x=True)


def _compute_magnitude(values: Array, context: ApplyContext) -> Array:
    """Reflect the values below the zero-signal level, in place, as a magnitude reconstruction does."""
    values -= context.zero_level
    np.abs(values, out=values)
    values += context.zero_level
    return values


def _sample_motion(rng: RandomStream, settings: Settings, context: SamplingContext) -> Motion:
    geometry, max_degrees, moves = context.geometry, settings["degrees"], []
    move_count = params.sample_integer(rng, settings["moves"])
    for onset in sorted(params.sample_uniform(rng, MOTION_ONSET_RANGE) for _ in range(move_count)):
        max_shifts = [
            context.to_voxels(settings["shift"], axis) * (axis in geometry.free_axes) for axis in range(3)
        ]
        degrees = [
            params.sample_uniform(rng, [-max_degrees, max_degrees]) * (axis in geometry.rotation_axes)
            for axis in range(3)
        ]
        shifts = [params.sample_uniform(rng, [-max_shift, max_shift]) for max_shift in max_shifts]
        moves.append(Movement(onset, reverse_axes(degrees), reverse_axes(shifts)))
    return Motion(_sample_phase_axis(rng, settings, context), moves)


def _apply_motion(values: Array, step: Motion, context: ApplyContext) -> Array:
    """Acquire lines from the centre of k-space outwards, each in the pose of the latest movement."""
    axis = AXES.index(step.axis)
    lines = _to_kspace(values, axis)
    identity = Geometry.from_grid(Grid(to_triple(values.shape), context.geometry.spacing))
    for move in step.moves:
        translation = np.eye(4)
        translation[:3, 3] -= reverse_axes(move.voxels)
        rotated = identity.append_centred_linear(build_rotation_matrix(move.degrees).T)
        transformed = resample_array(values, rotated.append_affine(translation), "linear")
        first_line = 1 + int(move.at * len(lines))
        lines[first_line:] = _to_kspace(transformed, axis)[first_line:]
    return _compute_magnitude(_from_kspace(lines, axis, values.shape[axis]), context)


def _sample_ghosting(rng: RandomStream, settings: Settings, context: SamplingContext) -> Ghosting:
    axis = _sample_phase_axis(rng, settings, context)
    ghost_count = params.sample_integer(rng, settings["ghosts"])
    return Ghosting(axis, ghost_count, params.sample_uniform(rng, settings["strength"]))


def _apply_ghosting(values: Array, step: Ghosting, context: ApplyContext) -> Array:
    axis, period = AXES.index(step.axis), step.ghosts
    lines = _to_kspace(values, axis)
    lines[period::period] *= 1 - step.strength
    return _compute_magnitude(_from_kspace(lines, axis, values.shape[axis]), context)


def _sample_spike(rng: RandomStream, settings: Settings, context: SamplingContext) -> Spike:
    free_axes = context.geometry.free_axes
    frequency = [
        rng.choose_item((-1, 1)) * params.sample_uniform(rng, SPIKE_FREQUENCY_RANGE) * (axis in free_axes)
        for axis in range(3)
    ]
    strength = params.sample_uniform(rng, settings["strength"])
    return Spike(reverse_axes(frequency), params.sample_uniform(rng, [0, 1]), strength)


def _apply_spike(values: Array, step: Spike, context: ApplyContext) -> Array:
    """Add a plane wave, which equals one point of k-space and needs no Fourier transform."""
    wave_z, wave_y, wave_x = (
        np.exp(2j * np.pi * frequency * indices).astype(np.result_type(values, np.complex64))
        for frequency, indices in zip(step.frequency[::-1], _get_voxel_indices(context, values), strict=True)
    )
    phase_factor = complex(np.exp(2j * np.pi * step.phase))
    amplitude = step.strength * (context.channel.mean - context.zero_level) * phase_factor
    wave = (amplitude * wave_z[:, None] * wave_y)[..., None] * wave_x
    wave.real += values - context.zero_level
    return np.asarray(np.abs(wave) + context.zero_level)


def _sample_gibbs(rng: RandomStream, settings: Settings, context: SamplingContext) -> Gibbs:
    keep = params.sample_uniform(rng, settings["keep"])
    return Gibbs(keep, [AXES[axis] for axis in context.resolve_axes(settings["axes"])])


def _apply_gibbs(values: Array, step: Gibbs, context: ApplyContext) -> Array:
    for axis in map(AXES.index, step.axes):
        line_count = 1 + int(step.keep * values.shape[axis] / 2)
        values = _from_kspace(_to_kspace(values, axis)[:line_count], axis, values.shape[axis])
    return _compute_magnitude(values, context)


PHASE_AXES_PARAM = Param(["plane"], "the candidates for the phase-encoding axis", params.validate_axes)
OPERATIONS = (
    IntensityOp(
        BiasField,
        "Multiply by the exponential of a random polynomial, which simulates coil inhomogeneity.",
        {
            "strength": NumberParam(0.2, "the bound on each coefficient", 0.001, 3),
            "order": NumberParam(3, "the degree of the polynomial", 1, 6, integer=True),
        },
        _sample_bias_field,
        _apply_bias_field,
        "position",
        remaps_values=True,
    ),
    IntensityOp(
        Motion,
        "Replace the outer lines of k-space by those of rigidly transformed copies of the image.",
        {
            "moves": RangeParam([1, 2], "the number of movements during the scan", 1, 16, integer=True),
            "degrees": NumberParam(3, "the maximum rotation", 0, 45),
            "shift": Param("1.5%", "the maximum translation", params.validate_length),
            "axes": PHASE_AXES_PARAM,
        },
        _sample_motion,
        _apply_motion,
        "volume",
        get_row_margin=get_unbounded_margin,
    ),
    IntensityOp(
        Ghosting,
        "Attenuate every n-th line of k-space except its centre, which repeats the anatomy n times.",
        {
            "ghosts": RangeParam([2, 6], "the number of ghosts, n", 2, 64, integer=True),
            "strength": RangeParam([0.1, 0.4], "the fraction by which those lines are attenuated", 0, 1),
            "axes": PHASE_AXES_PARAM,
        },
        _sample_ghosting,
        _apply_ghosting,
        "volume",
        get_row_margin=get_unbounded_margin,
        is_neutral=lambda step: step.strength == 0,
    ),
    IntensityOp(
        Spike,
        "Add a spike to k-space, which causes stripes in the image.",
        {
            "strength": RangeParam(
                [0.03, 0.12], "the amplitude of the stripes, relative to the tissue's mean", 0, 10
            )
        },
        _sample_spike,
        _apply_spike,
        "position",
        is_neutral=lambda step: step.strength == 0,
    ),
    IntensityOp(
        Gibbs,
        "Truncate k-space, which causes ringing near edges.",
        {
            "keep": RangeParam([0.4, 0.8], "the fraction of frequencies kept", 0.01, 1),
            "axes": Param(["plane"], "the axes to truncate", params.validate_axes),
        },
        _sample_gibbs,
        _apply_gibbs,
        "volume",
        get_row_margin=get_unbounded_margin,
        is_neutral=lambda step: step.keep == 1,
    ),
)
