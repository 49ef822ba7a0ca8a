"""Files with a word to a line and a blank line after each sentence, such as those of CoNLL-2003 or WNUT.

They seldom have a header, so the columns are inferred from the first lines. docs/how-to/prepare-data.md has the rules.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sparkdl_criteria.apps.data.whole_files import ParseError

#: The usual names of the columns, the likeliest first.
WORDS = "words", "tokens", "word", "token"
TAGS = "tags", "labels", "ner_tags", "tag", "label", "ner_tag", "ner"
SENTENCES = "sentence #", "sentence_id", "sentence_idx", "sentence_number", "sent_id", "sentence id", "sentence"
#: The number of lines from which the layout is inferred.
HEAD_LINES = 1000
_OTHER_NAMES = {"form", "text", "id", "lemma", "pos", "upos", "xpos", "chunk", "ne", "entity"}
_DOCUMENT = "-DOCSTART-"
_SPAN_TAG = re.compile(r"O|[BIESLU][-_].+|[BI]")
_WORD_NUMBER = re.compile(r"\d+(?:[-.]\d+)?")
_SETTING = re.compile(r"# \S.*=")
_PLACEHOLDERS = {"-", "_", ""}
# The share of the first lines that must agree. The rest may be a title, or errors that are reported later.
_MIN_AGREEMENT = 0.75


class ColumnChoice(NamedTuple):
    """The columns that the flags select. Each is a number from 1, a name in the header, or None."""

    words: str | None = None
    tags: str | None = None
    #: The flag that chooses the words.
    words_flag: str = "--words-col"
    #: The tags of a trained model, by which a column of them can be told from prose.
    known_tags: Sequence[str] = ()
    #: The column that tells sentences apart. Only tabular files have one.
    sentences: str | None = None

    @property
    def is_by_number(self) -> bool:
        """Whether a column is selected by its number, which no other format allows."""
        return any(column and column.isdecimal() for column in (self.words, self.tags))


class Head:
    """The columns of a file's first lines."""

    def __init__(self, lines: Iterable[str]) -> None:
        lines = list(lines)
        filled = [line for line in lines if not _is_boundary(line) and not line.startswith("#")]
        self.has_tabs = 2 * sum("\t" in line.strip(" \t") for line in filled) > len(filled)
        self.has_documents = any(line.lstrip().startswith(_DOCUMENT) for line in lines)
        #: The number of lines in each run between blank ones.
        self.lengths = [len(list(run)) for blank, run in itertools.groupby(lines, _is_boundary) if not blank]
        rows = list(map(self.split, filled))
        self.width = max(collections.Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(0, 0))[0]
        fitting = [row for row in rows if len(row) == self.width]
        self._agrees = len(fitting) >= _MIN_AGREEMENT * len(rows) > 0
        #: The first row in lower case, unless it has a tag such as O. It may be a header.
        self.first = [cell.lower() for row in fitting[:1] if not any(map(_SPAN_TAG.fullmatch, row)) for cell in row]
        #: The column names if the first row is a header, else empty.
        self.names = self.first if _is_header(self.first) else []
        self.columns = list(zip(*fitting[bool(self.names) :], strict=True)) or [()] * self.width
        self.is_numbered = self.width > 1 and _counts_words(self.columns[0])

    def split(self, line: str) -> list[str]:
        """The cells of a line. White space other than spaces and tabs can be a word."""
        if self.has_tabs:
            return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
        return re.split("[ \t]+", line.strip(" \t"))

    def has_spans(self, column: int) -> bool:
        """Whether it holds tags such as O and B-PER."""
        return _mostly(map(_SPAN_TAG.fullmatch, self.columns[column]))

    def tag_test(self, column: int | None) -> Callable[[str], object]:
        """A test of whether a cell looks like the column's tags. It tells a title or a comment from a word."""
        for test in () if column is None else (_SPAN_TAG.fullmatch, lambda cell: cell == cell.upper()):
            if (others := self.columns[column or 0][1:]) and all(map(test, others)):
                return test
        return lambda cell: True

    @property
    def is_conllu(self) -> bool:
        """Whether the fourth of its numbered columns has the tags, or it is CoNLL-U whose tabs became commas."""
        if self.is_numbered and not self.names:
            return self.width > 3 and self.columns[0][0] != "0" and not (self.has_spans(2) or self.has_spans(3))
        return not self.width or (self.width == 1 and _mostly(re.match(r"\d+[,;]", cell) for cell in self.columns[0]))

    def is_tabular(self, wanted: Sequence[str]) -> bool:
        """Whether the file is tabular: it has a header that no column file has, or cells with lists of words."""
        if not set(self.first) & {name.lower() for name in wanted}:
            return False
        has_lists = any(_mostly(re.match(r'"?\[.', cell) for cell in column) for column in self.columns)
        return has_lists or not set(self.names) & set(WORDS) or not set(self.names) <= {*WORDS, *TAGS, *_OTHER_NAMES}

    def is_column_file(self, choice: ColumnChoice) -> bool:
        """Whether the lines look like a column file and not like prose, for a file whose name does not say."""
        if self.width < 2 or not self._agrees:
            return False
        if not all(_mostly(" " not in cell for cell in column) for column in self.columns[:2]):
            return False
        if self.has_documents or (self.names and len(self.lengths) > 1):
            return True
        has_tags = any(self._has_tags(k, set(choice.known_tags)) for k in range(1, self.width))
        return not self.names and (has_tags or self.has_spans(0))

    @property
    def may_be_words_alone(self) -> bool:
        """Whether it could be a column file without tags. It could also be a text without spaces."""
        return self.width == 1 and self._agrees and 1 < len(self.lengths) < sum(self.lengths)

    def words_column(self, choice: ColumnChoice) -> int:
        """The index of the words: by default the first column without word numbers, sentence ids or tags."""
        if (chosen := self._chosen(choice.words_flag, choice.words, WORDS)) is not None:
            return chosen
        if self.is_numbered or (self.width == 2 and self.has_spans(0) and not self.has_spans(1)):
            return 1
        leading = self.columns[: max(self.width - 2, 0)]
        return len(list(itertools.takewhile(lambda cells: _is_id(cells) or _counts_words(cells), leading)))

    def tags_column(self, choice: ColumnChoice) -> int | None:
        """The index of the tags, or None if there are none."""
        if (chosen := self._chosen("--tags-col", choice.tags, TAGS)) is not None:
            return chosen
        words = self.words_column(choice)
        others = [k for k in range(self.is_numbered, self.width) if k != words and set(self.columns[k]) - _PLACEHOLDERS]
        # Some files have O beside plain tags such as PER.
        spans = [k for k in others if self.has_spans(k) or 4 * self.columns[k].count("O") > len(self.columns[k])]
        # In numbered files, further tags after the third column are those of nested spans or of another annotator.
        if self.is_numbered and (2 in spans or (self.width > 3 and not spans)):
            return 2 if spans else 3
        return (spans or others)[-1] if others else None

    def _has_tags(self, column: int, known: set[str]) -> bool:
        cells = self.columns[column]
        if self.has_spans(column) or _mostly(cell in known for cell in cells):
            return True
        repeats = self.has_tabs and 2 * len(set(cells)) <= len(cells)
        return len(self.lengths) > 1 and (repeats or _mostly(map(str.isupper, cells)))

    def _chosen(self, flag: str, given: str | None, usual: Sequence[str]) -> int | None:
        if given is None or given.lower() in usual:
            names = [given.lower(), *usual] if given else usual
            return next((self.names.index(name) for name in names if name in self.names), None)
        if given.lower() in self.names:
            return self.names.index(given.lower())
        if not (given.isdecimal() and 1 <= int(given) <= self.width):
            names = f", or one of {self.names}" if self.names else ""
            raise ParseError(
                f" has {self.width} columns, but {flag} is {given!r}; pass a number in 1..{self.width}{names}"
            )
        return int(given) - 1


def sentences(head: Head, choice: ColumnChoice, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """The `words` and `tags` of each sentence. The first also has `layout`, which describes the selected columns."""
    if choice.sentences or set(head.names) & set(SENTENCES):
        raise ParseError(
            " is read as a column file, which has no sentence column; if it is a table, end its name in .tsv"
        )
    if len(head.lengths) > 4 and max(head.lengths) == 1:
        raise ParseError(
            " has a blank line after every word, as from doubled line ends; keep only those after a sentence"
        )
    words, tags = head.words_column(choice), head.tags_column(choice)
    of_tags = "no tags" if tags is None else f"tags in column {tags + 1}"
    layout: str | None = f"words in column {words + 1} and {of_tags}"
    for number, rows in enumerate(_rows(head, lines, words, tags), 1):
        cells = {"words": [row[words] for row in rows], "tags": None if tags is None else [row[tags] for row in rows]}
        yield cells | {"layout": layout, "_row": number}
        layout = None


def _rows(head: Head, lines: Iterable[str], words: int, tags: int | None) -> Iterator[list[list[str]]]:
    sentence: list[list[str]] = []
    is_tag, last, is_first = head.tag_test(tags), 0, True
    for number, line in enumerate(lines, 1):
        if _is_boundary(line):
            yield from [sentence] if sentence else []
            sentence = []
            continue
        row = head.split(line)
        fits = len(row) == head.width
        is_tagged = fits and is_tag(row[tags or 0])
        # A word may start with # too, as a hashtag does.
        is_comment = head.is_numbered or (not sentence and (not is_tagged or _SETTING.match(line)))
        if line.startswith("#") and (is_comment or (head.width == 1 and line.startswith("# "))):
            continue
        if not sentence and head.names and [cell.lower() for cell in row] == head.names:
            continue
        if not fits or not row[words] or (tags is not None and not row[tags]):
            between = "tabs" if head.has_tabs else "spaces"
            raise ParseError(
                f", line {number}: {line!r:.80} has {sum(map(bool, row))} values, expected {head.width} between "
                f"{between} like most lines; complete it, or put # before a title or a comment"
            )
        if is_first and not is_tagged and len(head.columns[0]) > 3:
            raise ParseError(
                f", line {number}: {line!r:.80} has no tag like the others; put # before a title or a header"
            )
        is_first = False
        if head.is_numbered:
            if not row[0].isdecimal():  # A range of words, or an empty node.
                continue
            if sentence and int(row[0]) <= last:
                raise ParseError(f", line {number}: word {row[0]} follows word {last}, so a blank line is missing")
            last = int(row[0])
        sentence.append(row)
    yield from [sentence] if sentence else []


def _is_boundary(line: str) -> bool:
    return not line.strip(" \t\f") or line.lstrip().startswith(_DOCUMENT)


def _counts_words(cells: Sequence[str]) -> bool:
    """Whether the cells are word numbers, which count up from 0 or 1 in each sentence."""
    if not all(map(_WORD_NUMBER.fullmatch, cells)):
        return False
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    return _mostly(number <= 1 or number == before + 1 for before, number in itertools.pairwise([-1, *numbers]))


def _is_id(cells: Sequence[str]) -> bool:
    """Whether most cells repeat the one before, as sentence ids do and words do not."""
    return len(cells) > 3 and 2 * sum(a == b for a, b in itertools.pairwise(cells)) > len(cells)


def _is_header(cells: list[str]) -> bool:
    """Whether one cell names the words, and another the tags or the sentences."""
    known = {*WORDS, *TAGS, *SENTENCES, *_OTHER_NAMES}
    return bool({*WORDS, "form", "text"} & set(cells)) and len(known & set(cells)) > 1


def _mostly(truths: Iterable[object]) -> bool:
    votes = list(map(bool, truths))
    return sum(votes) >= _MIN_AGREEMENT * len(votes) > 0
