"""Ctrl-C handling. The entry point imports this before the handler exists, so its imports are minimal."""

import os
import signal
from types import FrameType

INTERRUPTED_STATUS = 130
INTERRUPTED_MESSAGE = "interrupted; run the same command to resume"


def install_interrupt_handler() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores SIGINT.
        signal.signal(signal.SIGINT, _handle_interrupt)


def _handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Raise `KeyboardInterrupt`, or exit immediately during an import, which cannot be unwound cleanly.

    A run can resume after an exit at any point.
    """
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame:
        try:
            os.write(2, f"error: {INTERRUPTED_MESSAGE}\n".encode())
        finally:  # The write fails if stderr is closed.
            os._exit(INTERRUPTED_STATUS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait for the clean-up.
    raise KeyboardInterrupt
