"""Separable filters for thumbnails, as one matrix product per axis. They need neither numba nor SciPy."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from augctl.core.grid import Array


def apply_matrices(values: Array, matrices: Iterable[Array]) -> Array:
    """Multiply each axis of `values` by its matrix, which is shaped (output index, input index)."""
    for matrix in matrices:
        values = (values.reshape(len(values), -1).T @ matrix.T).reshape(*values.shape[1:], len(matrix))
    return values


def compute_gaussian_weights(length: int, centres: Array, sigmas: Array | float) -> Array:
    """Return weights that sum to 1 over a new last axis of `length` cells, to which `centres` are clamped."""
    clamped_centres = np.clip(centres, 0, length - 1, dtype=np.float32)
    offsets = np.arange(length, dtype=np.float32) - clamped_centres[..., None]
    offsets /= np.asarray(sigmas, np.float32)[..., None]
    # The lower bound keeps products of weights from becoming denormal numbers, which are slow.
    weights = np.exp(np.maximum(-0.5 * offsets * offsets, -16))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def blur_gaussian(values: Array, sigmas: Array) -> Array:
    """Blur `values` with one standard deviation per axis in `sigmas`, in cells."""
    rounded = (max(0.1, round(sigma, 1)) for sigma in sigmas.tolist())
    return apply_matrices(values, map(_build_blur_matrix, values.shape, rounded, strict=True))


def resize_cells(values: Array, shape: Iterable[int]) -> Array:
    """Resize `values` to `shape` by linear interpolation, with anti-aliasing where an axis shrinks."""
    return apply_matrices(values, map(_build_resize_matrix, values.shape, shape, strict=True))


@lru_cache(maxsize=1024)
def _build_blur_matrix(length: int, sigma: float) -> Array:
    return compute_gaussian_weights(length, np.arange(length), sigma)


@lru_cache(maxsize=256)
def _build_resize_matrix(length: int, output_length: int) -> Array:
    step = length / output_length
    centres = (np.arange(output_length)[:, None] + 0.5) * step - 0.5
    weights = np.maximum(0, 1 - np.abs(np.arange(length) - centres) / max(1, step))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)
