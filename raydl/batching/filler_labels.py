"""Keeps fillers out of a language model's loss, which knows nothing of `batch.valid`."""

import numpy as np

from raydl.core.columns import Columns

IGNORED = -100  # As a label.


def are_packed(batch: Columns) -> bool:
    return isinstance(batch.fields, dict) and "segment_ids" in batch.fields


def without_labels_of_fillers(batch: Columns, valid: np.ndarray) -> Columns:
    """Makes -100 of the fillers' `labels`, if a collated batch has one for each token."""
    if valid.all() or not has_token_labels(batch.fields):
        return batch
    labels = batch.fields["labels"]
    if len(labels) != len(valid):
        return batch
    masked = labels.copy()
    masked[~valid] = IGNORED
    return Columns(batch.fields | {"labels": masked}, len(batch))


def has_token_labels(fields: object) -> bool:
    if not isinstance(fields, dict):
        return False
    tokens = fields.get("input_ids")
    labels = fields.get("labels")
    if not (isinstance(tokens, np.ndarray) and isinstance(labels, np.ndarray)):
        return False
    return labels.ndim == 2 and labels.shape == tokens.shape and labels.dtype.kind == "i"
