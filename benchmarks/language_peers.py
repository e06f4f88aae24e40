"""Mixing and packing by Hugging Face `datasets` and by Grain, and windows of a memory map."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.harness import CORES

LENGTH, BATCH_SIZE, BUFFER, WEIGHTS, EOS = 2048, 32, 1024, [0.7, 0.3], 0
DOCUMENTS_A_CALL = 500

Batch = dict[str, np.ndarray]


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts)]


def pack(documents: Any) -> Batch:
    """raydl's three fields, by NumPy. The last, unfinished row is thrown away."""
    documents = pa.array(documents) if isinstance(documents, list) else documents
    ends = documents.offsets.to_numpy()[1:] - documents.offsets[0].as_py()
    tokens = np.insert(documents.flatten().to_numpy(), ends, EOS).astype(np.int64)
    tokens = tokens[: len(tokens) // LENGTH * LENGTH]
    ends = ends + np.arange(1, len(ends) + 1)
    starts = np.union1d(ends[ends < len(tokens)], np.arange(0, len(tokens), LENGTH))
    lengths = np.diff(starts, append=len(tokens))
    segments = np.repeat(np.arange(len(starts)), lengths).reshape(-1, LENGTH)
    return {
        "input_ids": tokens.reshape(-1, LENGTH),
        "position_ids": (np.arange(len(tokens)) - np.repeat(starts, lengths)).reshape(-1, LENGTH),
        "segment_ids": segments - segments[:, :1] + 1,
    }


def batches_of(packed: Iterator[Batch]) -> Iterator[Batch]:
    for rows in packed:
        for start in range(0, len(rows["input_ids"]), BATCH_SIZE):
            yield {name: values[start : start + BATCH_SIZE] for name, values in rows.items()}


class HuggingFace(torch.utils.data.IterableDataset):
    """`interleave_datasets` and `shuffle`, kept in Arrow, and then one call for many documents."""

    def __init__(self, folders: list[Path], tokenizer: Tokenizer | None) -> None:
        import datasets

        datasets.disable_progress_bars()
        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
        parts = []
        for folder in folders:
            files = sorted(map(str, folder.iterdir()))
            kind = "parquet" if files[0].endswith(".parquet") else "json"
            options = {"data_files": files * 50, "split": "train", "streaming": True}
            parts.append(datasets.load_dataset(kind, cache_dir=str(folder.parent), **options))
        mixed = datasets.interleave_datasets(parts, WEIGHTS, seed=0)
        self._rows = mixed.shuffle(seed=0, buffer_size=2 * BUFFER // CORES).with_format("arrow")
        self._tokenizer = tokenizer

    def __iter__(self) -> Iterator[Batch]:
        return batches_of(map(self._packed, self._rows.iter(DOCUMENTS_A_CALL)))

    def _packed(self, rows: pa.Table) -> Batch:
        if self._tokenizer:
            return pack(encode(self._tokenizer, rows["text"].to_pylist()))
        return pack(rows["input_ids"].combine_chunks())


def hugging_face(folders: list[Path], tokenizer: Tokenizer | None, workers: int) -> DataLoader:
    return DataLoader(HuggingFace(folders, tokenizer), None, num_workers=workers)


def grain_rows(
    folders: list[Path], tokenizer: Tokenizer | None, workers: int, own_packing: bool = False
) -> Iterator[Batch]:
    """Grain's mix and window shuffle, and then the same call, or else Grain's own packing."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    class File(grain.IterDataset):
        def __init__(self, path: Path) -> None:
            super().__init__()
            self._path = path

        def __iter__(self) -> Any:
            return Rows(_documents(self._path))

    class Rows(grain.DatasetIterator):
        def __init__(self, rows: Iterator[Any]) -> None:
            super().__init__()
            self._rows = rows

        def __next__(self) -> Any:
            return next(self._rows)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            pass

    def stream(folder: Path) -> Any:
        files = grain.MapDataset.source(sorted(folder.iterdir())).repeat().map(File)
        return grain.experimental.InterleaveIterDataset(files, cycle_length=1)

    def packed(documents: list[Any]) -> Batch:
        if tokenizer:
            return pack(encode(tokenizer, documents))
        offsets = np.cumsum([0, *map(len, documents)])
        return pack(pa.LargeListArray.from_arrays(offsets, np.concatenate(documents)))

    mixed = grain.IterDataset.mix(list(map(stream, folders)), WEIGHTS)
    window = 2 * BUFFER // max(workers, 1)
    rows = grain.experimental.WindowShuffleIterDataset(mixed, window_size=window, seed=0)
    if own_packing:
        rows = rows.map(lambda tokens: {"input_ids": np.append(tokens, EOS)})
        rows = grain.experimental.ConcatThenSplitIterDataset(
            rows, length_struct={"input_ids": LENGTH}
        ).batch(BATCH_SIZE)
    else:
        rows = rows.batch(DOCUMENTS_A_CALL, batch_fn=packed)
    if workers:
        rows = rows.mp_prefetch(grain.MultiprocessingOptions(workers))
    iterator = iter(rows)
    try:
        yield from batches_of(iterator)
    finally:
        iterator.close()


def _documents(path: Path) -> Iterator[Any]:
    if path.suffix != ".parquet":
        with pa.input_stream(path) as file:
            yield from (json.loads(line)["text"] for line in file.read().splitlines())
        return
    for rows in pq.ParquetFile(path).iter_batches(DOCUMENTS_A_CALL):
        yield from rows[0].to_numpy(zero_copy_only=False)


class Windows(torch.utils.data.Dataset):
    """As nanoGPT reads them. Given a list of indices, it gathers a whole batch."""

    def __init__(self, path: Path) -> None:
        tokens = np.memmap(path, np.uint16, "r")
        self._windows = np.asarray(tokens[: len(tokens) // LENGTH * LENGTH]).reshape(-1, LENGTH)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int | list[int]) -> dict[str, torch.Tensor]:
        return {"input_ids": torch.from_numpy(self._windows[index].astype(np.int64))}


def memory_map_loaders(path: Path) -> dict[str, Callable[[], DataLoader]]:
    windows, workers = Windows(path), {"num_workers": CORES, "persistent_workers": True}
    batches = BatchSampler(RandomSampler(windows), BATCH_SIZE, drop_last=True)
    return {
        "DataLoader": lambda: DataLoader(windows, BATCH_SIZE, shuffle=True, **workers),
        "DataLoader, whole batches": lambda: DataLoader(windows, None, sampler=batches, **workers),
        "DataLoader, whole batches, no workers": lambda: DataLoader(windows, None, sampler=batches),
    }
