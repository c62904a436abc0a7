"""The table of layouts, and discovery of DATA's cases by the first layout that matches."""

from collections import Counter
from collections.abc import Callable, Mapping
from copy import replace
from pathlib import Path

from augctl.core.errors import DataError
from augctl.core.strings import format_list
from augctl.discovery.description import Description
from augctl.discovery.layouts import other_files
from augctl.discovery.layouts.acdc import discover_acdc
from augctl.discovery.layouts.bids import discover_bids
from augctl.discovery.layouts.brats import discover_brats
from augctl.discovery.layouts.class_lists import apply_class_lists
from augctl.discovery.layouts.dataset_json import apply_dataset_json
from augctl.discovery.layouts.generic import discover_generic
from augctl.discovery.layouts.pairs_table import discover_pairs_table, read_pairs_table
from augctl.discovery.layouts.patterns import (
    RoleOverrides,
    assign_pattern_patients,
    discover_by_patterns,
    match_role_patterns,
)
from augctl.discovery.model import Discovery, Role
from augctl.discovery.tree import FileTree

# The first layout that recognises DATA is used. The last one is generic; the others have specific rules.
LAYOUTS: tuple[Callable[[FileTree, RoleOverrides], Discovery | None], ...] = (
    discover_pairs_table,
    discover_bids,
    discover_brats,
    discover_acdc,
    discover_generic,
)


def discover_cases(
    tree: FileTree,
    description: Description,
    pairs_path: Path | None,
    recorded_roles: Mapping[str, tuple[Role, str]],
) -> Discovery:
    """Find the cases of `tree`, or raise `DataError` if no layout matches.

    `recorded_roles` maps each path in DATA's own manifest, if it has one, to its role and name.
    """
    overrides = match_role_patterns(tree, description)
    role_counts = Counter(role for role, _ in recorded_roles.values())
    has_several_files = role_counts["image"] > role_counts["label"] or any(
        name for _, name in recorded_roles.values()
    )
    if not overrides.roles and has_several_files:
        overrides = RoleOverrides(recorded_roles)

    def apply_layout() -> Discovery | None:
        if description.images and description.labels:
            return discover_by_patterns(tree, overrides, description.instances)
        if pairs_path:
            return assign_pattern_patients(read_pairs_table(tree, pairs_path, overrides), overrides)
        discovery = next(filter(None, (layout(tree, overrides) for layout in LAYOUTS)), None)
        return discovery and assign_pattern_patients(discovery, overrides)

    discovery = apply_dataset_json(tree, apply_layout)
    if discovery is None:
        raise _make_no_layout_error(tree)
    discovery = apply_class_lists(discovery, tree)
    return replace(
        discovery,
        description=description,
        class_names={**discovery.class_names, **description.classes},
        has_instance_files=discovery.has_instance_files and description.instances is not False,
    )


def _make_no_layout_error(tree: FileTree) -> DataError:
    format_errors = other_files.describe_unsupported_formats(tree, tree.files)
    if format_errors and (not tree.images or len(tree.files) >= 1.5 * len(tree.images)):
        return DataError(*format_errors)
    contents = f"no pairs among {format_list(tree.images, 4)}" if tree.images else "no images"
    return DataError(
        f"{tree.root}: found {contents}. An image and its label need a name or a directory in common, as"
        " images/NAME.png and labels/NAME.png have; if they have none, list them in a CSV (`pairs`)",
        *format_errors,
    )
