"""The default output layout, which is that of DATA."""

import functools
import json
import posixpath
from collections.abc import Collection, Sequence
from copy import replace
from typing import ClassVar

from msgspec import Raw

from augctl.core import sample_names
from augctl.core.grouping import group_by_key
from augctl.core.notices import Notice
from augctl.core.options import RenderOptions
from augctl.dataset.case_settings import get_described_spacings
from augctl.dataset.inventory import Inventory
from augctl.dataset.model import Dataset
from augctl.discovery import sidecars
from augctl.discovery.description import DESCRIPTION_FILE, format_output_description
from augctl.discovery.layouts.dataset_json import NNUNET, is_decathlon
from augctl.discovery.layouts.names import infer_split, relocate_sample
from augctl.discovery.merged_labels import list_merge_targets
from augctl.discovery.model import COLLISION_SUFFIXES, TRAIN, VAL, CaseFiles, OutputCase
from augctl.discovery.tree import CREDIT_FILE_PATTERN, get_parent_directories
from augctl.io import formats
from augctl.io.text import format_json
from augctl.output import diffusion
from augctl.output.layouts.base import CasePaths, OtherFiles, copy_input, copy_inputs
from augctl.output.sample import FileCopy
from augctl.output.schema import ConversionEntry
from augctl.output.step_codec import decode_steps
from augctl.pipeline.render import compose_geometry
from augctl.resampling.geometry import Geometry
from augctl.splits.datalists import separate_samples
from augctl.splits.folds import Folds
from augctl.splits.rewriting import rewrite_documents


class SourceLayout:
    keeps_encoding: ClassVar[bool] = True

    def __init__(self, dataset: Dataset, render: RenderOptions, instances: bool, originals: bool) -> None:
        discovery = dataset.inventory.discovery
        self.conversion: ConversionEntry | None = None
        self.description = dataset.description
        self.is_for_nnunet = discovery.layout == NNUNET
        self.notices: list[Notice] = []
        self._dataset, self._originals = dataset, originals
        self._merged = list_merge_targets(discovery)  # Their files take the target's name.
        # nnU-Net's converter takes all of a Decathlon task's imagesTr/, and splits it at random.
        self._relocates_samples = is_decathlon(discovery.metadata)
        # The cases whose spacing is the description's. Where any case has it in a sidecar, all need one.
        self._described_ids = set(get_described_spacings(dataset.cases, dataset.description))
        if dataset.description.spacing and any(case.spacing for case in dataset.cases):
            self._described_ids = {case.id for case in dataset.cases if not case.spacing}
        self._read_fields = functools.lru_cache(maxsize=16)(
            functools.partial(sidecars.read_fields, dataset.root)
        )

    def adapt_folds(self, folds: Folds) -> Folds:
        if not folds.uses_validation_split:
            return folds
        # nnU-Net keeps its validation cases in imagesTr/, where only the folds distinguish them.
        validation_images = (case.images[0] for case in self._dataset.cases if case.split == VAL)
        if self.is_for_nnunet and self._originals and TRAIN in map(infer_split, validation_images):
            return folds
        notice = Notice("DATA has its own validation split, so no folds are written")
        return replace(folds, folds=(), notices=(notice,))

    def locate_original(self, case: CaseFiles) -> CasePaths:
        dataset, options = self._dataset, self._dataset.analysis.labels.options
        is_outside = any(path.startswith("../") for path in case.files)
        merged_paths = {part.paths[0] for part in (*case.labels, *case.masks) if len(part.paths) > 1}
        merged_paths |= {
            label.paths[0] for label in case.labels if label.paths and label.name in self._merged
        }
        merged_paths |= {case.label or ""} if options.files_are_instances else set()
        paths = [
            source and (path if is_outside or source in merged_paths else _choose_original_path(source, path))
            for source, path in zip(case.input_paths, self._fill_templates(case.templates, ""), strict=True)
        ]
        for index, path in enumerate(case.assigned_label_paths, len(case.images)):
            paths[index] = path
        is_earlier_sample = dataset.lineage.get_origins(case.id) != (case.id,)
        if self._relocates_samples and is_earlier_sample:
            paths = list(map(relocate_sample, paths))
        storage, digests = dataset.storage.get(case.id), dataset.inventory.inputs.digests
        copies = {
            path: FileCopy(source, digests[source].sha256, storage.checksums[source] if storage else None)
            for path, source in zip(paths, case.input_paths, strict=True)
            if source and formats.can_copy(source) and not (storage and source in storage.repairs)
        }
        geometry = Geometry.from_grid(dataset.stats[case.id].grid) if storage and options.spacing else None
        sidecar_files = {
            path: content
            for path, sources in sidecars.group_for_original(case).items()
            if (content := self._make_sidecar(case, path, sources, geometry))
        }
        if storage and case.id in self._described_ids:
            self._add_spacing(sidecar_files, paths[0], Geometry.from_grid(dataset.stats[case.id].grid))
        return _group_by_role(case, paths, copies, sidecar_files)

    def locate_sample(self, host: CaseFiles, suffix: str, steps: Raw) -> CasePaths:
        paths = self._fill_templates(host.templates, suffix)
        sidecar_files: OtherFiles = {}
        if host.sidecars or host.id in self._described_ids:
            geometry = compose_geometry(self._dataset.stats[host.id].grid, decode_steps(steps))
            for template, pairs in group_by_key(host.sidecars, lambda pair: pair[1]).items():
                [path] = self._fill_templates([template], suffix)
                if content := self._make_sidecar(host, path, tuple(dict(pairs)), geometry, paths):
                    sidecar_files[path] = content
            if host.id in self._described_ids:
                self._add_spacing(sidecar_files, paths[0], geometry)
        return _group_by_role(host, paths, {}, sidecar_files)

    def list_other_files(self, output_cases: Sequence[OutputCase], sidecars: OtherFiles) -> OtherFiles:
        dataset, inventory = self._dataset, self._dataset.inventory
        texts = rewrite_documents(
            inventory.discovery, inventory.statements, inventory.redaction, output_cases
        )
        for writer in inventory.discovery.metadata_writers:
            texts |= writer.format_files(output_cases)
        texts = {
            path: inventory.redaction.redact_json(text) if path.lower().endswith(".json") else text
            for path, text in separate_samples(texts, output_cases).items()
        }
        texts |= {path: content for path, content in sidecars.items() if isinstance(content, str)}
        if description := format_output_description(dataset.description, dataset.resolved_entries):
            texts[DESCRIPTION_FILE] = description
        copied = _list_documents(inventory, [path for case in output_cases for path in case.paths])
        copied += inventory.held_out_images if self._originals else ()
        return copy_inputs(dataset, copied) | sidecars | texts

    def list_omitted_files(self) -> list[str]:
        return list_omitted_files(self._dataset.inventory)

    def _fill_templates(self, templates: Sequence[str], suffix: str) -> list[str]:
        if suffix and self._relocates_samples:
            templates = list(map(relocate_sample, templates))
        return [sample_names.fill_template(template, suffix) for template in templates]

    def _add_spacing(self, sidecar_files: OtherFiles, image: str, geometry: Geometry) -> None:
        """Record the description's spacing in a sidecar, unless the format's header records it."""
        if sidecars.can_specify_spacing(image):
            path, fields = sidecars.format_spacing_fields(image, geometry)
            old = sidecar_files.get(path, "{}")
            old_fields = json.loads(old) if isinstance(old, str) else self._read_fields((old.source,))
            sidecar_files[path] = format_json(old_fields | fields)

    def _make_sidecar(
        self,
        case: CaseFiles,
        path: str,
        sources: tuple[str, ...],
        geometry: Geometry | None,
        sample_paths: Sequence[str] = (),
    ) -> FileCopy | str | None:
        """Return a copy of the last of `sources` if that is valid for the case, and else a new text.

        An original has no `sample_paths`, and a `geometry` only if its spacing is user-specified.
        """
        if path.endswith(diffusion.BVEC_EXTENSION) and geometry and sample_paths:
            directions = diffusion.read_directions(self._dataset.root / sources[-1])
            return diffusion.format_rotated_directions(directions, geometry)
        if path.endswith(sidecars.JSON_EXTENSION) and (geometry or len(sources) > 1):
            fields = self._read_fields(sources)
            if geometry:
                required = sidecars.get_required_fields(fields, path, sample_paths, geometry)
                fields = required | sidecars.transform_fields(
                    fields, case.images[0], geometry, bool(sample_paths)
                )
            if fields != self._read_fields(sources[-1:]):
                return format_json(fields)
        return copy_input(self._dataset, sources[-1])


def list_omitted_files(inventory: Inventory) -> list[str]:
    documents = _list_documents(inventory, [path for case in inventory.cases for path in case.files])
    kept_paths = {*documents, *inventory.rewritten_paths, *inventory.held_out_images}
    return [path for path in inventory.other_paths if path not in kept_paths]


def _list_documents(inventory: Inventory, case_paths: Collection[str]) -> list[str]:
    """Return the licences, and the documents that lie in a directory above one of `case_paths`."""
    directories = {""}
    for directory in get_parent_directories(case_paths):
        while directory := directory.strip("/"):
            directories.add(directory)
            directory = posixpath.dirname(directory)
    return [
        path
        for path in inventory.redaction.documents
        if posixpath.dirname(path) in directories or CREDIT_FILE_PATTERN.fullmatch(path)
    ]


def _group_by_role(
    case: CaseFiles, paths: Sequence[str], copies: dict[str, FileCopy], sidecar_files: OtherFiles
) -> CasePaths:
    remaining = iter(paths[len(case.images) :])
    labels = {part.name: path for part in case.labels if (path := next(remaining, None))}
    masks = {part.name: path for part in case.masks if (path := next(remaining, None))}
    return CasePaths(tuple(paths), tuple(paths[: len(case.images)]), labels, masks, copies, sidecar_files)


def _choose_original_path(source: str, planned: str) -> str:
    """Return the source's path, or `planned` if that was renamed to avoid a collision of extensions."""
    written = formats.get_output_path(source)
    is_renamed = written != source and formats.split_extension(planned)[0].endswith(COLLISION_SUFFIXES)
    return planned if is_renamed else written
