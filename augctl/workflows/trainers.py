"""Instructions and checks for training on OUT with its folds, in nnU-Net or MONAI."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from augctl.analysis import class_roles
from augctl.core.errors import DataError
from augctl.core.notices import Notice, WarningNotice
from augctl.core.remedies import Remedy
from augctl.core.reports import make_warning
from augctl.core.strings import quote_argument
from augctl.discovery.model import AUGMENTED_KEY, TRAIN, VAL
from augctl.discovery.tree import SPLITS_FILE
from augctl.splits.datalists import get_fold_datalist_path
from augctl.splits.folds import FOLD_COUNT, read_splits
from augctl.splits.statements import Splits
from augctl.workflows.decisions import Decisions
from augctl.workflows.planning import PlannedRun

PREPROCESSED_VARIABLE = "nnUNet_preprocessed"
NO_MIRRORING_TRAINER = "nnUNetTrainerNoMirroring"
DATASET_NAME_PATTERN = re.compile(r"Dataset(\d{3})_.+")
TASK_NAME_PATTERN = re.compile(r"Task(\d{1,3})_(.+)")  # Medical Segmentation Decathlon
EXAMPLE_DATASET_ID = 501
EXAMPLE_DATASET_NAME = "Dataset501_Name"


def check_folds_exist(decisions: Decisions) -> None:
    """Raise `DataError` if an nnU-Net dataset has no folds, because nnU-Net would then split at random.

    A single case gets only a warning, later, because it has no validation score.
    """
    dataset, lineage = decisions.dataset, decisions.dataset.lineage
    if decisions.folds.folds or dataset.description.folds is False or len(lineage.patients) < 2:
        return
    if decisions.layout.is_for_nnunet and not decisions.folds.uses_validation_split:
        raise DataError(
            f"{dataset.root}: all training cases are linked by patient or near-duplicate"
            f" ({lineage.describe_patients()}), so there are no folds, and nnU-Net would split at random",
            remedies=[
                *lineage.list_unlinking_remedies(lambda other: len(other.originals_by_group) > 1),
                Remedy("to train only nnU-Net's fold 'all'", {"folds": False}),
            ],
        )


def list_next_steps(output_directory: Path, planned: PlannedRun) -> Iterator[Notice]:
    """Yield the notices that explain how to train on `output_directory`."""
    plan, decisions, _ = planned
    if decisions.layout.is_for_nnunet:
        yield from _list_nnunet_steps(output_directory.absolute(), planned)
        return
    for path in plan.files:
        if get_fold_datalist_path(path, 0) in plan.files and path.endswith(".json"):
            fold_path = str(output_directory / get_fold_datalist_path(path, 0))
            yield Notice(
                f"the samples are listed under '{AUGMENTED_KEY}' in {path}, as readers of 'training' would"
                " validate on them. To train on them in fold 0 with MONAI:"
                f" load_decathlon_datalist({fold_path!r}, data_list_key='training'), and 'validation'"
            )
            task_match = TASK_NAME_PATTERN.fullmatch(decisions.dataset.root.resolve().name)
            dataset_id = 500 + int(task_match[1]) % 500 if task_match else EXAMPLE_DATASET_ID
            name = task_match[2] if task_match else "Name"
            target_argument = '"$nnUNet_raw"/' + quote_argument(f"Dataset{dataset_id}_{name}")
            yield Notice(
                f"or with nnU-Net: augctl expand {quote_argument(str(output_directory))} {target_argument}"
                f" --layout nnunet --copies 0 && nnUNetv2_plan_and_preprocess -d {dataset_id}"
            )
    if any(fold_set.inherits_folds for fold_set in decisions.dataset.inventory.fold_sets):
        yield Notice(
            "each sample has its host's fold, and a donor from that fold. A reader of that fold also"
            f" validates on samples, unless it skips them by name or reads {SPLITS_FILE}"
        )


def _list_nnunet_steps(output_directory: Path, planned: PlannedRun) -> Iterator[Notice]:
    plan, decisions, splits = planned
    if not splits:
        yield WarningNotice(
            "with no folds, nnU-Net would split at random and validate on samples; train its fold 'all' only"
        )
        return
    if not plan.header.options.originals:
        yield Notice(
            "the folds name the originals too: merge them in, and correct numTraining, before you run nnU-Net"
        )
        return
    if not (match := DATASET_NAME_PATTERN.fullmatch(output_directory.name)):
        yield Notice(
            f"nnU-Net needs this directory inside $nnUNet_raw, with a name such as {EXAMPLE_DATASET_NAME}"
        )
    dataset_id = int(match[1]) if match else EXAMPLE_DATASET_ID
    raw_assignment = f"nnUNet_raw={quote_argument(str(output_directory.parent))} " if match else ""
    yield Notice(
        f"next, with nnU-Net 2.3.1 or later, as earlier ones ignore {SPLITS_FILE}:"
        f" {raw_assignment}nnUNetv2_plan_and_preprocess -d {dataset_id} --verify_dataset_integrity"
    )
    dataset, trainer_option = decisions.dataset, ""
    left_right_pairs = class_roles.find_left_right_pairs(dataset.class_names, dataset.class_ids)
    if decisions.render_options.swapped_classes or left_right_pairs:
        trainer_option = f" -tr {NO_MIRRORING_TRAINER}"
        text = "nnU-Net's own mirroring would confuse the left and right classes"
        yield Notice(f"{text}, so add{trainer_option} when you train and predict")
    if any(stats.grid.shape[0] > 1 for stats in dataset.stats.values()):
        yield Notice(
            "3d_cascade_fullres needs a low-resolution prediction of each sample, so before the folds of"
            f" 3d_lowres run: nnUNetv2_train {dataset_id} 3d_lowres all{trainer_option}"
        )
    if (fold_indices := _list_disjoint_folds(splits)) != list(range(FOLD_COUNT)):
        fold_arguments = " ".join(map(str, fold_indices))
        command = f"nnUNetv2_find_best_configuration {dataset_id} -f {fold_arguments}{trainer_option}"
        yield Notice(f"nnU-Net takes each case's score from one fold, so after training: {command}")


def _list_disjoint_folds(splits: Splits) -> list[int]:
    """Return the indices of folds whose validation sets are disjoint, preferring earlier folds."""
    indices: list[int] = []
    validation_ids: set[str] = set()
    for index, fold in enumerate(splits):
        if validation_ids.isdisjoint(fold[VAL]):
            indices.append(index)
            validation_ids.update(fold[VAL])
    return indices


def check_preprocessed_folds(data_root: Path, output_directory: Path, splits: Splits) -> Iterator[Notice]:
    """Warn if nnU-Net has stored folds for DATA or OUT that differ from `splits`. They affect no output."""
    if not (splits and (preprocessed_root := os.environ.get(PREPROCESSED_VARIABLE))):
        return
    data_name, output_name = data_root.absolute().name, output_directory.absolute().name
    if task_match := TASK_NAME_PATTERN.fullmatch(data_name):
        data_name = f"Dataset{int(task_match[1]):03}_{task_match[2]}"
    with suppress(DataError):  # The file is missing, or nnU-Net cannot read it either.
        path = Path(preprocessed_root, data_name, SPLITS_FILE)
        stored_sets = [{*fold[VAL]} for fold in read_splits(path)]
        if stored_sets != [{*fold[VAL]} for fold in splits][: len(stored_sets)]:
            yield make_warning(
                "nnU-Net has other folds for DATA, so its scores are not comparable with OUT's",
                Remedy("to use them", options={"splits": str(path), "overwrite": True}),
            )
    path = Path(preprocessed_root, output_name, SPLITS_FILE)
    if (match := DATASET_NAME_PATTERN.fullmatch(output_name)) and path.is_file():
        stored_sets = []
        with suppress(DataError):
            stored_sets = _list_case_sets(read_splits(path))
        if stored_sets != _list_case_sets(splits):
            yield WarningNotice(
                f"{path} contains other folds, which nnU-Net would use. To regenerate them before training:"
                f" rm {quote_argument(str(path))} && nnUNetv2_plan_and_preprocess -d {int(match[1])} --clean"
            )


def _list_case_sets(splits: Splits) -> list[set[str]]:
    return [{*fold[split]} for fold in splits for split in (TRAIN, VAL)]
