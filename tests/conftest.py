import os
from pathlib import Path

import pytest

# A test has this user property if it needs the real data. Properties reach xdist's controller in reports.
NEEDS_REAL_DATA = ("needs_real_data", True)


def pytest_addoption(parser):
    parser.addoption(
        "--require-real-data",
        action="store_true",
        help="fail the tests that would be skipped because the real data or the example datasets are missing",
    )


def is_real_data_skip(report):
    """Return whether the real-data fixture, or a fixture that is built on it, skipped the test."""
    return report.skipped and report.when == "setup" and NEEDS_REAL_DATA in report.user_properties


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.config.getoption("--require-real-data") and is_real_data_skip(report):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"--require-real-data does not allow this skip. {reason}"
    return report


def pytest_terminal_summary(terminalreporter):
    if skip_count := sum(map(is_real_data_skip, terminalreporter.stats.get("skipped", []))):
        terminalreporter.write_line(
            f"Tests skipped for lack of real data: {skip_count}. To run them, set AUGCTL_TEST_DATA"
            " to the directory of real datasets, which has cases/make.py beside it.",
            yellow=True,
        )


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_data(request):
    """The directory of real datasets. The test is skipped if AUGCTL_TEST_DATA is not set."""
    request.node.user_properties.append(NEEDS_REAL_DATA)
    if not os.environ.get("AUGCTL_TEST_DATA"):
        pytest.skip("AUGCTL_TEST_DATA is not set")
    return Path(os.environ["AUGCTL_TEST_DATA"])


@pytest.fixture
def run_cli(capfdbinary, monkeypatch):
    """A function that runs augctl in this process, asserts its exit status and returns its output."""
    from helpers import CommandOutput

    from augctl.cli import run_command_line

    def run_command(*arguments, status=0):
        capfdbinary.readouterr()
        actual_status = run_command_line([str(argument) for argument in arguments])
        stdout, stderr = (stream.decode() for stream in capfdbinary.readouterr())
        assert actual_status == status, stderr
        return CommandOutput(stdout, stderr)

    return run_command
