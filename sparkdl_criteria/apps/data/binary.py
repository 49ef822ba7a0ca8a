"""Error messages for a file that is not text, or is text in another encoding."""

import re
from typing import NamedTuple


class _Format(NamedTuple):
    """A format that no job reads as rows. `endings` is a regular expression, and `start` has its magic numbers."""

    endings: str
    start: tuple[bytes, ...]
    description: str


_TO_TABULAR = "convert it to Parquet, JSON Lines or CSV"
_FORMATS = (
    _Format("xlsx|xlsm|xlsb|xls|ods|numbers", (), "a spreadsheet; save the sheet as CSV UTF-8"),
    _Format(
        "png|jpe?g|gif|bmp|tiff?|webp",
        (b"\x89PNG", b"\xff\xd8\xff"),
        "an image, expected a table or text; only the segmenter reads images, from a folder",
    ),
    _Format("nii", (), "a NIfTI scan, expected a table or text; only the segmenter reads scans, from a folder"),
    _Format("pdf|docx?|odt|rtf", (b"%PDF",), "a document; save it as plain text in UTF-8"),
    _Format("zip|tar|tgz|7z|rar|xz", (), "an archive; unpack it first"),
    _Format("npy|npz|pkl|pickle|pt|pth|h5|hdf5", (b"\x93NUMPY",), f"a file of arrays or objects; {_TO_TABULAR}"),
    _Format("arrow|feather|orc|avro|sqlite", (b"ARROW1",), f"a table in a format that no job reads; {_TO_TABULAR}"),
    _Format("", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"), "a spreadsheet or an archive; save it as CSV, or unpack it"),
    _Format("", (b"PAR1",), "Parquet; end its name in .parquet"),
    _Format("", (b"\x1f\x8b",), "compressed; end its name in .gz"),
)


def by_name(name: str) -> str | None:
    """What to say after the file's name, if its extension is that of an unsupported format."""
    matches = (known for known in _FORMATS if known.endings and re.search(rf"(?i)\.({known.endings})(\.gz)?$", name))
    return next((f"is {known.description}" for known in matches), None)


def not_text(line: bytes, encoding: str | None = None) -> str:
    """What to say after the name of a file that cannot be decoded. `line` is its first, or the one that failed."""
    for known in _FORMATS:
        if line.startswith(known.start):
            return f"is {known.description}"
    return (
        f"is not {encoding or 'UTF-8'} text, as in the line {line!r:.60}; name its encoding with --encoding, as in "
        "--encoding windows-1252 for Excel's plain CSV, or --encoding utf-16 for its Unicode text"
    )
