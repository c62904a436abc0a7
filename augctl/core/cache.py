"""Bounded least-recently-used caches, whose lifetime is one run."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, override
from weakref import WeakValueDictionary


@dataclass(frozen=True, eq=False)
class CacheSpec[T]:
    """The size limits of one cache. Each instance also identifies its cache in `Caches`."""

    capacity: int  # in the unit of `get_size`, usually bytes
    get_size: Callable[[T], int]
    working_set_size: int | None = None  # the number of entries that are in use at one time


class EvictionLimits(NamedTuple):
    """Eviction limits: keep at least `min_entries`, and evict above `capacity_fraction` of the capacity."""

    min_entries: int = 1
    capacity_fraction: float = 1


DEFAULT_LIMITS = EvictionLimits()
PAIR_LIMITS = EvictionLimits(min_entries=2)  # A mix needs its host and its donor.
PAIR_AND_COPY_LIMITS = EvictionLimits(2, capacity_fraction=0.5)  # A mix may also copy most of its host.


class Caches:
    """One cache for each `CacheSpec`, shared by the threads of a process.

    If `working_set_only` is true, each cache keeps at most its spec's `working_set_size` entries, even if
    more would fit. `capacity_scale` multiplies every capacity.
    """

    def __init__(self, working_set_only: bool = False) -> None:
        self.working_set_only, self.capacity_scale = working_set_only, 1.0
        self._caches: dict[CacheSpec[Any], _LruCache[Any]] = {}

    def create_worker_caches(self) -> Caches:
        """Return the caches of a worker process, which stay small because every worker has its own.

        They never evict this instance's entries, whose memory a forked worker shares with its parent.
        """
        caches = Caches(working_set_only=True)
        for spec, cache in self._caches.items():
            caches._get_cache(spec).inherited_entries = cache.entries
        return caches

    def get_or_compute[T](
        self,
        spec: CacheSpec[T],
        key: Hashable,
        compute: Callable[[], T],
        limits: EvictionLimits = DEFAULT_LIMITS,
    ) -> T:
        """Return the value of `key`. Threads that request the same key wait for one call of `compute`."""
        cache = self._get_cache(spec)
        with cache.lock:
            if key in cache.inherited_entries:
                return cache.inherited_entries[key]
            if key in cache.entries:
                cache.entries.move_to_end(key)
                if limits.capacity_fraction < 1:
                    self._evict_entries(cache, *limits)
                return cache.entries[key]
            key_lock = cache.key_locks.setdefault(key, threading.Lock())
        with key_lock:
            with cache.lock:
                if key in cache.entries:
                    return cache.entries[key]
                value = cache.evicted_entries.pop(key, None)
                # Evict an oversized entry before its replacement is computed, to lower peak memory.
                self._evict_entries(cache, limits.min_entries - 1, limits.capacity_fraction)
            value = compute() if value is None else value
            self.put(spec, key, value, limits)
            return value

    def put[T](
        self, spec: CacheSpec[T], key: Hashable, value: T, limits: EvictionLimits = DEFAULT_LIMITS
    ) -> None:
        """Store `value` as the most recently used entry."""
        cache = self._get_cache(spec)
        with cache.lock:
            cache.pop_entry(key)
            cache.entries[key] = value
            cache.total_size += spec.get_size(value)
            cache.key_locks.pop(key, None)
            self._evict_entries(cache, *limits)

    def pop[T](self, spec: CacheSpec[T], key: Hashable) -> T | None:
        """Remove and return the value of `key`, or return None if it is not cached."""
        cache = self._get_cache(spec)
        with cache.lock:
            return cache.pop_entry(key)

    def clear(self, spec: CacheSpec[Any]) -> None:
        self._caches.pop(spec, None)

    def _get_cache[T](self, spec: CacheSpec[T]) -> _LruCache[T]:
        return self._caches.get(spec) or self._caches.setdefault(spec, _LruCache(spec))

    def _evict_entries(self, cache: _LruCache[Any], min_entries: int, capacity_fraction: float) -> None:
        entries, spec = cache.entries, cache.spec
        max_entries = (spec.working_set_size if self.working_set_only else None) or len(entries)
        capacity = capacity_fraction * self.capacity_scale * spec.capacity
        while len(entries) > min_entries and (cache.total_size > capacity or len(entries) > max_entries):
            key = next(iter(entries))
            value = cache.pop_entry(key)
            with suppress(TypeError):  # Some types, such as tuples, cannot be referenced weakly.
                cache.evicted_entries[key] = value

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the entries, so that a copy starts empty."""
        return Caches, (self.working_set_only,)


class _LruCache[T]:
    """The entries of one `CacheSpec`, least recently used first. Every access must hold `lock`."""

    def __init__(self, spec: CacheSpec[T]) -> None:
        self.spec = spec
        self.total_size = 0
        self.entries: OrderedDict[Hashable, T] = OrderedDict()
        self.inherited_entries: dict[Hashable, T] = {}  # These do not count towards `total_size`.
        # An evicted value that another thread still uses is reused, as a second copy would double its memory.
        self.evicted_entries: WeakValueDictionary[Hashable, T] = WeakValueDictionary()
        self.key_locks: dict[Hashable, threading.Lock] = {}
        self.lock = threading.Lock()

    def pop_entry(self, key: Hashable) -> T | None:
        if key in self.entries:
            self.total_size -= self.spec.get_size(self.entries[key])
        return self.entries.pop(key, self.inherited_entries.pop(key, None))
