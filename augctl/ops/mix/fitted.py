"""Apply a fitted CarveMix: paste each lesion where the host's tissue allows, and blend its margin.

`compute_blend` serves both rendering and, on a subsample of the voxels, the plausibility check. Replay
depends on all of this module.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul, truediv

import numpy as np
from numpy.typing import DTypeLike

from augctl.analysis.tissue import AIR_THRESHOLD_HU, Window, label_mask_components
from augctl.core.grid import Array, Box, Shape, to_slices, to_triple
from augctl.core.label_maps import make_class_mask
from augctl.core.options import Interpolation, MixOptions
from augctl.core.source import Source
from augctl.ops.mix.carvemix_step import CarveMix, PlacedComponent, TissueRule, make_step_error
from augctl.ops.mix.erasure import Erasure, get_erasure, to_limits
from augctl.ops.mix.lesion_region import (
    LesionRegion,
    find_tissue_voxels,
    get_lesion_region,
    stack_real_values,
)
from augctl.ops.mix.paste import MixCompositor, find_shared_organ
from augctl.ops.mix.placement import Placement
from augctl.ops.mix.transforms import from_rows, merge_boxes
from augctl.ops.patch import Patch

# A lesion whose lengths grow by more than this has its outline interpolated, as its voxels would show.
MAX_NEAREST_MAGNIFICATION = 1.25
BONE_EXCESS_HU = 45  # An unsmoothed voxel that is this far above the tissue's range is not just noise.


@dataclass(frozen=True, eq=False)
class HostView:
    """The host on a lattice, without any replaced lesion. `image` is as from `stack_real_values`."""

    image: Array
    classes: Array
    in_tissue: Array
    is_freed: Array  # as in `Erasure`


@dataclass(frozen=True, eq=False)
class ComponentBlend:
    """One lesion of the donor on the lattice of `host`."""

    placement: Placement
    host: HostView
    donor_image: Array  # with the host's intensities
    donor_classes: Array
    distance: Array  # from the donor's lesion, in the donor's mm
    lesion_mask: Array  # the part of that lesion that is pasted
    weights: Array  # of the donor


class FittedComponent:
    """A piece of a step, with the voxels that it refers to."""

    def __init__(
        self,
        piece: PlacedComponent,
        rules: Sequence[TissueRule],
        host: Source,
        donor: Source,
        options: MixOptions,
    ) -> None:
        if not piece.lesion or piece.piece is not None:
            raise make_step_error("piece", piece.piece, "`lesion` instead, as the step has `tissue`")
        self._piece, self._rules, self._host, self._options = piece, rules, host, options
        self._donor_channels = donor.stats.intensity_channels
        self.region: LesionRegion = get_lesion_region(donor, options, piece.lesion)
        self.erasure = get_erasure(host, options, piece.replaces, rules) if piece.replaces else None

    def find_box(self, margin_mm: float) -> Box:
        """Return the host's box around the lesion with a margin of `margin_mm`, and any replaced lesion."""
        to_host, spacing = np.linalg.inv(from_rows(self._piece.transform))[:3], self.region.grid.spacing
        points, shape = to_host[:, :3] @ self.region.donor_fields.row_ends, self._host.load_case().grid.shape
        starts, stops = [], []
        for (*row, offset), low, high, length in zip(
            to_host.tolist(), points.min(axis=1).tolist(), points.max(axis=1).tolist(), shape, strict=True
        ):
            radius = margin_mm * math.hypot(*map(truediv, row, spacing, strict=True)) + sum(map(abs, row)) / 2
            starts.append(min(max(math.ceil(low + offset - radius), 0), length - 1))
            stops.append(min(max(math.floor(high + offset + radius) + 1, starts[-1] + 1), length))
        box = to_triple(starts), to_triple(stops)
        return merge_boxes([box, self.erasure.crop.box]) if self.erasure else box

    def compute_blend(
        self, box: Box, strides: Shape = (1, 1, 1), is_free: Array | None = None
    ) -> ComponentBlend:
        """Blend on every `strides`-th voxel of `box`. Voxels outside `is_free` are left to the host."""
        from augctl.resampling import blend_kernels

        piece, region, options, fields = self._piece, self.region, self._options, self.region.donor_fields
        placement = Placement(region.crop, piece.transform, box, fields.bounds, strides)
        columns = placement.matrix[:3, :3].T.tolist()
        is_magnified = min(math.hypot(*column) for column in columns) < 1 / MAX_NEAREST_MAGNIFICATION
        # Other maps are resampled by nearest neighbour, and would no longer agree with the label.
        is_magnified &= not (region.crop.masks or region.crop.extra_labels)
        image_method = placement.interpolation if strides == (1, 1, 1) else "nearest"
        methods: list[Interpolation] = [
            "nearest" if channel.modality == "binary" else image_method for channel in self._donor_channels
        ]
        layers = region.get_donor_layers("linear" if is_magnified else "nearest", methods)
        distance, clearance, donor_classes, *channels = placement.resample_layers(layers, fills_border=True)
        donor_image = self._match_intensities(stack_real_values(channels, self._donor_channels))
        del channels

        host = self._read_host(box, strides)
        is_coverable, similarity = self._find_covered_classes(host, box, strides), np.empty_like(distance)
        blend_kernels.compare_cases(
            host.image,
            donor_image,
            self._get_limits(),
            np.array([rule.tolerance or np.inf for rule in self._rules], np.float32),
            host.is_freed & (distance >= piece.rim_mm),
            np.empty((2, distance.shape[2]), np.float32),
            is_coverable,
            clearance,
            similarity,
        )
        is_coverable |= host.is_freed
        if is_free is not None:
            is_coverable &= is_free
        for rule, host_values, donor_values in zip(self._rules, host.image, donor_image, strict=True):
            if rule.is_ct:
                is_air_safe = (donor_values > AIR_THRESHOLD_HU) | (host_values < AIR_THRESHOLD_HU)
                is_coverable &= is_air_safe | host.is_freed
                if rule.values[1] is not None:  # The surface of a lesion includes some of any adjacent bone.
                    is_coverable &= (donor_values <= rule.values[1] + BONE_EXCESS_HU) | (
                        distance < -piece.rim_mm
                    )
        lesion_mask, is_margin = _keep_largest_component((distance < 0) & is_coverable), is_coverable
        if is_magnified:
            donor_classes[lesion_mask & (options.instances | ~options.is_lesion(donor_classes))] = (
                fields.outer_class_id
            )
        if options.organ_class_ids:  # The intensities are matched in the organ alone.
            is_margin &= find_shared_organ(host.classes, donor_classes, options)

        weights = self.read_erasure_field(box, strides, lambda erasure: erasure.min_weights, np.float32)
        spacing = np.array(
            [math.hypot(*map(mul, column, region.grid.spacing, strict=True)) for column in columns]
        )
        widths = np.array([piece.margin_mm, piece.rim_mm, region.grid.median_spacing], float)
        blend_kernels.compute_donor_weights(
            distance, spacing, widths, lesion_mask, is_margin, clearance, similarity, weights
        )
        return ComponentBlend(placement, host, donor_image, donor_classes, distance, lesion_mask, weights)

    def read_erasure_field(
        self, box: Box, strides: Shape, select_field: Callable[[Erasure], Array], dtype: DTypeLike
    ) -> Array:
        """Return a field of any erasure on the lattice. It is 0 elsewhere."""
        values = np.zeros([len(range(*span)) for span in zip(*box, strides, strict=True)], dtype)
        if self.erasure:
            target, source = _intersect_lattice(box, strides, self.erasure.crop.box)
            values[target] = select_field(self.erasure)[source]
        return values

    def _get_limits(self) -> Array:
        """Return the `limits` of `compare_cases`."""
        host_intervals = [rule.values for rule in self._rules]
        # Only CT has an upper limit, as the rim of any other lesion may be brighter than all of the host.
        donor_intervals = [(rule.values[0], rule.values[1] if rule.is_ct else None) for rule in self._rules]
        # Over the fill, tissue that looks like the replaced lesion would pass for a rest of it.
        fill_intervals = self._piece.replaces.values if self._piece.replaces else donor_intervals
        return to_limits([*host_intervals, *donor_intervals, *fill_intervals]).reshape(3, len(self._rules), 2)

    def _find_covered_classes(self, host: HostView, box: Box, strides: Shape) -> Array:
        """Return the mask of the tissue whose class the lesion may cover, within any placement region."""
        mask = host.in_tissue & make_class_mask(host.classes, self._piece.classes)
        if (
            region_mask := self._host.load_case().masks.get(self._options.placement_region or "")
        ) is not None:
            mask &= region_mask[to_slices(box, strides)] != 0
        return np.asarray(mask)

    def _match_intensities(self, image: Array) -> Array:
        for values, rule, (gain, offset) in zip(image, self._rules, self._piece.intensity, strict=True):
            if rule.white:
                values /= 1 + np.float32((gain - 1) / rule.white) * values
            values *= np.float32(gain)
            values += np.float32(offset)
        return image

    def _read_host(self, box: Box, strides: Shape) -> HostView:
        case, options, channels = self._host.load_case(), self._options, self._host.stats.intensity_channels
        window = to_slices(box, strides)
        arrays = [channel.get_voxels(case)[window] for channel in channels]
        image, classes = stack_real_values(arrays, channels), case.label[window].copy()
        in_tissue = find_tissue_voxels(case, self._host.stats, options, box, strides)
        is_freed = self.read_erasure_field(box, strides, lambda erasure: erasure.is_freed, bool)
        if erasure := self.erasure:
            target, source = _intersect_lattice(box, strides, erasure.crop.box)
            stack_real_values([array[source] for array in erasure.crop.channels], channels, image[:, *target])
            classes[target] = erasure.crop.classes[source]
            in_tissue |= is_freed
        return HostView(image, classes, in_tissue, is_freed)


def apply_fitted_components(step: CarveMix, host: Source, donor: Source, options: MixOptions) -> Patch:
    components = [FittedComponent(piece, step.tissue, host, donor, options) for piece in step.pieces]
    boxes = [
        component.find_box(piece.margin_mm) for component, piece in zip(components, step.pieces, strict=True)
    ]
    compositor = MixCompositor(host, donor.stats, merge_boxes(boxes), options)
    for component in components:
        if component.erasure:
            compositor.paste_host_crop(component.erasure.crop, component.erasure.is_changed)
    for component, box in zip(components, boxes, strict=True):
        blend = component.compute_blend(box, is_free=options.is_replaceable(compositor.get_host_classes(box)))
        compositor.blend_real_values(blend.placement, blend.donor_image, blend.weights)
        compositor.paste_labels(blend.placement, blend.lesion_mask, blend.donor_classes)
        if component.region.crop.masks:
            compositor.paste_masks(blend.placement, blend.weights > 0.5)
    return compositor.to_patch()


def _intersect_lattice(box: Box, strides: Shape, inner_box: Box) -> tuple[Window, Window]:
    """Return the slices of the lattice on `box` that lie in `inner_box`, and the same points in that."""
    targets, sources = [], []
    for start, stride, low, high in zip(box[0], strides, *inner_box, strict=True):
        first, stop = -((start - low) // stride), -((start - high) // stride)
        targets.append(slice(first, stop))
        sources.append(slice(start + first * stride - low, None, stride))
    return to_triple(targets), to_triple(sources)


def _keep_largest_component(mask: Array) -> Array:
    """Return `mask` without what preserved tissue cuts off from it, such as the marrow within a bone."""
    component_ids, component_count = label_mask_components(mask)
    if component_count < 2:
        return mask
    return np.asarray(component_ids == np.bincount(component_ids[mask]).argmax())
