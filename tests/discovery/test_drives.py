"""Tables that list files on another Windows drive, which the directory `D` simulates."""

import ntpath
import os
from pathlib import Path

import pytest
from helpers import read_manifest, write_random_case, write_text_file


@pytest.fixture(autouse=True)
def two_drives(monkeypatch):
    def add_drive(path):
        absolute_path = Path(os.path.abspath(path))
        return ("D:" if absolute_path.is_relative_to(Path.cwd() / "D") else "C:") + absolute_path.as_posix()

    def get_relative_path(path, start="."):
        return ntpath.relpath(add_drive(path), add_drive(start)).replace("\\", "/")

    monkeypatch.setattr(os.path, "relpath", get_relative_path)
    write_random_case("D/x/a.png", "D/y/a.png")


pytestmark = pytest.mark.skipif(os.name == "nt", reason="simulates drives with POSIX paths")


def write_table(directory):
    return write_text_file("data/pairs.csv", f"image,label\n{directory}/x/a.png,{directory}/y/a.png\n")


def test_another_drive_is_reported_and_the_remedy_works(run_cli):
    table = write_table(Path.cwd() / "D")
    assert "another drive" in run_cli("expand", table, "out", "-r", "rigid", status=1).err
    Path("data/linked").symlink_to(Path.cwd() / "D")
    run_cli("expand", table, "out", "-r", "rigid")
    assert {"linked/x/a.png", "linked/y/a.png"} <= {file["path"] for file in read_manifest()[0]["inputs"]}


def test_a_link_beside_data_may_lead_to_another_drive(run_cli):
    Path("linked").symlink_to("D")
    run_cli("expand", write_table("../linked"), "out", "-r", "rigid")
    assert "../linked/x/a.png" in {file["path"] for file in read_manifest()[0]["inputs"]}
