"""Seeded random numbers that are identical across Python versions.

Python guarantees only the sequence of `Random.random` for a seed. `choice`, `randint`, `gauss` and the other
methods have changed between versions, so every distribution here is derived from `random`.
"""

from collections.abc import Iterable, Sequence
from random import Random
from statistics import NormalDist

SEED_BITS = 48
MIN_PROBABILITY = 2.0**-54  # Replaces a uniform sample of exactly 0, whose normal quantile is undefined.
_compute_normal_quantile = NormalDist().inv_cdf


class RandomStream:
    """A random number generator that is seeded by the string forms of `seed_parts`."""

    def __init__(self, *seed_parts: object) -> None:
        self.random = Random("/".join(map(str, seed_parts))).random  # uniform in [0, 1)

    def sample_uniform(self, low: float, high: float) -> float:
        return low + (high - low) * self.random()

    def sample_integer(self, low: int, high: int) -> int:
        """Return an integer from `low` to `high`, both inclusive."""
        return low + int(self.random() * (high - low + 1))

    def choose_item[T](self, items: Sequence[T]) -> T:
        return items[self.sample_integer(0, len(items) - 1)]

    def sample_normal(self) -> float:
        """Sample from the standard normal distribution."""
        return _compute_normal_quantile(self.random() or MIN_PROBABILITY)

    def sample_symmetric_beta(self, alpha: float) -> float:
        """Sample from Beta(alpha, alpha) by Jöhnk's method, which is fast for `alpha` up to 1."""
        while True:
            x, y = self.random() ** (1 / alpha), self.random() ** (1 / alpha)
            if 0 < x + y <= 1:
                return float(x / (x + y))

    def sample_seed(self) -> int:
        """Return a seed of `SEED_BITS` bits for generating a noise array."""
        return self.sample_integer(0, 2**SEED_BITS - 1)


def shuffle_names(names: Iterable[str], seed: int) -> list[str]:
    """Return `names` shuffled, such that adding a name keeps the relative order of the others."""
    return sorted(names, key=lambda name: RandomStream(seed, name).random())
