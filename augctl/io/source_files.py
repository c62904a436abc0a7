"""A serializable reference to a `Source`, which can be sent to a worker process."""

from msgspec import Struct

from augctl.core.cache import DEFAULT_LIMITS, Caches, EvictionLimits
from augctl.core.case import Case
from augctl.core.source import Source
from augctl.core.statistics import ImageStats
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import StoredCase, load_case


class SourceFiles(Struct, frozen=True):
    """The files and the statistics of a source, without its voxels."""

    root: str
    files: HashedFiles
    stats: ImageStats

    def load_stored_case(self, caches: Caches) -> StoredCase:
        return load_case(self.root, self.files, caches)

    def to_source(self, caches: Caches, eviction_limits: EvictionLimits = DEFAULT_LIMITS) -> Source:
        """Return a source that loads its case on first use, and then keeps it even if `caches` evicts it."""
        stored: StoredCase | None = None

        def load_once() -> Case:
            nonlocal stored
            stored = stored or load_case(self.root, self.files, caches, eviction_limits)
            return stored.case

        return Source(self.stats, load_once, self.files.make_cache_key(self.root), caches)
