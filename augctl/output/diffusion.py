"""The gradient directions of a diffusion series, which must be rotated with its anatomy."""

from pathlib import Path

import numpy as np

from augctl.core.errors import DataError
from augctl.core.grid import Array
from augctl.io.text import read_text
from augctl.resampling.geometry import Geometry

BVEC_EXTENSION = ".bvec"


def read_directions(path: Path) -> Array:
    """Return the vectors of a .bvec file in its own layout, shaped (3, frame) or (frame, 3)."""
    try:
        vectors = np.loadtxt(read_text(path).replace(",", " ").splitlines(), ndmin=2)
    except ValueError:
        raise DataError(_format_error(path, "text that is not a numeric table")) from None
    if 3 not in vectors.shape:
        raise DataError(_format_error(path, f"a table of shape {vectors.shape}"))
    return vectors


def _format_error(path: Path, actual: str) -> str:
    return f"{path}: expected three rows of numbers, for x, y and z, found {actual}; correct it, or remove it"


def format_rotated_directions(vectors: Array, geometry: Geometry) -> str:
    """Return the text of a sample's .bvec file: `vectors`, rotated by `geometry`, in the same layout."""
    grid = geometry.source
    # FSL's directions are along the voxel axes, with x reversed if those are right-handed.
    is_right_handed = grid.affine is not None and np.linalg.det(grid.get_world_affine()[:3, 2::-1]) > 0
    convention = np.diag([-1 if is_right_handed else 1, 1, 1])
    rotation = convention @ geometry.nearest_rotation[::-1, ::-1] @ convention
    rotated = rotation @ vectors if len(vectors) == 3 else vectors @ rotation.T
    # Adding 0.0 converts -0.0 to 0.0.
    return "".join(" ".join(f"{value:.6f}" for value in row) + "\n" for row in rotated.round(6) + 0.0)
