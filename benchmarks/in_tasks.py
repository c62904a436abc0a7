"""Run an augctl command with one worker, and print the seconds spent in tasks and in total.

The total excludes the imports.
"""

import atexit
import os
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from augctl import api, cli  # noqa: F401
from augctl.parallel import pool

run_untimed_batch = pool._run_batch
batch_seconds = []


def run_timed_batch(*arguments):
    batch_start = time.perf_counter()
    result = run_untimed_batch(*arguments)
    batch_seconds.append(time.perf_counter() - batch_start)
    return result


if __name__ == "__main__":
    pool._run_batch = run_timed_batch
    start = time.perf_counter()
    atexit.register(lambda: print(sum(batch_seconds), time.perf_counter() - start))
    cli.main()
