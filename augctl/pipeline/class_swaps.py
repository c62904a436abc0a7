"""Exchange paired classes, such as left and right, in the labels and masks of a mirrored sample."""

from collections.abc import Iterable

import numpy as np

from augctl.core.case import Case, Chunk
from augctl.core.label_maps import find_values, remap_classes
from augctl.core.options import RenderingVersion, RenderOptions
from augctl.ops.patch import Patch

type SwapTable = dict[int, int]  # It maps each value that an array may contain to its replacement.


def build_swap_table(values: Iterable[int], options: RenderOptions) -> SwapTable:
    """Map each of `values` to its partner in `options.swapped_classes`, or to itself if it has none."""
    partners = {first: second for pair in options.swapped_classes for first, second in (pair, pair[::-1])}
    return {value: partners.get(value, value) for value in values}


def build_mask_tables(
    case: Case, patch: Patch | None, label_table: SwapTable, options: RenderOptions
) -> tuple[dict[str, SwapTable], dict[str, tuple[int, ...]]]:
    """Return, by mask name, the swap table of each rater's mask and the values that its file must support."""
    if options.version <= RenderingVersion.V2:
        return dict.fromkeys(_detect_v2_rater_masks(case), label_table), {}
    tables = {
        name: build_swap_table({0, options.background, *_get_mask_values(case, patch, name)}, options)
        for name in case.masks.keys() & options.rater_masks
    }
    return tables, {name: tuple(sorted(table.values())) for name, table in tables.items()}


def swap_classes(chunk: Chunk, label_table: SwapTable, mask_tables: dict[str, SwapTable]) -> Chunk:
    """Return `chunk` with the tables applied. The dtype of a mask is widened if its new values require it."""
    labels = {name: remap_classes(label, label_table, label.dtype) for name, label in chunk.labels.items()}
    masks = dict(chunk.masks)
    for name, table in mask_tables.items():
        dtype = np.result_type(masks[name], *map(np.min_scalar_type, table.values()))
        masks[name] = remap_classes(masks[name], table, dtype)
    return chunk._replace(labels=labels, masks=masks)


def _get_mask_values(case: Case, patch: Patch | None, name: str) -> set[int]:
    """Return the values of the mask `name`, including those that `patch` adds."""
    values = case.get_or_compute(("mask values", name), lambda: find_values(case.masks[name]))
    chunks = patch.iter_chunks() if patch else ()
    return values.union(*(find_values(chunk.masks[name][..., 0]) for chunk in chunks))


def _detect_v2_rater_masks(case: Case) -> list[str]:
    """Return the masks that count as a rater's up to `RenderingVersion.V2`. Only a replay calls this."""
    values_by_name = {name: _get_mask_values(case, None, name) for name in case.masks}
    # Replay depends on this condition: over two values, all of which are class ids of the case's labels.
    return [name for name, values in values_by_name.items() if len(values) > 2 and values <= case.class_ids]
