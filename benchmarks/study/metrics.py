"""Score predicted masks, and summarize paired differences."""

import numpy as np
from scipy import stats

METRIC_NAMES = ("Dice", "precision", "recall")


def compute_metrics(predict_masks, cases, class_ids):
    """Return the metrics in percent, as means over the cases and classes.

    An empty prediction has a Dice and a recall of 0, and no precision.
    """
    counts = []
    for case in cases:
        masks = predict_masks(case.image)
        for channel, class_id in enumerate(class_ids):
            predicted, expected = masks[:, channel], case.label == class_id
            counts.append([(predicted & expected).sum(), predicted.sum(), expected.sum()])
    true_positives, predicted_counts, expected_counts = np.transpose(counts)
    dice = 2 * true_positives / np.maximum(1, predicted_counts + expected_counts)
    precision, recall = (
        true_positives[totals > 0] / totals[totals > 0] for totals in (predicted_counts, expected_counts)
    )
    return [100 * float(values.mean()) for values in (dice, precision, recall)]


def format_interval(gains):
    """Return the mean of `gains` and the half-width of its 95 % confidence interval, ignoring NaN."""
    valid = gains[~np.isnan(gains)]
    text = f"{valid.mean():+.1f} ± {stats.t.ppf(0.975, valid.size - 1) * stats.sem(valid):.1f}"
    return text if valid.size == gains.size else f"{text} ({valid.size} runs)"
