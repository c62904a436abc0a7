"""The mapping between `RenderingVersion` and the manifest keys that record it.

Each change to decoding or rendering added a key, whose absence selects the earlier behaviour:

    version   `reading`       `style`
    V1        basic_headers   (none)
    V2        (none)          keep_possible, round_at_curves, trim_background
    CURRENT   length_units    the same three, and rater_masks

Format 1 has no `reading`, so its migration adds `basic_headers`. Every release writes the same version in
both columns.
"""

from augctl.core.options import RenderingVersion
from augctl.output.schema import DecodeOptionsEntry, RenderOptionsEntry


def decode_reading_version(reading: DecodeOptionsEntry) -> RenderingVersion:
    if reading.basic_headers:
        return RenderingVersion.V1
    return RenderingVersion.CURRENT if reading.length_units else RenderingVersion.V2


def decode_style_version(style: RenderOptionsEntry) -> RenderingVersion:
    if not (style.keep_possible and style.round_at_curves and style.trim_background):
        return RenderingVersion.V1
    return RenderingVersion.V2 if style.rater_masks is None else RenderingVersion.CURRENT


def encode_reading_version(version: RenderingVersion) -> dict[str, object]:
    """Return the fields of `DecodeOptionsEntry` that record `version`."""
    return {"basic_headers": version == RenderingVersion.V1, "length_units": version > RenderingVersion.V2}


def encode_style_version(version: RenderingVersion) -> dict[str, object]:
    """Return the fields of `RenderOptionsEntry` that record `version`."""
    names = ("keep_possible", "round_at_curves", "trim_background")
    flags: dict[str, object] = dict.fromkeys(names, version > RenderingVersion.V1)
    if version <= RenderingVersion.V2:
        flags["rater_masks"] = None
    return flags
