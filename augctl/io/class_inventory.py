"""Separate the classes of label files from their fringe values: anti-aliasing, JPEG noise and stray greys.

A class forms a region in some file. A value that forms none is still a class if it lies inside a region
instead of on an edge, if it draws lines in several files, or if it cannot be a blend of other classes.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from augctl.core.grid import Array, find_bounding_box
from augctl.core.label_maps import (
    COLOUR_CLASS_OFFSET,
    count_classes,
    find_interior_voxels,
    gather_neighbours,
    is_colour_class,
    pack_colours,
    unpack_colours,
)

# Replay depends on these values: a mask, or the file of one structure, has an inventory of its own.
BINARY_FOREGROUND_VALUES = (1, 255, 65535)  # The maxima of 1, 8 and 16 bits.
# Smaller values are class numbers. They are too close together to have blends, so they are not inspected.
MIN_GREY_LEVEL = 32
# The noise amplitude, as a fraction of white. It is a judgement that keeps ten grey levels apart.
NOISE_FRACTION = 0.1
# The remaining values are judgements too.
# A value is no blend if a band is further than this fraction of white from the classes' convex hull. It
# exceeds the overshoot of Lanczos resizing.
MAX_BLEND_ERROR = 0.4
MAX_CLASS_COUNT = 64  # More regions than this are instances.
MIN_INTERIOR_FRACTION = 0.05  # In a noisy file, the fraction of a region's voxels that are interior.
MIN_LINE_FRACTION = 0.75  # The fraction of a line's voxels that continue it and touch no other thin value.
MIN_THIN_CLASS_FRACTION = 0.1  # The fraction of the dataset's thin voxels that a class of lines has.
MIN_PEAK_RATIO = 4  # The voxel count of a thin anti-aliased class, as a multiple of the median of a level.
RINGING_RADIUS = 4  # In voxels: half of a JPEG block, and more than the support of a Lanczos filter.
MIN_RIPPLED_VOXELS = 16  # The flat voxels of a region that has no constant interior.
MAX_GRADIENT_STEP = 8  # In grey levels, between adjacent voxels of a probability map.
MIN_PROBABILITY_SCALE = 90  # An integer probability map reaches about 100 or more. Numbered layers do not.
MAX_RATER_COUNT = 10
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # JPEG's
MAX_SAMPLED_VOXELS = 4096  # for each value


class FileInventory(Struct, frozen=True):
    """The evidence from one label map. A thin value is one that forms no region."""

    regions: dict[int, int]  # the voxel count of each region, and of each patch inside one
    is_noisy: bool = False  # whether fringe values outnumber the regions, whose values are then approximate
    thin_values: tuple[int, ...] = ()  # of a noisy file with many, only those that are no blends
    thin_voxel_count: int = 0
    lines: dict[int, int] = {}  # the voxel count of each thin value that forms lines
    markers: tuple[int, ...] = ()  # the thin values that are isolated points, or may be class numbers


def get_white_level(values: Iterable[int]) -> int:
    return max([255, *(value for value in values if not is_colour_class(value))])


def is_binary_mask(values: Collection[int]) -> bool:
    return any({*values} <= {0, foreground} for foreground in BINARY_FOREGROUND_VALUES)


def measure_distances(values: Collection[int] | Array, class_ids: Collection[int]) -> Array:
    """Return the largest difference in any band between each of `values` and the nearest of `class_ids`."""
    colours, distances = unpack_colours(list(values)), np.full(len(values), np.inf)
    for class_colour in unpack_colours(list(class_ids)):
        np.minimum(distances, np.abs(colours - class_colour).max(axis=1), out=distances)
    return distances


def are_vote_fractions(fractions: Array, tolerance: float) -> bool:
    """Return whether all `fractions` are multiples of 1 / n, as in the mean of n raters' masks."""
    return any(
        np.abs(fractions - np.rint(fractions * count) / count).max() <= tolerance
        for count in range(2, MAX_RATER_COUNT + 1)
    )


def take_inventory(label: Array, counts: Mapping[int, int], is_lossy: bool) -> FileInventory:
    """Inspect the map `label`, shaped (z, y, x). `counts` has the voxel count of each of its values."""
    if not is_lossy and (len(counts) <= 2 or max(counts) < MIN_GREY_LEVEL):
        return FileInventory(dict(counts))
    may_be_probabilities = MIN_PROBABILITY_SCALE <= max(counts) < COLOUR_CLASS_OFFSET
    if len(counts) > MIN_GREY_LEVEL and may_be_probabilities and _is_gradient(label):
        return FileInventory({value: counts[value] for value in (min(counts), max(counts))}, is_noisy=True)
    interiors = label * find_interior_voxels(label)
    interior_counts = count_classes(interiors, find_bounding_box(interiors), 0) | {0: counts.get(0, 0)}
    regions = {value: count for value, count in counts.items() if interior_counts.get(value)}
    thin_values = [value for value in counts if value not in regions]
    if not thin_values and not is_lossy:
        return FileInventory(regions)
    patches, points, lines = _find_thin_shapes(label, thin_values, counts)
    edge_values = {*thin_values} - patches - points
    is_noisy = is_lossy or (len(edge_values) > max(2, len(regions)) and max(edge_values) >= MIN_GREY_LEVEL)
    # At its highest quality, JPEG leaves only errors of one level, beside both black and white.
    if is_noisy := is_noisy or {1, 254} <= {*thin_values}:
        noise = NOISE_FRACTION * get_white_level(counts)
        regions = {
            value: count
            for value, count in regions.items()
            if interior_counts[value] >= MIN_INTERIOR_FRACTION * count
        }
        class_ids = _add_distinct_values([], regions, noise)
        regions = {value: regions[value] for value in class_ids}
        regions |= _find_rippled_regions(label, counts, class_ids, noise)
        class_ids = list(regions)
        # Noise forms patches too: a Kvasir-SEG mask has one of value 29.
        is_distinct = (measure_distances(patches, class_ids) > 3 * noise) & (not is_lossy)
        patches, points = {*itertools.compress(patches, is_distinct)}, set()
    else:
        points |= {value for value in thin_values if value < MIN_GREY_LEVEL}
    regions |= {value: counts[value] for value in patches}
    thin_values = [value for value in counts if value not in regions]
    thin_voxel_count = sum(counts[value] for value in thin_values)
    if is_noisy and len(thin_values) > MAX_RATER_COUNT:
        if not is_lossy and _are_tiny_instances(counts):
            return FileInventory(dict(counts))
        # JPEG's colour errors resemble thin classes, so it has one only if it has no other foreground.
        has_foreground = is_lossy and len(regions) > 1
        thin_values = [] if has_foreground else _find_unblended_values(thin_values, list(regions))
    line_counts = {value: counts[value] for value in lines - patches}
    return FileInventory(regions, is_noisy, tuple(thin_values), thin_voxel_count, line_counts, (*points,))


def _is_gradient(label: Array) -> bool:
    """Return whether the value mostly changes in small monotonic steps, along both x and y."""
    for axis in (1, 2):
        lines = np.moveaxis(label, axis, -1)[:: 1 + len(label) // 16, ::4]
        steps = np.diff(lines.ravel().astype(np.int64))
        steps = steps[steps != 0]
        is_smooth = (steps[1:] * steps[:-1] > 0) & (np.abs(steps[1:]) <= MAX_GRADIENT_STEP)
        if 2 * np.count_nonzero(is_smooth) <= len(is_smooth):
            return False
    return True


def find_flat_voxels(label: Array, flat_indices: Array, noise: float) -> Array:
    """Return whether each band varies by less than `noise` around each voxel of `flat_indices`."""
    [neighbours] = gather_neighbours([label], flat_indices, [1])
    colours = unpack_colours(neighbours.ravel()).reshape(*neighbours.shape, 3)
    return np.asarray(np.ptp(colours, axis=0).max(axis=1) < noise)


def _find_rippled_regions(
    label: Array, counts: Mapping[int, int], class_ids: Sequence[int], noise: float
) -> dict[int, int]:
    """Return further regions, which ringing leaves without a constant interior, and their voxel counts.

    Their flat voxels cluster around one value, whereas those of a gradient have all values. Most are near
    an edge, whereas an image's tissue is noisy throughout.
    """
    distant_values = list(itertools.compress(counts, measure_distances(counts, class_ids) > noise))
    indices = np.flatnonzero(np.isin(label, distant_values)) if distant_values else np.zeros(0, int)
    indices = indices[:: 1 + len(indices) // MAX_SAMPLED_VOXELS]
    indices = indices[find_flat_voxels(label, indices, noise)]
    values = label.ravel()[indices]
    regions = {}
    for mode in _add_distinct_values([], Counter(values.tolist()), 2 * noise):
        distances = measure_distances(values, [mode])
        cluster = values[distances <= noise / 2]
        surrounding_count = int(np.count_nonzero(distances <= 2 * noise)) - len(cluster)
        is_peak = len(cluster) >= max(MIN_RIPPLED_VOXELS, MIN_PEAK_RATIO * surrounding_count)
        if not is_peak or measure_distances([mode], class_ids)[0] <= 2 * noise:
            continue
        [neighbours] = gather_neighbours([label], indices[distances <= noise / 2], [RINGING_RADIUS])
        is_beyond_edge = measure_distances(neighbours.ravel(), [mode]).reshape(neighbours.shape) > 2 * noise
        if is_beyond_edge.any(axis=0).mean() > 0.5:
            regions[mode] = len(cluster)
    return regions


def _are_tiny_instances(counts: Mapping[int, int]) -> bool:
    """Return whether the values are nearly consecutive, and the largest is no more frequent than others."""
    max_value = max(counts)
    has_peak = counts[max_value] >= MIN_PEAK_RATIO * np.median(list(counts.values()))
    return len(counts) > max_value / 2 and not has_peak


def _find_thin_shapes(
    label: Array, values: Sequence[int], counts: Mapping[int, int]
) -> tuple[set[int], set[int], set[int]]:
    """Return those of the sorted `values` that form patches inside one region, points there, and lines."""
    if not values:
        return set(), set(), set()
    is_thin = np.isin(label, values)
    indices = np.flatnonzero(is_thin)
    ranks = np.searchsorted(values, label.ravel()[indices])
    sampling_rates = MAX_SAMPLED_VOXELS / np.array([counts[value] for value in values])
    is_sampled = np.arange(len(indices)) * 0.618034 % 1 < sampling_rates[ranks]
    indices, ranks = indices[is_sampled], ranks[is_sampled]
    neighbours, are_neighbours_thin = gather_neighbours([label, is_thin], indices, [1])
    are_equal = neighbours == label.ravel()[indices]
    is_unmixed = ~(are_neighbours_thin & ~are_equal).any(axis=0)
    other_values = np.take_along_axis(neighbours, are_equal.argmin(axis=0)[None], axis=0)
    is_inside = is_unmixed & (are_equal | (neighbours == other_values)).all(axis=0)
    equal_counts = are_equal.sum(axis=0)

    def select_values(flags: Array, min_fraction: float) -> set[int]:
        totals, flag_counts = (np.bincount(ranks, weights, len(values)) for weights in (None, flags))
        return {*itertools.compress(values, (flag_counts >= min_fraction * totals) & (totals > 0))}

    inside = select_values(is_inside, 0.5)
    # At the edge of the map, a single voxel is its own neighbour.
    patches = {value for value in inside & select_values(equal_counts > 0, 0.5) if counts[value] > 1}
    return patches, inside - patches, select_values(is_unmixed & (equal_counts > 1), MIN_LINE_FRACTION)


def _add_distinct_values(class_ids: Iterable[int], counts: Mapping[int, int], noise: float) -> list[int]:
    """Return `class_ids` and, most frequent first, each value that is over `noise` from all before it."""
    class_ids, values = list(class_ids), sorted(counts, key=lambda value: (-counts[value], value))
    while len(class_ids) <= MAX_CLASS_COUNT and (
        values := list(itertools.compress(values, measure_distances(values, class_ids) > noise))
    ):
        class_ids.append(values[0])
    return class_ids


def _find_unblended_values(values: Sequence[int], class_ids: Sequence[int]) -> list[int]:
    """Return the fewest of `values` that, with `class_ids`, have every other value as a blend."""
    added_ids: list[int] = []
    colours, white = unpack_colours(values), get_white_level([*values, *class_ids])
    while len(values) and class_ids and len(added_ids) < MAX_CLASS_COUNT:
        corners = unpack_colours([*class_ids, *added_ids])
        errors = _measure_blend_errors(colours, corners)
        if (is_chromatic := np.ptp(colours, axis=1) > NOISE_FRACTION * white).any():
            # Chroma subsampling moves a colour towards the grey of equal luma.
            greys = (corners @ LUMA_WEIGHTS)[:, None].repeat(3, axis=1)
            errors[is_chromatic] = _measure_blend_errors(colours[is_chromatic], np.vstack([corners, greys]))
        if errors.max() <= (MAX_BLEND_ERROR if len(corners) > 1 else NOISE_FRACTION) * white:
            break
        added_ids.append(values[int(errors.argmax())])
    return added_ids


def _measure_blend_errors(colours: Array, corners: Array) -> Array:
    """Return the largest difference in any band between each colour and the convex hull of `corners`."""
    blends = np.repeat(corners[:1], len(colours), axis=0)
    for _ in range(8):  # These are iterations of the Frank-Wolfe method.
        steps = corners[((colours - blends) @ corners.T).argmax(axis=1)] - blends
        lengths = ((colours - blends) * steps).sum(axis=1) / (steps**2).sum(axis=1).clip(min=1)
        blends += lengths.clip(0, 1)[:, None] * steps
    return np.asarray(np.abs(colours - blends).max(axis=1))


def _round_to_extremes(value: int) -> int:
    """Set each band of an approximate 8-bit `value` to 0 or 255, if it is within the noise of either."""
    bands = unpack_colours([value])
    if not 0 <= bands.min() <= bands.max() <= 255:
        return value
    bands[bands <= NOISE_FRACTION * 255], bands[bands >= (1 - NOISE_FRACTION) * 255] = 0, 255
    return int(pack_colours(bands.astype(np.uint8))[0])


def infer_classes(files: Sequence[FileInventory], specified_ids: Collection[int] = ()) -> tuple[int, ...]:
    """Return the classes of `files`, or nothing if none of their values is a fringe.

    `specified_ids` are classes whatever their shape.
    """
    if not any(file.is_noisy or file.thin_values for file in files):
        return ()
    is_noisy = any(file.is_noisy for file in files)
    if is_noisy:  # The foreground 1 of a clean mask must not make a class of the other files' noise.
        files = [
            file for file in files if file.is_noisy or file.thin_values or not is_binary_mask(file.regions)
        ]
    values = {value for file in files for value in (*file.regions, *file.thin_values)}
    noise = NOISE_FRACTION * get_white_level(values)
    exact_ids = {*specified_ids}
    approximate_counts, line_counts = Counter[int](), Counter[int]()
    for file in files:
        line_counts.update(file.lines)
        if file.is_noisy:
            approximate_counts.update({_round_to_extremes(key): count for key, count in file.regions.items()})
        else:
            exact_ids.update(file.regions)
    marker_counts = Counter(value for file in files for value in file.markers)
    exact_ids |= {value for value, count in marker_counts.items() if count > len(files) / 2}
    if not is_noisy and any(0 < value < MIN_GREY_LEVEL for value in exact_ids):  # The classes are numbered.
        exact_ids |= {value for value in marker_counts if value < MIN_GREY_LEVEL}
    if len(exact_ids) > MAX_CLASS_COUNT:
        return ()
    class_ids = _add_distinct_values(sorted(exact_ids), approximate_counts, noise)

    min_line_count = MIN_THIN_CLASS_FRACTION * sum(file.thin_voxel_count for file in files)
    line_file_counts = Counter(value for file in files for value in file.lines)
    thin_classes = {
        value: count
        for value, count in line_counts.items()
        if count >= min_line_count and line_file_counts[value] >= min(2, len(files))
    }
    class_ids = _add_distinct_values(class_ids, thin_classes, noise)
    unblended_ids = _find_unblended_values(sorted(values - {*class_ids}), class_ids)
    if is_noisy and class_ids == [0] and len(unblended_ids) == 1 and 0 < unblended_ids[0] <= 255:
        # A thin white structure need not reach white, least of all in a single file.
        unblended_ids = [255] if unblended_ids[0] > 0.6 * 255 or len(files) == 1 else unblended_ids
    class_ids += map(_round_to_extremes, unblended_ids) if is_noisy else unblended_ids

    if not 1 < len(class_ids) <= MAX_CLASS_COUNT or _are_numbered(class_ids, noise):
        return ()
    if not is_noisy and values <= {*class_ids}:
        return ()
    if not specified_ids and _is_mean_of_raters(files, sorted(values)):
        return 0, 255
    return tuple(sorted({*class_ids}))


def _is_mean_of_raters(files: Sequence[FileInventory], values: Sequence[int]) -> bool:
    """Return whether `values` are evenly spaced greys, of which those between the ends are mostly thin."""
    is_evenly_spaced = len(values) > 4 and np.abs(np.linspace(0, 255, len(values)) - values).max() <= 1
    grey_count = sum(count for file in files for value, count in file.regions.items() if 0 < value < 255)
    return bool(is_evenly_spaced and sum(file.thin_voxel_count for file in files) > grey_count)


def _are_numbered(class_ids: Sequence[int], noise: float) -> bool:
    """Return whether three of `class_ids` are within `noise` of each other, as 0, 1 and 2 are."""
    numbers = np.array(sorted(value for value in class_ids if not is_colour_class(value)))
    return bool((numbers[2:] - numbers[:-2] <= noise).any())
