"""An annotated image file: rasterize its regions, and copy it in the orientation that the tool showed."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import override

import numpy as np

from augctl.core.cache import Caches
from augctl.core.errors import UnreadableError
from augctl.core.grid import Shape
from augctl.core.grouping import group_by_key
from augctl.discovery.layouts.names import get_stem
from augctl.importers.annotations.labelme import read_embedded_image
from augctl.importers.annotations.model import Annotation, Bitmap, Region
from augctl.importers.classes import is_background_name
from augctl.importers.model import CaseLabels, OutputImage, SourceCase, report_damage
from augctl.importers.polygons import Polygon, rasterize_polygons
from augctl.importers.runs import (
    NO_RUNS,
    RunPainter,
    Runs,
    encode_mask,
    merge_runs,
    subtract_runs,
    unpack_runs,
)
from augctl.io import formats
from augctl.io.conform import orient_header, orient_image
from augctl.io.formats.base import Header

MAX_CHANNEL_PAGES = 4
DEFAULT_NAME = "unnamed"
# A stem without these parts, and without its image's name, names the regions that have no name.
GENERIC_STEM_PART = re.compile(
    r"roi_?sets?|\brois?\b|annotations?|\.(ome\.)?(tiff?|png|jpe?g)|\d+", re.IGNORECASE
)


class AnnotatedImage(SourceCase, frozen=True, kw_only=True):
    annotations: tuple[Annotation, ...] = ()
    exif: str = "shown"

    @override
    def read_labels(self, root: Path, caches: Caches) -> CaseLabels:
        with self._locate_image(root) as path:
            header = formats.read_header(path)
        shape = self._get_label_shape(orient_header(header, self._choose_exif_mode(root, header)))
        labels = CaseLabels(shape)
        for annotations in group_by_key(self.annotations, lambda item: item.layer).values():
            layer: dict[str, Runs] = {}
            for annotation in annotations:
                with report_damage(root / annotation.path, "annotation"):
                    self._paint_regions(layer, annotation, shape)
                labels.skipped_shapes += annotation.skipped_shapes
                labels.warnings += annotation.warnings
            labels.layers.append(layer)
        return labels

    @override
    def read_images(self, root: Path, caches: Caches) -> Iterator[OutputImage]:
        with self._locate_image(root) as path:
            image = formats.read_image(path)  # Decoding reports a damaged file.
            if image.header.orientation == 1:
                yield OutputImage(
                    image.header, formats.split_extension(path.name)[1].lower(), path.read_bytes()
                )
                return
        # Only some programs apply the tag, so the image is written without one.
        image = orient_image(image, self._choose_exif_mode(root, image.header))
        extension = formats.split_extension(formats.get_output_path(path.name))[1].lower()
        yield OutputImage(image.header, extension, image.voxels)

    @contextmanager
    def _locate_image(self, root: Path) -> Iterator[Path]:
        """Yield the path of the image. One that is embedded in its annotation becomes a temporary file."""
        if formats.split_extension(self.path)[1]:
            yield root / self.path
            return
        with tempfile.TemporaryDirectory() as directory, report_damage(root / self.path, "labelme"):
            content = read_embedded_image(root / self.path)
            path = Path(directory, "imageData.png" if content.startswith(b"\x89PNG") else "imageData.jpg")
            path.write_bytes(content)
            yield path

    def _choose_exif_mode(self, root: Path, header: Header) -> str:
        """Return the orientation in which the image has the size that its annotations record."""
        modes = [self.exif, "stored" if self.exif == "shown" else "shown"]
        for annotation in self.annotations:
            sizes = [
                region.bitmap.size
                for region in annotation.regions
                if region.bitmap and not region.bitmap.corner
            ]
            for size in filter(None, {annotation.size, *sizes}):
                modes = [mode for mode in modes if orient_header(header, mode).grid.shape[:0:-1] == size]
                if not modes:
                    raise UnreadableError(
                        f"{root / self.path}: it has {header.grid.shape[2]} x"
                        f" {header.grid.shape[1]} pixels, but"
                        f" {annotation.path} was drawn on {size[0]} x {size[1]}; use the image that"
                        " was annotated"
                    )
        return modes[0]

    def _get_label_shape(self, header: Header) -> Shape:
        """Return the grid's shape. A few pages that no region refers to are channels, and share one label."""
        regions = [region for annotation in self.annotations for region in annotation.regions]
        is_stack = (
            header.grid.shape[0] > MAX_CHANNEL_PAGES
            or not regions
            or any(region.z is not None for region in regions)
        )
        return header.grid.shape if is_stack else (1, *header.grid.shape[1:])

    def _paint_regions(self, layer: dict[str, Runs], annotation: Annotation, shape: Shape) -> None:
        """Add the regions of `annotation` to `layer`. A background region erases those below it."""
        image_stem = get_stem(self.path)
        stem = Path(annotation.path).stem.replace(image_stem, "") if annotation.references[-1] is None else ""
        default_name = GENERIC_STEM_PART.sub("", stem.replace("_", " ")).strip("-. ") or DEFAULT_NAME
        for is_background, regions in groupby(
            annotation.regions, lambda region: is_background_name(region.name)
        ):
            for name, named_regions in group_by_key(regions, lambda region: region.name).items():
                runs = _rasterize_regions(named_regions, annotation, shape)
                if is_background:
                    layer |= {name: subtract_runs(other, runs) for name, other in layer.items()}
                else:
                    is_unnamed = not name or (name == image_stem and annotation.references[-1] is None)
                    name = default_name if is_unnamed else name
                    layer[name] = merge_runs([layer.get(name, NO_RUNS), runs])


def _rasterize_regions(regions: Sequence[Region], annotation: Annotation, shape: Shape) -> Runs:
    size = shape[:0:-1]
    scale = size if annotation.is_normalized else (1, 1)
    polygons, parts = [], []
    for region in regions:
        # ImageJ's stack position counts channels too, and it stays set on a slice that was saved alone.
        z = 0 if shape[0] == 1 else annotation.default_z if region.z is None else region.z
        if z is None or not 0 <= z < shape[0]:
            position = "no slice" if z is None else f"slice {z + 1}"
            raise UnreadableError(
                f"a region is on {position} of a stack of {shape[0]}; associate it with a slice"
            )
        if region.bitmap:
            parts.append(_decode_bitmap(region.bitmap, z, shape))
        rings = [np.frombuffer(ring).reshape(-1, 2) * scale for ring in region.rings]
        # Where the tool records no size, only this shows that it had another version of the image.
        if (
            rings
            and not (annotation.size or annotation.is_normalized)
            and (np.concatenate(rings).min(axis=0) > size).any()
        ):
            raise UnreadableError(
                f"a region lies wholly beyond its image of {size[0]} x {size[1]}; use the image that was"
                " annotated, at its full size"
            )
        polygons.append(Polygon(rings, z))
    return merge_runs([rasterize_polygons(polygons, shape), *parts])


def _decode_bitmap(bitmap: Bitmap, z: int, shape: Shape) -> Runs:
    runs, (left, top) = unpack_runs(bitmap.runs), bitmap.corner or (0, 0)
    if bitmap.size[0] > shape[2] + 1 or bitmap.size[1] > shape[1] + 1:
        raise UnreadableError(
            f"it has a mask of {bitmap.size[0]} x {bitmap.size[1]}, which is larger than its image"
        )
    if not len(runs):
        return NO_RUNS
    line_length = bitmap.size[bitmap.is_column_major]
    first_line, stop_line = runs[0, 0] // line_length, (runs[-1, 1] - 1) // line_length + 1
    mask = RunPainter({1: runs}, bool).decode_chunk(
        first_line * line_length, (stop_line - first_line, line_length)
    )
    if bitmap.is_column_major:
        return encode_mask(mask.T[None], shape, (z, top, left + first_line))
    return encode_mask(mask[None], shape, (z, top + first_line, left))
