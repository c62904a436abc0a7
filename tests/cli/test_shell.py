"""Test the command line: standard streams, exit statuses, terminals, completion and `preview`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    AUGCTL_COMMAND,
    BRAINS_DIRECTORY,
    CELLS_DIRECTORY,
    load_array,
    read_file_contents,
    run_cli_subprocess,
    write_case_arrays,
    write_random_case,
    write_random_dataset,
    write_recipe,
    write_text_file,
)

import augctl
from augctl.workflows.sampling import SamplingTask


def test_version_is_printed_and_help_does_not_import_numpy():
    assert augctl.__version__ in run_cli_subprocess("--version").out
    imports = run_cli_subprocess("expand", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "click" in imports and "numpy" not in imports


def test_stdout_contains_only_the_manifest_path(run_cli):
    output = run_cli("expand", write_random_dataset(5), "out", "-q")
    assert output == ("out/manifest.jsonl\n", "")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-n", 0],
        ["-n", 2, "--count", 3],
        ["-n", 999_999],
        ["-r", "nonesuch"],
        ["--modality", "xray"],
        ["--swap-labels", "1-2"],
        ["--swap-labels", "1:9"],
        ["--group-by", "("],
        ["--images", "c0.png"],
        ["--nonesuch"],
    ],
)
def test_usage_error_exits_with_status_2_and_writes_nothing(run_cli, arguments):
    assert (
        run_cli("expand", write_random_dataset(), "out", *arguments, status=2).out == ""
        and not Path("out").exists()
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-n", 2, "--count", 3], "--copies 2 and --count 3 are mutually exclusive"),
        (["--exact", "--align", "centre"], "--exact does not align the donor, so it excludes --align centre"),
        (["--cases", "-", "-r", "-"], "--recipe and --cases are set to '-'"),
    ],
)
def test_conflicting_options_are_reported_as_flags(run_cli, arguments, expected):
    assert expected in run_cli("carvemix", write_random_dataset(), "out", *arguments, status=2).err


def test_closed_stdout_pipe_is_not_an_error():
    command = [*AUGCTL_COMMAND, "expand", CELLS_DIRECTORY, "out", "-n", "100", "--json", "--dry-run", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'{"id"')
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize(
    ("redirection", "option", "expected_status"),
    [("2>&1", "-n1", 0), (">&- 2>&-", "-n1", 0), ("2>&1", "--nonesuch", 2)],
)
def test_closed_streams_leave_the_exit_status_unchanged(run_cli, redirection, option, expected_status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*AUGCTL_COMMAND, "expand", write_random_dataset(2, ".png"), "out", "-r", "rigid", option]
    process = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], stdout=write_end)
    os.close(write_end)
    assert process.returncode == expected_status
    if expected_status == 0:
        run_cli("verify", "out")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_control_characters_in_file_names_are_escaped(run_cli):
    write_random_case("data/images/a\x1b[2J\n%s{0}.png", None)
    write_random_dataset(2, ".png")
    output = run_cli("expand", "data", "out", status=1).err
    assert "a\\x1b[2J\\n%s{0}.png" in output and "\x1b" not in output
    Path(os.fsdecode(b"data/images/\xff.png")).touch()
    assert "not UTF-8" in run_cli_subprocess("inspect", "data", status=1).err


@pytest.mark.parametrize("character", ["\xa0", "\u202f", "\u3000", "\u200c"])
def test_harmless_characters_are_listed_and_printed_unchanged(run_cli, character):
    name = f"a{character}b"
    rows = [(f"x/{case}.png", f"y/{case}.png") for case in (name, "c")]
    for image_path, label_path in rows:
        write_random_case(f"data/{image_path}", f"data/{label_path}")
    write_text_file("data/pairs.csv", "\n".join(map(",".join, [("image", "label"), *rows])))
    output = run_cli("expand", "data", f"{name}/Dataset501_A", "-n", 1, "-r", "rigid", "--layout", "nnunet")
    assert (
        Path(output.out.removesuffix("\n")).is_file() and f"nnUNet_raw='{Path.cwd() / name}' " in output.err
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
@pytest.mark.parametrize("name", ["a\xa0b", "a\x1b[2J'1", "a\x9b2J", "a\u202eb\u2028"])
def test_a_printed_option_names_the_directory_without_control_characters(run_cli, name):
    for index in range(3):
        write_random_case(f"data/images/c{index}.png", f"data/{name}/labels/c{index}.png", index)
        write_random_case(None, f"data/{name}/masks/c{index}.png", index)
    message = run_cli("expand", "data", "out", status=1).err
    assert not {*"\x1b\x9b\u202e\u2028"} & {*message}
    argument = re.search(r"--labels (\$?'[^']*')", message)[1]
    pattern = subprocess.check_output(["bash", "-c", f"printf %s {argument}"]).decode()
    assert Path("data", pattern.format(case="c0")).is_file()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_terminal_shows_progress_and_respects_no_color(no_color):
    import pty
    import termios

    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    environment = os.environ | {"NO_COLOR": no_color}
    subprocess.run(
        [*AUGCTL_COMMAND, "expand", write_random_dataset(1), "out", "-r", "rigid"],
        stderr=slave_fd,
        env=environment,
        check=True,
    )
    terminal_output = os.read(master_fd, 2**16)
    os.close(master_fd)
    os.close(slave_fd)
    assert (
        b"writing" in terminal_output
        and b"warning" in terminal_output
        and (b"\x1b[33m" in terminal_output) != bool(no_color)
    )


def test_shell_completion_lists_recipes():
    variables = {
        "_AUGCTL_COMPLETE": "bash_complete",
        "COMP_WORDS": "augctl expand d o -r m",
        "COMP_CWORD": "5",
    }
    assert run_cli_subprocess(env=os.environ | variables).out.split() == ["plain,microscopy", "plain,mri"]


def test_expand_runs_without_a_numba_cache_directory():
    """No cache locator applies, as with a read-only installation and home directory."""
    environment = os.environ | {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "",
    }
    assert run_cli_subprocess(
        "expand",
        write_random_dataset(2, ".png"),
        "out",
        "-r",
        write_recipe({"op": "rotate"}),
        env=environment,
    ).out


def test_preview_tiles_equal_the_written_samples(run_cli):
    image = np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)
    run_cli("expand", write_case_arrays(image, None, ".png"), "out", "-r", "rigid", "-n", 3)
    assert run_cli("preview", "data", "sheet.png", "-r", "rigid", "-n", 3).out == "sheet.png\n"
    sheet = load_array("sheet.png")[..., 0].astype(int)
    for column, name in enumerate(["a", "a_aug001", "a_aug002", "a_aug003"]):
        left = 8 + column * (sheet.shape[1] - 8) // 4
        assert np.abs(sheet[32:288, left : left + 256] - load_array(f"out/images/{name}.png")).max() <= 1


def test_preview_samples_only_the_mixes_that_it_shows(run_cli, monkeypatch):
    arguments = ("--carvemix", "--rows", 2, "--columns", 2, "-j", 1)
    run_cli("preview", BRAINS_DIRECTORY, "few.png", *arguments, "-n", 2)
    sample_indices, run_attempt = set(), SamplingTask.run_attempt

    def record_attempt(task, sample_index, *others):
        sample_indices.add(sample_index)
        return run_attempt(task, sample_index, *others)

    monkeypatch.setattr(SamplingTask, "run_attempt", record_attempt)
    run_cli("preview", BRAINS_DIRECTORY, "many.png", *arguments, "-n", 4000)
    assert sample_indices == {1, 2}
    assert Path("many.png").read_bytes() == Path("few.png").read_bytes()


def test_preview_shows_a_mix_without_outlines_and_a_zoomed_lesion(run_cli):
    for name, centre in (("a", (60, 70)), ("b", (190, 160))):
        lesion = np.hypot(*(np.indices((256, 256)) - np.reshape(centre, (2, 1, 1)))) < 9
        noise = np.random.default_rng(centre).integers(0, 20, lesion.shape)
        write_case_arrays((60 + noise + 120 * lesion).astype(np.uint8), lesion.astype(np.uint8), ".png", name)
    run_cli("preview", "data", "sheet.png", "--carvemix", "--rows", 1, "--columns", 1)
    run_cli("carvemix", "data", "out", "-n", 1)
    full_tile, zoomed_tile, outlined_tile = (
        load_array("sheet.png")[290:546, left : left + 256].astype(int) for left in (277, 535, 793)
    )
    assert np.corrcoef(full_tile[..., 0].ravel(), load_array("out/images/a_mix001.png").ravel())[0, 1] > 0.99
    assert (
        not np.ptp(full_tile, axis=2).any()
        and not np.ptp(zoomed_tile, axis=2).any()
        and np.ptp(outlined_tile, axis=2).any()
    )
    assert 0.1 < (zoomed_tile > 128).mean() < 0.5 and zoomed_tile[128, 128, 0] > 128


def test_preview_outlines_mixes_and_rejects_invalid_output_paths(run_cli):
    run_cli(
        "preview", BRAINS_DIRECTORY, "sheet.png", "--carvemix", "-r", "default", "--rows", 1, "--columns", 1
    )
    colours = {*map(tuple, load_array("sheet.png")[32:800, 700:].reshape(-1, 3).tolist())}
    assert {
        (86, 180, 233),
        (230, 159, 0),
        (255, 255, 255),
    } <= colours  # the outlines of both classes and of the mix mask
    run_cli("preview", BRAINS_DIRECTORY, "sheet.png", "--rows", 1, "--channel", 1)
    before = read_file_contents(write_random_dataset(2, ".png"))
    for path in ("data/images/c0.png", "data/images/new.png", "sheet.jpg"):
        run_cli("preview", "data", path, status=2)
    assert read_file_contents("data") == before


def test_a_failed_preview_keeps_the_previous_png(run_cli):
    resource = pytest.importorskip("resource")
    arguments = ("preview", write_random_dataset(2, ".png"), "sheets/sheet.png", "-r", "rigid", "-j", 1)
    run_cli(*arguments)
    expected = read_file_contents("sheets")
    output = run_cli_subprocess(
        *arguments, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    )
    assert read_file_contents("sheets") == expected and "sheets/sheet.png: File too large" in output.err


def test_accelerate_is_limited_before_numpy_is_imported():
    script = """
import os, sys
def print_limit(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        print(os.environ["VECLIB_MAXIMUM_THREADS"], flush=True)
        os._exit(0)
sys.addaudithook(print_limit)
from augctl.__main__ import main
main()
"""
    environment = os.environ | {"VECLIB_MAXIMUM_THREADS": "8"}
    command = [sys.executable, "-c", script, "inspect", CELLS_DIRECTORY]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"
