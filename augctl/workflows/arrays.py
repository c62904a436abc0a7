"""Cases as NumPy arrays for training code, and lazy sequences of them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, overload, override

import numpy as np

from augctl.core.case import LABEL, Chunk, Image, list_frame_labels
from augctl.core.grid import Array, Grid
from augctl.core.scaling import UNSCALED
from augctl.resampling import band_layout


class CaseArrays(NamedTuple):
    """One case. Arrays have the axes (channel, z, y, x) for a volume, and (channel, y, x) for a 2D image."""

    id: str
    image: Array  # float32, in real units
    label: Array  # int32 class ids, or float32 after a mixup; one channel, or one per frame of a series
    spacing: Array  # in mm, per spatial axis; ones if the file has no spacing


def build_case_arrays(
    case_id: str, grid: Grid, images: Sequence[Image], chunks: Iterable[Chunk]
) -> CaseArrays:
    """Copy consecutive `chunks` into new arrays. `images` supply only the scaling and the palettes."""
    start = 0
    for chunk in chunks:
        bands = [
            (image.scaling, band)
            for image, voxels in zip(images, chunk.images, strict=True)
            for band in band_layout.split_bands(image.apply_palette(voxels))
        ]
        labels = list_frame_labels(chunk.labels) or [chunk.labels[LABEL]]
        if not start:
            image_array = np.empty((len(bands), *grid.shape), np.float32)
            label_dtype = np.float32 if labels[0].dtype.kind == "f" else np.int32
            label_array = np.empty((len(labels), *grid.shape), label_dtype)
        stop = start + len(labels[0])
        for channel, (scaling, band) in zip(image_array, bands, strict=True):
            channel[start:stop] = band if scaling == UNSCALED else scaling.to_real(band.astype(np.float64))
        for frame, label in zip(label_array, labels, strict=True):
            frame[start:stop] = label[..., 0]
        start = stop
    if grid.shape[0] == 1:
        return CaseArrays(case_id, image_array[:, 0], label_array[:, 0], np.array(grid.spacing[1:]))
    return CaseArrays(case_id, image_array, label_array, np.array(grid.spacing))


class Cases(Sequence[CaseArrays]):
    """A lazy sequence of cases. Each item is loaded on access, and is not retained."""

    def __init__(self, load_item: Callable[[int], CaseArrays], indices: Sequence[int]) -> None:
        self._load_item, self._indices = load_item, indices

    @override
    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> CaseArrays: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    @override
    def __getitem__(self, index: int | slice) -> CaseArrays | Self:
        if isinstance(index, slice):
            subset = copy.copy(self)
            subset._indices = self._indices[index]
            return subset
        return self._load_item(self._indices[index])

    @override
    def __iter__(self) -> Iterator[CaseArrays]:
        return map(self._load_item, self._indices)

    def as_dicts(self) -> Sequence[dict[str, Any]]:
        """Return a view of the items as dictionaries, for MONAI's dictionary transforms."""
        return _CaseDicts(self)


class _CaseDicts(Sequence[dict[str, Any]]):
    def __init__(self, cases: Cases) -> None:
        self._cases = cases

    @override
    def __len__(self) -> int:
        return len(self._cases)

    @override
    def __getitem__(self, index: Any) -> Any:
        item = self._cases[index]
        return item.as_dicts() if isinstance(item, Cases) else item._asdict()
