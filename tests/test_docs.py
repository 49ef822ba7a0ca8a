"""The examples of each page, run in order."""

import re
from pathlib import Path

import pytest

import sparkdl_criteria as sdc

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The session exists already, and another master would only mislead later tests about its slots.
    code = "\n".join(PAGES[page]).replace('.master("local[2]")', "")
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


def test_every_public_class_and_function_is_documented():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    undocumented = [name for name in sdc.__all__ if not re.search(rf"\b{name}\b", manual)]
    assert undocumented == []
