"""Save the README's image of a report on the sample data: python docs/screenshot.py"""

import runpy
import tempfile
from pathlib import Path

import augctl

ROOT = Path(__file__).resolve().parents[1]
launch_chromium = runpy.run_path(ROOT / "tests/chromium.py")["launch_chromium"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "brains")
        augctl.carvemix(ROOT / "sample_data/brains", output_directory, recipe="default")
        html_path = augctl.report(output_directory, Path(directory, "report.html"))
        with launch_chromium() as browser:
            page = browser.new_page(viewport={"width": 1200, "height": 1000})
            page.goto(html_path.as_uri())
            box = page.locator("article").first.bounding_box()
            clip = {"x": 0, "y": 0, "width": 1200, "height": box["y"] + box["height"] + 8}
            page.screenshot(path=ROOT / "docs/report.png", full_page=True, clip=clip)
