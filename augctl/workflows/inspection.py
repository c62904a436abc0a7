"""The result of `load_dataset` as plain data, for `inspect`. Per-axis values are in (x, y, z) order."""

import math
from copy import replace
from pathlib import Path
from typing import Any

from augctl.analysis import class_roles
from augctl.analysis.case_stats import CaseStats
from augctl.core.class_ids import format_class_id
from augctl.core.errors import DataError
from augctl.core.grid import AXES
from augctl.core.problems import ProblemType, convert_error
from augctl.core.strings import format_keyword
from augctl.dataset.case_profiles import CaseProfile, build_case_profiles
from augctl.dataset.instances import has_instance_labels
from augctl.dataset.inventory import Inventory
from augctl.dataset.load import load_dataset
from augctl.dataset.model import Dataset
from augctl.discovery.model import CaseFiles
from augctl.output.layouts.source import list_omitted_files
from augctl.parallel.pool import Pool
from augctl.workflows import file_inventory
from augctl.workflows.description_template import format_description_template


def inspect_dataset(
    data: Path, inventory: Inventory, pool: Pool, include_description: bool
) -> dict[str, Any]:
    """Return the report of `augctl.inspect`."""
    dataset = load_dataset(inventory, pool)
    omitted_paths, lineage = list_omitted_files(inventory), inventory.lineage
    notices = (*file_inventory.list_notices(dataset, omitted_paths), *dataset.notices)
    notes = [notice.text for notice in notices]
    if left_right_pairs := class_roles.find_left_right_pairs(dataset.class_names, dataset.class_ids):
        swap_option = format_keyword("swap_labels", class_roles.format_swap_pairs(left_right_pairs))
        notes.append(f"the classes include left/right pairs; a recipe that mirrors needs {swap_option}")
    has_instances = dataset.description.instances
    if has_instances is None:
        try:
            has_instances = bool(dataset.training_cases) and has_instance_labels(dataset, pool)
        except DataError as error:
            problem = convert_error(error, ProblemType.AMBIGUOUS_CLASSES)
            dataset = replace(dataset, problems=(*dataset.problems, problem))
    # Groups that include a held-out case come first.
    near_duplicates = sorted(dataset.near_duplicates, key=lineage.held_out.keys().isdisjoint)
    # The report covers all labelled cases of DATA, even those that a run excludes.
    analyses = (dataset.analysis.cases.get(case.id) for case in inventory.cases if case.labels)
    labelled_stats = [analysis.stats for analysis in analyses if analysis]
    class_ids = sorted({class_id for stats in labelled_stats for class_id in stats.class_voxel_counts})
    profiles = build_case_profiles(inventory.cases, dataset.analysis, dataset.lineage)
    report = {
        "layout": inventory.discovery.layout,
        "files": file_inventory.describe_file_roles(dataset),
        "left_out": omitted_paths,
        "cases": [_describe_case(case, dataset, profiles) for case in inventory.cases],
        "patients": sorted(set(lineage.patients.values())),
        "evidence": lineage.describe_patients(),
        "twins": list(map(list, near_duplicates)),
        "held_back": list(dataset.excluded_ids),
        "classes": [_describe_class(class_id, labelled_stats, dataset) for class_id in class_ids],
        "instances": has_instances,
        "background": format_class_id(dataset.background),
        "alignment": {
            "rank": dataset.alignment.mean_rank,
            "worst": [{"id": case_id, "rank": rank} for case_id, rank in dataset.alignment.worst_ranks],
        },
        "notes": notes,
        "problems": dataset.format_problems(),
    }
    if include_description and dataset.training_cases:
        report["description"] = format_description_template(data, dataset, has_instances)
    return report


def _describe_case(case: CaseFiles, dataset: Dataset, profiles: dict[str, CaseProfile]) -> dict[str, Any]:
    lineage = dataset.inventory.lineage
    entry = {
        "id": case.id,
        "split": case.split,
        "patients": sorted(
            {lineage.all_patients.get(origin, origin) for origin in lineage.get_origins(case.id)}
        ),
        "images": list(case.images),
        "label": case.label,
        "labels": [path for label in case.labels for path in label.paths],
        "masks": {mask.name: mask.paths[0] for mask in case.masks},
    }
    if not (case.labels and (analysis := dataset.analysis.cases.get(case.id))):
        return entry
    stats, storage, profile = analysis.stats, analysis.storage, profiles[case.id]
    axes = [2, 1, 0] if stats.grid.shape[0] > 1 else [2, 1]
    channel_names = case.channel_names if len(case.channel_names) == len(stats.image_stats.channels) else ()
    return entry | {
        "size": [stats.grid.shape[axis] for axis in axes],
        "spacing_mm": [stats.grid.spacing[axis] for axis in axes] if stats.grid.is_metric else None,
        "types": [file.dtype for file in (*storage.images, storage.label)],
        "mirrored": [AXES[axis] for axis in axes if not stats.image_stats.has_background_ends[axis]],
        "channels": [
            {
                "name": channel_names[index] if channel_names else None,
                "kind": channel.modality,
                "modality": profile.acquisitions[channel.image_index].technique,
                "sequence": profile.acquisitions[channel.image_index].sequence,
                "constant": index in profile.constant_channels,
                "low": channel.scaling.to_real(channel.min_value),
                "high": channel.scaling.to_real(channel.max_value),
                "background": channel.scaling.to_real(channel.background_value),
                "flat": channel.has_constant_background,
            }
            for index, channel in enumerate(stats.image_stats.channels)
        ],
        "cluster": profile.cluster,
        "classes": stats.class_voxel_counts,
    }


def _describe_class(class_id: int, labelled_stats: list[CaseStats], dataset: Dataset) -> dict[str, Any]:
    case_stats = [stats for stats in labelled_stats if class_id in stats.class_voxel_counts]
    volume_ml = None
    if all(stats.grid.is_metric and stats.grid.shape[0] > 1 for stats in case_stats):
        volumes = (stats.class_voxel_counts[class_id] * math.prod(stats.grid.spacing) for stats in case_stats)
        volume_ml = sum(volumes) / 1000
    return {
        "class": format_class_id(class_id),
        "name": dataset.class_names.get(class_id),
        "cases": len(case_stats),
        "voxels": sum(stats.class_voxel_counts[class_id] for stats in case_stats),
        "ml": volume_ml,
    }
