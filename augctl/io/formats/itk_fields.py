"""The key-value metadata of NRRD and MetaImage: 3D Slicer's segments, and other grid-dependent fields."""

import re
from collections.abc import Sequence

import numpy as np

from augctl.core.grid import REVERSED_AFFINE_ORDER, Array, Grid
from augctl.io.formats.base import Segment

type Metadata = dict[str, str]

# Replay depends on these values.
SEGMENT_KEYS = re.compile(r"(Segment\d+)_(?:LabelValue|Name)")
EXTENT_OFFSET_KEY = "Segmentation_ReferenceImageExtentOffset"
CONVERSION_PARAMETERS_KEY = "Segmentation_ConversionParameters"
REFERENCE_GEOMETRY_PATTERN = re.compile(r"(?<=Reference image geometry\|)[^|]*")
GRADIENT_KEYS = re.compile(r"DWMRI_gradient_\d+")
# When ITK converts a NIfTI or DICOM file, it copies that file's header fields to the metadata.
GRID_KEYS = re.compile(
    r"(pix)?dim\[\d\]|dim_info|slice_(start|end|code|duration)|srow_.|qoffset_.|quatern_.|[qs]to_xyz|qfac"
    r"|0028\|00(08|10|11|30|34)|0020\|(0032|0037|1041)|0018\|(0050|0088|1164)"
)
VALUE_RANGE_KEYS = re.compile(r"gl(min|max)|0028\|010[67]|Element(Min|Max)")


def _list_segment_prefixes(metadata: Metadata) -> list[str]:
    """Return the key prefixes "Segment0", "Segment1" and so on, in numeric order."""
    prefixes = {match[1] for key in metadata if (match := SEGMENT_KEYS.fullmatch(key))}
    return sorted(prefixes, key=lambda prefix: (len(prefix), prefix))


def parse_segments(metadata: Metadata, layer_count: int) -> tuple[Segment, ...]:
    """Return the segments. Before Slicer 4.11, each had a layer of its own and no Layer field."""
    return tuple(
        Segment(
            metadata.get(f"{prefix}_Name", prefix),
            int(metadata.get(f"{prefix}_Layer", index if layer_count > 1 else 0)),
            int(metadata.get(f"{prefix}_LabelValue", 1)),
        )
        for index, prefix in enumerate(_list_segment_prefixes(metadata))
    )


def with_segments(metadata: Metadata, segments: Sequence[Segment]) -> Metadata:
    """Return `metadata` with `segments`, which start with its own segments; those keep their other fields."""
    metadata, prefixes = dict(metadata), _list_segment_prefixes(metadata)
    next_id = 1 + max((int(prefix.removeprefix("Segment")) for prefix in prefixes), default=-1)
    for index, segment in enumerate(segments):
        prefix = prefixes[index] if index < len(prefixes) else f"Segment{next_id + index - len(prefixes)}"
        metadata |= {
            f"{prefix}_ID": metadata.get(f"{prefix}_ID", f"{prefix}_{segment.name}"),
            f"{prefix}_Name": segment.name,
            f"{prefix}_Layer": str(segment.layer),
            f"{prefix}_LabelValue": str(segment.value),
        }
    return metadata


def update_extents(metadata: Metadata, grid: Grid) -> Metadata:
    """Set Slicer's extents and reference geometry to `grid`.

    Slicer clips a segment to its extent, and old versions clip a whole layer to that of its first segment.
    So every extent covers the entire grid.
    """
    extent = [str(bound) for length in grid.shape[::-1] for bound in (0, length - 1)]
    prefixes = _list_segment_prefixes(metadata)
    metadata = metadata | {f"{prefix}_Extent": " ".join(extent) for prefix in prefixes}
    if EXTENT_OFFSET_KEY in metadata:
        metadata[EXTENT_OFFSET_KEY] = "0 0 0"
    if CONVERSION_PARAMETERS_KEY in metadata:
        affine = grid.get_world_affine()[:, REVERSED_AFFINE_ORDER] + 0.0
        geometry = [*map(repr, affine.ravel().tolist()), *extent]
        metadata[CONVERSION_PARAMETERS_KEY] = REFERENCE_GEOMETRY_PATTERN.sub(
            ";".join(geometry) + ";", metadata[CONVERSION_PARAMETERS_KEY]
        )
    return metadata


def drop_keys(metadata: Metadata, pattern: re.Pattern[str]) -> Metadata:
    return {key: value for key, value in metadata.items() if not pattern.fullmatch(key)}


def rotate_gradients(metadata: Metadata, rotation: Array) -> Metadata:
    """Apply the 3 x 3 `rotation` to the diffusion gradients, which must rotate with the anatomy."""

    def rotate_vector(text: str) -> str:
        vector = (rotation @ np.array(text.split(), float)).round(8) + 0.0
        return " ".join(f"{component:.8f}" for component in vector)

    return metadata | {
        key: rotate_vector(value) for key, value in metadata.items() if GRADIENT_KEYS.fullmatch(key)
    }
