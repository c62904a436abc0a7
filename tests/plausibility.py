"""Compare samples with their sources: component counts and volumes by class, and extrapolated voxels."""

import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import nibabel
import numpy as np
from helpers import save_array, write_text_file
from scipy import ndimage

import augctl
from augctl.core.grid import Grid
from augctl.output.step_codec import decode_steps
from augctl.pipeline.render import compose_geometry

DATASETS = (
    *("brain", "ct", "em", "heads", "heart", "hippocampus", "kidneys", "nuclei", "palette", "retina"),
    *("sclerosis", "ultrasound", "study/breast", "study/cine", "study/glioma", "study/polyps"),
)


class Comparison(NamedTuple):
    """A sample, its source, and measures of their difference.

    Attributes:
        added_components: By class id, the sample's interior components minus all of the source's.
        volume_ratios: By class id, the sample's volume over the source's, corrected for `scale` steps.
        in_view: The class ids that touch the border of the field of view in neither case.
        extrapolated_fraction: The fraction of the sample's voxels that map to outside the source.
    """

    sample: augctl.CaseArrays
    source: augctl.CaseArrays
    added_components: dict[int, int]
    volume_ratios: dict[int, float]
    in_view: set[int]
    extrapolated_fraction: float


class ClassCounts(NamedTuple):
    """The size of one class. An interior component has over two voxels, and does not touch the border."""

    voxel_count: int
    component_count: int
    interior_component_count: int


def create_kidney_dataset(real, root="kidneys"):
    """Save two cases of the kidney dataset, which has only labels, with synthetic CT images."""
    for index, path in enumerate(sorted((real / "kidneys").glob("*.nii.gz"))[:2]):
        nifti = nibabel.load(path)
        label = np.asarray(nifti.dataobj).astype(np.uint8)
        image = np.array([-80, 180, 70])[label] + np.random.default_rng(index).normal(0, 15, label.shape)
        save_array(f"{root}/images/{path.name}", image.astype(np.int16), affine=nifti.affine)
        save_array(f"{root}/labels/{path.name}", label, affine=nifti.affine)
    return Path(root)


def measure_class(label, boxes, class_id):
    """Return the counts of `class_id`. `boxes` is `ndimage.find_objects(label)`."""
    box = boxes[class_id - 1] if class_id <= len(boxes) else None
    if box is None:
        return ClassCounts(0, 0, 0)
    mask = label[tuple(slice(max(0, span.start - 1), span.stop + 1) for span in box)] == class_id
    component_ids, component_count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    border_ids = np.concatenate([component_ids.take((0, -1), axis).ravel() for axis in range(mask.ndim)])
    sizes = np.bincount(component_ids.ravel())
    sizes[border_ids] = sizes[0] = 0
    return ClassCounts(mask.sum(), component_count, np.count_nonzero(sizes > 2))


def estimate_extrapolated_fraction(source, steps):
    shape = (1, 1, *source.label.shape[1:])[-3:]
    grid = Grid(shape, (1.0, *source.spacing.tolist())[-3:], True)
    geometry = compose_geometry(grid, decode_steps(msgspec.Raw(msgspec.json.encode(steps))))
    points = np.random.default_rng(0).integers(0, geometry.shape, (2000, 3)).T
    source_points = geometry.map_to_source(points.astype(float)).T
    return float(np.mean(((source_points < -0.5) | (source_points > np.subtract(shape, 0.5))).any(axis=1)))


@cache
def list_case_ids(data):
    return [case["id"] for case in augctl.inspect(data, jobs=1)["cases"]]


def compare_samples(data, recipe, case_count, copies):
    """Yield a `Comparison` for each sample of `case_count` evenly spaced cases of `data`."""
    case_ids = list_case_ids(Path(data).absolute())
    list_path = write_text_file(
        "cases.txt", "\n".join(case_ids[:: max(1, len(case_ids) // case_count)][:case_count])
    )
    with warnings.catch_warnings(action="ignore", category=augctl.DataWarning):
        dataset = augctl.open(data, cases=list_path, jobs=1)
        sources = {case.id: case for case in dataset.cases}
        samples = dataset.samples(recipe=recipe, copies=copies, swap_labels="none")
    for index, sample in enumerate(samples):
        record = samples.record(index)
        yield compare_with_source(sample, sources[record["sources"][0]], record["steps"])


def compare_with_source(sample, source, steps):
    volume_scale = np.prod([np.prod(step["factor"]) for step in steps if step["op"] == "scale"])
    source_boxes, sample_boxes = (ndimage.find_objects(case.label[0]) for case in (source, sample))
    added_components, volume_ratios, in_view = {}, {}, set()
    for class_id, box in enumerate(source_boxes, 1):
        if box is None:
            continue
        before = measure_class(source.label[0], source_boxes, class_id)
        after = measure_class(sample.label[0], sample_boxes, class_id)
        added_components[class_id] = after.interior_component_count - before.component_count
        volume_ratios[class_id] = after.voxel_count / before.voxel_count / volume_scale
        if (
            before.voxel_count > 100
            and before.component_count == before.interior_component_count
            and after.component_count == after.interior_component_count >= before.component_count
        ):
            in_view.add(class_id)
    extrapolated_fraction = estimate_extrapolated_fraction(source, steps)
    return Comparison(sample, source, added_components, volume_ratios, in_view, extrapolated_fraction)
