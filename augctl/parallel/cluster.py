"""Workers on a Dask cluster that shares the file system."""

import asyncio
import logging
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, override

from augctl.core.cache import Caches
from augctl.core.errors import DataError, UsageError
from augctl.parallel import blas

try:
    from distributed import Client, WorkerPlugin, get_worker
except ImportError:
    raise UsageError(
        '`scheduler` requires Dask, which is not installed; install it with: pip install ".[cluster]"'
    ) from None

CONNECT_TIMEOUT_SECONDS, FIRST_WORKER_TIMEOUT_SECONDS = 10, 3600
MIN_WORKER_COUNT = 16  # Tasks are queued for at least this many workers, as more may join during the run.


class _RunPlugin(WorkerPlugin):  # type: ignore[misc]
    """A plugin that gives each worker its caches, and limits its BLAS to one thread, for one run."""

    def __init__(self) -> None:
        self.caches = Caches()

    def setup(self, worker: object) -> None:
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(blas.limit_to_one_thread())

    def teardown(self, worker: object) -> None:
        self._exit_stack.close()


def _get_worker_caches(plugin_name: str) -> Caches:
    caches: Caches = get_worker().plugins[plugin_name].caches
    return caches


class ClusterWorkers(Executor):
    def __init__(self, address: str) -> None:
        self._address = address
        self._plugin_name = f"augctl-{uuid.uuid4().hex}"
        self._exit_stack = ExitStack()
        # Dask logs tracebacks when it loses its scheduler. `close` reports that in one line instead.
        for logger in map(logging.getLogger, ("distributed.client", "distributed.batched")):
            self._exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            self._client = self._exit_stack.enter_context(client)
            self._client.wait_for_workers(1, FIRST_WORKER_TIMEOUT_SECONDS)
            self._client.register_plugin(_RunPlugin(), self._plugin_name)
            self.worker_count = max(MIN_WORKER_COUNT, sum(self._client.nthreads().values()))
        except (OSError, ValueError) as error:
            self._exit_stack.close()
            raise DataError(
                f"{address}: cannot connect to a Dask scheduler with at least one worker ({error});"
                " check the address"
            ) from None
        self.executor: Executor = self
        self._tasks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.get_caches: Callable[[], Caches] = partial(_get_worker_caches, self._plugin_name)

    @override
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Submit a call. Dask's own executor would hang on a result that is lost during its transfer."""
        task = self._client.submit(function, *args, pure=False, **kwargs)
        self._tasks.add(task)

        async def fetch_result() -> Any:
            return await task

        return asyncio.run_coroutine_threadsafe(fetch_result(), self._client.loop.asyncio_loop)

    def close(self, wait: bool) -> None:
        """Cancel the remaining tasks and disconnect.

        If the scheduler is unreachable, raise a DataError that supersedes any error which that caused.
        """
        with self._exit_stack:
            if self._client.status == "running":
                with suppress(OSError):
                    self._client.cancel(list(self._tasks))
                    self._client.unregister_worker_plugin(self._plugin_name)
                    return
        raise DataError(
            f"{self._address}: the Dask scheduler stopped responding; restart it, and run the same command"
        ) from None
