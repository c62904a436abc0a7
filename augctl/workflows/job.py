"""The state of one call of a public function: its options, worker pool, notices and result."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from augctl.core.errors import UsageError
from augctl.core.keywords import PathLike
from augctl.core.notices import DataWarning, Notice, WarningNotice
from augctl.dataset.inventory import Inventory, Provenance, scan_dataset
from augctl.discovery.tree import get_data_root
from augctl.importers.detection import suggest_conversion
from augctl.output import manifest
from augctl.parallel import blas
from augctl.parallel.pool import Pool
from augctl.workflows.options import ParsedOptions
from augctl.workflows.rejection import read_inherited_rejections
from augctl.workflows.request import Request

INTERNAL_MODULE_PREFIXES = ("augctl.", "contextlib", "functools")


@dataclass(frozen=True)
class Result:
    """The result of `expand`, `carvemix` or `replay`."""

    manifest: Path | None  # None after a dry run
    notices: list[Notice]
    _records: Sequence[Any] = field(repr=False)

    def json_lines(self) -> Iterator[bytes]:
        """Return the manifest line of each case of OUT. The lines of a dry run have no hashes."""
        return map(manifest.encode_line, self._records)

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """The decoded lines of `json_lines`."""
        return list(map(msgspec.json.decode, self.json_lines()))


@dataclass(frozen=True)
class Job:
    options: ParsedOptions
    pool: Pool
    notices: list[Notice] = field(default_factory=list)

    def notify(self, notice: Notice) -> None:
        """Record `notice`, and pass it to the `notify` callback. Without one, warnings go to `warnings`."""
        self.notices.append(notice)
        if self.options["notify"]:
            self.options["notify"](notice)
        elif isinstance(notice, WarningNotice):
            warnings.warn(notice.text, DataWarning, stacklevel=_find_user_stacklevel())

    def notify_all(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            self.notify(notice)

    def to_worker_path(self, path: PathLike) -> Path:
        """Return `path`, made absolute for a cluster, whose workers have a different working directory."""
        return Path(path).absolute() if self.options["scheduler"] else Path(path)

    def scan_dataset(self, data_path: Path, output_directory: Path | None = None) -> Inventory:
        selection = self.options.build_selection(require_existing_path(data_path))
        provenance = _read_provenance(get_data_root(data_path))
        with suggest_conversion(data_path, output_directory):
            return scan_dataset(data_path, selection, provenance, self.pool, output_directory)

    def prepare_run(
        self, data_path: Path, is_mixing: bool, output_directory: Path | None = None
    ) -> tuple[Inventory, Request]:
        recipe = self.options.load_recipe(is_mixing)  # An invalid recipe is reported before DATA is scanned.
        inventory = self.scan_dataset(data_path, output_directory)
        run_options = self.options.build_run_options(is_mixing, inventory.discovery.description)
        rejected = read_inherited_rejections(inventory.discovery.root)
        return inventory, Request(self.options["seed"], run_options, recipe, rejected)


def _read_provenance(root: Path) -> Provenance:
    if not (own_manifest := manifest.read_own_manifest(root)):
        return Provenance()
    header, records = own_manifest
    splits = {record.images[0].path: record.split for record in records}
    return Provenance(
        manifest.build_lineage_by_label(header, records), manifest.get_recorded_roles(records), splits
    )


def _find_user_stacklevel() -> int:
    """Return the `stacklevel` that attributes a warning to the user's code."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    internal_modules = itertools.takewhile(lambda name: name.startswith(INTERNAL_MODULE_PREFIXES), modules)
    return 1 + len(list(internal_modules))


@contextmanager
def start_job(options: ParsedOptions) -> Iterator[Job]:
    """Yield a new job. On exit, its workers are stopped and its caches are released."""
    with blas.limit_to_one_thread(), Pool(options["jobs"], options["scheduler"], options["progress"]) as pool:
        yield Job(options, pool)


def require_existing_path(path: Path) -> Path:
    """Return `path`, or raise `UsageError` if it does not exist."""
    if not path.exists():
        raise UsageError(f"{path}: no such file or directory; check the path")
    return path
