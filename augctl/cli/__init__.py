"""The command line. Commands import their implementations when they run, so that --help is fast."""

import ctypes
import gc
import os
import sys
from typing import NoReturn

import click

from augctl import __version__
from augctl.cli import carvemix, convert, expand, inspect, preview, recipes, replay, report, verify
from augctl.cli.console import guard_standard_streams, print_error
from augctl.core.errors import DataError
from augctl.core.interrupts import INTERRUPTED_MESSAGE, INTERRUPTED_STATUS

M_ARENA_MAX = -8  # from malloc.h
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",  # Apple's Accelerate, which threadpoolctl cannot limit
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="augctl")
def cli() -> None:
    """Expand a small medical segmentation dataset offline.

    \b
    augctl convert  export data          make a dataset from DICOM or annotations
    augctl inspect  data                 report the dataset's contents and problems
    augctl preview  data sheet.png       plot samples before writing them
    augctl expand   data out -n 10       write ten new samples per case
    augctl carvemix data out             paste lesions from donors into hosts
    augctl report   out report.html      review the samples, the most unusual first
    """


for module in (expand, carvemix, convert, inspect, preview, report, recipes, verify, replay):
    cli.add_command(module.command)


def main() -> NoReturn:
    guard_standard_streams()
    for name in THREAD_COUNT_VARIABLES:
        os.environ[name] = "1"  # The workers use every core, so libraries run on one thread.
    gc.set_threshold(500_000)  # Importing and planning create many objects but few reference cycles.
    # Freeing a large block raises glibc's mmap threshold, so blocks up to that size are reused, not remapped.
    bytes(30 * 2**20)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_ARENA_MAX, 1)  # With one arena, a thread reuses memory that another has freed.
    try:
        exit_status = run_command_line(sys.argv[1:])
    except Exception as error:
        if os.environ.get("AUGCTL_DEBUG"):
            raise
        print_error(
            f"unexpected {error!r}; it is safe to run the command again. Set AUGCTL_DEBUG=1 for a traceback"
        )
        exit_status = 1
    if exit_status == INTERRUPTED_STATUS:  # A run can resume from any point, so do not wait for the workers.
        os._exit(exit_status)
    gc.freeze()  # This skips a slow garbage collection of numba's objects at exit.
    sys.exit(exit_status)


def run_command_line(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        return int(cli.main(arguments, prog_name="augctl", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt) as error:
        if isinstance(error.__cause__, EOFError):  # click converts every EOFError to Abort.
            raise error.__cause__ from None
        print_error(INTERRUPTED_MESSAGE)
        return INTERRUPTED_STATUS
    except DataError as error:
        print_error(*error.args)
        return error.exit_status
    except OSError as error:
        print_error(
            f"{error.filename or 'output'}: {error.strerror or error};"
            " correct this, and run the command again"
        )
    except MemoryError:
        print_error("out of memory; run the command again with a lower --jobs, or on a larger machine")
    return 1
