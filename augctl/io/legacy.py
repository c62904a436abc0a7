"""Decode files as releases 0.1.0 and 0.2.0 did. Only the replay of their manifests runs this code.

Replay depends on every rule and value here. The format modules are imported on first use, because their
libraries load slowly.
"""

import io
from copy import replace
from pathlib import Path

import numpy as np

from augctl.core.errors import DataError
from augctl.core.grid import Array, Grid, expand_box, find_bounding_box, to_slices, to_triple
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.core.options import DecodeOptions, RenderingVersion
from augctl.io import formats, labels
from augctl.io.antialiasing import BINARY_FOREGROUND_VALUES
from augctl.io.formats.base import Header, StoredImage
from augctl.io.formats.units import MM_UNITS
from augctl.io.label_encoding import DecodedLabel

V1_TIFF_UNITS = ("mm", "cm", "nm", "um", "µm", "\\u00B5m", "micron")

# A label is tested for anti-aliasing only if it has a larger value. Up to index 3, a palette has too few
# levels for it, and up to 127, 8-bit values are too dark to include a foreground of 255.
MAX_UNTESTED_PALETTE_INDEX, MAX_UNTESTED_VALUE = 3, 127
JPEG_THRESHOLD = 128  # The middle of the 8-bit range.
# Intensities are fractions of the foreground value.
MAX_OVERSHOOT = 0.3  # Cubic resizing overshoots at an edge, below 0 and above the foreground value.
MIN_INTERMEDIATE, MAX_INTERMEDIATE = 0.1, 0.9  # An intensity strictly between these is intermediate.
MIN_INTERMEDIATE_LEVELS = 3  # Fewer distinct values below the foreground value are classes.
MAX_INTERMEDIATE_FRACTION = 0.4  # The limit on intermediate voxels, as a fraction of all voxels.
MIN_BINARY_FRACTION = 0.4  # More than this fraction of all voxels is exactly 0 or the foreground value.
MIN_FOREGROUND_RATIO = 4  # The foreground's voxel count, as a multiple of the median count of a level.
EDGE_RADIUS = 4  # A smoothed edge spans both intensities below within this many voxels.
EDGE_LOW, EDGE_HIGH = 0.25, 0.4
MIN_EDGE_CONTRAST = 0.1  # A 3 x 3 x 3 neighbourhood with a smaller range of intensities is constant.
MAX_OFF_EDGE_FRACTION = 0.1  # The limit on the fraction of intermediate voxels that lie on no edge.


def read_image(path: Path, version: RenderingVersion) -> StoredImage:
    """Read `path` as `version` did: NRRD and MetaImage lengths are mm, and 0.1.0 ignores the orientation."""
    is_v1 = version == RenderingVersion.V1
    if is_v1 and (read_v1_image := _V1_READERS.get(formats.get_format(path.name).name)):
        formats.check_header(path)
        with formats.open_reader(path):
            image = read_v1_image(path)
    else:
        image = formats.read_raw_image(path, header_only=False)
    header = replace(image.header, mm_per_unit=MM_UNITS)
    if is_v1 or header.orientation not in formats.EXIF_ORIENTATIONS:
        header = replace(header, orientation=1)
    return StoredImage(header, image.voxels)


def _read_nrrd_v1(path: Path) -> StoredImage:
    """Read an NRRD file without its own fields, so that ITK also writes it."""
    from augctl.io.formats import itk

    return itk.read_image(path)


def _read_png_v1(path: Path) -> StoredImage:
    """Read a PNG with square pixels and all of its ancillary chunks, and an animation as its first frame."""
    from augctl.io.formats import png

    data = path.read_bytes()
    chunks = tuple(png.read_chunks(io.BytesIO(data), verify_pixels=True))
    header = png.build_header(data, chunks)
    copied_chunks = tuple(chunk for chunk in chunks if chunk[0] not in png.UNCOPIED_CHUNK_TYPES)
    header = replace(header, grid=Grid(header.grid.shape), chunks=copied_chunks)
    return png.decode_pixels(data, header)


def _read_tiff_v1(path: Path) -> StoredImage:
    """Read a TIFF with time as an axis of unknown meaning, and ignore further images unless they stack."""
    import tifffile

    from augctl.io.formats import tiff, tiff_fields

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        voxels, axes = tiff.read_series(file, tiff.has_series_per_page(file), header_only=False)
        axes = axes.replace("T", "Q")  # Q is tifffile's code for an unknown axis.
        fields, sizes = tiff_fields.read_fields(file)
        # Apply the unit of x to every axis, if it is in `V1_TIFF_UNITS`, and drop all other metadata.
        unit, x_size = fields.units[2], sizes[2]
        fields = tiff_fields.TiffFields(fields.flavour, page.resolution, page.resolutionunit)
        if unit not in V1_TIFF_UNITS or not x_size:
            return tiff.build_image(page, voxels, axes, fields, (1.0, 1.0, 1.0), False)
        fields, sizes = replace(fields, units=(unit, unit, unit)), [size or x_size for size in sizes]
        return tiff.build_image(page, voxels, axes, *tiff_fields.compute_spacing(fields, sizes))


_V1_READERS = {"NRRD": _read_nrrd_v1, "PNG": _read_png_v1, "TIFF": _read_tiff_v1}


def decode_label(image: StoredImage, options: DecodeOptions) -> DecodedLabel:
    """Convert the first frame of `image` to class ids, and detect anti-aliasing in this file alone."""
    header, voxels = image.header, image.voxels[0]
    if header.is_lossy and options.threshold is None:
        # A JPEG that was not black and white stopped the run, so no manifest has one.
        classes = np.where(voxels.max(axis=-1) >= JPEG_THRESHOLD, np.uint8(255), np.uint8(0))
        label = DecodedLabel(classes, replace(header, is_lossy=False))
        return labels.normalize_foreground_value(label, options)
    if options.threshold is not None and _needs_threshold(labels.convert_to_greyscale(image), options):
        return labels.threshold_mask(image, options.threshold, options.foreground_value)
    try:
        label = (
            _decode_colours(voxels, header)
            if header.band_count > 1
            else labels.decode_scalars(voxels, header)
        )
    except DataError:
        if (mask := _decode_antialiased_mask(image)) is None:
            raise
        return mask
    max_untested_value = MAX_UNTESTED_PALETTE_INDEX if header.palette else MAX_UNTESTED_VALUE
    may_be_antialiased = options.structure_class_ids is not None and label.classes.max() > max_untested_value
    if may_be_antialiased and (mask := _decode_antialiased_mask(image)):
        return mask
    if options.by_colour:
        label = labels.map_indices_to_colours(label)
    return labels.normalize_foreground_value(label, options)


def _decode_colours(voxels: Array, header: Header) -> DecodedLabel:
    classes = labels.merge_colour_bands(voxels, header)
    if header.has_alpha and np.ptp(classes) == 0 and np.ptp(voxels[..., -1]) > 0:
        classes = voxels[..., -1]
    return labels.attach_stored_pixels(classes, voxels, header)


def _decode_antialiased_mask(image: StoredImage) -> DecodedLabel | None:
    """Threshold `image` at the midpoint if it is an anti-aliased binary mask, and otherwise return None."""
    foreground_value = _detect_antialiased_foreground(labels.convert_to_greyscale(image))
    if foreground_value is None:
        return None
    threshold = 0.5 if foreground_value == 1 else (foreground_value + 1) / 2
    return labels.threshold_mask(image, threshold, foreground_value)


def _needs_threshold(grey: Array, options: DecodeOptions) -> bool:
    """Return whether `options.threshold` applies. It never does to a binary mask, of any bit depth."""
    max_value = grey.max()
    is_binary = max_value in (0, *BINARY_FOREGROUND_VALUES) and not ((grey != 0) & (grey != max_value)).any()
    # A dataset of anti-aliased masks may also have a label file of small class ids, all below the threshold.
    return not is_binary and (options.foreground_value is not None or max_value >= (options.threshold or 0))


def _detect_antialiased_foreground(values: Array) -> int | None:
    """Return the foreground value if `values`, shaped (z, y, x), is an anti-aliased binary mask."""
    min_value, max_value = float(values.min()), float(values.max())
    candidates = (
        value
        for value in BINARY_FOREGROUND_VALUES
        if MAX_INTERMEDIATE * value <= max_value <= (1 + MAX_OVERSHOOT) * value
    )
    foreground = next(candidates, None)
    if foreground is None or not -MAX_OVERSHOOT * foreground <= min_value <= MIN_INTERMEDIATE * foreground:
        return None
    if not ((values != 0) & (values != foreground)).any():
        return None
    box = find_bounding_box(values > MIN_INTERMEDIATE * foreground)
    assert box
    shape = to_triple(values.shape)
    crop = values[to_slices(expand_box(box, [EDGE_RADIUS] * 3, shape))] / np.float32(foreground)
    is_intermediate = (crop > MIN_INTERMEDIATE) & (crop < MAX_INTERMEDIATE)
    intermediate_count = np.count_nonzero(is_intermediate)
    levels, level_counts = np.unique(crop[(crop > MIN_INTERMEDIATE) & (crop < 1)], return_counts=True)
    if len(levels) < MIN_INTERMEDIATE_LEVELS or intermediate_count > MAX_INTERMEDIATE_FRACTION * values.size:
        return None
    has_most_levels = len(levels) > foreground / 2
    if has_most_levels and np.count_nonzero(crop >= 1) < MIN_FOREGROUND_RATIO * np.median(level_counts):
        return None  # All values are about equally frequent, so they are the ids of small instances.
    with SCIPY_IMPORT_LOCK:
        from scipy import ndimage

    # An anti-aliased voxel lies on an edge between background and foreground, and in no constant region.
    window = [2 * EDGE_RADIUS + 1 if length > 1 else 1 for length in shape]
    is_on_edge = ndimage.minimum_filter(crop, window) < EDGE_LOW
    is_on_edge &= ndimage.maximum_filter(crop, window) > EDGE_HIGH
    is_constant = ndimage.maximum_filter(crop, 3) - ndimage.minimum_filter(crop, 3) < MIN_EDGE_CONTRAST
    off_edge_count = np.count_nonzero(is_intermediate & (is_constant | ~is_on_edge))
    if off_edge_count > MAX_OFF_EDGE_FRACTION * intermediate_count:
        return None
    # The dark background of an image is noisy, whereas most of a mask has exactly one of its two values.
    binary_count = np.count_nonzero(values == 0) + np.count_nonzero(values == foreground)
    return foreground if binary_count > MIN_BINARY_FRACTION * values.size else None
