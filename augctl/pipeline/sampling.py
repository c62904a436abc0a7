"""Sample the steps of one sample from a recipe and the statistics of a case. Only a mix reads voxels."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from augctl.analysis.case_stats import CaseStats, Extent
from augctl.core import limits
from augctl.core.errors import UsageError
from augctl.core.grid import Shape
from augctl.core.random import RandomStream
from augctl.core.statistics import ChannelStats
from augctl.core.step import IntensityStep, MixStep, Step
from augctl.ops import OPERATIONS
from augctl.ops.base import IntensityOp, Settings, SpatialOp
from augctl.ops.context import SamplingContext
from augctl.pipeline.recipes import ONE_OF, Recipe
from augctl.resampling.geometry import Geometry


class SampledMix(NamedTuple):
    step: MixStep
    deduplication_key: Hashable  # It is equal for equal mixes.
    get_label_extents: Callable[[], tuple[Extent, ...]]  # It returns those after the mix.
    outlier_score: float | None


class SampledSteps(NamedTuple):
    steps: list[Step]
    deduplication_key: Hashable  # It is equal for two samples of a case that would have the same voxels.
    shape: Shape  # The (z, y, x) shape of the sample.
    outlier_score: float | None


class _SelectedOperation(NamedTuple):
    step_index: int  # The 1-based index in the recipe.
    operation: SpatialOp[Any] | IntensityOp[Any]
    settings: Settings
    rng: RandomStream


def sample_steps(
    stats: CaseStats,
    recipe: Recipe,
    seed: int,
    sample_index: int,
    attempt: int = 0,
    sample_mix: Callable[[RandomStream], SampledMix] | None = None,
) -> SampledSteps | None:
    """Return the steps of sample `sample_index` of a case, or None if they change nothing.

    The result depends only on the arguments. Each step has its own random stream, so editing one step of a
    recipe does not change the parameters of the others.
    """

    def create_rng(step_index: int) -> RandomStream:
        return RandomStream(seed, stats.id, sample_index, attempt, step_index)

    steps: list[Step] = []
    identity = Geometry.from_grid(stats.grid)
    context = SamplingContext(identity, (stats.label_extent,) if stats.label_extent else ())
    mix_key, outlier_score = None, None
    if sample_mix:
        mix_step, mix_key, get_label_extents, outlier_score = sample_mix(create_rng(0))
        steps.append(mix_step)
        context = SamplingContext(identity, get_label_extents() if recipe.steps else ())

    # Sample the steps in the order in which they are rendered, so that each is sampled for the grid that it
    # applies to. For an intensity step that is the final grid, whatever its index in the recipe.
    selected = sorted(
        _select_operations(recipe, create_rng), key=lambda entry: not isinstance(entry.operation, SpatialOp)
    )
    intensity_steps: list[IntensityStep] = []
    channels = stats.image_stats.channels
    for step_index, operation, settings, rng in selected:
        try:
            if not isinstance(operation, SpatialOp):
                intensity_steps += _sample_intensity_steps(operation, rng, settings, context, channels)
            elif step := operation.sample_step(rng, settings, context):
                steps.append(step)
                context = SamplingContext(operation.apply(context.geometry, step), context.label_extents)
        except UsageError as error:
            raise error.add_context(f"recipe step {step_index} ({operation.name})") from None
    _validate_zoom(context.geometry)
    key = compute_deduplication_key(mix_key, context.geometry, intensity_steps)
    if not (sample_mix or intensity_steps) and key == compute_deduplication_key(None, identity, ()):
        return None
    return SampledSteps([*steps, *intensity_steps], key, context.geometry.shape, outlier_score)


def compute_deduplication_key(mix_key: Hashable, geometry: Geometry, steps: Sequence[Step]) -> Hashable:
    """Return a key that is equal for samples with equal mixes, transforms and intensity `steps`."""
    intensity_steps = [step for step in steps if isinstance(step, IntensityStep)]
    return mix_key, _compute_geometry_key(geometry), msgspec.json.encode(intensity_steps)


def _select_operations(
    recipe: Recipe, create_rng: Callable[[int], RandomStream]
) -> Iterator[_SelectedOperation]:
    """Yield each step of `recipe` with its probability `p`, resolving a `one_of` to one of its choices."""
    for step_index, step in enumerate(recipe.steps, 1):
        rng = create_rng(step_index)
        while step.op == ONE_OF and rng.random() < step.p:
            step = rng.choose_item(step.choices)
        if step.op != ONE_OF:
            operation = OPERATIONS[step.op]
            assert isinstance(operation, SpatialOp | IntensityOp)
            if (isinstance(operation, SpatialOp) and operation.handles_probability) or rng.random() < step.p:
                yield _SelectedOperation(step_index, operation, step.settings, rng)


def _validate_zoom(geometry: Geometry) -> None:
    for stride in np.abs(geometry.affine[:3, :3]).max(axis=0).tolist():
        if not 1 / limits.MAX_ZOOM <= stride <= limits.MAX_ZOOM:
            raise UsageError(
                f"the recipe's steps together make an output voxel {stride:.3g} source voxels long, a zoom"
                f" over the limit of {limits.MAX_ZOOM:,}; use fewer or milder ones"
            )


def _compute_geometry_key(geometry: Geometry) -> Hashable:
    """Return a key that is equal for equal transforms. Adding 0.0 converts -0.0 to 0.0."""
    matrices = np.array([geometry.matrix, *(warp.post_matrix for warp in geometry.warps)]).round(9) + 0.0
    return geometry.shape, matrices.tobytes(), *(warp.field.nodes.tobytes() for warp in geometry.warps)


def _sample_intensity_steps(
    operation: IntensityOp[Any],
    rng: RandomStream,
    settings: Settings,
    context: SamplingContext,
    channels: Sequence[ChannelStats],
) -> list[IntensityStep]:
    """Return one step for each channel that `operation` changes."""
    step_by_group: dict[int, IntensityStep] = {}
    step_by_channel = {}
    for index in _select_channels(operation, settings["channels"], channels):
        group = 0 if operation.shares_step else channels[index].group_id
        if group not in step_by_group:
            step_by_group[group] = operation.sample_step(rng, settings, context)
        if not operation.is_neutral(step_by_group[group]):
            step_by_channel[index] = step_by_group[group]
    limit_ct_shift = (
        operation.remaps_values
        and settings["channels"] is None
        and any(channels[index].modality == "ct" for index in step_by_channel)
    )
    return [
        replace(step, channel=index, gentle=limit_ct_shift, keep_background=settings["keep_background"])
        for index, step in step_by_channel.items()
    ]


def _select_channels(
    operation: IntensityOp[Any], requested: list[int] | str | None, channels: Sequence[ChannelStats]
) -> Iterator[int]:
    """Yield the indices of the channels to which `operation` applies.

    `requested` is the step's `channels` key: sorted indices, "all", or None for the operation's default.
    """
    if isinstance(requested, list) and requested[-1] >= len(channels):
        raise UsageError(
            f"channels: there is no channel {requested[-1]}; expected an index from 0 to {len(channels) - 1}"
        )
    for index, channel in enumerate(channels):
        if requested is not None:
            is_selected = isinstance(requested, str) or index in requested
        elif operation.only_ct:
            is_selected = channel.modality == "ct"
        else:
            is_selected = not (operation.remaps_values and channel.modality == "quantitative")
        if operation.only_relative:
            is_selected &= channel.modality == "relative"
        if operation.support == "colour":  # Its step refers to the first of the three bands of an RGB image.
            remaining_band_count = sum(
                (other.group_id, other.image_index) == (channel.group_id, channel.image_index)
                for other in channels[index:]
            )
            is_selected &= remaining_band_count == 3
        if is_selected and channel.modality not in ("fixed", "binary", "raw"):
            yield index
