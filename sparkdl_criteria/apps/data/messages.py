"""The parts of messages that several readers and jobs share."""

import re
from urllib.parse import unquote

MAX_LINE_MIB = 16
HIDDEN = "Spark skips files whose names start with _ or ."
TOO_LONG = (
    f"has a line of more than {MAX_LINE_MIB} MiB; split a text into paragraphs, and save JSON as JSON Lines, "
    "with one object on each line"
)


def display_path(uri: str) -> str:
    """One of Spark's file URIs as a user would type it."""
    return re.sub("^file:(//)?", "", unquote(uri))


def printable(value: object) -> str:
    """A line break or an escape sequence in the data must not act on the terminal."""
    return str(value) if str(value).isprintable() else repr(value)
