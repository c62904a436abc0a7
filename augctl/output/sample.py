"""The specification of a case of OUT, before it is written."""

from msgspec import Raw, Struct

from augctl.analysis.class_summary import ClassSummary
from augctl.discovery.model import TRAIN, ByteRanges, Split
from augctl.io import formats


class FileCopy(Struct, frozen=True):
    """A file of DATA that is copied to OUT without decoding."""

    source: str
    sha256: str  # of the copied bytes
    crc32: int | None = None
    ranges: ByteRanges = ()  # empty to copy the whole file


class Sample(Struct, frozen=True):
    """A generated case or, if it has no steps, an original. All paths are relative to OUT."""

    id: str
    sources: tuple[str, ...]  # the id of the host, then of any donor
    images: tuple[str, ...]
    labels: dict[str, str]  # paths by name; the name of a single label is ""
    masks: dict[str, str]
    steps: Raw
    origins: tuple[str, ...]
    mix_mask_path: str | None = None
    file_copies: dict[str, FileCopy] = {}  # by path, the files that need no rendering
    split: Split = TRAIN
    key: str = ""
    outlier_score: float | None = None
    statistics: tuple[ClassSummary, ...] | None = None  # None if they are measured as it is written
    unverified_paths: tuple[str, ...] = ()  # paths that have an existing file of unknown origin

    @property
    def host(self) -> str:
        return self.sources[0]

    @property
    def needs_rendering(self) -> bool:
        paths = (*self.images, *self.labels.values(), *self.masks.values())
        return any(path not in self.file_copies for path in paths)

    def list_paths(self) -> list[str]:
        """Return the path of every file of the case, including detached voxel files."""
        paths = []
        for path in (*self.images, *self.labels.values(), *self.masks.values(), self.mix_mask_path):
            if path:
                paths.append(path)
                if voxel_path := formats.get_voxel_path(path):
                    paths.append(voxel_path)
        return paths
