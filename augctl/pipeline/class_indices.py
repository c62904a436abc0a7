"""Convert a sample's label to the class indices that an intensity operation receives."""

from collections.abc import Mapping, Sequence

import numpy as np

from augctl.core.case import LABEL, format_frame_label_name
from augctl.core.grid import Array
from augctl.core.label_maps import remap_classes
from augctl.core.options import RenderOptions


def compute_class_indices(
    labels: Mapping[str, Array], image_index: int, class_ids: Sequence[int], options: RenderOptions
) -> Array:
    """Return the rank, from 1, of each voxel's class among the foreground `class_ids`, shaped (z, y, x).

    All instances have index 1. The background, the ignore class and a soft label have index 0. Where
    structures overlap, the smallest counts. A frame of a 4D series uses its own label.
    Replay depends on these rules.
    """
    label = labels.get(format_frame_label_name(image_index), labels[LABEL])[..., 0]
    if label.dtype.kind == "f":
        return np.zeros(label.shape, np.uint8)
    foreground_ids = sorted({*class_ids} - {options.background, options.ignore_class_id})
    table = dict.fromkeys(class_ids, 0) | {
        class_id: 1 if options.has_instances else rank for rank, class_id in enumerate(foreground_ids, 1)
    }
    dtype = np.min_scalar_type(max(table.values()))
    # A lookup converts its input to 64-bit indices, which stay in the CPU cache for a single slice.
    return np.stack([remap_classes(plane, table, dtype) for plane in label])
