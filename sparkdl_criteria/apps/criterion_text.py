"""Parsing `--criterion`: a name with options, or a constructor call in Python's syntax. The text is never executed."""

import ast
import difflib
import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.io.config import PUBLIC_CLASSES

_CONSTANTS = {"true": True, "false": False, "none": None, "nan": math.nan, "inf": math.inf}


def parse(owner: str, text: str, options: Sequence[str] = ()) -> sdc.Criterion:
    """Build the criterion. `options` are NAME=VALUE arguments, allowed only if `text` is a bare name."""
    if "(" not in text:
        criterion = _construct(owner, text, [], dict(_option(owner, option) for option in options))
    elif options:
        raise ValueError(f"{owner}: --criterion has arguments of its own; put the --option among them")
    else:
        criterion = _value(owner, _tree(owner, text))
    if not isinstance(criterion, sdc.Criterion):
        raise ValueError(f"{owner}: --criterion is {text!r:.80}, expected a criterion such as CrossEntropyCriterion")
    if any(parameter._unseeded for parameter in criterion._parameters()):
        raise ValueError(f"{owner}: {text:.60} has untrained weights; store logits and use CrossEntropyCriterion")
    return criterion


def _option(owner: str, option: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, option.partition("="))
    if not equals:
        raise ValueError(f"{owner}: --option is {option!r:.60}, expected NAME=VALUE, as in index_base=0")
    return name.replace("-", "_"), _value(owner, _tree(owner, value))


def _tree(owner: str, text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{owner}: cannot read {text!r:.80}; write it as in Python, and check the brackets") from None


def _value(owner: str, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word):
            return _CONSTANTS.get(word.lower(), word)
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _value(owner, operand), int | float):
            return -number
        case ast.List(members) | ast.Tuple(members):
            return [_value(owner, member) for member in members]
        case ast.Call(function, arguments, keywords):
            args = [_value(owner, argument) for argument in arguments]
            kwargs = {str(keyword.arg): _value(owner, keyword.value) for keyword in keywords}
            match function:
                case ast.Name(name) | ast.Attribute(ast.Name("sdc"), name):
                    return _construct(owner, name, args, kwargs)
                case ast.Attribute(inner, "add") if hasattr(container := _value(owner, inner), "_parts"):
                    return container.add(*args, **kwargs)
    raise ValueError(f"{owner}: cannot use {ast.unparse(node)!r:.80}; only criteria, numbers and lists may stand there")


def _construct(owner: str, name: str, args: list[object], kwargs: dict[str, object]) -> sdc.Criterion:
    classes = {_normalized(key): cls for key, cls in PUBLIC_CLASSES.items() if issubclass(cls, BuiltInCriterion)}
    if (cls := classes.get(_normalized(name))) is None:
        near = [classes[key].__name__ for key in difflib.get_close_matches(_normalized(name), classes, cutoff=0.5)]
        advice = f"perhaps {' or '.join(near)}" if near else f"expected one of {', '.join(sorted(classes))}"
        raise ValueError(f"{owner}: there is no criterion {name!r:.60}; {advice}")
    try:
        inspect.signature(cls).bind(*args, **kwargs)
    except TypeError as error:
        options = ", ".join(inspect.signature(cls).parameters) or "none"
        raise TypeError(f"{owner}: {cls.__name__}: {error}; its options are {options}") from None
    return cls(*args, **kwargs)


def _normalized(name: str) -> str:
    return re.sub(r"[-_\s]|criterion$", "", name.lower())
