"""Read and write MetaImage, and read NRRD, through SimpleITK."""

import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import SimpleITK as sitk

from augctl.core.grid import REVERSED_AFFINE_ORDER, Array, Grid, Regrid, to_affine_rows, to_triple
from augctl.io.formats import get_voxel_path, itk_fields, list_image_files, resolve_file_path, split_extension
from augctl.io.formats.base import (
    MAX_DEFLATE_RATIO,
    BufferedImageWriter,
    Destination,
    Header,
    ImageWriter,
    Segment,
    StoredImage,
    check_size,
    make_unsupported_error,
)
from augctl.io.formats.units import MM_UNITS, parse_axis_units, scale_grid
from augctl.resampling.geometry import Geometry

# Replay depends on these values.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # It maps ITK's world axes to NIfTI's, and is its own inverse.
COMPRESSION_PATTERN = re.compile(rb"(?im)^(CompressedData *= *True|encoding: *(gz|bz))")
DISTANCE_UNITS_KEY = "ITK_VoxelUnits"  # ITK's key for MetaImage's DistanceUnits, which is um, mm or cm.
GENERATED_KEY_PREFIXES = ("ITK_", "NRRD_")  # ITK's reader adds these metadata keys.
COMPRESSION_LEVEL = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class ItkHeader(Header):
    dimension_count: int
    is_compressed: bool
    metadata: itk_fields.Metadata
    time_spacing: float  # The spacing and the origin of the fourth axis.
    time_origin: float

    @override
    def create_writer(self, path: str, destination: Destination) -> ImageWriter:
        return BufferedImageWriter(self, lambda voxels: _write_image(self, voxels, path, destination))

    @override
    def with_grid(self, grid: Grid) -> Self:
        return replace(self, grid=grid, metadata=itk_fields.drop_keys(self.metadata, itk_fields.GRID_KEYS))

    @override
    def copy_grid_from(self, reference: Header) -> Self:
        return self.with_grid(reference.grid)

    @override
    def apply_regrid(self, regrid: Regrid) -> Self:
        return self.with_grid(self.grid.apply_regrid(regrid))

    @override
    def update_for_sample(self, geometry: Geometry, has_new_values: bool) -> Self:
        if not has_new_values:
            return self
        return replace(self, metadata=itk_fields.drop_keys(self.metadata, itk_fields.VALUE_RANGE_KEYS))

    @override
    def to_mask_header(self) -> Self:
        header = super().to_mask_header()
        if self.frame_count * self.band_count == 1:
            return header
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith("Segment")}
        return replace(header, dimension_count=min(self.dimension_count, 3), segments=(), metadata=metadata)

    @override
    def with_segments(self, segments: Sequence[Segment]) -> Self:
        metadata = itk_fields.with_segments(self.metadata, segments)
        return replace(self, segments=tuple(segments), metadata=metadata)

    @property
    def output_dimension_count(self) -> int:
        return max(self.dimension_count, 3 if self.grid.shape[0] > 1 else 2)

    @property
    def stored_grid(self) -> Grid:
        """The grid in the file's own length units."""
        return scale_grid(self.grid, self.mm_per_unit, MM_UNITS)

    def compute_itk_geometry(self) -> tuple[Array, Array, Array]:
        """Return the spacing, the origin and the direction matrix, in LPS and (x, y, z, t) order."""
        grid, axes = self.stored_grid, slice(self.output_dimension_count)
        direction = np.eye(4)
        direction[:3, :3] = LPS_TO_RAS[:3, :3] @ grid.compute_axis_directions()[:, ::-1]
        spacing = np.array([*grid.spacing[::-1], self.time_spacing])
        origin = np.array([*(LPS_TO_RAS @ grid.get_world_affine())[:3, 3], self.time_origin])
        return spacing[axes], origin[axes], direction[axes, axes] + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def check_header(path: Path) -> None:
    reader = _read_image_information(path)
    if reader.GetDimension() > 4:
        raise make_unsupported_error(f"{reader.GetDimension()} dimensions")
    names = list_image_files(path.parent, path.name)
    file_bytes = sum(resolve_file_path(path.parent, name).stat().st_size for name in names)
    shape = (*reader.GetSize(), reader.GetNumberOfComponents())
    check_size(shape, math.prod(shape), file_bytes * (MAX_DEFLATE_RATIO if _is_compressed(path) else 1))


def _is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(COMPRESSION_PATTERN.search(file.read(2**16)))


def read_header(path: Path) -> ItkHeader:
    reader = _read_image_information(path)
    dtype = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    return _build_header(path, reader, dtype, reader.GetNumberOfComponents())


def read_image(path: Path) -> StoredImage:
    image = sitk.ReadImage(str(path))
    voxels = sitk.GetArrayFromImage(image)
    header = _build_header(path, image, voxels.dtype, image.GetNumberOfComponentsPerPixel())
    return StoredImage(header, voxels.reshape(header.frame_count, *header.grid.shape, header.band_count))


def _read_image_information(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _build_header(
    path: Path, image: sitk.Image | sitk.ImageFileReader, dtype: np.dtype[Any], band_count: int
) -> ItkHeader:
    if dtype.kind not in "iuf":
        raise make_unsupported_error(f"{dtype} values")
    dimension_count = image.GetDimension()
    frame_count, *shape = (1, 1, *image.GetSize()[::-1])[-4:]
    spatial_axes = slice(min(dimension_count, 3))
    spacing = (*image.GetSpacing()[:3], 1.0)[:3]
    direction = np.reshape(image.GetDirection(), (dimension_count, -1))
    world = np.eye(4)
    world[spatial_axes, spatial_axes] = direction[spatial_axes, spatial_axes]
    world[:3, :3] *= spacing
    world[spatial_axes, 3] = image.GetOrigin()[spatial_axes]
    keys = [key for key in image.GetMetaDataKeys() if not key.startswith(GENERATED_KEY_PREFIXES)]
    metadata: dict[str, str] = {key: image.GetMetaData(key) for key in keys}
    segments = itk_fields.parse_segments(metadata, band_count * frame_count)
    units = [image.GetMetaData(DISTANCE_UNITS_KEY)] if image.HasMetaDataKey(DISTANCE_UNITS_KEY) else []
    affine = to_affine_rows(LPS_TO_RAS @ world[:, REVERSED_AFFINE_ORDER])
    # ITK moves the sign of a negative spacing into the direction only when it decodes the voxels.
    return ItkHeader(
        grid=Grid(to_triple(shape), to_triple(map(abs, spacing[::-1])), True, affine),
        dtype=dtype,
        frame_count=frame_count,
        band_count=band_count,
        class_names={segment.value: segment.name for segment in segments},
        segments=segments,
        dimension_count=dimension_count,
        is_compressed=_is_compressed(path),
        metadata=metadata,
        time_spacing=abs(image.GetSpacing()[3]) if dimension_count > 3 else 1.0,
        time_origin=image.GetOrigin()[3] if dimension_count > 3 else 0.0,
        mm_per_unit=parse_axis_units(units),
    )


def _write_image(header: ItkHeader, voxels: Array, path: str, destination: Destination) -> None:
    is_vector = header.band_count > 1
    voxels = voxels.reshape(voxels.shape[4 - header.output_dimension_count : 5 if is_vector else 4])
    image = sitk.GetImageFromArray(voxels, isVector=is_vector)
    spacing, origin, direction = header.compute_itk_geometry()
    image.SetDirection(direction.ravel().tolist())
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(origin.tolist())
    for key, value in itk_fields.update_extents(header.metadata, header.stored_grid).items():
        image.SetMetaData(key, value)
    if header.mm_per_unit != MM_UNITS:
        image.SetMetaData(DISTANCE_UNITS_KEY, "um" if header.mm_per_unit < MM_UNITS else "cm")
    voxel_file = get_voxel_path(path)
    # ITK writes only to filesystem paths, and only with lower-case extensions.
    with tempfile.TemporaryDirectory() as directory:
        stem, extension = split_extension(Path(path).name)
        temporary_path = Path(directory, stem + extension.lower())
        use_compression = header.is_compressed and not voxel_file
        sitk.WriteImage(image, str(temporary_path), use_compression, COMPRESSION_LEVEL)
        destination.create(path).write(temporary_path.read_bytes())
        if voxel_file:
            destination.create(voxel_file).write(Path(directory, Path(voxel_file).name).read_bytes())
