"""Score how far each sample lies from the originals: 0 is typical, and 1 is the limit, as for a fitted mix.

A sample's score is that of its worst feature. Each feature is compared with the range of the originals, and
with the sample's own host, which detects faults that the variation between patients would hide.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array
from augctl.core.grouping import group_by_key
from augctl.parallel.pool import Pool
from augctl.visualization.report.features import Feature, compute_features, describe_sign
from augctl.visualization.report.host_space import HostView, map_to_hosts
from augctl.visualization.report.model import ReportCase, Subject

# The limit of a change from the host is this multiple of that quantile of the run's changes. For a normal
# distribution it is 4 standard deviations, and up to a tenth of the samples can be bad without moving it.
LIMIT_MULTIPLE, LIMIT_QUANTILE = 2.5, 0.9
SMALL_RUN_SAMPLES = (
    20  # Few samples underestimate that quantile, so at this count limits are 1.4 times wider.
)
# Exceeding the originals' range scores at most this, as a fitted mix does, because a strong recipe exceeds it
# in every sample. Faults of single samples then still rank first.
MAX_RANGE_SCORE = 1.5
MIN_SIBLING_COUNT = 3  # The median of this many samples of a host can stand for it.


class Outlier(NamedTuple):
    sample: ReportCase
    score: float  # infinite if the sample cannot be read
    reason: str
    class_id: int | None = None  # the class and the channel of the worst feature, if it has them
    channel_index: int | None = None


class _Comparison(NamedTuple):
    feature: Feature
    differences: Array  # shaped (sample, class, channel)
    limits: Array | float
    reference: str  # empty for the range of the originals

    def compute_scores(self) -> Array:
        weights = self.feature.weights[: len(self.differences)]
        scores = np.nan_to_num(weights * abs(self.differences) / self.limits)
        is_saturated = (scores > 1) & (not self.reference)
        return np.asarray(np.where(is_saturated, MAX_RANGE_SCORE - (MAX_RANGE_SCORE - 1) / scores, scores))


def rank_samples(subject: Subject, pool: Pool) -> list[Outlier]:
    """Return the samples by descending score."""
    if not (samples := subject.samples):
        return []
    edited_rows = [row for row, sample in enumerate(samples) if sample.unedited_statistics]
    unedited = [replace(samples[row], statistics=samples[row].unedited_statistics) for row in edited_rows]
    views = map_to_hosts([*samples, *unedited], subject, pool)
    swaps = subject.header.style.swapped_classes if subject.header else ()
    cases = [_undo_swaps(case, view, swaps) for case, view in zip([*samples, *unedited], views, strict=True)]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN marks what is absent.
        comparisons = [
            comparison
            for feature in compute_features([*cases, *subject.originals.values()], views, subject)
            for comparison in _compare_feature(feature, edited_rows, subject)
        ]
        scores = [comparison.compute_scores() for comparison in comparisons]
    worst_indices = np.argmax([array.max(axis=(1, 2), initial=0) for array in scores], axis=0)
    outliers = [
        _explain_score(cases[row], row, comparisons[index], scores[index][row], subject)._replace(
            sample=sample
        )
        for row, (sample, index) in enumerate(zip(samples, worst_indices, strict=True))
    ]
    return sorted(outliers, key=lambda outlier: -outlier.score)


def _undo_swaps(sample: ReportCase, view: HostView | None, swaps: Sequence[tuple[int, int]]) -> ReportCase:
    if not (swaps and view and view.is_mirrored):
        return sample
    mapping = dict(swaps) | {second: first for first, second in swaps}
    statistics = (
        replace(item, class_id=mapping.get(item.class_id, item.class_id)) for item in sample.statistics
    )
    return replace(sample, statistics=tuple(statistics))


def _compare_feature(feature: Feature, edited_rows: Sequence[int], subject: Subject) -> Iterator[_Comparison]:
    """The rows of `feature` are the samples, those of `edited_rows` before their edits, and the originals."""
    count, is_mixed = len(subject.samples), bool(subject.header and subject.header.mix)
    values, unedited, originals = np.split(feature.values, [count, count + len(edited_rows)])
    if edited_rows:
        differences = np.full(values.shape, np.nan)
        differences[edited_rows] = values[edited_rows] - unedited
        yield _Comparison(
            feature, feature.reduce_differences(differences), feature.min_limit, "what the run wrote"
        )
    if is_mixed and feature.undoes_steps:  # The classes of a mix are not its host's.
        return

    low, high = _compute_source_bounds(feature, values, originals, subject)
    differences = feature.reduce_differences(values - np.clip(values, low, high))
    changes = feature.weights[:count] * differences
    widening = math.sqrt(1 + SMALL_RUN_SAMPLES / count)
    limits = widening * np.fmax(_estimate_limits(changes), feature.min_limit * (2 if is_mixed else 1))
    reference = "its host's and its donor's" if is_mixed else "its host's"
    yield _Comparison(feature, differences, limits, reference if subject.originals else "other samples'")

    if feature.range_tolerance and originals.size:
        minimum, q1, q3, maximum = np.nanquantile(originals, (0, 0.25, 0.75, 1), axis=0)
        differences = values - np.clip(values, q1, q3)
        # The tolerance allows for the scatter of the run's changes, but not for their bias.
        scatter = _estimate_limits(changes - np.nanmedian(changes, axis=0))
        tolerances = widening * np.fmax(scatter, feature.range_tolerance)
        limits = np.where(differences < 0, q1 - minimum, maximum - q3) + tolerances
        yield _Comparison(feature, differences, limits, "")


def _estimate_limits(changes: Array) -> Array:
    return np.asarray(LIMIT_MULTIPLE * np.nanquantile(abs(changes), LIMIT_QUANTILE, axis=0, method="lower"))


def _compute_source_bounds(
    feature: Feature, values: Array, originals: Array, subject: Subject
) -> tuple[Array, Array]:
    """Return the range of values that each sample's host and donor span."""
    if subject.originals:
        rows = {case_id: row for row, case_id in enumerate(subject.originals)}
        padded = np.concatenate([originals, np.full((1, *values.shape[1:]), np.nan)])
        host, donor = (
            padded[[rows.get(sample.source_ids[index], -1) for sample in subject.samples]]
            for index in (0, -1)
        )
        is_sum = feature.is_additive and subject.header and subject.header.mix
        return np.fmin(host, donor), np.logaddexp(host, donor) if is_sum else np.fmax(host, donor)
    medians = np.broadcast_to(np.nanmedian(values, axis=0), values.shape).copy()
    for siblings in group_by_key(range(len(values)), lambda row: subject.samples[row].source_ids[0]).values():
        if len(siblings) >= MIN_SIBLING_COUNT:
            medians[siblings] = np.nanmedian(values[siblings], axis=0)
    return medians, medians


def _explain_score(
    sample: ReportCase, row: int, comparison: _Comparison, scores: Array, subject: Subject
) -> Outlier:
    """`scores` are those of `comparison` for `sample`, shaped (class, channel)."""
    if sample.error:
        return Outlier(sample, np.inf, "its files cannot be read")
    feature, score = comparison.feature, float(scores.max(initial=0))
    if sample.mix_score is not None and sample.mix_score >= score:
        return Outlier(sample, sample.mix_score, "scored by the plausibility check of its mix")
    if not round(score, 2):
        return Outlier(sample, score, "no measured difference")
    column, channel_index = map(int, np.unravel_index(scores.argmax(), scores.shape))
    class_id = (*subject.class_ids, subject.summary_options.background)[column]
    name, difference = subject.get_class_name(class_id), comparison.differences[row, column, channel_index]
    channel_name = subject.get_channel_name(channel_index) if feature.is_intensity else ""
    quantity = f"{feature.name} in {channel_name}" if channel_name else feature.name
    if all(summary.class_id != class_id for summary in sample.statistics):
        reason = f"{name} is missing"
    elif comparison.reference:
        reason = f"{name}: its {quantity} is {feature.describe_change(difference)} {comparison.reference}"
    else:
        reason = f"{name}: its {quantity} is {describe_sign(difference)} that of most originals"
    return Outlier(sample, score, reason, class_id, channel_index if feature.is_intensity else None)
