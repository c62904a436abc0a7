"""Errors in text files and tables expose their path, reason and remedy."""

import pickle
from pathlib import Path

import pytest

from augctl.io.tables import parse_tables
from augctl.io.text import DocumentError, read_text


def test_invalid_json_error_has_separate_fields():
    with pytest.raises(DocumentError) as raised:
        parse_tables("a: b.json", b"{")
    error = raised.value
    assert (error.path, error.remedy) == ("a: b.json", "correct it")
    assert error.reason.startswith("not valid JSON (")
    assert str(error) == f"a: b.json: {error.reason}; correct it"


def test_error_survives_context_and_pickling():
    with pytest.raises(DocumentError) as raised:
        read_text(Path("missing.txt"))
    error = pickle.loads(pickle.dumps(raised.value.add_context("recipe")))
    assert error.reason == "No such file or directory"
    assert str(error) == "recipe: missing.txt: No such file or directory"
