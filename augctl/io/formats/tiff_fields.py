"""The metadata of a TIFF: its voxel size, and the ImageJ and OME fields that remain valid for a sample."""

import math
from copy import replace
from dataclasses import dataclass, field
from typing import Any, Literal

import tifffile

from augctl.core.grid import Vector, to_triple
from augctl.io.formats.units import parse_length_unit

type TiffFlavour = Literal["imagej", "ome", "plain"]

# Replay depends on these values.
# The frame interval, the display mode of channels, and the calibration from stored to real values.
IMAGEJ_COPIED_KEYS = ("finterval", "fps", "tunit", "mode", "cf", "c0", "c1", "c2", "c3", "c4", "vunit")
OME_COPIED_KEYS = ("TimeIncrement", "TimeIncrementUnit")
NO_UNIT, CENTIMETRE = 1, 3  # Values of the ResolutionUnit tag.


@dataclass(frozen=True)
class TiffFields:
    flavour: TiffFlavour
    resolution: tuple[float, float] = (1.0, 1.0)  # The x and y tags, written unless they give the pixel size.
    resolution_unit: int = NO_UNIT
    units: tuple[str, str, str] = ("", "", "")  # The units of z, y and x, as the file spells them.
    # The length of each of `units` in the unit of the grid, or 0 for an axis whose size is unspecified.
    unit_lengths: Vector = (0.0, 0.0, 0.0)
    copied_metadata: dict[str, Any] = field(default_factory=dict)
    channel_names: tuple[str, ...] = ()

    def drop_pixel_size(self) -> TiffFields:
        return TiffFields(
            self.flavour, copied_metadata=self.copied_metadata, channel_names=self.channel_names
        )

    def with_mm_units(self) -> TiffFields:
        """Return the fields for a grid whose spacing is in mm."""
        if self.flavour == "plain":
            return replace(self, resolution_unit=CENTIMETRE, unit_lengths=(0.0, 10.0, 10.0))
        return replace(self, units=("mm", "mm", "mm"), unit_lengths=(1.0, 1.0, 1.0))

    def build_write_options(
        self, spacing: Vector, channel_count: int
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return keyword arguments for `tifffile.imwrite`, and separately its `metadata` argument."""
        sizes = [length and step / length for step, length in zip(spacing, self.unit_lengths, strict=True)]
        z_size, y_size, x_size = sizes
        metadata, resolution = dict(self.copied_metadata), self.resolution
        if self.flavour == "ome":
            for axis, size, unit in zip("ZYX", sizes, self.units, strict=True):
                if size:
                    metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
            if len(self.channel_names) == channel_count:
                metadata["Channel"] = {"Name": list(self.channel_names)}
            metadata["UUID"] = "00000000-0000-0000-0000-000000000000"  # tifffile would generate a new one.
        elif x_size:
            resolution = (1 / x_size, 1 / y_size)
        if self.flavour == "imagej":
            z_unit, y_unit, x_unit = self.units
            if x_unit:
                metadata["unit"] = x_unit
            metadata |= {key: unit for key, unit in (("yunit", y_unit), ("zunit", z_unit)) if unit != x_unit}
            if z_size:
                metadata["spacing"] = z_size
            metadata = {key: _escape_non_ascii(value) for key, value in metadata.items()}
        options = {"resolution": resolution, "resolutionunit": self.resolution_unit}
        return options | {"imagej": self.flavour == "imagej", "ome": self.flavour == "ome"}, metadata


def _escape_non_ascii(value: Any) -> Any:
    """Escape a string as Java does, which ImageJ expects because the text of a TIFF must be ASCII."""
    if not isinstance(value, str):
        return value
    return "".join(character if character.isascii() else f"\\u{ord(character):04X}" for character in value)


def read_fields(file: Any) -> tuple[TiffFields, list[Any]]:
    """Return the fields of `file`, and its unvalidated (z, y, x) voxel sizes in its own units."""
    page = file.pages.first
    x_resolution, y_resolution = page.resolution
    flavour: TiffFlavour = "imagej" if file.is_imagej else "ome" if file.is_ome else "plain"
    fields = TiffFields(flavour, page.resolution, page.resolutionunit)
    sizes: list[Any] = [0, 1 / y_resolution, 1 / x_resolution] if x_resolution and y_resolution else [0, 0, 0]
    if flavour == "imagej":
        metadata = file.imagej_metadata
        x_unit = str(metadata.get("unit", ""))
        units = to_triple(str(metadata.get(key, x_unit)) for key in ("zunit", "yunit", "unit"))
        sizes[0] = metadata.get("spacing", 1.0 if parse_length_unit(x_unit) else 0)
        copied_metadata = {key: metadata[key] for key in IMAGEJ_COPIED_KEYS if key in metadata}
        fields = replace(fields, units=units, copied_metadata=copied_metadata)
    elif flavour == "ome":
        metadata = _as_list(tifffile.xml2dict(file.ome_metadata)["OME"]["Image"])[0]["Pixels"]
        sizes = [metadata.get(f"PhysicalSize{axis}", 0) for axis in "ZYX"]
        channels = _as_list(metadata.get("Channel", []))
        fields = TiffFields(
            flavour,
            units=to_triple(metadata.get(f"PhysicalSize{axis}Unit", "µm") for axis in "ZYX"),
            copied_metadata={key: metadata[key] for key in OME_COPIED_KEYS if key in metadata},
            channel_names=tuple(str(channel["Name"]) for channel in channels if "Name" in channel),
        )
    return fields, sizes


def compute_spacing(fields: TiffFields, raw_sizes: list[Any]) -> tuple[TiffFields, Vector, bool]:
    """Return `fields` with its `unit_lengths`, the (z, y, x) spacing, and whether the spacing is in mm.

    A spacing that is not in mm is in multiples of the pixel width. An axis without a size has that of x.
    """
    sizes: list[float] = [abs(size) if _is_finite_number(size) else 0.0 for size in raw_sizes]
    x_size, x_unit = sizes[2], fields.units[2]
    is_metric = parse_length_unit(x_unit) is not None
    if not x_size or (not is_metric and {*sizes} <= {0, 1}):  # A size of 1 without a unit is a default.
        return fields, (1.0, 1.0, 1.0), False
    x_unit_length = parse_length_unit(x_unit) or 1 / x_size
    unit_lengths = to_triple(
        (size and (x_unit_length if unit == x_unit else is_metric and parse_length_unit(unit))) or 0.0
        for size, unit in zip(sizes, fields.units, strict=True)
    )
    steps = [
        size * length or x_size * x_unit_length for size, length in zip(sizes, unit_lengths, strict=True)
    ]
    spacing = to_triple(step if is_metric else step / steps[2] for step in steps)
    return replace(fields, unit_lengths=unit_lengths), spacing, is_metric


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
