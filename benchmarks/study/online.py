"""The online augmentation of the study's trainer, which follows that of nnU-Net in 2D."""

import math

import torch
from torch.nn import functional

SPATIAL_AXES = (2, 3)


def augment_batch(images, labels):
    """Return the augmented `images` and one-hot `labels`. Both are floats of shape (batch, channel, y, x)."""

    def sample_parameter(probability, low, high, neutral=1):
        """Return one value per sample: uniform in [`low`, `high`) with `probability`, or else `neutral`."""
        is_applied = torch.rand(len(images)) < probability
        values = torch.where(is_applied, torch.empty(len(images)).uniform_(low, high), neutral)
        return values[:, None, None, None]

    grid = _sample_affine_grid(sample_parameter, images.shape)
    images = functional.grid_sample(images, grid, align_corners=False)
    labels = functional.grid_sample(labels, grid, align_corners=False) > 0.5

    images = images + sample_parameter(0.1, 0, 0.1, 0) * torch.randn_like(images)  # noise
    blurred = functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    images = images.lerp(blurred, sample_parameter(0.2, 0.5, 0.5, 0))
    images = images * sample_parameter(0.15, 0.75, 1.25)  # brightness
    means = images.mean(SPATIAL_AXES, keepdim=True)
    images = means.lerp(images, sample_parameter(0.15, 0.75, 1.25))  # contrast
    images = -_apply_gamma(-images, sample_parameter(0.1, 0.7, 1.5))
    return _apply_gamma(images, sample_parameter(0.3, 0.7, 1.5)), labels.float()


def _sample_affine_grid(sample_parameter, shape):
    """Return a grid that rotates, zooms and mirrors. An integer shift replaces nnU-Net's random patches."""
    angle, zoom = sample_parameter(0.2, -math.pi, math.pi, 0), sample_parameter(0.2, 0.7, 1.4)
    scales = [zoom * sample_parameter(0.5, -1, -1) for _ in SPATIAL_AXES]
    shifts = [torch.round(sample_parameter(1, -0.15, 0.15) * 32) / 32 for _ in SPATIAL_AXES]
    first_row = torch.cat([scales[0] * angle.cos(), -scales[1] * angle.sin(), shifts[0]], 1)
    second_row = torch.cat([scales[0] * angle.sin(), scales[1] * angle.cos(), shifts[1]], 1)
    return functional.affine_grid(
        torch.stack([first_row, second_row], 1)[..., 0, 0], [*shape], align_corners=False
    )


def _apply_gamma(images, exponent):
    """Apply a gamma curve that preserves each channel's mean and standard deviation."""
    transformed = images - images.amin(SPATIAL_AXES, keepdim=True)
    transformed = (transformed / (transformed.amax(SPATIAL_AXES, keepdim=True) + 1e-6)) ** exponent
    (std, mean), (new_std, new_mean) = (
        torch.std_mean(batch, SPATIAL_AXES, keepdim=True) for batch in (images, transformed)
    )
    return (transformed - new_mean) / (new_std + 1e-6) * std + mean
