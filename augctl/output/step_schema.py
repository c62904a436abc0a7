"""The msgspec types of a record's stored steps, with the range of values that each key accepts.

The types are derived from the operations' step structs. A number accepts any magnitude up to `MAX_MAGNITUDE`
unless `CONSTRAINED_KEYS` lists its key. The ranges are those that rendering requires, and are wider than a
recipe's, so that a change to a recipe's limits does not invalidate a manifest.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from augctl.core import limits
from augctl.core.options import ClassId
from augctl.core.step import IntensityStep, Step
from augctl.ops import OPERATIONS
from augctl.ops.intensity.random_contrast import MAX_CLUSTERS
from augctl.output.step_codec import SHARED_KEYS

# A judgement: far above any sampled value, while the product of two values still fits a float32.
MAX_MAGNITUDE = 10**15
MAX_BLUR_SIGMA = 1000  # in voxels; a judgement, which bounds the kernel size (sampling allows 64)

type Number = Annotated[float, Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
type NonNegative = Annotated[float, Meta(ge=0, le=MAX_MAGNITUDE)]
type Positive = Annotated[float, Meta(ge=1 / MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
type Voxels = Annotated[float, Meta(ge=-limits.MAX_VOXELS, le=limits.MAX_VOXELS)]
type Fraction = Annotated[float, Meta(ge=0, le=1)]
type Index = Annotated[int, Meta(ge=0, le=limits.MAX_VOXELS)]
type Length = Annotated[int, Meta(ge=1, le=limits.MAX_VOXELS)]
type Offset = Annotated[int, Meta(ge=-limits.MAX_VOXELS, le=limits.MAX_VOXELS)]
type Limit = float | None
type Seed = Annotated[int, Meta(ge=0)]
type Triple[T] = tuple[T, T, T]
type NodeAxis[T] = Annotated[list[T], Meta(min_length=1, max_length=limits.MAX_NODES_PER_AXIS)]
type NodeGrid = NodeAxis[NodeAxis[NodeAxis[Number]]]
type Transform = Triple[tuple[Voxels, Voxels, Voxels, Voxels]]
type BlurSigma = Triple[Annotated[float, Meta(ge=0, le=MAX_BLUR_SIGMA)]]
type AxisPair = Literal["xy", "xz", "yx", "yz", "zx", "zy"]


class _StoredMove(Struct):
    at: Fraction
    degrees: Triple[Number]
    voxels: Triple[Voxels]


class _StoredBox(Struct):
    start: Triple[Index]
    size: Triple[Length]


class _StoredLocation(Struct, forbid_unknown_fields=True):
    start: Triple[Index]
    stop: Triple[Length]
    seeds: Annotated[list[Triple[Index]], Meta(min_length=1)]
    context_mm: Positive


class _StoredReplacement(Struct, forbid_unknown_fields=True):
    lesion: _StoredLocation
    rim_mm: NonNegative
    classes: list[ClassId]
    values: list[tuple[Limit, Limit]]
    halo_mm: NonNegative = 0
    halo_values: list[tuple[Limit, Limit]] = []


class _StoredComponent(Struct, forbid_unknown_fields=True):
    transform: Transform
    intensity: list[tuple[float, float]]
    lesion: _StoredLocation | None = None
    margin_mm: Positive = 1
    rim_mm: NonNegative = 0
    classes: list[ClassId] = []
    replaces: _StoredReplacement | None = None
    piece: Index | None = None


class _StoredTissueRule(Struct, forbid_unknown_fields=True):
    values: tuple[Limit, Limit]
    tolerance: Annotated[float, Meta(gt=0)] | None
    is_ct: bool = False
    white: Positive | None = None


# By operation and stored key, a type that is narrower than the step field's.
CONSTRAINED_KEYS: dict[str, dict[str, Any]] = {
    "rot90": {"turns": Literal[1, 2, 3]},
    "shift": {"voxels": Triple[Voxels]},
    "rotate": {"degrees": Triple[Number]},
    "scale": {"factor": Triple[Annotated[float, Meta(ge=1 / limits.MAX_ZOOM, le=limits.MAX_ZOOM)]]},
    "shear": {"degrees": dict[AxisPair, Annotated[float, Meta(gt=-90, lt=90)]]},
    "elastic": {"nodes": Triple[NodeGrid]},
    "simard": {"sigma": Triple[NonNegative], "size": Triple[Voxels], "seed": Seed},
    "crop": {"start": Triple[Offset], "size": Triple[Annotated[int, Meta(ge=1, le=limits.MAX_AXIS_LENGTH)]]},
    "resample": {"step": Triple[Annotated[float, Meta(ge=1 / MAX_MAGNITUDE, le=limits.MAX_VOXELS)]]},
    "gamma": {"gamma": Positive},
    "random_contrast": {
        "clusters": Annotated[int, Meta(ge=1, le=MAX_CLUSTERS)],
        "slope": tuple[Number, Number],
        "sigma": BlurSigma,
        "seed": Seed,
    },
    "noise": {"seed": Seed},
    "rician": {"seed": Seed},
    "cutout": {"boxes": list[_StoredBox]},
    "blur": {"sigma": BlurSigma},
    "sharpen": {"sigma": BlurSigma},
    "low_resolution": {
        "factor": Annotated[float, Meta(ge=1, le=MAX_MAGNITUDE)],
        "axes": Annotated[str, Meta(pattern="^[xyz]*$")],
    },
    "bias_field": {"order": Length},
    "motion": {"moves": list[_StoredMove]},
    "ghosting": {"ghosts": Length},
    "spike": {"frequency": Triple[Number]},
    "gibbs": {"keep": Fraction},
    "stain": {"factor": Triple[NonNegative], "shift": Triple[Number]},
    "pca_colour": {"weights": Triple[Number]},
    "carvemix": {"pieces": list[_StoredComponent], "tissue": list[_StoredTissueRule]},
    "splice": {"nodes": NodeGrid},
    "cutmix": {"start": Triple[Index], "stop": Triple[Length]},
    "mixup": {"weight": Fraction},
}
_COMMON_KEYS: dict[str, Any] = {"transform": Transform | None}
_BOUNDED_TYPES: dict[Any, Any] = {float: Number, Sequence[float]: list[Number]}


@cache
def get_stored_steps_decoder() -> msgspec.json.Decoder[list[Any]]:
    """Return a decoder of `Record.steps` to structs whose attributes are the stored keys.

    An optional key that is absent decodes to None.
    """
    any_step: Any = reduce(or_, (_define_stored_step(name, op.step) for name, op in OPERATIONS.items()))
    return msgspec.json.Decoder(list[any_step])


def _define_stored_step(operation_name: str, step_type: type[Step]) -> type[Struct]:
    constrained_types = _COMMON_KEYS | CONSTRAINED_KEYS.get(operation_name, {})
    fields: list[Any] = []
    for field in msgspec.structs.fields(step_type):
        key = field.encode_name
        stored_type: Any = constrained_types.get(key) or _BOUNDED_TYPES.get(field.type, field.type)
        if key == "channel":
            fields.append(("channels", Annotated[list[Index], Meta(min_length=1)]))
            continue
        if issubclass(step_type, IntensityStep) and key not in SHARED_KEYS:
            stored_type = list[stored_type]
        fields.append((key, stored_type) if field.required else (key, stored_type, None))
    return msgspec.defstruct(
        step_type.__name__,
        fields,
        tag_field="op",
        tag=operation_name,
        kw_only=True,
        forbid_unknown_fields=True,
    )
