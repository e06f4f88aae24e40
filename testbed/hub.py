"""A stand-in for the Hugging Face Hub on 127.0.0.1, with one dataset and a CDN for large files."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from testbed import http

NAME = "owner/name"
URI = f"hf://datasets/{NAME}"
_API = re.compile(rf"/api/datasets/{NAME}(?:/(revision|tree)/([^/]+)/?(.*))?")
_DOWNLOAD = re.compile(rf"/datasets/{NAME}/resolve/([^/]+)/(.*)")
_LARGEST_IN_GIT = 10_000


class Hub(http.Server):
    """Each commit is a folder in `root`. Its attributes can be changed while it runs."""

    def __init__(self, root: Path) -> None:
        root.mkdir(exist_ok=True)
        super().__init__(root)
        self.RequestHandlerClass = _Handler
        self.cdn = http.Server(root)  # It refuses a request that has a token.
        self.cdn.signature = "first"
        self.endpoint = self.url("").rstrip("/")
        self.token: str | None = None
        self.is_gated = False  # Then only downloads need the token.
        self.page_size = 1000
        self.branches: dict[str, str] = {}
        self.cards: dict[str, Any] = {}  # By commit.
        self.api_calls: list[str] = []
        self.downloads: list[str] = []

    def push(self, files: dict[str, bytes], card: Any = None, branch: str = "main") -> str:
        """Adds or replaces files, and returns the new commit."""
        commit = hashlib.sha1(str(len(self.cards)).encode()).hexdigest()
        (self.root / commit).mkdir()
        if parent := self.branches.get(branch):
            shutil.copytree(self.root / parent, self.root / commit, dirs_exist_ok=True)
        for name, data in files.items():
            (self.root / commit / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / commit / name).write_bytes(data)
        self.cards[commit] = card
        self.branches[branch] = commit
        return commit

    def server_close(self) -> None:
        self.cdn.server_close()
        super().server_close()


class _Handler(http.Handler):
    server: Hub

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        hub = self.server
        url = urlsplit(self.path)
        api = _API.fullmatch(url.path)
        download = _DOWNLOAD.fullmatch(url.path)
        (hub.downloads if download else hub.api_calls).append(self.path)
        fault = hub.faults.popleft() if hub.faults else None
        is_allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if isinstance(fault, int):
            return self._answer(fault, hub.fault_headers)
        if not (api or download) or not (is_allowed or (api and hub.is_gated)):
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})

        revision = unquote((api[2] or "main") if api else download[1])
        commit = hub.branches.get(revision, revision)
        if commit not in hub.cards:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if api and api[1] != "tree":
            return self._json({"id": NAME, "sha": commit, "cardData": hub.cards[commit]})
        path = hub.root / commit / unquote(api[3] if api else download[2])
        if not (path.is_dir() if api else path.is_file()):
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if api:
            return self._tree(hub.root / commit, path, parse_qs(url.query))
        if path.stat().st_size > _LARGEST_IN_GIT:
            link = f"{quote(str(path.relative_to(hub.root)))}?Signature={hub.cdn.signature}"
            return self._answer(302, {"Location": hub.cdn.url(link)})
        if self.command == "HEAD":
            return self._answer(200)
        self._send_file(path, is_cut=False)

    def _tree(self, root: Path, folder: Path, query: dict[str, list[str]]) -> None:
        is_deep = query.get("recursive", [""])[0].lower() == "true"
        paths = sorted(folder.glob("**/*" if is_deep else "*"))
        start = int(query.get("cursor", ["0"])[0])
        stop = start + self.server.page_size
        headers = {}
        if stop < len(paths):
            more = f"{urlsplit(self.path).path}?recursive={is_deep}&cursor={stop}"
            headers["Link"] = f'<{self.server.endpoint}{more}>; rel="next"'
        self._json([_described(root, path) for path in paths[start:stop]], headers)

    def _json(self, value: object, headers: dict[str, str] | None = None) -> None:
        self._answer(200, headers, json.dumps(value).encode())


def _described(root: Path, path: Path) -> dict[str, Any]:
    data = path.read_bytes() if path.is_file() else b""
    info: dict[str, Any] = {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(root)),
        "size": len(data),
        "oid": hashlib.sha1(data).hexdigest(),
    }
    if len(data) > _LARGEST_IN_GIT:
        digest = hashlib.sha256(data).hexdigest()
        info["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
    return info
