"""Train one small 2D U-Net for a fixed number of steps."""

from itertools import pairwise

import numpy as np
import online
import torch
from torch import nn

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1200, 8, 3e-3
WIDTHS = (8, 16, 32, 48, 48)


def _build_conv_block(in_channels, out_channels, stride=1):
    """Use instance normalization, as nnU-Net does. With batch normalization, any expansion raises Dice."""
    return [
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.GroupNorm(out_channels, out_channels),
        nn.LeakyReLU(inplace=True),
    ]


class UNet(nn.Module):
    def __init__(self, channel_count, class_count):
        super().__init__()
        self.stem = nn.Sequential(*_build_conv_block(channel_count, WIDTHS[0]))
        self.encoders = nn.ModuleList(
            nn.Sequential(*_build_conv_block(fine, coarse, 2), *_build_conv_block(coarse, coarse))
            for fine, coarse in pairwise(WIDTHS)
        )
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in pairwise(WIDTHS)
        )
        self.decoders = nn.ModuleList(
            nn.Sequential(*_build_conv_block(2 * fine, fine)) for fine in WIDTHS[:-1]
        )
        self.head = nn.Conv2d(WIDTHS[0], class_count, 1)

    def forward(self, images):
        return self.head(self._forward_level(0, self.stem(images)))

    def _forward_level(self, level, features):
        if level == len(self.encoders):
            return features
        upsampled = self.upsamplers[level](self._forward_level(level + 1, self.encoders[level](features)))
        return self.decoders[level](torch.cat([upsampled, features], 1))


def _iter_batches(cases, class_ids, seed):
    """Yield batches of slices from random cases. Every second slice contains foreground, if possible."""
    rng = np.random.default_rng(seed)
    foreground_slices = [np.flatnonzero(case.label.any((1, 2))) for case in cases]
    for _ in range(STEP_COUNT):
        images, labels = [], []
        for batch_index, case_index in enumerate(rng.integers(len(cases), size=BATCH_SIZE)):
            case = cases[case_index]
            candidates = foreground_slices[case_index]
            slice_index = rng.choice(candidates if batch_index % 2 and candidates.size else len(case.label))
            images.append(case.image[slice_index])
            labels.append(np.equal.outer(class_ids, case.label[slice_index]))
        yield torch.from_numpy(np.stack(images)), torch.from_numpy(np.stack(labels)).float()


def _compute_loss(logits, labels):
    """Return the cross-entropy minus the soft Dice of the whole batch."""
    probabilities, axes = logits.sigmoid(), (0, 2, 3)
    dice = (2 * (probabilities * labels).sum(axes) + 1) / ((probabilities + labels).sum(axes) + 1)
    return nn.functional.binary_cross_entropy_with_logits(logits, labels) - dice.mean()


def train_predictor(cases, class_ids, seed, use_augmentation):
    """Return a function from an image to its masks, with the axes (slice, class, y, x)."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    network = UNet(cases[0].image.shape[1], len(class_ids)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT, pct_start=0.1)
    for batch in _iter_batches(cases, class_ids, seed):
        images, labels = online.augment_batch(*batch) if use_augmentation else batch
        optimizer.zero_grad()
        _compute_loss(network(images.contiguous(memory_format=torch.channels_last)), labels).backward()
        optimizer.step()
        schedule.step()
    network.eval().requires_grad_(False)
    return lambda image: network(torch.from_numpy(image)).numpy() > 0
