"""Map a sample's arrays to output files, in the format of its host or in nnU-Net's."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np

from augctl.core.grid import Regrid
from augctl.core.options import DecodeOptions, RenderingVersion
from augctl.core.statistics import ImageStats
from augctl.io.antialiasing import BINARY_FOREGROUND_VALUES
from augctl.io.case_reader import StoredCase
from augctl.io.formats.base import Header
from augctl.ops.patch import MIX_MASK_NAME
from augctl.output import label_files
from augctl.output.label_files import OutputFile, StructureMaps
from augctl.output.nnunet_files import list_nnunet_files
from augctl.output.schema import ConversionEntry
from augctl.pipeline.render import Rendering


@dataclass(frozen=True, eq=False)
class OutputFiles:
    images: list[OutputFile]
    label: OutputFile | None  # None if there are `structures`
    structures: list[OutputFile[StructureMaps]]  # one per label file
    masks: dict[str, OutputFile]  # by name, including the mix mask

    def map_files(self, transform: Callable[[Any], Any]) -> OutputFiles:
        return OutputFiles(
            list(map(transform, self.images)),
            self.label and transform(self.label),
            list(map(transform, self.structures)),
            {name: transform(file) for name, file in self.masks.items()},
        )


def get_output_files(
    stored: StoredCase, stats: ImageStats, rendering: Rendering, conversion: ConversionEntry | None
) -> OutputFiles:
    """Return the files of `rendering`. What the samples of a host have in common is cached on `stored`."""
    regrid, class_ids, is_soft = rendering.geometry.regrid, rendering.class_ids, rendering.has_soft_label

    def apply_output_grid(file: OutputFile[Any]) -> OutputFile[Any]:
        header = file.header if regrid == Regrid(stored.case.grid.shape) else file.header.apply_regrid(regrid)
        return replace(file, header=header.to_2d() if conversion and conversion.flat else header)

    def adapt_to_sample(file: OutputFile[Any]) -> OutputFile[Any]:
        header = file.header.update_for_sample(rendering.geometry, rendering.has_new_values)
        return file if header is file.header else replace(file, header=header)

    def make_mask_file(name: str) -> OutputFile:
        mask = stored.masks[name]
        values = {0, *rendering.mask_class_ids.get(name, ())}
        if mask.header.band_count > 1 or mask.stored_pixels:
            values.update(np.unique(mask.classes).tolist())
        if mask.header.band_count > 1:
            # A donor may add foreground to an empty mask. Replay depends on these values, because they
            # decide the file's dtype and pixel values.
            values.update(BINARY_FOREGROUND_VALUES[:2], class_ids)
        return label_files.make_class_map_file(
            mask, sorted(values), DecodeOptions(), lambda chunk: [chunk.masks[name]]
        )

    def make_files() -> OutputFiles:
        structures, masks = [], {}
        if conversion:
            *images, label = list_nnunet_files(stored, stats, class_ids, conversion)
        else:
            images, label = _make_image_files(stored), label_files.make_label_file(stored, class_ids, is_soft)
            structures = label_files.make_structure_files(stored, class_ids)
            masks = {name: make_mask_file(name) for name in stored.masks}
        masks[MIX_MASK_NAME] = OutputFile(
            label.header.to_mask_header(), lambda chunk: [chunk.masks[MIX_MASK_NAME]]
        )
        files = OutputFiles(images, None if structures else label, structures, masks)
        return files.map_files(apply_output_grid)

    cache_key = (
        "output files",
        regrid,
        class_ids,
        frozenset(rendering.mask_class_ids.items()),
        is_soft,
        (repr(conversion), stats) if conversion else None,
    )
    files = stored.case.get_or_compute(cache_key, make_files)
    return files if stored.options.version == RenderingVersion.V1 else files.map_files(adapt_to_sample)


def _make_image_files(stored: StoredCase) -> list[OutputFile]:
    def make_file(header: Header, start_index: int) -> OutputFile:
        return OutputFile(header, lambda chunk: chunk.images[start_index : start_index + header.frame_count])

    start_indices = np.cumsum([0, *(header.frame_count for header in stored.headers)]).tolist()
    return list(map(make_file, stored.headers, start_indices, strict=False))
