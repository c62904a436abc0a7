"""Cache keys: hashes that determine whether the files in OUT are up to date.

Only manifest entries and plain values are hashed. The field names of an internal type never are, so renaming
one changes no key.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib import metadata

import msgspec

from augctl import __version__
from augctl.dataset.inventory import Inventory
from augctl.output import serialization
from augctl.output.sample import Sample
from augctl.output.schema import ManifestHeader
from augctl.workflows.request import Request

LIBRARIES = ("numpy", "numba", "scipy", "isal", "nibabel", "pillow", "SimpleITK", "tifffile", "imagecodecs")

# Increment this when the same request produces different files, so that a rerun replaces them.
OUTPUT_REVISION = 3


def compute_key(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode((OUTPUT_REVISION, values))).hexdigest()[:32]


def compute_request_key(inventory: Inventory, request: Request) -> str:
    """Return a key that is equal for two runs that write the same OUT. It needs no analysis."""
    discovery, lineage = inventory.discovery, inventory.lineage
    return compute_key(
        get_versions(),
        request.seed,
        sorted(request.rejected),
        serialization.serialize_run_options(request.options),
        request.options.background_label,  # The entry records 0 for None too.
        serialization.serialize_recipe(request.recipe),
        [
            (case.id, case.split, case.templates, case.channel_names, case.sidecars)
            for case in inventory.cases
        ],
        [serialization.serialize_source(case, None) for case in inventory.cases],
        {path: digest.sha256 for path, digest in inventory.inputs.digests.items()},
        (discovery.description.raw_entries, discovery.class_names, discovery.metadata),
        (inventory.redaction.documents, inventory.redaction.partial_copies),
        # A fold set's name depends on how the path of DATA was spelled.
        [(fold_set.splits, fold_set.indices) for fold_set in inventory.fold_sets],
        (
            lineage.origins,
            lineage.patients,
            lineage.held_out,
            lineage.evidence,
            lineage.categories,
            lineage.near_duplicates,
        ),
    )


def compute_source_keys(
    header: ManifestHeader, case_hashes: Mapping[str, Mapping[str, str]]
) -> dict[str, str]:
    """Return, by case id, a key of the case's files and of how they are decoded, rendered and encoded."""
    common_key = compute_key(
        header.versions, header.style, header.mix, header.conversion, header.reading, header.has_instances
    )
    return {
        case_id: compute_key(common_key, entry, case_hashes.get(case_id))
        for case_id, entry in header.cases.items()
    }


def compute_record_key(sample: Sample, source_keys: list[str]) -> str:
    """Return the key of the record of `sample`. `source_keys` has the key of each of `sample.sources`."""
    file_copies = {path: (copy.source, copy.sha256, copy.crc32) for path, copy in sample.file_copies.items()}
    paths = sample.images, sample.labels, sample.masks, sample.mix_mask_path
    return compute_key(
        sample.id, sample.sources, sample.origins, sample.split, paths, file_copies, sample.steps, source_keys
    )


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of augctl and of the libraries that determine its output bytes."""
    return {"augctl": __version__} | {name: metadata.version(name) for name in LIBRARIES}
