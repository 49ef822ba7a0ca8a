"""Every public class and function names its parameters in its docstring, and has an example that runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import sparkdl_criteria as sdc
import sparkdl_criteria.spark
from sparkdl_criteria.apps.language_model import LanguageModel
from sparkdl_criteria.apps.recommender import Recommender
from sparkdl_criteria.apps.segmenter import Segmenter
from sparkdl_criteria.apps.tagger import Tagger

PUBLIC = {name: getattr(package, name) for package in (sdc, sdc.spark) for name in package.__all__}
PUBLIC |= {cls.__name__: cls for cls in (LanguageModel, Recommender, Segmenter, Tagger)}


def methods(value):
    """The public methods that this package defines for a class."""
    found = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
    return [
        method
        for name, method in found
        if name[0] != "_" and (getattr(method, "__module__", None) or "").startswith("sparkdl_criteria.")
    ]


def undocumented(value, docstring):
    entries = re.findall(r"^\**(\w+(?:, \w+)*) ?:", docstring or "", re.MULTILINE)
    named = {name for entry in entries for name in entry.split(", ")}
    parameters = inspect.signature(value).parameters
    return [name for name in parameters if name not in named and name not in ("self", "cls") and name[0] != "_"]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_is_documented(name):
    value = PUBLIC[name]
    assert undocumented(value, inspect.cleandoc(value.__doc__)) == []
    for method in methods(value):
        # A built-in criterion's formula is described by its class.
        if not method.__name__.startswith("formula"):
            assert (method.__qualname__, undocumented(method, inspect.getdoc(method))) == (method.__qualname__, [])


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, request, tmp_path, monkeypatch):
    """Examples may use `np`, `sdc` and `spark` without importing them, and may write to the current folder."""
    monkeypatch.chdir(tmp_path)
    value, names = PUBLIC[name], {"np": np, "sdc": sdc, "__name__": "example"}
    assert ">>> " in value.__doc__
    text = "\n\n".join(inspect.cleandoc(item.__doc__ or "") for item in (value, *methods(value)))
    if re.search(r"(>>>|\.\.\.) .*\bspark\b", text):
        names["spark"] = request.getfixturevalue("spark")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, None)).failed == 0
