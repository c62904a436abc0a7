"""nnU-Net and MONAI accept what augctl writes: `make test-nnunet`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tifffile
from exports import make_affine, make_voxels, outline_box, write_rtstruct, write_series
from helpers import (
    BRAINS_DIRECTORY,
    REPOSITORY_ROOT,
    make_random_case,
    read_splits,
    save_array,
    write_decathlon_task,
    write_random_dataset,
    write_recipe,
    write_text_file,
)

pytestmark = [pytest.mark.nnunet, pytest.mark.timeout(1800)]
DATASET_RUNS = {
    "hippocampus": ("expand", "3d_fullres"),
    "brain": ("carvemix", "3d_fullres"),
    "em": ("expand", "2d"),
    "retina": ("expand", "2d", "--group-by", r"Image_\d+"),
    "nuclei": ("expand", "2d"),
    "palette": ("expand", "2d"),
    "sclerosis": ("expand", "3d_fullres"),
    "ultrasound": ("expand", "2d"),
    "sample": ("carvemix", "3d_fullres"),
}


def run_trainer_command(command, *arguments):
    """Run a program of the trainers' environment, and return its output."""
    program, *command_arguments = *command.split(), *arguments
    directories = {
        f"nnUNet_{part}": str(Path(part).absolute()) for part in ("raw", "preprocessed", "results")
    }
    program = Path(os.environ["AUGCTL_NNUNET"], program)
    process = subprocess.run(
        [program, *command_arguments], env=os.environ | directories, capture_output=True, text=True
    )
    assert process.returncode == 0 and "mismatch" not in process.stdout, process.stdout + process.stderr
    return process.stdout


def plan_and_preprocess(configuration):
    """Plan and preprocess dataset 501, and return its plans."""
    run_trainer_command(
        f"nnUNetv2_plan_and_preprocess -d 501 --verify_dataset_integrity -c {configuration} -np 2 -npfp 2"
    )
    return json.loads(Path("preprocessed/Dataset501_Test/nnUNetPlans.json").read_text())


@pytest.mark.parametrize("name", DATASET_RUNS)
def test_plan_and_preprocess(run_cli, real_data, name):
    command, configuration, *options = DATASET_RUNS[name]
    source = [BRAINS_DIRECTORY] if name == "sample" else [real_data / name, "--layout", "nnunet"]
    run_cli(command, source[0], "raw/Dataset501_Test", *source[1:], "-n", 1, *options)
    plan_and_preprocess(configuration)
    folds = json.loads(Path("preprocessed/Dataset501_Test/splits_final.json").read_text())
    prepared = {path.stem for path in Path("preprocessed/Dataset501_Test").glob(f"*_{configuration}/*.pkl")}
    assert folds == read_splits("raw/Dataset501_Test")
    assert {case for fold in folds for names in fold.values() for case in names} == prepared


def test_a_2d_image_is_planned_in_its_plane(run_cli):
    for seed in range(5):
        for directory, array in zip(("images", "labels"), make_random_case(seed, (96, 80)), strict=True):
            save_array(f"data/{directory}/c{seed}.nii.gz", array, spacing=(1.5, 1.5, 1))
    run_cli("expand", "data", "raw/Dataset501_Test", "--layout", "nnunet", "-n", 1)
    plan = plan_and_preprocess("2d")["configurations"]["2d"]
    assert (plan["patch_size"], plan["spacing"]) == ([80, 96], [1.5, 1.5])


@pytest.mark.parametrize("layout", ["same", "nnunet"])
def test_the_planner_reads_spacing_normalization_and_the_ignore_label(run_cli, layout):
    for seed in range(5):
        image, label = make_random_case(seed, (12, 40, 40))
        label[0] = 2
        for directory, name, array in (("imagesTr", f"c{seed}_0000", image), ("labelsTr", f"c{seed}", label)):
            write_text_file(f"data/{directory}/c{seed}.json", {"spacing": [5, 0.5, 0.5]})
            tifffile.imwrite(f"data/{directory}/{name}.tif", array)
    labels = {"background": 0, "cell": 1, "Ignore": 2}
    write_text_file(
        "data/dataset.json",
        {"channel_names": {"0": "rescale_to_0_1"}, "labels": labels, "file_ending": ".tif"},
    )
    steps = write_recipe({"op": "resample", "spacing": "1mm"}, {"op": "rotate"})
    run_cli("expand", "data", "raw/Dataset501_Test", "--layout", layout, "-n", 2, "-r", steps)
    plans = plan_and_preprocess("3d_fullres")
    assert plans["original_median_spacing_after_transp"] == [5, 1, 1]
    assert plans["configurations"]["3d_fullres"]["normalization_schemes"] == ["RescaleTo01Normalization"]
    assert json.loads(Path("preprocessed/Dataset501_Test/dataset.json").read_text())["labels"]["ignore"] == 2


def test_find_best_configuration_accepts_the_printed_folds(run_cli):
    """The labels are used as each fold's predictions."""
    message = run_cli(
        "expand", write_random_dataset(3), "raw/Dataset501_Test", "--layout", "nnunet", "-n", 1
    ).err
    model = Path("results/Dataset501_Test/nnUNetTrainer__nnUNetPlans__2d")
    write_text_file(model / "plans.json", plan_and_preprocess("2d"))
    shutil.copy("raw/Dataset501_Test/dataset.json", model)
    for fold_index, fold in enumerate(read_splits("raw/Dataset501_Test")):
        (model / f"fold_{fold_index}/validation").mkdir(parents=True)
        for case in fold["val"]:
            shutil.copy(
                f"raw/Dataset501_Test/labelsTr/{case}.nii.gz", model / f"fold_{fold_index}/validation"
            )
    with pytest.raises(AssertionError, match="More than one of your folds"):
        run_trainer_command("nnUNetv2_find_best_configuration 501 -c 2d -np 2")
    run_trainer_command(re.search("nnUNetv2_find_best.*", message)[0] + " -c 2d -np 2")
    assert Path("results/Dataset501_Test/inference_instructions.txt").exists()


def test_the_walkthrough_gives_both_datasets_the_same_plans(run_cli):
    affine = make_affine((1, 1, 1), degrees=(0.02, 10, 0))
    for seed in range(20):
        series = write_series(
            f"dicom/p{seed}", make_voxels(seed, (32, 32, 32)), affine, PatientID=f"MRN-77{seed}"
        )
        write_rtstruct(
            f"dicom/p{seed}/rs.dcm", series, {"GTV": outline_box(range(5, 9 + seed), affine=affine)}
        )
    run_cli("convert", "dicom", "data")
    for name, copies in (("504_Tumour", 4), ("004_Tumour", 0)):
        run_cli("expand", "data", f"raw/Dataset{name}", "--layout", "nnunet", "-n", copies)
    for command in re.findall(
        r"(?m)^nnUNetv2_(?!train).*", (REPOSITORY_ROOT / "docs/walk.md").read_text("utf-8")
    ):
        run_trainer_command(command)
    baseline_plan, augmented_plan, transferred_plan = (
        json.loads(Path(f"preprocessed/Dataset{n}_Tumour/{name}Plans.json").read_text())["configurations"]
        for n, name in (("004", "nnUNet"), ("504", "nnUNet"), ("504", "baseline"))
    )
    assert [
        plan["3d_fullres"]["batch_size"] for plan in (baseline_plan, augmented_plan, transferred_plan)
    ] == [2, 5, 2]
    assert len(list(Path("preprocessed/Dataset504_Tumour/baselinePlans_3d_fullres").glob("*.pkl"))) == 100


def run_python(code):
    """Return the JSON that `code` prints last."""
    # MONAI 1.6.2 imports a decorator that torch 2.16 has removed, for a network that these tests do not use.
    code = "import torch; torch.jit.interface = lambda cls: cls\n" + code
    return json.loads(run_trainer_command("python -c", code).splitlines()[-1])


def test_decathlon_readers_validate_only_on_originals(run_cli):
    message = run_cli("carvemix", write_decathlon_task(), "out/Task04_Hippocampus", "-n", 2).err
    sections = run_python("""
import json
from monai.apps import DecathlonDataset
from monai.data import load_decathlon_datalist
read = lambda section: DecathlonDataset("out", "Task04_Hippocampus", section, None, cache_rate=0).data
lists = [read("training"), read("validation")]
path = "out/Task04_Hippocampus/dataset_fold0.json"
lists += [load_decathlon_datalist(path, data_list_key=key) for key in ("training", "validation")]
print(json.dumps([sorted(item["label"].split("/")[-1].split(".")[0] for item in items) for items in lists]))
""")
    folds = read_splits("out/Task04_Hippocampus")
    assert sorted(sections[0] + sections[1]) == [f"c{index}" for index in range(9)]
    assert sections[2:] == [folds[0]["train"], folds[0]["val"]]

    Path(
        "out/Task04_Hippocampus/imagesTs"
    ).mkdir()  # The converter requires it, even if there is no test case.
    run_trainer_command("nnUNetv2_convert_MSD_dataset -i out/Task04_Hippocampus")
    assert len(list(Path("raw/Dataset004_Hippocampus/imagesTr").iterdir())) == 9
    convert, preprocess = re.search("augctl (expand .*) && (.*)", message).groups()
    run_cli(*shlex.split(convert.replace("$nnUNet_raw", "raw")))
    run_trainer_command(f"{preprocess} -c 3d_fullres -np 2")
    assert read_splits("preprocessed/Dataset504_Hippocampus") == folds


def test_monais_dictionary_transforms_and_a_loader_take_samples():
    write_random_dataset(5)
    code = re.search(
        r"(?s)```py\n(from monai.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text("utf-8")
    )[1]
    setup_code = "import augctl, json\nfresh = augctl.open('data').samples(fold=0, copies=1)\n"
    report_code = (
        "batch = next(iter(loader))\nprint(json.dumps([str(batch['image'].dtype), *batch['label'].shape]))"
    )
    assert run_python(setup_code + code + report_code) == ["torch.float32", 2, 1, 64, 64, 64]


def test_the_printed_command_renews_stale_folds(run_cli, monkeypatch):
    command = ("expand", write_random_dataset(5), "raw/Dataset501_Test", "--layout", "nnunet", "-n")
    run_cli(*command, 1)
    plan_and_preprocess("3d_fullres")
    monkeypatch.setenv("nnUNet_preprocessed", "preprocessed")
    stale, renew = re.search("rm (.*) && (.*)", run_cli(*command, 2, "-q").err).groups()
    with pytest.raises(AssertionError, match="train_target == train_source"):
        plan_and_preprocess("3d_fullres")
    Path(stale).unlink()
    run_trainer_command(f"{renew} -c 3d_fullres -np 2")
    assert read_splits("preprocessed/Dataset501_Test") == read_splits("raw/Dataset501_Test")


def test_the_printed_command_lets_the_cascade_train_on_samples(run_cli, monkeypatch):
    message = run_cli(
        "expand", write_random_dataset(2), "raw/Dataset501_Test", "--layout", "nnunet", "-n", 2
    ).err
    plans = plan_and_preprocess("3d_fullres")
    plans["configurations"] |= {
        "3d_lowres": {"inherits_from": "3d_fullres", "next_stage": "3d_cascade_fullres"},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    write_text_file("preprocessed/Dataset501_Test/nnUNetPlans.json", plans)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    monkeypatch.setenv("nnUNet_def_n_proc", "1")

    def train_one_epoch(dataset_id, configuration, fold):
        """Train for a few iterations, then validate."""
        run_trainer_command(
            "python -c",
            f"""
import torch
from nnunetv2.run.run_training import get_trainer_from_args
trainer = get_trainer_from_args("{dataset_id}", "{configuration}", {fold!r}, device=torch.device("cpu"))
trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 10, 1
trainer.run_training()
trainer.perform_actual_validation()
""",
        )

    for fold in (0, 1):
        train_one_epoch(501, "3d_lowres", fold)
    with pytest.raises(AssertionError, match=r"predicted_next_stage.*_aug00"):
        train_one_epoch(501, "3d_cascade_fullres", 0)
    train_one_epoch(*re.search("nnUNetv2_train (.*)", message)[1].split())
    train_one_epoch(501, "3d_cascade_fullres", 0)


def test_release_2_3_1_is_the_first_whose_planner_copies_our_folds():
    """2.3 has the same code, but was withdrawn."""
    for version, expected in (("2.2.1", False), ("2.3.1", True)):
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", f"nnunetv2=={version}"], check=True
        )
        with tarfile.open(f"nnunetv2-{version}.tar.gz") as archive:
            [name] = [name for name in archive.getnames() if name.endswith("default_experiment_planner.py")]
            assert (b"splits_final.json" in archive.extractfile(name).read()) == expected
