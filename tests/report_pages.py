"""Read a report with the standard library's HTML parser, and write the datasets that its tests share."""

import base64
import io
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
from helpers import write_case_arrays
from PIL import Image

import augctl

VOID_TAGS = {"meta", "link", "input"}


class _TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in VOID_TAGS:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)


def get_text(element):
    return " ".join("".join(element.itertext()).split())


class ReportPage:
    def __init__(self, path):
        parser = _TreeParser()
        parser.feed(Path(path).read_text("utf-8"))
        self.root = parser.builder.close()
        # By sample name, in the order of the page.
        self.cards = {json.loads(card.get("data-name")): card for card in self.root.iter("article")}

    def find_by_id(self, element_id):
        return self.root.find(f".//*[@id='{element_id}']")

    def get_section_text(self, section_id):
        return get_text(self.find_by_id(section_id))

    def read_figure(self, parent, role):
        """Return the RGB pixels and the RGBA outlines of the first figure of `role` within `parent`."""
        arrays = []
        for use, mode in zip(parent.find(f".//figure[@class='{role}']/svg"), ("RGB", "RGBA"), strict=True):
            encoded = self.find_by_id(use.get("href")[1:]).get("href").partition(",")[2]
            arrays.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))).convert(mode)))
        return arrays

    def read_fold_table(self):
        rows = self.find_by_id("folds").findall(".//tbody/tr")
        return {get_text(row[0]): [get_text(cell) for cell in row[1:]] for row in rows}


def write_report(dataset="out", **keywords):
    return ReportPage(augctl.report(dataset, "report.html", notify=lambda notice: None, **keywords))


def write_disc_dataset(names=tuple("abcdef")):
    """Write 2D cases, each with a bright disc of class 1 at its own position on its own texture."""
    for seed, name in enumerate(names):
        rng = np.random.default_rng(seed)
        centre, radius = rng.uniform(20, 44, (2, 1, 1)), 6 + seed % 6
        disc = np.hypot(*(np.indices((64, 64)) - centre)) < radius
        texture = np.kron(rng.integers(40, 90, (8, 8)), np.ones((8, 8))) + rng.integers(0, 10, (64, 64))
        write_case_arrays((texture + 120 * disc).astype(np.uint8), disc.astype(np.uint8), ".png", name)
    return Path("data")
