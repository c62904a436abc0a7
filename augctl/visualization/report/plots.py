"""Compute the plots of each class's size, intensity and position: originals as dots, samples as bars."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from augctl.core.grid import Array
from augctl.visualization.report.class_table import tabulate_classes
from augctl.visualization.report.model import Subject
from augctl.visualization.report.step_text import format_value

BIN_COUNT = 30
MAX_PLOTTED_CHANNELS = 4


class Plot(NamedTuple):
    """Positions and heights are fractions of the plot's width and height."""

    title: str
    ticks: list[str]  # at the left end, the middle and the right end
    dots: list[tuple[float, float]]  # (position, vertical jitter) of each original
    bars: list[float]  # the height of each bin of the samples
    description: str  # for screen readers


class ClassPlots(NamedTuple):
    class_id: int
    original_count: int  # of the cases that contain the class
    sample_count: int
    plots: list[Plot]


def compute_plots(subject: Subject) -> Iterator[ClassPlots]:
    if not (grid := subject.grid):
        return
    is_volume, is_metric = 1 not in grid.shape, grid.is_metric
    table = tabulate_classes([*subject.originals.values(), *subject.samples], subject)
    is_original = np.arange(len(table.volumes)) < len(subject.originals)
    size_unit = ("ml" if is_volume else "mm²") if is_metric else ("voxels" if is_volume else "pixels")
    for column, class_id in enumerate(subject.class_ids):
        is_present = table.voxel_counts[:, column] > 0
        sizes = table.volumes[:, column] / (1000 if size_unit == "ml" else 1)
        series = {f"Size, {size_unit} (log scale)": sizes}
        for index, channel in enumerate(subject.channels[:MAX_PLOTTED_CHANNELS]):
            means, unit = table.means[:, column, index], "HU" if channel.modality == "ct" else ""
            if channel.modality == "relative":  # Such intensities differ by any factor between cases.
                means, unit = (means - table.levels[:, 0, index]) / table.units[:, 0, index], "z-score"
            series[", ".join(filter(None, ("Intensity", subject.get_channel_name(index), unit)))] = means
        for index, axis in enumerate("xyz"):
            if grid.shape[2 - index] > 1:
                series[f"Position along {axis}, %"] = 100 * table.centroids[:, column, index]
        plots = [
            _compute_plot(title, values[is_valid], is_original[is_valid], is_logarithmic=values is sizes)
            for title, values in series.items()
            if (is_valid := is_present & np.isfinite(values)).any()
        ]
        yield ClassPlots(
            class_id, int(is_present[is_original].sum()), int(is_present[~is_original].sum()), plots
        )


def _compute_plot(title: str, values: Array, is_original: Array, is_logarithmic: bool) -> Plot:
    scaled = np.log(values) if is_logarithmic else values
    margin = 0.05 * np.ptp(scaled) or 0.5
    low, high = scaled.min() - margin, scaled.max() + margin
    positions, ticks = (scaled - low) / (high - low), np.linspace(low, high, 3)
    counts = np.histogram(positions[~is_original], BIN_COUNT, (0, 1))[0]
    ranges = (
        f"{name} from {format_value(group.min())} to {format_value(group.max())}"
        for name, group in (("originals", values[is_original]), ("samples", values[~is_original]))
        if group.size
    )
    return Plot(
        title,
        [format_value(tick) for tick in (np.exp(ticks) if is_logarithmic else ticks.round(3)).tolist()],
        [(position, index * 0.618 % 1) for index, position in enumerate(positions[is_original].tolist())],
        (counts / counts.max(initial=1)).tolist(),
        f"{title}: {'; '.join(ranges)}",
    )
