"""Repositories on the Hugging Face Hub, each at the commit that it had when it was first seen.

The Hub limits requests, also those for downloads. A commit never changes, so a folder is listed
once and no file is checked again. Ranges of a large file go straight to the CDN that holds it.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from urllib3.response import BaseHTTPResponse

from raydl.errors import ArgumentError, MissingExtraError, PathError, StorageError
from raydl.redaction import redact
from raydl.storage import dataset_card
from raydl.storage.dataset_card import Subset
from raydl.storage.retries import TransientError, error_for_status, with_short_retry
from raydl.storage.stores import hub_paths
from raydl.storage.stores.base import Commit, Entry, Skip, Version, as_modified
from raydl.storage.stores.http import BaseHttpStore
from raydl.storage.stores.hub_paths import SCHEME, HubPath
from raydl.storage.threads import SharedAnswers

_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')
_MOST_REDIRECTS = 10
_LOG_IN = "If it is private or gated, get access, and run `hf auth login` or set HF_TOKEN."

Folder = dict[str, Entry]  # By name.
Retry = Callable[[Callable[[], Any], str], Any]


class _Revision(NamedTuple):
    commit: Commit
    configs: Any  # From the dataset's card.


class HubStore(BaseHttpStore):
    """An `HfFileSystem`, if there is one, gives only the endpoint and the token."""

    def __init__(self, filesystem: Any = None) -> None:
        super().__init__(SCHEME, seconds_between_stats=0)
        settings = _library().constants
        if settings.HF_HUB_OFFLINE:
            raise StorageError("HF_HUB_OFFLINE forbids reading from the Hugging Face Hub.")
        self._endpoint = getattr(filesystem, "endpoint", settings.ENDPOINT).rstrip("/")
        self._given_token = getattr(filesystem, "token", None)
        if self._given_token is None and settings.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            self._given_token = False
        self._builders_token: str | None = None
        self._builders_token = self._token()  # For readers on nodes where nobody has logged in.
        self._pinned: dict[str, _Revision] = {}  # By `HubPath.root`.
        self._revisions: SharedAnswers[_Revision] = SharedAnswers()
        self._folders: SharedAnswers[Folder] = SharedAnswers()
        self._trees: SharedAnswers[list[Entry]] = SharedAnswers()
        self._links: SharedAnswers[str] = SharedAnswers()

    def address(self, path: str) -> str:
        """It has no commit, so that cached files outlast a push that leaves them as they are."""
        place = self._parse(path)
        return f"{redact(self._endpoint)}/{place.repository}/{place.inside}"

    def pin(self, path: str) -> None:
        if place := hub_paths.parse(path):
            self._revision(place, with_short_retry)

    def require_fixed(self, path: str) -> None:
        place = hub_paths.parse(path)
        if place and place.may_move:
            commit = self._revision(place, with_short_retry).commit.id
            raise StorageError(  # It is no bad sample, which another could replace.
                f"{SCHEME}{path} names no commit, so after a push each reader could get another "
                f"file. Begin the path with {SCHEME}{place.repository}@{commit}, which is what "
                f"{place.revision!r} is now."
            )

    def commits(self) -> list[Commit]:
        return sorted({revision.commit for revision in self._pinned.values()})

    def subset_at(self, path: str) -> Subset | None:
        place = hub_paths.parse(path)
        if place is None or place.kind != "datasets" or "/" in place.inside:
            return None
        configs = self._revision(place, with_short_retry).configs
        if not place.inside:
            subsets = dataset_card.subsets_of(configs, place.root, SCHEME + place.root)
            return dataset_card.default_of(subsets, SCHEME + path) if subsets else None
        if re.search(r"[*?\[]", place.inside):
            return None
        for subset in dataset_card.subsets_of(configs, place.root, SCHEME + place.root):
            if subset.name == place.inside and (subset.lies_in(path) or not self.stat(path)):
                return subset
        return None

    def stat(self, path: str) -> Entry | None:
        return self._entry(path, with_short_retry)

    def stat_once(self, path: str) -> Entry | None:
        return self._entry(path, _once)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        if hub_paths.parse(root) is None:  # An owner's other repositories are no part of the data.
            return
        if deep:
            entries = self._trees.get(root, partial(self._list_tree, root))
        else:
            entries = list(self._folder(root, with_short_retry).values())
        for entry in entries:
            relative = entry.path[len(root) + 1 :]
            if not any(map(skip, relative.split("/"))):
                yield entry._replace(path=relative)

    def version(self, file: Entry, in_parts: bool) -> Version:
        if file.size is not None and file.modified:
            return (file.size, file.modified)
        return super().version(file, in_parts=False)

    def with_version(self, file: Entry) -> Entry:
        return file if file.size is not None and file.modified else self._stat_file(file.path)

    def _check_now_and_then(self, file: Entry) -> None:
        """The files of a commit never change."""

    def _check_version(self, file: Entry, found: int) -> None:
        """A CDN has ETags of its own."""

    # Listings

    def _parse(self, path: str) -> HubPath:
        if place := hub_paths.parse(path):
            return place
        raise FileNotFoundError(path)

    def _revision(self, place: HubPath, retry: Retry) -> _Revision:
        if place.root not in self._pinned:
            ask = partial(retry, partial(self._ask_for_revision, place), SCHEME + place.root)
            self._pinned.setdefault(place.root, self._revisions.get(place.root, ask))
        return self._pinned[place.root]

    def _ask_for_revision(self, place: HubPath) -> _Revision:
        revision = quote(place.revision, safe="")
        url = f"{self._api(place)}/revision/{revision}?expand=sha&expand=cardData"
        try:
            info, _ = self._json(url, place.root)
        except (FileNotFoundError, PermissionError) as error:
            # Without a token, the Hub gives a private and a missing repository the same answer.
            missing = "repository or revision" if "@" in place.root else "repository"
            kind = PathError if isinstance(error, FileNotFoundError) else StorageError
            raise kind(
                f"Cannot read {SCHEME}{place.root}: the Hub shows no such {missing} ({error}). "
                f"{_LOG_IN}"
            ) from None
        configs = (info.get("cardData") or {}).get("configs")
        return _Revision(Commit(SCHEME + place.repository, info["sha"]), configs)

    def _entry(self, path: str, retry: Retry) -> Entry | None:
        place = hub_paths.parse(path)
        if place is None:
            return None
        if not place.inside:
            self._revision(place, retry)
            return Entry(path, None)
        folder, name = posixpath.split(path)
        return self._folder(folder, retry).get(name)

    def _folder(self, path: str, retry: Retry) -> Folder:
        def ask() -> Folder:
            entries = self._list(path, retry, deep=False)
            return {posixpath.basename(entry.path): entry for entry in entries}

        return self._folders.get(path, ask)

    def _list_tree(self, root: str) -> list[Entry]:
        entries = self._list(root, with_short_retry, deep=True)
        folders: dict[str, Folder] = defaultdict(dict)
        for entry in entries:
            folder, name = posixpath.split(entry.path)
            folders[folder][name] = entry
        for path, folder_entries in folders.items():
            self._folders.put(path, folder_entries)
        return entries

    def _list(self, path: str, retry: Retry, deep: bool) -> list[Entry]:
        """A folder that does not exist is empty."""
        place = self._parse(path)
        commit = self._revision(place, retry).commit.id
        folder = f"{self._api(place)}/tree/{commit}/{quote(place.inside, safe='')}".rstrip("/")
        url: str | None = f"{folder}?recursive={str(deep).lower()}&expand=false"
        entries: list[Entry] = []

        def ask_for_page() -> tuple[Any, str | None]:
            try:
                return self._json(str(url), path)
            except FileNotFoundError:
                if entries:
                    raise TransientError("a page of the listing is missing") from None
                return [], None
            except PermissionError as error:
                raise StorageError(f"Cannot read {SCHEME}{path}: {error}. {_LOG_IN}") from error

        while url:
            page, url = retry(ask_for_page, SCHEME + path)
            entries += [_as_entry(place.root, info) for info in page]
        return [entry for entry in entries if entry.path.startswith(f"{path}/")]

    def _api(self, place: HubPath) -> str:
        return f"{self._endpoint}/api/{place.kind}/{place.name}"

    def _json(self, url: str, path: str) -> tuple[Any, str | None]:
        """Returns an answer of the API, and the URL of its next page."""
        with self._plain_errors(path):
            response = self._send("GET", url, self._login_for(url))
            body = response.read()
        if response.status != 200:
            raise error_for_status(response.status, response.headers)
        try:
            answer = json.loads(body)
        except ValueError:
            raise TransientError("the Hub's answer is not JSON") from None
        next_page = _NEXT_PAGE.search(response.headers.get("Link", ""))
        return answer, urljoin(url, next_page[1]) if next_page else None

    # Downloads

    def _respond(self, path: str, headers: dict[str, str]) -> BaseHTTPResponse:
        place = self._parse(path)
        commit = self._revision(place, _once).commit.id
        url = f"{self._endpoint}/{place.repository}/resolve/{commit}/{quote(place.inside)}"
        if "Range" in headers:
            link = self._links.get(path, partial(self._link_behind, url))
            response = self._send("GET", link, headers | self._login_for(link))
            if not 400 <= response.status < 416:
                return response
            response.drain_conn()
            self._links.drop(path, link)  # Its signature has expired.
        response = self._send("GET", url, headers | self._login_for(url))
        if response.status in (401, 403):
            response.drain_conn()
            refusal = error_for_status(response.status, response.headers)
            raise StorageError(f"Cannot read {SCHEME}{path}: {refusal}. {_LOG_IN}") from refusal
        return response

    def _link_behind(self, url: str) -> str:
        """Returns where the Hub sends a download. Without a range, the link is good for any."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send("HEAD", url, self._login_for(url), follow_redirects=False)
            response.drain_conn()
            if response.status == 429 or response.status >= 500:
                raise error_for_status(response.status, response.headers)
            if not (location := response.get_redirect_location()):
                break
            url = urljoin(url, location)
            if not self._is_of_the_hub(url):
                break
        return url

    # Tokens

    def _is_of_the_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._endpoint)[:2]

    def _login_for(self, url: str) -> dict[str, str]:
        token = self._token() if self._is_of_the_hub(url) else None
        return {"authorization": f"Bearer {token}"} if token else {}

    def _token(self) -> str | None:
        """It is looked up each time, since the library renews tokens that expire."""
        if self._given_token is False:
            return None
        token = self._given_token
        if not isinstance(token, str):
            token = _library().get_token() or self._builders_token or ""
        token = token.strip()
        if not re.fullmatch(r"[!-~]*", token):  # The HTTP client's own error would quote it.
            raise ArgumentError("The Hugging Face token has a character that no token has.")
        return token


def _library() -> ModuleType:
    try:
        import huggingface_hub
        import huggingface_hub.constants
    except ImportError:
        raise MissingExtraError(
            f"Reading {SCHEME} needs the extra raydl[hub]. Run: pip install huggingface_hub"
        ) from None
    return huggingface_hub


def _once(attempt: Callable[[], Any], name: str) -> Any:
    return attempt()


def _as_entry(root: str, info: dict[str, Any]) -> Entry:
    path = f"{root}/{info['path']}"
    if info["type"] != "file":
        return Entry(path, None)
    return Entry(path, info["size"], as_modified(info["oid"], None))
