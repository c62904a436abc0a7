"""Check that a recipe's `random_contrast` steps suit the dataset's channels and classes."""

from copy import replace

import numpy as np

from augctl.analysis.class_roles import infer_roles_from_names
from augctl.analysis.class_shapes import MIN_CASE_COUNT
from augctl.core.class_ids import format_class_ids
from augctl.core.errors import DataError, UsageError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.options import MixRequest
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.dataset.model import Dataset
from augctl.mixing import lesion_classes
from augctl.parallel.pool import Pool
from augctl.pipeline.recipes import Recipe, RecipeStep

OPERATION_NAME = "random_contrast"
PHYSICAL_MODALITY_NAMES = {"ct": "CT", "quantitative": "quantitative, such as PET or ADC"}
# A splice accepts organs as well as lesions, so its analysis assigns the roles without requiring a lesion.
ROLE_ANALYSIS_REQUEST = MixRequest(method="splice")


def list_contrast_steps(recipe: Recipe) -> list[RecipeStep]:
    return [step for step in recipe.active_steps if step.op == OPERATION_NAME]


def check_channels(recipe: Recipe, dataset: Dataset) -> list[Notice]:
    """Raise `UsageError` if a step names a channel with a physical unit, or has no other channel to change.

    Return a warning if a step skips such a channel.
    """
    notices: list[Notice] = []
    for step in list_contrast_steps(recipe):
        requested = step.settings["channels"]
        modalities = {
            (index, channel.modality)
            for stats in dataset.training_stats
            for index, channel in enumerate(stats.image_stats.channels)
            if not isinstance(requested, list) or index in requested
        }
        physical_channels = [
            f"channel {index} ({PHYSICAL_MODALITY_NAMES[modality]})"
            for index, modality in sorted(modalities)
            if modality in PHYSICAL_MODALITY_NAMES
        ]
        if not physical_channels:
            continue
        cause = f"{OPERATION_NAME} would invalidate the physical unit of {format_list(physical_channels, 4)}"
        if requested is None and any(modality == "relative" for _, modality in modalities):
            notices = [WarningNotice(f"{cause}, so it changes only channels without a unit")]
            continue
        remedy = Remedy("to keep the unit, list only channels without one in the step's channels key")
        if requested is None:
            remedy = Remedy("to keep the unit", options={"recipe": "default"})
        override = Remedy("if the values need no unit", options={"modality": "relative"})
        raise UsageError(cause, remedies=[remedy, override])
    return notices


def check_classes(
    recipe: Recipe, dataset: Dataset, mix_request: MixRequest | None, has_instances: bool, pool: Pool
) -> list[Notice]:
    """Return a warning if `recipe` has a random contrast and a class is a lesion."""
    if not list_contrast_steps(recipe):
        return []
    request = replace(ROLE_ANALYSIS_REQUEST, lesion_labels=mix_request.lesion_labels if mix_request else ())
    if not (lesion_ids := _infer_lesion_ids(dataset, request, has_instances, pool)):
        return []
    return [
        WarningNotice(
            f"the labels seem to include lesions (class {format_class_ids(lesion_ids, 8)}), and"
            f" {OPERATION_NAME} removes the contrast that identifies a lesion, which can lower Dice;"
            " unless they are organs, use `recipe='default'`"
        )
    ]


def _infer_lesion_ids(dataset: Dataset, request: MixRequest, has_instances: bool, pool: Pool) -> list[int]:
    """Return the classes that the user, the class names or the variation between patients mark as lesions."""
    class_ids = [class_id for class_id in dataset.training_class_ids if class_id != dataset.background]
    can_compare_shapes = (
        not has_instances
        and len(dataset.lineage.originals_by_group) > 1
        and sum(stats.label_extent is not None for stats in dataset.training_stats) >= MIN_CASE_COUNT
    )
    # Without evidence, carvemix assumes that the foreground is a lesion. That would be a false warning here.
    if not (can_compare_shapes or request.lesion_labels or dataset.description.lesion):
        roles = infer_roles_from_names(dataset.class_names, class_ids)
        return [class_id for class_id in class_ids if roles[class_id] == "lesion"]
    try:
        options = lesion_classes.find_lesions(dataset, request, has_instances, pool).options
    except DataError:  # No case has a class that could be a lesion.
        return []
    return [class_id for class_id in class_ids if options.is_lesion(np.array(class_id))]
