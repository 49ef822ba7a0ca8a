"""The library's remedies, which name Python's arguments, restated with the flags of `evaluate`."""

import re

from sparkdl_criteria.criteria.engine import advice, domains
from sparkdl_criteria.spark.survey import READ_PROBABILITIES

_FLAGS = {
    advice.USE_TIME_DISTRIBUTED: "for sequences, pass --per-step",
    advice.IGNORE_LABEL: r"pass --ignore-label \1",
    "pass ignore_label={}": r"pass --ignore-label \1",
    advice.MASK_LABEL: r"pass --padding-value \1",
    advice.NAN_PADDING: "leave such targets out by NaN padding: pass --padding-value nan",
    domains.MASK_IT: "if it marks no target, pass it as --padding-value",
    f"use {READ_PROBABILITIES}": "pass --criterion ClassNLL --option logProbAsInput=false",
    "pass index_base={}": r"pass --option index_base=\1",
}


def with_flags(message: str) -> str:
    """A message for a user of the command line."""
    for remedy, flags in _FLAGS.items():
        message = re.sub(re.escape(remedy).replace(r"\{\}", r"([-+\w.]+)"), flags, message)
    return message
