"""The ACDC layout: two labelled frames per patient, beside an unlabelled 4D series."""

import re
from copy import replace

from augctl.discovery.layouts.generic import discover_generic
from augctl.discovery.layouts.names import get_stem, infer_role
from augctl.discovery.layouts.patterns import RoleOverrides
from augctl.discovery.model import Discovery
from augctl.discovery.tree import FileTree

FRAME_PATTERN = re.compile(r"patient\d+_frame\d", re.IGNORECASE)
CLASS_NAMES = {1: "right ventricle", 2: "myocardium", 3: "left ventricle"}


def discover_acdc(tree: FileTree, overrides: RoleOverrides) -> Discovery | None:
    files = tuple(path for path in tree.images if not get_stem(path).lower().endswith("_4d"))
    are_frames = all(FRAME_PATTERN.match(get_stem(path)) for path in files)
    # Copies of ACDC in other layouts may use other class ids.
    if not are_frames or any(map(infer_role, tree.directory_names)):
        return None
    discovery = discover_generic(replace(tree, files=files), overrides, "ACDC")
    return discovery and replace(discovery, class_names=CLASS_NAMES)
