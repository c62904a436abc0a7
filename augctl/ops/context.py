"""The information that an operation receives when it samples a step, and when it applies one."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from augctl.analysis.case_stats import Extent
from augctl.core.errors import UsageError
from augctl.core.grid import ANATOMICAL_AXES, AXES, MAX_SLAB_DISPLACEMENT_FRACTION, Array
from augctl.core.options import RenderingVersion
from augctl.core.statistics import ChannelStats
from augctl.ops import params
from augctl.resampling.geometry import Geometry


@dataclass(frozen=True)
class SamplingContext:
    """A sample's geometry after the preceding steps, and its label extents in voxels of the source grid."""

    geometry: Geometry
    label_extents: tuple[Extent, ...]

    def resolve_axes(self, names: Sequence[str]) -> list[int]:
        """Return the array axes for a recipe's axis `names`, without duplicates."""
        geometry = self.geometry
        indices: list[int] = []
        for name in names:
            if name in AXES:
                indices.append(AXES.index(name))
            elif name == "normal":
                indices.append(geometry.normal_axis)
            elif name not in ANATOMICAL_AXES:
                indices += [axis for axis in (2, 1, 0) if name == "all" or axis != geometry.normal_axis]
            elif geometry.source.affine:
                indices.append(geometry.source.anatomical_axes[ANATOMICAL_AXES.index(name)])
            else:
                raise UsageError(
                    f"axis {name} requires an orientation, but the file has no orientation; use x, y or z"
                )
        return list(dict.fromkeys(indices))

    def resolve_movable_axes(self, names: Sequence[str] | None) -> list[int]:
        """Return the named axes that are longer than one voxel.

        The default for `names` is every axis except the one across thick slices.
        """
        indices = self.resolve_axes(names) if names else self.geometry.free_axes[::-1]
        return [axis for axis in indices if self.geometry.shape[axis] > 1]

    def get_max_displacement(self, axis: int, explicit_axes: object) -> float:
        """Return the limit on a step's displacement along `axis`, in voxels.

        Only displacement across a slab is limited, and only if the recipe sets no `explicit_axes`.
        """
        geometry = self.geometry
        if not explicit_axes and axis in geometry.slab_axes:
            return MAX_SLAB_DISPLACEMENT_FRACTION * geometry.shape[axis]
        return math.inf

    def get_max_tilt(self, first_axis: int, second_axis: int, explicit_axes: object) -> float:
        """Return the largest rotation in the plane of two axes, in degrees.

        At this angle, the ends of a slab move by `get_max_displacement`.
        """
        geometry = self.geometry
        if explicit_axes or (first_axis in geometry.slab_axes) == (second_axis in geometry.slab_axes):
            return math.inf
        thin_axis, long_axis = first_axis, second_axis
        if second_axis in geometry.slab_axes:
            thin_axis, long_axis = second_axis, first_axis
        half_length = geometry.shape[long_axis] * geometry.spacing[long_axis] / 2
        max_displacement = self.get_max_displacement(thin_axis, explicit_axes) * geometry.spacing[thin_axis]
        return math.degrees(math.atan(max_displacement / half_length))

    def to_voxels(self, length: str, axis: int) -> float:
        """Convert a `length` with a unit, such as "5mm", to voxels along `axis`."""
        geometry = self.geometry
        magnitude, unit = params.parse_length(length)
        if unit == "mm" and not geometry.source.is_metric:
            raise UsageError(
                f"the length {length} requires a voxel spacing, but the file has no spacing; use px or %"
            )
        voxels_per_unit = {"px": 1, "mm": 1 / geometry.spacing[axis], "%": geometry.shape[axis] / 100}
        return magnitude * voxels_per_unit[unit]


@dataclass(frozen=True)
class ApplyContext:
    """The channel and the position of the values that an intensity operation receives."""

    channel: ChannelStats  # of the whole channel
    geometry: Geometry  # of the sample
    first_slice: int  # the index of the chunk's first slice
    first_row: int  # the index of the first row, if a single slice is processed in tiles
    classes: Array | None  # each voxel's class index, or 0 for none; set if an operation `needs_classes`
    background_mask: Array | None  # where the channel is a constant background or is not finite, if anywhere
    linked_bands: Sequence[Array]  # the current values of the image's bands that share the channel's steps
    max_value: float  # the largest value of an integer dtype, or 1 for floats
    cache: dict[Hashable, Array]  # arrays computed for this tile, for reuse with the other bands
    version: RenderingVersion

    @property
    def value_range(self) -> float:
        """The width of the channel's value range, or 1 for a constant channel."""
        return self.channel.max_value - self.channel.min_value or 1.0

    @property
    def zero_level(self) -> float:
        """The stored value that means no signal."""
        return min(self.channel.min_value, self.channel.scaling.stored_zero)
