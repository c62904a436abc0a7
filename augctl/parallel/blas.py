"""Limit NumPy's matrix products to one thread while augctl computes.

With more threads, BLAS sums in a different order, which changes the last bit of some voxels. Its threads
would also compete with the workers. The setting is process-wide, so it is restored afterwards.
Replay depends on this limit.

threadpoolctl has no controller for Apple's Accelerate, which the CLI limits with VECLIB_MAXIMUM_THREADS.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit BLAS to one thread within the context.

    Some BLAS builds keep a limit per thread, and in others the first thread to set it decides. So enter
    this context around the whole job in the calling thread, and again around each task in its worker.
    """
    with _get_controller().limit(limits=1, user_api="blas"):
        yield
