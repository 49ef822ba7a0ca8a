"""The libraries that the package needs, and the pip command that mends a Python which lacks some."""

import re
import shlex
from typing import NamedTuple


class Library(NamedTuple):
    """One of the dependencies in pyproject.toml."""

    #: Its name for pip.
    name: str
    oldest: str
    #: The first release that cannot be imported with NumPy 1.
    needs_numpy_2: str | None = None
    only_for_jobs: bool = False

    def requirement(self, numpy_1: bool) -> str:
        """As an argument of pip."""
        return f"{self.name}>={self.oldest}" + (f",<{self.needs_numpy_2}" if numpy_1 and self.needs_numpy_2 else "")


#: By the names of their modules.
LIBRARIES = {
    "numba": Library("numba", "0.62"),
    "numpy": Library("numpy", "1.26", "2"),
    "pyarrow": Library("pyarrow", "18", "26"),
    "pandas": Library("pandas", "1.0.5"),  # Spark asks for it.
    "psutil": Library("psutil", "5.9"),
    "zmq": Library("pyzmq", "26"),
    "cryptography": Library("cryptography", "38"),
    "safetensors": Library("safetensors", "0.4"),
    "threadpoolctl": Library("threadpoolctl", "3.5"),
    "tqdm": Library("tqdm", "4.66"),
    "conllu": Library("conllu", "5", only_for_jobs=True),
    "jinja2": Library("jinja2", "3.1", only_for_jobs=True),
    "matplotlib": Library("matplotlib", "3.7", only_for_jobs=True),
    "nibabel": Library("nibabel", "5.2", "5.4", only_for_jobs=True),
    "PIL": Library("pillow", "10.1", only_for_jobs=True),
    "typer": Library("typer", "0.29", only_for_jobs=True),
}


def advice(python: str, versions: dict[str, str], errors: dict[str, str], for_jobs: bool) -> str | None:
    """What is wrong with the libraries that all need, or with those that only the jobs need, and what to run.

    `versions` has the modules that `python` could import, and `errors` says why it could not import the others.
    """
    problems = {}
    for module, library in LIBRARIES.items():
        if library.only_for_jobs != for_jobs:
            continue
        if module in errors:
            problems[module] = f"cannot import {module} ({errors[module]})"
        elif _release(versions[module]) < _release(library.oldest):
            problems[module] = f"has {library.name} {versions[module]} where {library.oldest} is needed"
    if not problems:
        return None
    # A runtime's own libraries may be built for NumPy 1. Then pip must not upgrade NumPy, or must undo having done so.
    is_broken_by_numpy_2 = any("numpy" in error.lower() and "No module" not in error for error in errors.values())
    has_numpy_1 = versions.get("numpy", "").startswith("1.")
    numpy_1 = has_numpy_1 or is_broken_by_numpy_2
    wanted = [
        library.requirement(numpy_1)
        for module, library in LIBRARIES.items()
        if module in problems or (numpy_1 and library.needs_numpy_2 and module in versions)
    ]
    return f"{', and '.join(problems.values())}; run {shlex.join([python, '-m', 'pip', 'install', *wanted])}"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
