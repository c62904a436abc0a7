"""The kernel cache never loads stale code, and replaces corrupt files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import augctl

KERNEL_SOURCE = """from augctl.resampling.jit import compile_kernel
from augctl.resampling.helper import add_offset

@compile_kernel
def run_kernel(x):
    return add_offset(x)
"""
HELPER_SOURCE = """from augctl.resampling.jit import compile_inline

@compile_inline
def add_offset(x):
    return x + {}
"""
SCRIPT = (
    "from augctl.resampling.loop import run_kernel;"
    " print(run_kernel(1), run_kernel(1.5), sum(run_kernel.stats.cache_hits.values()))"
)


@pytest.fixture
def kernel_runner():
    """A function that runs a kernel in a subprocess, and returns two results and the cache hit count."""
    for path in map(Path, ("augctl/resampling/jit.py", "augctl/core/imports.py")):
        path.parent.mkdir(parents=True)
        shutil.copy(Path(augctl.__file__).parents[1] / path, path)
    Path("augctl/__init__.py").touch()
    Path("augctl/resampling/loop.py").write_text(KERNEL_SOURCE)
    Path("augctl/resampling/helper.py").write_text(HELPER_SOURCE.format(1))

    def run_script(preamble="", **variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": "cache", "PYTHONDONTWRITEBYTECODE": "1"} | variables
        command = [sys.executable, "-c", preamble + SCRIPT]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        ).stdout.split()

    return run_script


def test_editing_a_helper_invalidates_the_cache_even_after_a_failed_save(kernel_runner):
    assert kernel_runner() == ["2", "2.5", "0"]
    Path("augctl/resampling/helper.py").write_text(HELPER_SOURCE.format(5))
    disk_full_preamble = (
        "import os\ndef raise_disk_full(*_): raise OSError(28, 'full')\nos.replace = raise_disk_full\n"
    )
    assert kernel_runner(disk_full_preamble) == ["6", "6.5", "0"] and not list(Path("cache").rglob("*.tmp"))
    assert kernel_runner() == ["6", "6.5", "0"]
    assert kernel_runner() == ["6", "6.5", "2"]


def test_the_compiler_imports_scipy_only_while_it_holds_the_lock(kernel_runner):
    preamble = """import sys
from augctl.core.imports import SCIPY_IMPORT_LOCK
def print_lock_state(event, arguments):
    if event == "import" and arguments[0].startswith("scipy.linalg"):
        print(SCIPY_IMPORT_LOCK.locked())
sys.addaudithook(print_lock_state)
"""
    assert set(kernel_runner(preamble)[:-3]) == {"True"}


def test_corrupt_cache_files_are_replaced(kernel_runner):
    kernel_runner()
    first_file, second_file = Path("cache").rglob("*.nbc")
    second_file.write_bytes(first_file.read_bytes())  # This is the code of another signature.
    first_file.write_bytes(b"")
    assert kernel_runner() == ["2", "2.5", "0"]
    first_file.write_bytes(first_file.read_bytes()[:-9])
    assert kernel_runner() == ["2", "2.5", "1"]


def test_bounds_checked_code_is_cached_separately(kernel_runner):
    kernel_runner()
    assert kernel_runner(NUMBA_BOUNDSCHECK="1") == ["2", "2.5", "0"]
