"""The user's request: the seed, the options and the recipe of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Raw

from augctl.core import limits, sample_names
from augctl.core.errors import UsageError
from augctl.core.options import RunOptions
from augctl.core.strings import format_keyword
from augctl.pipeline.recipes import Recipe


@dataclass(frozen=True)
class Request:
    seed: int
    options: RunOptions
    recipe: Recipe
    # By id, the steps of each rejected sample, or None until they are known.
    rejected: Mapping[str, Raw | None] = field(default_factory=dict)

    def format_sample_id(self, host_id: str, sample_index: int) -> str:
        is_mixed = bool(self.options.mix and self.recipe.get_mix_number(sample_index))
        return host_id + sample_names.format_suffix(sample_index, is_mixed)

    def count_samples(self, host_count: int) -> int:
        """Return the number of new samples, or raise `UsageError` if it exceeds the maximum."""
        sample_count = self.options.count or (self.options.copies or 0) * host_count
        if sample_count > limits.MAX_SAMPLES:
            raise UsageError(
                f"{format_keyword('copies', str(self.options.copies))} with {host_count:,} cases gives"
                f" {sample_count:,} samples, over the limit of {limits.MAX_SAMPLES:,} per run; request fewer"
            )
        return sample_count
