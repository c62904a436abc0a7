"""The worker pool of a run, which maps a function over tasks on threads, processes or a cluster.

Tasks and results are serialized as JSON, so every type of worker runs the same code. A work item is a case
or a sample, and a task has one or more of them. `case_bytes` is the decoded size of the largest case.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from types import TracebackType
from typing import Any, NamedTuple, Protocol, Self

import joblib
import msgspec

from augctl.core.cache import Caches
from augctl.core.notices import ProgressCallback
from augctl.parallel import blas, memory, processes

# A rough model of the duration of a work item: a fixed cost, and a throughput in decoded bytes.
ITEM_OVERHEAD_SECONDS, BYTES_PER_SECOND = 4e-4, 3e8
MIN_STARTUP_MULTIPLE = 10  # Processes are used if the estimated work exceeds their startup by this factor.
LARGE_CASE_BYTES = 16 * 2**20  # On smaller cases, threads lose 10 % or more to the GIL.
MAX_THREADS = 8

# A worker's memory budget is a fixed amount, plus a case, a copy of it and as much scratch space.
WORKER_BASE_BYTES = 2**28
CASES_PER_WORKER = 3
# The caches' capacities suit two threads. Each further one works on another host, and so adds this fraction.
CACHE_SCALE_PER_WORKER = 0.25

# Tasks are sent to the workers in batches.
MAX_BATCH_ITEMS = 64
MAX_BATCH_BYTES = 2**24
MIN_BATCHES_PER_WORKER = 8


class _Phase(NamedTuple):
    case_bytes: int
    task_count: int
    item_count: int
    item_seconds: float = ITEM_OVERHEAD_SECONDS
    fills_caches: bool = False


class Workers(Protocol):
    """Threads, processes or a cluster."""

    get_caches: Callable[[], Caches]  # A worker calls this to get its own caches.

    @property
    def worker_count(self) -> int: ...

    @property
    def executor(self) -> Executor: ...

    def close(self, wait: bool) -> None: ...


class ThreadWorkers:
    def __init__(self, worker_count: int, caches: Caches) -> None:
        self.worker_count, self.executor = worker_count, ThreadPoolExecutor(worker_count)
        self.get_caches: Callable[[], Caches] = lambda: caches

    def close(self, wait: bool) -> None:
        self.executor.shutdown(wait, cancel_futures=True)


class Pool:
    """A pool that starts with threads, and switches to processes once a phase amortizes their startup.

    The processes are then reused for the rest of the run, unless its cases turn out to be large. A phase of
    large cases that can occupy only a few workers uses threads. They share one decoded copy of each case,
    which the processes that are forked for a later phase inherit.
    """

    def __init__(
        self, jobs: int | None = None, scheduler: str | None = None, progress: ProgressCallback | None = None
    ) -> None:
        """If `jobs` is None, there is one worker per core, or fewer if memory is insufficient."""
        self.caches = Caches()
        self._jobs, self._scheduler, self._progress = jobs, scheduler, progress
        self._workers: Workers | None = None
        self._max_case_bytes, self._worker_count = -1, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(wait=not isinstance(error, KeyboardInterrupt))

    def close(self, wait: bool = True) -> None:
        """Stop the workers. Threads cannot be killed, so `wait` blocks until their current tasks finish."""
        if self._workers:
            workers, self._workers = self._workers, None
            workers.close(wait)

    def get_worker_count(self, case_bytes: int) -> int:
        """Return the number of local workers for the largest `case_bytes` of the run so far."""
        if case_bytes > self._max_case_bytes:
            max_workers = memory.get_available_bytes() // (CASES_PER_WORKER * case_bytes + WORKER_BASE_BYTES)
            self._max_case_bytes = case_bytes
            self._worker_count = self._jobs or max(1, min(joblib.cpu_count(), max_workers))
            self.caches.capacity_scale = 1 + CACHE_SCALE_PER_WORKER * max(0, self._worker_count - 2)
        return self._worker_count

    def should_use_threads(self, case_bytes: int, item_count: int) -> bool:
        """Return whether `item_count` tasks would run on threads, which share their caches."""
        return not (self._scheduler or self._should_use_processes(_Phase(case_bytes, item_count, item_count)))

    def _should_use_processes(self, phase: _Phase) -> bool:
        case_bytes, task_count, item_count, item_seconds, fills_caches = phase
        worker_count = self.get_worker_count(case_bytes)
        prefers_threads = case_bytes >= LARGE_CASE_BYTES and (
            fills_caches or min(worker_count, task_count) <= MAX_THREADS
        )
        if worker_count == 1 or prefers_threads or not processes.can_start_children():
            return False
        estimated_seconds = item_count * (item_seconds + case_bytes / BYTES_PER_SECOND)
        amortizes_startup = estimated_seconds > MIN_STARTUP_MULTIPLE * processes.STARTUP_SECONDS
        return isinstance(self._workers, processes.ProcessWorkers) or (item_count > 1 and amortizes_startup)

    def _ensure_workers(self, phase: _Phase) -> Workers:
        """Return the current workers, or replace them if their type or count does not suit this phase."""
        if self._scheduler:
            from augctl.parallel.cluster import ClusterWorkers  # Dask is optional, and slow to import.

            self._workers = self._workers or ClusterWorkers(self._scheduler)
            return self._workers
        workers_type = processes.ProcessWorkers if self._should_use_processes(phase) else ThreadWorkers
        if not isinstance(self._workers, workers_type) or self._workers.worker_count > self._worker_count:
            self.close()
            self._workers = workers_type(self._worker_count, self.caches)
        assert self._workers
        return self._workers

    def map_tasks[T, R](
        self,
        function: Callable[[T, Caches], R],
        tasks: Sequence[T],
        result_type: Any,
        case_bytes: int = 0,
        item_count: int = 0,
        label: str = "",
        task_type: Any = None,
        item_seconds: float = ITEM_OVERHEAD_SECONDS,
        fills_caches: bool = False,
    ) -> Iterator[R]:
        """Yield `function(task, caches)` for each of `tasks` in order, decoded as `result_type`.

        `item_count` is the total number of work items, by default one per task. Progress is reported only
        if there is a `label`. `task_type` is needed only for tasks of a generic class. `item_seconds` is
        about the fixed cost of an item. With `fills_caches`, large cases run on threads however many there
        are, because every later worker needs what the tasks cache.
        """
        if not tasks:
            return
        item_count = item_count or len(tasks)
        workers = self._ensure_workers(_Phase(case_bytes, len(tasks), item_count, item_seconds, fills_caches))
        batch_size = min(
            MAX_BATCH_ITEMS * len(tasks) // item_count,
            len(tasks) // (MIN_BATCHES_PER_WORKER * workers.worker_count),
            MAX_BATCH_BYTES // (case_bytes + 1),
        )
        run_batch = joblib.delayed(_run_batch)
        calls = (
            run_batch(function, task_type or type(tasks[0]), msgspec.json.encode(batch), workers.get_caches)
            for batch in batched(tasks, max(1, batch_size), strict=False)
        )
        backend = _ExecutorBackend(workers.executor)
        parallel = joblib.Parallel(
            workers.worker_count, backend, return_as="generator", batch_size=1, pre_dispatch="3*n_jobs"
        )
        decoder, replies = msgspec.json.Decoder(list[result_type]), parallel(calls)
        results = (result for reply in backend.iter_when_ready(replies) for result in decoder.decode(reply))
        try:
            yield from self._progress(results, label, len(tasks)) if label and self._progress else results
        except BaseException:
            with suppress(CancelledError):  # joblib warns if its generator is abandoned without an exception.
                replies.throw(CancelledError())
            raise


def _run_batch(
    function: Callable[[Any, Caches], Any],
    task_type: Any,
    encoded_tasks: bytes,
    get_caches: Callable[[], Caches],
) -> bytes:
    """Run a JSON list of tasks on a worker, and return the JSON list of their results."""
    tasks = msgspec.json.decode(encoded_tasks, type=list[task_type])
    with blas.limit_to_one_thread():
        return msgspec.json.encode([function(task, get_caches()) for task in tasks])


class _ExecutorBackend(joblib.ParallelBackendBase):  # type: ignore[misc]
    """A joblib backend that schedules one phase on an executor that outlives the phase."""

    supports_retrieve_callback = True

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._done_events: deque[threading.Event] = deque()  # one per reply not yet yielded, in order

    def effective_n_jobs(self, n_jobs: int) -> int:
        return n_jobs

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> Future[Any]:
        future: Future[Any] = Future()
        done_event = threading.Event()
        self._done_events.append(done_event)
        try:
            future = self._executor.submit(func)
        except Exception as error:  # The workers have stopped. joblib must receive that through `callback`.
            future.set_exception(error)
        future.add_done_callback(callback)
        future.add_done_callback(lambda _: done_event.set())
        return future

    def iter_when_ready(self, replies: Iterator[bytes]) -> Iterator[bytes]:
        """Request each of joblib's `replies` only once it is ready, to avoid its 10 ms polling interval."""
        while self._done_events:
            self._done_events.popleft().wait()
            yield next(replies)
        yield from replies

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()
