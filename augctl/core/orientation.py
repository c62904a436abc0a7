"""Mirrors and transpositions of a label, as the description's `label_orientation` spells them."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from augctl.core.grid import AXES, Array, Shape, to_triple

ORIENTATION_PATTERN = re.compile(r"-?[xyz](,-?[xyz]){1,2}")


class Orientation(NamedTuple):
    """For each of the image's (z, y, x) axes, the label's axis that runs along it, perhaps reversed."""

    axes: tuple[int, ...] = (0, 1, 2)
    is_reversed: tuple[bool, ...] = (False, False, False)

    def apply(self, voxels: Array) -> Array:
        """Return a reoriented view of `voxels`, which is shaped (z, y, x)."""
        return voxels.transpose(self.axes)[
            *(slice(None, None, -1 if flag else 1) for flag in self.is_reversed)
        ]

    def permute_shape(self, shape: Sequence[int]) -> Shape:
        return to_triple(shape[axis] for axis in self.axes)

    def compose(self, later: Orientation) -> Orientation:
        """Return the orientation that applies this one and then `later`."""
        return Orientation(
            tuple(self.axes[axis] for axis in later.axes),
            tuple(self.is_reversed[axis] != flag for axis, flag in zip(*later, strict=True)),
        )


IDENTITY = Orientation()


def parse_orientation(text: str) -> Orientation | None:
    """Parse the label's axes along x, y and optionally z, such as "x,-y". Return None if that is invalid."""
    text = "".join(text.lower().split())
    names = [*text.split(","), "z"][2::-1]
    if not ORIENTATION_PATTERN.fullmatch(text) or len({name[-1] for name in names}) < len(AXES):
        return None
    return Orientation(tuple(AXES.index(name[-1]) for name in names), tuple(name[0] == "-" for name in names))


def format_orientation(orientation: Orientation) -> str:
    names = [f"-{AXES[axis]}" if flag else AXES[axis] for axis, flag in zip(*orientation, strict=True)]
    return ",".join(reversed(names)).removesuffix(",z")


def describe_orientation(orientation: Orientation) -> str:
    """Return a phrase such as "transposed and mirrored along y"."""
    mirrored = sorted(name for name, flag in zip(AXES, orientation.is_reversed, strict=True) if flag)
    phrases = ["transposed"] if orientation.axes != IDENTITY.axes else []
    if mirrored:
        phrases.append(f"mirrored along {' and '.join(mirrored)}")
    return " and ".join(phrases) or "as stored"


def list_orientations(shapes: Sequence[Shape]) -> list[Orientation]:
    """Return the distinct orientations that preserve all of `shapes`, starting with the identity."""
    is_flat = [all(shape[axis] == 1 for shape in shapes) for axis in range(3)]
    permutations = (
        axes
        for axes in itertools.permutations(range(3))
        if all(axes[axis] == axis for axis in range(3) if is_flat[axis])
        and all(Orientation(axes).permute_shape(shape) == shape for shape in shapes)
    )
    flips = itertools.product(*((False,) if flag else (False, True) for flag in is_flat))
    return list(itertools.starmap(Orientation, itertools.product(permutations, flips)))
