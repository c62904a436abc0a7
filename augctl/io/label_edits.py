"""Change the classes of a decoded label, as its dataset or the description requires."""

from collections.abc import Mapping
from copy import replace

import numpy as np

from augctl.core.class_ids import get_class_key
from augctl.core.label_maps import remap_classes
from augctl.core.options import DecodeOptions
from augctl.io import antialiasing
from augctl.io.label_encoding import DecodedLabel

CLASS_MAP_REPAIR = "the description's class_map was applied"


def renumber_classes(
    label: DecodedLabel, class_names: Mapping[int, str], options: DecodeOptions
) -> DecodedLabel:
    """Replace each value of `label` by the id that the dataset assigns to its name in `class_names`."""
    ids_by_name = {
        get_class_key(name, options.version): class_id for name, class_id in options.structure_class_ids or ()
    }
    mapping = {
        value: ids_by_name.get(get_class_key(name, options.version), value)
        for value, name in class_names.items()
    }
    if all(old == new for old, new in mapping.items()):
        return label
    mapping = {value: value for value in np.unique(label.classes).tolist()} | mapping
    classes = remap_classes(label.classes, mapping, np.min_scalar_type(max(mapping.values())))
    segments = [segment._replace(value=mapping[segment.value]) for segment in label.header.segments]
    header = label.header.with_segments(segments) if segments else label.header
    repair = "classes were renumbered by name, to be the same in every case"
    return DecodedLabel(classes, header, repair=repair)


def invert_mask(mask: DecodedLabel) -> DecodedLabel:
    """Exchange 0 and the foreground value of a binary `mask`."""
    classes = (mask.classes == 0).astype(mask.classes.dtype) * mask.classes.max()
    return replace(mask, classes=classes, repair="inverted masks were corrected")


def apply_class_map(label: DecodedLabel, class_map: Mapping[int, int]) -> DecodedLabel:
    """Replace each class id of `label` that is a key of `class_map` by its value."""
    if not class_map:
        return label
    mapping = {value: class_map.get(value, value) for value in antialiasing.count_values(label.classes)}
    header, removed_ids = label.header, class_map.keys() - class_map.values()
    segments = [segment for segment in header.segments if segment.value not in removed_ids]
    if class_map.keys().isdisjoint(mapping) and len(segments) == len(header.segments):
        return label
    classes = remap_classes(
        label.classes, mapping, np.result_type(*map(np.min_scalar_type, mapping.values()))
    )
    header = header.with_segments(segments) if header.segments else header
    return replace(label, classes=classes, header=header, repair=CLASS_MAP_REPAIR)
