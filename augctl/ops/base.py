"""The three types of operation: spatial, intensity and mix.

A step holds the sampled parameters of one operation, so applying a step involves no randomness.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, override

from augctl.core import validators
from augctl.core.grid import Array
from augctl.core.options import MixOptions
from augctl.core.random import RandomStream
from augctl.core.source import Source
from augctl.core.step import IntensityStep, MixStep, SpatialStep, Step, get_sampled_field_names
from augctl.ops import params
from augctl.ops.context import ApplyContext, SamplingContext
from augctl.ops.params import Param
from augctl.ops.patch import Patch
from augctl.resampling.geometry import Geometry

type Settings = Mapping[str, Any]  # The keys of a recipe's step, with defaults filled in.

INTENSITY_PARAMS = {
    "channels": Param(
        None, 'channel indices, from 0, or "all"; these get the full change', params.validate_channel_indices
    ),
    "keep_background": Param(True, "leave a constant background unchanged", validators.validate_boolean),
}


@dataclass(frozen=True)
class Operation[AnyStep: Step]:
    """An entry in the table of operations: its step type, help text and specific recipe keys."""

    step: type[AnyStep]
    help: str
    own_params: Mapping[str, Param]

    @property
    def name(self) -> str:
        return str(self.step.__struct_config__.tag)

    @property
    def params(self) -> Mapping[str, Param]:
        """All keys that a recipe may set for this operation, except `p`."""
        return self.own_params


@dataclass(frozen=True)
class SpatialOp[Spatial: SpatialStep](Operation[Spatial]):
    """An operation that composes a transform with a sample's geometry, without reading voxels."""

    sample_step: Callable[[RandomStream, Settings, SamplingContext], Spatial | None]  # None is the identity.
    apply: Callable[[Geometry, Spatial], Geometry]
    mirrors: bool = False  # whether a step can be a reflection
    handles_probability: bool = False  # whether `sample_step` interprets the recipe's `p` itself


@dataclass(frozen=True)
class IntensityOp[Intensity: IntensityStep](Operation[Intensity]):
    """An operation on the values of one channel, which `apply` receives as floats."""

    sample_step: Callable[[RandomStream, Settings, SamplingContext], Intensity]
    apply: Callable[[Array, Intensity, ApplyContext], Array]
    # What an output voxel depends on: only its input value (so a lookup table can replace `apply`), its
    # position as well, the whole volume, or the three bands of its colour, stacked along the first axis.
    support: Literal["value", "position", "volume", "colour"]
    # How many rows on each side an output voxel depends on, or None for all rows. Large 2D images are
    # processed in tiles of rows that overlap by this margin.
    get_row_margin: Callable[[Intensity], int | None] = lambda step: 0
    is_neutral: Callable[[Intensity], bool] = lambda step: False  # whether a step is the identity
    remaps_values: bool = False  # whether it invalidates the unit of a quantitative channel
    shares_step: bool = False  # whether all channels get the same step
    only_ct: bool = False  # whether it applies only to CT channels by default
    only_relative: bool = False  # whether it never applies to a channel with a physical unit
    needs_classes: bool = False  # whether `apply` reads `ApplyContext.classes`; it then cannot be tiled
    in_place: bool = False  # whether `apply` only assigns to voxels of its input, which then keeps its dtype

    @property
    @override
    def params(self) -> Mapping[str, Param]:
        return {**self.own_params, **INTENSITY_PARAMS}


@dataclass(frozen=True)
class MixOp[Mix: MixStep](Operation[Mix]):
    """An operation that replaces the host's voxels by a donor's within a mix mask (the paper's M).

    A run's options select it, not its recipe. `augctl.mixing` samples its steps.
    """

    apply: Callable[[Mix, Source, Source, MixOptions], Patch]  # The first source is the host.
    soft_label: bool = False  # whether the output label holds fractions rather than class ids
    needs_lesion: bool = False  # whether the donor must have a lesion


def get_unbounded_margin(step: IntensityStep) -> None:
    """Return None, the row margin of an operation that cannot be applied in tiles."""


def make_uniform_sampler[Intensity: IntensityStep](
    step_type: type[Intensity],
) -> Callable[[RandomStream, Settings, SamplingContext], Intensity]:
    """Return a sampler that takes each field of `step_type` uniformly from the setting of the same name."""
    field_names = get_sampled_field_names(step_type)

    def sample_fields(rng: RandomStream, settings: Settings, context: SamplingContext) -> Intensity:
        values: dict[str, Any] = {name: params.sample_uniform(rng, settings[name]) for name in field_names}
        return step_type(**values)

    return sample_fields
