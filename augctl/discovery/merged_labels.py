"""Apply the entries of `class_map` that name whole label files. Merged files become parts of one label."""

from copy import replace

from augctl.analysis.label_values import BACKGROUND_NAMES
from augctl.core.class_ids import get_class_key
from augctl.core.errors import UsageError
from augctl.core.strings import suggest_choice
from augctl.discovery.model import CaseFiles, Discovery


def get_file_map(discovery: Discovery) -> dict[str, str | None]:
    """Return the new name of each label file that `class_map` merges, or None if it drops the file."""
    names = {get_class_key(role.name): role.name for role in discovery.roles if role.role == "label"}
    file_map: dict[str, str | None] = {}
    for source, target in discovery.description.class_map if len(names) > 1 else ():
        if isinstance(source, int) or get_class_key(source) not in names:
            continue
        is_dropped = target == 0 or str(target).lower() in BACKGROUND_NAMES
        if not is_dropped and get_class_key(str(target)) not in names:
            hint = suggest_choice(str(target), [*names.values(), BACKGROUND_NAMES[0]])
            raise UsageError(f"class_map: no label file is named '{target}'; {hint}")
        file_map[names[get_class_key(source)]] = None if is_dropped else names[get_class_key(str(target))]
    if names and not any(file_map.get(name, name or "label") for name in names.values()):
        raise UsageError("class_map: it drops every label file; keep at least one")
    return file_map


def list_merge_targets(discovery: Discovery) -> set[str]:
    return {name for name in get_file_map(discovery).values() if name}


def merge_label_files(discovery: Discovery) -> Discovery:
    if not (file_map := get_file_map(discovery)):
        return discovery
    cases = tuple(_merge_case_labels(case, file_map) for case in discovery.cases)
    return replace(discovery, cases=cases)


def _merge_case_labels(case: CaseFiles, file_map: dict[str, str | None]) -> CaseFiles:
    start, stop = len(case.images), len(case.images) + len(case.labels)
    labels, templates = [], []
    for label, template in zip(case.labels, case.templates[start:stop], strict=True):
        if sources := [other for other in case.labels if file_map.get(other.name, other.name) == label.name]:
            sources.sort(key=lambda source: source is not label)
            labels.append(replace(label, paths=tuple(path for source in sources for path in source.paths)))
            templates.append(template)
    if case.labels and not any(label.paths for label in labels):
        raise UsageError(
            f"class_map: it drops every label file of {case.id}; list that case in skipped_cases"
        )
    all_templates = (*case.templates[:start], *templates, *case.templates[stop:])
    return replace(case, labels=tuple(labels), templates=all_templates)
