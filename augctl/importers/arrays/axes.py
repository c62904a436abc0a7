"""The meaning of an array's axes, as a letter for each.

n counts cases, c channels or one-hot classes, and 1 is an axis of length 1. z, y and x are spatial.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array

SPATIAL_AXES = {2: "yx", 3: "zyx", 4: "nzyx"}
MAX_BAND_COUNT = 4  # A first or last axis up to this length has channels, unless a label shows otherwise.
# The slices of a volume differ less from their neighbours than from others. Those of a stack of separate
# images differ by about the same, and by much more than neighbouring pixels do. The values are judgements.
MIN_STACK_LENGTH = 8
MIN_NEIGHBOUR_RATIO = 0.9
MIN_PIXEL_RATIO = 2

type ArrayShape = Sequence[int]


def _list_interpretations(shape: ArrayShape) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the axes and the shape without channels for each position of the channel axis, or none."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    candidates = sorted({*long_axes[:2], long_axes[-1]}, key=lambda axis: (shape[axis], axis == long_axes[1]))
    has_short_end = min(shape[long_axes[0]], shape[long_axes[-1]]) <= MAX_BAND_COUNT
    # A volume of a few slices is more common than a one-hot label with the classes first.
    is_last_short = shape[long_axes[-1]] <= MAX_BAND_COUNT or (has_short_end and len(long_axes) > 3)
    for channel_axis in [*candidates, None] if is_last_short else [None, *candidates]:
        other_axes = [axis for axis in long_axes if axis != channel_axis]
        if letters := SPATIAL_AXES.get(len(other_axes)):
            names = dict(zip(other_axes, letters, strict=True))
            axes = "".join(
                names.get(axis, "c" if axis == channel_axis else "1") for axis in range(len(shape))
            )
            yield axes, tuple(shape[axis] for axis in other_axes)


def _apply_axes(shape: ArrayShape, axes: str) -> str:
    """Return the user's `axes` for an image of `shape`. They may omit the axes of length 1."""
    if len(axes) == len(shape):
        return axes
    if len(axes) != sum(length > 1 for length in shape):
        raise UnreadableError(
            f"its shape {tuple(shape)} does not have the {len(axes)} axes of `axes={axes!r}`"
        )
    letters = iter(axes)
    return "".join(next(letters) if length > 1 else "1" for length in shape)


def infer_axes(image_shape: ArrayShape, label_shape: ArrayShape | None, axes: str | None) -> tuple[str, str]:
    """Return the axes of an image and of its label, which must agree in all but their channels."""
    image_options = list(_list_interpretations(image_shape))
    if axes:
        axes = _apply_axes(image_shape, axes)
        shape = tuple(
            length for letter, length in zip(axes, image_shape, strict=True) if letter != "c" and length > 1
        )
        image_options = [(axes, shape)]
    label_options = list(_list_interpretations(label_shape or ())) if label_shape else []
    pairs = [
        (image_axes, label_axes)
        for image_axes, shape in image_options
        for label_axes, other_shape in label_options or [("", shape)]
        if shape == other_shape
    ]
    if not pairs:
        label_text = f", and its label {tuple(label_shape)}" if label_shape else ""
        raise UnreadableError(
            f"its shape is {tuple(image_shape)}{label_text}, which do not form one 2D or 3D grid"
        )
    image_axes, label_axes = pairs[0]
    letters = (
        letter for letter, length in zip(image_axes, image_shape, strict=True) if letter != "c" and length > 1
    )
    return image_axes, "".join(letter if letter in "c1" else next(letters) for letter in label_axes)


def arrange_axes(array: Array, axes: str) -> Array:
    """Return a view of one case's `array`, shaped (c, z, y, x)."""
    array = array.reshape([length for letter, length in zip(axes, array.shape, strict=True) if letter != "1"])
    axes = axes.replace("1", "")
    missing = "".join(letter for letter in "czyx" if letter not in axes)
    return array[..., *[None] * len(missing)].transpose([(axes + missing).index(letter) for letter in "czyx"])


def has_unrelated_slices(voxels: Array) -> bool:
    """Return whether the slices of `voxels`, shaped (z, y, x), look like separate images."""
    if len(voxels) < MIN_STACK_LENGTH:
        return False
    starts = np.unique(np.linspace(0, len(voxels) - 2, 32).astype(int))
    first, following, distant = (
        np.nan_to_num(voxels[indices % len(voxels)].astype(np.float32))
        for indices in (starts, starts + 1, starts + len(voxels) // 2)
    )
    neighbour_difference = np.abs(following - first).mean()
    return bool(
        neighbour_difference > MIN_NEIGHBOUR_RATIO * np.abs(distant - first).mean()
        and neighbour_difference > MIN_PIXEL_RATIO * np.abs(np.diff(first, axis=2)).mean()
    )
