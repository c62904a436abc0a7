"""Plot the planes of a volume to scale, with class outlines. The contact sheet and the report share this."""

import colorsys
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import PIL.Image

from augctl.analysis.case_stats import select_spaced_points
from augctl.analysis.tissue import label_mask_components
from augctl.core.case import Image
from augctl.core.grid import (
    Array,
    Box,
    Grid,
    Shape,
    expand_box,
    find_bounding_box,
    to_box,
    to_slices,
    to_triple,
)
from augctl.core.label_maps import count_classes
from augctl.core.scaling import Scaling

GAP = 2  # pixels between images
CLOSE_UP_MARGIN = 1.8  # the width of a close-up as a multiple of its structure's width
MIN_CLOSE_UP_VOXELS = 24
MAX_FOCUS_POINTS = 300
# The palette of Okabe and Ito, without black. Its colours differ under every common colour vision deficiency.
CLASS_COLOURS = (
    (86, 180, 233),
    (230, 159, 0),
    (0, 158, 115),
    (240, 228, 66),
    (204, 121, 167),
    (213, 94, 0),
    (0, 114, 178),
)
SHADOW_COLOUR = (0, 0, 0, 90)  # RGBA; it makes an outline visible on bright or coloured tissue
CROSS_OFFSETS = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # a pixel and its 4 neighbours
MIN_VOXELS_PER_PIXEL = 3  # Along each axis, a pixel of a large image averages only about this many voxels.
GOLDEN_ANGLE = 0.381966  # as a fraction of the hue circle
CT_WINDOWS = {"soft tissue": (-200.0, 300.0), "lung": (-1350.0, 150.0), "bone": (-450.0, 1050.0)}  # in HU
LUNG_RANGE_HU, MIN_BONE_HU = (-950, -500), 200
# A judgement: a lung tumour's surroundings exceed this fraction of lung, and a liver's do not.
MIN_LUNG_FRACTION = 0.25
SURROUNDINGS_MM = 10
MAX_WINDOW_GROWTH = 1.4  # for a sample that is brighter than its host

type Window = tuple[float, float]  # the real values that are displayed as black and white
# The array axes along the plot's rows and columns, each with whether it is reversed.
type ViewPlane = tuple[tuple[int, bool], tuple[int, bool]]


@dataclass(frozen=True)
class DisplayVolume:
    grid: Grid
    values: Array  # stored values, shaped (z, y, x, 1 or 3)
    scaling: Scaling
    window: Window
    label: Array


class PlaneView(NamedTuple):
    """A plane of `box` through `focus`, at `scale` pixels per unit of the grid's spacing."""

    plane: ViewPlane
    focus: Shape
    box: Box
    scale: float

    def compute_coordinates(self, grid: Grid) -> list[Array]:
        """Return the fractional voxel index of the pixels along each axis, broadcastable to (row, column)."""
        coordinates = [np.full((1, 1), float(index)) for index in self.focus]
        for shape, (axis, is_reversed) in zip(((-1, 1), (1, -1)), self.plane, strict=True):
            start, length = self.box[0][axis], self.box[1][axis] - self.box[0][axis]
            pixel_count = max(1, round(length * grid.spacing[axis] * self.scale))
            centres = start + (np.arange(pixel_count) + 0.5) * length / pixel_count - 0.5
            coordinates[axis] = centres[:: -1 if is_reversed else 1].reshape(shape)
        return coordinates

    def extract_voxels(self, array: Array) -> Array:
        """Return a view of the voxels of `array` in this plane, shaped (row, column, ...)."""
        (row_axis, _), (column_axis, _) = self.plane
        normal = 3 - row_axis - column_axis
        window = list(to_slices(self.box))
        window[normal] = slice(self.focus[normal], self.focus[normal] + 1)
        plane = np.moveaxis(array[*window], (normal, row_axis, column_axis), (0, 1, 2))[0]
        return np.asarray(
            plane[*(slice(None, None, -1 if is_reversed else 1) for _, is_reversed in self.plane)]
        )

    def resample_label(self, grid: Grid, label: Array, background: int) -> Array:
        """Return the class of each pixel. Structures are widened to a pixel, so that they stay connected."""
        nearest = widened = self.extract_voxels(label)
        for axis, pixel_count in enumerate(np.broadcast(*self.compute_coordinates(grid)).shape):
            length, pixels = nearest.shape[axis], np.arange(pixel_count)
            centres = (2 * pixels + 1) * length // (2 * pixel_count)
            starts, stops = pixels * length // pixel_count, (pixels + 1) * length // pixel_count
            offsets = range(math.ceil(length / pixel_count))
            indices = (
                [np.minimum(starts + offset, stops - 1) for offset in offsets]
                if length > pixel_count
                else [centres]
            )
            nearest = nearest.take(centres, axis)
            widened = functools.reduce(np.maximum, [widened.take(index, axis) for index in indices])
        return np.where(nearest == background, widened, nearest)


def get_class_colour(class_id: int, class_ids: tuple[int, ...]) -> tuple[int, int, int]:
    """Return the RGB outline colour of `class_id`, from its index in the dataset's `class_ids`.

    The palette repeats for any other id, such as that of an instance.
    """
    index = class_ids.index(class_id) if class_id in class_ids else class_id % len(CLASS_COLOURS)
    if index < len(CLASS_COLOURS):
        return CLASS_COLOURS[index]
    return to_triple(round(255 * value) for value in colorsys.hsv_to_rgb(index * GOLDEN_ANGLE % 1, 0.7, 1))


def compute_max_extent(grid: Grid) -> float:
    return max(length * step for length, step in zip(grid.shape, grid.spacing, strict=True))


def make_display_volume(
    grid: Grid, image: Image, bands: slice, label: Array, background: int, is_ct: bool
) -> DisplayVolume:
    """Select the `bands` of `image`, or the colours of its palette, and choose their window."""
    values = image.apply_palette(image.voxels) if image.palette else image.voxels[..., bands]
    subsample = values[
        np.unravel_index(np.arange(0, values.size, 1 + values.size // 2**16 | 1), values.shape)
    ]
    real_values = image.scaling.to_real(subsample[np.isfinite(subsample)].astype(float))
    low, high = np.percentile(real_values, (0.1, 99.9)) if real_values.size else (0, 1)
    high = low + (high - low) * 1.1  # The window also serves samples, which may be brighter.
    if is_ct and low < 0:
        low, high = _choose_ct_window(grid, values[..., 0], image.scaling, label != background)
    elif values.dtype == np.uint8 and image.scaling == Scaling():
        low, high = (0, 255) if values.shape[-1] == 3 and high > 127 else (low, min(high, 255))
    return DisplayVolume(grid, values, image.scaling, (float(low), float(high)), label)


def _choose_ct_window(grid: Grid, values: Array, scaling: Scaling, foreground: Array) -> Window:
    """Return the window of the tissue that `foreground` lies in."""
    if not (box := find_bounding_box(foreground)):
        return CT_WINDOWS["soft tissue"]
    box = expand_box(box, (math.ceil(SURROUNDINGS_MM / step) for step in grid.spacing), grid.shape)
    slices = to_slices(box, [1 + (stop - start) // 48 for start, stop in zip(*box, strict=True)])
    hounsfield = scaling.to_real(values[slices].astype(float))
    if np.mean((hounsfield > LUNG_RANGE_HU[0]) & (hounsfield < LUNG_RANGE_HU[1])) > MIN_LUNG_FRACTION:
        return CT_WINDOWS["lung"]
    is_bone = hounsfield[foreground[slices]] > MIN_BONE_HU
    return CT_WINDOWS["bone" if 2 * is_bone.sum() > is_bone.size else "soft tissue"]


def sample_points(mask: Array) -> Array:
    """Return the indices of up to `MAX_FOCUS_POINTS` evenly spaced voxels of `mask`, shaped (3, n)."""
    return np.array(select_spaced_points(mask, MAX_FOCUS_POINTS) if mask.any() else (), int).reshape(-1, 3).T


def choose_focus(points: Array, grid: Grid) -> Shape:
    """Return the index at which the planes intersect: the one of `points` where they are densest."""
    if not points.size:
        return to_triple(length // 2 for length in grid.shape)
    positions = points * np.reshape(grid.spacing, (3, 1))
    squared_distances = sum(np.subtract.outer(row, row) ** 2 for row in positions)
    densities = np.exp(-squared_distances / (np.quantile(squared_distances, 0.2) or 1)).sum(axis=1)
    return round_to_index(points[:, densities.argmax()], grid)


def round_to_index(point: Array, grid: Grid) -> Shape:
    return to_triple(np.clip(np.rint(point), 0, np.subtract(grid.shape, 1)).astype(int).tolist())


def list_view_planes(grid: Grid) -> list[ViewPlane]:
    """Return the axial, coronal and sagittal planes in radiological convention, or a 2D grid's only plane."""
    planes: list[ViewPlane] = [((1, False), (2, False)), ((0, False), (2, False)), ((0, False), (1, False))]
    if grid.shape[0] == 1:
        return planes[:1]
    if grid.affine is not None:
        directions = grid.compute_axis_directions()
        lr, ap, si = (
            (axis, bool(directions[world_axis, axis] > 0))
            for world_axis, axis in enumerate(grid.anatomical_axes)
        )
        planes = [(ap, lr), (si, lr), (si, ap)]
    return [plane for plane in planes if all(grid.shape[axis] > 1 for axis, _ in plane)] or planes[:1]


def list_views(grid: Grid, focus: Shape, scale: float) -> list[PlaneView]:
    return [PlaneView(plane, focus, ((0, 0, 0), grid.shape), scale) for plane in list_view_planes(grid)]


def make_close_up(grid: Grid, mask: Array, focus: Shape, side_pixels: int) -> PlaneView:
    """Return a view of the connected component of `mask` at `focus`, in the best resolved plane."""
    plane = min(
        list_view_planes(grid), key=lambda plane: round(max(grid.spacing[axis] for axis, _ in plane), 1)
    )
    axes = [axis for axis, _ in plane]
    plane_slices = to_triple(
        slice(None) if axis in axes else slice(index, index + 1) for axis, index in enumerate(focus)
    )
    plane_focus = tuple(index if axis in axes else 0 for axis, index in enumerate(focus))
    plane_mask = mask[plane_slices].copy()
    plane_mask[plane_focus] = True
    component_ids = label_mask_components(plane_mask)[0]
    low, high = np.array(find_bounding_box(component_ids == component_ids[plane_focus]))
    side = max(CLOSE_UP_MARGIN * (high - low)[axis] * grid.spacing[axis] for axis in axes)
    side = max(side, MIN_CLOSE_UP_VOXELS * min(grid.spacing[axis] for axis in axes))
    lengths = np.minimum(np.ceil(side / np.array(grid.spacing)), grid.shape)
    start = np.clip((low + high - lengths) // 2, 0, grid.shape - lengths)
    scale = side_pixels / max(lengths[axis] * grid.spacing[axis] for axis in axes)
    return PlaneView(plane, focus, to_box([start, start + lengths]), float(scale))


def plot_intensities(volume: DisplayVolume, view: PlaneView) -> Array:
    """Return the RGB pixels of `view`, shaped (row, column, 3)."""
    low, high = volume.window
    height, width = np.broadcast(*view.compute_coordinates(volume.grid)).shape
    voxels = view.extract_voxels(volume.values)
    steps = (
        max(1, length // (MIN_VOXELS_PER_PIXEL * count))
        for length, count in zip(voxels.shape, (height, width), strict=False)
    )
    values = volume.scaling.to_real(
        voxels[*(slice(step // 2, None, step) for step in steps)].astype(np.float32)
    )
    # Unlike `clip`, `fmax` replaces NaN.
    levels = np.fmax((values - low) * (255 / (high - low or 1)), 0).clip(0, 255).astype(np.uint8)
    image = PIL.Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    return np.array(image.resize((width, height), PIL.Image.Resampling.BILINEAR).convert("RGB"))


def plot_outlines(label: Array, background: int, class_ids: tuple[int, ...]) -> Array:
    """Return the outlines of the 2D array `label` as RGBA pixels, with a shadow on the background.

    Two adjacent colours would blend, so both sides of a boundary get that of the inner class, which is the
    one that touches the background less.
    """
    areas = count_classes(label[None], ((0, 0, 0), to_triple((1, *label.shape))), background)
    ids, points = np.array(list(areas)), np.unravel_index(np.flatnonzero(find_boundaries(label)), label.shape)
    neighbours = tuple(
        (coordinates + offsets[:, None]).clip(0, length - 1)
        for coordinates, offsets, length in zip(points, CROSS_OFFSETS.T, label.shape, strict=True)
    )
    neighbour_ids = label[neighbours]
    indices, is_background = ids.searchsorted(neighbour_ids), neighbour_ids == background
    contact_counts = np.bincount(
        indices[0, (is_background != is_background[0]).any(axis=0)], minlength=len(ids)
    )
    order = np.lexsort((-np.array(list(areas.values())), -contact_counts, ids != background))
    colours = np.array([(*get_class_colour(class_id, class_ids), 255) for class_id in ids[order].tolist()])
    pixels = np.zeros((*label.shape, 4), np.uint8)
    pixels[neighbours[0][is_background], neighbours[1][is_background]] = SHADOW_COLOUR
    pixels[points] = colours[order.argsort()[indices].max(axis=0)]
    return pixels


def widen_window(host_window: Window, sample_window: Window) -> Window:
    """Return the window that a host and its sample share, so that intensity steps are visible."""
    low, high = host_window
    return low, float(np.clip(sample_window[1], high, low + MAX_WINDOW_GROWTH * (high - low)))


def find_boundaries(values: Array) -> Array:
    """Return the mask of the pixels of the 2D array `values` that differ from any of their 4 neighbours."""
    padded = np.pad(values, 1, "edge")
    return np.asarray(
        (values != padded[2:, 1:-1])
        | (values != padded[:-2, 1:-1])
        | (values != padded[1:-1, 2:])
        | (values != padded[1:-1, :-2])
    )


def concatenate_images(images: list[Array], axis: int) -> Array:
    """Concatenate `images` along `axis`, centred on the other axis and each followed by `GAP` pixels."""
    other_axis = 1 - axis
    max_length = max(image.shape[other_axis] for image in images)
    padded_images = []
    for image in images:
        padding = max_length - image.shape[other_axis]
        pad_widths = [(0, GAP), (0, GAP), (0, 0)]
        pad_widths[other_axis] = (padding // 2, padding - padding // 2)
        padded_images.append(np.pad(image, pad_widths))
    return np.concatenate(padded_images, axis)
