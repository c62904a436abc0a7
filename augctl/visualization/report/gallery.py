"""Choose the cases and the samples that a report shows, and plot them within its size limit."""

import random
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np

from augctl.parallel.pool import LARGE_CASE_BYTES, Pool
from augctl.visualization.report.class_table import tabulate_classes
from augctl.visualization.report.figures import Figure, FigureTask, plot_figures
from augctl.visualization.report.model import ReportCase, Subject
from augctl.visualization.report.outliers import MAX_RANGE_SCORE, Outlier

MAX_SHOWN_SAMPLES = 100
RANDOM_FRACTION = 0.3  # of the shown samples; the others have the highest scores
# Decoding a large case takes as long as writing it, so this count keeps a report of 2,000 samples below a
# tenth of its run's time.
MAX_SHOWN_LARGE_SAMPLES = 50
MAX_DUPLICATE_SETS, MAX_CASES_PER_SET = 12, 4
MAX_EXAMPLE_CASES = 12  # of a dataset without samples
MAX_IMAGE_BYTES = 9 * 10**6  # Base64 makes them a third larger.


class Gallery(NamedTuple):
    figures: dict[ReportCase, list[Figure]]
    random_samples: set[ReportCase]
    examples: list[ReportCase]  # evenly spaced originals, if there are no samples


def plot_gallery(subject: Subject, outliers: Sequence[Outlier], pool: Pool) -> Gallery:
    generator = random.Random(subject.header.seed if subject.header else 0)
    shown_count = MAX_SHOWN_LARGE_SAMPLES if subject.case_bytes >= LARGE_CASE_BYTES else MAX_SHOWN_SAMPLES
    random_count = round(RANDOM_FRACTION * shown_count)
    random_samples = generator.sample(subject.samples, min(random_count, -(-len(outliers) // 2)))
    worst_count = shown_count if len(outliers) <= shown_count else shown_count - random_count
    worst_samples = [outlier.sample for outlier in outliers[:worst_count]]
    originals = [] if subject.samples else list(subject.originals.values())
    examples = originals[:: -(-len(originals) // MAX_EXAMPLE_CASES) or 1]
    duplicate_ids = [
        case_id
        for group in subject.near_duplicates[:MAX_DUPLICATE_SETS]
        for case_id in group[:MAX_CASES_PER_SET]
    ]
    flagged = map(
        subject.cases_by_id.get, [*(case_id for case_id, _ in subject.alignment_ranks), *duplicate_ids]
    )
    # In order of priority, as the size limit omits the last ones.
    interleaved = zip_longest(worst_samples[::2], worst_samples[1::2], random_samples)
    cases = _list_distinct([*flagged, *examples, *(sample for group in interleaved for sample in group)])

    default_channel = _choose_channel(subject)
    outliers_by_sample = {outlier.sample: outlier for outlier in outliers}
    ordered = sorted(cases, key=lambda case: case.source_ids)  # Consecutive samples share a decoded host.
    tasks = [_make_task(case, outliers_by_sample.get(case), default_channel, subject) for case in ordered]
    results = pool.map_tasks(plot_figures, tasks, list[Figure], 3 * subject.case_bytes, label="plotting")
    figures = dict(zip(ordered, results, strict=True))

    stored: set[bytes] = set()  # The page stores equal images once.

    def count_new_bytes(case: ReportCase) -> int:
        images = {image for figure in figures[case] for image in (figure.image, figure.outlines)} - stored
        stored.update(images)
        return sum(map(len, images))

    totals = accumulate(map(count_new_bytes, cases))
    shown = {
        case: figures[case] for case, total in zip(cases, totals, strict=True) if total <= MAX_IMAGE_BYTES
    }
    return Gallery(shown, shown.keys() & random_samples, [case for case in examples if case in shown])


def _list_distinct(cases: Iterable[ReportCase | None]) -> list[ReportCase]:
    return list(dict.fromkeys(filter(None, cases)))


def _choose_channel(subject: Subject) -> int:
    """Return the index of the channel in which the classes differ most from the tissue, or of a CT."""
    table = tabulate_classes(list(subject.originals.values()) or subject.samples[:MAX_SHOWN_SAMPLES], subject)
    z_scores = (table.means - table.levels) / table.units
    totals = np.nansum(abs(z_scores[:, :-1]) * table.voxel_counts[:, :-1, None], axis=(0, 1))
    is_ct = [channel.modality == "ct" for channel in subject.channels]
    return is_ct.index(True) if any(is_ct) else int(totals.argmax()) if totals.size else 0


def _make_task(
    case: ReportCase, outlier: Outlier | None, default_channel: int, subject: Subject
) -> FigureTask:
    sources = [
        original.source if original else None for original in map(subject.originals.get, case.source_ids)
    ]
    host, donor, *_ = (*sources, None, None)
    # A mix is shown at its lesion, unless its worst feature is a fault of its own.
    is_beyond_limit = outlier and outlier.score > (MAX_RANGE_SCORE if len(sources) > 1 else 1)
    channel_index = outlier.channel_index if outlier and is_beyond_limit else None
    return FigureTask(
        case.source,
        subject.class_ids,
        subject.summary_options,
        default_channel if channel_index is None else channel_index,
        case.steps,
        host,
        donor,
        subject.header.mix if subject.header else None,
        outlier.class_id if outlier and (is_beyond_limit or len(sources) == 1) else None,
    )
