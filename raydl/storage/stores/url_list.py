"""Tells one bad URL in a list from an outage, by asking whether other URLs can be read.

Lists from the web always have links that are forbidden, or whose host is gone. Those are bad
samples. The same errors from all URLs mean that the network is down or the signatures have expired.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from raydl.errors import FileChangedError, MissingFileError, StorageError, describe
from raydl.storage.retries import TransientError
from raydl.storage.stores.base import Store
from raydl.storage.threads import in_parallel

T = TypeVar("T")
SAMPLE_SIZE = 64  # The first so many URLs stand for the list.
_MOST_ASKED = 16
_GOOD_URLS_KEPT = 256
# How long a host may fail while others answer: any host, and one that has shown that it is there.
_SECONDS_FOR_A_STRANGER = 2.0
_SECONDS_FOR_A_KNOWN_HOST = 30.0
_MOST_DEAD_HOSTS = 1 << 16


class _Url(NamedTuple):
    store: Store
    name: str

    @property
    def host(self) -> str:
        return self.store.scheme + self.name.partition("/")[0]


class _Success(NamedTuple):
    url: _Url
    started: float


class UrlList:
    """What one process has seen of a source's URLs."""

    def __init__(self) -> None:
        self._sample: list[_Url] = []
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {"_sample": self._sample}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._successes: deque[_Success] = deque(maxlen=_GOOD_URLS_KEPT)
        self._dead_hosts: set[str] = set()
        self._asking = threading.Lock()
        self._asked_in_vain: dict[_Url, tuple[float, Exception]] = {}  # With when that ended.

    def add(self, store: Store, name: str) -> None:
        if len(self._sample) < SAMPLE_SIZE and _Url(store, name) not in self._sample:
            self._sample.append(_Url(store, name))

    def judging(
        self, attempt: Callable[[], T], store: Store, name: str, seconds: float
    ) -> Callable[[], T]:
        """Wraps an attempt that will be repeated for `seconds`.

        The result raises `MissingFileError` once it is clear that the fault is the URL's own.
        """
        url = _Url(store, name)
        failing_alone_since = None

        def judged_attempt() -> T:
            nonlocal failing_alone_since
            started = time.monotonic()
            try:
                return self._noting_success(attempt, url)
            except (PermissionError, StorageError) as error:
                self._judge_refusal(url, error, started)
                raise
            except TransientError as error:
                if self._is_main_host(url) or not self._others_answer(url, started):
                    failing_alone_since = None
                    raise
                failing_alone_since = failing_alone_since or time.monotonic()
                waited = time.monotonic() - failing_alone_since
                if waited + error.pause < min(self._seconds_for(url, error), seconds / 2):
                    raise
                if error.pause:
                    raise _bad_url(url, error) from None
            try:  # An outage may have ended between the attempt and the answer of the others.
                return self._noting_success(attempt, url)
            except TransientError as error:
                if not self._others_answer(url, time.monotonic()):
                    raise
                if len(self._dead_hosts) < _MOST_DEAD_HOSTS:
                    self._dead_hosts.add(url.host)
                raise _bad_url(url, error) from None

        return judged_attempt

    def _noting_success(self, attempt: Callable[[], T], url: _Url) -> T:
        started = time.monotonic()
        result = attempt()
        if result is not None:
            self._successes.append(_Success(url, started))
            self._dead_hosts.discard(url.host)
        return result

    def _judge_refusal(self, url: _Url, error: Exception, since: float) -> None:
        """Returns if the others are refused too. Only its own URLs can speak for the main host."""
        if isinstance(error, MissingFileError | FileChangedError):
            return
        is_main = self._is_main_host(url)
        faults = self._faults_of_others(
            lambda other: other != url and (other.host == url.host or not is_main), since
        )
        if faults is None:
            raise _bad_url(url, error) from None
        if faults and all(isinstance(fault, TransientError) for fault in faults):
            raise TransientError(f"{describe(error)}, and no other URL answers") from None

    def _others_answer(self, url: _Url, since: float) -> bool:
        return self._faults_of_others(lambda other: other.host != url.host, since) is None

    def _faults_of_others(
        self, may_speak: Callable[[_Url], bool], since: float
    ) -> list[Exception] | None:
        """Returns `None` if one such URL could be read after `since`, and else why none could."""
        with self._asking:  # Threads that fail together share the answers.
            good = [each for each in reversed(self._successes.copy()) if may_speak(each.url)]
            if any(each.started >= since for each in good):
                return None
            latest = [each.url for each in good[: _MOST_ASKED // 2]]
            others = list(dict.fromkeys([*latest, *filter(may_speak, self._sample)]))
            self._asked_in_vain = {
                url: found for url, found in self._asked_in_vain.items() if found[0] >= since
            }
            faults = []
            for group in (others[:1], others[1:_MOST_ASKED]):  # Mostly, one request settles it.
                found = in_parallel(self._fault_of, group)
                if None in found:
                    return None
                faults += [fault for fault in found if fault]
            return faults

    def _fault_of(self, url: _Url) -> Exception | None:
        if url not in self._asked_in_vain:
            try:
                if self._noting_success(lambda: url.store.stat_once(url.name), url):
                    return None
                fault: Exception = FileNotFoundError(url.name)
            except OSError as error:
                fault = error
            self._asked_in_vain[url] = (time.monotonic(), fault)
        return self._asked_in_vain[url][1]

    def _is_main_host(self, url: _Url) -> bool:
        """Whether it has half of the list. If that host is down, the data is."""
        count = sum(other.host == url.host for other in self._sample)
        return count > 1 and 2 * count >= len(self._sample)

    def _seconds_for(self, url: _Url, error: TransientError) -> float:
        if url.host in self._dead_hosts and not error.pause:
            return 0
        has_answered = any(each.url.host == url.host for each in self._successes.copy())
        if has_answered or error.pause:
            return _SECONDS_FOR_A_KNOWN_HOST
        return _SECONDS_FOR_A_STRANGER


def _bad_url(url: _Url, error: Exception) -> MissingFileError:
    name = url.store.scheme + url.name
    reason = describe(error).removeprefix(f"Cannot read {name}: ")
    return MissingFileError(f"Cannot read {name}, though other URLs can be read: {reason}")
