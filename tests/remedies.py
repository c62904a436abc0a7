"""Take the remedies from a stop, and apply them as a user who reads the message would."""

import re
import shlex
from pathlib import Path

import pytest

import augctl
from augctl.core.flags import convert_keywords_to_flags
from augctl.core.remedies import format_remedy


def get_stop(function, data, **keywords):
    """Return the error with which `function`, such as `augctl.expand`, stops before it writes any case."""
    with pytest.raises(augctl.DataError) as raised:
        function(data, "stopped", **keywords)
    assert not Path("stopped/manifest.jsonl").exists()
    return raised.value


def list_runnable_remedies(error):
    """Return the remedies of `error` that are settings, and not instructions."""
    return [remedy for remedy in error.remedies if remedy.entries or remedy.options]


def to_arguments(remedy, description=""):
    """Return the command line arguments that the printed `remedy` asks for.

    Its description entries are appended to the text `description`, and written to remedy.toml.
    """
    text = convert_keywords_to_flags(format_remedy(remedy)).removeprefix(
        convert_keywords_to_flags(remedy.text)
    )
    match = re.fullmatch(r", (?:add to augctl.toml (.+?))?(?:(?: and )?pass (--.+))?", text)
    entries, flags = match.groups("")
    Path("remedy.toml").write_text("\n".join([description, *re.split(r" and (?=\w+ = )", entries)]))
    return [*shlex.split(flags), *(["--dataset", "remedy.toml"] if entries or description else [])]
