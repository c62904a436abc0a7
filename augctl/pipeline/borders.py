"""Border modes, which define the voxels beyond the edges of the source."""

import itertools
from collections.abc import Iterable

import numpy as np

from augctl.core.grid import Array, Box, find_bounding_box, find_nonsingleton_axes, to_triple
from augctl.core.label_maps import iter_new_instance_ids, make_mask_without_class
from augctl.core.options import RenderOptions
from augctl.core.statistics import ImageStats
from augctl.resampling.geometry import Geometry
from augctl.resampling.layer import Border, Borders
from augctl.resampling.reflections import iter_visible_reflections
from augctl.resampling.resample import resample_array

# Replay depends on these values. Both are judgements.
LABEL_MARGIN = 1  # In voxels. A structure is visible in the image slightly beyond its label.
# A reflected component is part of the object that it touches if their contact is at least this fraction of
# its cross-section. That separates an object cut by the edge from one that only touches its reflection.
MIN_CONTACT_FRACTION = 0.7


def can_fill_border(stats: ImageStats, options: RenderOptions) -> bool:
    """Return whether the label of a filled border would be true.

    Where labelled tissue covers most of a case's border, no background surrounds the field of view. The
    background class is then absent, or is a tissue between the others, such as a membrane.
    """
    is_surrounded = stats.border_class_id in (None, options.ignore_class_id)
    return is_surrounded or options.label_fill != options.background


def select_border_modes(stats: ImageStats, options: RenderOptions) -> Borders:
    """Return the border mode of each axis. With "auto", an axis is mirrored if tissue reaches its ends."""

    can_fill = can_fill_border(stats, options)

    def select_mode(has_background_ends: bool) -> Border:
        if options.border == "edge":
            return "edge"
        if options.border == "mirror" or (
            options.border == "auto" and not (has_background_ends and can_fill)
        ):
            return "mirror"
        return "fill"

    return to_triple(map(select_mode, stats.has_background_ends))


def compute_label_box(label: Array, options: RenderOptions) -> Box | None:
    """Return the bounding box of the voxels that are neither background nor ignored."""
    foreground = label if options.background == 0 else label != options.background
    if options.ignore_class_id is not None:
        foreground = (foreground != 0) & (label != options.ignore_class_id)
    return find_bounding_box(foreground)


def disable_label_reflections(borders: Borders, geometry: Geometry, label_box: Box | None) -> Borders:
    """Change "mirror" to "fill" on each axis that would reflect `label_box` into the field of view."""
    if label_box is None:
        return borders
    low = [start - LABEL_MARGIN for start in label_box[0]]
    high = [stop - 1 + LABEL_MARGIN for stop in label_box[1]]
    filled_axes: set[int] = set()
    for sides in iter_visible_reflections(geometry, borders, low, high):
        axes = [axis for axis, side in enumerate(sides) if side]
        if filled_axes.isdisjoint(axes):  # A reflection beyond a corner needs all of its axes mirrored.
            filled_axes.add(axes[0])
            if len(filled_axes) == borders.count("mirror"):
                break
    return to_triple("fill" if axis in filled_axes else border for axis, border in enumerate(borders))


def relabel_reflected_instances(
    label: Array, geometry: Geometry, options: RenderOptions, max_instance_id: int
) -> tuple[Array, list[int]]:
    """Give each reflected instance a new id above `max_instance_id`; return the label and the new ids.

    `label` is the whole resampled label, shaped (z, y, x, 1). It may be modified in place.
    """
    from augctl.resampling.components import label_components

    label = label[..., 0]
    if not geometry.is_exact:
        _remove_edge_fragments(label, geometry.free_axes, options)
    source_mask = np.ones(geometry.source.shape, np.uint8)
    outside_source = resample_array(source_mask, geometry, "nearest", fill=0) == 0
    reflected = outside_source & (label != options.background)
    reflected &= make_mask_without_class(label, options.ignore_class_id)
    component_map, component_count = label_components(label, reflected)
    # An instance that the edge cuts through forms one object with its reflection, so both keep its id.
    axes, contact_areas = find_nonsingleton_axes(label.shape), np.zeros(component_count + 1)
    for axis in axes:
        instance_ids, component_ids, outside = (
            np.moveaxis(array, axis, 0) for array in (label, component_map, outside_source)
        )
        contact = (outside[1:] != outside[:-1]) & (instance_ids[1:] == instance_ids[:-1])
        touching_ids = component_ids[1:][contact] + component_ids[:-1][contact]
        contact_areas += np.bincount(touching_ids, minlength=component_count + 1)
    sizes = np.bincount(component_map[reflected], minlength=component_count + 1)
    is_separate = contact_areas < MIN_CONTACT_FRACTION * sizes ** (1 - 1 / len(axes))
    unused_ids = iter_new_instance_ids(max_instance_id, options.ignore_class_id)
    new_ids = list(itertools.islice(unused_ids, int(is_separate.sum())))
    label = label.astype(np.result_type(label, np.min_scalar_type(max(new_ids, default=0))))
    reflected[reflected] = is_separate[component_map[reflected]]
    label[reflected] = np.array(new_ids, label.dtype)[np.cumsum(is_separate)[component_map[reflected]] - 1]
    return label[..., None], new_ids


def _remove_edge_fragments(label: Array, axes: Iterable[int], options: RenderOptions) -> None:
    """Erase, in place, the instances in an outermost row that are absent from the next row.

    Interpolation breaks such a row into fragments, which would count as several instances.
    """
    for axis in (axis for axis in axes if label.shape[axis] > 1):
        rows = np.moveaxis(label, axis, 0)
        for outer, inner in ((rows[0], rows[1]), (rows[-1], rows[-2])):
            is_fragment = ~np.isin(outer, inner) & make_mask_without_class(outer, options.ignore_class_id)
            outer[is_fragment] = options.background
