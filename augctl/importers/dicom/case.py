"""A DICOM case: one volume for each channel, and the label files that belong to the first."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import override

import numpy as np

from augctl.core.cache import Caches
from augctl.core.strings import format_list
from augctl.importers.dicom.files import open_dataset
from augctl.importers.dicom.headers import LABEL_READERS
from augctl.importers.dicom.placement import LabelLink
from augctl.importers.dicom.volume import Volume, read_voxels
from augctl.importers.model import NIFTI, PNG, CaseLabels, OutputImage, SourceCase, make_image, report_damage
from augctl.importers.runs import NO_RUNS, Runs, list_occupied_slices, merge_runs
from augctl.io.conform import conform_image
from augctl.io.formats.base import StoredImage

# A structure was drawn on alternate slices if at least this many of its steps, and most of them, skip one.
MIN_SKIPPING_STEPS = 3


class DicomCase(SourceCase, frozen=True, kw_only=True):
    volumes: tuple[Volume, ...] = ()
    links: tuple[LabelLink, ...] = ()
    is_photograph: bool = False  # whether it is a 2D image of 8 bits with no position

    @override
    def read_labels(self, root: Path, caches: Caches) -> CaseLabels:
        labels = CaseLabels(self.volumes[0].grid.shape)
        for link in self.links:
            layer: dict[str, Runs] = {}
            outside_counts: Counter[str] = Counter()
            with report_damage(root / link.path, link.modality):
                reader, dataset = LABEL_READERS[link.modality], open_dataset(root / link.path)
                for name, placed in reader.read_structures(dataset, self.volumes[0], link, labels):
                    layer[name] = merge_runs([layer.get(name, NO_RUNS), placed.runs])
                    outside_counts[name] += placed.outside_count
            if outside_counts.total():
                counts = format_list(
                    (f"{count:,} of {name}" for name, count in (+outside_counts).items()), 10
                )
                sections = "contours" if link.modality == "RTSTRUCT" else "frames"
                labels.warnings.append(
                    f"{outside_counts.total():,} {sections} lie beyond the series: {counts}"
                )
            if sparse_names := [name for name, runs in layer.items() if self._skips_slices(runs)]:
                labels.warnings.append(
                    f"{format_list(sparse_names)} skips slices, which are written as background;"
                    " interpolate it in the contouring tool"
                )
            labels.layers.append(layer)
        return labels

    def _skips_slices(self, runs: Runs) -> bool:
        steps = np.diff(list_occupied_slices(runs, self.volumes[0].grid.shape))
        return bool(np.count_nonzero(steps > 1) >= max(MIN_SKIPPING_STEPS, 0.75 * len(steps)))

    @override
    def read_images(self, root: Path, caches: Caches) -> Iterator[OutputImage]:
        reference = None
        for volume in self.volumes:
            voxels = read_voxels(root, volume)
            is_png = (self.is_photograph and voxels.dtype == np.uint8) or (
                voxels.shape[3] > 1 and len(voxels) == 1
            )
            image = make_image(voxels, volume.grid, PNG if is_png else NIFTI)
            if reference:
                resampled, _ = conform_image(
                    StoredImage(image.header, voxels[None]), reference, root / self.path, True
                )
                image = make_image(resampled.voxels[0], reference.grid, NIFTI)
            reference = reference or image.header
            yield image
            del voxels, image  # A worker holds one series at a time.
