"""The output layout of nnU-Net v2, into which any dataset can be converted."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from typing import Any, ClassVar

from msgspec import Raw

from augctl.analysis import class_roles
from augctl.analysis.case_analysis import CaseAnalysis
from augctl.analysis.overlaps import find_parts
from augctl.core.class_ids import format_class_id
from augctl.core.errors import DataError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.options import RenderOptions
from augctl.core.problems import make_error
from augctl.core.strings import format_list
from augctl.dataset.modality_checks import check_modalities
from augctl.dataset.model import Dataset
from augctl.discovery.description import Description
from augctl.discovery.model import TEST, CaseFiles, OutputCase
from augctl.discovery.tree import DATASET_FILE
from augctl.io.text import format_json
from augctl.output.layouts.base import CasePaths, OtherFiles, copy_inputs
from augctl.output.layouts.nnunet_channels import choose_channel_names, plan_channels
from augctl.output.schema import ConversionEntry
from augctl.splits.folds import Folds

READER_KEY = "overwrite_image_reader_writer"
COPIED_KEYS = (
    "name",
    "description",
    "reference",
    "licence",
    "license",
    "release",
    "citation",
    "converted_by",
)


class NnunetLayout:
    keeps_encoding: ClassVar[bool] = False

    def __init__(self, dataset: Dataset, render: RenderOptions, instances: bool, originals: bool) -> None:
        problems, held_out = dataset.analysis.problems, dataset.lineage.held_out
        if originals and (errors := [problem.cause for problem in problems if problem.case_id in held_out]):
            raise DataError(*errors)  # `distinct` allows an unreadable held-out case only if it is copied.
        if mixed_modalities := list(check_modalities(dataset.inventory, dataset.analysis, needs_name=True)):
            raise make_error(mixed_modalities, dataset.root)
        self._dataset = dataset
        analyses = [dataset.analysis.cases[case_id] for case_id in dataset.stats if not instances]
        self._parts = find_parts((case.stats.class_voxel_counts, case.overlaps) for case in analyses)
        self._entry, self.notices = _plan_conversion(dataset, render, instances, self._parts)
        self.conversion: ConversionEntry | None = self._entry
        self.description = Description()
        self.is_for_nnunet = True
        self.notices += _report_overlaps(dataset, analyses, self._parts)
        reader, extension = dataset.inventory.discovery.metadata.get(READER_KEY), self._entry.ending
        if reader and not _get_reader(dataset, extension):
            reason = f"{reader} may not support {extension} files"
            self.notices.append(Notice(f"{READER_KEY} is omitted from {DATASET_FILE}, because {reason}"))
        if instances:
            text = "nnU-Net segments classes, so all instances became class 1"
            self.notices.append(WarningNotice(f"{text}; `instances=False` keeps each id as a class"))

    def adapt_folds(self, folds: Folds) -> Folds:
        return replace(folds, mixing_keys={})  # splits_final.json is the only statement of the folds.

    def locate_original(self, case: CaseFiles) -> CasePaths:
        return self._locate_case(case, case.id)

    def locate_sample(self, host: CaseFiles, suffix: str, steps: Raw) -> CasePaths:
        return self._locate_case(host, host.id + suffix)

    def list_other_files(self, output_cases: Sequence[OutputCase], sidecars: OtherFiles) -> OtherFiles:
        metadata = _describe_dataset(self._dataset, self._entry, self._parts, output_cases)
        return copy_inputs(self._dataset, self._list_documents()) | {DATASET_FILE: format_json(metadata)}

    def list_omitted_files(self) -> list[str]:
        kept_paths = {DATASET_FILE, *self._list_documents()}
        paths = [path for path in self._dataset.inventory.other_paths if path not in kept_paths]
        for case in self._dataset.cases:
            paths += [*dict(case.sidecars), *(path for mask in case.masks for path in mask.paths)]
        return paths

    def _locate_case(self, source: CaseFiles, case_id: str) -> CasePaths:
        entry, split = self._entry, "Ts" if source.split == TEST else "Tr"
        file_count = 1 if entry.colour else entry.channels
        images = tuple(f"images{split}/{case_id}_{index:04}{entry.ending}" for index in range(file_count))
        label_paths = {"": f"labels{split}/{case_id}{entry.ending}"} if source.labels else {}
        return CasePaths((*images, *label_paths.values()), images, label_paths, {})

    def _list_documents(self) -> list[str]:
        inventory = self._dataset.inventory
        return [
            path
            for path in inventory.redaction.documents
            if "/" not in path
            and not path.lower().endswith(("csv", "tsv"))
            and path not in inventory.rewritten_paths
        ]


def _plan_conversion(
    dataset: Dataset, render: RenderOptions, instances: bool, parts: Mapping[int, list[int]]
) -> tuple[ConversionEntry, list[Notice]]:
    storages, grids = dataset.storage.values(), [stats.grid for stats in dataset.stats.values()]
    dtypes = {file.dtype for storage in storages for file in storage.images}
    is_png = dtypes <= {"uint8", "uint16"} and all(grid.is_2d_image for grid in grids)
    channel_count, is_colour, notices = plan_channels(dataset, is_png)
    extension = ".png" if is_png else ".nii.gz"
    # nnU-Net finds a slice's axis by its spacing, unless the file is 2D. Its nibabel readers take only 3D.
    is_2d = all(1 in grid.shape for grid in grids) and not is_png
    is_2d = is_2d and not _get_reader(dataset, extension).startswith("Nibabel")
    ignored_ids = class_roles.find_ignored_class_ids(dataset.class_names)
    if instances:
        class_map = {render.background: 0} | dict.fromkeys(ignored_ids, 2)
    else:
        class_ids = {render.background, render.label_fill, *dataset.class_ids}
        # A structure that its parts always cover is only a region, and needs no id.
        class_ids |= {*dataset.analysis.labels.class_names, *dataset.structures} - parts.keys()
        class_ids |= {*itertools.chain(*(pair for pair in render.swapped_classes if class_ids & {*pair}))}
        # nnU-Net needs consecutive ids, with the background first and `ignore` last.
        ordered_ids = sorted(
            class_ids, key=lambda value: (value != render.background, value in ignored_ids, value)
        )
        ignore_index = len(class_ids - ignored_ids)
        class_map = {value: min(index, ignore_index) for index, value in enumerate(ordered_ids)}
    return ConversionEntry(
        extension, channel_count, is_colour, class_map, 1 if instances else None, is_2d
    ), notices


def _report_overlaps(
    dataset: Dataset, analyses: Sequence[CaseAnalysis], parts: Mapping[int, list[int]]
) -> Iterator[Notice]:
    def get_name(class_id: int) -> str:
        return _get_class_name(dataset, class_id)

    if regions := [
        f"{get_name(key)} ({format_list(map(get_name, ids))})" for key, ids in parts.items() if ids
    ]:
        yield Notice(f"structures that contain others are nnU-Net regions: {format_list(regions)}")
    pairs = {
        (part, parent) for case in analyses for part, counts in case.overlaps.items() for parent in counts
    }
    if lost := [
        " over ".join(map(get_name, pair)) for pair in sorted(pairs) if pair[0] not in parts[pair[1]]
    ]:
        yield Notice(
            f"where structures partly overlap, the label has only the smaller: {format_list(lost, 3)}"
        )


def _get_reader(dataset: Dataset, extension: str) -> str:
    """Return the reader that DATA's dataset.json selects, if it can read files with `extension`."""
    metadata = dataset.inventory.discovery.metadata
    name = str(metadata.get(READER_KEY) or "")
    reads_nifti = name.startswith(("Nibabel", "SimpleITK")) and extension == ".nii.gz"
    return name if reads_nifti or str(metadata.get("file_ending")).lower() == extension else ""


def _describe_dataset(
    dataset: Dataset,
    conversion: ConversionEntry,
    parts: Mapping[int, list[int]],
    output_cases: Sequence[OutputCase],
) -> dict[str, Any]:
    """Return the content of OUT's dataset.json."""
    source: dict[str, Any] = dict(dataset.inventory.discovery.metadata)
    metadata = {key: source[key] for key in COPIED_KEYS if key in source}
    channel_names = choose_channel_names(dataset, conversion.channels, conversion.colour)
    metadata["channel_names"] = {str(index): name for index, name in enumerate(channel_names)}
    if "regions_class_order" in source and "labels" in source and not conversion.others:
        regions = {name: _map_class_ids(value, conversion) for name, value in dict(source["labels"]).items()}
        metadata["labels"] = class_roles.normalize_nnunet_labels(regions)
        if (ignore_id := class_roles.find_lowest_ignored_id(dataset.class_names)) is not None:
            metadata["labels"][class_roles.IGNORE_CLASS_NAME] = conversion.classes[ignore_id]
        metadata["regions_class_order"] = _map_class_ids(source["regions_class_order"], conversion)
    else:
        metadata |= _describe_classes(dataset, conversion, parts)
    if reader := _get_reader(dataset, conversion.ending):
        metadata[READER_KEY] = reader
    metadata["numTraining"] = sum(case.host.split != TEST for case in output_cases)
    return metadata | {"file_ending": conversion.ending}


def _map_class_ids(value: Any, conversion: ConversionEntry) -> Any:
    if isinstance(value, list):
        return [_map_class_ids(item, conversion) for item in value]
    return conversion.classes.get(int(value), 0) if str(value).isdigit() else value


def _get_class_name(dataset: Dataset, class_id: int) -> str:
    return dataset.class_names.get(class_id) or f"class_{format_class_id(class_id)}"


def _describe_classes(
    dataset: Dataset, conversion: ConversionEntry, parts: Mapping[int, list[int]]
) -> dict[str, Any]:
    """Return `labels` and, if any structure contains others, `regions_class_order`.

    nnU-Net paints the predicted regions in order, so each precedes its parts. One without an id of its own is
    painted as its largest part.
    """
    ignored_ids = class_roles.find_ignored_class_ids(dataset.class_names)
    class_ids = {key: value for key, value in conversion.classes.items() if value and key not in ignored_ids}
    regions = {
        source_id: [class_ids[key] for key in (source_id, *parts.get(source_id, ())) if key in class_ids]
        for source_id in (*class_ids, *parts)
        if source_id not in ignored_ids
    }
    ordered_ids = sorted(filter(regions.get, regions), key=lambda key: (-len(regions[key]), key in class_ids))
    entries: dict[str, Any] = {"background": 0} | (
        {"foreground": conversion.others} if conversion.others else {}
    )
    for source_id in ordered_ids:
        name, region = _get_class_name(dataset, source_id), regions[source_id]
        entries[f"{name}_{region[0]}" if name in entries else name] = (
            sorted(region) if region[1:] else region[0]
        )
    for source_id in ignored_ids & conversion.classes.keys():
        if conversion.classes[source_id]:
            entries[class_roles.IGNORE_CLASS_NAME] = conversion.classes[source_id]
    if all(len(region) < 2 for region in regions.values()):
        return {"labels": entries}
    return {"labels": entries, "regions_class_order": [regions[source_id][0] for source_id in ordered_ids]}
