"""Worker processes, each with its own pipe.

The pools of the standard library and of joblib share one result queue. A worker that is killed while it
writes to that queue blocks the parent indefinitely, whereas a private pipe closes when its worker dies.
"""

import gc
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, override

from augctl.core.cache import Caches
from augctl.core.errors import DataError

# A forked worker inherits the parent's modules and decoded cases. Python's default on Linux, forkserver,
# would import everything again and run the caller's script, so the start method is explicit.
USE_FORK = sys.platform == "linux"
STARTUP_SECONDS = 0.03 if USE_FORK else 1.0
_WORKER_CACHES: ContextVar[Caches] = ContextVar("caches")  # It is set only in a worker process.


def can_start_children() -> bool:
    """Return False in a daemon process, such as a DataLoader worker, which cannot have children."""
    return not multiprocessing.current_process().daemon


def _get_worker_caches() -> Caches:
    return _WORKER_CACHES.get()


class ProcessWorkers(Executor):
    def __init__(self, worker_count: int, caches: Caches) -> None:
        self.worker_count = worker_count
        self.executor: Executor = self
        self.get_caches: Callable[[], Caches] = _get_worker_caches
        self._idle_pipes: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._workers = []
        context: Any = multiprocessing.get_context("fork" if USE_FORK else "spawn")
        for _ in range(worker_count):
            parent_end, child_end = context.Pipe()
            worker = context.Process(target=_run_worker, args=(child_end, caches), daemon=True)
            with _block_sigint():
                worker.start()
            child_end.close()
            self._workers.append((worker, parent_end))
            self._idle_pipes.put(parent_end)
        # Each of these threads sends a call to an idle worker and waits for the reply.
        self._dispatchers = ThreadPoolExecutor(worker_count)

    @override
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._dispatchers.submit(self._dispatch_call, (function, args, kwargs))

    def _dispatch_call(self, call: Any) -> Any:
        pipe = self._idle_pipes.get()
        try:
            # The traceback of a failed `pipe.send` retains a buffer whose garbage collection prints an error.
            pipe.send_bytes(pickle.dumps(call))
            result, error = pipe.recv()
        except EOFError, OSError:
            raise DataError(
                "a worker process was killed, possibly for lack of memory;"
                f" run the command again with `jobs` lower than {self.worker_count}"
            ) from None
        finally:
            self._idle_pipes.put(pipe)
        if error:
            raise error
        return result

    def close(self, wait: bool) -> None:
        """Kill this pool's workers, and no other child process. OUT can be resumed after any interruption."""
        for worker, _ in self._workers:
            worker.kill()
        self._dispatchers.shutdown(cancel_futures=True)
        for worker, pipe in self._workers:
            worker.join()
            pipe.close()


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT. A forked worker inherits the mask, which protects it until it ignores the signal."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]) if USE_FORK else None
    try:
        yield
    finally:
        if previous_mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_worker(pipe: Connection, caches: Caches) -> None:
    """Execute the calls from `pipe` until it closes or the parent exits. Only the parent handles SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # Collecting the inherited objects would trigger copy-on-write for all their pages.
    _WORKER_CACHES.set(caches.create_worker_caches())
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            reply: tuple[Any, Exception | None] = function(*args, **kwargs), None
        except Exception as error:
            if not isinstance(error, DataError):
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
            reply = None, error
        pipe.send(reply)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
