"""CoNLL-U and other column files as rows of `words` and `tags`."""

import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import conllu
from conllu.exceptions import ParseException
from pyspark.sql import DataFrame, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import column_files, whole_files
from sparkdl_criteria.apps.data.messages import MAX_LINE_MIB, display_path
from sparkdl_criteria.apps.data.sources import FileFormat, Source
from sparkdl_criteria.apps.data.whole_files import ParseError

MAX_SENTENCE_WORDS = 100_000
_MAX_BLOCK_LENGTH = MAX_LINE_MIB << 20
_STRINGS = types.ArrayType(types.StringType())
_FIELDS: dict[str, types.DataType] = {"words": _STRINGS, "tags": _STRINGS, "layout": types.StringType()}


def read(source: Source, choice: column_files.ColumnChoice) -> DataFrame:
    """Validated and cached sentences, each followed by its file and its number in that file."""
    parser, remedy = functools.partial(_parse, choice), "split it into a folder of files"
    rows = whole_files.parse(source, parser, _FIELDS, remedy, skips_notes=True)
    layouts = rows.where(sql.col("layout").isNotNull()).groupBy("layout").agg(sql.min("_file"), sql.count("*"))
    for layout, file, count in sorted(layouts.collect()):
        others = f" and {count - 1:,} more" * (count > 1)
        print(f"Reading a word to a line, with {layout}, from {display_path(file)}{others}", flush=True)
    return rows.select("words", "tags", "_file", "_row")


def _parse(choice: column_files.ColumnChoice, name: str, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    lines = _in_bounded_blocks(lines)
    first = list(_first_lines(lines))
    head, lines = column_files.Head(line[:1000] for line in first), itertools.chain(first, lines)
    if (FileFormat.of(name) == FileFormat.CONLLU or head.is_conllu) and not choice.is_by_number:
        if ((choice.words or "words").lower(), (choice.tags or "tags").lower()) != ("words", "tags"):
            raise ParseError(" is CoNLL-U, whose columns have no names; choose them by number, as in --tags-col 5")
        return _conllu_sentences(lines, "words in column 2 and tags in column 4" if 3 < head.width < 10 else None)
    return column_files.sentences(head, choice, lines)


def _first_lines(lines: Iterator[str]) -> Iterator[str]:
    characters = 0
    for line in itertools.islice(lines, column_files.HEAD_LINES):
        yield line
        if (characters := characters + len(line)) > _MAX_BLOCK_LENGTH:
            return


def _in_bounded_blocks(lines: Iterable[str]) -> Iterator[str]:
    """The same lines, but an overlong sentence raises before it fills the memory."""
    characters = count = 0
    for number, line in enumerate(lines, 1):
        characters, count = (characters + len(line), count + 1) if line.strip() else (0, 0)
        if characters > _MAX_BLOCK_LENGTH or count > 2 * MAX_SENTENCE_WORDS:
            raise ParseError(
                f" has no blank line in the {characters:,} characters up to line {number}, expected one after each "
                f"sentence of at most {MAX_SENTENCE_WORDS:,} words and {MAX_LINE_MIB} MiB"
            )
        yield line


class _Stream(io.StringIO):
    """Lines as the file object that conllu needs."""

    def __init__(self, lines: Iterator[str]) -> None:
        super().__init__()
        self._lines = lines

    def __next__(self) -> str:  # type: ignore[override]
        # conllu also splits at two spaces, which in a line with tabs belong to a word.
        line = next(self._lines) + "\n"
        return re.sub(" {2,}", " ", line) if "  " in line and "\t" in line else line


def _conllu_sentences(lines: Iterator[str], layout: str | None) -> Iterator[dict[str, Any]]:
    number = 1
    try:
        for sentence in conllu.parse_incr(_Stream(lines), fields=("id", "form", "lemma", "upos")):
            # Multi-word ranges (1-2) and empty nodes (1.1) are not words.
            if tokens := [token for token in sentence if not isinstance(token.get("id"), tuple)]:
                _check_sentence(tokens)
                words, tags = ([token[name] for token in tokens] for name in ("form", "upos"))
                yield {"words": words, "tags": tags, "layout": layout if number == 1 else None, "_row": number}
                number += 1
    except ParseException as error:
        expected = "CoNLL-U: a word to a line with id, form, lemma and tag between tabs, and # before any other text"
        raise ParseError(f", sentence {number}: {str(error).rstrip('.'):.200}; expected {expected}") from None


def _check_sentence(tokens: list[Any]) -> None:
    if len(tokens) > MAX_SENTENCE_WORDS:
        raise ParseException(f"more than {MAX_SENTENCE_WORDS:,} words")
    for number, token in enumerate(tokens, 1):
        if token.get("id") != number:
            raise ParseException(f"word {number} has id {token.get('id')}, so a blank line is missing or stray")
        if not token.get("form") or not token.get("upos"):
            raise ParseException(f"word {number} ({token.get('form')!r:.40}) lacks its form or its tag")
