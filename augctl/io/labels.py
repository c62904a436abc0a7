"""Decode label files to class ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import replace
from itertools import batched
from typing import Literal

import numpy as np

from augctl.core.class_ids import format_class_ids, parse_colour_class
from augctl.core.errors import DataError
from augctl.core.grid import Array
from augctl.core.label_maps import CHUNK_VOXEL_COUNT, COLOUR_CLASS_OFFSET, pack_colours, remap_classes
from augctl.core.options import DecodeOptions
from augctl.core.remedies import Remedy
from augctl.core.scaling import UNSCALED
from augctl.io import antialiasing, class_inventory
from augctl.io.class_inventory import BINARY_FOREGROUND_VALUES, MIN_GREY_LEVEL, NOISE_FRACTION, FileInventory
from augctl.io.formats.base import Header, StoredImage
from augctl.io.label_encoding import DecodedLabel, widen_header

# Replay depends on these values.
# The largest distance from a stored value to its class id. The value is a judgement: it accepts the
# quantization error of a NIfTI scale factor, and rejects a probability map.
MAX_ROUNDING_ERROR = 0.15
MAX_OVERSHOOT = 0.3  # Cubic resizing overshoots at an edge by less than this fraction of the foreground.
# The fraction of a JPEG mask's non-black pixels that ringing may take beyond the noise. It is a judgement.
MAX_RINGING_FRACTION = 0.02

FRINGE_REPAIR = "values between classes were thresholded to the nearest class"
EXPORT_REMEDY = Remedy("export the masks as PNG")

# What a file holds. A case's only "label" has the dataset's classes, and the others have their own. A "mask"
# is no training target, so it may be soft.
type FileRole = Literal["label", "structure", "mask"]


def decode_label(image: StoredImage, options: DecodeOptions, role: FileRole = "mask") -> DecodedLabel:
    """Convert the first frame of `image` to class ids."""
    if image.header.has_alpha and options.alpha and np.ptp(image.voxels[..., -1]):
        label = decode_label(_select_bands(image, options.alpha), replace(options, alpha=None), role)
        return replace(label, repair="the description's alpha was applied to the masks")
    header, voxels = image.header, image.voxels[0]
    if options.threshold is not None and _needs_threshold(image, options.threshold, role):
        return threshold_mask(image, options.threshold, options.foreground_value)
    if header.band_count > 1:
        label = _decode_colours(voxels, header)
    else:
        try:
            label = decode_scalars(voxels, header)
        except DataError:
            if (mask := _decode_fractions(image, role)) is None:
                raise
            label = mask
    if options.by_colour:
        label = map_indices_to_colours(label)
    if header.is_lossy and 0 < label.classes.max() < MIN_GREY_LEVEL:
        cause = f"a JPEG mask must be black and white (0 and 255), but its maximum is {label.classes.max()}"
        raise DataError(cause, remedies=[EXPORT_REMEDY])
    if header.is_lossy and _is_black_and_white(label.classes):
        classes = (label.classes >= 128) * np.uint8(255)
        fringe_count = int(np.count_nonzero(classes != label.classes))
        label = DecodedLabel(classes, replace(header, is_lossy=False), {}, FRINGE_REPAIR, fringe_count)
    elif role != "label" and options.structure_class_ids is not None:
        label = _remove_own_fringes(label, role)
    elif options.class_values:
        label = _remove_fringes(label, antialiasing.count_values(label.classes), options.class_values)
    return normalize_foreground_value(label, options)


def _is_black_and_white(values: Array) -> bool:
    """Return whether a JPEG has only the noise of two classes, so that it needs no inventory and one pass."""
    if values.dtype != np.uint8 or ((values >= 64) & (values < 192)).any():
        return False
    noise = round(NOISE_FRACTION * 255)
    grey_count = np.count_nonzero((values > noise) & (values < 255 - noise))
    return bool(grey_count <= MAX_RINGING_FRACTION * np.count_nonzero(values > noise))


def _select_bands(image: StoredImage, alpha_role: Literal["mask", "ignore"]) -> StoredImage:
    """Return `image` with its colours cleared if alpha is the "mask", and otherwise opaque."""
    voxels = image.voxels.copy()
    if alpha_role == "ignore":
        voxels[..., -1] = voxels[..., -1].max()
    else:
        voxels[..., :-1] = 0
    return StoredImage(image.header, voxels)


def take_label_inventory(label: DecodedLabel, counts: Mapping[int, int], by_colour: bool) -> FileInventory:
    """Return the inventory of `label` as it is displayed. `counts` has the voxel count of each class id."""
    header = label.header
    if header.segments or header.class_names:
        return FileInventory(dict(counts))
    if header.palette and not by_colour:
        label = map_indices_to_colours(label)
        counts = antialiasing.count_values(label.classes)
    inventory = class_inventory.take_inventory(label.classes, counts, header.is_lossy)
    # The colours of a palette were chosen as classes, unless they come from quantizing smooth edges.
    is_indexed = header.palette and max(counts) >= COLOUR_CLASS_OFFSET and not inventory.is_noisy
    return FileInventory(dict(counts)) if is_indexed else inventory


def _remove_own_fringes(label: DecodedLabel, role: FileRole) -> DecodedLabel:
    """Assign fringe voxels to the classes of this file alone."""
    header = label.header
    if not header.is_lossy and label.classes.max() < (3 if header.palette else MIN_GREY_LEVEL):
        return label
    counts = antialiasing.count_values(label.classes)
    class_ids = class_inventory.infer_classes([take_label_inventory(label, counts, by_colour=False)])
    if header.is_lossy and len(class_ids) > 2 and role != "mask":
        cause = f"a JPEG mask must be black and white, but this has {format_class_ids(class_ids)}"
        raise DataError(cause, remedies=[EXPORT_REMEDY])
    if not (class_ids or header.is_lossy):
        return label
    displayed = map_indices_to_colours(label)
    counts = counts if displayed is label else antialiasing.count_values(displayed.classes)
    with suppress(*[DataError] if role == "mask" and not header.is_lossy else []):
        return _remove_fringes(displayed, counts, class_ids or (0, 255))
    return label


def _remove_fringes(label: DecodedLabel, counts: Mapping[int, int], class_ids: Sequence[int]) -> DecodedLabel:
    if not label.header.is_lossy and (
        counts.keys() <= {*class_ids} or class_inventory.is_binary_mask(counts)
    ):
        return label
    if antialiasing.is_soft_label(label.classes, counts, class_ids):
        actual = f"continuous values between {format_class_ids(class_ids)} that fill whole areas"
        max_value = min(max(class_ids), class_inventory.get_white_level(class_ids))
        raise antialiasing.make_soft_label_error(actual, max_value)
    classes = antialiasing.assign_nearest_classes(label.classes, counts, class_ids)
    header, fringe_count = (
        replace(label.header, is_lossy=False),
        int(np.count_nonzero(classes != label.classes)),
    )
    return DecodedLabel(classes, header, label.stored_pixels, FRINGE_REPAIR, fringe_count)


def _decode_fractions(image: StoredImage, role: FileRole) -> DecodedLabel | None:
    """Threshold a binary mask that was resampled as floats. Return None if it is a soft label."""
    values = convert_to_greyscale(image)
    min_value, max_value = float(values.min()), float(values.max())
    candidates = (value for value in BINARY_FOREGROUND_VALUES if max_value <= (1 + MAX_OVERSHOOT) * value)
    white = next(candidates, 0)
    if not white or min_value < -MAX_OVERSHOOT * white or max_value < (white > 1) * white / 2:
        return None
    levels = np.rint(values.clip(0, white) * np.float32(255 / white)).astype(np.uint8)
    counts = antialiasing.count_values(levels)
    radius = antialiasing.FLOAT_EDGE_RADIUS if white == 1 else antialiasing.EDGE_RADIUS
    if role != "mask" and (
        max(counts) < (1 - NOISE_FRACTION) * 255
        or class_inventory.are_vote_fractions(np.array(list(counts)) / 255, 1 / 255)
        or antialiasing.is_soft_label(levels, counts, (0, 255), radius)
    ):
        return None
    fringe_count = levels.size - counts.get(0, 0) - counts.get(255, 0)
    return replace(
        threshold_mask(image, white / 2, white), repair=FRINGE_REPAIR, fringe_voxel_count=fringe_count
    )


def convert_to_greyscale(image: StoredImage) -> Array:
    """Return the largest colour band of each voxel as displayed, or alpha if it is constant."""
    header = image.header
    colours = image.split_frames()[0].apply_palette(image.voxels[0])
    grey = colours[..., : colours.shape[-1] - header.has_alpha].max(axis=-1)
    if header.has_alpha and np.ptp(grey) == 0:
        grey = colours[..., -1]
    return np.asarray(np.nan_to_num(grey if header.scaling == UNSCALED else header.scaling.to_real(grey)))


def _needs_threshold(image: StoredImage, threshold: float, role: FileRole) -> bool:
    """Return whether `threshold` applies. It never does to a binary mask, of any bit depth."""
    grey = convert_to_greyscale(image)
    max_value = grey.max()
    is_binary = max_value in (0, *BINARY_FOREGROUND_VALUES) and not ((grey != 0) & (grey != max_value)).any()
    # Beside a structure's probability map, a case may have a file of class numbers below the threshold.
    is_numbered = (
        role == "structure" and grey.dtype.kind != "f" and max_value < min(threshold, MIN_GREY_LEVEL)
    )
    return image.header.is_lossy or not (is_binary or is_numbered)


def threshold_mask(image: StoredImage, threshold: float, foreground_value: int | None) -> DecodedLabel:
    header = image.header
    foreground_value = foreground_value or (255 if header.grid.is_2d_image else 1)
    is_foreground = convert_to_greyscale(image) >= threshold
    classes = is_foreground.astype(np.min_scalar_type(foreground_value)) * foreground_value
    header = replace(header, is_lossy=False, scaling=UNSCALED, palette=None, max_value=None)
    repair = f"soft labels were thresholded at {threshold:g}"
    return DecodedLabel(classes, widen_header(header, [0, foreground_value]), repair=repair)


def decode_scalars(voxels: Array, header: Header) -> DecodedLabel:
    is_scaled = header.scaling != UNSCALED
    classes, was_rounded = _round_to_class_ids(voxels[..., 0], header)
    if is_scaled:
        header = widen_header(replace(header, scaling=UNSCALED), [int(classes.min()), int(classes.max())])
    repair = "label values were rounded to whole classes" if is_scaled or was_rounded else ""
    return DecodedLabel(classes, header, repair=repair)


def get_display_colours(header: Header) -> dict[int, int]:
    """Map each stored value to the class id of its colour, for a file with a palette or under 8 bits."""
    if header.palette:
        colours = map(bytes, batched(header.palette, 3, strict=False))
        return {index: parse_colour_class(f"#{colour.hex()}") for index, colour in enumerate(colours)}
    if header.max_value:
        return {value: value * 255 // header.max_value for value in range(header.max_value + 1)}
    return {}


def map_indices_to_colours(label: DecodedLabel) -> DecodedLabel:
    if not (colours := get_display_colours(label.header)):
        return label
    used_colours = {index: colours.get(index, 0) for index in np.unique(label.classes).tolist()}
    # If several indices have the same colour, one that the label uses takes precedence.
    stored_pixels = {colour: (index,) for index, colour in (*colours.items(), *used_colours.items())}
    classes = remap_classes(label.classes, used_colours, np.min_scalar_type(max(stored_pixels)))
    return replace(label, classes=classes, stored_pixels=stored_pixels)


def normalize_foreground_value(label: DecodedLabel, options: DecodeOptions) -> DecodedLabel:
    """Give a binary mask the dataset's foreground class id. It is still written with its own value."""
    class_id = options.foreground_value
    if class_id is None:
        return label
    file_value = int(label.classes.max()) or label.header.max_value or class_id
    if file_value == class_id:
        return label
    pixels = {new: label.stored_pixels.get(old, (old,)) for old, new in ((0, 0), (file_value, class_id))}
    pixels = {new: pixel for new, pixel in pixels.items() if len(pixel) == label.header.band_count}
    classes = (label.classes != 0).astype(np.min_scalar_type(class_id)) * class_id
    return replace(label, classes=classes, stored_pixels=pixels)


def _round_to_class_ids(voxels: Array, header: Header) -> tuple[Array, bool]:
    """Return the class ids in the smallest sufficient integer type, and whether any value was changed."""
    is_unscaled = header.scaling == UNSCALED
    if voxels.dtype == np.uint8 and is_unscaled:
        return voxels, False
    stored_values, classes, was_rounded = voxels.reshape(-1), np.empty(voxels.size, np.uint8), False
    for start in range(0, len(stored_values), CHUNK_VOXEL_COUNT):
        block = stored_values[start : start + CHUNK_VOXEL_COUNT]
        with np.errstate(invalid="ignore"):
            integers = block.astype(classes.dtype)
        if not (is_unscaled and np.array_equal(integers, block)):
            values = np.nan_to_num(header.scaling.to_real(block.astype(np.float64)), posinf=0, neginf=0)
            integers, min_value, max_value = np.rint(values), values.min(), values.max()
            errors = np.abs(values - integers)
            if errors.max() > MAX_ROUNDING_ERROR or max(-min_value, max_value) >= 2**31:
                actual = f"continuous values such as {values[errors.argmax()]:.4g}"
                raise antialiasing.make_soft_label_error(actual, float(max_value))
            was_rounded |= not np.array_equal(integers, block)
            range_dtypes = np.min_scalar_type(round(min_value)), np.min_scalar_type(round(max_value))
            classes = classes.astype(np.result_type(classes, *range_dtypes), copy=False)
        classes[start : start + CHUNK_VOXEL_COUNT] = integers
    return classes.reshape(voxels.shape), was_rounded


def _decode_colours(voxels: Array, header: Header) -> DecodedLabel:
    colours = merge_colour_bands(voxels, header)
    if not header.has_alpha:
        return attach_stored_pixels(colours, voxels, header)
    alpha = voxels[..., -1]
    min_alpha, max_alpha = float(alpha.min()), float(alpha.max())
    if max_alpha - min_alpha <= NOISE_FRACTION * max_alpha:
        is_empty = max_alpha == 0 and np.ptp(colours) == 0
        return attach_stored_pixels(alpha if is_empty else colours, voxels, header)
    is_visible = alpha > 0
    visible_colours, hidden_colours = np.unique(colours[is_visible]), np.unique(colours[~is_visible])
    if np.ptp(colours) == 0 or (len(hidden_colours) == 1 and not visible_colours.any()):
        return attach_stored_pixels(alpha, voxels, header)  # Only alpha holds the mask.
    _, first_indices, inverse = np.unique(colours, return_index=True, return_inverse=True)
    has_alpha_per_colour = np.array_equal(alpha.ravel()[first_indices][inverse], alpha)
    if len(hidden_colours) == 1 and 0 not in visible_colours:
        # The background is transparent. If a colour's alpha varies, it is the coverage of an edge pixel.
        is_foreground = is_visible if has_alpha_per_colour else alpha >= max_alpha / 2
        label = attach_stored_pixels(colours * is_foreground, voxels, header)
        fringe_count = int(np.count_nonzero(is_visible & (alpha < max_alpha))) * (not has_alpha_per_colour)
        if not fringe_count:
            return label
        pixels = {0: tuple(voxels[~is_visible][0].tolist())}  # Every other class is written opaque.
        return DecodedLabel(label.classes, header, pixels, FRINGE_REPAIR, fringe_count)
    if has_alpha_per_colour:
        return attach_stored_pixels(colours, voxels, header)
    remedies = [
        Remedy("if only the colours are the mask", {"alpha": "ignore"}),
        Remedy("if only alpha is the mask", {"alpha": "mask"}),
    ]
    raise DataError("its colours and its alpha band both vary, and mark different regions", remedies=remedies)


def merge_colour_bands(voxels: Array, header: Header) -> Array:
    """Return the class id of each voxel's grey or colour, without alpha."""
    colour_band_count = header.band_count - header.has_alpha
    if colour_band_count not in (1, 3):
        raise DataError(
            f"it has {header.band_count} values per voxel, but a label must have 1 (a class id) or 3 (a"
            " colour), apart from alpha"
        )
    if all(np.array_equal(voxels[..., 0], voxels[..., band]) for band in range(1, colour_band_count)):
        return voxels[..., 0]
    if voxels.dtype != np.uint8:
        raise DataError(
            f"its colours are {voxels.dtype}, but a colour mask must be uint8; save it with 8 bits"
        )
    return pack_colours(voxels)


def attach_stored_pixels(classes: Array, voxels: Array, header: Header) -> DecodedLabel:
    """Return the label `classes`, with the first pixel of `voxels` that stores each class."""
    classes, _ = _round_to_class_ids(np.ascontiguousarray(classes), header)
    flat_classes = classes.ravel()
    run_starts = np.flatnonzero(np.append(True, flat_classes[1:] != flat_classes[:-1]))
    class_ids, first_runs = np.unique(flat_classes[run_starts], return_index=True)
    pixels = voxels.reshape(-1, header.band_count)[run_starts[first_runs]].tolist()
    return DecodedLabel(classes, header, dict(zip(class_ids.tolist(), map(tuple, pixels), strict=True)))
