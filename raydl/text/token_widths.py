"""Finds a byte-level tokenizer's tokens in a text from their lengths.

Having the tokenizer track its offsets takes a quarter more time.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np


class TokenWidths:
    """Holds the number of bytes that each token stands for."""

    def __init__(self, stored: dict[str, Any]) -> None:
        widths = {number: len(token) for token, number in stored["model"]["vocab"].items()}
        widths |= {each["id"]: len(each["content"].encode()) for each in stored["added_tokens"]}
        self._widths = np.zeros(max(widths) + 1, np.int32)
        self._widths[list(widths)] = list(widths.values())
        self._composes = stored["normalizer"] is not None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> TokenWidths | None:
        """Given a tokenizer's JSON, returns `None` if it may add bytes to a text or change them."""
        model = stored["model"]
        if model["type"] != "BPE" or stored["normalizer"] not in (None, {"type": "NFC"}):
            return None
        if any(map(model.get, ("unk_token", "continuing_subword_prefix", "end_of_word_suffix"))):
            return None
        splitter = stored["pre_tokenizer"] or {"type": None}
        steps = splitter.get("pretokenizers", [splitter])
        others = [step for step in steps if step["type"] not in ("Split", "Digits", "Punctuation")]
        if [step["type"] for step in others] != ["ByteLevel"] or others[0]["add_prefix_space"]:
            return None
        return cls(stored)

    def tokens_over(
        self, text: str, ids: list[int], spans: Sequence[tuple[int, int]]
    ) -> list[tuple[int, int]] | None:
        """Returns the tokens that overlap each span, or `None` if they are not the whole text."""
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return None
        bounds = [bound for span in spans for bound in span]
        size = len(text)
        if not text.isascii():
            size = len(text.encode())
            bounds = [len(text[:bound].encode()) for bound in bounds]
        ends = self._widths.take(np.fromiter(ids, np.intp, len(ids))).cumsum()
        if not ids or ends[-1] != size:
            return None
        firsts = ends.searchsorted(bounds[::2], "right")
        stops = ends.searchsorted(bounds[1::2], "left") + 1
        return list(zip(firsts.tolist(), stops.tolist(), strict=True))
