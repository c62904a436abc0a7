"""Resolve the description's `class_map`, whose entries are values, colours or names, to class ids."""

from collections.abc import Mapping, Sequence

from augctl.analysis.label_stats import LabelStats
from augctl.analysis.label_values import BACKGROUND_NAMES
from augctl.core.class_ids import format_class_id, format_class_ids, get_class_key
from augctl.core.errors import UsageError
from augctl.core.label_maps import is_colour_class
from augctl.core.options import DecodeOptions
from augctl.core.strings import suggest_choice
from augctl.discovery.merged_labels import get_file_map
from augctl.discovery.model import Discovery


def resolve_class_map(
    discovery: Discovery,
    options: DecodeOptions,
    label_stats: Sequence[LabelStats],
    class_names: Mapping[int, str],
    background: int,
) -> dict[int, int]:
    """Return the new id of each class that `class_map` changes, apart from whole label files."""
    structures = options.structure_names
    in_files = {value: name for stats in label_stats for value, name in stats.header_names.items()}
    names = (structures or in_files) | dict(class_names)
    ids_by_name = dict.fromkeys(BACKGROUND_NAMES, background)
    ids_by_name |= {get_class_key(name): class_id for class_id, name in names.items()}
    known_ids = {*names, *(value for stats in label_stats for value in stats.class_voxel_counts)}
    indices = {colour: index for stats in label_stats for index, colour in stats.display_colours.items()}
    merged_keys = set(map(get_class_key, get_file_map(discovery)))
    file_names = {name for stats in label_stats for name in stats.stored_values}

    def resolve_class(item: int | str, must_exist: bool) -> int:
        if isinstance(item, str):
            if get_class_key(item) not in ids_by_name:
                hint = suggest_choice(item, [*names.values(), BACKGROUND_NAMES[0]])
                raise UsageError(f"class_map: no class is named '{item}'; {hint}")
            return ids_by_name[get_class_key(item)]
        class_id = indices.get(item, item) if is_colour_class(item) else item
        if must_exist and class_id not in known_ids:
            raise UsageError(
                f"class_map: no label contains {format_class_id(item)};"
                f" their values are {format_class_ids(sorted(known_ids), 12)}"
            )
        return class_id

    mapping = {}
    for source, target in discovery.description.class_map:
        if isinstance(source, str) and get_class_key(source) in merged_keys:
            continue
        # A structure is stored under its name, so it cannot get an id that has none.
        source_id, target_id = resolve_class(source, True), resolve_class(target, bool(structures))
        if whole_files := file_names & {structures.get(source_id), structures.get(target_id)}:
            raise UsageError(
                f"class_map: {min(whole_files)} is a label file, so the entry for {source} must have the name"
                ' of a label file on the left, and that of another or "background" on the right'
            )
        if source_id != target_id:
            mapping[source_id] = target_id
    return mapping


def map_class_names(class_names: Mapping[int, str], mapping: Mapping[int, int]) -> dict[int, str]:
    """Return `class_names` after `mapping`. A target keeps its own name, or else takes its source's."""
    inherited = {mapping[old]: name for old, name in class_names.items() if mapping.get(old)}
    return inherited | {class_id: name for class_id, name in class_names.items() if class_id not in mapping}
