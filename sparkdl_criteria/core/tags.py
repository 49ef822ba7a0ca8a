"""Tags that mark spans of words, in the schemes BIO and BIOES (also written BILOU)."""

from collections.abc import Sequence

import numpy as np

from sparkdl_criteria.core.sequences import Sequences

_PREFIXES = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S"}


def split_tag(tag: str) -> tuple[str, str]:
    """Returns the prefix and the type of a tag: ("B", "PER") for "B-PER", and ("O", "") for "O".

    The prefix is one of B, I, E, S and O; BILOU's L and U are read as E and S. A prefix alone, as in chunking and
    word segmentation, has the type "".
    """
    if tag == "O":
        return "O", ""
    if isinstance(tag, str) and tag[:1] in _PREFIXES and (len(tag) == 1 or (tag[1] in "-_" and len(tag) > 2)):
        return _PREFIXES[tag[0]], str(tag[2:])
    raise ValueError(f"{tag!r} is not a tag of BIO, BIOES or BILOU, expected 'O' or one such as 'B-PER' or 'I-PER'")


class TagScheme:
    """Which paths through some tags are well-formed. Classes count from 0 here.

    Each type has a tag for the only word of a span, and for its first, inner and last words. Where the type lacks the
    tag that BIOES would use, another stands in. That covers BIO, and also a type that has nothing but I.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        parts = [split_tag(tag) for tag in tags]
        numbers = {part: number for number, part in enumerate(parts)}
        if len(numbers) < len(parts):
            twice = next(number for number, part in enumerate(parts) if numbers[part] != number)
            raise ValueError(f"{tags[twice]!r} and {tags[numbers[parts[twice]]]!r} are the same tag")

        def stand_in(number: int, prefixes: str) -> int:
            prefix, kind = parts[number]
            found = (numbers[other, kind] for other in prefixes if (other, kind) in numbers)
            return number if prefix == "O" else next(found, -1)

        classes = np.arange(len(parts))
        only, first, last, inner = (
            [stand_in(k, order) for k in range(len(parts))] for order in ("SBEI", "BI", "EI", "I")
        )
        prefixes, kinds = map(np.array, zip(*parts, strict=True))
        self._continues = np.isin(prefixes, ["B", "I"])[:, None] & np.isin(prefixes, ["I", "E"])
        self._continues &= kinds[:, None] == kinds
        #: Whether a tag may come first, whether it may come last, and at [i, j] whether j may follow i.
        self.may_start = (classes == only) | (classes == first)
        self.may_end = (classes == only) | (classes == last)
        self.may_follow = self._continues | (self.may_end[:, None] & self.may_start)
        #: The tag for a word, by whether its span has a word before it, whether it has one after it, and its own tag.
        self._spellings = np.array([[np.where(self.may_start & self.may_end, classes, only), first], [last, inner]])

    def repaired(self, classes: Sequences) -> Sequences:
        """The well-formed paths with the spans that the CoNLL scorer reads in `classes`."""
        values = classes.values
        joins = np.zeros(len(values) + 1, np.intp)
        joins[1:-1] = self._continues[values[:-1], values[1:]]
        joins[classes._offsets] = 0
        return classes._with(self._spellings[joins[:-1], joins[1:], values])
