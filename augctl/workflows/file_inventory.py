"""Report the role of each group of files in DATA, and the files that are omitted from OUT."""

from collections.abc import Sequence
from typing import Any

from augctl.core.notices import Notice
from augctl.core.strings import format_count, format_list
from augctl.dataset.model import Dataset
from augctl.discovery.layouts import other_files
from augctl.discovery.model import AS_GIVEN, FileRole
from augctl.discovery.tree import FileTree
from augctl.importers.detection import describe_exports, find_exports

USAGE_BY_ROLE = {
    "mask": "is a mask, which is transformed with the label but is not a target",
    "none": "is not used",
}


def list_notices(dataset: Dataset, omitted_paths: Sequence[str]) -> list[Notice]:
    """Return notices about multiple or missing label files, detected masks, and unused or omitted files."""
    roles = dataset.inventory.discovery.roles
    notices: list[Notice] = []
    label_roles = [role for role in roles if role.role == "label"]
    if len(label_roles) > 1:
        names = format_list((role.name for role in label_roles), 8)
        notices.append(Notice(f"{len(label_roles)} label files for each case: {names}"))
    missing_labels = [
        (case, label)
        for case in dataset.training_cases
        for label in case.labels
        if case.label and not label.paths
    ]
    if missing_labels:
        names = format_list((f"{label.name} of {case.id}" for case, label in missing_labels), 3)
        notices.append(Notice(f"no file for {names}; each is treated as absent, not unlabelled"))
    if negative_ids := [case.id for case in dataset.cases if case.is_negative]:
        notices.append(Notice(f"negative cases, which get an empty label: {format_list(negative_ids, 3)}"))
    for role in roles:
        if (usage := USAGE_BY_ROLE.get(role.role)) and role.evidence != AS_GIVEN:
            notices.append(Notice(f"{role.pattern or role.files[0]} {usage}: {role.evidence}"))
    if omitted_paths:
        file_count = format_count(len(omitted_paths), "other file")
        notices.append(Notice(f"omitted {file_count}: {other_files.summarize_paths(omitted_paths)}"))
        exports = find_exports(dataset.root, omitted_paths)
        paths = {*omitted_paths}.difference(*exports.values())
        notices += map(
            Notice, other_files.describe_unsupported_formats(FileTree(dataset.root, ()), sorted(paths))
        )
        notices += map(Notice, describe_exports(dataset.root, exports))
    return notices


def describe_file_roles(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the `files` of `inspect`'s report: each group of files, its role, and the evidence for it."""
    roles = [role for role in dataset.inventory.discovery.roles if role.files]
    if not roles:
        cases, evidence = dataset.inventory.cases, "dataset.json lists it"
        images = tuple(path for case in cases for path in case.images)
        labels = tuple(case.label for case in cases if case.label)
        roles = [FileRole("", "image", evidence, images), FileRole("", "label", evidence, labels)]
    return [
        {
            "name": role.name,
            "role": role.role,
            "pattern": role.pattern or role.files[0],
            "files": len(role.files),
            "evidence": role.evidence,
        }
        for role in roles
    ]
