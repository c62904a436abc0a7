"""Convert a run's warnings to the texts that its manifest records."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from augctl.core.notices import Notice, WarningNotice


def list_warning_texts(
    notices: Iterable[Notice], root: Path, option_paths: Iterable[Path]
) -> tuple[str, ...]:
    """Return the text of each warning, independent of how paths were spelled and where DATA is.

    Paths become relative to `root`, which itself becomes DATA. Of `option_paths`, only the names remain.
    """
    replacements = {str(path): path.name for path in option_paths}
    for directory in (root, root.absolute(), root.resolve()):
        replacements |= {f"{directory}{os.sep}": "", f"{directory}:": "DATA:"}
    alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^\s('\"])(?:{alternatives})")
    return tuple(
        # A path may contain surrogates, which JSON cannot store.
        pattern.sub(lambda match: replacements[match[0]], notice.text).encode(errors="replace").decode()
        for notice in notices
        if isinstance(notice, WarningNotice)
    )
