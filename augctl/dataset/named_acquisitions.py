"""Infer how each image was acquired from its sidecars and its path, before any voxel is read."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from augctl.analysis.modality import PET_CODE, Acquisition, Technique, parse_acquisition
from augctl.core.sample_names import strip_tags
from augctl.discovery import sidecars
from augctl.discovery.model import CaseFiles
from augctl.io.formats import split_extension

# BIDS has no `Modality` key, but has these.
TECHNIQUE_BY_KEY: dict[str, Technique] = {
    **dict.fromkeys(("MagneticFieldStrength", "EchoTime", "RepetitionTime"), "MRI"),
    **dict.fromkeys(("TracerName", "TracerRadionuclide"), "PET"),
}


def infer_named_acquisitions(root: Path, cases: Sequence[CaseFiles]) -> dict[str, tuple[Acquisition, ...]]:
    """Return, by case id, what the sidecars or else the path state about each image file."""
    pet_paths = _find_paths_with_pet_code([path for case in cases for path in case.images])
    parse_name = functools.cache(parse_acquisition)

    @functools.cache
    def read_technique(paths: tuple[str, ...]) -> Technique | None:
        fields = sidecars.read_fields(root, paths)
        implied = (technique for key, technique in TECHNIQUE_BY_KEY.items() if key in fields)
        return parse_name(str(fields.get("Modality", ""))).technique or next(implied, None)

    def infer_acquisition(case: CaseFiles, index: int) -> Acquisition:
        path = case.images[index]
        *directories, name = path.split("/")
        # The directory of a case with several channels cannot name each of them.
        names = [name, *reversed(directories)] if len(case.images) == 1 else [name]
        names = [f"{text}/0" for text in names]  # With a last word appended, `pet_paths` decides on `pt`.
        default = Acquisition("PET" if path in pet_paths else None)
        named = next((item for item in map(parse_name, names) if item.technique), default)
        if case.sidecars and (technique := read_technique(sidecars.list_image_sidecars(case, index))):
            sequence = named.sequence if technique == "MRI" else None
            return Acquisition(technique, sequence, is_stated=True)
        # The word PET in a file's name is never initials, and filtered back projection can resemble CT.
        is_stated = parse_name(names[0]).technique == "PET"
        return Acquisition("PET", is_stated=is_stated) if is_stated else named

    return {
        case.id: tuple(infer_acquisition(case, index) for index in range(len(case.images))) for case in cases
    }


def _find_paths_with_pet_code(paths: Sequence[str]) -> set[str]:
    """Return the paths in which `pt` is DICOM's code for PET, and does not mean patient.

    It is where other paths have a modality in its position. If they have no other word there, it is unless
    an identifier follows it, as in `pt_01`.
    """
    if not any(PET_CODE in path.lower() for path in paths):
        return set()
    # These are keyed by the preceding tokens, with numbers masked.
    words: dict[tuple[str, ...], set[str]] = defaultdict(set)
    next_tokens: dict[tuple[str, ...], set[str]] = defaultdict(set)
    prefixes_by_path = defaultdict(list)
    for path in paths:
        stem = re.sub(r"_000\d$", "", strip_tags(split_extension(path)[0]).lower())
        tokens = (*re.findall(r"t[12]\b|[^\W\d_]+|0|/", re.sub(r"(?<!t)\d+|(?<=pt)\d+", "0", stem)), "/")
        for index, token in enumerate(tokens[:-1]):
            words[tokens[:index]].add(token)
            if token == PET_CODE:
                next_tokens[tokens[:index]].add(tokens[index + 1])
                prefixes_by_path[path].append(tokens[:index])

    @functools.cache
    def is_pet_code(prefix: tuple[str, ...]) -> bool:
        if other_words := words[prefix] - {PET_CODE}:
            return any(parse_acquisition(word).technique for word in other_words)
        return len(next_tokens[prefix]) == 1 and "0" not in next_tokens[prefix]

    return {path for path, prefixes in prefixes_by_path.items() if any(map(is_pet_code, prefixes))}
