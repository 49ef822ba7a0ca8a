"""Parsing `--metric`: a name, or a constructor call in Python's syntax, perhaps after a name for the result."""

import re
from collections.abc import Sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.call_text import CallParser

_ALIASES = {"accuracy": "Top1Accuracy", "ece": "CalibrationError", "wer": "TokenErrorRate", "cer": "TokenErrorRate"}


def parse(owner: str, texts: Sequence[str] | None, tags: Sequence[str] | None = None) -> dict[str, sdc.Metric]:
    """The metrics by name, which is the text as it was typed unless it starts with NAME=.

    `tags` are the names of the classes, for a metric that takes them.
    """
    parser = CallParser(owner, "metric", sdc.Metric, _ALIASES, {"tags": list(tags)} if tags else {})
    metrics = {}
    for text in texts or ():
        match = re.fullmatch(r"\s*(?:([\w@.-]+)\s*=)?\s*(.*?)\s*", text, re.DOTALL)
        assert match
        name, call = match[1] or match[2], match[2]
        if name in metrics or name == "loss":
            raise ValueError(
                f"{owner}: --metric has the name {name!r:.60} twice; choose another, as in NAME={call:.60}"
            )
        try:
            metrics[name] = parser.parse(call)
        except TypeError as error:
            if "required argument: 'tags'" not in str(error):
                raise
            raise TypeError(
                f"{owner}: --metric {call:.60} needs the tag of each class; pass them as --classes"
            ) from None
    return metrics
