"""A step is the sampled parameters of one operation.

Each operation has a subclass, whose tag is the operation's name. Its fields are keys of the manifest, so a
released field can be renamed only with `msgspec.field(name=...)`. Triples in a step are in (x, y, z) order.
"""

from collections.abc import Sequence

from msgspec import Struct

type MatrixRows = Sequence[Sequence[float]]


class Step(Struct, frozen=True, omit_defaults=True, tag_field="op", forbid_unknown_fields=True):
    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)


class SpatialStep(Step, frozen=True):
    """A geometric transform of the images and the labels."""


class IntensityStep(Step, frozen=True, kw_only=True):
    """A step on one channel. A colour operation has the index of the red channel, and changes all three."""

    # A manifest omits these defaults. Replay depends on these values.
    channel: int = 0
    gentle: bool = False  # whether a CT channel is changed by only a few HU
    keep_background: bool = True


class MixStep(Step, frozen=True, kw_only=True):
    """A step that pastes part of a donor into the host. It is always a sample's first step."""

    donor: str
    transform: MatrixRows | None = None  # shape (3, 4); maps the host's voxel (x, y, z, 1) to the donor's
    intensity: Sequence[tuple[float, float]] | None = None  # a gain and an offset for each donor channel


def get_sampled_field_names(step_type: type[IntensityStep]) -> list[str]:
    """Return the names of the sampled fields of `step_type`, without those of `IntensityStep` itself."""
    return [name for name in step_type.__struct_fields__ if name not in IntensityStep.__struct_fields__]
