"""The files of a case, with all that determines how they are decoded."""

from msgspec import Struct

from augctl.core.grid import Vector
from augctl.core.options import DecodeOptions


class LabelFiles(Struct, frozen=True):
    """The source files of one label or mask of a case, which is written as one file in OUT."""

    name: str  # This is empty for the only label of a case.
    paths: tuple[str, ...]  # There are several for parts or instances, and none for a missing structure.
    class_names: tuple[str, ...] = ()  # The name of each stored value, if a sidecar lists them.
    orientation: str = ""  # The description's `label_orientation` for the case.
    inverted: bool = False  # Whether the description exchanges the two values of this binary mask.
    blank_like: str = ""  # A negative case has no `paths`. Its empty label is encoded like this file.


class HashedFiles(Struct, frozen=True):
    """The files of a case, relative to DATA, with their expected digests and their decode options."""

    images: tuple[str, ...]
    labels: tuple[LabelFiles, ...]
    masks: tuple[LabelFiles, ...] = ()
    sha256: dict[str, str] = {}  # The digests by path, including the voxel files of detached headers.
    options: DecodeOptions = DecodeOptions()
    own_grids: bool = False  # Whether an image on another grid is resampled rather than rejected.
    frame_index: int | None = None  # The frame that is read as the case, if it is one frame of a series.
    spacing: Vector | None = None  # The (z, y, x) spacing in mm, if a sidecar specifies it.
    has_soft_label: bool = False  # Whether the label contains fractions, as that of a mixup does.

    @property
    def label_paths(self) -> list[str]:
        return [path for label in self.labels for path in label.paths]

    def make_cache_key(self, root: str) -> tuple[object, ...]:
        """Return a key that is equal for files that decode to the same case."""
        settings = self.options, self.own_grids, self.frame_index, self.spacing
        return root, self.images, self.labels, self.masks, *settings, *self.sha256.values()
