"""Reconnect thin structures. Nearest-neighbour resampling breaks lines and can drop tiny components.

The source's thin voxels are mapped forward to the output, and linked by line segments. Only the segment
voxels that connectivity requires are kept, so a thick structure equals its nearest-neighbour result.

Replay depends on the arithmetic of this module, including its order of operations.
"""

import numpy as np

from augctl.core.grid import Array, Shape
from augctl.resampling import topology
from augctl.resampling.geometry import Geometry, apply_affine
from augctl.resampling.layer import Borders, Layer
from augctl.resampling.reflections import iter_visible_reflections
from augctl.resampling.thin_structures import ThinVoxels


class Reconnector:
    """The output positions and links of a label's thin voxels, for one sample's geometry."""

    def __init__(self, thin: ThinVoxels, geometry: Geometry, borders: Borders, origin: Shape) -> None:
        """`origin` is the source index of the first voxel of the label in which `thin` was found."""
        source_points = thin.points + origin
        inverse, margin = geometry.inverse, geometry.max_warp_displacement[:, None] + 2
        box = np.add(thin.point_bounds, origin).tolist()
        copies = np.array([(0, 0, 0), *iter_visible_reflections(geometry, borders, *box)])
        # Each list has one entry for the source itself, and one for each mirrored copy of it.
        points, component_ids, links, link_vectors = [], [], [], []
        output_shape = np.array(geometry.shape)[:, None]
        for copy_index, sides in enumerate(copies):
            signs, offsets = 1 - 2 * np.abs(sides), 2 * np.subtract(geometry.source.shape, 1) * (sides > 0)
            mapped = apply_affine(inverse, (source_points * signs + offsets).T)
            visible = np.flatnonzero(((mapped > -margin) & (mapped < output_shape + margin)).all(axis=0))
            points.append(mapped.T[visible])
            component_ids.append(thin.component_ids[visible])
            links.append(thin.links[visible] | copy_index << topology.COPY_INDEX_SHIFT)
            link_vectors.append(topology.OFFSETS * signs @ inverse[:3, :3].T)
        order = np.argsort(np.concatenate(component_ids), kind="stable")
        self._points = np.concatenate(points)[order]
        self._component_ids = np.concatenate(component_ids)[order]
        self._links = np.concatenate(links)[order]
        self._link_vectors = np.array(link_vectors)
        self._depth, self._class_ids = geometry.shape[0], thin.class_ids
        # The caller resamples this map of component ids together with the label.
        self.component_layer = Layer(
            thin.components, np.zeros(1, thin.components.dtype), "nearest", foreground_box=thin.foreground_box
        )
        if warp := geometry.separable_warp:
            field, output_to_field = warp
            coefficients = np.ascontiguousarray(np.moveaxis(field.coefficients, 0, -1) @ inverse[:3, :3].T)
            topology.invert_warp(
                self._points, coefficients, field.nodes.shape[1:], field.shape, output_to_field.copy()
            )
        source_axis = geometry.preserved_axis
        self._plane_bits = topology.get_plane_bits(
            None if source_axis is None else int(np.abs(geometry.affine[source_axis, :3]).argmax())
        )

    def reconnect_chunk(self, label: Array, components: Array, start: int) -> None:
        """Reconnect `label`, a resampled chunk that begins at output slice `start`, in place.

        `components` is the same chunk of `component_layer`. Both are shaped (z, y, x, 1).
        """
        margin = np.abs(self._link_vectors).max() + 1
        near_chunk = np.abs(self._points[:, 0] - start - (len(label) - 1) / 2) < len(label) / 2 + margin
        if not near_chunk.any():
            return
        capacity = int(np.count_nonzero(near_chunk) * 32 * margin)
        changed = np.empty((capacity, 3), np.int32)
        changed_count = topology.reconnect_components(
            components.reshape(components.shape[:3]),
            start,
            (int(start > 0), len(label) - (start + len(label) < self._depth)),
            self._plane_bits,
            self._points[near_chunk],
            self._component_ids[near_chunk],
            self._links[near_chunk],
            self._link_vectors,
            np.zeros(components.shape[:3], np.uint8),
            np.empty((capacity, 4), np.int32),
            changed,
        )
        changed_indices = tuple(changed[:changed_count].T)
        label[changed_indices] = self._class_ids[components[changed_indices]]
