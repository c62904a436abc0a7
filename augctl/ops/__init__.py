"""The table of operations."""

from typing import Any

from augctl.core.step import Step
from augctl.ops.base import MixOp, Operation
from augctl.ops.intensity import colour, curves, filters, mri, noise, random_contrast
from augctl.ops.mix import baselines, carvemix, splice
from augctl.ops.spatial import affine, elastic, resize, rigid

FAMILIES: dict[str, tuple[Operation[Any], ...]] = {
    "Lossless transforms": rigid.OPERATIONS,
    "Affine transforms": affine.OPERATIONS,
    "Elastic deformations": elastic.OPERATIONS,
    "Size and spacing": resize.OPERATIONS,
    "Intensity curves": curves.OPERATIONS,
    "Contrast by region": random_contrast.OPERATIONS,
    "Noise and occlusion": noise.OPERATIONS,
    "Filters": filters.OPERATIONS,
    "MRI artefacts": mri.OPERATIONS,
    "Colour": colour.OPERATIONS,
    "Mixes": (*carvemix.OPERATIONS, *splice.OPERATIONS, *baselines.OPERATIONS),
}
OPERATIONS = {operation.name: operation for family in FAMILIES.values() for operation in family}
MIXES = {name: operation for name, operation in OPERATIONS.items() if isinstance(operation, MixOp)}


def get_operation(step: Step) -> Any:
    """Return the `SpatialOp`, `IntensityOp` or `MixOp` that applies `step`."""
    return OPERATIONS[step.op]
