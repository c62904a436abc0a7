"""NRRD. SimpleITK reads it. This module writes it, because ITK would reorder its axes and drop its units."""

import dataclasses
import itertools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

import numpy as np

from augctl.core.grid import Array
from augctl.io.formats import get_voxel_path, itk, itk_fields
from augctl.io.formats.base import BufferedImageWriter, Destination, Header, ImageWriter, StoredImage
from augctl.io.formats.deflate import BlockWriter
from augctl.io.formats.itk import LPS_TO_RAS, ItkHeader
from augctl.io.formats.units import MM_UNITS, parse_axis_units
from augctl.resampling.geometry import Geometry

FIELD_PATTERN = re.compile(r"([A-Za-z ]+): +(.*)")
QUOTED_PATTERN = re.compile(r'"([^"]*)"')

# Replay depends on these values.
COPIED_FIELDS = ("space units", "measurement frame", "content", "sample units")
COPIED_PER_AXIS_FIELDS = ("kinds", "labels", "centerings", "centers")
DOMAIN_KINDS = ("domain", "space", "time", "???", "none")  # An axis of any other kind is the band axis.
# For each space that ITK converts to LPS, the signs that it applies to x, y and z.
SIGNS_TO_LPS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1)),
}
TYPE_NAMES = {"float32": "float", "float64": "double"}  # Integer types have the same names as in NumPy.
BLOCK_BYTES = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class NrrdHeader(ItkHeader):
    source_fields: dict[str, str]  # The header fields of the file that was read, by lower-case name.

    @override
    def create_writer(self, path: str, destination: Destination) -> ImageWriter:
        return BufferedImageWriter(self, lambda voxels: _write_image(self, voxels, path, destination))

    @override
    def update_for_sample(self, geometry: Geometry, has_new_values: bool) -> Self:
        header = super().update_for_sample(geometry, has_new_values)
        if not self.has_gradients:
            return header
        # The gradients are in the coordinates of NRRD's measurement frame.
        entries = re.findall(r"[^(), ]+", self.source_fields.get("measurement frame", "1,0,0 0,1,0 0,0,1"))
        to_lps = np.diag(self._signs_to_lps[:3]) @ np.array(entries, float).reshape(3, 3).T
        to_grid_axes = np.linalg.inv(geometry.source.compute_axis_directions()) @ LPS_TO_RAS[:3, :3] @ to_lps
        rotation = np.linalg.inv(to_grid_axes) @ geometry.nearest_rotation @ to_grid_axes
        return replace(header, metadata=itk_fields.rotate_gradients(header.metadata, rotation))

    @property
    @override
    def has_gradients(self) -> bool:
        return any(map(itk_fields.GRADIENT_KEYS.fullmatch, self.metadata))

    @property
    def _signs_to_lps(self) -> tuple[int, ...]:
        return (*SIGNS_TO_LPS.get(self.source_fields.get("space", "").lower(), (1, 1, 1)), 1)

    @property
    def band_axis(self) -> int | None:
        """The index of the band axis in the file's axis order, or None if there is no such axis."""
        kinds = self.source_fields.get("kinds", "").lower().split()
        axis = next((index for index, kind in enumerate(kinds) if kind not in DOMAIN_KINDS), None)
        if self.band_count > 1:
            return axis or 0
        return axis if axis is not None and self.source_fields["sizes"].split()[axis] == "1" else None

    @property
    def length_units(self) -> list[str]:
        """The unit of each world axis from `space units`, or else of each file axis from `units`."""
        fields = self.source_fields
        if "space directions" in fields:
            return QUOTED_PATTERN.findall(fields.get("space units", ""))
        units = QUOTED_PATTERN.findall(fields.get("units", "")) if "spacings" in fields else []
        return [unit for axis, unit in enumerate(units) if axis != self.band_axis]

    def to_bytes(self, sizes: tuple[int, ...], voxel_file: str | None) -> bytes:
        """Serialize the header. `sizes` lists the axis lengths, with the fastest axis first."""
        source = self.source_fields
        spacing, origin, direction = self.compute_itk_geometry()

        def format_per_axis(values: Iterable[object], band_axis_value: str) -> str:
            entries = list(map(str, values))
            if self.band_axis is not None:
                entries.insert(self.band_axis, band_axis_value)
            return " ".join(entries)

        def format_vector(vector: Array) -> str:
            return f"({','.join(map(repr, (vector * self._signs_to_lps[: len(vector)] + 0.0).tolist()))})"

        fields = {"type": TYPE_NAMES.get(self.dtype.name, self.dtype.name), "dimension": str(len(sizes))}
        is_axis_aligned = np.array_equal(direction, np.eye(len(origin)))
        has_space = "space directions" in source or origin.any() or not is_axis_aligned
        if has_space and "space" in source:
            fields["space"] = source["space"]
        elif has_space:
            fields["space dimension"] = str(len(origin))
        fields["sizes"] = " ".join(map(str, sizes))
        has_same_axes = source["dimension"] == fields["dimension"]
        if has_space:
            fields["space directions"] = format_per_axis(map(format_vector, (direction * spacing).T), "none")
            fields["space origin"] = format_vector(origin)
            if self.mm_per_unit != MM_UNITS:  # NRRD does not allow `units` together with `space directions`.
                units = self.length_units
                fields["space units"] = " ".join(f'"{unit}"' for unit in (units + units)[: len(origin)])
        elif "spacings" in source or (spacing != 1).any():
            fields["spacings"] = format_per_axis(spacing.tolist(), "nan")
            if has_same_axes and "units" in source:
                fields["units"] = source["units"]
        if not has_same_axes:
            fields["kinds"] = format_per_axis(["domain"] * len(origin), "list")
        copied_keys = COPIED_FIELDS + COPIED_PER_AXIS_FIELDS if has_same_axes else COPIED_FIELDS
        fields |= {key: source[key] for key in copied_keys if key in source}
        fields["endian"] = sys.byteorder
        fields["encoding"] = "gzip" if self.is_compressed and not voxel_file else "raw"
        if voxel_file:
            fields["data file"] = voxel_file
        metadata = itk_fields.update_extents(self.metadata, self.stored_grid)
        text = "".join(f"{key}: {value}\n" for key, value in fields.items())
        text += "".join(f"{_escape_text(key)}:={_escape_text(value)}\n" for key, value in metadata.items())
        return f"NRRD0005\n{text}\n".encode(errors="surrogateescape")


def _escape_text(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


check_header = itk.check_header


def read_header(path: Path) -> NrrdHeader:
    return _add_nrrd_fields(path, itk.read_header(path))


def read_image(path: Path) -> StoredImage:
    image = itk.read_image(path)
    return StoredImage(_add_nrrd_fields(path, image.header), image.voxels)


def _add_nrrd_fields(path: Path, itk_header: Header) -> NrrdHeader:
    """Extend `itk_header` with the fields of `path` that ITK does not report."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        matches = [FIELD_PATTERN.fullmatch(line.strip()) for line in itertools.takewhile(str.strip, file)]
    source_fields = {match[1].lower(): match[2] for match in matches if match}
    attributes = {field.name: getattr(itk_header, field.name) for field in dataclasses.fields(itk_header)}
    header = NrrdHeader(**attributes, source_fields=source_fields)
    return replace(header, mm_per_unit=parse_axis_units(header.length_units))


def _write_image(header: NrrdHeader, voxels: Array, path: str, destination: Destination) -> None:
    voxels = voxels.reshape(voxels.shape[4 - header.output_dimension_count :])
    # NRRD lists the fastest axis first, and NumPy lists it last.
    voxels = voxels[..., 0] if header.band_axis is None else np.moveaxis(voxels, -1, -1 - header.band_axis)
    sink, voxel_file = destination.create(path), get_voxel_path(path)
    sink.write(header.to_bytes(voxels.shape[::-1], voxel_file and Path(voxel_file).name))
    if voxel_file:
        sink = destination.create(voxel_file)
    stream = BlockWriter(sink, destination.caches, header.is_compressed and not voxel_file)
    values, block_length = voxels.reshape(-1), BLOCK_BYTES // voxels.itemsize
    for start in range(0, len(values), block_length):
        stream.write(stream.encode_array(values[start : start + block_length], header.dtype))
    stream.close()
