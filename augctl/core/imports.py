"""Defer or prevent imports that are slow."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A function imports from SciPy only while it holds this lock. SciPy's subpackages import each other's modules
# in different orders, so two threads that import them at once can fail with a deadlock error.
SCIPY_IMPORT_LOCK = threading.RLock()


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make `import name` fail inside the block, unless the program has imported that module already."""
    module = sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if module is None:
            sys.modules.pop(name, None)
