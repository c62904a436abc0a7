"""Start the Chromium on PATH, headless and without its background requests."""

import shutil
from contextlib import contextmanager

EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright  # Collecting the other tests does not need it.

    executable = next(filter(None, map(shutil.which, EXECUTABLE_NAMES)), None)
    assert executable, "there is no chromium on PATH; install it, as with `apt install chromium`"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=FLAGS) as browser,
    ):
        yield browser
