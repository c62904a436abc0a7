"""The linear map from the values that a file stores to real values, such as Hounsfield units."""

from msgspec import Struct

from augctl.core.grid import Array


class Scaling(Struct, frozen=True):
    slope: float = 1.0
    intercept: float = 0.0

    def to_real[V: (float, Array)](self, stored: V) -> V:
        return stored * self.slope + self.intercept

    def to_stored[V: (float, Array)](self, real: V) -> V:
        return (real - self.intercept) / self.slope

    @property
    def stored_zero(self) -> float:
        """The stored value whose real value is 0."""
        return -self.intercept / self.slope

    def to_stored_difference(self, real_difference: float) -> float:
        return real_difference / self.slope

    def append_linear_map(self, gain: float, offset: float) -> Scaling:
        """Return this scaling followed by `gain * real + offset`."""
        return Scaling(self.slope * gain, self.intercept * gain + offset)

    def compute_conversion_to(self, target: Scaling) -> Scaling:
        """Return the map from stored values under this scaling to the equivalent ones under `target`."""
        return Scaling(target.to_stored_difference(self.slope), target.to_stored(self.intercept))


UNSCALED = Scaling()
