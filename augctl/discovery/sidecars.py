"""JSON sidecars of images: the spacing that they specify, and the fields that stay valid for a sample."""

import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from augctl.core.errors import DataError
from augctl.core.grid import Regrid, Vector, reverse_axes, to_triple
from augctl.core.grouping import group_by_key
from augctl.discovery.model import CaseFiles
from augctl.io import formats
from augctl.io.formats.units import parse_length_unit
from augctl.io.text import read_json
from augctl.resampling.geometry import Geometry

JSON_EXTENSION = ".json"
EXTENSIONS = (JSON_EXTENSION, ".bval", ".bvec")
FIRST_CHANNEL_SUFFIX = "_0000"
BIDS_AXES = "kji"  # in (z, y, x) order
DIRECTION_KEYS = ("PhaseEncodingDirection", "SliceEncodingDirection", "PhaseEncodingAxis")
# Non-standard keys are recognised by name, in lower case and without punctuation. Grid keys are invalid after
# a change of grid, and coordinate keys in any sample.
GRID_KEY_PATTERN = re.compile(
    r"(image|voxel|pixel)?(spacing|size|shape|dims?|dimensions|width|height|resolution|origin|affine|direction)"
    r"|pixdim|slicethickness|spacingbetweenslices|imagepositionpatient|chunktransformation.*|reconmatrixpe"
)
COORDINATE_KEY_PATTERN = re.compile(
    r"shapes|points|polygons?|contours?|annotations|(bounding|b)?box(es)?|centroids?|imagedata|.*coordinates"
    r"|inplanephaseencodingdirectiondicom"
)
# These BIDS keys refer to other files, and are valid only for the original.
REFERENCE_KEY_PATTERN = re.compile(
    r"(Raw)?Sources|BasedOn|SpatialReference|AnatomicalImage|IntendedFor|B0Field(Identifier|Source)"
)
type Fields = dict[str, Any]


def list_stems(path: str) -> list[str]:
    """Return the stems that a sidecar of `path` may have. nnU-Net's omits a TIFF's channel suffix."""
    stem = formats.split_extension(path)[0]
    return [stem, stem.removesuffix(FIRST_CHANNEL_SUFFIX)]


def find_json_sidecars(path: str, files: Container[str]) -> list[str]:
    """Return the JSON sidecars of `path` that are in `files`."""
    return [stem + JSON_EXTENSION for stem in list_stems(path) if stem + JSON_EXTENSION in files]


def list_image_sidecars(case: CaseFiles, image_index: int) -> tuple[str, ...]:
    """Return the JSON sidecars that apply to one image file of `case`, the nearest last."""
    templates = {stem + JSON_EXTENSION for stem in list_stems(case.templates[image_index])}
    return tuple(source for source, template in case.sidecars if template in templates)


def group_for_original(case: CaseFiles) -> dict[str, tuple[str, ...]]:
    """Return the input paths of each of an original's sidecars, by the sidecar's path in OUT.

    Inherited JSON files are merged into the original's own sidecar. If they were copied, the samples would
    inherit every key that was dropped from their sidecars.
    """
    own_paths = {
        template_stem + JSON_EXTENSION: source_stem + JSON_EXTENSION
        for paths in zip(case.input_paths, case.templates, strict=True)
        for source_stem, template_stem in zip(*map(list_stems, paths), strict=True)
    }
    groups = group_by_key(case.sidecars, lambda pair: own_paths.get(pair[1], pair[0]))
    return {path: tuple(dict(pairs)) for path, pairs in groups.items()}


def read_fields(root: Path, paths: Iterable[str]) -> Fields:
    """Merge the JSON objects at `paths`, later ones taking precedence. Other content is ignored."""
    fields: Fields = {}
    for path in paths:
        with suppress(DataError):
            fields |= content if isinstance(content := read_json(root / path), dict) else {}
    return fields


def can_specify_spacing(image: str) -> bool:
    """Return whether a sidecar sets the spacing of `image`, whose format need not have one."""
    return formats.get_format(formats.get_output_path(image)).name in ("TIFF", "PNG")


def format_spacing_fields(image: str, geometry: Geometry) -> tuple[str, Fields]:
    """Return the path and the fields of a sidecar from which `read_spacing` reads that of `geometry`."""
    if _is_nnunet_tiff(image):
        return list_stems(image)[1] + JSON_EXTENSION, {"spacing": list(geometry.spacing)}
    sizes = reverse_axes(geometry.spacing)[: 3 if geometry.shape[0] > 1 else 2]
    return list_stems(image)[0] + JSON_EXTENSION, {"PixelSize": sizes, "PixelSizeUnits": "mm"}


def read_spacing(root: Path, image: str, paths: Sequence[str]) -> Vector | None:
    """Return the (z, y, x) spacing in mm from the sidecars `paths` of a TIFF or a 2D `image`.

    The spacing is nnU-Net's `spacing` or BIDS's `PixelSize`. The result is None if there is neither.
    """
    if not paths or not can_specify_spacing(image):
        return None
    fields = read_fields(root, paths)
    if "spacing" in fields and _is_nnunet_tiff(image):
        key, allowed_counts, expected = "spacing", {3}, "three lengths above 0, for z, y and x"
    elif "PixelSize" in fields and _get_mm_per_unit("PixelSize", fields, image):
        key, allowed_counts, expected = "PixelSize", {2, 3}, "two or three lengths above 0, for x, y and z"
    else:
        return None
    sizes = fields[key]
    is_valid = isinstance(sizes, list) and len(sizes) in allowed_counts
    if not is_valid or not all(isinstance(size, int | float) and 0 < size < 1e99 for size in sizes):
        raise DataError(f"{root / paths[-1]}: expected {key} to be {expected}, found {sizes!r}; correct it")
    if key == "PixelSize":
        sizes = [*sizes, sizes[0]][2::-1]
    return to_triple(size * _get_mm_per_unit(key, fields, image) for size in sizes)


def _get_mm_per_unit(key: str, fields: Fields, image: str) -> float:
    """Return the unit of the field `spacing` or `PixelSize` in mm, or 0 if it is unknown."""
    if key == "spacing":
        return float(_is_nnunet_tiff(image))
    return parse_length_unit(str(fields.get("PixelSizeUnits"))) or 0


def _is_nnunet_tiff(image: str) -> bool:
    return formats.get_format(image).name == "TIFF" and len({*list_stems(image)}) > 1


def transform_fields(fields: Fields, image: str, geometry: Geometry, is_sample: bool) -> Fields:
    """Return `fields` updated for a case that is rendered with `geometry`.

    `image` is the path of the host's first image. `is_sample` is False for an original.
    """
    is_regridded = geometry.regrid != Regrid(geometry.source.shape)
    updated: Fields = {}
    for key, value in fields.items():
        normalized_key = re.sub(r"[\W_]", "", key.lower())
        if is_sample and REFERENCE_KEY_PATTERN.fullmatch(key):
            continue
        if key in ("spacing", "PixelSize") and (sizes := _convert_spacing(key, fields, image, geometry)):
            updated[key] = sizes
        elif key in DIRECTION_KEYS and is_sample:
            if direction := _transform_direction(str(value), geometry):
                updated[key] = direction
        elif key == "SliceTiming":
            slice_axis = BIDS_AXES.find(str(fields.get("SliceEncodingDirection", "k"))[:1])
            if geometry.has_same_slices(max(slice_axis, 0)):
                updated[key] = value
        elif not (is_regridded and GRID_KEY_PATTERN.fullmatch(normalized_key)) and not (
            is_sample and COORDINATE_KEY_PATTERN.fullmatch(normalized_key)
        ):
            updated[key] = value
    return updated


def get_required_fields(fields: Fields, path: str, sample_paths: Sequence[str], geometry: Geometry) -> Fields:
    """Return the fields that `transform_fields` may drop, but that BIDS requires at `path`."""
    required: Fields = {}
    name = path.rpartition("/")[2]
    if "_space-" in name and "SpatialReference" in fields:  # A sample is aligned to no other image.
        for file in sample_paths:
            if list_stems(file)[0] + JSON_EXTENSION == path:
                required["SpatialReference"] = "bids::" + re.sub(r"^(?:.*/)?(?=sub-[^/]*/)", "", file)
    if "_res-" in name and "Resolution" in fields:
        required["Resolution"] = str(geometry.source.apply_regrid(geometry.regrid))
    return required


def _convert_spacing(key: str, fields: Fields, image: str, geometry: Geometry) -> list[float] | None:
    """Return the sample's spacing in the axis order and unit of `key`, or None if the unit is unknown."""
    old_sizes, mm_per_unit = fields[key], _get_mm_per_unit(key, fields, image)
    new_sizes = list(geometry.spacing) if key == "spacing" else reverse_axes(geometry.spacing)
    if not (mm_per_unit and geometry.source.is_metric and isinstance(old_sizes, list)):
        return None
    return [float(f"{size / mm_per_unit:.15g}") for size in new_sizes[: len(old_sizes)]]


def _transform_direction(direction: str, geometry: Geometry) -> str | None:
    """Map a BIDS direction such as `j-` to the sample's axes. Return None if it becomes oblique."""
    match = re.fullmatch(f"([{BIDS_AXES}])(-?)", direction)
    if not match or not (output_axis := geometry.find_output_axis(BIDS_AXES.index(match[1]))):
        return None
    axis, is_reversed = output_axis
    return BIDS_AXES[axis] + ("-" if is_reversed != bool(match[2]) else "")
