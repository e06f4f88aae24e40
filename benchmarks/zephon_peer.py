"""The language workloads in Zephon.

It runs inline in a `DataLoader` worker a core, which is faster than its own threads or processes.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from tokenizers import Tokenizer
from torch.utils.data import DataLoader

from benchmarks.chat_peers import chat_tokenizer
from benchmarks.harness import CORES
from benchmarks.language_peers import BATCH_SIZE, EOS, LENGTH, WEIGHTS

CHUNK = 4096  # Samples.


def text(folders: list[Path], tokenizer: Tokenizer) -> Iterator[Any]:
    tokens = _mix(folders, WEIGHTS).tokenize(
        chat_tokenizer(tokenizer),
        field="text",
        add_attention_mask=False,
        special_tokens="eos",
        eos_token_id=EOS,
        parallelism=CORES,
    )
    return _batches(tokens.pack_flat(LENGTH, algorithm="wrap"))


def tokenized(folders: list[Path]) -> Iterator[Any]:
    """It is spared the EOS after each document."""
    return _batches(_mix(folders, WEIGHTS, fetch=CHUNK).pack_flat(LENGTH, algorithm="wrap"))


def chats(folder: Path, tokenizer: Any) -> Iterator[Any]:
    tokens = _mix([folder], [1.0]).tokenize_chat(tokenizer, max_length=LENGTH, parallelism=CORES)
    rows = tokens.pack_flat(LENGTH, num_bins=32, pad_token_id=0)
    return _batches(rows, return_labels=True)


def _mix(folders: list[Path], weights: list[float], fetch: int = 512) -> Any:
    """With its default of 64 samples a `fetch`, it reads Parquet at a third of the speed."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    datasets = [Dataset.from_path(folder.name, str(folder)) for folder in folders]
    shares = {folder.name: weight for folder, weight in zip(folders, weights, strict=True)}
    work = StaticMixtureWorkSource(datasets, shares, chunk_size=CHUNK, exhausted_policy="repeat")
    return Pipeline(work).fetch(max_batch=fetch)


def _batches(rows: Any, **options: Any) -> Iterator[Any]:
    def as_arrays(batch: Any) -> dict[str, np.ndarray]:
        return batch.to_training(dtype=np.int64, exclude_fields=("ids", "texts"), **options)

    with mock.patch.dict(os.environ):  # It limits the threads of all that start later.
        batches = rows.batch(BATCH_SIZE).options(runner="inline", canonical_replicas=CORES)
        dataset = batches.to_torch_dataset(stateful=False)
        yield from DataLoader(dataset, None, num_workers=CORES, collate_fn=as_arrays)
