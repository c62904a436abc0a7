"""Describe a lesion by features, in the same way whether it is real or pasted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array, Box, Grid, Shape, compute_side_length, find_nonsingleton_axes, to_triple
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.mixing.intensity_scale import IntensityScale

MAX_LATTICE_POINTS = {2: 2**13, 3: 2**15}  # Features are measured on about this many, by dimension.
CLIPPED_FRACTION_OF_WHITE = 0.98  # A value above this fraction of the largest possible one is clipped.

# By feature, how much a pasted lesion may always differ from its real counterpart. The values are judgements
# of the smallest conspicuous difference, and matter only where the real lesions are few or all alike. An
# intensity is in the unit of `IntensityScale`.
TOLERANCES = {
    "contrast": 0.25,  # The median of each channel, less that of the perilesional region.
    "colour": 0.05,  # The log ratios of green and of blue to red.
    "relative colour": 0.1,  # The same, less those of the perilesional region.
    "clipping": 0.03,  # The fraction of voxels with a clipped channel.
    "edge": math.log(2.5),  # The log of the gradient across the boundary.
    "seam": math.log(2),  # The log of the gradient where the cases blend, over that beyond.
    "size": math.log(2),  # The log of the side of a cube of equal volume.
    "surroundings": 0.5,  # The quartiles of each channel in the perilesional region.
    "organ contact": 0.3,  # The fraction of that region in the organ.
    "organ fragments": 0.9,  # The number of connected components of its classes that lie within the view.
    "lesion contact": 1e-6,  # The fraction of the adjacent voxels that are in other lesions.
    "position": 1.0,  # The offset from the body's centre, in standard deviations of the body.
}

# Too little of these is no fault.
ONE_SIDED_FEATURES = ("clipping", "organ fragments", "lesion contact")

# The ids of the zones around a lesion. The sum of two ids identifies a pair of zones, and 0 is no zone.
DISTANT_ZONE, NEAR_ZONE, LESION_ZONE = 1, 2, 5

type Features = dict[str, list[float]]


@dataclass(frozen=True, eq=False)
class LesionView:
    """A lesion and its surroundings on a lattice."""

    image: Array  # as from `stack_real_values`
    classes: Array
    in_tissue: Array
    mask: Array
    distance: Array  # from the lesion, in the unit of `Zones`
    grid: Grid  # of the case
    strides: Shape

    @property
    def volume(self) -> float:
        return int(np.count_nonzero(self.mask)) * self.grid.voxel_volume * math.prod(self.strides)


class Zones(NamedTuple):
    """Distances from a lesion."""

    blurred: float  # The partial volume ends here, and the perilesional region begins.
    perilesional: float  # It ends here.
    outer: float  # Features are measured within a box that extends this far.


def choose_strides(box: Box, grid: Grid) -> Shape:
    """Return the strides of a lattice on `box` that is about isotropic in mm."""
    lengths = [stop - start for start, stop in zip(*box, strict=True)]
    axes = find_nonsingleton_axes(lengths)
    point_count = MAX_LATTICE_POINTS[max(2, len(axes))]
    if math.prod(lengths) <= point_count:
        return 1, 1, 1
    step_mm = compute_side_length(
        math.prod(lengths[axis] * grid.spacing[axis] for axis in axes) / point_count, lengths
    )
    return to_triple(max(1, round(step_mm / spacing)) for spacing in grid.spacing)


def compute_quantiles(values: Array, fractions: tuple[float, ...]) -> Array:
    """Return the lower quantiles of `values`, shaped (channel, n), as an array shaped (fraction, channel)."""
    return np.sort(values, axis=1).take([int(fraction * values.shape[1]) for fraction in fractions], 1).T


def measure_features(view: LesionView, zones: Zones, scale: IntensityScale, options: MixOptions) -> Features:
    """Return the features of a lesion but for its position and contact. Undefined ones are absent."""
    image, mask = view.image.reshape(len(view.image), -1), view.mask
    lesion_values = image.take(mask.ravel().nonzero()[0], axis=1)
    is_healthy = view.in_tissue & ~(options.is_lesion(view.classes) | mask)
    is_near = view.distance <= zones.perilesional
    is_perilesional = is_healthy & is_near & (view.distance > zones.blurred)
    is_reference = is_perilesional & make_class_mask(
        view.classes, options.organ_class_ids or (options.background,)
    )
    [median] = compute_quantiles(lesion_values, (0.5,))
    is_clipped = (lesion_values > CLIPPED_FRACTION_OF_WHITE * scale.whites[:, None]).any(axis=0)
    features: dict[str, Iterable[float]] = {
        "size": [math.log(compute_side_length(view.volume, view.grid.shape))],
        "clipping": [np.count_nonzero(is_clipped) / len(is_clipped)],
    }
    if options.organ_class_ids:
        features["organ contact"] = [np.count_nonzero(is_reference) / (1 + np.count_nonzero(is_perilesional))]
        features["organ fragments"] = [_count_fragments(view, options)]
    if scale.is_colour:
        features["colour"] = chroma = _compute_chroma(median, scale)
    if len(reference_indices := is_reference.ravel().nonzero()[0]):
        quartiles = compute_quantiles(image.take(reference_indices, axis=1), (0.25, 0.5, 0.75))
        features["contrast"] = np.arcsinh((median - quartiles[1]) / scale.units)
        if scale.is_colour:
            features["relative colour"] = chroma - _compute_chroma(quartiles[1], scale)
        if not options.organ_class_ids:  # A label locates the organ, whatever its contrast phase.
            features["surroundings"] = np.arcsinh(scale.normalize(quartiles[::2])).ravel()
        zone_ids = is_healthy * np.uint8(DISTANT_ZONE) + mask * np.uint8(LESION_ZONE)
        zone_ids += (is_healthy & is_near) * np.uint8(NEAR_ZONE - DISTANT_ZONE)
        gradients = _average_gradients(view, zone_ids, scale)
        distant, near, edge = (
            gradients[2 * DISTANT_ZONE],
            gradients[2 * NEAR_ZONE],
            gradients[NEAR_ZONE + LESION_ZONE],
        )
        features |= {
            name: [math.log(ratio)] for name, ratio in (("edge", edge), ("seam", near / distant)) if ratio > 0
        }
    return {name: list(map(float, values)) for name, values in features.items()}


def _compute_chroma(colour: Array, scale: IntensityScale) -> Array:
    offset = scale.whites[0] / 32  # This keeps noise from dominating the ratios of a dark colour.
    colour = np.maximum(colour, 0) + offset  # A matched colour is not clipped until it is written.
    return np.asarray(np.log(colour[1:] / colour[0]))


def _count_fragments(view: LesionView, options: MixOptions) -> int:
    from augctl.resampling.components import label_components

    component_ids, count = label_components(
        view.classes, make_class_mask(view.classes, options.organ_class_ids) & ~view.mask
    )
    border_ids = [component_ids.take([0, -1], axis).ravel() for axis in view.grid.fine_axes]
    return count - len(np.unique(np.concatenate([[0], *border_ids]))) + 1


def measure_contact(view: LesionView, options: MixOptions) -> list[float]:
    """Return the fraction of the points that touch the lesion, even at a corner, which are other lesions."""
    mask, other_mask = view.mask, options.is_lesion(view.classes) & ~view.mask
    if not other_mask.any():
        return [0.0]
    dilated = mask.copy()
    for axis in range(3):
        lines = dilated.swapaxes(axis, 0)
        lines[1:] |= lines[:-1]
        lines[:-1] |= lines[1:]
    return [float(np.count_nonzero(dilated & other_mask) / np.count_nonzero(dilated & ~mask))]


def _average_gradients(view: LesionView, zone_ids: Array, scale: IntensityScale) -> list[float]:
    """Return the mean difference between neighbouring points by the sum of their zone ids, or NaN if none.

    A difference counts as at most one unit, so that bone or air does not dominate.
    """
    from augctl.resampling import comparison_kernels

    sums, counts = np.zeros((2, 2 * LESION_ZONE + 1))
    image, weights = (
        view.image.reshape(len(view.image), -1),
        (1 / len(scale.units) / scale.units).astype(np.float32),
    )
    for axis in view.grid.fine_axes[-2:]:
        length, stride = zone_ids.shape[axis], math.prod(zone_ids.shape[axis + 1 :])
        comparison_kernels.sum_zone_gradients(
            image, weights, zone_ids.reshape(-1), length, stride, sums, counts
        )
    # The constant is an imperceptible difference, which keeps the ratios of a noiseless image finite.
    return [
        total / count + 0.03 if count > 8 else math.nan
        for total, count in zip(sums.tolist(), counts.tolist(), strict=True)
    ]
