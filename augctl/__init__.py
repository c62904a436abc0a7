"""Expand small medical segmentation datasets offline.

The public names are imported on first use, so that `import augctl` is fast.
"""

import importlib

__version__ = "0.3.0"

# Type checkers treat this name as True. Importing it from `typing` would dominate the import time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from augctl.api import carvemix, contact_sheet, convert, expand, inspect, open, replay, report, verify
    from augctl.core.errors import DataError, UsageError
    from augctl.core.notices import DataWarning, Notice, WarningNotice
    from augctl.importers.result import Conversion
    from augctl.workflows.arrays import CaseArrays, Cases
    from augctl.workflows.job import Result
    from augctl.workflows.open_dataset import OpenDataset
    from augctl.workflows.samples import Samples

__all__ = [
    "CaseArrays",
    "Cases",
    "Conversion",
    "DataError",
    "DataWarning",
    "Notice",
    "OpenDataset",
    "Result",
    "Samples",
    "UsageError",
    "WarningNotice",
    "carvemix",
    "contact_sheet",
    "convert",
    "expand",
    "inspect",
    "open",
    "replay",
    "report",
    "verify",
]
# These modules are searched for a public name, in order of increasing import time.
_SOURCE_MODULES = ("core.errors", "core.notices", "api", "workflows.arrays", "workflows.samples")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name):
        if name in __all__:
            for module_name in _SOURCE_MODULES:
                if value := vars(importlib.import_module(f"{__name__}.{module_name}")).get(name):
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
