"""Takes apart paths on the Hugging Face Hub, such as `hf://datasets/owner/name@revision/file`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from raydl.errors import ArgumentError

SCHEME = "hf://"
# Only the Hub's own references may have a slash that is not escaped.
_PATH = re.compile(
    r"(?:(?P<kind>datasets|spaces|models)/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert/[\w.-]+|pr/\d+)|[^/]+))?(?:/(?P<inside>.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_KINDS = ("datasets", "spaces", "models")


class HubPath(NamedTuple):
    kind: str
    name: str  # With its owner.
    revision: str
    root: str  # The path up to `inside`, as it was written.
    inside: str

    @property
    def repository(self) -> str:
        """The repository as URIs and download URLs have it."""
        return self.name if self.kind == "models" else f"{self.kind}/{self.name}"

    @property
    def may_move(self) -> bool:
        """Whether a push can change its file. Even a tag can be set again."""
        return not _COMMIT.fullmatch(self.revision)


def parse(path: str) -> HubPath | None:
    """Returns `None` for a path that lies in no repository."""
    match = _PATH.fullmatch(path)
    if match is None or (not match["kind"] and path.partition("/")[0] in _KINDS):
        return None
    inside = match["inside"] or ""
    return HubPath(
        kind=match["kind"] or "models",
        name=match["name"],
        revision=unquote(match["revision"] or "main"),
        root=path.removesuffix(inside).rstrip("/"),
        inside=inside,
    )


def is_on_the_hub(path: str, filesystem: object, root: str) -> bool:
    """Whether it lies in a repository. Buckets have no commits, so they are left to fsspec."""
    if filesystem is None:
        is_hub = path.startswith(SCHEME)
    else:
        kind = type(filesystem)
        is_hub = kind.__name__ == "HfFileSystem" and kind.__module__.startswith("huggingface_hub")
    return is_hub and not _whole(path, root).startswith("buckets/")


def normalized(path: str, root: str) -> str:
    """Returns the path without its scheme, and with a revision that looks like no folder."""
    whole = "/".join(part for part in _whole(path, root).split("/") if part not in ("", "."))
    parsed = parse(whole)
    if parsed is None and "{" not in whole:  # Braces may yet give names of repositories.
        raise ArgumentError(
            f"{SCHEME}{whole} names no repository. Write it like {SCHEME}datasets/owner/name."
        )
    if parsed is None:
        return whole
    repository, at, revision = parsed.root.partition("@")
    return f"{repository}{at}{quote(revision, safe='%{},')}/{parsed.inside}".rstrip("/")


def _whole(path: str, root: str) -> str:
    if path.startswith(SCHEME):
        return path.removeprefix(SCHEME)
    return root + path.lstrip("/")
