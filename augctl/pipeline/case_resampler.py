"""Resample all arrays of a case with one transform, handling borders and reconnecting thin labels."""

from collections.abc import Callable, Hashable, Sequence
from copy import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from augctl.core.case import LABEL, Case, Chunk
from augctl.core.grid import find_bounding_box, to_box
from augctl.core.options import RenderOptions
from augctl.core.statistics import ImageStats
from augctl.pipeline import borders, layers
from augctl.pipeline.layers import LayerStack
from augctl.resampling.geometry import Geometry
from augctl.resampling.resample import create_resampler

if TYPE_CHECKING:
    from augctl.resampling.reconnection import Reconnector

# Replay depends on these values, because reconnection differs where two chunks meet. A chunk has up to
# this many slices, within a memory budget that is the larger of a byte count and a part of the volume.
RECONNECTION_SLICES = 32
RECONNECTION_BYTES = 2**23
RECONNECTION_DEPTH_DIVISOR = 10

# A label of up to this many voxels fits in the CPU cache, so it is resampled without a bounding box.
MAX_SMALL_LABEL_VOXELS = 2**19


class CaseResampler:
    """A resampler of one case, which computes any range of output slices on request."""

    def __init__(
        self,
        case: Case,
        stats: ImageStats,
        stack: LayerStack,
        geometry: Geometry,
        options: RenderOptions,
        is_mixed: bool,
        is_soft: bool,
    ) -> None:
        """`stack` has the arrays of `case`, with a donor's patch in them if `is_mixed`."""

        def get_cached[T](key: Hashable, compute: Callable[[], T]) -> T:
            # The arrays of a mix differ in every sample, so nothing derived from them is cached.
            return compute() if is_mixed else case.get_or_compute(key, compute)

        volume, self._geometry, self._options = stack.volume, geometry, options
        self._input, self._borders = volume, borders.select_border_modes(stats, options)
        all_layers, label_index = list(stack.layers), len(volume.images)
        label = volume.labels[LABEL][..., 0]
        if (
            options.avoid_mirrored_labels
            and "mirror" in self._borders
            and borders.can_fill_border(stats, options)
        ):
            box = get_cached(
                ("labelled box", options.background, options.ignore_class_id),
                lambda: borders.compute_label_box((label > 0) * label if is_soft else label, options),
            )
            box = box and to_box(np.add(box, stack.origin))
            self._borders = borders.disable_label_reflections(self._borders, geometry, box)
        is_large = label.size > MAX_SMALL_LABEL_VOXELS
        if is_large and not geometry.is_exact and all_layers[label_index].method == "nearest":
            fill = options.label_fill
            box = get_cached(("label box", fill), lambda: find_bounding_box(label != fill if fill else label))
            all_layers[label_index] = replace(all_layers[label_index], foreground_box=box)
        self._reconnectors: dict[int, Reconnector] = {}  # The key is the index of the array in a chunk.
        if options.reconnect_thin_labels and not (geometry.is_exact or is_soft):
            from augctl.resampling import reconnection, thin_structures

            block = thin_structures.compute_safe_block_shape(geometry)
            backgrounds = [options.background] * len(volume.labels)
            backgrounds += [layers.get_mask_fill_value(mask, options) for mask in case.masks.values()]
            for index, background in enumerate(backgrounds, label_index):
                array = volume.list_arrays()[index][..., 0]
                find_thin = partial(thin_structures.find_thin_voxels, array, background, block)
                if thin := get_cached(("thin", index, background, block), find_thin):
                    self._reconnectors[index] = reconnection.Reconnector(
                        thin, geometry, self._borders, stack.origin
                    )

        all_layers += [reconnector.component_layer for reconnector in self._reconnectors.values()]
        self._resampler = create_resampler(
            geometry, all_layers, self._borders, stack.get_foreground_bounds(), stack.origin
        )
        self.chunk_depth = self._resampler.chunk_depth  # The number of slices to request at a time.
        if self._reconnectors:
            # Added voxels cannot be pruned where two chunks meet, so use deep chunks if memory allows.
            slice_bytes = case.label[0].size * sum(layer.fill.nbytes for layer in all_layers)
            max_depth = max(
                RECONNECTION_BYTES // slice_bytes, geometry.shape[0] // RECONNECTION_DEPTH_DIVISOR
            )
            self.chunk_depth = max(self.chunk_depth, min(RECONNECTION_SLICES, max_depth))
        self._output: Chunk | None = None  # It is set if the whole case has been resampled at once.

    def resample_chunk(self, start: int, stop: int) -> Chunk:
        """Return the output slices from `start` up to `stop`."""
        if self._output:
            return self._output.with_arrays([array[start:stop] for array in self._output.list_arrays()])
        arrays = self._resampler.resample_chunk(start, stop)
        for index, reconnector in reversed(self._reconnectors.items()):
            reconnector.reconnect_chunk(arrays[index], arrays.pop(), start)
        return self._input.with_arrays(arrays)

    def relabel_reflected_instances(self, class_ids: Sequence[int]) -> list[int]:
        """Give reflected instances ids above `class_ids`, if the options ask for it, and return the new ids.

        This resamples the whole case at once.
        """
        options = self._options
        instance_ids = {*class_ids} - {options.background, options.ignore_class_id}
        if not (options.renumber_mirrored_instances and instance_ids and "mirror" in self._borders):
            return []
        self._output = self.resample_chunk(0, self._geometry.shape[0])
        labels = self._output.labels
        labels[LABEL], new_ids = borders.relabel_reflected_instances(
            labels[LABEL], self._geometry, options, max(instance_ids)
        )
        return new_ids
