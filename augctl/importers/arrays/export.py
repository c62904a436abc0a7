"""Make cases of the arrays of an export. Axes are (z, y, x), and no spacing is read."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import replace
from pathlib import Path
from typing import override

import numpy as np

from augctl.core.cache import Caches
from augctl.core.errors import DataError, UnreadableError
from augctl.core.grid import Array, Grid, Shape, to_triple
from augctl.core.notices import Notice
from augctl.core.remedies import Remedy
from augctl.core.strings import format_list
from augctl.importers.arrays.axes import arrange_axes, has_unrelated_slices, infer_axes
from augctl.importers.arrays.containers import ArrayRef, list_arrays, open_array
from augctl.importers.arrays.pairing import (
    ArrayGroup,
    is_label_like,
    list_parts,
    pair_arrays,
    strip_role_words,
)
from augctl.importers.model import (
    NIFTI,
    PNG,
    CaseLabels,
    Export,
    OutputImage,
    Source,
    SourceCase,
    make_exclusion_remedy,
    make_image,
)
from augctl.importers.runs import Runs, encode_mask, encode_values

MAX_ROUNDING_ERROR = 0.01  # of a label that is stored as floats
MIN_ONE_HOT_COVERAGE = 0.95  # a judgement that allows for a few unlabelled voxels
BINARY_VALUES = (1, 255)

type Axes = str


class ArrayCase(SourceCase, frozen=True, kw_only=True):
    images: tuple[tuple[ArrayRef, Axes], ...] = ()
    labels: tuple[tuple[str, ArrayRef, Axes], ...] = ()  # Each has a structure's name, or "" for a label map.
    index: int = 0  # along the axis n
    are_axes_inferred: bool = True
    background_channel: int | None = None  # of a one-hot label

    @property
    def shape(self) -> Shape:
        ref, axes = self.images[0]
        return to_triple(ref.shape[axes.index(letter)] if letter in axes else 1 for letter in "zyx")

    def _read_array(self, root: Path, ref: ArrayRef, axes: Axes, caches: Caches) -> Array:
        with open_array(root, ref, caches) as array:
            values = np.asarray(array[tuple(self.index if letter == "n" else slice(None) for letter in axes)])
        return arrange_axes(values, axes.replace("n", ""))

    def find_background_channel(self, root: Path, caches: Caches) -> int | None:
        """Return the channel of a one-hot label that is its background, if the channels leave none over."""
        is_set = self._read_array(root, *self.labels[0][1:], caches) != 0
        if is_set.any(axis=0).mean() < MIN_ONE_HOT_COVERAGE:
            return None
        return len(is_set) - 1 if is_set[-1].mean() > max(0.5, is_set[0].mean()) else 0

    @override
    def read_labels(self, root: Path, caches: Caches) -> CaseLabels:
        ref, axes = self.images[0]
        if (
            self.are_axes_inferred
            and "n" not in axes
            and has_unrelated_slices(self._read_array(root, ref, axes, caches)[0])
        ):
            axes = axes.replace("1", "")
            remedies = [
                Remedy("if each is a case", options={"axes": axes.replace("z", "n")}),
                Remedy("if they are one volume", options={"axes": axes}),
            ]
            raise DataError(
                f"{root / ref.name}: its {self.shape[0]} slices look like separate images", remedies=remedies
            )
        layer: dict[str, Runs] = {}
        for name, ref, axes in self.labels:
            values = _to_integers(self._read_array(root, ref, axes, caches), root / ref.name)
            for class_name, runs in _split_classes(
                values, axes.endswith("c"), self.background_channel
            ).items():
                layer[
                    name if name and class_name in map(str, BINARY_VALUES) else f"{name} {class_name}".strip()
                ] = runs
        return CaseLabels(self.shape, [layer], is_complete=bool(self.labels))

    @override
    def read_images(self, root: Path, caches: Caches) -> Iterator[OutputImage]:
        for ref, axes in self.images:
            channels = self._read_array(root, ref, axes, caches)
            channels = channels.astype(_choose_dtype(channels), copy=False)
            is_png = self.shape[0] == 1 and channels.dtype in (np.uint8, np.uint16)
            for voxels in [np.moveaxis(channels, 0, -1)] if _is_colour(ref, axes) else channels[..., None]:
                yield make_image(voxels, Grid(self.shape), PNG if is_png else NIFTI)


def _is_colour(ref: ArrayRef, axes: Axes) -> bool:
    return ref.is_8_bit and "z" not in axes and "c" in axes and ref.shape[axes.index("c")] == 3


def _choose_dtype(values: Array) -> np.dtype[np.generic]:
    """Return a type that holds `values` exactly, and that readers of NIfTI support."""
    if (
        values.dtype.kind in "iu"
        and values.itemsize == 8
        and -(2**31) <= values.min() <= values.max() < 2**31
    ):
        return np.dtype(np.int32)
    return np.dtype(
        {"?": "u1", "b": "i2", "e": "f4", "g": "f8"}.get(values.dtype.char, values.dtype.newbyteorder("="))
    )


def _to_integers(values: Array, location: Path) -> Array:
    if values.dtype.kind != "f":
        return values
    rounded = np.rint(values)
    if not (
        np.isfinite(rounded).all()
        and (np.abs(rounded - values) <= MAX_ROUNDING_ERROR).all()
        and np.abs(rounded).max() < 2**31
    ):
        raise UnreadableError(
            f"{location}: a label must have integers, but this has other values; threshold it"
        )
    return rounded.astype(np.int32)


def _split_classes(values: Array, is_channel_last: bool, background_channel: int | None) -> dict[str, Runs]:
    """Return the runs of each class of a label, shaped (c, z, y, x), by its id or its colour."""
    if len(values) == 1 or (is_channel_last and (values == values[0]).all()):
        return {str(value): runs for value, runs in encode_values(values[0]).items()}
    if is_channel_last and len(values) == 3 and values.dtype == np.uint8 and values.max() > 1:
        colours = np.tensordot([1 << 16, 1 << 8, 1], values, 1)
        return {f"#{colour:06x}": runs for colour, runs in encode_values(colours).items()}
    masks = [encode_mask(channel != 0) for index, channel in enumerate(values) if index != background_channel]
    return {str(index): runs for index, runs in enumerate(masks, start=1)}


def read_export(source: Source) -> Export:
    refs, other_names, errors = [], [], {}
    for path in source.format_files:
        try:
            arrays, other_keys = list_arrays(source.root, path)
        except UnreadableError as error:
            errors[path] = str(error)
            continue
        refs += arrays
        other_names += [f"{path}/{key}".rstrip("/") for key in other_keys]
    if errors:
        raise DataError(*errors.values(), remedies=[make_exclusion_remedy(errors)])

    def has_label_values(ref: ArrayRef) -> bool:
        with open_array(source.root, ref, source.pool.caches) as array:
            return is_label_like(np.asarray(array))

    groups, unpaired, unused = pair_arrays(refs, source, has_label_values)
    has_label_maps = len({name for group in groups for name, _ in group.labels}) == 1
    group_counts = Counter(group.images[0][1].path for group in groups)
    cases: list[ArrayCase] = []
    for group in groups:
        parts = _list_name_parts(group, group_counts[group.images[0][1].path] == 1)
        cases += _build_cases(group, parts, source.axes, has_label_maps)
    if first := next((case for case in cases if case.labels and "c" in case.labels[0][2]), None):
        # One case decides for all, so that a channel has the same class in each.
        background_channel = first.find_background_channel(source.root, source.pool.caches)
        cases = [replace(case, background_channel=background_channel) for case in cases]
    notices = []
    if unused or other_names:
        notices.append(Notice(f"arrays that are not used: {format_list([*unused, *other_names], 8)}"))
    if any(not case.error and case.shape[0] > 1 for case in cases):
        notices.append(
            Notice("arrays have no spacing, so voxels are 1 mm; set spacing in the dataset's augctl.toml")
        )
    return Export(cases, set(source.format_files), unpaired, notices, has_class_ids=True)


def _list_name_parts(group: ArrayGroup, is_alone: bool) -> list[str]:
    """Return what names a group's cases. Its key does only if its file has other groups."""
    first = group.images[0][1]
    has_channel_files = len(group.images) > 1 and group.labels and not first.key
    path_parts, key_parts = list_parts(group.labels[0][1] if has_channel_files else first)
    key_parts = [] if is_alone else key_parts[: -1 if len(group.images) > 1 else None]
    path_parts = path_parts if first.key else list(map(strip_role_words, path_parts))
    return [*filter(None, (*path_parts, *map(strip_role_words, key_parts)))]


def _build_cases(
    group: ArrayGroup, parts: Sequence[str], axes: str | None, has_label_maps: bool
) -> Iterator[ArrayCase]:
    first = group.images[0][1]
    template = ArrayCase(path=first.path, key=first.name, has_annotation=bool(group.labels), title=first.key)
    try:
        label_shape = group.labels[0][1].shape if group.labels else None
        images = [(ref, infer_axes(ref.shape, label_shape, axes)[0]) for _, ref in group.images]
        labels = [
            (
                "" if has_label_maps else name or "label",
                ref,
                infer_axes(first.shape, ref.shape, images[0][1])[1],
            )
            for name, ref in group.labels
        ]
    except UnreadableError as error:
        yield replace(template, error=str(error))
        return
    channel_names = _list_channel_names([name for name, _ in group.images], images)
    count = first.shape[images[0][1].index("n")] if "n" in images[0][1] else 0
    for index in range(count or 1):
        name_parts = (*parts, f"{index:04}") if count else tuple(parts)
        yield replace(
            template,
            key="/".join(name_parts),
            name_parts=name_parts,
            virtual_path="/".join(name_parts) or "array",
            decoded_bytes=4 * sum(math.prod(ref.shape) for ref, _ in images) // (count or 1),
            channel_names=channel_names,
            images=tuple(images),
            labels=tuple(labels),
            index=index,
            are_axes_inferred=not axes,
        )


def _list_channel_names(
    array_names: Sequence[str], images: Sequence[tuple[ArrayRef, Axes]]
) -> tuple[str, ...]:
    channel_names = []
    for name, (ref, axes) in zip(array_names, images, strict=True):
        count = ref.shape[axes.index("c")] if "c" in axes and not _is_colour(ref, axes) else 1
        prefix = name if len(images) > 1 else ""
        channel_names += (
            [prefix or "image"] if count == 1 else [f"{prefix}{index:04}" for index in range(count)]
        )
    return tuple(channel_names) if len(channel_names) > 1 else ()
