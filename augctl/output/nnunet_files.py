"""Encode a sample as nnU-Net's files: one per channel, and a label with consecutive class ids."""

from copy import replace
from typing import Any

import numpy as np

from augctl.core.case import LABEL, Chunk
from augctl.core.grid import Array
from augctl.core.label_maps import remap_classes
from augctl.core.statistics import ImageStats
from augctl.io.case_reader import StoredCase
from augctl.io.formats.base import Header
from augctl.output.label_files import OutputFile
from augctl.output.schema import ConversionEntry


def list_nnunet_files(
    stored: StoredCase, stats: ImageStats, class_ids: tuple[int, ...], conversion: ConversionEntry
) -> list[OutputFile]:
    """Return the channel files, followed by the label file."""
    from augctl.io.formats import nifti, png  # Formats are imported only by runs that use them.

    grid = stored.case.grid
    image_headers = [header for header in stored.headers for _ in range(header.frame_count)]

    def make_header(source_header: Header, dtype: np.dtype[Any], band_count: int = 1) -> Header:
        if conversion.ending == ".png":
            return png.PngHeader(grid=grid, dtype=dtype, band_count=band_count)
        return nifti.create_nifti_header(replace(source_header, grid=grid, dtype=dtype))

    def make_channel_file(image_index: int, band_indices: list[int]) -> OutputFile:
        image = stored.case.images[image_index]
        channels = [channel for channel in stats.channels if channel.image_index == image_index]
        min_value = min(channel.min_value for channel in channels)
        is_finite = all(channel.is_finite for channel in channels)

        def extract_frames(chunk: Chunk) -> list[Array]:
            values = image.apply_palette(chunk.images[image_index])
            values = values if band_indices == list(range(values.shape[-1])) else values[..., band_indices]
            # nnU-Net rejects NaN. Replay depends on this replacement value.
            return [values if is_finite else np.where(np.isfinite(values), values, min_value)]

        # Replay depends on this dtype.
        dtype = np.dtype(np.uint8) if image.palette else image_headers[image_index].dtype
        return OutputFile(make_header(image_headers[image_index], dtype, len(band_indices)), extract_frames)

    # The conversion counts the alpha bands if it keeps them.
    colour_counts = [
        3 if image.palette else image.band_count - image.has_alpha for image in stored.case.images
    ]
    keeps_alpha = not conversion.colour and conversion.channels > sum(colour_counts)
    channel_files = []
    for image_index, image in enumerate(stored.case.images):
        band_indices = list(range(colour_counts[image_index] + (keeps_alpha and image.has_alpha)))
        # In an RGB dataset, the band of a greyscale image is repeated three times.
        band_groups = [(band_indices * 3)[:3]] if conversion.colour else [[index] for index in band_indices]
        channel_files += [make_channel_file(image_index, group) for group in band_groups]
    # Replay depends on the default class id, and on the choice of dtype.
    id_map = {class_id: conversion.classes.get(class_id, conversion.others or 0) for class_id in class_ids}
    dtype = np.min_scalar_type(max(id_map.values()))
    label = OutputFile(
        make_header(stored.label.header, dtype),
        lambda chunk: [remap_classes(chunk.labels[LABEL], id_map, dtype)],
    )
    return [*channel_files, label]
