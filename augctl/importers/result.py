"""The result of a conversion. The public API imports this module, so it imports no reader."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from augctl.core.notices import Notice


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`."""

    table: Path | None  # DATA's cases.csv; None after a dry run
    # For each case: its "case", "patient", "split", "source", "description", "size" along x, y and z, and the
    # voxel count of each of its "structures".
    records: list[dict[str, Any]]
    omitted: list[dict[str, str]]  # the "source", "description" and "reason" of each image that was left out
    notices: list[Notice]
