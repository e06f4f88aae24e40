"""Every Python snippet in the manual runs, and every link leads somewhere."""

import re
import shutil

import pytest

import raydl
from examples.corpus import write_corpus
from examples.scenes import draw_coco
from tests.helpers.streams import write_numbers
from tests.helpers.support import REPOSITORY

PAGES = sorted((REPOSITORY / "docs").glob("*.md"))
README = REPOSITORY / "README.md"


@pytest.mark.parametrize(
    "page",
    [*PAGES, pytest.param(README, marks=pytest.mark.slow)],
    ids=lambda page: page.name,
)
def test_a_page(page, folder, tmp_path, monkeypatch, request):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
        slugs = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
        assert not anchor or anchor in slugs

    if page == README:
        request.getfixturevalue("cluster")
    shutil.copytree(folder, tmp_path / "photos")
    write_numbers(tmp_path / "logs", [40, 40])
    write_corpus(tmp_path, ["Some words."] * 8, ["pass"] * 8)
    (tmp_path / "prose").rename(tmp_path / "web")
    draw_coco(tmp_path / "coco", 4)
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(compile("\n".join(snippets), str(page), "exec"), {"__name__": "snippets"})


def test_the_manual_offers_every_public_name_and_the_readme_every_page():
    manual = " ".join(page.read_text() for page in PAGES)
    for module in (raydl, raydl.collate, raydl.samplers, raydl.sources, raydl.transforms):
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []
