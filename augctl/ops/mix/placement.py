"""Resample a donor onto a box of its host."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, Self, cast

import numpy as np

from augctl.analysis.lesion_crop import CaseCrop
from augctl.core.grid import (
    Array,
    Box,
    Grid,
    Regrid,
    Shape,
    find_bounding_box,
    find_nonsingleton_axes,
    to_box,
    to_triple,
)
from augctl.core.options import Interpolation
from augctl.core.step import MatrixRows
from augctl.ops.mix.transforms import from_rows, map_box_to_host
from augctl.resampling.foreground_bounds import ForegroundBounds
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Layer
from augctl.resampling.resample import make_layer, resample_layers

# Replay depends on these values, which select the interpolation and the border mode.
MAX_CUBIC_VOXELS = 2**19  # A larger 3D box is interpolated linearly.
MAX_DENSE_VOXELS = 2**13  # Up to this size, resampling a whole crop is faster than skipping voxels.

MAX_BATCH_VOXELS = 2**21  # The limit on the total output size of arrays that are resampled together.


class Placement:
    """The mapping of a donor's `crop` onto a `box` of the host, or onto every `strides`-th voxel of it.

    `transform` is the step's, from the host's voxels to the donor's. Resampling may skip the voxels of `crop`
    that are outside `mask_bounds`.
    """

    def __init__(
        self,
        crop: CaseCrop,
        transform: MatrixRows | None,
        box: Box,
        mask_bounds: ForegroundBounds | None = None,
        strides: Shape = (1, 1, 1),
    ) -> None:
        self.crop, self.box, self._mask_bounds = crop, box, mask_bounds
        matrix = from_rows(transform)
        matrix[:3, 3] += matrix[:3, :3] @ box[0] - crop.box[0]
        matrix[:3, :3] *= strides
        shape = to_triple(len(range(*span)) for span in zip(*box, strides, strict=True))
        self.matrix = matrix  # from the indices of a resampled array to those of the crop
        self.z_range = 0, shape[0]  # A chunk covers only some of the slices that `matrix` maps.
        self._geometry = Geometry(Grid(to_triple(crop.classes.shape)), Regrid(shape), matrix)
        self._memo: dict[Hashable, Any] = {}

    @classmethod
    def from_mask(
        cls,
        crop: CaseCrop,
        transform: MatrixRows | None,
        host_grid: Grid,
        donor_mask: Array,
        mask_bounds: ForegroundBounds | None = None,
    ) -> Self:
        """Return the placement whose box bounds `donor_mask`, the needed voxels of `crop`. Some must be."""
        mask_box = mask_bounds.box if mask_bounds else find_bounding_box(donor_mask)
        assert mask_box
        box = map_box_to_host(to_box(np.add(mask_box, crop.box[0])), from_rows(transform), host_grid)
        return cls(crop, transform, box, mask_bounds)

    def select_chunk(self, start: int, stop: int) -> Self:
        """Return the placement of the slices from `start` up to `stop` of the box, with identical values."""
        chunk, ((z, *low), (_, *high)) = copy.copy(self), self.box
        chunk.z_range = start, min(stop, self.z_range[1])
        chunk.box = to_triple((z + start, *low)), to_triple((z + chunk.z_range[1], *high))
        return chunk

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, a function of the whole crop, memoized for all chunks."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])

    @property
    def interpolation(self) -> Interpolation:
        """Cubic, as linear interpolation lowers a small lesion's contrast; linear in a large 3D box."""
        shape = self._geometry.shape
        is_large_3d = len(find_nonsingleton_axes(shape)) == 3 and math.prod(shape) > MAX_CUBIC_VOXELS
        return "linear" if is_large_3d else "cubic"

    def resample_layers(self, layers: Sequence[Layer], fills_border: bool = False) -> list[Array]:
        """Resample layers of the crop's shape onto the box."""
        fills_border = fills_border or self._mask_bounds is not None
        return resample_layers(
            layers, self._geometry, "fill" if fills_border else "edge", self._mask_bounds, self.z_range
        )

    def iter_channels(self, methods: Sequence[Interpolation]) -> Iterator[Array]:
        """Resample each channel by its method, in batches that share the computation of coordinates."""
        layers = self.get_or_compute(
            tuple(methods), lambda: list(map(make_layer, self.crop.channels, methods, strict=True))
        )
        batch_size = max(1, MAX_BATCH_VOXELS // math.prod(np.subtract(self.box[1], self.box[0]).tolist()))
        for batch in batched(layers, batch_size, strict=False):
            yield from self.resample_layers(batch)

    def resample_nearest(self, array: Array, fill: float | None = None) -> Array:
        return self.resample_layers([make_layer(array, "nearest", fill or 0)], fill is not None)[0]

    def resample_mask(self, mask: Array, fill: bool = False) -> Array:
        """Resample a boolean `mask` onto the box. The result is `fill` outside the crop."""
        return self.resample_nearest(mask.view(np.uint8), fill).view(bool)


def find_mask_bounds(mask_chunks: Iterable[Array], voxel_count: int) -> ForegroundBounds | None:
    """Return the bounds by which resampling skips the voxels outside a mask, unless that would be slower."""
    is_large = voxel_count > MAX_DENSE_VOXELS
    return ForegroundBounds.from_mask_chunks(mask_chunks, margin=0) if is_large else None
