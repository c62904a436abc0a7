"""Respell the keywords in a message as the flags of the command line."""

import ast
import re

from augctl.core.keywords import ALL_OPTIONS
from augctl.core.strings import quote_argument

STRING_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
VALUE_LITERAL = rf"True|False|\.\.\.|-?\d+|{STRING_LITERAL}|\[(?:(?:{STRING_LITERAL})(?:, )?)+\]"
KEYWORD_PATTERN = re.compile(rf"`(?P<name>\w+)(?:=(?P<value>{VALUE_LITERAL}))?`")
FLAGS_BY_KEYWORD = {
    name: option.flag or name.replace("_", "-") for name, option in ALL_OPTIONS.items() if option.has_flag
}
FLAGS_BY_KEYWORD["only"] = "only"  # It is a positional parameter of `replay`, so no TypedDict declares it.


def convert_keywords_to_flags(text: str) -> str:
    """Respell the keywords in a message as flags: `seed=1` becomes --seed 1."""

    def format_flag(match: re.Match[str]) -> str:
        if match["name"] not in FLAGS_BY_KEYWORD:
            return match[0]
        name, value = FLAGS_BY_KEYWORD[match["name"]], match["value"]
        if value in (None, "True", "False"):
            return f"--no-{name}" if value == "False" else f"--{name}"
        if value == "...":
            return f"--{name} ..."
        items = ast.literal_eval(value) if value.startswith("[") else [ast.literal_eval(value)]
        return " ".join(f"--{name} {quote_argument(str(item))}" for item in items)

    return KEYWORD_PATTERN.sub(format_flag, text)
