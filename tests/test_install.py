"""Test that each installation source gives a working command outside the checkout: `make test-install`."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import BRAINS_DIRECTORY, CELLS_DIRECTORY, REPOSITORY_ROOT

from augctl.pipeline.recipes import BUILT_IN_RECIPES

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def run_process(*arguments):
    subprocess.run(list(map(str, arguments)), check=True)


@pytest.fixture(scope="module")
def dist_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_process(sys.executable, "-m", "build", "--outdir", directory, REPOSITORY_ROOT)
    return directory


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_command_runs(dist_directory, source):
    """`--only-binary` checks that no dependency needs a compiler."""
    [wheel], [sdist] = dist_directory.glob("*.whl"), dist_directory.glob("*.tar.gz")
    requirement = {"wheel": wheel, "sdist": sdist, "git": f"git+{REPOSITORY_ROOT.as_uri()}"}[source]
    run_process(sys.executable, "-m", "venv", "env")
    bin_directory = Path("env", "Scripts" if sys.platform == "win32" else "bin").absolute()
    run_process(bin_directory / "pip", "install", "-q", "--only-binary", ":all:", requirement)
    for name in BUILT_IN_RECIPES:
        run_process(bin_directory / "augctl", "expand", CELLS_DIRECTORY, name, "-r", name, "-n", 2)
    run_process(bin_directory / "augctl", "carvemix", BRAINS_DIRECTORY, "mixed", "-r", "mri", "-n", 2)
    run_process(bin_directory / "augctl", "replay", "mixed", BRAINS_DIRECTORY, "again")
    run_process(bin_directory / "augctl", "preview", BRAINS_DIRECTORY, "sheet.png", "--rows", 1)
    run_process(bin_directory / "augctl", "report", "mixed", "report.html")
    assert Path("again/manifest.jsonl").read_bytes() == Path("mixed/manifest.jsonl").read_bytes()
