"""Conform the files of a case to one grid and one orientation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from augctl.core.errors import ChannelGridError, DataError, ExifOrientationError, GridMismatchError
from augctl.core.grid import (
    REVERSED_AFFINE_ORDER,
    Array,
    Grid,
    Regrid,
    Vector,
    list_box_corners,
    to_affine_rows,
    to_triple,
)
from augctl.core.options import DecodeOptions
from augctl.core.orientation import parse_orientation
from augctl.io.formats.base import Header, StoredImage, is_placeholder, make_contiguous
from augctl.io.formats.units import scale_grid
from augctl.resampling.geometry import Geometry, apply_affine
from augctl.resampling.layer import Layer
from augctl.resampling.resample import create_resampler


class ExifTransform(NamedTuple):
    """The flips, followed by a transposition, that display an image with a given EXIF orientation."""

    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False


# Replay depends on these values.
# Two grids share a lattice if their corner voxels are closer than this, in voxels. The value is a judgement
# that separates the rounding of header fields, as small as 1e-7, from a true shift such as half a voxel.
MAX_LATTICE_ERROR = 0.1
# Two size ratios that agree to this many decimals indicate resizing, not cropping. The value is a judgement.
SIZE_RATIO_DECIMALS = 1
ASPECT_RATIO_DECIMALS = 9  # This removes the floating-point error of dividing two spacings.
EXIF_TRANSFORMS = {
    1: ExifTransform(),
    2: ExifTransform(flip_x=True),
    3: ExifTransform(flip_x=True, flip_y=True),
    4: ExifTransform(flip_y=True),
    5: ExifTransform(transpose=True),
    6: ExifTransform(flip_y=True, transpose=True),
    7: ExifTransform(flip_x=True, flip_y=True, transpose=True),
    8: ExifTransform(flip_x=True, transpose=True),
}
RESAMPLED_CHANNEL_REPAIR = "channels on another grid were resampled onto the label's"


def conform_image(
    image: StoredImage, reference: Header, reference_path: Path, may_resample: bool
) -> tuple[StoredImage, str]:
    """Return `image` on the grid of `reference`, and the repair that this needed, or "" for none."""
    reference = _match_units(reference, image.header)
    grid, target = image.header.grid, reference.grid
    index_map = find_exact_index_map(grid, target)
    if index_map is not None and np.array_equal(index_map, np.eye(4)):
        return image, ""
    if index_map is not None:
        repair = "files stored in another axis order were reordered to match their image"
    elif may_resample and grid.affine and target.affine:
        index_map = np.linalg.inv(grid.get_world_affine()) @ target.get_world_affine()
        repair = RESAMPLED_CHANNEL_REPAIR
    else:
        raise ChannelGridError(
            f"its grid is {_format_grid(grid)}, but {reference_path} has {_format_grid(target)}"
        )
    return _resample_image(image, reference, index_map), repair


def conform_label(
    label: StoredImage, reference: Header, reference_path: Path, options: DecodeOptions, orientation: str = ""
) -> tuple[StoredImage, str]:
    """Conform class ids as `conform_image` does. They are never interpolated, but may be padded with 0."""
    if orientation:
        return _reorient_label(label, reference, reference_path, options, orientation)
    reference = _match_units(reference, label.header)
    grid, target = label.header.grid, reference.grid
    if find_exact_index_map(grid, target) is not None:
        return conform_image(label, reference, reference_path, may_resample=False)
    if grid.shape == target.shape and options.trust_label_grid:
        return StoredImage(
            label.header.copy_grid_from(reference), label.voxels
        ), "labels were given their image's grid"
    index_map = None if grid.shape == target.shape else _find_lattice_map(grid, target)
    if index_map is not None and _is_cropped(label.header, target, index_map):
        padded = _resample_image(label, reference, index_map, is_label=True)
        if np.count_nonzero(padded.voxels) == np.count_nonzero(label.voxels):
            return padded, "cropped labels were padded to their image"
    if options.label_resampling == "header" and grid.affine and target.affine:
        index_map = np.linalg.inv(grid.get_world_affine()) @ target.get_world_affine()
        return _resample_image(
            label, reference, index_map, is_label=True
        ), "labels were resampled onto their image's grid"
    if options.label_resampling == "resize" and grid.shape != target.shape:
        scales = np.divide(grid.shape, target.shape)
        index_map = np.diag([*scales, 1])
        index_map[:3, 3] = (scales - 1) / 2
        return _resample_image(
            label, reference, index_map, is_label=True
        ), "labels were resized to their image"
    raise GridMismatchError(
        f"its grid is {_format_grid(grid)}, but {reference_path} has {_format_grid(target)}"
    )


def _reorient_label(
    label: StoredImage, reference: Header, reference_path: Path, options: DecodeOptions, orientation: str
) -> tuple[StoredImage, str]:
    """Mirror or transpose `label`, after any exact reordering or padding, and give it the image's grid."""
    with suppress(GridMismatchError):
        label, _ = conform_label(label, reference, reference_path, DecodeOptions())
    parsed = parse_orientation(orientation)
    if parsed is None:
        raise DataError(f"the label orientation '{orientation}' is invalid")
    voxels = np.ascontiguousarray(parsed.apply(label.voxels[0, ..., 0]))
    header = label.header.apply_regrid(Regrid(to_triple(voxels.shape)))
    label = StoredImage(header, voxels[None, ..., None])
    if voxels.shape == reference.grid.shape:
        label = StoredImage(header.copy_grid_from(_match_units(reference, header)), label.voxels)
    elif options.label_resampling == "resize":
        label, _ = conform_label(label, reference, reference_path, options)
    else:
        raise DataError(
            f'with label_orientation = "{orientation}" its size is {header.grid},'
            f" but {reference_path} has {reference.grid}"
        )
    return label, "labels were reoriented as the description specifies"


def _match_units(reference: Header, header: Header) -> Header:
    """Return `reference` in the units of `header`, if both store the same lattice under different units.

    ITK ignores these units, so a mask that it derives from an image has the image's lengths but not its unit.
    """
    grid = scale_grid(reference.grid, reference.mm_per_unit, header.mm_per_unit)
    if grid == reference.grid or _find_lattice_map(header.grid, grid) is None:
        return reference
    return replace(reference.with_grid(grid), mm_per_unit=header.mm_per_unit)


def _is_cropped(header: Header, target: Grid, index_map: Array) -> bool:
    """Return whether a label on the lattice of `target` is a crop of it.

    A label with the origin of its image may instead have been resized, or have lost its affine.
    """
    if header.segments or (index_map[:3, 3].any() and _has_nondefault_affine(header.grid)):
        return True
    size_ratios = [
        round(length / target_length, SIZE_RATIO_DECIMALS)
        for length, target_length in zip(header.grid.shape, target.shape, strict=True)
        if length != target_length
    ]
    return _has_nondefault_affine(header.grid) and len(set(size_ratios)) == len(size_ratios)


def _has_nondefault_affine(grid: Grid) -> bool:
    return not np.array_equal(np.abs(grid.get_world_affine()[:, REVERSED_AFFINE_ORDER]), np.eye(4))


def find_exact_index_map(grid: Grid, target: Grid) -> Array | None:
    """Return the 4 x 4 map from indices of `target` to those of `grid`, if both have the same voxels."""
    if grid.affine is None or target.affine is None or grid.affine == target.affine:
        return np.eye(4) if grid.shape == target.shape else None
    index_map = _find_lattice_map(grid, target)
    if index_map is None:
        return None
    mapped = apply_affine(index_map, list_box_corners((0, 0, 0), [length - 1 for length in target.shape]))
    has_same_extent = not mapped.min(axis=1).any() and tuple(mapped.max(axis=1) + 1) == grid.shape
    return index_map if has_same_extent else None


def _find_lattice_map(grid: Grid, target: Grid) -> Array | None:
    """Return the map from indices of `target` to those of `grid`, if both lie on one unbounded lattice."""
    if grid.affine is None or target.affine is None:
        return None
    index_map = np.linalg.inv(grid.get_world_affine()) @ target.get_world_affine()
    integer_map = np.rint(index_map) + 0.0
    corner_indices = list_box_corners((0, 0, 0), [length - 1 for length in target.shape])
    error = np.abs(apply_affine(index_map, corner_indices) - apply_affine(integer_map, corner_indices)).max()
    is_signed_permutation = np.abs(integer_map[:3, :3]).sum() == 3
    return integer_map if is_signed_permutation and error < MAX_LATTICE_ERROR else None


def choose_exif_mode(
    images: Sequence[Header], label: Header | None, options: DecodeOptions, can_keep_tags: bool
) -> str:
    """Return "shown" if a case's files align with their EXIF orientation applied, or "stored" if without.

    Return "" if all files have the same orientation and OUT can keep it.
    """
    headers = [*images, label] if label else images
    orientations = {header.orientation for header in headers}
    if len(orientations) == 1:
        return options.exif or ("" if can_keep_tags or orientations == {1} else "shown")
    consistent_modes = [
        mode
        for mode in ("shown", "stored")
        if len({_compute_orientation_regrid(header, mode).shape[1:] for header in headers}) == 1
    ]
    if exif_mode := consistent_modes[0] if len(consistent_modes) == 1 else options.exif:
        return exif_mode
    raise make_exif_mode_error(orientations)


def make_exif_mode_error(orientations: Iterable[int]) -> DataError:
    return ExifOrientationError(
        "the files of its case have different EXIF or TIFF orientations"
        f" ({', '.join(map(str, sorted(orientations)))}), so image and label may align as shown or as stored"
    )


def _compute_orientation_regrid(header: Header, exif_mode: str) -> Regrid:
    shape, (_, y_spacing, x_spacing) = header.grid.shape, header.grid.spacing
    if exif_mode == "shown" and EXIF_TRANSFORMS[header.orientation].transpose:
        return Regrid((shape[0], shape[2], shape[1]), (1.0, x_spacing / y_spacing, y_spacing / x_spacing))
    return Regrid(shape)


def orient_header(header: Header, exif_mode: str) -> Header:
    """Return the header that `orient_image` would."""
    if not exif_mode or header.orientation == 1:
        return header
    return replace(header.apply_regrid(_compute_orientation_regrid(header, exif_mode)), orientation=1)


def orient_image(image: StoredImage, exif_mode: str) -> StoredImage:
    """Apply the orientation of `image` if `exif_mode` is "shown", and reset it unless `exif_mode` is ""."""
    voxels = image.voxels
    if exif_mode == "shown" and image.header.orientation != 1:
        flip_x, flip_y, transpose = EXIF_TRANSFORMS[image.header.orientation]
        voxels = voxels[:, :, :: -1 if flip_y else 1, :: -1 if flip_x else 1]
        voxels = make_contiguous(voxels.swapaxes(2, 3) if transpose else voxels)
    return StoredImage(orient_header(image.header, exif_mode), voxels)


def choose_case_grid(image_grid: Grid, label_grid: Grid | None, spacing: Vector | None) -> Grid:
    """Return `image_grid` with `spacing` or, if it has no spacing at all, with the label's aspect ratio."""
    if spacing:
        return with_spacing(image_grid, spacing)
    has_default_spacing = not image_grid.is_metric and image_grid.spacing == (1, 1, 1)
    if label_grid and has_default_spacing and label_grid.shape == image_grid.shape:
        return Grid(image_grid.shape, compute_relative_spacing(label_grid))
    return image_grid


def compute_relative_spacing(grid: Grid) -> Vector:
    """Return the (z, y, x) spacing in multiples of that along x, with 1 for an axis of length 1."""
    return to_triple(
        round(step / grid.spacing[2], ASPECT_RATIO_DECIMALS) if length > 1 else 1.0
        for step, length in zip(grid.spacing, grid.shape, strict=True)
    )


def with_spacing(grid: Grid, spacing: Vector) -> Grid:
    """Return `grid` with `spacing` in mm, and with the same origin and axis directions."""
    world = grid.get_world_affine()
    world[:3, :3] = grid.compute_axis_directions() * spacing
    return Grid(grid.shape, spacing, True, grid.affine and to_affine_rows(world))


def _resample_image(
    image: StoredImage, reference: Header, index_map: Array, is_label: bool = False
) -> StoredImage:
    """Resample onto the grid of `reference`. An image is filled with its minimum, and a label with 0."""
    header = image.header.copy_grid_from(reference)
    if is_placeholder(image.voxels):
        return StoredImage.from_header(header)
    geometry = Geometry(image.header.grid, Regrid(reference.grid.shape), index_map)
    layers = []
    for frame in image.voxels:
        finite = frame[np.isfinite(frame)]
        min_value, max_value = (finite.min(), finite.max()) if finite.size else (0, 0)
        fill = np.full(frame.shape[-1], 0 if is_label else min_value, frame.dtype)
        value_range = float(min_value), float(max_value)
        layers.append(
            Layer(frame, fill, "nearest" if is_label else "linear", value_range, finite.size == frame.size)
        )
    resampler = create_resampler(geometry, layers, ("fill", "fill", "fill"))
    frames = resampler.resample_chunk(0, reference.grid.shape[0])
    return StoredImage(header, np.stack(frames))


def _format_grid(grid: Grid) -> str:
    if grid.affine is None:
        return str(grid)
    origin = ", ".join(f"{row[3]:.6g}" for row in grid.affine)
    axes = "; ".join(
        " ".join(f"{value + 0:.3g}" for value in column) for column in grid.get_world_affine()[:3, 2::-1].T
    )
    return f"{grid} from ({origin}) along ({axes})"
