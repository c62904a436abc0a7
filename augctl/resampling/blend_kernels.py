"""Compiled kernels of a fitted CarveMix. Images are float32 arrays shaped (channel, z, y, x).

Replay depends on the arithmetic and the literals of this module.
"""

import math

import numpy as np

from augctl.core.grid import Array
from augctl.resampling.jit import compile_inline, compile_kernel

PROBE_COUNT = 4  # The number of steps in which a mirrored position is approached.


@compile_inline
def _average_neighbours(plane: Array, y: int, out: Array) -> None:
    """Write the mean of each voxel of row `y` and its four neighbours in `plane`, which suppresses noise."""
    above, row, below, last = plane[max(y - 1, 0)], plane[y], plane[min(y + 1, len(plane) - 1)], len(out) - 1
    for x in range(last - 1):
        out[x + 1] = row[x] + row[x + 2]
    out[0], out[last] = row[0] + row[min(1, last)], row[max(last - 1, 0)] + row[last]
    for x in range(last + 1):
        out[x] = (out[x] + row[x] + above[x] + below[x]) * np.float32(0.2)


@compile_inline
def _restrict_row(means: Array, limits: Array, mask: Array) -> None:
    low, high = limits[0], limits[1]
    for x in range(len(mask)):
        mask[x] &= (low <= means[x]) & (means[x] <= high)


@compile_kernel
def restrict_to_range(image: Array, limits: Array, means: Array, mask: Array) -> None:
    """Clear `mask` where a smoothed channel is outside its row of `limits`. `means` is a buffer for a row."""
    for channel in range(len(image)):
        for z in range(mask.shape[0] if limits[channel, 0] > -np.inf or limits[channel, 1] < np.inf else 0):
            for y in range(mask.shape[1]):
                _average_neighbours(image[channel, z], y, means)
                _restrict_row(means, limits[channel], mask[z, y])


@compile_kernel
def compare_cases(
    host_image: Array,
    donor_image: Array,
    limits: Array,
    tolerances: Array,
    is_fill: Array,
    means: Array,
    is_coverable: Array,
    clearance: Array,
    similarity: Array,
) -> None:
    """Test the smoothed channels of both cases against `limits`, shaped (3, channel, 2), and each other.

    `is_coverable` is cleared where the host is outside `limits[0]`. `clearance` is cleared where the donor is
    outside `limits[1]` or, within `is_fill`, outside `limits[2]`. `similarity` receives 1 where all channels
    differ by up to half of their `tolerances`, and falls to 0 at those. `means` is a buffer for two rows.
    """
    host_means, donor_means, width = means[0], means[1], means.shape[1]
    for z in range(similarity.shape[0]):
        for y in range(similarity.shape[1]):
            coverable, clear, similar, fill = (
                is_coverable[z, y],
                clearance[z, y],
                similarity[z, y],
                is_fill[z, y],
            )
            for x in range(width):
                similar[x] = 1
            for channel in range(len(host_image)):
                _average_neighbours(host_image[channel, z], y, host_means)
                _average_neighbours(donor_image[channel, z], y, donor_means)
                _restrict_row(host_means, limits[0, channel], coverable)
                low, high = limits[1, channel, 0], limits[1, channel, 1]
                fill_low, fill_high = limits[2, channel, 0], limits[2, channel, 1]
                for x in range(width):
                    mean = donor_means[x]
                    is_unlike_fill = fill[x] & ((mean < fill_low) | (mean > fill_high))
                    clear[x] *= not (is_unlike_fill | (mean < low) | (mean > high))
                slope = np.float32(2) / tolerances[channel]
                for x in range(width):
                    difference = abs(donor_means[x] - host_means[x])
                    similar[x] = min(similar[x], max(np.float32(2) - slope * difference, np.float32(0)))


@compile_inline
def _find_normal(
    distance: Array, z: int, y: int, x: int, spacing: Array, radius: float
) -> tuple[float, float, float]:
    """Return the outward direction of a signed `distance` over `radius` mm, in voxels per mm."""
    depth, height, width = distance.shape
    k, j, i = 1 + int(radius / spacing[0]), 1 + int(radius / spacing[1]), 1 + int(radius / spacing[2])
    dz = (distance[min(z + k, depth - 1), y, x] - distance[max(z - k, 0), y, x]) / (k * spacing[0])
    dy = (distance[z, min(y + j, height - 1), x] - distance[z, max(y - j, 0), x]) / (j * spacing[1])
    dx = (distance[z, y, min(x + i, width - 1)] - distance[z, y, max(x - i, 0)]) / (i * spacing[2])
    norm = math.sqrt(dz * dz + dy * dy + dx * dx) + 1e-9
    return dz / (norm * spacing[0]), dy / (norm * spacing[1]), dx / (norm * spacing[2])


@compile_inline
def _move_voxel(
    array: Array, z: int, y: int, x: int, normal: tuple[float, float, float], length: float
) -> tuple[int, int, int]:
    """Return the voxel of `array` that is nearest to the point `length` mm from (z, y, x) along `normal`."""
    depth, height, width = array.shape
    return (
        min(max(int(z + length * normal[0] + 0.5), 0), depth - 1),
        min(max(int(y + length * normal[1] + 0.5), 0), height - 1),
        min(max(int(x + length * normal[2] + 0.5), 0), width - 1),
    )


@compile_inline
def _feather(position: float) -> float:
    position = min(max(position, 0.0), 1.0)
    return 1 - position * position * (3 - 2 * position)


@compile_kernel
def find_mirror_sources(
    distance: Array,
    spacing: Array,
    rim: float,
    is_target: Array,
    is_source: Array,
    class_codes: Array,
    out: Array,
) -> None:
    """Write to `out` the flat index of each target's mirror image in the surface at `distance` = `rim`.

    The path to it stops before a voxel that is no source, or has another of `class_codes`. A target
    outside the lesion keeps its own class. `out` is unchanged where no source is reached.
    """
    depth, height, width = distance.shape
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                if not is_target[z, y, x]:
                    continue
                length = rim - distance[z, y, x]
                normal = _find_normal(distance, z, y, x, spacing, length)
                # Half of a voxel's extent along the normal, so that the first probe is past the surface.
                offset = 0.5 / (max(abs(normal[0]), abs(normal[1]), abs(normal[2])) + 1e-6)
                has_class, code = distance[z, y, x] > 0, class_codes[z, y, x]
                for probe in range(1, PROBE_COUNT + 1):
                    k, j, i = _move_voxel(
                        distance, z, y, x, normal, offset + length * (1 + probe / PROBE_COUNT)
                    )
                    if distance[k, j, i] < rim:
                        continue
                    if not is_source[k, j, i] or (has_class and class_codes[k, j, i] != code):
                        break
                    out[z, y, x], has_class, code = (k * height + j) * width + i, True, class_codes[k, j, i]


@compile_kernel
def compute_donor_weights(
    distance: Array,
    spacing: Array,
    widths: Array,
    lesion_mask: Array,
    is_margin: Array,
    clearance: Array,
    similarity: Array,
    weights: Array,
) -> None:
    """Turn `weights`, which holds the minimum before gating, into the donor's weight.

    `widths` is those of the margin, the rim and one voxel. `clearance` runs from 0 to 255. The rim is partly
    lesion, so it takes the `similarity` of the tissue behind it.
    """
    margin, rim, voxel = widths[0], widths[1], widths[2]
    inverse_margin = 1 / margin
    for z in range(distance.shape[0]):
        for y in range(distance.shape[1]):
            for x in range(distance.shape[2]):
                length = distance[z, y, x]
                if length < 0 or not (clearance[z, y, x] and is_margin[z, y, x]):
                    weights[z, y, x] = lesion_mask[z, y, x]
                    continue
                gate = similarity[z, y, x]
                if length < rim and gate < 1:
                    normal = _find_normal(distance, z, y, x, spacing, 0.0)
                    behind = similarity[_move_voxel(distance, z, y, x, normal, rim + voxel - length)]
                    gate = max(gate, behind, _feather(length / max(1.5 * voxel, rim / 2)))
                weight = max(weights[z, y, x], _feather(length * inverse_margin))
                weights[z, y, x] = weight * gate * clearance[z, y, x] * (1 / 255)


@compile_kernel
def blend_channel(
    values: Array,
    weights: Array,
    scaling: tuple[float, float],
    rounding: Array,
    origin: tuple[int, int, int, int],
    image: Array,
) -> None:
    """Blend the real `values` into `image`, shaped (z, y, x, band), from its index `origin`.

    `scaling` is the image's slope and intercept. `rounding` is a step, of which 0 means none; the number of
    steps below which a value halves that; and the lowest and the highest value. A weight of 1 replaces NaN.
    """
    inverse_slope, intercept = 1 / scaling[0], scaling[1]
    max_step, min_steps, low, high = rounding[0], rounding[1], rounding[2], rounding[3]
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            row = image[origin[0] + z, origin[1] + y, origin[2] :, origin[3]]
            for x in range(values.shape[2]):
                weight = weights[z, y, x]
                if weight > 0:
                    value = (values[z, y, x] - intercept) * inverse_slope
                    value = value if weight == 1 else row[x] + weight * (value - row[x])
                    step = max_step
                    while 0 < abs(value) < min_steps * step:
                        step /= 2
                    value = np.rint(value / step) * step if step else value
                    row[x] = low if value < low else high if value > high else value
