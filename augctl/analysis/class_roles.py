"""Infer from class names which classes are left-right pairs, lesions, organs or ignored."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from augctl.core.class_ids import format_class_id
from augctl.core.strings import split_words

SIDE_BY_WORD = {"left": 0, "l": 0, "lt": 0, "right": 1, "r": 1, "rt": 1}
# These structures are named left and right, but are not mirror images of each other.
CARDIAC_PATTERN = re.compile(r"ventric|atri|coronary")
IGNORE_CLASS_NAME = "ignore"  # nnU-Net's name for the class of unannotated voxels
LESION_PATTERN = re.compile(
    r"tumou?r|cancer|lesion|o?edema|necro|enhanc|metasta|carcinom|(?<!str)oma$|nodule|cyst|polyp|infarct|stroke|ha?emorrhag"
    r"|bleed|plaque|^mass(es)?$|scar$|neoplas|malign|benign|aneurysm|ulcer|absces|thromb|embol|exudat|infect"
    r"|opacit|consolidat|effusion|hyperintens|ischa?em|contusion|fibroid|stone|calcul|calcif|wound|caries"
    r"|^(gtv[pn]?|wmh|ncr|net|netc|snfh|et|ed|tc|wt|ms|cmb|ich|ivh|ggo|hcc|mets?)$"
)
# Subregions of a brain tumour. They count as lesions only if another class name denotes a lesion,
# and none an organ.
LESION_SUBREGION_PATTERN = re.compile(r"^(core|cavity|resection|rc|whole)$")
ORGAN_PATTERN = re.compile(
    r"^(liver|spleen|kidney|pancreas|stomach|heart|lung|brain|bladder|gallbladder|prostate|uterus|rectum|colon"
    r"|bowel|duodenum|o?esophagus|trachea|airway|aorta|vein|vessel|gland|thyroid|thalamus|bone|rib|disc|cord"
    r"|femur|tibia|mandible|skull|tooth|teeth|muscle|cartilage|placenta|membrane|matter|cortex|csf|eye|nerve"
    r"|lv|rv|la|ra|myo|pz|tz|ivc|organ)s?$|^(hippocamp|ventric|atri|myocard|arter|vertebr|adrenal|cerebell)"
)
GENERIC_PATTERN = re.compile(r"label|class|region|segment|foreground|mask|roi|object|target|seg")
type ClassRole = Literal["lesion", "organ"]


def find_left_right_pairs(
    class_names: Mapping[int, str], present_ids: Collection[int]
) -> list[tuple[int, int]]:
    """Return the sorted pairs of class ids that a left-right flip swaps, with at least one id present."""
    ids_by_structure: dict[tuple[str, ...], dict[int, int]] = {}
    for class_id, name in class_names.items():
        words = split_words(name)
        structure = tuple(word for word in words if word not in SIDE_BY_WORD)
        # The lateral ventricles are in the brain. "L V" and "R A" abbreviate heart chambers.
        is_cardiac = CARDIAC_PATTERN.search(" ".join(structure)) and not {"lateral", "lat"} & {*structure}
        if len(structure) < len(words) and not is_cardiac and structure not in (("v",), ("a",)):
            side = next(SIDE_BY_WORD[word] for word in words if word in SIDE_BY_WORD)
            ids_by_structure.setdefault(structure, {})[side] = class_id
    pairs = [sorted(id_by_side.values()) for id_by_side in ids_by_structure.values() if len(id_by_side) == 2]
    return sorted((first, second) for first, second in pairs if first in present_ids or second in present_ids)


def format_swap_pairs(pairs: list[tuple[int, int]]) -> str:
    """Return `pairs` as the value of `swap_labels`."""
    return ",".join(":".join(map(format_class_id, pair)) for pair in pairs)


def find_ignored_class_ids(class_names: Mapping[int, str]) -> set[int]:
    return {class_id for class_id, name in class_names.items() if name.strip().lower() == IGNORE_CLASS_NAME}


def find_lowest_ignored_id(class_names: Mapping[int, str]) -> int | None:
    return min(find_ignored_class_ids(class_names), default=None)


def normalize_nnunet_labels(labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `labels` of a dataset.json with `background` and `ignore` in the lower case nnU-Net needs.

    A name is changed only if it has the id that nnU-Net requires: 0 for `background`, and the highest id for
    `ignore`.
    """
    ids = [item for value in labels.values() for item in (value if isinstance(value, list) else [value])]
    max_id = max((class_id for class_id in ids if isinstance(class_id, int)), default=None)
    reserved_ids = {"background": 0, IGNORE_CLASS_NAME: max_id}
    normalized = {}
    for name, value in labels.items():
        lower_name = name.strip().lower()
        is_reserved = lower_name not in labels and reserved_ids.get(lower_name, "") == value
        normalized[lower_name if is_reserved else name] = value
    return normalized


def _has_matching_word(pattern: re.Pattern[str], name: str) -> bool:
    return any(map(pattern.search, split_words(name)))


def infer_roles_from_names(
    class_names: Mapping[int, str], class_ids: list[int]
) -> dict[int, ClassRole | None]:
    """Return the role of each of `class_ids`, or None for a class whose name does not determine it."""
    names = {class_id: class_names.get(class_id, "") for class_id in class_ids}
    has_named_lesion = any(_has_matching_word(LESION_PATTERN, name) for name in names.values())
    has_named_organ = any(_has_matching_word(ORGAN_PATTERN, name) for name in names.values())

    def infer_role(name: str) -> ClassRole | None:
        if _has_matching_word(LESION_PATTERN, name):
            return "lesion"
        if has_named_lesion and _has_matching_word(LESION_SUBREGION_PATTERN, name):
            return None if has_named_organ else "lesion"  # A heart has a cavity too.
        is_generic = all(word.isdigit() or GENERIC_PATTERN.fullmatch(word) for word in split_words(name))
        # If one class is named as a lesion, any other specific name is assumed to denote an organ.
        if _has_matching_word(ORGAN_PATTERN, name) or (has_named_lesion and not is_generic):
            return "organ"
        return None

    return {class_id: infer_role(name) for class_id, name in names.items()}


def has_left_right_names(class_names: Mapping[int, str]) -> bool:
    return any(word in SIDE_BY_WORD for name in class_names.values() for word in split_words(name))
