"""The table of output layouts, by the value of the `layout` option."""

from augctl.output.layouts.base import OutputLayout
from augctl.output.layouts.nnunet import NnunetLayout
from augctl.output.layouts.source import SourceLayout

OUTPUT_LAYOUTS: dict[str, type[OutputLayout]] = {"same": SourceLayout, "nnunet": NnunetLayout}
