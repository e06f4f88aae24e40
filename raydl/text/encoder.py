"""An encoder turns texts into token IDs, and stretches of their characters into tokens."""

from __future__ import annotations

import array
import bisect
import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from raydl.core.columns import Jagged
from raydl.errors import ArgumentError, DataError, describe
from raydl.text.token_widths import TokenWidths

# Its tokens show how a tokenizer normalizes and splits, in a way that no library version changes.
_VARIED_TEXT = (
    "It's  THE Café cafe\u0301, \ufb01ne:\n\n\t1234567.89 camelCase_x(); 你好 Мир 🙂 \r\n"
)


class Span(NamedTuple):
    """A stretch of characters or of tokens. It does not include `end`."""

    start: int
    end: int


class Encoder(ABC):
    """Holds its own copy of a tokenizer. It never truncates or pads.

    Attributes:
        fingerprint: A digest of what decides the tokens.
        added_tokens: The texts of the tokens that are never split, such as the special ones.
        before: The IDs that the tokenizer puts before a text of its own accord, such as BOS.
        after: Those that it puts after it.
    """

    fingerprint: str
    added_tokens: tuple[str, ...] = ()
    before: Sequence[int] = ()
    after: Sequence[int] = ()

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """Returns the IDs of each text, without `before` and `after`."""

    def encode_with_spans(
        self, texts: list[str], spans: Sequence[Sequence[Span]]
    ) -> tuple[list[list[int]], list[list[Span]]]:
        """Also returns, for each span of characters, the tokens that overlap it."""
        raise NotImplementedError

    def enclose(self, ids: list[int]) -> int:
        """Adds `before` and `after` in place, unless the text had them. Returns the shift."""
        before = list(self.before)
        after = list(self.after)
        if after and ids[-len(after) :] != after:
            ids += after
        if ids[: len(before)] == before:
            return 0
        ids[:0] = before
        return len(before)

    def _learn_enclosure(self, bare: list[int], enclosed: list[int]) -> None:
        for start in range(len(enclosed) - len(bare) + 1):
            if enclosed[start : start + len(bare)] == bare:
                self.before = enclosed[:start]
                self.after = enclosed[start + len(bare) :]
                return
        raise ArgumentError("The tokenizer changes a text's own tokens when it adds special ones.")


class FastEncoder(Encoder):
    """Runs a `tokenizers.Tokenizer`. It travels as JSON, and a reader parses that on first use."""

    def __init__(self, tokenizer: Any, splits_special_tokens: bool) -> None:
        try:
            self._json = tokenizer.to_str()
        except Exception as error:  # The library has no class of its own.
            raise ArgumentError(f"The tokenizer cannot be sent to readers: {error}") from None
        self._splits_special_tokens = splits_special_tokens
        stored = json.loads(self._json)
        model = stored["model"]
        if model.get("dropout"):
            raise ArgumentError(
                "The tokenizer has BPE dropout, whose draws cannot be seeded, so a run could not "
                "resume. Set tokenizer.model.dropout = None."
            )
        self.added_tokens = tuple(token["content"] for token in stored["added_tokens"])
        self._widths = TokenWidths.of(stored)

        own = self._tokenizer
        known_token = own.id_to_token(own.get_vocab_size() - 1) or ""
        bare = own.encode(known_token, add_special_tokens=False).ids
        self._learn_enclosure(bare, own.encode(known_token).ids)
        merges = [
            each if isinstance(each, str) else " ".join(each) for each in model.get("merges", ())
        ]
        scores = model["vocab"] if model["type"] == "Unigram" else None
        self.fingerprint = digest_of(
            [own.get_vocab(), merges, scores, splits_special_tokens, self._varied_tokens()]
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = self._splits_special_tokens
        return tokenizer

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in _encodings(self._tokenizer.encode_batch_fast, texts)]

    def encode_with_spans(
        self, texts: list[str], spans: Sequence[Sequence[Span]]
    ) -> tuple[list[list[int]], list[list[Span]]]:
        if self._widths is None:
            return self._encode_with_offsets(texts, spans)
        documents = self.encode(texts)
        token_spans = []
        for text, ids, own in zip(texts, documents, spans, strict=True):
            found = self._widths.tokens_over(text, ids, own)
            if found is None:
                token_spans += self._encode_with_offsets([text], [own])[1]
            else:
                token_spans.append(list(map(Span._make, found)))
        return documents, token_spans

    def _encode_with_offsets(
        self, texts: list[str], spans: Sequence[Sequence[Span]]
    ) -> tuple[list[list[int]], list[list[Span]]]:
        encodings = _encodings(self._tokenizer.encode_batch, texts)
        token_spans = [
            [_tokens_over(span, encoding) for span in own]
            for encoding, own in zip(encodings, spans, strict=True)
        ]
        return [each.ids for each in encodings], token_spans

    def _varied_tokens(self) -> list[list[int]]:
        try:
            ids = self._tokenizer.encode(_VARIED_TEXT, add_special_tokens=False).ids
        except Exception:  # A closed vocabulary may have no token for unknown words.
            ids = []
        return [list(self.before), ids, list(self.after)]


class PythonEncoder(Encoder):
    """Calls a Transformers tokenizer that has no `tokenizers` back end, and so gives no offsets."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        (bare,) = self.encode([_VARIED_TEXT])
        enclosed = self._tokenizer(_VARIED_TEXT, verbose=False)["input_ids"]
        self._learn_enclosure(bare, enclosed)
        self.fingerprint = digest_of([tokenizer.get_vocab(), enclosed])

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def as_column(rows: Sequence[list[int]]) -> Jagged:
    """Joins lists of IDs into one int64 column."""
    values = array.array("q")  # It converts twice as fast as NumPy.
    for ids in rows:
        values.fromlist(ids)
    return Jagged.of(np.frombuffer(values, np.int64), list(map(len, rows)))


def digest_of(parts: Iterable[object]) -> str:
    """Returns a short digest of JSON values. The order of keys does not count."""
    return xxhash.xxh3_64_hexdigest(json.dumps(list(parts), sort_keys=True).encode())


def _encodings(encode_batch: Any, texts: list[str]) -> list[Any]:
    try:
        return encode_batch(texts, add_special_tokens=False)
    except MemoryError:
        raise
    except Exception as error:
        cause = _why_not_unicode(texts) or describe(error)
        raise DataError(f"the tokenizer refuses its text: {cause}") from None


def _why_not_unicode(texts: list[str]) -> str | None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        return f"it holds {error.object[error.start]!r}, half of a surrogate pair"
    return None


def _tokens_over(span: Span, encoding: Any) -> Span:
    """Searches, since making a Python list of all offsets takes a tenth of the tokenizer's time."""
    tokens = range(len(encoding))
    offsets = encoding.token_to_chars
    start = bisect.bisect_right(tokens, span.start, key=lambda token: offsets(token)[1])
    end = bisect.bisect_left(tokens, span.end, start, key=lambda token: offsets(token)[0])
    return Span(start, end)
