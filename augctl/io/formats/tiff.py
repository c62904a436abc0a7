"""TIFF 2D images and stacks, with the axes of ImageJ and OME."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import tifffile

from augctl.core.errors import UnreadableError
from augctl.core.grid import Array, Grid, Shape, Vector, to_triple
from augctl.io.formats.base import (
    BufferedImageWriter,
    Destination,
    Header,
    ImageWriter,
    StoredImage,
    check_size,
    is_placeholder,
    make_contiguous,
    make_placeholder,
    make_unsupported_error,
)
from augctl.io.formats.tiff_fields import TiffFields, compute_spacing, read_fields

AXIS_ORDER = "CZYXS"  # tifffile's codes for the axes of `StoredImage.voxels`: frames, z, y, x and bands.
MAX_COMPRESSION_RATIO = 2**16  # This exceeds the ratio of any TIFF codec.
UNCOMPRESSED = 1
ORIENTATION_TAG = 274

# Replay depends on these values.
# A further image with under this fraction of the first one's voxels is a thumbnail. The value is a judgement
# that separates a preview from a second acquisition.
MAX_THUMBNAIL_FRACTION = 1 / 4
COMPRESSION_LEVEL = 1
# More bytes of voxels than this may overflow the 32-bit offsets of a classic TIFF, even when compressed.
MAX_CLASSIC_BYTES = 2**32 - 2**26


@dataclass(frozen=True, eq=False, kw_only=True)
class TiffHeader(Header):
    axes: str  # The file's axes, as codes from `AXIS_ORDER`.
    channels_are_bands: bool  # This is true of a multichannel time series, whose frames are time points.
    fields: TiffFields
    write_options: dict[str, Any]  # Keyword arguments for `tifffile.imwrite`.

    @override
    def create_writer(self, path: str, destination: Destination) -> ImageWriter:
        return BufferedImageWriter(self, lambda voxels: _write_image(self, voxels, path, destination))

    @override
    def with_grid(self, grid: Grid) -> Self:
        fields = self.fields if self.grid.is_metric else self.fields.with_mm_units()
        # A plain TIFF has no tag for the slice spacing. OME has one, but supports no 64-bit integers.
        if fields.flavour == "plain" and grid.shape[0] > 1 and self.dtype.name not in ("int64", "uint64"):
            fields = TiffFields("ome").with_mm_units()
        return replace(self, grid=grid, fields=fields)

    @override
    def drop_pixel_size(self) -> Self:
        return replace(self, fields=self.fields.drop_pixel_size())

    @override
    def convert_pages_to_channels(self, voxels: Array, shape: Shape) -> StoredImage | None:
        if self.frame_count > 1 or self.band_count > 1 or self.axes != "ZYX":
            return None
        grid = Grid(shape, self.grid.spacing, self.grid.is_metric)
        for axes, channels in (("CYX", voxels[0]), ("YXC", np.moveaxis(voxels[0], 2, 0))):
            if channels.shape[1:3] == shape[1:]:
                header = replace(self, grid=grid, frame_count=len(channels), axes=axes)
                return StoredImage(header, make_contiguous(channels[:, None]))
        return None


def check_header(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        ratio = 1 if page.compression == UNCOMPRESSED else MAX_COMPRESSION_RATIO
        check_size(series.shape, series.size * page.bitspersample // 8, path.stat().st_size * ratio)


def read_header(path: Path) -> Header:
    return _read_file(path, header_only=True).header


def read_image(path: Path) -> StoredImage:
    return _read_file(path, header_only=False)


def _read_file(path: Path, header_only: bool) -> StoredImage:
    with tifffile.TiffFile(path) as file:
        # A stack that was appended page by page has one series per page. OME would declare it as one series.
        is_stack = has_series_per_page(file) and not file.is_ome
        if not is_stack:
            _check_single_image(file)
        voxels, axes = read_series(file, is_stack, header_only)
        image = build_image(file.pages.first, voxels, axes, *compute_spacing(*read_fields(file)))
        if not is_stack and _has_further_pages(file):
            return StoredImage(replace(image.header, has_further_images=True), image.voxels)
        return image


def _has_further_pages(file: Any) -> bool:
    """Return whether a page outside the first series is too large for a thumbnail of one of its pages.

    ImageJ and OME metadata may omit such a page, so that it belongs to no series.
    """
    series, first = file.series[0], file.pages.first
    if len(file.pages) <= series.size // first.size:
        return False
    min_area = MAX_THUMBNAIL_FRACTION * first.imagewidth * first.imagelength
    pages = (page.aspage() for page in file.pages)
    pyramid_shapes = {level.keyframe.shape for level in series.levels[1:]}
    page_count = sum(
        page.imagewidth * page.imagelength >= min_area and not page.is_reduced
        for page in pages
        if page.shape not in pyramid_shapes
    )
    return bool(page_count > max(1, series.size // first.size))


def has_series_per_page(file: Any) -> bool:
    """Return whether `file` has several series, each with the shape and data type of its first page."""
    page = file.pages.first
    layouts = {(series.shape, series.dtype) for series in file.series}
    return len(file.series) > 1 and layouts == {(page.shape, page.dtype)}


def _check_single_image(file: Any) -> None:
    image_count = sum(series.size >= MAX_THUMBNAIL_FRACTION * file.series[0].size for series in file.series)
    if image_count > 1:
        raise UnreadableError(
            f"it contains {image_count} separate images, expected 1; save each as a file of its own or, if"
            " they are slices, save them as one stack"
        )


def read_series(file: Any, is_stack: bool, header_only: bool) -> tuple[Array, str]:
    """Return the voxels and axis codes of the first series or, if `is_stack`, of all series along z."""
    first = file.series[0]
    if not is_stack:
        return make_placeholder(first.shape, first.dtype) if header_only else first.asarray(), first.axes
    if header_only:
        return make_placeholder((len(file.series), *first.shape), first.dtype), "Z" + first.axes
    return np.stack([series.asarray() for series in file.series]), "Z" + first.axes


def build_image(
    page: Any, voxels: Array, file_axes: str, fields: TiffFields, spacing: Vector, is_metric: bool
) -> StoredImage:
    """Reorder `voxels` from `file_axes` to `AXIS_ORDER`, and build their header from the first `page`."""
    write_options = {
        "photometric": "rgb" if page.photometric == tifffile.PHOTOMETRIC.YCBCR else page.photometric,
        "colormap": page.colormap,
        "compression": None if page.compression == UNCOMPRESSED else "zlib",
        "extrasamples": page.extrasamples or None,
    }
    has_palette = page.photometric == tifffile.PHOTOMETRIC.PALETTE
    if voxels.dtype.kind not in "biuf":
        raise make_unsupported_error(f"{voxels.dtype} values")
    is_time_series = "T" in file_axes
    axes = _resolve_axes(file_axes.replace("C", "S").replace("T", "C") if is_time_series else file_axes)
    voxels = voxels.transpose([axes.index(code) for code in AXIS_ORDER if code in axes])
    voxels = np.expand_dims(voxels, _find_missing_axes(axes))
    dtype = np.dtype({"?": np.uint8, "e": np.float32}.get(voxels.dtype.char, voxels.dtype))
    header = TiffHeader(
        grid=Grid(to_triple(voxels.shape[1:4]), spacing, is_metric),
        dtype=dtype,
        frame_count=len(voxels),
        is_time_series=is_time_series,
        band_count=voxels.shape[-1],
        has_alpha=any(page.extrasamples),
        max_value=1 if voxels.dtype == bool else None,
        palette=(write_options["colormap"].T >> 8).astype(np.uint8).tobytes() if has_palette else None,
        orientation=int(page.tags.valueof(ORIENTATION_TAG, 1)),
        axes=axes,
        channels_are_bands=is_time_series and "C" in file_axes,
        fields=fields,
        write_options=write_options,
    )
    if is_placeholder(voxels):
        return StoredImage.from_header(header)
    return StoredImage(header, np.ascontiguousarray(voxels, dtype))


def _resolve_axes(axes: str) -> str:
    """Interpret an axis of unknown meaning as z, or as channels if there already is a z axis."""
    for code in axes:
        if code not in AXIS_ORDER:
            axes = axes.replace(code, "C" if "Z" in axes else "Z", 1)
    if len({*axes}) < len(axes):
        raise make_unsupported_error(f"{len(axes)} dimensions")
    return axes


def _find_missing_axes(axes: str) -> tuple[int, ...]:
    return tuple(index for index, code in enumerate(AXIS_ORDER) if code not in axes)


def _write_image(header: TiffHeader, voxels: Array, path: str, destination: Destination) -> None:
    axes = header.axes
    if "Z" not in axes and header.grid.shape[0] > 1:
        axes = "CZ" + axes[1:] if header.is_time_series else "Z" + axes
    if header.band_count == 1:
        axes = axes.replace("S", "")
    elif "S" not in axes:
        axes += "S"
    squeezed_axes = [code for code in AXIS_ORDER if code in axes]
    voxels = voxels.squeeze(_find_missing_axes(axes))
    voxels = voxels.transpose([squeezed_axes.index(code) for code in axes])
    if header.is_time_series:
        axes = axes.replace("C", "T")
    if header.channels_are_bands:
        axes = axes.replace("S", "C")

    channel_count = voxels.shape[axes.index("C")] if "C" in axes else 1
    options, metadata = header.fields.build_write_options(header.grid.spacing, channel_count)
    options |= header.write_options
    is_inverted = options["photometric"] == tifffile.PHOTOMETRIC.MINISWHITE
    if header.band_count == 1 and not header.palette and not is_inverted:
        options |= {"photometric": "minisblack", "colormap": None, "extrasamples": None}
    if "S" in axes:
        options["planarconfig"] = "contig" if axes.endswith("S") else "separate"
    if voxels.nbytes > MAX_CLASSIC_BYTES:  # ImageJ cannot read BigTIFF, but reads large uncompressed stacks.
        options |= {"compression": None, "truncate": True} if options["imagej"] else {"bigtiff": True}
    if options["compression"]:
        options["compressionargs"] = {"level": COMPRESSION_LEVEL}
    if header.orientation != 1:
        options["extratags"] = [(ORIENTATION_TAG, "H", 1, header.orientation, False)]
    buffer = io.BytesIO()
    stored_voxels = voxels.astype(bool) if header.max_value == 1 else voxels
    tifffile.imwrite(buffer, stored_voxels, metadata={"axes": axes} | metadata, maxworkers=1, **options)
    destination.create(path).write(buffer.getvalue())
