"""Compiled kernels that compare intensities while a mix is chosen. Replay does not depend on them.

They run thousands of times on a few hundred points, where the time of NumPy is that of its calls.
"""

import numpy as np

from augctl.core.grid import Array
from augctl.resampling.jit import compile_kernel


@compile_kernel
def add_dissimilarities(differences: Array, contrasts: Array, out: Array) -> None:
    """Add to `out` the mean of min(|difference| / contrast, 1) over `differences`, shaped (channel, n)."""
    max_term = np.float32(1 / len(contrasts))
    for channel in range(len(contrasts)):
        row, factor = differences[channel], np.float32(max_term / contrasts[channel])
        for i in range(len(out)):
            out[i] += min(abs(row[i]) * factor, max_term)


@compile_kernel
def subtract_with_shift(
    values: Array, donor_values: Array, is_compared: Array, near_count: int, fractions: Array, out: Array
) -> None:
    """Write the last n of `values`, (channel, position, point), less `donor_values`, (channel, n), to `out`.

    The first `near_count` differences lose their channel's fraction of the mean of those that `is_compared`.
    """
    point_count = donor_values.shape[1]
    for channel in range(len(values)):
        for position in range(values.shape[1]):
            row, differences = values[channel, position, -point_count:], out[channel, position]
            for i in range(point_count):
                differences[i] = row[i] - donor_values[channel, i]
            total, count = np.float32(0), 1
            for i in range(near_count):
                total += differences[i] * is_compared[position, i]
                count += is_compared[position, i]
            shift = np.float32(fractions[channel] * total / count)
            for i in range(near_count):
                differences[i] -= shift


@compile_kernel
def clear_points_in_balls(points: Array, spacing: Array, balls: Array, mask: Array) -> None:
    """Clear `mask`, (position, n), where the first n `points`, (3, position, point), are in any of `balls`.

    `points` are in voxels, and a ball is a row of (z, y, x, radius) in mm.
    """
    sz, sy, sx = spacing[0], spacing[1], spacing[2]
    for position in range(len(mask)):
        z, y, x, row = points[0, position], points[1, position], points[2, position], mask[position]
        for ball in range(len(balls)):
            cz, cy, cx, radius = balls[ball, 0], balls[ball, 1], balls[ball, 2], balls[ball, 3]
            for i in range(len(row)):
                dz, dy, dx = z[i] * sz - cz, y[i] * sy - cy, x[i] * sx - cx
                row[i] &= dz * dz + dy * dy + dx * dx > radius * radius


@compile_kernel
def sum_zone_gradients(
    image: Array, weights: Array, zone_ids: Array, length: int, stride: int, sums: Array, counts: Array
) -> None:
    """Add up the differences between neighbours along one axis, by the sum of their nonzero `zone_ids`.

    `image` is (channel, n), and the axis has `length` points `stride` apart. A difference is the sum over
    channels with `weights`, and counts as at most 1.
    """
    for start in range(0, len(zone_ids), length * stride):
        lower_ids, upper_ids = zone_ids[start:], zone_ids[start + stride :]
        lower, upper = image[:, start:], image[:, start + stride :]
        for i in range((length - 1) * stride):
            if lower_ids[i] and upper_ids[i]:
                difference = np.float32(0)
                for channel in range(len(weights)):
                    difference += weights[channel] * abs(lower[channel, i] - upper[channel, i])
                pair_id = lower_ids[i] + upper_ids[i]
                sums[pair_id] += min(difference, np.float32(1))
                counts[pair_id] += 1
