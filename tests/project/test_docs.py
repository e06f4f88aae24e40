"""Every Python snippet in the manual runs, and every link leads somewhere."""

import re
import shutil

import pytest

import raydl
from examples.corpus import write_corpus
from examples.movies import draw_videos
from examples.reaching import draw_demonstrations
from examples.scenes import draw_coco
from tests.helpers import chats, vision_models
from tests.helpers.streams import write_numbers
from tests.helpers.support import REPOSITORY

PAGES = sorted((REPOSITORY / "docs").glob("*.md"))
README = REPOSITORY / "README.md"
START_RAY = [README, REPOSITORY / "docs/tutorial.md"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.slow if page in START_RAY else ())
        for page in [*PAGES, README]
    ],
    ids=lambda page: page.name,
)
def test_a_page(page, folder, tmp_path, monkeypatch, request):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.is_file()
        if not anchor:
            continue
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
        slugs = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
        assert anchor in slugs

    if page in START_RAY:
        request.getfixturevalue("cluster")
    shutil.copytree(folder, tmp_path / "photos")
    write_numbers(tmp_path / "logs", [40, 40])
    times = 300 if page.name == "steering.md" else 1  # Or each window takes thousands of passes.
    write_corpus(tmp_path, ["Some words." * times] * 8, ["pass" * times] * 8)
    (tmp_path / "prose").rename(tmp_path / "web")
    draw_coco(tmp_path / "coco", 4)
    if "videos" in text:
        draw_videos(tmp_path / "videos", 2)
    if '"robot"' in text:
        draw_demonstrations(tmp_path / "robot", 2)
    if '"my-model"' in text:
        chats.write_model_and_chats(tmp_path)
    if '"my-vision-model"' in text:
        vision_models.write_model_and_chats(tmp_path)
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(compile("\n".join(snippets), str(page), "exec"), {"__name__": "snippets"})


def test_each_recipe_quotes_its_example():
    _, *recipes = (REPOSITORY / "docs/recipes.md").read_text().split("\n## ")
    assert recipes
    for recipe in recipes:
        (name,) = re.findall(r"\]\(\.\./examples/(\w+)\.py\)", recipe)
        script = (REPOSITORY / f"examples/{name}.py").read_text()
        excerpts = re.findall(r"```py\n(.*?)```", recipe, re.DOTALL)
        assert excerpts and f"python -m examples.{name}" in recipe
        assert [excerpt for excerpt in excerpts if excerpt not in script] == [], name


def test_the_manual_offers_every_public_name_and_the_readme_every_page():
    manual = " ".join(page.read_text() for page in PAGES)
    for module in (raydl, raydl.collate, raydl.samplers, raydl.sources, raydl.transforms):
        assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []
