"""The range of a dataset's real lesions, and the distance of a pasted lesion from it."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from augctl.analysis.lesion_stats import LesionStats
from augctl.core.cache import Caches
from augctl.core.grid import Array
from augctl.core.grouping import group_by_key
from augctl.core.options import MixOptions
from augctl.dataset.model import Dataset
from augctl.io.source_files import SourceFiles
from augctl.mixing.intensity_scale import IntensityScale, get_zero_level
from augctl.mixing.lesion_features import ONE_SIDED_FEATURES, TOLERANCES, Features, compute_quantiles
from augctl.mixing.lesions import Lesion, get_case_lesions
from augctl.parallel.pool import Pool

# Lesions are scattered if the median case has this many, and none with this fraction of their volume.
MIN_SCATTERED_COUNT, MAX_DOMINANT_FRACTION = 3, 0.9
# A lesion's tissue is the intensities between these quantiles of it or of its perilesional region. This
# omits what it merely touches, such as bone.
TISSUE_QUANTILES = (0.1, 0.9)
MIN_INDENTATION = 0.15  # Lesions replace a class if on average this fraction of each indents it.
# A quartile of the case is matched instead of the perilesional median if there are this many lesions,
# their log ratios to that median have at least this mean absolute deviation, and those to the quartile at
# most this fraction of it. Muscle gives 0.11 for T1 sarcomas, against 0.28 for a mixture of it and fat.
MIN_LEVEL_LESIONS, MIN_LEVEL_DEVIATION, MAX_LEVEL_DEVIATION_RATIO = 4, 0.15, 0.6
WHISKER_LENGTH = 1.5  # Tukey's: a real value beyond this many interquartile ranges is itself an outlier.


class LesionReference(Struct, frozen=True):
    """The statistics of the real lesions of like training cases."""

    # By feature, four rows: the lowest value, the first and the third quartile, and the highest value.
    ranges: dict[str, list[list[float]]]
    tissue_range: list[list[float]]  # the normalized low and high intensities of the median lesion's tissue
    replaced_classes: tuple[int, ...]  # the healthy classes that lesions lie in, rather than beside
    # By channel, the index of the healthy quartile that predicts a lesion's intensity, if the perilesional
    # median does not.
    level_quartiles: dict[int, int]
    median_count: float  # of the lesions of a case that has any
    median_volume: float  # of all the lesions of such a case
    is_scattered: bool

    @property
    def is_colour(self) -> bool:
        """Whether the typical lesion has a visible hue, which a grey scan that is saved as RGB lacks."""
        quartiles = self.ranges.get("colour", [])[1:3]
        return any(abs(q1 + q3) / 2 > TOLERANCES["colour"] for q1, q3 in zip(*quartiles, strict=True))

    def score_features(self, features: Features, counterparts: Sequence[Features]) -> dict[str, float]:
        """Return the outlier score of each of `features`: 0 between the quartiles, and 1 at the limits.

        The limits include the real `counterparts` with the feature's tolerance.
        """
        scores = {}
        for name in features.keys() & self.ranges.keys():
            own_values = [other[name] for other in counterparts if name in other]
            score = 0.0
            # The lists are short, so loops are faster than NumPy.
            for value, low, q1, q3, high, *own in zip(
                features[name], *self.ranges[name], *own_values, strict=True
            ):
                low = min(low, min(own, default=q1) - TOLERANCES[name], q1 - 1e-9)
                high = max(high, max(own, default=q3) + TOLERANCES[name], q3 + 1e-9)
                deficit = 0 if name in ONE_SIDED_FEATURES else (q1 - value) / (q1 - low)
                score = max(score, deficit, (value - q3) / (high - q3))
            scores[name] = score
        return scores


class _CaseTask(Struct, frozen=True):
    source: SourceFiles
    stats: LesionStats
    options: MixOptions


class _CaseSummary(Struct, frozen=True):
    features: list[Features]  # of each lesion, as are the next three lists
    tissue_ranges: list[list[list[float]]]
    indentations: list[dict[int, float]]
    log_ratios: list[dict[int, list[float]]]
    count: int
    volume: float
    largest_volume: float


def _measure_tissue_range(lesion: Lesion, scale: IntensityScale) -> Array:
    inner, outer = (
        compute_quantiles(values.T, TISSUE_QUANTILES)
        for values in (lesion.interior.values, lesion.perilesional_values)
    )
    return scale.normalize(np.array([np.minimum(inner[0], outer[0]), np.maximum(inner[1], outer[1])]))


def build_references(
    dataset: Dataset,
    stats: Mapping[str, LesionStats],
    clusters: Mapping[str, int],
    options: MixOptions,
    pool: Pool,
) -> dict[int, LesionReference]:
    """Return the reference of each cluster in which a case has a lesion. `stats` has the cases to measure."""
    tasks = [
        _CaseTask(dataset.get_source(case_id), case_stats, options) for case_id, case_stats in stats.items()
    ]
    results = pool.map_tasks(
        _summarize_case, tasks, _CaseSummary, dataset.max_case_bytes, label="lesions", fills_caches=True
    )
    summaries = dict(zip(stats, results, strict=True))
    groups = group_by_key(
        sorted(case_id for case_id in stats if summaries[case_id].features), clusters.__getitem__
    )
    return {
        cluster: _merge_summaries([summaries[case_id] for case_id in case_ids], options)
        for cluster, case_ids in groups.items()
    }


def _summarize_case(task: _CaseTask, caches: Caches) -> _CaseSummary:
    case = get_case_lesions(task.source.to_source(caches), task.stats, task.options)
    return _CaseSummary(
        [lesion.features for lesion in case.lesions],
        [_measure_tissue_range(lesion, case.scale).tolist() for lesion in case.lesions],
        [lesion.indentations for lesion in case.lesions],
        [_measure_log_ratios(lesion, task.stats) for lesion in case.lesions],
        case.count,
        case.volume,
        max((lesion.volume for lesion in case.lesions), default=0),
    )


def _merge_summaries(cases: list[_CaseSummary], options: MixOptions) -> LesionReference:
    ranges = {}
    for name in TOLERANCES:
        values = np.array(
            [features[name] for case in cases for features in case.features if name in features]
        )
        if values.size:
            q1, q3 = np.quantile(values, (0.25, 0.75), axis=0)
            is_inlier = np.abs(values - (q1 + q3) / 2) <= (WHISKER_LENGTH + 0.5) * (q3 - q1) + 1e-9
            low, high = (
                np.where(is_inlier, values, q1).min(axis=0),
                np.where(is_inlier, values, q3).max(axis=0),
            )
            ranges[name] = np.array([low, q1, q3, high]).tolist()
    tissue_range = np.median([entry for case in cases for entry in case.tissue_ranges], axis=0)
    count, volume, dominant_fraction = np.median(
        [(case.count, case.volume, case.largest_volume / case.volume) for case in cases], axis=0
    ).tolist()
    is_scattered = options.instances or (
        count >= MIN_SCATTERED_COUNT and dominant_fraction < MAX_DOMINANT_FRACTION
    )
    return LesionReference(
        ranges,
        tissue_range.tolist(),
        _find_replaced_classes(cases, options),
        _choose_level_quartiles(cases),
        count,
        volume,
        is_scattered,
    )


def _find_replaced_classes(cases: list[_CaseSummary], options: MixOptions) -> tuple[int, ...]:
    """Return the classes that lesions indent, which include at least one of the organ.

    An infarct touches the myocardium, the cavity and the background, but the latter two keep their smooth
    outline. A tumour that bulges from a kidney indents both it and the background.
    """
    entries = [entry for case in cases for entry in case.indentations]
    indentations = {
        class_id: float(np.mean([entry[class_id] for entry in entries if class_id in entry] or [1]))
        for class_id in (*options.organ_class_ids, *[options.background] * options.may_exceed_organ)
    }
    minimum = min(
        MIN_INDENTATION, max((indentations[class_id] for class_id in options.organ_class_ids), default=1)
    )
    return tuple(class_id for class_id, fraction in indentations.items() if fraction >= minimum)


def _measure_log_ratios(lesion: Lesion, stats: LesionStats) -> dict[int, list[float]]:
    """Return, by channel, a lesion's log ratios to each healthy quartile and to its perilesional median."""
    log_ratios = {}
    medians = lesion.perilesional_level, lesion.interior_level
    for index, tissue in enumerate(stats.body.tissue):
        if (zero_level := get_zero_level(tissue)) is not None and not tissue.is_hounsfield:
            signals = np.array([*tissue.healthy_quartiles, medians[0][index], medians[1][index]]) - zero_level
            if (signals > 0).all():
                log_ratios[index] = np.log(signals[-1] / signals[:-1]).tolist()
    return log_ratios


def _choose_level_quartiles(cases: list[_CaseSummary]) -> dict[int, int]:
    """Choose, by channel, a quartile of the healthy tissue to which the real lesions keep a steady ratio.

    The perilesional region follows a bias field, but is no reference if it is muscle in one case and fat in
    another.
    """
    entries, quartiles = [entry for case in cases for entry in case.log_ratios], {}
    for index in set().union(*entries):
        log_ratios = np.array([entry[index] for entry in entries if index in entry])
        *deviations, default = np.abs(log_ratios - np.median(log_ratios, axis=0)).mean(axis=0)
        is_unsteady = len(log_ratios) >= MIN_LEVEL_LESIONS and default > MIN_LEVEL_DEVIATION
        if is_unsteady and min(deviations) < MAX_LEVEL_DEVIATION_RATIO * default:
            quartiles[index] = int(np.argmin(deviations))
    return quartiles
