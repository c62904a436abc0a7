"""Track the rejected samples across runs.

A rejected sample keeps its number, so a host's samples are the first numbers that are not rejected. Its
steps are recorded, so that no later sample repeats them. Where they are unknown, as in a new OUT, it is
sampled and then dropped. So OUT depends on the list of rejected ids, not on the runs that rejected them.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from copy import replace
from pathlib import Path

from msgspec import Raw

from augctl.core.errors import DataError
from augctl.core.sample_names import MIXED_PREFIX, TAG_PATTERN, parse_index
from augctl.core.strings import format_list
from augctl.output import manifest
from augctl.output.schema import NO_STEPS
from augctl.output.store import OutputStore
from augctl.workflows.request import Request


def read_inherited_rejections(root: Path) -> dict[str, Raw]:
    """Return the rejections of the run that wrote DATA. With the same seed, a run on it would repeat them."""
    own_manifest = manifest.read_own_manifest(root)
    return own_manifest[0].rejected if own_manifest else {}


def add_rejected_ids(request: Request, sample_ids: Iterable[str], store: OutputStore) -> Request:
    """Return `request` with OUT's earlier rejections and then `sample_ids`, whose steps are not yet known."""
    rejected = dict.fromkeys(
        (*request.rejected, *(store.header.rejected if store.header else ()), *sample_ids)
    )
    return replace(request, rejected=rejected | dict(request.rejected))


def get_recorded_steps(store: OutputStore | None) -> dict[str, Raw]:
    """Return, by id, the steps of OUT's samples, rejected ones included."""
    if not (store and store.header):
        return {}
    records = store.records.values()
    return {record.id: record.steps for record in records if record.steps != NO_STEPS} | store.header.rejected


def fill_steps(request: Request, steps_by_id: Mapping[str, Raw]) -> Request:
    """Return `request` with the unknown steps of its rejected samples taken from `steps_by_id`."""
    rejected = {
        sample_id: steps or steps_by_id.get(sample_id) for sample_id, steps in request.rejected.items()
    }
    return replace(request, rejected=rejected)


def require_steps(request: Request) -> dict[str, Raw]:
    """Return the rejections as a manifest stores them. Raise `DataError` if a sample was never generated."""
    if unknown_ids := sorted(sample_id for sample_id, steps in request.rejected.items() if not steps):
        raise DataError(
            f"`reject`: there is no sample {format_list(unknown_ids)} in OUT, and this run would"
            " generate none; correct the name, or pass the options of the run that was reviewed"
        )
    # `pair_replacements` depends on the order in which a host's samples of a mixing run were rejected.
    tag = TAG_PATTERN.pattern if request.options.mix else rf"{MIXED_PREFIX}\d+"
    sample_ids = sorted(request.rejected, key=lambda name: re.sub(f"_{tag}$", f"_{MIXED_PREFIX}", name))
    return {sample_id: steps for sample_id in sample_ids if (steps := request.rejected[sample_id])}


def group_by_host(request: Request) -> dict[str, dict[int, Raw | None]]:
    """Return the steps of the rejected samples that `request` could generate, by host id and by index."""
    steps_by_host: dict[str, dict[int, Raw | None]] = {}
    for sample_id, steps in request.rejected.items():
        host_id, index = sample_id.rpartition("_")[0], parse_index(sample_id)
        if sample_id == request.format_sample_id(host_id, index):
            steps_by_host.setdefault(host_id, {})[index] = steps
    return steps_by_host


def pair_replacements(sample_indices: Collection[int], rejected_indices: Iterable[int]) -> dict[int, int]:
    """Return, by the index of each of a host's replacements, the lower index of the sample that it replaces.

    The replacements have the host's highest indices, in the order of `rejected_indices`.
    """
    last_index = max(sample_indices)
    unpaired = [index for index in rejected_indices if index < last_index]
    all_indices = sorted({*sample_indices, *unpaired})
    pairs = {}
    for index in all_indices[len(all_indices) - len(unpaired) :]:
        if replaced_index := next((other for other in unpaired if other < index), None):
            pairs[index] = replaced_index
            unpaired.remove(replaced_index)
    return pairs
