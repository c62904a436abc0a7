"""Plot one sample as a tile: its planes to scale, with class outlines, the warp grid and the mix mask."""

import io
from copy import replace
from typing import NamedTuple

import numpy as np
import PIL.Image
from msgspec import Struct

from augctl.core.cache import DEFAULT_LIMITS, PAIR_LIMITS, Caches
from augctl.core.case import LABEL, Case, Chunk
from augctl.core.errors import UsageError
from augctl.core.grid import Array, Shape
from augctl.core.statistics import ChannelStats, ImageStats
from augctl.ops.patch import MIX_MASK_NAME
from augctl.output.sample import Sample
from augctl.output.write import WriteTask
from augctl.pipeline.render import Rendering
from augctl.resampling.geometry import Geometry
from augctl.visualization import planes
from augctl.visualization.planes import DisplayVolume, PlaneView

TILE_SIDE = 256  # pixels along the longest extent of a case
GRID_LINE_COUNT = 8
GRID_COLOUR = (90, 170, 255)
MIX_MASK_COLOUR = (255, 255, 255)


class TileTask(Struct, frozen=True):
    write_task: WriteTask  # with exactly one sample
    channel_index: int
    class_ids: tuple[int, ...]  # all classes of the dataset; their order determines their colours

    @property
    def sample(self) -> Sample:
        return self.write_task.samples[0]


class _TileVolume(NamedTuple):
    """A volume, with the overlays that only a sample has."""

    volume: DisplayVolume
    mix_mask: Array | None = None
    geometry: Geometry | None = None


def plot_tile(task: TileTask, caches: Caches) -> bytes:
    """Return the tile as a PNG. For a mix it shows the host, the donor, the result and close-ups."""
    sample, options = task.sample, task.write_task.options
    limits = PAIR_LIMITS if len(sample.sources) > 1 else DEFAULT_LIMITS
    host, *donors = (task.write_task.sources[name].to_source(caches, limits) for name in sample.sources)
    rendering = task.write_task.render_sample(replace(sample, mix_mask_path=MIX_MASK_NAME), caches)
    channels = _select_channels(host.stats, task.channel_index)
    host_volume = _make_volume(rendering.host, channels, options.background)
    result = _render_volume(rendering, channels, options.background)
    # A healthy host has no label to choose a CT window by. Other windows must be equal for a whole row.
    window = result.volume.window if _is_ct(channels) else host_volume.window
    host_volume = replace(host_volume, window=window)
    result = result._replace(volume=replace(result.volume, window=window))
    label, grid = result.volume.label, result.volume.grid
    focus_mask = label != options.background
    if result.mix_mask is not None and result.mix_mask[focus_mask].any():
        focus_mask &= result.mix_mask > 0
    if result.mix_mask is not None and donors and options.mix:
        # Focus on the pasted lesion rather than on the host's own classes.
        pasted_mask = focus_mask & options.mix.is_lesion(label)
        focus_mask = pasted_mask if pasted_mask.any() else focus_mask
    focus = planes.choose_focus(planes.sample_points(focus_mask), grid)
    views = [(result, focus)]
    if donors and options.mix:
        donor_channels = _select_channels(donors[0].stats, task.channel_index)
        donor = _make_volume(donors[0].load_case(), donor_channels, options.background)
        donor_focus = planes.choose_focus(
            planes.sample_points(options.mix.is_lesion(donor.label)), donor.grid
        )
        host_point = rendering.geometry.map_to_source(np.array(focus, float)[:, None])[:, 0]
        host_focus = planes.round_to_index(host_point, host_volume.grid)
        views = [(_TileVolume(host_volume), host_focus), (_TileVolume(donor), donor_focus), *views]
    scale = TILE_SIDE / planes.compute_max_extent(host_volume.grid)
    rows = [_plot_planes(volume, view_focus, scale, task) for volume, view_focus in views]
    if donors:
        rows = [planes.concatenate_images(rows, axis=int(host_volume.grid.shape[0] == 1))]
        rows.append(_plot_close_ups(result, focus_mask, focus, task))
    buffer = io.BytesIO()
    PIL.Image.fromarray(planes.concatenate_images(rows, axis=0)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _select_channels(stats: ImageStats, channel_index: int) -> list[ChannelStats]:
    """Return the channels in the group of `channel_index`, such as all bands of a colour image."""
    if channel_index >= len(stats.channels):
        raise UsageError(
            f"`channel`: index {channel_index} is out of range; expected 0 to {len(stats.channels) - 1}"
        )
    group_id = stats.channels[channel_index].group_id
    return [channel for channel in stats.channels if channel.group_id == group_id]


def _is_ct(channels: list[ChannelStats]) -> bool:
    return channels[0].modality == "ct"


def _make_volume(case: Case, channels: list[ChannelStats], background: int) -> DisplayVolume:
    image, bands = (
        case.images[channels[0].image_index],
        slice(channels[0].band_index, channels[-1].band_index + 1),
    )
    return planes.make_display_volume(case.grid, image, bands, case.label, background, _is_ct(channels))


def _render_volume(rendering: Rendering, channels: list[ChannelStats], background: int) -> _TileVolume:
    image_index = channels[0].image_index
    arrays = Chunk.concatenate_chunks(
        chunk._replace(images=[chunk.images[image_index]]) for chunk in rendering.chunks
    )
    label, mix_mask = arrays.labels[LABEL][..., 0], arrays.masks.get(MIX_MASK_NAME)
    label = np.rint(label).astype(np.uint8) if rendering.has_soft_label else label
    image = replace(rendering.host.images[image_index], voxels=arrays.images[0])
    case = Case(rendering.grid, (image,), {LABEL: label})
    volume = _make_volume(case, [replace(channel, image_index=0) for channel in channels], background)
    return _TileVolume(volume, None if mix_mask is None else mix_mask[..., 0], rendering.geometry)


def _plot_planes(tile: _TileVolume, focus: Shape, scale: float, task: TileTask) -> Array:
    """Plot all planes through `focus` side by side, at up to `scale` pixels per unit of spacing."""
    grid = tile.volume.grid
    views = planes.list_views(grid, focus, min(scale, 1.5 * TILE_SIDE / planes.compute_max_extent(grid)))
    return planes.concatenate_images([_plot_with_overlays(tile, view, task) for view in views], axis=1)


def _plot_close_ups(tile: _TileVolume, lesion_mask: Array, focus: Shape, task: TileTask) -> Array:
    """Plot a plane without overlays, then the lesion at `focus` enlarged, without and with them."""
    grid = tile.volume.grid
    close_up = planes.make_close_up(grid, lesion_mask, focus, TILE_SIDE)
    full_view = close_up._replace(
        box=((0, 0, 0), grid.shape), scale=TILE_SIDE / planes.compute_max_extent(grid)
    )
    images = [planes.plot_intensities(tile.volume, view) for view in (full_view, close_up)]
    images.append(_plot_with_overlays(tile._replace(geometry=None), close_up, task))
    return planes.concatenate_images(images, axis=1)


def _plot_with_overlays(tile: _TileVolume, view: PlaneView, task: TileTask) -> Array:
    """Return the RGB pixels of `view`, with the warp grid, the class outlines and the mix mask."""
    grid, pixels = tile.volume.grid, planes.plot_intensities(tile.volume, view)
    if tile.geometry and not tile.geometry.is_exact:
        points = np.array(np.broadcast_arrays(*view.compute_coordinates(grid)))
        is_grid_line = _find_grid_lines(tile.geometry, points, [axis for axis, _ in view.plane])
        pixels[is_grid_line] = 0.7 * pixels[is_grid_line] + 0.3 * np.array(GRID_COLOUR)
    background = task.write_task.options.background
    label = view.resample_label(grid, tile.volume.label, background)
    outlines = planes.plot_outlines(label, background, task.class_ids)
    opacity = outlines[..., 3:] / 255
    pixels[...] = (1 - opacity) * pixels + opacity * outlines[..., :3]
    if tile.mix_mask is not None:
        mix_mask = view.resample_label(grid, tile.mix_mask, 0)
        is_dash = np.indices(label.shape).sum(axis=0) % 6 < 3
        pixels[planes.find_boundaries(mix_mask) & (mix_mask > 0) & is_dash] = MIX_MASK_COLOUR
    return pixels


def _find_grid_lines(geometry: Geometry, points: Array, axes: list[int]) -> Array:
    """Return the mask of the pixels that `geometry` maps onto the lines of a square grid in the source.

    `points` are the output indices of the pixels, shaped (3, row, column), in the plane of `axes`.
    """
    source_grid, plot_size = geometry.source, points.shape[:0:-1]
    coarse_points = points[:, ::4, ::4]
    source_points = geometry.map_to_source(coarse_points.reshape(3, -1)).reshape(coarse_points.shape)
    line_spacing = planes.compute_max_extent(source_grid) / GRID_LINE_COUNT
    is_line = np.zeros(points.shape[1:], bool)
    # Use the two source axes that vary most within the plane.
    for axis in np.argsort(np.linalg.norm(geometry.affine[:3, axes], axis=1) * source_grid.spacing)[1:]:
        coarse_indices = PIL.Image.fromarray(source_points[axis].astype(np.float32))
        indices = np.asarray(coarse_indices.resize(plot_size, PIL.Image.Resampling.BILINEAR))
        cells = np.floor((indices + 0.5) * source_grid.spacing[axis] / line_spacing)
        is_line[1:] |= cells[1:] != cells[:-1]
        is_line[:, 1:] |= cells[:, 1:] != cells[:, :-1]
    return is_line
