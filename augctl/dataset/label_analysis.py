"""Decide what the values of a dataset's labels mean, without decoding any image."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

from augctl.analysis import class_roles, label_values
from augctl.analysis.label_stats import LabelStats, LabelTask, measure_label
from augctl.core.class_ids import format_class_id, format_class_ids
from augctl.core.errors import UsageError
from augctl.core.notices import Notice
from augctl.core.options import DecodeOptions
from augctl.core.strings import format_count
from augctl.dataset import class_map, similar_classes
from augctl.dataset.inventory import Inventory
from augctl.discovery.merged_labels import list_merge_targets
from augctl.discovery.model import CaseFiles, Discovery, list_training_cases
from augctl.io.case_files import HashedFiles
from augctl.parallel.pool import Pool


@dataclass(frozen=True)
class LabelAnalysis:
    """What the values of the labels mean. It is the same for every case, held-out ones included."""

    options: DecodeOptions
    background: int
    class_names: dict[int, str]  # from the metadata and the description, without those in file headers
    stats: dict[str, LabelStats]  # by case id
    notices: list[Notice]
    lossy_paths: list[str]  # the labels that are JPEG files
    graded: dict[str, LabelStats]  # by path, the labels that may be means of raters, before any is decoded
    similar_groups: list[list[int]]  # Each group of class ids may be one class, if they look alike.

    @property
    def is_series(self) -> bool:
        """Whether the cases are 4D series with a label for each frame."""
        return any(stats.is_series for stats in self.stats.values())


def get_hashed_files(inventory: Inventory, case: CaseFiles, options: DecodeOptions) -> HashedFiles:
    hashes = inventory.inputs.case_hashes[case.id]
    return HashedFiles(
        case.images, case.labels, case.masks, hashes, options, case.own_grids, case.frame, case.spacing
    )


def analyze_labels(
    inventory: Inventory, cases: Sequence[CaseFiles], pool: Pool, case_bytes: int
) -> LabelAnalysis:
    """Measure the labels repeatedly, until their decode options stop changing. One pass is typical."""
    discovery = inventory.discovery
    options = _get_initial_options(inventory)
    description = discovery.description
    mentioned = (
        description.ignore,
        description.background,
        *(item for pair in description.class_map for item in pair),
    )
    specified = label_values.SpecifiedClasses(
        names=discovery.class_names,
        ids={item for item in mentioned if isinstance(item, int)},
        merged_labels=list_merge_targets(discovery),
        are_instances=bool(description.instances),
    )

    def measure_labels(options: DecodeOptions) -> dict[str, LabelStats]:
        tasks = [LabelTask(str(discovery.root), get_hashed_files(inventory, case, options)) for case in cases]
        results = pool.map_tasks(measure_label, tasks, LabelStats | None, case_bytes, label="labels")
        return {case.id: result for case, result in zip(cases, results, strict=True) if result}

    notices, stats = [], measure_labels(options)
    lossy_paths = [
        case.label for case in cases if case.label and case.id in stats and stats[case.id].is_lossy
    ]
    graded = {
        case.label: stats[case.id]
        for case in cases
        if case.label and case.id in stats and stats[case.id].is_graded
    }
    while True:
        refined, reason = label_values.refine_decode_options(options, list(stats.values()), specified)
        if refined == options:
            break
        options, stats = refined, measure_labels(refined)
        if reason:
            notices.append(Notice(reason))
    if fringe_count := sum(count for label in stats.values() for count in label.fringe_voxel_counts.values()):
        text = f"{format_count(fringe_count, 'pixel')} with a value between classes went to the nearest class"
        notices.append(Notice(text))
    background, class_names, class_notices = _resolve_classes(discovery, list(stats.values()))
    if description.class_map and stats:
        mapping = class_map.resolve_class_map(
            discovery, options, list(stats.values()), class_names, background
        )
        if mapping:
            options = replace(options, class_map=tuple(mapping.items()))
            stats = measure_labels(options)
            mapped = replace(discovery, class_names=class_map.map_class_names(discovery.class_names, mapping))
            background, class_names, class_notices = _resolve_classes(mapped, list(stats.values()))
    if any(case.is_negative for case in inventory.cases):
        options = replace(options, blank_class_id=background)
    groups = similar_classes.find_suspect_groups(discovery, options, list(stats.values()), class_names)
    return LabelAnalysis(
        options, background, class_names, stats, notices + class_notices, lossy_paths, graded, groups
    )


def _get_initial_options(inventory: Inventory) -> DecodeOptions:
    """Return the decode options that follow from the description and the file names."""
    discovery, labels = inventory.discovery, list_training_cases(inventory.cases)[0].labels
    structures = [(label.name, 0) for label in labels] if len(labels) > 1 else []
    label_grid = discovery.description.label_grid
    return DecodeOptions(
        structure_class_ids=label_values.assign_class_ids(structures, discovery.class_names),
        threshold=discovery.description.threshold,
        files_are_instances=discovery.has_instance_files,
        exif=discovery.description.exif,
        trust_label_grid=label_grid == "image",
        label_resampling=None if label_grid == "image" else label_grid,
        spacing=discovery.description.spacing,
        alpha=discovery.description.alpha,
    )


def _resolve_classes(
    discovery: Discovery, stats: Sequence[LabelStats]
) -> tuple[int, dict[int, str], list[Notice]]:
    """Return the background id, the class names with any `ignore` class, and notices of inferences."""
    background, ignore = discovery.description.background, discovery.description.ignore
    class_names, notices = dict(discovery.class_names), []
    if ignore is None and not class_roles.find_ignored_class_ids(class_names):
        void_id = label_values.find_void_candidate(stats, class_names)
        if void_id not in (None, background) and (void_id == -1 or label_values.has_void_pattern(stats)):
            ignore = void_id
            name = class_roles.IGNORE_CLASS_NAME
            notices.append(Notice(f"the value {ignore} marks unlabelled voxels, and is read as '{name}'"))
    if isinstance(ignore, int):
        class_names[ignore] = class_roles.IGNORE_CLASS_NAME
    class_ids = {class_id for label in stats for class_id in label.class_voxel_counts}
    if background and class_ids and background not in {*class_ids, *class_names}:
        raise UsageError(
            f"`background_label`: no label contains {format_class_id(background)};"
            f" their values are {format_class_ids(sorted(class_ids))}"
        )
    if background is None or background not in {*class_ids, *class_names}:
        ignore_id = class_roles.find_lowest_ignored_id(class_names)
        background, reason = label_values.detect_background_class(stats, class_names, ignore_id)
        if reason:
            notices.append(Notice(reason))
    foreground_ids = class_ids - {background}
    if discovery.label_name and not class_names and len(foreground_ids) == 1:
        class_names[foreground_ids.pop()] = discovery.label_name
    return background, class_names, notices
