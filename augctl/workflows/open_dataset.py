"""A dataset opened for training: its cases, its folds, and samples rendered in memory."""

from copy import replace
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Unpack, override

from augctl.core.case import Chunk
from augctl.core.errors import DataError, UsageError
from augctl.core.keywords import SampleKeywords
from augctl.core.options import DecodeOptions, RenderingVersion
from augctl.core.problems import make_error
from augctl.core.strings import format_list
from augctl.dataset.inventory import Inventory
from augctl.dataset.label_analysis import get_hashed_files
from augctl.dataset.load import load_dataset
from augctl.dataset.model import Dataset
from augctl.discovery import sidecars
from augctl.discovery.model import TRAIN, VAL
from augctl.discovery.tree import SPLITS_FILE
from augctl.io.case_files import HashedFiles, LabelFiles
from augctl.io.case_reader import read_case
from augctl.ops import MIXES
from augctl.output import manifest, serialization
from augctl.output.schema import ManifestHeader, Record
from augctl.parallel import blas
from augctl.splits import folds
from augctl.splits.statements import Splits
from augctl.workflows.arrays import CaseArrays, Cases, build_case_arrays
from augctl.workflows.job import require_existing_path, start_job
from augctl.workflows.options import ParsedOptions
from augctl.workflows.rejection import read_inherited_rejections
from augctl.workflows.request import Request
from augctl.workflows.samples import Samples, plan_samples

# If any of these is set, a directory that augctl wrote is scanned like any DATA, not opened by its manifest.
REDISCOVERY_KEYWORDS = ("images", "labels", "masks", "dataset", "pairs", "cases", "group_by", "splits")


@dataclass(frozen=True)
class _CaseLoader:
    root: Path
    cases: list[tuple[str, HashedFiles]]  # (case id, files)

    @blas.limit_to_one_thread()
    def __call__(self, index: int) -> CaseArrays:
        case_id, files = self.cases[index]
        case = read_case(self.root, files).case
        labels = {name: label[..., None] for name, label in case.labels.items()}
        chunk = Chunk([image.voxels for image in case.images], labels, {})
        return build_case_arrays(case_id, case.grid, case.images, [chunk])


class OpenDataset:
    """The result of `augctl.open`. No image is read until the cases or the folds are accessed."""

    def __init__(self, data: Path, options: ParsedOptions) -> None:
        self._data_path, self._options = require_existing_path(data).absolute(), options
        needs_scan = options.list_non_default(REDISCOVERY_KEYWORDS)
        if not needs_scan and (own_manifest := manifest.read_own_manifest(self._data_path)):
            self._loader, self._splits = open_from_manifest(self._data_path, *own_manifest)
        elif (inventory := self._inventory).unpaired:
            raise make_error(inventory.unpaired, inventory.discovery.root)

    @override
    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has the cases and the folds, but not `notify` or `progress`."""
        return {
            "_data_path": self._data_path,
            "_options": self._options.copy_with_defaults("notify", "progress"),
            "_loader": self._loader,
            "_splits": self._splits,
        }

    @cached_property
    def _inventory(self) -> Inventory:
        with start_job(self._options) as job:
            return job.scan_dataset(self._data_path)

    @cached_property
    def _dataset(self) -> Dataset:
        with start_job(self._options) as job:
            dataset = load_dataset(self._inventory, job.pool)
        dataset.raise_problems()
        return dataset

    @cached_property
    def _loader(self) -> _CaseLoader:
        inventory, decode_options = self._dataset.inventory, self._dataset.analysis.labels.options
        cases = [
            (case.id, replace(get_hashed_files(inventory, case, decode_options), masks=(), sha256={}))
            for case in inventory.cases
            if case.labels
        ]
        return _CaseLoader(self._dataset.root, cases)

    @cached_property
    def _splits(self) -> Splits:
        dataset = self._dataset
        assigned_folds = dataset.predefined_folds or folds.assign_folds(dataset.lineage, {})
        with start_job(self._options) as job:
            job.notify_all([*dataset.notices, *assigned_folds.notices])
        return assigned_folds.build_splits(dataset.lineage.origins)

    @property
    def folds(self) -> int:
        """The number of folds."""
        return len(self._splits)

    @property
    def cases(self) -> Cases:
        """All labelled cases, including held-out ones. For training, use `fold`."""
        return Cases(self._loader, range(len(self._loader.cases)))

    def fold(self, number: int, part: Literal["train", "val"]) -> Cases:
        """Return the training or the validation cases of fold `number`."""
        return Cases(self._loader, self._find_case_indices(number, part))

    def _find_case_indices(self, fold_index: int, part: str) -> list[int]:
        if part not in (TRAIN, VAL):
            raise UsageError(f"`part`: expected 'train' or 'val', found {part!r}")
        if not self._splits:
            raise DataError(
                f"{self._data_path}: the dataset has no folds, as one patient cannot be split; use .cases"
            )
        is_integer = isinstance(fold_index, Integral) and not isinstance(fold_index, bool)
        if not is_integer or fold_index not in range(self.folds):
            raise UsageError(
                f"`fold`: there is no fold {fold_index!r}; expected an integer from 0 to {self.folds - 1}"
            )
        case_ids = self._splits[fold_index][part]
        requested_ids = set(case_ids)
        indices = [index for index, (case_id, _) in enumerate(self._loader.cases) if case_id in requested_ids]
        if not indices:
            raise DataError(
                f"{self._data_path}: the dataset contains none of the '{part}' cases of fold {fold_index}"
                f" ({format_list(case_ids, 3)}); if it was written with `originals=False`, open its DATA"
            )
        return indices

    def samples(self, *, fold: int | None = None, **keywords: Unpack[SampleKeywords]) -> Samples:
        """Return the samples that `expand` would write or, with `method`, those that `carvemix` would.

        With `fold`, hosts and donors are that fold's training cases, and no other case affects the samples.
        """
        options = ParsedOptions(keywords, SampleKeywords, base=self._options)
        is_mixing = options["method"] is not None
        if not is_mixing:
            options.reject_mix_options("`method='carvemix'`")
        recipe, dataset = options.load_recipe(is_mixing), self._dataset
        if fold is not None:
            training_cases = (self._loader.cases[index] for index in self._find_case_indices(fold, TRAIN))
            label_paths = {path for _, files in training_cases for path in files.label_paths}
            dataset = dataset.select_training_cases(
                {case.id for case in dataset.training_cases if case.label in label_paths}
            )
        run_options = replace(options.build_run_options(is_mixing, dataset.description), originals=False)
        request = Request(options["seed"], run_options, recipe, read_inherited_rejections(dataset.root))
        with start_job(options) as job:
            return plan_samples(job, dataset, request)


def open_from_manifest(
    output_directory: Path, header: ManifestHeader, records: list[Record]
) -> tuple[_CaseLoader, Splits]:
    has_soft_mixes = header.options.mix is not None and MIXES[header.options.mix.method].soft_label

    # OUT's files keep their sources' label encoding, but are already reoriented, merged and thresholded.
    source_options = serialization.deserialize_decode_options(header.reading)
    is_version_1 = source_options.version == RenderingVersion.V1
    decode_options = (
        DecodeOptions()
        if header.conversion
        else DecodeOptions(
            source_options.structure_class_ids,
            source_options.multiclass_labels,
            source_options.by_colour,
            source_options.foreground_value,
            version=RenderingVersion.V1 if is_version_1 else RenderingVersion.CURRENT,
        )
    )
    other_paths = {file.path for file in header.files}

    def build_case_files(record: Record) -> HashedFiles:
        labels = tuple(LabelFiles(file.name, (file.path,)) for file in record.label_files)
        is_soft = has_soft_mixes and len(record.sources) > 1
        images = tuple(file.path for file in record.images)
        sidecar_paths = [] if is_version_1 else sidecars.find_json_sidecars(images[0], other_paths)
        spacing = sidecars.read_spacing(output_directory, images[0], sidecar_paths)
        return HashedFiles(images, labels, options=decode_options, spacing=spacing, has_soft_label=is_soft)

    labelled_records = [record for record in records if record.label_files]
    loader = _CaseLoader(
        output_directory, [(record.id, build_case_files(record)) for record in labelled_records]
    )
    if (output_directory / SPLITS_FILE).exists():
        return loader, folds.read_splits(output_directory / SPLITS_FILE)
    recorded_split: dict[str, list[str]] = {
        part: [record.id for record in labelled_records if record.split == part] for part in (TRAIN, VAL)
    }
    has_folds = recorded_split[VAL] or len(set(header.patients.values())) > 1
    return loader, [recorded_split] * folds.FOLD_COUNT if has_folds else []
