"""Parse the length units of file headers, and convert grids between them."""

import re
import unicodedata

import numpy as np

from augctl.core.grid import Grid, Vector, to_affine_rows, to_triple

# Replay depends on these values.
SIGNIFICANT_DIGITS = 15  # A decimal number with this many digits survives conversion to float64 and back.
MM_UNITS: Vector = (1.0, 1.0, 1.0)  # The `mm_per_unit` of a file whose lengths are in mm.
MM_PER_PREFIX = {
    "": 1000.0,
    **dict.fromkeys(("c", "centi"), 10.0),
    **dict.fromkeys(("m", "milli"), 1.0),
    **dict.fromkeys(("u", "μ", "micro"), 1e-3),
    **dict.fromkeys(("n", "nano"), 1e-6),
    **dict.fromkeys(("p", "pico"), 1e-9),
}
MM_PER_UNIT = {
    **{
        prefix + metre: mm
        for prefix, mm in MM_PER_PREFIX.items()
        for metre in ("m", "meter", "meters", "metre", "metres")
    },
    **dict.fromkeys(("micron", "microns", "μ"), 1e-3),
    **dict.fromkeys(("å", "angstrom", "angstroms", "ångström"), 1e-7),
}


def parse_length_unit(unit: str) -> float | None:
    """Return the length of `unit` in mm, or None. Pixels have no length, and inches are a print setting."""
    # ImageJ escapes non-ASCII characters as Java does.
    unescaped = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), unit)
    return MM_PER_UNIT.get(unicodedata.normalize("NFKC", unescaped).strip().lower())


def parse_axis_units(units: list[str]) -> Vector:
    """Return the mm per unit of x, y and z. An unknown unit is mm, and a missing one is that of x."""
    if not units:
        return MM_UNITS
    return to_triple(parse_length_unit(unit) or 1.0 for unit in [*units, units[0], units[0]][:3])


def scale_grid(grid: Grid, old_mm_per_unit: Vector, new_mm_per_unit: Vector) -> Grid:
    """Reinterpret the file's lengths behind `grid` in other units. Rounding makes this invertible."""
    if old_mm_per_unit == new_mm_per_unit:
        return grid
    factors = np.divide(new_mm_per_unit, old_mm_per_unit)[:, None]
    round_digits = np.vectorize(lambda value: float(f"{value:.{SIGNIFICANT_DIGITS}g}"))
    spacing = round_digits(grid.spacing * np.linalg.norm(factors * grid.compute_axis_directions(), axis=0))
    affine = grid.affine and to_affine_rows(round_digits(factors * grid.affine))
    return Grid(grid.shape, to_triple(spacing.tolist()), grid.is_metric, affine)
