"""Train with nnU-Net's own planner, preprocessing, sampling, augmentation, network, loss and optimizer.

The schedule is shortened to `EPOCH_COUNT` epochs. `2d` also has a smaller batch and half the width, so that
one core can train it. `3d_fullres` is as planned, and needs a GPU. nnU-Net reads its directories from the
environment once, so a process can train only one network.
"""

import functools
import json
import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

EPOCH_COUNT, STEPS_PER_EPOCH = 25, 100
BATCH_SIZE_2D, MAX_WIDTH_2D = 8, 128
# Neither spacing causes resampling or a transposition, so the network applies to the unprocessed arrays.
SPACINGS = {"2d": (3, 3, 10), "3d_fullres": (1, 1, 1)}
LOADER_COUNTS = {"2d": 0, "3d_fullres": 6}  # With 0, the training process augments.
DATASET_ID, DATASET_NAME = 1, "Dataset001_Study"


def train_predictor(cases, class_ids, seed, configuration):
    """Return a function from an image to its masks, with the axes (slice, class, y, x)."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        raw, preprocessed, results = (Path(scratch, name) for name in ("raw", "preprocessed", "results"))
        os.environ.update(
            nnUNet_raw=str(raw),
            nnUNet_preprocessed=str(preprocessed),
            nnUNet_results=str(results),
            nnUNet_compile="false",
            nnUNet_n_proc_DA="1",
            OMP_NUM_THREADS="1",
        )
        description = _write_raw_dataset(raw / DATASET_NAME, cases, class_ids, SPACINGS[configuration])
        trainer = _train_network(
            _plan_training(preprocessed, configuration), description, configuration, seed
        )
    return functools.partial(_predict_masks, trainer, class_ids)


def _write_raw_dataset(directory, cases, class_ids, spacing):
    """Write `cases` in nnU-Net's layout, and return the content of dataset.json."""
    for index, case in enumerate(cases):
        arrays = {f"labelsTr/case{index}.nii": case.label.astype(np.uint8)}
        for channel, values in enumerate(case.image.swapaxes(0, 1)):
            arrays[f"imagesTr/case{index}_{channel:04}.nii"] = values
        for name, array in arrays.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(array.T, np.diag([*spacing, 1.0])).to_filename(directory / name)
    description = {
        "channel_names": dict.fromkeys(range(cases[0].image.shape[1]), "zscore"),
        "labels": {"background": 0, **{str(class_id): int(class_id) for class_id in class_ids}},
        "numTraining": len(cases),
        "file_ending": ".nii",
        "overwrite_image_reader_writer": "NibabelIO",
    }
    (directory / "dataset.json").write_text(json.dumps(description))
    return description


def _plan_training(preprocessed_directory, configuration):
    """Plan and preprocess the raw dataset, and return the plans."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api

    plan_and_preprocess_api.extract_fingerprints([DATASET_ID], num_processes=1)
    plans_name = plan_and_preprocess_api.plan_experiments([DATASET_ID])
    plan_and_preprocess_api.preprocess([DATASET_ID], plans_name, [configuration], [1])
    plans = json.loads((preprocessed_directory / DATASET_NAME / f"{plans_name}.json").read_text())
    plans_2d = plans["configurations"]["2d"]
    plans_2d["batch_size"] = BATCH_SIZE_2D
    widths = plans_2d["architecture"]["arch_kwargs"]["features_per_stage"]
    widths[:] = [min(width // 2, MAX_WIDTH_2D) for width in widths]
    return plans | {"continue_training": False}


def _train_network(plans, description, configuration, seed):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    os.environ["nnUNet_n_proc_DA"] = str(LOADER_COUNTS[configuration])  # noqa: SIM112
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trainer = nnUNetTrainer(plans, configuration, "all", description, device)
    trainer.num_epochs = EPOCH_COUNT
    trainer.on_train_start()
    for epoch in range(EPOCH_COUNT):
        trainer.current_epoch = epoch
        trainer.on_train_epoch_start()
        for _ in range(STEPS_PER_EPOCH):
            trainer.train_step(next(trainer.dataloader_train))
    trainer.on_train_end()
    trainer.set_deep_supervision_enabled(False)
    trainer.network.eval()
    return trainer


@torch.no_grad()
def _predict_masks(trainer, class_ids, image):
    """Predict in one pass without mirroring. A volume is padded to the size that the pooling needs."""
    strides = np.prod(trainer.configuration_manager.pool_op_kernel_sizes, axis=0)
    if len(strides) == 2:
        classes = trainer.network(torch.from_numpy(image).to(trainer.device)).argmax(1).cpu().numpy()
    else:
        volume = image.swapaxes(0, 1)
        margins = [(extra // 2, extra - extra // 2) for extra in -np.array(volume.shape[1:]) % strides]
        padded = torch.from_numpy(np.pad(volume, [(0, 0), *margins]))[None].to(trainer.device)
        window = [slice(low, low + size) for (low, _), size in zip(margins, volume.shape[1:], strict=True)]
        classes = trainer.network(padded).argmax(1).cpu().numpy()[0, *window]
    return classes[:, None] == class_ids[:, None, None]
