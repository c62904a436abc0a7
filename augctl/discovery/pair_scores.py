"""Score how well label files align with image files, before it is known which belong together."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from augctl.analysis import edges
from augctl.analysis.edges import EdgeSample
from augctl.core.case import Image
from augctl.core.errors import DataError
from augctl.core.grid import Array, find_nonsingleton_axes
from augctl.discovery.tree import FileTree

PAIRING_SAMPLE_COUNT = 8  # pairs that are decoded to score one pairing


def score_files(tree: FileTree, image_paths: Sequence[str], label_paths: Sequence[str]) -> Array:
    """Return scores shaped (image, label): NaN if the shapes differ, or a file is unreadable or empty."""

    def sample_file(path: str, sample: Callable[[Image], EdgeSample]) -> EdgeSample | None:
        try:
            image = tree.read_image(path).split_frames()[0]
        except DataError:
            return None
        return sample(image) if len(find_nonsingleton_axes(image.voxels.shape[:3])) > 1 else None

    labels = [sample_file(path, edges.sample_label_file) for path in label_paths]
    scores = np.full((len(image_paths), len(labels)), np.nan)
    for row, path in zip(scores, image_paths, strict=True):
        if image := sample_file(path, lambda image: edges.sample_image([image])):
            fitting = {
                index: label
                for index, label in enumerate(labels)
                if label and label.contour and label.shape == image.shape
            }
            if fitting:
                row[list(fitting)] = edges.score_contours(image, edges.stack_contours(list(fitting.values())))
    return scores


def score_pairing(tree: FileTree, pairs: Sequence[tuple[str, str]]) -> float:
    """Return the total score of a few evenly spaced (image, label) `pairs`."""
    chosen = pairs[:: math.ceil(len(pairs) / PAIRING_SAMPLE_COUNT)]
    return float(np.nansum([score_files(tree, [image], [label]) for image, label in chosen]))
