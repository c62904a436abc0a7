"""Parsing and validation of recipes."""

import contextlib
import random

import numpy as np
import pytest
from helpers import (
    make_random_case,
    read_file_contents,
    read_manifest,
    run_cli_subprocess,
    write_case_arrays,
    write_random_dataset,
    write_recipe,
    write_text_file,
)

from augctl.cli import run_command_line
from augctl.core.errors import UsageError
from augctl.ops import MIXES, OPERATIONS
from augctl.pipeline.recipes import BUILT_IN_RECIPES, parse_recipe

EXPECTED_ERRORS = {
    '[[steps]]\nop="flip"\n[[steps]]\nop="rotat"': "step 2: unknown op 'rotat'; did you mean 'rotate'?",
    '[[steps]]\nop="rotate"\ndegree=3': "step 1 (rotate): unknown key 'degree'; did you mean 'degrees'?",
    '[[steps]]\nop="flip"\np=1.5': "step 1 (flip): p: expected a number from 0 to 1, found 1.5",
    '[[steps]]\nop="scale"\nfactor=[2, 1]': "min <= max",
    '[[steps]]\nop="gamma"\ngamma=nan': "expected a number",
    '[[steps]]\nop="elastic"\nsigma=10': 'with its unit, such as "10px"',
    '[[steps]]\nop="elastic"\ngrid=100000': "from 2 to 64",
    '[[steps]]\nop="flip"\nborder="edge"': "put it above the first step",
    '[[steps]]\nop="one_of"\nsteps=[{op="blur"}, {op="nois"}]': "(one_of): choice 2: unknown op",
    'border="mirorr"\n[[steps]]\nop="flip"': "did you mean 'mirror'?",
    '[[step]]\nop="flip"': "did you mean 'steps'?",
    '[[steps]]\nop="flip"\n' * 101: "limit of 100",
    '[[steps]]\nop="cutmix"': "run carvemix with --method cutmix",
    "op: flip": "not valid TOML",
    "": "one or more [[steps]]",
    '[[steps]]\nop="shift"\nmax="3mm"': "has no spacing",
    '[[steps]]\nop="flip"\naxes="LR"': "has no orientation",
    '[[steps]]\nop="crop"\nsize=99999': "over the limit",
}


@pytest.mark.parametrize("text", EXPECTED_ERRORS, ids=range(len(EXPECTED_ERRORS)))
def test_invalid_recipe_error_names_the_problem(run_cli, text):
    assert (
        EXPECTED_ERRORS[text]
        in run_cli(
            "expand", write_random_dataset(2, ".png"), "out", "-r", write_text_file("r.toml", text), status=2
        ).err
    )


def test_parser_accepts_bom_crlf_mixed_case_and_hyphens(run_cli):
    run_cli(
        "expand",
        write_random_dataset(),
        "clean",
        "-r",
        write_recipe({"op": "low_resolution"}, {"op": "shift", "max": "2px", "axes": ["x"]}),
    )
    text = '\ufeff[[Steps]]\r\nOp = "Low-Resolution"\r\n\r\n'
    text += '[[Steps]]\r\nop = "SHIFT"\r\nMax = "2 PX"\r\naxes = "X"'
    run_cli_subprocess("expand", "data", "out", "-r", "-", input=text)
    assert read_file_contents("out") == read_file_contents("clean")


def test_corrupted_recipe_parses_or_raises_usage_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(1500):
        text = list(rng.choice(list(BUILT_IN_RECIPES.values())).read_text())
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(
                ["", "[", "]", '"', "=", "\n", "-", "9", ".", "\0", "é"]
            )
        try:
            outcomes.add(bool(parse_recipe("".join(text)).steps))
        except UsageError as error:
            outcomes.add(type(error))
    assert outcomes == {True, UsageError}


FUZZ_VALUES = [
    0,
    1,
    2,
    3,
    -1,
    0.5,
    64,
    1e9,
    True,
    "x",
    "z",
    "all",
    "plane",
    "normal",
    "0px",
    "1px",
    "3mm",
    "50%",
    "999%",
]


@pytest.mark.parametrize("extension", [".nii.gz", ".png"])
def test_random_valid_recipes_succeed_or_exit_with_an_error_status(extension):
    rng, statuses, data = random.Random(extension), [], write_random_dataset(1, extension)
    while len(statuses) < 150:
        steps = []
        for name in rng.sample(sorted(OPERATIONS.keys() - MIXES.keys()), rng.randint(1, 3)):
            keys = rng.sample(sorted(OPERATIONS[name].params), 1)
            steps.append(
                {"op": name}
                | {key: rng.choice([rng.choice(FUZZ_VALUES), rng.sample(FUZZ_VALUES, 2)]) for key in keys}
            )
        with contextlib.suppress(UsageError):
            parse_recipe(write_recipe(*steps).read_text())
            statuses.append(
                run_command_line(
                    ["expand", str(data), "out", "-r", "recipe.toml", "-n", "1", "-q", "--overwrite"]
                )
            )
    assert statuses.count(0) > 75 and set(statuses) == {0, 1, 2}


@pytest.mark.parametrize("has_directions", [False, True])
def test_the_default_recipe_does_not_warp_diffusion_series(run_cli, has_directions):
    image, label = make_random_case()
    write_case_arrays(np.stack([image, image / 2], axis=-1), label)
    if has_directions:
        write_text_file("data/images/a.bvec", "0 1\n0 0\n0 0\n")
    run_cli("expand", "data", "out", "-n", 6)
    operations = {step["op"] for record in read_manifest()[1] for step in record["steps"]}
    assert "rotate" in operations and ("elastic" in operations) != has_directions
