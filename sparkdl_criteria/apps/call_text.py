"""Building a criterion or a metric from its name, or from a call in Python's syntax. The text is never executed."""

import ast
import difflib
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparkdl_criteria.io.config import PUBLIC_CLASSES

_CONSTANTS = {"true": True, "false": False, "none": None, "nan": math.nan, "inf": math.inf}


class CallParser(NamedTuple):
    """Reads the value of the flag `--noun`, which names a public subclass of `base`."""

    owner: str
    noun: str
    base: type
    #: Further names of classes, in lower case.
    aliases: Mapping[str, str]
    #: Arguments for a class that takes them, unless the text gives them.
    defaults: Mapping[str, object]

    def parse(self, text: str, options: Sequence[str] = ()) -> Any:
        """`options` are NAME=VALUE arguments, allowed only if `text` is a bare name."""
        if "(" not in text:
            return self._construct(text, [], dict(map(self._option, options)))
        if options:
            raise ValueError(f"{self.owner}: --{self.noun} has arguments of its own; put the --option among them")
        if not isinstance(built := self._value(self._tree(text)), self.base):
            example = "CrossEntropyCriterion" if self.noun == "criterion" else "AUC"
            raise ValueError(f"{self.owner}: --{self.noun} is {text!r:.80}, expected a {self.noun} such as {example}")
        return built

    def _option(self, option: str) -> tuple[str, Any]:
        name, equals, value = map(str.strip, option.partition("="))
        if not equals:
            raise ValueError(f"{self.owner}: --option is {option!r:.60}, expected NAME=VALUE, as in index_base=0")
        return name.replace("-", "_"), self._value(self._tree(value))

    def _tree(self, text: str) -> ast.expr:
        try:
            return ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise ValueError(
                f"{self.owner}: cannot read {text!r:.80}; write it as in Python, and check the brackets"
            ) from None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(word):
                return _CONSTANTS.get(word.lower(), word)
            case ast.UnaryOp(ast.USub(), operand) if isinstance(number := self._value(operand), int | float):
                return -number
            case ast.List(members) | ast.Tuple(members):
                return list(map(self._value, members))
            case ast.Call(function, arguments, keywords):
                args = list(map(self._value, arguments))
                kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in keywords}
                match function:
                    case ast.Name(name) | ast.Attribute(ast.Name("sdc"), name):
                        return self._construct(name, args, kwargs)
                    case ast.Attribute(inner, "add") if hasattr(container := self._value(inner), "_parts"):
                        return container.add(*args, **kwargs)
        raise ValueError(
            f"{self.owner}: cannot use {ast.unparse(node)!r:.80}; only a {self.noun}, numbers and lists may stand there"
        )

    def _construct(self, name: str, args: list[object], kwargs: dict[str, object]) -> Any:
        classes = {_normalized(key): cls for key, cls in PUBLIC_CLASSES.items() if issubclass(cls, self.base)}
        classes |= {alias: PUBLIC_CLASSES[key] for alias, key in self.aliases.items()}
        if (cls := classes.get(_normalized(name))) is None:
            near = [classes[key].__name__ for key in difflib.get_close_matches(_normalized(name), classes, cutoff=0.5)]
            advice = f"perhaps {' or '.join(near)}" if near else f"expected one of {', '.join(sorted(classes))}"
            raise ValueError(f"{self.owner}: there is no {self.noun} {name!r:.60}; {advice}")
        signature = inspect.signature(cls)
        kwargs = {
            key: self.defaults[key] for key in list(signature.parameters)[len(args) :] if key in self.defaults
        } | kwargs
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            options = ", ".join(signature.parameters) or "none"
            raise TypeError(f"{self.owner}: {cls.__name__}: {error}; its options are {options}") from None
        return cls(*args, **kwargs)


def _normalized(name: str) -> str:
    return re.sub(r"[-_\s]|criterion$", "", name.lower())
