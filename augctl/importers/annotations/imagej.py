"""ImageJ's selections, as .roi files or the ROI Manager's zip. Its rectangles are regions."""

import math
import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from augctl.core import limits
from augctl.core.errors import UnreadableError
from augctl.core.grid import Array
from augctl.core.imports import SCIPY_IMPORT_LOCK
from augctl.importers.annotations.model import LINE, POINT, Annotation
from augctl.importers.annotations.pairing import list_name_references
from augctl.importers.model import Source
from augctl.importers.polygons import make_ellipse, make_rectangle, parse_points
from augctl.io.text import read_bytes

POLYGON_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
# ImageJ names a selection after its position, as in 0012-0345, and roifile after a hash or its axes.
GENERATED_NAME = re.compile(r"[\d-]*|[0-9a-f-]{32,}|([A-Z]\d+-?){2,}")
SLICE_NAME = re.compile(r"(\d{4,})-\d{4,}-\d{4,}")  # In a stack, the slice comes first.
# For each operation of a composite's path, the number of points that follow it.
MOVE, CLOSE = 0, 4
POINT_COUNTS = {MOVE: 1, 1: 1, 2: 2, 3: 3, CLOSE: 0}
TIE_BREAK = (1e-5, 1e-9)  # In ImageJ, a centre on a right or a bottom edge is inside.
CURVE_POINTS = 32  # for each segment of a Bézier curve or a spline


def read_annotations(source: Source, path: str) -> Iterator[Annotation]:
    is_archive = path.lower().endswith(".zip")
    # Single selections in one directory are parts of one rater's work.
    layer = path if is_archive else posixpath.dirname(path)
    annotation = Annotation(list_name_references(path), exif="stored", layer=layer)
    members = (
        list(_read_archive(source.root / path)) if is_archive else [("", read_bytes(source.root / path))]
    )
    rois = [ImagejRoi.frombytes(content) for _, content in members]
    names = [roi.name or name for roi, (name, _) in zip(rois, members, strict=True)]
    distinct_names = set(names)
    for roi, name in zip(rois, names, strict=True):
        match = SLICE_NAME.match(name)
        if (base := re.sub(r"-\d+$", "", name)) in distinct_names:  # The ROI Manager numbers a repeated name.
            name = base
        if GENERATED_NAME.fullmatch(name):
            name = f"group {roi.group}" if roi.group else ""
        _add_roi(annotation, name, int(match[1]) if match else 0, roi)
    yield annotation


def _read_archive(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the stem and the content of each selection. Nothing is extracted."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.lower().endswith(".roi")
            and not posixpath.basename(member.filename).startswith("._")
        ]
        if sum(member.file_size for member in members) > limits.MAX_TEXT_BYTES:
            raise UnreadableError(f"its selections are over the limit of {limits.MAX_TEXT_BYTES >> 20} MB")
        for member in members:
            with archive.open(member) as file:  # A member may be larger than it declares.
                yield posixpath.basename(member.filename)[:-4], file.read(member.file_size)


def _add_roi(annotation: Annotation, name: str, named_slice: int, roi: ImagejRoi) -> None:
    if roi.t_position > 1:
        raise ValueError("it annotates a later time point; save each time point as an image of its own")
    position = roi.z_position or roi.position or named_slice
    if roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        annotation.skipped_shapes.append("overlay")
    elif rings := _list_rings(roi):
        annotation.add_polygon(
            name, *(ring + TIE_BREAK for ring in rings), z=position - 1 if position else None
        )
    else:
        annotation.skipped_shapes.append(POINT if roi.roitype == ROI_TYPE.POINT else LINE)


def _list_rings(roi: ImagejRoi) -> list[Array]:
    if roi.multi_coordinates is not None:
        return _flatten_path(roi.multi_coordinates.tolist())
    if roi.roitype in POLYGON_TYPES:
        points = parse_points(roi.coordinates())
        return [_fit_spline(points) if roi.options & ROI_OPTIONS.SPLINE_FIT else points]
    low, size = np.array([(roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)], float)
    if roi.subpixelrect:
        low, size = parse_points([(roi.xd, roi.yd), (roi.widthd, roi.heightd)])
    if roi.roitype == ROI_TYPE.OVAL:
        return [make_ellipse(low + size / 2, size / 2)]
    if roi.roitype == ROI_TYPE.RECT and roi.rounded_rect_arc_size:
        radii = np.minimum(roi.rounded_rect_arc_size, size) / 2
        corners = make_ellipse((0, 0), radii)
        return [low + size / 2 + corners + np.copysign(size / 2 - radii, corners)]
    return [make_rectangle(*low, *(low + size))] if roi.roitype == ROI_TYPE.RECT else []


def _flatten_path(values: list[float]) -> list[Array]:
    """Convert a composite's path to rings. roifile does not read its curves."""
    rings: list[list[Array]] = []
    index = 0
    while index < len(values):
        operation = int(values[index])
        degree = POINT_COUNTS[operation]
        points = parse_points(values[index + 1 : index + 1 + 2 * degree])
        index += 1 + 2 * degree
        if operation == MOVE:
            rings.append([])
        elif degree > 1:
            t, k = np.linspace(0, 1, CURVE_POINTS)[:, None], np.arange(degree + 1)
            weights = [math.comb(degree, power) for power in k] * t**k * (1 - t) ** (degree - k)
            points = weights @ np.vstack([rings[-1][-1][-1], points])
        if operation != CLOSE:
            rings[-1].append(points)
    return list(map(np.concatenate, rings))


def _fit_spline(points: Array) -> Array:
    """Return the closed cubic spline through `points`.

    As in ImageJ, knots are apart by the root of a chord.
    """
    with SCIPY_IMPORT_LOCK:
        from scipy.interpolate import CubicSpline

    closed = np.vstack([points, points[:1]])
    steps = np.maximum(np.sqrt(np.linalg.norm(np.diff(closed, axis=0), axis=1)), 1e-3)
    knots = np.r_[0, np.cumsum(steps)]
    spline = CubicSpline(knots, closed, bc_type="periodic")
    return np.asarray(spline(np.linspace(0, knots[-1], CURVE_POINTS * len(points))))
