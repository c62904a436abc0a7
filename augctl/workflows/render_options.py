"""Derive a run's render options from its recipe and the dataset analysis."""

import itertools

from augctl.analysis import class_roles
from augctl.core.cache import Caches
from augctl.core.class_ids import format_class_ids
from augctl.core.errors import UsageError
from augctl.core.options import RenderOptions
from augctl.core.remedies import Remedy
from augctl.core.strings import suggest_choice
from augctl.dataset.instances import MANY_INSTANCES_THRESHOLD
from augctl.dataset.model import Dataset
from augctl.dataset.raters import find_rater_masks
from augctl.pipeline.recipes import Recipe
from augctl.workflows.request import Request

# A count of class ids in the training cases. It is a judgement that separates a texture, such as membranes,
# from a set of organs that also fills the field of view.
MAX_TEXTURE_CLASSES = 6


def can_mirror_borders(recipe: Recipe, dataset: Dataset) -> bool:
    """Return whether any sample can have a mirrored border."""
    has_background_ends = all(
        all(stats.image_stats.has_background_ends) and stats.image_stats.border_class_id is None
        for stats in dataset.training_stats
    )
    return recipe.border == "mirror" or (recipe.border == "auto" and not has_background_ends)


def _is_texture(dataset: Dataset, has_instances: bool) -> bool:
    """Return whether most labels are a texture, such as cells or membranes, that is valid when mirrored."""
    case_stats = dataset.training_stats
    if has_instances:
        is_texture = [len(stats.class_voxel_counts) > MANY_INSTANCES_THRESHOLD for stats in case_stats]
    elif len(dataset.training_class_ids) > MAX_TEXTURE_CLASSES:
        return False
    else:
        is_texture = [stats.is_texture for stats in case_stats]
    return 2 * sum(is_texture) > len(case_stats)


def _select_label_fill(dataset: Dataset) -> int:
    """Return the ignore class if it covers the border of most training cases, or else the background."""
    ignore_id = class_roles.find_lowest_ignored_id(dataset.class_names)
    border_ids = [stats.image_stats.border_class_id for stats in dataset.training_stats]
    if ignore_id is not None and 2 * border_ids.count(ignore_id) > len(border_ids):
        return ignore_id
    return dataset.background


def build_render_options(
    request: Request, dataset: Dataset, has_instances: bool, caches: Caches
) -> RenderOptions:
    """Return the render options, without `mix`. Raise `UsageError` for an invalid class option."""
    recipe, options, class_names = request.recipe, request.options, dataset.class_names
    label_fill = _select_label_fill(dataset) if recipe.label_fill is None else recipe.label_fill
    if isinstance(label_fill, str):
        ids_by_name = {name.lower(): class_id for class_id, name in class_names.items()}
        if label_fill.lower() not in ids_by_name:
            remedy = suggest_choice(label_fill, ids_by_name) if ids_by_name else "use its class id"
            raise UsageError(f"label_fill: the dataset has no class named '{label_fill}'; {remedy}")
        label_fill = ids_by_name[label_fill.lower()]
    left_right_pairs = class_roles.find_left_right_pairs(class_names, dataset.training_class_ids)
    if left_right_pairs and recipe.has_mirroring_step and options.swap_labels is None:
        first_name, second_name = (class_names[class_id] for class_id in left_right_pairs[0])
        pairs = class_roles.format_swap_pairs(left_right_pairs)
        raise UsageError(
            f"the recipe mirrors, which would put {first_name} where {second_name} belongs",
            remedies=[
                Remedy("to exchange such classes in mirrored samples", options={"swap_labels": pairs}),
                Remedy("to keep each class as it is", options={"swap_labels": "none"}),
            ],
        )
    swaps = options.swap_labels or ()
    known_ids = {*class_names, *dataset.class_ids}
    if unknown_ids := [class_id for class_id in itertools.chain(*swaps) if class_id not in known_ids]:
        raise UsageError(
            f"`swap_labels`: the dataset has no class {format_class_ids(unknown_ids)};"
            f" its classes are {format_class_ids(dataset.class_ids, 12)}"
        )
    return RenderOptions(
        border=recipe.border,
        interpolation=recipe.interpolation,
        label_interpolation="nearest" if recipe.labels == "auto" else recipe.labels,
        background=dataset.background,
        label_fill=label_fill,
        swapped_classes=swaps,
        ignore_class_id=class_roles.find_lowest_ignored_id(class_names),
        avoid_mirrored_labels=recipe.border == "auto" and not _is_texture(dataset, has_instances),
        renumber_mirrored_instances=has_instances
        and not (dataset.structures or dataset.analysis.labels.is_series),
        reconnect_thin_labels=recipe.labels == "auto",
        rater_masks=find_rater_masks(dataset, swaps, caches),
        has_instances=has_instances,
    )
