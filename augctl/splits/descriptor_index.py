"""An inverted-file index of keypoint descriptors, which proposes the pairs of cases that are worth aligning.

Descriptors and centroids contain small integers, so their float32 products are exact on any machine.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from augctl.analysis.keypoints import DESCRIPTOR_NORM, canonicalize_descriptors, weigh_matches
from augctl.analysis.thumbnail import Signature
from augctl.core.grid import Array

# These trade recall against time.
CANDIDATE_COUNT = 3  # other cases that are proposed for each case
PROBE_COUNT = 2  # buckets that are searched for each descriptor
MAX_TARGET_COUNT = 1024  # descriptors that are searched in one bucket
MAX_CENTROID_COSINE = 0.9  # Closer centroids would split the copies of one descriptor between buckets.
BATCH_SIZE = 512


class DescriptorIndex:
    """An index of the descriptors of `signatures`, which must all have the same number of axes.

    A case is an index into `signatures`, and a row is an index into the concatenated descriptors.
    """

    def __init__(self, signatures: Sequence[Signature]) -> None:
        ndim, counts = signatures[0].cells.ndim, [len(signature.keypoints) for signature in signatures]
        batches = itertools.batched(
            (item.keypoints["descriptor"] for item in signatures), BATCH_SIZE, strict=False
        )
        self._descriptors = np.concatenate(
            [canonicalize_descriptors(np.concatenate(batch), ndim) for batch in batches]
        )
        self._cases = np.repeat(np.arange(len(signatures), dtype=np.int32), counts)
        centroids = _choose_centroids(self._descriptors)
        buckets = _find_nearest_centroids(self._descriptors, centroids, min(PROBE_COUNT, len(centroids)))
        self._target_rows = _list_rows_by_bucket(buckets[:, :1], len(centroids))
        self._query_rows = _list_rows_by_bucket(buckets, len(centroids))

    def propose_pairs(self, groups: Array, is_queried: Array) -> list[tuple[int, int]]:
        """Pair each queried case with its most similar cases in other groups, in order of their votes."""
        neighbours, cosines = self._find_neighbours(groups, is_queried)
        votes = weigh_matches(cosines) ** 4
        # A descriptor that is the neighbour of many, as on a scanner's text, divides one vote among them.
        votes /= np.maximum(1, np.bincount(neighbours, votes))[neighbours]
        rows = np.flatnonzero(votes)
        keys = self._cases[rows].astype(np.int64) * len(groups) + self._cases[neighbours[rows]]
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        totals = np.add.reduceat(votes[rows[order]], starts)
        cases, others = np.divmod(keys[order[starts]], len(groups))
        ranks = np.arange(len(cases)) - np.searchsorted(cases, cases)
        best = np.lexsort((-totals, cases))[ranks < CANDIDATE_COUNT]
        best = best[np.argsort(-totals[best], kind="stable")]
        return list(zip(cases[best].tolist(), others[best].tolist(), strict=True))

    def _find_neighbours(self, groups: Array, is_queried: Array) -> tuple[Array, Array]:
        """Return each row's nearest row in another group, and their cosine; both are 0 if not queried."""
        neighbours, cosines = np.zeros(len(self._cases), np.int32), np.zeros(len(self._cases), np.float32)
        row_groups = groups.astype(np.int32)[self._cases]
        # An overfull bucket is sampled, with about as many cases from a large group as from a small one.
        priorities = np.random.default_rng(0).random(len(groups)) * np.bincount(groups)[groups]
        for targets, queries in zip(self._target_rows, self._query_rows, strict=True):
            targets = targets[np.argsort(priorities[self._cases[targets]], kind="stable")[:MAX_TARGET_COUNT]]
            queries = queries[is_queried[self._cases[queries]]]
            descriptors = self._descriptors[targets].astype(np.float32).T
            for start in range(0, len(queries) if len(targets) else 0, BATCH_SIZE):
                rows = queries[start : start + BATCH_SIZE]
                products = self._descriptors[rows].astype(np.float32) @ descriptors
                products[row_groups[rows, None] == row_groups[targets]] = 0
                best = products.argmax(axis=1)
                best_cosines = products[np.arange(len(rows)), best] / DESCRIPTOR_NORM**2
                neighbours[rows] = np.where(best_cosines > cosines[rows], targets[best], neighbours[rows])
                cosines[rows] = np.maximum(best_cosines, cosines[rows])
        return neighbours, cosines


def _choose_centroids(descriptors: Array) -> Array:
    """Run two iterations of spherical k-means on a seeded sample."""
    count = max(1, min(int(1.5 * len(descriptors) ** 0.5), len(descriptors) // 256))
    sample = descriptors[np.random.default_rng(0).permutation(len(descriptors))[: 32 * count]]
    centroids = sample[:count].astype(np.float32)
    for _ in range(2):
        sums = np.zeros_like(centroids)
        np.add.at(sums, _find_nearest_centroids(sample, centroids, 1)[:, 0], sample.astype(np.float32))
        centroids = np.rint(DESCRIPTOR_NORM * sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-9))
    are_close = centroids @ centroids.T > MAX_CENTROID_COSINE * DESCRIPTOR_NORM**2
    return centroids[~np.tril(are_close, -1).any(axis=1)]


def _find_nearest_centroids(descriptors: Array, centroids: Array, count: int) -> Array:
    """Return the indices of each descriptor's `count` nearest centroids, the nearest first."""
    nearest = np.empty((len(descriptors), count), np.uint16)
    for start in range(0, len(descriptors), BATCH_SIZE):
        products = descriptors[start : start + BATCH_SIZE].astype(np.float32) @ centroids.T
        for column in range(count):
            nearest[start : start + BATCH_SIZE, column] = best = products.argmax(axis=1)
            products[np.arange(len(best)), best] = -np.inf
    return nearest


def _list_rows_by_bucket(buckets: Array, bucket_count: int) -> list[Array]:
    """Invert `buckets`, which has the buckets of each row along its second axis."""
    rows = np.argsort(buckets.ravel(), kind="stable").astype(np.int32) // buckets.shape[1]
    return np.split(rows, np.cumsum(np.bincount(buckets.ravel(), minlength=bucket_count))[:-1])
