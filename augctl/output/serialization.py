"""Convert between the manifest's entries and augctl's internal types."""

from copy import replace
from typing import Any

from msgspec import Struct

from augctl.analysis.class_summary import SummaryOptions
from augctl.core.grid import Vector, reverse_axes, to_triple
from augctl.core.options import DecodeOptions, RenderOptions, RunOptions
from augctl.core.scaling import Scaling
from augctl.core.statistics import ChannelStats, ImageStats
from augctl.discovery.model import CaseFiles, make_single_label
from augctl.io.case_files import HashedFiles, LabelFiles
from augctl.output import version_flags
from augctl.output.schema import (
    ChannelEntry,
    DecodeOptionsEntry,
    ImageStatsEntry,
    LabelEntry,
    ManifestHeader,
    RenderOptionsEntry,
    SourceEntry,
)
from augctl.pipeline.recipes import Recipe, RecipeStep


def _copy_fields[Target: Struct](source: Struct, target_type: type[Target], **overrides: object) -> Target:
    """Build a `target_type` from `overrides` and from the attributes of `source` that have its fields' names.

    A missing attribute raises `AttributeError`. `msgspec.convert(from_attributes=True)` would use the field's
    default, so that renaming one side alone would silently drop an option.
    """
    names = (name for name in target_type.__struct_fields__ if name not in overrides)
    return target_type(**{name: getattr(source, name) for name in names}, **overrides)


def _reverse_spacing(spacing: Vector | None) -> Vector | None:
    """Convert between (z, y, x) order and the manifest's (x, y, z) order."""
    return spacing and to_triple(reverse_axes(spacing))


def serialize_run_options(options: RunOptions) -> RunOptions:
    return replace(options, background_label=options.background_label or 0)


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` with the keys of its TOML file, and every default but `mix_fraction`'s filled in."""

    def serialize_step(step: RecipeStep) -> dict[str, Any]:
        choices = {"steps": list(map(serialize_step, step.choices))} if step.choices else {}
        return {"op": step.op, **step.settings, **choices}

    return {
        "steps": list(map(serialize_step, recipe.steps)),
        "border": recipe.border,
        "interpolation": recipe.interpolation,
        "labels": recipe.labels,
        "label_fill": recipe.label_fill,
        **({"mix_fraction": recipe.mix_fraction} if recipe.mix_fraction < 1 else {}),
    }


def serialize_render_options(options: RenderOptions) -> RenderOptionsEntry:
    return _copy_fields(options, RenderOptionsEntry, **version_flags.encode_style_version(options.version))


def deserialize_render_options(header: ManifestHeader) -> RenderOptions:
    style = header.style
    version = version_flags.decode_style_version(style)
    rater_masks = style.rater_masks or ()
    return _copy_fields(
        style,
        RenderOptions,
        mix=header.mix,
        rater_masks=rater_masks,
        has_instances=header.has_instances,
        version=version,
    )


def deserialize_summary_options(header: ManifestHeader) -> SummaryOptions:
    return SummaryOptions(header.style.background, header.has_instances, header.style.ignore_class_id)


def serialize_decode_options(options: DecodeOptions) -> DecodeOptionsEntry:
    flags = version_flags.encode_reading_version(options.version)
    return _copy_fields(options, DecodeOptionsEntry, spacing=_reverse_spacing(options.spacing), **flags)


def deserialize_decode_options(entry: DecodeOptionsEntry) -> DecodeOptions:
    version = version_flags.decode_reading_version(entry)
    return _copy_fields(entry, DecodeOptions, spacing=_reverse_spacing(entry.spacing), version=version)


def serialize_source(case: CaseFiles, stats: ImageStats | None) -> SourceEntry:
    has_single_label = case.labels == make_single_label(case.label)
    return SourceEntry(
        case.images,
        case.label if has_single_label else None,
        _serialize_image_stats(stats) if stats else None,
        case.own_grids,
        () if has_single_label else tuple(_copy_fields(label, LabelEntry) for label in case.labels),
        tuple(_copy_fields(mask, LabelEntry) for mask in case.masks),
        case.frame,
        _reverse_spacing(case.spacing),
    )


def deserialize_source(
    entry: SourceEntry, reading: DecodeOptionsEntry, hashes: dict[str, str]
) -> HashedFiles:
    return HashedFiles(
        entry.images,
        tuple(_copy_fields(label, LabelFiles) for label in entry.labels) or make_single_label(entry.label),
        tuple(_copy_fields(mask, LabelFiles) for mask in entry.masks),
        hashes,
        deserialize_decode_options(reading),
        entry.own_grids,
        entry.frame,
        _reverse_spacing(entry.spacing),
    )


def _serialize_image_stats(stats: ImageStats) -> ImageStatsEntry:
    channels = tuple(
        _copy_fields(channel, ChannelEntry, slope=channel.scaling.slope, intercept=channel.scaling.intercept)
        for channel in stats.channels
    )
    return ImageStatsEntry(channels, stats.has_background_ends, stats.border_class_id)


def deserialize_image_stats(stats_entry: ImageStatsEntry) -> ImageStats:
    channels = tuple(
        _copy_fields(entry, ChannelStats, scaling=Scaling(entry.slope, entry.intercept))
        for entry in stats_entry.channels
    )
    return ImageStats(channels, stats_entry.clear, stats_entry.border_class)
