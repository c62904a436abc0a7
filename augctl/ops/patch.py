"""The result of applying a mix: replacement voxels for a box of the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from augctl.core.case import Chunk
from augctl.core.grid import Box, Shape

# The key of the mix mask among a chunk's masks. The slash keeps it distinct from any dataset's mask names.
MIX_MASK_NAME = "/region"


@dataclass(frozen=True, eq=False)
class Patch:
    """The images, labels and masks within `box` of the host, and the class ids pasted from the donor."""

    box: Box
    pasted_class_ids: set[int]  # It may omit those that the host has.
    chunk_depth: int
    # It returns the chunk that starts at a multiple of `chunk_depth` in the box, which it may compute first.
    get_chunk: Callable[[int], Chunk]

    def iter_chunks(self) -> Iterator[Chunk]:
        return map(self.get_chunk, range(0, self.box[1][0] - self.box[0][0], self.chunk_depth))

    def overlay_chunk(self, chunk: Chunk, origin: Shape) -> Chunk:
        """Return a `chunk` of the host with the overlapping slices of the patch written into it.

        `origin` is the chunk's first voxel in the host. The chunk must span the patch's rows and columns.
        """
        (z0, y0, x0), (z1, y1, x1) = np.subtract(self.box, origin).tolist()
        start, stop = max(z0, 0), min(z1, len(chunk.images[0]))
        if start >= stop:
            return chunk
        chunk = chunk.with_arrays([array.copy() for array in chunk.list_arrays()])
        for z in range(start - (start - z0) % self.chunk_depth, stop, self.chunk_depth):
            patch_chunk, low, high = self.get_chunk(z - z0), max(z, start), min(z + self.chunk_depth, stop)
            replacements = [
                *patch_chunk.images,
                *map(patch_chunk.labels.get, chunk.labels),
                *map(patch_chunk.masks.get, chunk.masks),
            ]
            for array, replacement in zip(chunk.list_arrays(), replacements, strict=True):
                if replacement is not None:
                    array[low:high, y0:y1, x0:x1] = replacement[low - z : high - z]
        return chunk
