"""The collator for padding-free attention in Transformers' causal models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raydl.batching import image_inputs
from raydl.batching.arrays import as_arrays, as_jagged
from raydl.batching.filler_labels import IGNORED
from raydl.batching.mismatch import Mismatch
from raydl.collate.base import SampleCollator
from raydl.core import arguments
from raydl.core.columns import Columns, Jagged, PerSample, field_names, rows_of
from raydl.core.tree import Tree
from raydl.errors import ArgumentError

_PADDING_MARKS = ("segment_ids", "attention_mask")  # They are 0 at padding.
_LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # They are 0 outside the loss.
_MODEL_INPUTS = ("token_type_ids", "mm_token_type_ids")


class Flattened(SampleCollator):
    """Joins documents or packed rows into one row, in which no document attends to another.

    The batch holds the keyword arguments of a Transformers causal model, and no other fields:

    - `input_ids`, `labels` and `position_ids`, of shape (1, tokens). Samples without `labels`
      train on all tokens. A label is -100 at each document's first token, and where a sample's
      `loss_mask`, `completion_mask` or `assistant_masks` is 0.
    - `use_cache=False`, without which eager and SDPA attention overlook the documents' bounds.
    - `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`, for FlashAttention.
    - In the place of those four, if the batch has images, `pixel_values` and `image_grid_thw` of
      `T.ProcessImages`. For a model with M-RoPE, `position_ids` have the shape (4, 1, tokens).

    Padding and fillers are left out. A batch of only fillers has one of them, without any label.

    Args:
        keep: Further fields with a value for each token. `token_type_ids` is always kept.
        seq_idx: Whether to add each token's document number, which state-space layers need.

    Example:
        documents = [{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}]
        batch = collate.Flattened()(documents)
        assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2]]
    """

    def __init__(self, keep: Sequence[str] = (), seq_idx: bool = False) -> None:
        self.keep = arguments.names("keep", keep)
        self.seq_idx = arguments.flag("seq_idx", seq_idx)

    def _join(self, samples: Columns, valid: np.ndarray) -> dict[str, Tree]:
        inputs, bounds = self._flatten(samples, valid)
        inputs["use_cache"] = False
        if "pixel_values" in inputs:  # The vision tower would take the text's lengths for its own.
            return inputs
        longest = int(np.diff(bounds).max())
        return {
            **inputs,
            "cu_seq_lens_q": bounds.astype(np.int32),
            "cu_seq_lens_k": bounds.astype(np.int32),
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def _flatten(self, samples: Columns, valid: np.ndarray) -> tuple[dict[str, Tree], np.ndarray]:
        """Returns the tokens' fields and the images, and the documents' bounds."""
        tokens = _Tokens(samples)
        is_delivered = valid.copy()
        is_delivered[0] |= not valid.any()  # The other ranks wait for this one's gradients.
        places = tokens.places_of(is_delivered)
        bounds = tokens.document_bounds(places)
        starts = bounds[:-1]
        lengths = np.diff(bounds)

        labels = tokens.labels()[places]
        labels[starts] = IGNORED
        if not valid.any():
            labels[:] = IGNORED
        if tokens.has("position_ids"):
            positions = tokens.integers("position_ids")[places]
        else:
            positions = np.arange(len(places)) - np.repeat(starts, lengths)
        per_token = {
            "input_ids": tokens.integers("input_ids")[places],
            "labels": labels,
            "position_ids": positions,
        }
        for name in filter(tokens.has, _MODEL_INPUTS):
            per_token[name] = tokens.integers(name)[places]
        for name in self.keep:
            per_token.setdefault(name, tokens.values(name)[places])
        if self.seq_idx:
            per_token["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

        images = image_inputs.joined(samples, is_delivered)
        inputs = {name: values[None] for name, values in per_token.items()}
        if tokens.has(image_inputs.GRIDS):
            is_image = per_token[image_inputs.TOKEN_TYPES] == 1
            grids = images.get(image_inputs.GRIDS)
            inputs["position_ids"] = image_inputs.rope_positions(positions, is_image, grids)[
                :, None
            ]

        return inputs | images, bounds


class _Tokens:
    """Gives each field of the samples as one array, with a value for each of all their tokens."""

    def __init__(self, samples: Columns) -> None:
        self._samples = samples
        self._names = field_names(samples)
        self._ids = self._sequences("input_ids")

    def has(self, name: str) -> bool:
        return name in self._names

    def values(self, name: str) -> np.ndarray:
        sequences = self._ids if name == "input_ids" else self._sequences(name)
        found = sequences.lengths
        expected = self._ids.lengths
        if (found != expected).any():
            item = int((found != expected).argmax())
            raise Mismatch(
                item, f"has {expected[item]} tokens, but {found[item]} values in {name!r}."
            )
        return sequences.values

    def integers(self, name: str) -> np.ndarray:
        values = self.values(name)
        if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
            raise Mismatch(0, f"must have an integer for each token in {name!r}.")
        return values.astype(np.int64, copy=False)

    def labels(self) -> np.ndarray:
        labels = self.integers("labels" if self.has("labels") else "input_ids")
        for name in filter(self.has, _LOSS_MASKS):
            labels = np.where(self.values(name), labels, IGNORED)
        return labels

    def places_of(self, is_delivered: np.ndarray) -> np.ndarray:
        """Returns where the tokens of these samples lie, without their padding."""
        is_kept = np.repeat(is_delivered, self._ids.lengths)
        for name in filter(self.has, _PADDING_MARKS):
            is_kept &= self.values(name) != 0
        if not is_kept.any() and self.has("segment_ids"):  # Its documents are all excluded.
            start = self._ids.offsets[is_delivered.argmax()]
            is_kept[start : start + 1] = True
        if not is_kept.any():
            raise Mismatch(int(is_delivered.argmax()), "has no token, and nor has its batch.")
        return np.flatnonzero(is_kept)

    def document_bounds(self, places: np.ndarray) -> np.ndarray:
        """Returns where each document starts among the `places`, and then their number."""
        sample_numbers = np.searchsorted(self._ids.offsets, places, side="right")
        is_start = np.diff(sample_numbers, prepend=0) != 0
        if self.has("segment_ids"):
            is_start |= np.diff(self.integers("segment_ids")[places], prepend=0) != 0
        if self.has("position_ids"):
            is_start |= self.integers("position_ids")[places] == 0
        return np.append(np.flatnonzero(is_start), len(places))

    def _sequences(self, name: str) -> Jagged:
        if not self.has(name):
            found = arguments.listed(self._names) or "no named ones"
            raise ArgumentError(
                f"Flattened needs the field {name!r}, but the samples have {found}. Tokenize them "
                "with T.Tokenize or T.Chat, or use T.Rename."
            )
        fields = self._samples.fields
        if isinstance(fields, PerSample):
            column = PerSample([row.get(name) for row in fields.values])
        else:
            column = fields[name]
        if isinstance(column, Jagged):
            return column
        if isinstance(column, np.ndarray) and column.ndim == 2:
            return Jagged.of(column.reshape(-1), np.full(len(column), column.shape[1]))
        rows: list[Any] = rows_of(column, len(self._samples))
        try:
            return as_jagged(as_arrays(rows))
        except Mismatch as error:
            raise Mismatch(error.item, f"has no value for each token in {name!r}.") from None
