"""Run the examples in the documentation, and check its generated pages, limits and links."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exports import write_patient
from helpers import (
    BRAINS_DIRECTORY,
    REPOSITORY_ROOT,
    load_array,
    read_manifest,
    read_splits,
    write_random_case,
    write_random_dataset,
    write_text_file,
)

from augctl.core import limits
from augctl.pipeline.recipes import parse_recipe

PATH_ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def extract_code_blocks(page, language):
    """Return the code blocks of `page`. Those marked `console` need a download or another program."""
    code_blocks = re.findall(
        f"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text("utf-8"), re.DOTALL
    )
    assert code_blocks
    return code_blocks


def run_process(*command):
    process = subprocess.run(command, env=os.environ | PATH_ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_readme_examples_run():
    shutil.copytree(REPOSITORY_ROOT / "sample_data", "sample_data")
    run_process("bash", "-ec", "".join(extract_code_blocks("README.md", "sh")))
    output_lines = run_process(
        sys.executable, "-c", *extract_code_blocks("README.md", "python")
    ).stdout.splitlines()
    assert [line.split()[0] for line in output_lines] == read_splits()[0]["train"] and len(output_lines) == 44


def test_python_page_example_runs():
    shutil.copytree(REPOSITORY_ROOT / "sample_data", "sample_data")
    [script] = extract_code_blocks("docs/python.md", "python")
    assert run_process(sys.executable, "-c", script + "print(sample.id)").stdout.endswith("_mix018\n")


def test_walkthrough_commands_run():
    for index, name in enumerate(["GTV-1", "GTV_Mass", "GTV-1", "gtv", "GTVp"]):
        write_patient(f"dicom/{index}", f"MRN-770{index}", (name, "Body"), index)
    assert (
        "nnUNetv2_plan_and_preprocess -d 504"
        in run_process("bash", "-ec", "".join(extract_code_blocks("docs/walk.md", "sh"))).stderr
    )
    folds, baseline_folds = map(read_splits, ("raw/Dataset504_Tumour", "raw/Dataset004_Originals"))
    assert len(folds[0]["train"]) == 24
    assert [fold["val"] for fold in folds] == [fold["val"] for fold in baseline_folds]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_example_makefile_rebuilds_after_each_input_change(run_cli):
    def assert_make_rebuilds(case_count):
        assert "augctl expand" in run_process("make").stdout
        run_process("make", "--question")
        assert len(read_manifest()[1]) == 9 * case_count
        run_cli("verify", "out")

    write_text_file("Makefile", extract_code_blocks("docs/automation.md", "make")[0])
    write_random_dataset(3, ".png")
    assert_make_rebuilds(3)
    write_random_case("data/images/new.png", "data/labels/new.png", 7)
    assert_make_rebuilds(4)
    write_random_case("data/images/c0.png", "data/labels/c0.png", 9)
    assert_make_rebuilds(4)
    assert np.array_equal(load_array("out/images/c0.png"), load_array("data/images/c0.png"))
    for path in Path("data").glob("*/c1.png"):
        path.unlink()
    assert_make_rebuilds(3)
    assert not list(Path("out").rglob("c1*"))
    Path("data/images/c2.png").touch()
    assert_make_rebuilds(3)


def test_example_recipe_parses():
    assert len(parse_recipe(extract_code_blocks("docs/recipes.md", "toml")[0]).steps) == 3


def test_generated_pages_are_current():
    for name, render_page in runpy.run_path(REPOSITORY_ROOT / "docs/generate.py")["PAGES"].items():
        assert (REPOSITORY_ROOT / "docs" / name).read_text("utf-8").split() == render_page().split(), (
            "run `make docs`"
        )


def test_documented_limits_match_the_constants():
    page = (REPOSITORY_ROOT / "docs/datasets.md").read_text("utf-8")
    for limit in (
        limits.MAX_VOXELS,
        limits.MAX_AXIS_LENGTH,
        limits.MAX_NODES_PER_AXIS,
        limits.MAX_FIELD_NODES,
        limits.MAX_ZOOM,
        limits.MAX_STEPS,
        limits.MAX_SAMPLES,
        limits.MAX_OUTLINE_PIXELS,
    ):
        assert f"| {limit:,}" in page


def test_link_targets_and_anchors_exist():
    for page in (REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists()
            if anchor:
                assert f"#-{anchor}\n" in (page.parent / target).read_text("utf-8").lower().replace(" ", "-")


def test_sample_data_script_reproduces_the_files():
    run_process(sys.executable, REPOSITORY_ROOT / "sample_data/make.py", "rebuilt")
    files = [path.relative_to("rebuilt") for path in Path("rebuilt").glob("*/*/*")]
    assert len(files) == 30 and sum(path.stat().st_size for path in BRAINS_DIRECTORY.parent.rglob("*")) < 2e6
    for path in files:
        np.testing.assert_allclose(
            load_array("rebuilt" / path), load_array(BRAINS_DIRECTORY.parent / path), atol=1
        )
