"""Datasets with a dataset.json: nnU-Net v2 metadata, or a Decathlon or MONAI datalist."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from typing import Any

from augctl.analysis import class_roles
from augctl.core.errors import DataError
from augctl.core.problems import Problem, ProblemType
from augctl.discovery.layouts import names
from augctl.discovery.layouts.listed_cases import make_listed_templates, resolve_listed_path
from augctl.discovery.model import (
    AUGMENTED_KEY,
    TEST,
    TRAIN,
    VAL,
    CaseFiles,
    Discovery,
    OutputCase,
    Split,
    make_single_label,
)
from augctl.discovery.tree import DATASET_FILE, FileTree
from augctl.io.formats import split_extension
from augctl.io.text import format_json, read_json

NNUNET, DECATHLON = "nnU-Net", "Decathlon"
DATALIST_PATTERN = re.compile(r"[^/]*(dataset|datalist|fold)[^/]*\.json", re.IGNORECASE)
FOLD_DATALIST = re.compile(r".*_fold\d+\.json")
TRAINING_KEY, VALIDATION_KEY = "training", "validation"
SPLIT_BY_KEY = {"training": TRAIN, AUGMENTED_KEY: TRAIN, "validation": VAL, "test": TEST, "testing": TEST}
METADATA_KEYS = (
    "labels",
    "channel_names",
    "modality",
    "numTraining",
    "file_ending",
    "dataset",
    *SPLIT_BY_KEY,
)
ITEM_KEYS = ("label", "fold")
type DiscoverFunction = Callable[[], Discovery | None]


def apply_dataset_json(tree: FileTree, discover: DiscoverFunction) -> Discovery | None:
    """Return the cases from `discover` or from a dataset.json's lists, with that file's metadata."""
    path = tree.find_file(DATASET_FILE) or _find_datalist(tree)
    if path is None:
        return discover()
    listing_path, content = str(tree.root / path), read_json(tree.root / path)
    if not isinstance(content, dict):
        raise DataError(
            f"{listing_path}: expected an object with keys such as labels, found {type(content).__name__};"
            " correct it"
        )
    canonical_keys = {key.lower(): key for key in METADATA_KEYS}
    metadata = {canonical_keys.get(key.strip().lower(), str(key)): value for key, value in content.items()}
    try:
        discovery = _collect_cases(tree, metadata, listing_path, discover)
        class_names = _parse_class_names(metadata.get("labels", {}))
        channel_names = _parse_channel_names(metadata.get("channel_names") or metadata.get("modality") or {})
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f"{listing_path}: expected labels, channels and files in the format of nnU-Net or the Decathlon"
            f" ({error}); correct it"
        ) from None
    if discovery is None:
        return None
    # A list or a manifest may hold some of these cases out later.
    training_directory_ids = {case.id for case in discovery.cases if case.split == TRAIN}
    items_by_label = _index_items_by_label(tree, metadata, listing_path)
    output_path = DATASET_FILE if path.lower() == DATASET_FILE else path
    writer = _DatasetJsonWriter(output_path, metadata, items_by_label, training_directory_ids)
    layout = DECATHLON if is_decathlon(metadata) else NNUNET
    cases = (replace(case, channel_names=channel_names or case.channel_names) for case in discovery.cases)
    return replace(
        discovery,
        layout=layout if discovery.layout in ("", "two folders") else discovery.layout,
        cases=tuple(cases),
        class_names=class_names or discovery.class_names,
        metadata={**discovery.metadata, **metadata},
        rewritten_paths=discovery.rewritten_paths | {path},
        metadata_writers=(*discovery.metadata_writers, writer),
    )


def _find_datalist(tree: FileTree) -> str | None:
    """Return the only datalist whose first training image is in DATA. MONAI's has no fixed name."""
    candidates = []
    for path in filter(DATALIST_PATTERN.fullmatch, tree.files):
        with suppress(DataError, LookupError, TypeError):
            datalist = read_json(tree.root / path)
            image = (datalist["training"] or datalist[AUGMENTED_KEY])[0]["image"]
            if tree.find_file(resolve_listed_path(tree, image if isinstance(image, str) else image[0], path)):
                candidates.append(path)
    candidates = [path for path in candidates if not FOLD_DATALIST.fullmatch(path)] or candidates
    return candidates[0] if len(candidates) == 1 else None


def _index_items_by_label(
    tree: FileTree, metadata: dict[str, Any], listing_path: str
) -> dict[str | None, dict[str, Any]]:
    """Return each listed item by its label path, without values that name images, which samples lack."""
    items_by_label: dict[str | None, dict[str, Any]] = {}
    items = (item for key in SPLIT_BY_KEY for item in metadata.get(key, ()) if isinstance(item, dict))
    for item in items:
        fields = {key.lower() if key.lower() in ITEM_KEYS else key: value for key, value in item.items()}
        if fields.get("label"):
            label = resolve_listed_path(tree, os.path.expandvars(fields["label"]), listing_path)
            items_by_label[label] = {
                key: value for key, value in fields.items() if not _has_image_path(value)
            }
    return items_by_label


def _has_image_path(value: Any) -> bool:
    return any(split_extension(str(part))[1] for part in (value if isinstance(value, list) else [value]))


def _collect_cases(
    tree: FileTree, metadata: dict[str, Any], listing_path: str, discover: DiscoverFunction
) -> Discovery | None:
    def resolve_path(path: str) -> str:
        return resolve_listed_path(tree, os.path.expandvars(path), listing_path)

    def parse_item(name: str | None, item: Any, split: Split) -> CaseFiles:
        item = (
            {"image": item} if isinstance(item, str) else {key.lower(): value for key, value in item.items()}
        )
        entry = item.get("images") or item["image"]
        images = tuple(map(resolve_path, [entry] if isinstance(entry, str) else entry))
        if not images:
            raise ValueError("a case lists no images")
        label = resolve_path(item["label"]) if item.get("label") else None
        case_id = names.get_stem(label or images[0]) if name is None else name
        files = (*images, label) if label else images
        templates = make_listed_templates(case_id, files, len(images), listing_path)
        return CaseFiles(case_id, images, make_single_label(label), templates, split=split)

    if "dataset" in metadata:
        listed_cases = [parse_item(name, item, TRAIN) for name, item in metadata["dataset"].items()]
        return Discovery(tree.root, NNUNET, names.finalize_cases(listed_cases))
    listed_cases = [
        parse_item(None, item, split) for key, split in SPLIT_BY_KEY.items() for item in metadata.get(key, ())
    ]
    discovery = discover()
    if discovery is None:
        return Discovery(tree.root, "", names.finalize_cases(listed_cases)) if listed_cases else None
    held_out_splits = {case.label: case.split for case in listed_cases if case.label and case.split != TRAIN}
    cases = (
        replace(case, split=held_out_splits.get(case.label or "", case.split)) for case in discovery.cases
    )
    cause = f"listed in {os.path.basename(listing_path)}, but does not exist"
    problems = [
        Problem((case.label,), cause, ProblemType.INCOMPLETE_CASE)
        for case in listed_cases
        if case.split == TRAIN and case.label and not tree.find_file(case.label)
    ]
    return replace(discovery, cases=tuple(cases), unpaired=(*discovery.unpaired, *problems))


def _parse_channel_names(table: Any) -> tuple[str, ...]:
    """Return the channel names in index order, from a mapping by index, a list or a single name."""
    if isinstance(table, dict):
        return tuple(str(table[key]) for key in sorted(table, key=int))
    return (table,) if isinstance(table, str) else tuple(map(str, table))


def _parse_class_names(labels: dict[str, Any]) -> dict[int, str]:
    """Return names by class id. With nnU-Net's regions, a class is named after its smallest region."""
    if all(key.strip().isdigit() and isinstance(name, str) for key, name in labels.items()):
        return {int(key): name for key, name in labels.items()}
    regions = {name: value if isinstance(value, list) else [value] for name, value in labels.items()}
    largest_first = sorted(regions, key=lambda name: -len(regions[name]))
    return {int(value): name for name in largest_first for value in regions[name]}


@dataclass(frozen=True)
class _DatasetJsonWriter:
    path: str
    metadata: dict[str, Any]
    items_by_label: dict[str | None, dict[str, Any]]
    training_directory_ids: set[str]

    def format_files(self, output_cases: Sequence[OutputCase]) -> dict[str, str]:
        """Return the metadata with the counts, lists and file extension of `output_cases`."""
        metadata = self.metadata
        test_items = (item for key in ("test", "testing") for item in metadata.get(key, ()))
        has_test_objects = all(isinstance(item, dict) for item in test_items)

        def make_item(case: OutputCase) -> Any:
            images = [f"./{path}" for path in case.images]
            image = images[0] if len(images) == 1 else images
            if not case.label:
                return {"image": image} if has_test_objects else image
            return {"image": image, "label": f"./{case.label}"} | self.items_by_label.get(case.host.label, {})

        if is_decathlon(metadata):
            training = [case for case in output_cases if case.host.split == TRAIN]
        else:  # nnU-Net counts every case in imagesTr, and takes its split from the folds.
            training = [case for case in output_cases if case.host.id in self.training_directory_ids]
        updated: dict[str, Any] = metadata | {"numTraining": len(training)}
        if isinstance(labels := metadata.get("labels"), dict) and "channel_names" in metadata:
            updated["labels"] = class_roles.normalize_nnunet_labels(labels)
        for key in metadata.keys() & {"channel_names", "modality"}:  # The description may rename channels.
            channel_names = output_cases[0].host.channel_names
            if channel_names != _parse_channel_names(metadata.get("channel_names") or metadata[key] or {}):
                updated[key] = {str(index): name for index, name in enumerate(channel_names)}
        if "file_ending" in metadata:
            updated["file_ending"] = split_extension(training[0].images[0])[1]
        if "dataset" in metadata:
            updated["dataset"] = {case.id: {"images": case.images, "label": case.label} for case in training}
        updated.pop(AUGMENTED_KEY, None)  # `separate_samples` rebuilds that list.
        for key, split in SPLIT_BY_KEY.items():
            cases = [case for case in output_cases if case.host.split == split]
            if key in updated or (cases and split == VAL and is_decathlon(metadata)):
                updated[key] = list(map(make_item, cases))
        if "numTest" in metadata and "test" in metadata:
            updated["numTest"] = len(updated["test"])
        return {self.path: format_json(updated)}


def is_decathlon(metadata: Any) -> bool:
    """Return whether `metadata` is a Decathlon or MONAI datalist.

    A dataset that was converted for nnU-Net v2 often keeps an unused `training` list.
    """
    return isinstance(metadata, Mapping) and TRAINING_KEY in metadata and "file_ending" not in metadata
