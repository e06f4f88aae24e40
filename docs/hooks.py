"""Lets MkDocs build the site from pages and docstrings that are written to be read as they are."""

import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

REPOSITORY = Path(__file__).parent.parent
_LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)")
_LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml", "": "docker"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that a page links to."""
    texts = [page.content_string for page in files.documentation_pages()]
    for path in sorted({path for text in texts for path in _LINK_OUT_OF_DOCS.findall(text)}):
        if (REPOSITORY / path).is_file():  # MkDocs reports the other links as broken.
            page = File.generated(
                config, _uri(path), content=_content(path), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(page)
    return files


def on_page_markdown(markdown: str, page: Any, **_: object) -> str:
    if page.file.generated_by:
        return markdown
    return _LINK_OUT_OF_DOCS.sub(lambda link: f"]({_uri(link[1])}", markdown)


def _uri(path: str) -> str:
    """A notebook is offered as a download, and any other file as a page."""
    return f"repository/{path}" + ("" if path.endswith(".ipynb") else ".md")


def _content(path: str) -> str:
    file = REPOSITORY / path
    text = file.read_text()
    if file.suffix == ".ipynb":
        return text
    if file.suffix == ".md":
        text = re.sub(r"\]\((\w+\.md)\)", r"](\1.md)", text)  # Its neighbours have pages too.
        return text.replace("](docs/", "](../")
    return f"# {path}\n\n````{_LANGUAGES.get(file.suffix, 'text')}\n{text}````\n"


class ExamplesAsCode(griffe.Extension):
    """Fences the "Example:" section that ends a docstring, which would otherwise be prose."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text, found, example = obj.docstring.value.partition("\nExample:\n")
            if found:
                code = textwrap.dedent(example)
                obj.docstring.value = f"{text}\n**Example:**\n\n```python\n{code}\n```"
