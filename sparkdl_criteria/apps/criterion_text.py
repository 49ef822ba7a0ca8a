"""Parsing `--criterion`: a name with options, or a constructor call in Python's syntax."""

from collections.abc import Sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.call_text import CallParser
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion


def parse(owner: str, text: str, options: Sequence[str] = ()) -> sdc.Criterion:
    """Build the criterion. `options` are NAME=VALUE arguments, allowed only if `text` is a bare name."""
    criterion: sdc.Criterion = CallParser(owner, "criterion", BuiltInCriterion, {}, {}).parse(text, options)
    if any(parameter._unseeded for parameter in criterion._parameters()):
        raise ValueError(f"{owner}: {text:.60} has untrained weights; store logits and use CrossEntropyCriterion")
    return criterion
