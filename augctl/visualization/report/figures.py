"""Plot a case, or a sample with its host and its donor, as images with separate outlines."""

import io
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np
import PIL.Image
from msgspec import Raw, Struct

from augctl.analysis.class_summary import SummaryOptions
from augctl.core.cache import Caches
from augctl.core.case import LABEL, Case, format_frame_label_name, list_frame_labels
from augctl.core.errors import DataError
from augctl.core.grid import Array, Grid, Shape
from augctl.core.options import MixOptions
from augctl.core.step import MixStep
from augctl.ops.mix.carvemix_step import CarveMix
from augctl.ops.mix.transforms import from_rows
from augctl.output.schema import NO_STEPS
from augctl.output.step_codec import decode_steps
from augctl.pipeline.render import compose_geometry
from augctl.resampling.geometry import Geometry
from augctl.visualization import planes
from augctl.visualization.planes import DisplayVolume, PlaneView
from augctl.visualization.report.model import CaseSource

PLANE_SIDE, IMAGE_SIDE = 288, 384  # pixels along the longest extent of a volume, and of a 2D image
WEBP_QUALITY = 80
MAX_CLOSE_UPS = 4  # one for each channel
MIN_CLOSE_UP_ZOOM, MIN_MIX_CLOSE_UP_ZOOM = 3, 1.4
# The planes pass through the points whose labels differ from the host's if they are this fraction of all.
# Rounding alone changes a few.
MIN_CHANGED_FRACTION = 0.2


class Figure(Struct, frozen=True):
    role: str  # "case", "host", "donor", "sample" or "close-up"
    note: str  # the channel and the CT window, where they apply
    width: int
    height: int
    image: bytes  # WebP
    outlines: bytes  # WebP, with a transparent background


class FigureTask(Struct, frozen=True):
    source: CaseSource
    class_ids: tuple[int, ...]
    options: SummaryOptions
    channel_index: int
    steps: Raw = NO_STEPS
    host: CaseSource | None = None  # None if it is not available
    donor: CaseSource | None = None
    mix: MixOptions | None = None
    class_id: int | None = None  # the class that the planes pass through, if it is set


class _Layer(NamedTuple):
    """The bands that are displayed together: one channel, or the colours of an image."""

    image_index: int
    bands: slice
    channel_indices: range
    is_ct: bool


def plot_figures(task: FigureTask, caches: Caches) -> list[Figure]:
    """Return the figures of any host and donor, then those of the case. An unreadable case has none."""
    case = _load_case(task.source, None if task.steps != NO_STEPS else caches)
    if not case:
        return []
    host, donor = _load_case(task.host, caches), _load_case(task.donor, caches)
    if frame_labels := list_frame_labels(case.labels):  # A series is shown at its first labelled frame.
        index = int(np.argmax([(label != task.options.background).any() for label in frame_labels]))
        task, case, host = (
            replace(task, channel_index=index),
            _select_frame(case, index),
            host and _select_frame(host, index),
        )
    steps = decode_steps(task.steps)
    mix_step = steps[0] if steps and isinstance(steps[0], MixStep) else None
    geometry = compose_geometry(host.grid, steps) if host else None
    if geometry and geometry.shape != case.grid.shape:  # The sample's files were edited.
        geometry = None
    focus, focus_mask, donor_point = _find_change(task, case, host, donor, geometry, mix_step)

    layers = _list_layers(case, task.source)
    layer = _select_layer(layers, task.channel_index)
    volume, figures = _make_volume(case, layer, task), []
    if host and task.host:
        host_volume = _make_source_volume(host, task.host, task)
        if not layer.is_ct:
            volume = replace(volume, window=planes.widen_window(host_volume.window, volume.window))
        host_point = geometry.map_to_source(_to_points(focus)) if geometry else None
        figures.append(_plot_source("host", replace(host_volume, window=volume.window), host_point, task))
    if donor and task.donor:
        donor_volume = _make_source_volume(donor, task.donor, task)
        donor_volume = replace(donor_volume, window=volume.window) if layer.is_ct else donor_volume
        figures.append(_plot_source("donor", donor_volume, donor_point, task))
    views, note = _list_views(case.grid, focus), _describe_layer(layer, volume, len(layers))
    figures.append(_plot_figure("sample" if steps else "case", note, volume, views, task))

    if task.options.has_instances:
        focus_mask = focus_mask & (case.label == case.label[focus])
    close_up = planes.make_close_up(case.grid, focus_mask, focus, PLANE_SIDE)
    zoom = close_up.scale * planes.compute_max_extent(case.grid) / PLANE_SIDE
    other_layers = [other for other in layers if other != layer][: MAX_CLOSE_UPS - 1 if mix_step else 0]
    min_zoom = 0 if other_layers else MIN_MIX_CLOSE_UP_ZOOM if mix_step else MIN_CLOSE_UP_ZOOM
    if steps and focus_mask[focus] and zoom >= min_zoom:
        for other in (layer, *other_layers):
            other_volume = volume if other == layer else _make_volume(case, other, task)
            note = _describe_layer(other, other_volume, len(layers)) if other_layers else ""
            figures.append(_plot_figure("close-up", note, other_volume, [close_up], task))
    return figures


def _select_frame(case: Case, frame_index: int) -> Case:
    label = case.labels.get(format_frame_label_name(frame_index), case.label)
    return Case(case.grid, case.images, {LABEL: label})


def _to_points(index: Shape) -> Array:
    return np.array(index, float)[:, None]


def _make_source_volume(case: Case, source: CaseSource, task: FigureTask) -> DisplayVolume:
    return _make_volume(case, _select_layer(_list_layers(case, source), task.channel_index), task)


def _plot_source(role: str, volume: DisplayVolume, point: Array | None, task: FigureTask) -> Figure:
    """Plot a host or a donor through `point`, or through its own labels if that is None."""
    points = planes.sample_points(_make_focus_mask(volume.label, task)) if point is None else point
    return _plot_figure(
        role, "", volume, _list_views(volume.grid, planes.choose_focus(points, volume.grid)), task
    )


def _load_case(source: CaseSource | None, caches: Caches | None) -> Case | None:
    try:
        return source.load_case(caches) if source else None
    except DataError:
        return None


def _make_focus_mask(label: Array, task: FigureTask) -> Array:
    options = task.options
    if task.class_id not in (None, options.background) and not options.has_instances:
        return np.asarray(label == task.class_id)
    if task.mix and (lesion_mask := task.mix.is_lesion(label)).any():
        return lesion_mask
    return np.asarray(label != options.background)


def _find_change(
    task: FigureTask,
    case: Case,
    host: Case | None,
    donor: Case | None,
    geometry: Geometry | None,
    mix_step: MixStep | None,
) -> tuple[Shape, Array, Array | None]:
    """Return the voxel of `case` to show, the mask of its structure, and its point in any donor."""
    mask = _make_focus_mask(case.label, task)
    points = planes.sample_points(mask)
    if not (host and geometry):
        return planes.choose_focus(points, case.grid), mask, None
    if not points.size:  # Show where the host has what the sample lacks.
        host_points = planes.sample_points(_make_focus_mask(host.label, task)).astype(float)
        points = geometry.map_from_source(host_points) if host_points.size else points
        return planes.choose_focus(points, case.grid), mask, None
    labels, host_points = case.label[tuple(points)], geometry.map_to_source(points.astype(float))
    is_changed = _look_up_labels(host, host_points) != labels
    if donor and mix_step:
        pieces = mix_step.pieces if isinstance(mix_step, CarveMix) else ()
        candidates = []
        for matrix in [from_rows(piece.transform) for piece in pieces] or [from_rows(mix_step.transform)]:
            donor_points = matrix[:3, :3] @ host_points + matrix[:3, 3:]
            is_pasted = _look_up_labels(donor, donor_points) != task.options.background
            # A fitted lesion that replaces one of its class changes only the labels at its rim.
            is_replacing = any(piece.replaces for piece in pieces)
            candidates.append((is_pasted & (is_changed | is_replacing), matrix))
        is_pasted, matrix = max(candidates, key=lambda candidate: candidate[0].sum())
        if is_pasted.any():
            focus = planes.choose_focus(points[:, is_pasted], case.grid)
            host_point = geometry.map_to_source(_to_points(focus))
            return (
                focus,
                mask | task.mix.is_lesion(case.label) if task.mix else mask,
                matrix[:3, :3] @ host_point + matrix[:3, 3:],
            )
    if is_changed.mean() >= MIN_CHANGED_FRACTION or (mix_step and is_changed.any()):
        points = points[:, is_changed]
    return planes.choose_focus(points, case.grid), mask, None


def _look_up_labels(case: Case, points: Array) -> Array:
    indices = np.clip(np.rint(points).astype(int), 0, np.reshape(case.grid.shape, (3, 1)) - 1)
    return np.asarray(case.label[tuple(indices)])


def _list_layers(case: Case, source: CaseSource) -> list[_Layer]:
    layers, channel_index = [], 0
    for image_index, image in enumerate(case.images):
        band_count = image.band_count - image.has_alpha
        width = 3 if band_count == 3 else 1
        for start in range(0, band_count, width):
            indices = range(channel_index, channel_index + (0 if image.palette else width))
            is_ct = any(channel.modality == "ct" for channel in source.channels[indices.start : indices.stop])
            layers.append(_Layer(image_index, slice(start, start + width), indices, is_ct))
            channel_index = indices.stop
    return layers


def _select_layer(layers: Sequence[_Layer], channel_index: int) -> _Layer:
    return next((layer for layer in layers if channel_index in layer.channel_indices), layers[0])


def _describe_layer(layer: _Layer, volume: DisplayVolume, layer_count: int) -> str:
    notes = [f"channel {layer.channel_indices.start}"] if layer_count > 1 else []
    notes += (f"{name} window" for name, window in planes.CT_WINDOWS.items() if window == volume.window)
    return ", ".join(notes)


def _make_volume(case: Case, layer: _Layer, task: FigureTask) -> DisplayVolume:
    image, background = case.images[layer.image_index], task.options.background
    return planes.make_display_volume(case.grid, image, layer.bands, case.label, background, layer.is_ct)


def _list_views(grid: Grid, focus: Shape) -> list[PlaneView]:
    side = IMAGE_SIDE if 1 in grid.shape else PLANE_SIDE
    return planes.list_views(grid, focus, side / planes.compute_max_extent(grid))


def _plot_figure(
    role: str, note: str, volume: DisplayVolume, views: Sequence[PlaneView], task: FigureTask
) -> Figure:
    labels = [view.resample_label(volume.grid, volume.label, task.options.background) for view in views]
    class_ids = () if task.options.has_instances else task.class_ids
    outlines = [planes.plot_outlines(label, task.options.background, class_ids) for label in labels]
    images = [planes.plot_intensities(volume, view) for view in views]
    image, overlay = (
        planes.concatenate_images(parts, axis=1)[:, : -planes.GAP] for parts in (images, outlines)
    )
    encoded = _encode_webp(image, lossless=False), _encode_webp(overlay, lossless=True)
    return Figure(role, note, image.shape[1], image.shape[0], *encoded)


def _encode_webp(pixels: Array, lossless: bool) -> bytes:
    buffer = io.BytesIO()
    quality = 0 if lossless else WEBP_QUALITY  # For lossless compression, it is the effort.
    PIL.Image.fromarray(pixels).save(buffer, "WEBP", lossless=lossless, quality=quality, method=1)
    return buffer.getvalue()
