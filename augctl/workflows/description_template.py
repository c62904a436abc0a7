"""Format a dataset's description with the detected values, for the `describe` option of `inspect`."""

from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import Any

from augctl.analysis import class_roles
from augctl.core.cache import Caches
from augctl.core.class_ids import format_class_id
from augctl.core.errors import DataError
from augctl.core.grid import reverse_axes
from augctl.core.remedies import format_toml_value
from augctl.dataset.model import Dataset
from augctl.discovery.description import Description, to_class_value
from augctl.discovery.model import TRAIN, FileRole
from augctl.discovery.search import discover_cases
from augctl.discovery.tree import scan_tree

MODALITY_VALUES = {"ct": "ct", "quantitative": "quantitative", "raw": "noNorm"}  # Any other is "relative".
EXAMPLE_PATTERNS = {
    "images": "images/{case}.png",
    "labels": ["labels/{case}.png"],
    "masks": {"brain": "brain/{case}.png"},
}


def format_description_template(data_path: Path, dataset: Dataset, has_instances: bool | None) -> str:
    """Return the description as TOML. Example values are commented out, so saving it changes nothing."""
    description = dataset.description
    patterns = _collect_patterns(dataset.inventory.discovery.roles)
    detected = {key: patterns[key] for key in _find_equivalent_pattern_keys(data_path, dataset, patterns)}
    examples = EXAMPLE_PATTERNS | patterns
    held_out_count = sum(case.split != TRAIN for case in dataset.inventory.cases)
    ignore_id = class_roles.find_lowest_ignored_id(dataset.class_names)
    ignore_value = None if ignore_id is None else to_class_value(ignore_id)
    class_names = {
        format_class_id(class_id): name
        for class_id, name in sorted(dataset.class_names.items())
        if class_id != ignore_id
    }
    grid = dataset.training_stats[0].grid
    axis_count = 3 if grid.shape[0] > 1 else 2
    spacing = [round(length, 4) for length in reverse_axes(grid.spacing)][:axis_count]
    background, modality = to_class_value(dataset.background), _find_common_modality(dataset)
    exif = dataset.analysis.labels.options.exif
    entries: list[tuple[str, Any, Any, str]] = [  # (key, detected value, example, comment)
        ("images", detected.get("images"), examples["images"], "one pattern per channel"),
        ("labels", detected.get("labels"), examples["labels"], "the training targets"),
        ("masks", detected.get("masks"), examples["masks"], "transformed with the label, but not targets"),
        ("patient", description.patient, r"^(\d+)_", "matches the patient id in a case's name or path"),
        ("held_out", None, "test*", f"cases that are only copied; currently {held_out_count}"),
        ("training", None, "external", "cases under an unknown split that are for training"),
        ("skipped_cases", None, ["scan7"], "cases and unpaired files to leave out"),
        ("inverted_cases", None, ["scan7"], "cases whose binary mask has its two values exchanged"),
        ("negative_cases", None, "normal*", "images that have no label file because they show nothing"),
        ("columns", None, {"PID": "patient"}, "case, split, fold, patient, group or ignore"),
        ("ignored_tables", None, ["results.csv"], "tables and lists that define no split"),
        ("distinct", None, [["scan1", "scan2"]], "cases that are not near-duplicates of each other"),
        ("folds", None, "splits_final.json", "the file that defines the folds, or false for none"),
        ("classes", class_names or None, {1: "kidney", 2: "tumour"}, "class names by id"),
        ("class_map", None, {128: 127, 9: "background"}, "merges or drops classes, by value or name"),
        ("optional_structures", None, ["tumour"], "structures that are absent where a case has no file"),
        ("background", background, None, "the class of voxels outside the field of view"),
        ("ignore", ignore_value, 255, 'the class of unlabelled voxels, or "none"'),
        ("instances", has_instances, False, "whether label values are instance ids, not class ids"),
        ("lesion", None, ["tumour"], "the classes that carvemix pastes"),
        ("region", None, "brain", "the mask or classes in which a lesion may be placed"),
        ("modality", modality, "mri", "ct, mri, pet, adc, relative or quantitative"),
        ("channel_names", None, ["CT", "PET"], "the names in nnU-Net's dataset.json"),
        ("case_spacing", None, {"scan7": spacing}, "in mm, for some cases"),
        ("spacing", None, spacing, "in mm, if the files' spacing is missing or wrong"),
        ("threshold", None, 0.5, "the smallest foreground value of a soft label"),
        ("alpha", None, "mask", 'whether the alpha band of a label is the "mask", or to "ignore"'),
        ("label_grid", None, "image", "for a label on another grid: image, header or resize"),
        ("channel_grid", None, "header", "resamples channels on other grids onto the label's"),
        ("label_orientation", None, "x,-y", "the label's axes along the image's, if it is mirrored"),
        ("label_pairing", None, {"scan7": "labels/8.png"}, "labels that are not named after their images"),
        ("check_alignment", None, False, "whether to stop if labels do not follow the images' edges"),
        (
            "exif",
            exif,
            "shown",
            'whether labels match a JPEG with an EXIF orientation as "shown" or as "stored"',
        ),
    ]
    lines = [
        "# Save this as augctl.toml in DATA, or pass it as the dataset option. Every key is optional.",
        f"# layout: {dataset.inventory.discovery.layout}",
    ]
    for key, detected_value, example, comment in entries:
        if (value := description.raw_entries.get(key, detected_value)) is None:
            lines.append(f"# {key} = {format_toml_value(example)}  # {comment}")
        else:
            lines.append(f"{key} = {format_toml_value(value)}  # {comment}")
    return "".join(f"{line}\n" for line in lines)


def _find_common_modality(dataset: Dataset) -> str | list[str] | None:
    """Return the modality of each image, one value if all are equal, or None if the cases disagree."""
    modality_combinations = {
        tuple(channel.modality for channel in stats.image_stats.channels if channel.band_index == 0)
        for stats in dataset.training_stats
    }
    if len(modality_combinations) > 1:
        return None
    [modalities] = modality_combinations
    values = [MODALITY_VALUES.get(modality, "relative") for modality in modalities]
    return values[0] if len(set(values)) == 1 else values


def _collect_patterns(all_roles: Sequence[FileRole]) -> dict[str, Any]:
    """Return the detected path patterns by description key, each as a list or as a dict by name."""
    patterns_by_key: dict[str, Any] = {}
    for key in ("images", "labels", "masks"):
        roles = [role for role in all_roles if role.role == key.removesuffix("s")]
        if not roles or not all(role.pattern for role in roles):
            continue
        is_named = all(role.name for role in roles) and (key != "labels" or len(roles) > 1)
        patterns = (
            {role.name: role.pattern for role in roles} if is_named else [role.pattern for role in roles]
        )
        patterns_by_key[key] = (_merge_structure_patterns(roles) if key == "labels" else None) or patterns
    return patterns_by_key


def _merge_structure_patterns(roles: Sequence[FileRole]) -> list[str] | None:
    """Return one pattern with {class} if the patterns of `roles` differ only in the structure's name."""
    # Reversing the strings replaces the last occurrence of the name.
    patterns = {role.pattern[::-1].replace(role.name[::-1], "{class}"[::-1], 1)[::-1] for role in roles}
    return list(patterns) if len(roles) > 1 and len(patterns) == 1 and "{class}" in min(patterns) else None


def _find_equivalent_pattern_keys(data_path: Path, dataset: Dataset, patterns: dict[str, Any]) -> list[str]:
    """Return the keys of `patterns` that, if written in a description, yield exactly the detected cases."""

    def discover_case_files(description: Description) -> object:
        discovery = discover_cases(tree, description, data_path if data_path.is_file() else None, {})
        cases = [(case.id, case.images, case.labels, case.masks, case.templates) for case in discovery.cases]
        return cases, set(discovery.unpaired)

    tree = scan_tree(dataset.root, None, Caches())
    for keys in (list(patterns), [key for key in patterns if key != "images"]):
        overrides: dict[str, Any] = {
            key: tuple(patterns[key].items())
            if isinstance(patterns[key], dict)
            else tuple(("", pattern) for pattern in patterns[key])
            for key in keys
        }
        with suppress(DataError):
            candidate = replace(dataset.description, **overrides)
            if discover_case_files(candidate) == discover_case_files(dataset.description):
                return keys
    return []
