"""The README and the manual: their examples run, their links resolve, and they mention every public name."""

import re
from collections import Counter
from pathlib import Path

import pytest

import sparkdl_criteria as sdc

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
EXAMPLES = {
    page: blocks
    for page, text in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}


def without_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def anchors(text):
    """The anchors that GitHub gives the headings. A repeated one gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(text), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{anchor}-{k}" if k else anchor for anchor, count in counts.items() for k in range(count)}


def relative_links(text):
    prose = re.sub(r"`[^`]*`", "", without_code_blocks(text))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target.read_text("utf-8")))


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, spark, tmp_path, monkeypatch):
    """The examples of a page run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    # The session exists already, and another master would only mislead later tests about its slots.
    code = "\n".join(EXAMPLES[page]).replace('.master("local[2]")', "")
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert [link for link in relative_links(PAGES[page]) if not resolves(link, ROOT / page)] == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    text = "# The `fit` call\n```sh\n# Comment\n```\n[a](#the-fit-call) [b](page.md#comment) [`c`](gone.md) `x[0](y)`"
    page.write_text(text)
    assert [link for link in relative_links(text) if not resolves(link, page)] == ["page.md#comment", "gone.md"]


def test_the_readme_links_to_every_page():
    assert set(PAGES) - set(relative_links(PAGES["README.md"])) == {"README.md"}


def test_every_public_class_and_function_is_documented():
    manual = "".join(text for page, text in PAGES.items() if page != "README.md")
    undocumented = [name for name in sdc.__all__ if not re.search(rf"\b{name}\b", manual)]
    assert undocumented == []
