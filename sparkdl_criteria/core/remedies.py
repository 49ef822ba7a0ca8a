"""The parts of messages that tell a user what to pass. A command line words them with its flags instead."""

import contextlib
import enum
from collections.abc import Iterator, Mapping


class Remedy(enum.Enum):
    """The values are the wording for a caller in Python."""

    TIME_DISTRIBUTED = "for sequences, wrap it in TimeDistributedMaskCriterion"
    REPLACE_LABEL = "replace {} by -1, which is skipped"
    IGNORE_LABEL = "pass ignore_label={}"
    PADDING_VALUE = "pass padding_value={} and pad with nothing else"
    NAN_PADDING = (
        "leave such targets out by NaN padding: use TimeDistributedMaskCriterion with padding_value=float('nan')"
    )
    MASK_TARGET = "if it marks no target, drop such rows or make it the padding_value of a TimeDistributedMaskCriterion"
    READ_PROBABILITIES = "use ClassNLLCriterion(logProbAsInput=False)"
    INDEX_BASE = "pass index_base={}"
    BATCH_SIZE = "pass batch_size"

    def text(self, *values: object) -> str:
        """The remedy in the current wording, with `values` filled in."""
        return _wording.get(self, self.value).format(*values)


Wording = Mapping[Remedy, str]
_wording: Wording = {}


def current_wording() -> Wording:
    """The texts that replace the default ones. Spark tasks take them along to the workers."""
    return _wording


@contextlib.contextmanager
def worded(wording: Wording) -> Iterator[None]:
    """Use other texts for a while, on all threads of the process."""
    global _wording
    before, _wording = _wording, wording
    try:
        yield
    finally:
        _wording = before
