"""Adapt a recipe, or warn, where it does not suit the dataset's modality."""

from copy import replace

from augctl.core.notices import Notice, WarningNotice
from augctl.dataset.model import Dataset
from augctl.io.text import read_text
from augctl.pipeline.recipes import BUILT_IN_RECIPES, Recipe, parse_recipe

# In mm. It is a judgement that separates scanner volumes from microscopy stacks. The finest spacing in eleven
# NIfTI test datasets is 0.94 mm.
MIN_SCANNER_SPACING = 0.05
MEANT_FOR_NAMES = {"ct": "CT", "mri": "MRI", "histology": "colour images", "microscopy": "microscopy"}


def check_recipe_modality(recipe: Recipe, dataset: Dataset) -> list[Notice]:
    """Return a warning if `recipe.meant_for` does not match the dataset, or else an empty list."""
    first_stats = dataset.training_stats[0]
    grid = first_stats.grid
    channels = [
        channel for stats in dataset.training_stats for channel in stats.image_stats.intensity_channels
    ]
    modalities = {channel.modality for channel in channels}
    is_ct = "ct" in modalities
    is_colour = any(channel.band_index for channel in channels)
    is_scan = is_ct or (
        grid.affine is not None and grid.shape[0] > 1 and min(grid.spacing) > MIN_SCANNER_SPACING
    )
    is_suitable = {
        "ct": is_ct,
        "mri": "relative" in modalities and not is_colour,
        "histology": is_colour or not first_stats.image_stats.intensity_channels,
        "microscopy": not is_scan,
    }
    if recipe.meant_for is None or is_suitable[recipe.meant_for]:
        return []
    if is_ct:
        image_type = "CT"
    elif is_colour:
        image_type = "colour images"
    elif is_scan:
        image_type = "scans with no CT"
    else:
        image_type = "greyscale images with no intensity unit"
    suggested_recipe = "ct" if is_ct else "default"
    return [
        WarningNotice(
            f"the recipe is meant for {MEANT_FOR_NAMES[recipe.meant_for]}, and these are {image_type};"
            f" use `recipe='{suggested_recipe}'`, or set `modality` if the detected one is wrong"
        )
    ]


def adapt_recipe_to_diffusion(
    recipe: Recipe, dataset: Dataset, is_mixing: bool, is_converting: bool
) -> tuple[Recipe, list[Notice]]:
    """Return `recipe`, without its warp if it is the default one and the cases have gradient directions."""
    if not any(
        case.is_diffusion or any(file.has_gradients for file in dataset.storage[case.id].images)
        for case in dataset.training_cases
    ):
        return recipe, []
    notices: list[Notice] = []
    if recipe == parse_recipe(read_text(BUILT_IN_RECIPES["default"])):
        recipe = replace(recipe, steps=tuple(step for step in recipe.steps if step.op != "elastic"))
        notices.append(Notice("the default recipe does not warp diffusion series, as .bvec cannot follow"))
    elif recipe.steps:
        text = "each sample's .bvec is rotated with its anatomy, but cannot follow a warp or a shear"
        notices.append(WarningNotice(text))
    if is_converting or is_mixing:
        cause = "nnU-Net takes no .bvec" if is_converting else "a donor's frames have their own directions"
        text = f"these are diffusion series, and {cause}, so the samples' gradient directions will be wrong"
        notices.append(WarningNotice(text))
    return recipe, notices
