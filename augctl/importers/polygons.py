"""Rasterize polygons: a pixel belongs to a shape if its centre is inside, by the even-odd rule.

Points are (x, y), and the pixel in column c and row r has its centre at (c + 0.5, r + 0.5). A centre on
a left or a top edge is inside, so shapes that share an edge neither overlap nor leave a gap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from augctl.core import limits
from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Shape
from augctl.importers.runs import NO_RUNS, Runs, merge_runs

MAX_COORDINATE = 1e9  # in pixels or mm; it keeps the arithmetic finite and precise
MAX_CHORD_ERROR = 1e-4  # in pixels, between an ellipse and the polygon that replaces it
MAX_ELLIPSE_VERTICES = 4096


class Polygon(NamedTuple):
    rings: Sequence[Array]  # Each is shaped (n, 2), and closes implicitly. A nested ring is a hole.
    z: int = 0


def parse_points(values: ArrayLike, axis_count: int = 2) -> Array:
    """Return `values`, which are flat or nested, as floats shaped (n, `axis_count`)."""
    points = np.asarray(values, np.float64)
    if points.size % axis_count or (points.ndim > 1 and points.shape[-1] != axis_count):
        raise ValueError(f"a shape has {points.size} coordinates, which are not points of {axis_count}")
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError(f"a shape has a coordinate that is not a number below {MAX_COORDINATE:,.0f}")
    return points.reshape(-1, axis_count)


def make_rectangle(left: float, top: float, right: float, bottom: float) -> Array:
    return parse_points([(left, top), (right, top), (right, bottom), (left, bottom)])


def make_ellipse(centre: ArrayLike, radii: ArrayLike, radians: float = 0) -> Array:
    """Return the outline of an ellipse that is rotated by `radians` from the x axis towards the y axis."""
    [centre], [radii] = parse_points(centre), parse_points(radii)
    vertex_count = math.pi * math.sqrt(np.abs(radii).max() / (2 * MAX_CHORD_ERROR))
    angles = np.linspace(0, 2 * math.pi, 4 * math.ceil(min(vertex_count, MAX_ELLIPSE_VERTICES) / 4), False)
    points = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * np.exp(1j * radians)
    return np.asarray(np.stack([points.real, points.imag], axis=1) + centre)


def rasterize_polygons(polygons: Sequence[Polygon], shape: Shape) -> Runs:
    """Return the union of `polygons` in a grid of `shape`. All their edges are scanned at once."""
    rings = [(index, ring) for index, polygon in enumerate(polygons) for ring in polygon.rings if len(ring)]
    if not rings:
        return NO_RUNS
    _, height, width = shape
    lengths = np.array([len(ring) for _, ring in rings])
    x, y = np.concatenate([ring for _, ring in rings]).T
    following = np.arange(1, len(x) + 1)
    following[np.cumsum(lengths) - 1] -= lengths

    # An edge crosses the rows whose centres are in the half-open range of its y.
    vertex_rows = np.clip(np.ceil(y - 0.5), 0, height).astype(np.int64)
    row_counts = np.abs(vertex_rows[following] - vertex_rows)
    if (crossing_count := int(row_counts.sum())) > limits.MAX_OUTLINE_PIXELS:
        raise UnreadableError(
            f"the outlines of one structure are {crossing_count:,} pixels long, over the limit of"
            f" {limits.MAX_OUTLINE_PIXELS:,}; simplify them, or crop the image"
        )
    starts = np.repeat(np.arange(len(x)), row_counts)
    stops = following[starts]
    first_rows = np.minimum(vertex_rows, vertex_rows[following]) - np.cumsum(row_counts) + row_counts
    rows = first_rows[starts] + np.arange(crossing_count)
    # Each edge is evaluated from its upper end, so that shapes that share it agree on every pixel.
    upper, lower = np.where(y[starts] < y[stops], (starts, stops), (stops, starts))
    crossings = x[upper] + (rows + 0.5 - y[upper]) * (x[lower] - x[upper]) / (y[lower] - y[upper])
    columns = np.clip(np.ceil(crossings - 0.5), 0, width).astype(np.int64)

    # Within a polygon, the sorted crossings alternate between entering and leaving it.
    stride = height * width + 1
    owners = np.repeat([index for index, _ in rings], lengths)[starts]
    owners, indices = np.divmod(np.sort(owners * stride + rows * width + columns), stride)
    indices += np.array([polygon.z for polygon in polygons])[owners] * (height * width)
    return merge_runs([indices.reshape(-1, 2)])
