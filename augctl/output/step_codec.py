"""Encode and decode a sample's steps as the JSON that a manifest stores.

A spatial step or a mix is stored as it is. An intensity operation has one step per channel. Those are stored
as one entry, in which each sampled parameter is a list with one value for each of `channels`.
"""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Raw

from augctl.core.step import IntensityStep, MixStep, Step, get_sampled_field_names
from augctl.ops import OPERATIONS

ANY_STEP: Any = reduce(or_, (operation.step for operation in OPERATIONS.values()))
_ENTRY_DECODER = msgspec.json.Decoder(list[dict[str, Any]])
_STEP_DECODER: msgspec.json.Decoder[list[Step]] = msgspec.json.Decoder(list[ANY_STEP])
# The stored keys that have one value for all of a step's channels. Replay depends on these values.
SHARED_KEYS = ("op", "gentle", "keep_background")


def encode_steps(steps: Sequence[Step]) -> Raw:
    groups: list[list[Any]] = []
    for step in steps:
        if groups and _is_same_operation_on_later_channel(groups[-1][-1], step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return Raw(msgspec.json.encode(list(map(_encode_group, groups))))


def _is_same_operation_on_later_channel(previous: Step, step: Step) -> bool:
    return (
        isinstance(previous, IntensityStep)
        and isinstance(step, IntensityStep)
        and previous.channel < step.channel
        and (previous.op, previous.gentle, previous.keep_background)
        == (step.op, step.gentle, step.keep_background)
    )


def _encode_group(group: list[Any]) -> Any:
    first = group[0]
    if isinstance(first, MixStep):
        return {"op": first.op, "donor": first.donor} | msgspec.to_builtins(first)
    if not isinstance(first, IntensityStep):
        return first
    entry: dict[str, Any] = {"op": first.op, "channels": [step.channel for step in group]}
    for name, key in _get_parameter_keys(type(first)).items():
        entry[key] = [getattr(step, name) for step in group]
    if first.gentle:
        entry["gentle"] = True
    if not first.keep_background:
        entry["keep_background"] = False
    return entry


@cache
def _get_parameter_keys(step_type: type[IntensityStep]) -> dict[str, str]:
    """Return the stored key of each sampled parameter, by attribute name."""
    keys = {field.name: field.encode_name for field in msgspec.structs.fields(step_type)}
    return {name: keys[name] for name in get_sampled_field_names(step_type)}


def decode_steps(stored_steps: Raw) -> list[Step]:
    """Decode steps that `encode_steps` wrote, or that `validate_manifest` accepted."""
    steps = [step for entry in _ENTRY_DECODER.decode(stored_steps) for step in _split_channels(entry)]
    return _STEP_DECODER.decode(msgspec.json.encode(steps))


def _split_channels(entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "channels" not in entry:
        yield entry
        return
    for index, channel in enumerate(entry.pop("channels")):
        values = {key: value if key in SHARED_KEYS else value[index] for key, value in entry.items()}
        yield values | {"channel": channel}
