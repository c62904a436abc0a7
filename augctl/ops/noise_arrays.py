"""Arrays of random numbers from a recorded seed.

NumPy may change its distributions between versions, but it guarantees the raw output of PCG64. These
functions use only that output.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np

from augctl.core.grid import Array

LEVEL_COUNT = 2**16  # Each random number has 16 bits. Replay depends on this value.


def _generate_uint16(seed: list[int], shape: tuple[int, ...], offset: int = 0) -> Array:
    """Return the 16-bit values of the stream from index `offset` on. Each 64-bit output gives four."""
    size, generator = math.prod(shape), np.random.PCG64(seed).advance(offset // 4)
    return np.asarray(generator.random_raw(size // 4 + 2).view(np.uint16)[offset % 4 :][:size].reshape(shape))


@cache
def _get_normal_quantiles() -> Array:
    probabilities = [(level + 0.5) / LEVEL_COUNT for level in range(LEVEL_COUNT // 2)]
    lower_half = np.array(list(map(NormalDist().inv_cdf, probabilities)), np.float32)
    return np.concatenate([lower_half, -lower_half[::-1]])


def generate_normal(seed: list[int], shape: tuple[int, ...], offset: int = 0) -> Array:
    """Return standard normal float32 noise, starting at index `offset` of the stream of `seed`."""
    from augctl.resampling import pointwise_kernels

    levels, noise = _generate_uint16(seed, shape, offset), np.empty(shape, np.float32)
    pointwise_kernels.apply_lookup_table(levels.reshape(-1), _get_normal_quantiles(), 0, noise.reshape(-1))
    return noise


def generate_uniform(seed: list[int], shape: tuple[int, ...]) -> Array:
    """Return noise that is uniform between -1 and 1."""
    return (_generate_uint16(seed, shape) + 0.5) * (2 / LEVEL_COUNT) - 1
