"""Check that a manifest's records can be rendered, without reading any image.

`schema` and `step_schema` check single values. This module checks the relations between them.
"""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from augctl.core import limits
from augctl.core.errors import DataError
from augctl.io import formats
from augctl.ops import MIXES, OPERATIONS
from augctl.ops.base import IntensityOp
from augctl.output.schema import ChannelEntry, ManifestHeader, Record, SourceEntry
from augctl.output.step_codec import SHARED_KEYS
from augctl.output.step_schema import get_stored_steps_decoder

# Replay depends on these values.
BORDER_MODES = ("auto", "background", "mirror", "edge")

type Channels = Sequence[ChannelEntry]


class _FieldError(Exception):
    """An invalid field. As in msgspec, the message has what was expected and the field's JSON path."""

    def __init__(self, field: str, expected: str, actual: object) -> None:
        super().__init__(f"Expected {expected}, got {actual!r} - at `$.{field}`")


def validate_manifest(path: Path, header: ManifestHeader, records: Iterable[Record]) -> None:
    """Raise `DataError`, naming the record and the field, if `header` or one of `records` is invalid."""
    location = "the header"
    try:
        _validate_header(header)
        record_ids: dict[str, str] = {}
        for record in records:
            location = f"record {record.id}"
            if record.key in record_ids:
                raise _FieldError("key", f"another key than {record_ids[record.key]}'s", record.key)
            record_ids[record.key] = record.id
            _validate_record(header, record)
    except _FieldError as error:
        raise DataError(f"{path}: {location} is invalid ({error}); restore the file") from None
    except msgspec.ValidationError as error:  # Its path starts at the list of steps.
        reason = str(error).replace("`$", "`$.steps") if "`$" in str(error) else f"{error} - at `$.steps`"
        raise DataError(f"{path}: {location} is invalid ({reason}); restore the file") from None


def _validate_header(header: ManifestHeader) -> None:
    border = header.style.border
    if isinstance(border, str) and border not in BORDER_MODES:
        raise _FieldError("style.border", f"a number or one of {', '.join(BORDER_MODES)}", border)
    if conversion := header.conversion:
        for class_id in (*conversion.classes.values(), conversion.others or 0):
            if not 0 <= class_id < 2**63:
                raise _FieldError("conversion", "a non-negative 64-bit class id", class_id)
    for case_id, case in header.cases.items():
        if case.image_stats:
            _validate_source(case, case.image_stats.channels, f"cases.{case_id}")


def _validate_source(case: SourceEntry, channels: Channels, field: str) -> None:
    for path in case.paths:
        if not formats.split_extension(path)[1]:
            raise _FieldError(field, "a path with an image extension", path)
    next_positions = [(0, 0)]
    for index, channel in enumerate(channels):
        channel_field = f"{field}.look.channels[{index}]"
        image_index, band_index = channel.image_index, channel.band_index
        if (image_index, band_index) not in next_positions:
            expected = f"(layer, band) {' or '.join(map(str, next_positions))}"
            raise _FieldError(channel_field, expected, (image_index, band_index))
        if channel.slope == 0:
            raise _FieldError(f"{channel_field}.slope", "a non-zero slope", channel.slope)
        next_positions = [(image_index, band_index + 1), (image_index + 1, 0)]
    image_count = len({channel.image_index for channel in channels})
    if image_count < len(case.images):
        raise _FieldError(f"{field}.look.channels", f"at least {len(case.images)} layers", image_count)


def _validate_record(header: ManifestHeader, record: Record) -> None:
    for source_id in record.sources:
        if source_id not in header.cases:
            raise _FieldError("sources", "a key of the header's `cases`", source_id)
    steps = get_stored_steps_decoder().decode(record.steps)
    image_files = (*record.images, *record.label_files, *record.masks)
    for file in (*image_files, record.region) if record.region else image_files:
        voxel_path = formats.get_voxel_path(file.path)
        if voxel_path and all(part.path != voxel_path for part in record.parts):
            raise _FieldError("parts", repr(voxel_path), [part.path for part in record.parts])
    if all(file.source for file in image_files):  # The record is copied, and nothing is rendered.
        return

    source_channels = []
    for source_id in record.sources:
        if not (statistics := header.cases[source_id].image_stats):
            raise _FieldError("sources", "a case that has a `look` in the header", source_id)
        source_channels.append(statistics.channels)
    _validate_rendered_files(header, record)
    for index, step in enumerate(steps):
        operation, field = OPERATIONS[step.__struct_config__.tag], f"steps[{index}]"
        if isinstance(operation, IntensityOp):
            _validate_channels(step, operation, source_channels[0], field)
        elif operation.name in MIXES:
            if index or not header.mix:
                expected = "a mix only as the first step, and only if the header has `mix`"
                raise _FieldError(f"{field}.op", expected, operation.name)
            _validate_mix(step, record.sources, source_channels, field)
        _validate_related_values(step, operation.name, field)
    if record.region and not (steps and steps[0].__struct_config__.tag in MIXES):
        raise _FieldError("region", "null in a record without a mix", record.region.path)


def _validate_rendered_files(header: ManifestHeader, record: Record) -> None:
    """Check that `record` lists the files that rendering its host produces."""
    host, conversion = header.cases[record.sources[0]], header.conversion
    image_count = len(host.images)
    if conversion:
        image_count = 1 if conversion.colour else conversion.channels
    if len(record.images) != image_count:
        raise _FieldError("images", f"{image_count} files", len(record.images))
    mask_names = [mask.name for mask in host.masks]
    for index, mask in enumerate(record.masks):
        if conversion or mask.name not in mask_names:
            raise _FieldError(f"masks[{index}].name", f"one of the host's {mask_names}", mask.name)


def _validate_channels(step: Any, operation: IntensityOp[Any], channels: Channels, field: str) -> None:
    """Check an intensity step's channel indices, and that each of its lists has one entry per channel."""
    for key in step.__struct_fields__:
        values = getattr(step, key)
        if key not in SHARED_KEYS and values is not None and len(values) != len(step.channels):
            raise _FieldError(f"{field}.{key}", f"one entry per channel ({len(step.channels)})", values)
    for index in step.channels:
        if index >= len(channels):
            raise _FieldError(f"{field}.channels", f"an index below {len(channels)}", index)
        band_indices = [channel.band_index for channel in channels[index : index + 3]]
        if operation.support == "colour" and band_indices != [0, 1, 2]:
            raise _FieldError(f"{field}.channels", "the red channel of an RGB image", index)


def _validate_mix(
    step: Any, source_ids: Sequence[str], source_channels: Sequence[Channels], field: str
) -> None:
    if list(source_ids[1:]) != [step.donor]:
        raise _FieldError(f"{field}.donor", f"the donor in `sources` {list(source_ids)}", step.donor)
    host_count, donor_count = (
        sum(channel.modality != "fixed" for channel in channels) for channels in source_channels
    )
    if donor_count != host_count:
        raise _FieldError(f"{field}.donor", f"a case with {host_count} channels", step.donor)
    if (rules := getattr(step, "tissue", None)) and len(rules) != host_count:
        raise _FieldError(f"{field}.tissue", f"one entry per channel ({host_count})", len(rules))
    components = enumerate(getattr(step, "pieces", None) or ())
    placements = {field: step} | {f"{field}.pieces[{index}]": component for index, component in components}
    for placement_field, placement in placements.items():
        if placement.intensity and len(placement.intensity) != host_count:
            expected = f"one gain and offset per channel ({host_count})"
            raise _FieldError(f"{placement_field}.intensity", expected, placement.intensity)
        replacement = getattr(placement, "replaces", None)
        for key in ("values", "halo_values")[: 1 + bool(replacement.halo_mm)] if replacement else ():
            if len(intervals := getattr(replacement, key)) != host_count:
                raise _FieldError(
                    f"{placement_field}.replaces.{key}", f"one range per channel ({host_count})", intervals
                )
        if placement.transform and np.linalg.det(np.array(placement.transform)[:, :3]) == 0:
            raise _FieldError(f"{placement_field}.transform", "an invertible matrix", placement.transform)


def _validate_related_values(step: Any, operation_name: str, field: str) -> None:
    """Check the constraints that involve several values of one step."""
    match operation_name:
        case "transpose" | "rot90" if step.axes[0] == step.axes[1]:
            raise _FieldError(f"{field}.axes", "two different axes", step.axes)
        case "crop" if math.prod(step.size) > limits.MAX_VOXELS:
            raise _FieldError(f"{field}.size", f"at most {limits.MAX_VOXELS:,} voxels", step.size)
        case "carvemix" if step.pieces and step.lambda_mm < 0:
            raise _FieldError(f"{field}.lambda_mm", "a value >= 0 in a fitted mix", step.lambda_mm)
        case "cutmix" if any(start >= stop for start, stop in zip(step.start, step.stop, strict=True)):
            raise _FieldError(f"{field}.stop", f"indices above `start` {step.start}", step.stop)
        case "elastic" | "splice":
            grids = step.nodes if operation_name == "elastic" else [step.nodes]
            shapes = {(len(grid), len(plane), len(row)) for grid in grids for plane in grid for row in plane}
            if len(shapes) > 1:
                raise _FieldError(f"{field}.nodes", "one (z, y, x) shape", sorted(shapes))
        case "bias_field":
            for order, weights in zip(step.order, step.weights, strict=True):
                term_count = math.comb(order + 3, 3) - 1  # The polynomial has no constant term.
                if len(weights) != term_count:
                    expected = f"{term_count} weights for order {order}"
                    raise _FieldError(f"{field}.weights", expected, len(weights))
