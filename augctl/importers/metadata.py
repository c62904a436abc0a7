"""The description that tells every other command how to read a converted dataset."""

from collections.abc import Iterable
from typing import Any

from augctl.core.remedies import format_entry
from augctl.core.strings import normalize_class_name
from augctl.importers.model import NIFTI
from augctl.importers.plan import Plan
from augctl.io.formats import split_extension

CASES_HEADINGS = "case", "patient", "split"


def format_description(plan: Plan, paths: Iterable[str]) -> bytes:
    """Return the text of augctl.toml, for a dataset with the files `paths`."""
    entries: dict[str, Any] = {}
    first, paths = plan.cases[0].source, list(paths)
    image_extension, label_extension = (
        _match_extensions({split_extension(path)[1] for path in paths if path.startswith(directory)})
        for directory in ("images/", "labels/")
    )
    # With patterns, a case that is named like `scan_mask` or `scan_0001` is not taken for a label or a
    # channel.
    if image_extension and label_extension:
        channels = {name: f"images/{{case}}_{name}{image_extension}" for name in first.channel_names}
        entries["images"] = channels or f"images/{{case}}{image_extension}"
        entries["labels"] = f"labels/{{case}}{'/{class}' if plan.has_overlaps else ''}{label_extension}"
    # Without this, patients would be inferred again from the names, which have lost their directories.
    entries["columns"] = {heading: heading for heading in CASES_HEADINGS}
    if names := {entry.id: entry.name for entry in plan.output_classes if entry.name}:
        entries["classes"] = names
        if len(names) == len(plan.output_classes):  # Bare ids may be instances, or have another background.
            entries |= {"background": 0, "instances": False}
    for class_id, name in names.items():
        if normalize_class_name(name) == "ignore":
            entries["ignore"] = class_id
    if all(case.source.modalities == first.modalities for case in plan.cases):
        modalities = dict(zip(first.channel_names or [""], first.modalities, strict=False))
        if known := {name: word for name, word in modalities.items() if word}:
            entries["modality"] = known.get("", known)
    return "".join(f"{format_entry(key, value)}\n" for key, value in entries.items()).encode()


def _match_extensions(extensions: set[str]) -> str | None:
    """Return a pattern for `extensions`. A wildcard would match only the last part of `.nii.gz`."""
    if len(extensions) == 1:
        return extensions.pop()
    return ".*" if extensions and NIFTI not in extensions else None
