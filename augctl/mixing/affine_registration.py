"""Refine the alignment of a donor by affine registration of thumbnails, with SimpleITK."""

import pickle
from functools import partial

import numpy as np

from augctl.core.cache import CacheSpec
from augctl.core.errors import DataError
from augctl.core.grid import Array, find_nonsingleton_axes
from augctl.core.label_maps import make_class_mask
from augctl.core.options import MixOptions
from augctl.core.source import Source

THUMBNAIL_SIZE = 48  # The target voxel count along the longest axis.
SHRINK_FACTORS = (2, 1)  # The thumbnails are downsampled by these factors at successive levels.
METRIC_POINT_COUNT = 3000  # The metric compares about this many voxels at each level.

THUMBNAIL_CACHE: CacheSpec[tuple[bytes, Array]] = CacheSpec(2**25, lambda entry: len(entry[0]))


def register_donor(host: Source, donor: Source, initial_transform: Array, options: MixOptions) -> Array:
    """Return the 4 x 4 host-to-donor transform that maximizes correlation, from `initial_transform`.

    A single thread and a fixed seed make the result reproducible.
    """
    import SimpleITK as sitk

    axes = find_nonsingleton_axes(host.load_case().grid.shape)
    (host_pickle, host_to_mm), (donor_pickle, donor_to_mm) = (
        source.get_or_compute(
            THUMBNAIL_CACHE, (options, *axes), partial(_make_thumbnail, source, options, axes)
        )
        for source in (host, donor)
    )
    fixed, moving = pickle.loads(host_pickle), pickle.loads(donor_pickle)
    itk_axes = axes[::-1]  # ITK orders axes x, y, z.
    order = [*itk_axes, 3]
    initial = (donor_to_mm @ initial_transform @ np.linalg.inv(host_to_mm))[np.ix_(order, order)]
    transform = sitk.AffineTransform(initial[:-1, :-1].ravel().tolist(), initial[:-1, -1].tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfThreads(1)
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsCorrelation()
    method.SetMetricSamplingStrategy(method.RANDOM)
    voxel_count = fixed.GetNumberOfPixels()
    fractions = [
        min(1.0, METRIC_POINT_COUNT * factor ** len(axes) / voxel_count) for factor in SHRINK_FACTORS
    ]
    method.SetMetricSamplingPercentagePerLevel(fractions, seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.01, 80, gradientMagnitudeTolerance=1e-9)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel(SHRINK_FACTORS)
    method.SetSmoothingSigmasPerLevel([2, 0])
    method.SmoothingSigmasAreSpecifiedInPhysicalUnitsOff()
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(fixed, moving)
    except RuntimeError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise DataError(f"affine registration of the donor failed ({reason}); use `align='centre'`") from None
    optimized = np.eye(4)
    optimized[np.ix_(itk_axes, itk_axes)] = np.reshape(transform.GetMatrix(), (len(axes), -1))
    optimized[itk_axes, 3] = transform.GetTranslation()
    return np.asarray(np.linalg.inv(donor_to_mm) @ optimized @ host_to_mm).round(5)


def _make_thumbnail(source: Source, options: MixOptions, axes: list[int]) -> tuple[bytes, Array]:
    """Return a thumbnail, and the 4 x 4 matrix from the case's voxels to mm about its centre.

    The thumbnail shows the organ's mask, or else the first channel. It is pickled, as threads cannot share
    an ITK image.
    """
    import SimpleITK as sitk

    case, channel = source.load_case(), source.stats.channels[0]
    shape, spacing = np.array(case.grid.shape), np.array(case.grid.spacing)
    if options.organ_class_ids:
        class_ids = options.organ_class_ids + options.lesion_class_ids
        values = make_class_mask(case.label, class_ids).astype(np.float32)
    else:
        low = channel.min_value
        values = channel.get_voxels(case).astype(np.float32)
        np.nan_to_num(values, copy=False, nan=low, posinf=low, neginf=low)
        # Clipping keeps a bright lesion from dominating the metric.
        np.minimum(values, channel.mean + channel.std, out=values)
    image = sitk.GetImageFromArray(values.reshape(shape[axes]))
    voxel_to_mm = np.diag([*spacing, 1.0])
    voxel_to_mm[:3, 3] = -spacing * (shape - 1) / 2
    image.SetSpacing(spacing[axes][::-1].tolist())
    image.SetOrigin(voxel_to_mm[axes[::-1], 3].tolist())
    factors = np.clip((shape * spacing).max() / THUMBNAIL_SIZE // spacing, 1, np.maximum(shape // 8, 1))
    return pickle.dumps(sitk.BinShrink(image, factors[axes][::-1].astype(int).tolist())), voxel_to_mm
