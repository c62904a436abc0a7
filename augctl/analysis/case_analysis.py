"""Decode, validate and measure one case. These functions run on a worker."""

from copy import replace
from pathlib import Path

from msgspec import Struct

from augctl.analysis.appearance import Texture, measure_texture
from augctl.analysis.case_stats import CaseStats, measure_case
from augctl.analysis.edges import EdgeSample, sample_edges
from augctl.analysis.image_evidence import (
    ImageDeclaration,
    ImageEvidence,
    collect_evidence,
    is_constant,
    mark_pet_channels,
)
from augctl.analysis.lesion_stats import LesionStats, measure_lesions
from augctl.analysis.modality import Acquisition
from augctl.analysis.overlaps import Overlaps, measure_overlaps
from augctl.analysis.thumbnail import compute_signature
from augctl.core.cache import Caches
from augctl.core.errors import DataError, UnreadableError
from augctl.core.options import MixOptions, Modality
from augctl.core.problems import Problem, ProblemType, convert_error
from augctl.core.strings import format_count
from augctl.io import antialiasing, formats
from augctl.io.case_files import HashedFiles
from augctl.io.case_reader import StoredCase, load_case
from augctl.io.formats.base import Header
from augctl.io.source_files import SourceFiles


class FileEncoding(Struct, frozen=True):
    """How one file stores its voxels."""

    dtype: str
    frame_count: int
    band_count: int
    has_alpha: bool
    has_palette: bool
    has_gradients: bool  # whether the header has diffusion gradients


class Storage(Struct, frozen=True):
    """How a case is stored."""

    images: tuple[FileEncoding, ...]
    label: FileEncoding
    class_names: dict[int, str]  # those in the label's header
    repairs: dict[str, str]  # by path, why the file cannot be copied unchanged
    checksums: dict[str, int]  # by path, the CRC-32 of the voxels
    decoded_bytes: int

    def count_channels(self, include_alpha: bool = False) -> int:
        """Return the count of frames and bands in all images. A palette stands for three colours."""
        return sum(
            file.frame_count * (3 if file.has_palette else file.band_count - (file.has_alpha > include_alpha))
            for file in self.images
        )


class CaseTask(Struct, frozen=True):
    id: str
    root: str
    files: HashedFiles
    background: int
    modalities: tuple[Modality, ...]  # user-specified: one for all channels, or one for each
    modalities_by_name: dict[str, Modality]  # user-specified, by a channel's name or index
    channel_names: tuple[str, ...]  # from the dataset's metadata
    acquisitions: tuple[Acquisition, ...]  # of each image file, from its sidecars or its path
    mix: MixOptions | None  # If set, the lesions are measured too, while the case is in memory.
    is_diffusion: bool  # The ratios between a diffusion series' volumes must be kept.
    samples_edges: bool  # whether the case takes part in the test of label alignment
    compared_class_ids: tuple[int, ...] = ()  # the classes whose intensities are measured


class CaseAnalysis(Struct, frozen=True):
    stats: CaseStats
    storage: Storage
    lesions: LesionStats | None
    thumbnail: bytes
    edges: EdgeSample | None
    images: tuple[ImageEvidence, ...]  # one for each of `Case.images`
    constant_channels: tuple[int, ...]  # indices in `ImageStats.channels`, other than those of alpha bands
    has_varying_alpha: bool
    texture: Texture  # of the first channel that varies
    overlaps: Overlaps


def analyze_case(task: CaseTask, caches: Caches) -> tuple[CaseAnalysis | None, Problem | None]:
    """Return either the analysis or a problem."""
    try:
        stored = load_case(task.root, task.files, caches)
        declarations = _list_declarations(stored, task)
        modalities = [declaration.infer_modality() for declaration in declarations]
        stats = measure_case(
            task.id, stored.case, task.background, modalities, task.is_diffusion, task.compared_class_ids
        )
        try:
            antialiasing.check_not_continuous(stored.case.label, stats.class_voxel_counts)
        except DataError as error:
            raise error.add_context(Path(task.root, *task.files.label_paths[:1])) from None
    except DataError as error:
        return None, convert_error(error, ProblemType.INVALID_CASE, task.id)
    storage = Storage(
        images=tuple(map(_get_encoding, stored.headers)),
        label=_get_encoding(stored.label.header),
        class_names=dict(stored.label.header.class_names) | stored.diagnostics.class_names,
        repairs=stored.diagnostics.repairs,
        checksums=stored.diagnostics.checksums,
        decoded_bytes=stored.case.nbytes,
    )
    case, channels = stored.case, stats.image_stats.channels
    evidence = collect_evidence(case, channels, declarations)
    stats = replace(stats, image_stats=mark_pet_channels(stats.image_stats, declarations))
    colour_counts = [image.band_count - image.has_alpha for image in case.images]
    is_alpha = [channel.band_index == colour_counts[channel.image_index] for channel in channels]
    constant = [index for index, channel in enumerate(channels) if is_constant(case, channel)]
    varying = [index for index in range(len(channels)) if index not in constant]
    source = SourceFiles(task.root, task.files, stats.image_stats).to_source(caches)
    lesions = measure_lesions(source, stats, task.mix) if task.mix else None
    analysis = CaseAnalysis(
        stats=stats,
        storage=storage,
        lesions=lesions,
        thumbnail=compute_signature(case.images[0]),
        edges=sample_edges(case) if task.samples_edges else None,
        images=evidence,
        constant_channels=tuple(index for index in constant if not is_alpha[index]),
        has_varying_alpha=any(is_alpha[index] for index in varying),
        texture=measure_texture(case, stats, channels[varying[0]], task.background) if varying else Texture(),
        overlaps=measure_overlaps(case),
    )
    return analysis, None


def read_thumbnail(path: str, caches: Caches) -> tuple[bytes, str]:
    """Return the thumbnail of an image that is not analyzed, or else an error message."""
    try:
        return compute_signature(formats.read_image(Path(path)).split_frames()[0]), ""
    except UnreadableError as error:
        return b"", str(error)


def _get_encoding(header: Header) -> FileEncoding:
    return FileEncoding(
        header.dtype.name,
        header.frame_count,
        header.band_count,
        header.has_alpha,
        bool(header.palette),
        header.has_gradients,
    )


def _list_declarations(stored: StoredCase, task: CaseTask) -> list[ImageDeclaration]:
    """Return what the user, the metadata and the file's name state about each of `Case.images`."""
    files = [
        (path, named, task.is_diffusion and header.frame_count > 1)
        for path, named, header in zip(task.files.images, task.acquisitions, stored.headers, strict=True)
        for _ in range(header.frame_count)
    ]
    if len(task.modalities) not in (0, 1, len(files)):
        raise DataError(
            f"{Path(task.root, files[0][0])}: its case has {format_count(len(files), 'channel')},"
            f" but `modality` has {len(task.modalities)} values; pass one for all channels, or one for each"
        )
    names = task.channel_names
    if len(names) != len(files):  # nnU-Net names each colour of a 2D image.
        names = (names[0] if len({*names}) == 1 < len(names) else "",) * len(files)
    declarations = []
    for index, (name, (path, named, is_diffusion)) in enumerate(zip(names, files, strict=True)):
        specified = task.modalities_by_name.get(name.casefold()) or task.modalities_by_name.get(str(index))
        if task.modalities:
            specified = task.modalities[index % len(task.modalities)]
        if is_diffusion:
            specified, named = specified or "quantitative", Acquisition("MRI", "DWI", is_stated=True)
        declarations.append(ImageDeclaration(specified, name, path.rpartition("/")[2], named))
    return declarations
