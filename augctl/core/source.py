"""A case that samples are rendered from."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from augctl.core.cache import PAIR_LIMITS, Caches, CacheSpec
from augctl.core.case import Case
from augctl.core.statistics import ImageStats


@dataclass(frozen=True, eq=False)
class Source:
    """The statistics of a case, and a function that loads its voxels on demand."""

    stats: ImageStats
    load_case: Callable[[], Case]
    key: Hashable  # equal for sources with the same voxels
    caches: Caches

    def get_or_compute[T](self, spec: CacheSpec[T], options: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached for this source and `options` even after the voxels are evicted."""
        return self.caches.get_or_compute(spec, (self.key, self.stats, options), compute, PAIR_LIMITS)


type SourceLookup = Callable[[str], Source]  # Returns the source that has a case id.
