"""Render one sample from its steps, chunk by chunk. Rendering is deterministic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from augctl.core.case import Case, Chunk
from augctl.core.grid import Grid
from augctl.core.options import RenderOptions
from augctl.core.source import SourceLookup
from augctl.core.step import IntensityStep, MixStep, SpatialStep, Step
from augctl.ops import MIXES, get_operation
from augctl.pipeline import borders, class_swaps, layers
from augctl.pipeline.case_resampler import CaseResampler
from augctl.pipeline.class_indices import compute_class_indices
from augctl.resampling.geometry import Geometry

# Replay depends on this value, because each chunk is compressed separately and seeds its own noise.
CHUNK_VOXELS = 2**19


@dataclass(frozen=True, eq=False)
class Rendering:
    """The metadata of a sample, and an iterator that computes its voxels lazily."""

    host: Case
    geometry: Geometry
    class_ids: tuple[int, ...]  # Every class id that the labels may contain.
    has_soft_label: bool  # Whether the label contains fractions instead of class ids.
    has_new_values: bool  # Whether the images may contain values that the host's do not.
    mask_class_ids: dict[str, tuple[int, ...]]  # By name, the possible values of each mask with class swaps.
    chunks: Iterator[Chunk]

    @property
    def grid(self) -> Grid:
        return self.host.grid.apply_regrid(self.geometry.regrid)


def compose_geometry(grid: Grid, steps: Sequence[Step]) -> Geometry:
    """Compose the spatial steps among `steps` into one transform of `grid`."""
    geometry = Geometry.from_grid(grid)
    for step in steps:
        if isinstance(step, SpatialStep):
            geometry = get_operation(step).apply(geometry, step)
    return geometry


def render_sample(
    host_id: str,
    steps: Sequence[Step],
    get_case: SourceLookup,
    options: RenderOptions,
    include_mix_mask: bool = False,
) -> Rendering:
    """Apply the mix, resample once with all spatial steps composed, then apply the intensity steps.

    With `include_mix_mask`, the chunks of a mixed sample have the mix mask among their masks.
    """
    source = get_case(host_id)
    case, stats = source.load_case(), source.stats
    geometry, patch, is_soft = compose_geometry(case.grid, steps), None, False
    for step in steps:
        if isinstance(step, MixStep):
            assert options.mix and not patch
            patch = MIXES[step.op].apply(step, source, get_case(step.donor), options.mix)
            is_soft = MIXES[step.op].soft_label

    input_ids = (*case.class_ids, options.label_fill, *(patch.pasted_class_ids if patch else ()))
    label_table = {}
    if options.swapped_classes and geometry.is_mirrored:
        label_table = class_swaps.build_swap_table(input_ids, options)
    class_ids = tuple(sorted({*input_ids, *label_table.values()}))
    mask_tables, mask_class_ids = (
        class_swaps.build_mask_tables(case, patch, label_table, options)
        if label_table and not is_soft
        else ({}, {})
    )
    stack = layers.build_layer_stack(case, stats, options, class_ids, is_soft, patch, include_mix_mask)

    read_chunk: Callable[[int, int], Chunk]
    # A mix with no other step needs no resampling, and copies only the slices that it changes.
    if all(isinstance(step, MixStep) for step in steps):
        min_read_depth, read_chunk = 1, lambda start, stop: stack.read_chunk(start, stop, patch)
    else:
        stack = stack.with_patch(patch, borders.select_border_modes(stats, options)) if patch else stack
        resampler = CaseResampler(case, stats, stack, geometry, options, patch is not None, is_soft)
        min_read_depth, read_chunk = resampler.chunk_depth, resampler.resample_chunk
        new_instance_ids = resampler.relabel_reflected_instances(class_ids)
        class_ids += tuple(new_instance_ids)
        if label_table:
            label_table |= {instance_id: instance_id for instance_id in new_instance_ids}

    pipelines = []
    if intensity_steps := [step for step in steps if isinstance(step, IntensityStep)]:
        # This import loads numba, which is slow, and which a run of lossless steps does not need.
        from augctl.pipeline.intensity import IntensityPipeline

        pipelines = [
            IntensityPipeline(
                intensity_steps, stats.channels, index, image, stack.layers[index], geometry, options
            )
            for index, image in enumerate(case.images)
        ]

    def iter_chunks() -> Iterator[Chunk]:
        # Slices are read in blocks. A block is split into batches for the intensity steps, and a batch is
        # split into the chunks that are yielded.
        depth, height, width = geometry.shape
        chunk_depth = max(1, CHUNK_VOXELS // (height * width))
        batch_depth = depth if any(pipeline.needs_volume for pipeline in pipelines) else chunk_depth
        block_depth = -(-min_read_depth // batch_depth) * batch_depth
        for start in range(0, depth, block_depth):
            block = read_chunk(start, min(start + block_depth, depth))
            for offset, batch in block.split_by_depth(batch_depth):
                for index, pipeline in enumerate(pipelines):
                    classes = None
                    if pipeline.needs_classes:
                        classes = compute_class_indices(batch.labels, index, class_ids, options)
                    batch.images[index] = pipeline.apply(batch.images[index], start + offset, classes)
                if label_table and not is_soft:
                    batch = class_swaps.swap_classes(batch, label_table, mask_tables)
                yield from (chunk for _, chunk in batch.split_by_depth(chunk_depth))

    is_permutation = all(step.op in ("flip", "transpose", "rot90") for step in steps)
    return Rendering(case, geometry, class_ids, is_soft, not is_permutation, mask_class_ids, iter_chunks())
