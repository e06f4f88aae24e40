"""Language-model data: mixing, tokenizing and packing, chats, token files, resumes and memory."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer
from torch.utils.data import DataLoader

import raydl
from benchmarks import chat_peers, zephon_peer
from benchmarks import language_peers as peers
from benchmarks.harness import CEILING, CORES, Comparison, compare
from benchmarks.language_peers import BATCH_SIZE, BUFFER, EOS, LENGTH, WEIGHTS
from benchmarks.memory import show_peak
from benchmarks.rates import duration, endless, steady_rate
from benchmarks.settings import Settings
from examples import corpus
from raydl import sources
from raydl import transforms as T

FILES, VOCABULARY = 16, 16_000
LONG_DOCUMENT = 10_000  # Tokens.
TOKENS = "tokens a second"


@cache
def _corpus() -> tuple[list[str], list[str], Tokenizer]:
    """Documents of about 1,000 tokens, as on the web."""
    prose, code = corpus.documents()
    prose = ["\n\n".join(prose[start : start + 16]) for start in range(0, len(prose), 4)]
    code = ["\n\n".join(code[start : start + 2]) for start in range(len(code))]
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        return prose, code, corpus.train_tokenizer(prose + code, VOCABULARY)


def write_tokenized(folder: Path, documents: int = 2000) -> list[Path]:
    chance = np.random.default_rng(0)
    for name, number in itertools.product("ab", range(FILES)):
        offsets = np.cumsum([0, *chance.lognormal(6.4, 1, documents).astype(int) + 1])
        tokens = (chance.zipf(1.1, offsets[-1]) % VOCABULARY).astype(np.int32)
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
        (folder / name).mkdir(exist_ok=True)
        pq.write_table(table, folder / name / f"{number:02}.parquet", row_group_size=1000)
    return [folder / "a", folder / "b"]


def _write_long_documents(folder: Path, documents: int = 64) -> list[Path]:
    chance = np.random.default_rng(0)
    offsets = np.arange(documents + 1) * LONG_DOCUMENT
    for name, number in itertools.product("ab", range(FILES)):
        tokens = chance.integers(VOCABULARY, size=offsets[-1], dtype=np.int32)
        table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
        (folder / name).mkdir(exist_ok=True)
        pq.write_table(table, folder / name / f"{number:02}.parquet", row_group_size=16)
    return [folder / "a", folder / "b"]


def _write_tokens(path: Path, count: int = 1 << 28) -> Path:
    np.random.default_rng(0).integers(VOCABULARY, size=count, dtype=np.uint16).tofile(path)
    return path


def _write_chats(folder: Path, count: int = 8000) -> Path:
    """Chats of one to three rounds and about 600 tokens. Each fits into a row."""
    prose, code = corpus.documents()
    questions = [text[:300] for text in prose]
    answers = [text[:1500] for text in code]
    chance = np.random.default_rng(0)
    folder.mkdir()
    for number in range(FILES):
        with (folder / f"{number:02}.jsonl").open("w") as file:
            for _ in range(count // FILES):
                messages = []
                for _ in range(chance.integers(1, 4)):
                    question = questions[chance.integers(len(questions))]
                    answer = answers[chance.integers(len(answers))]
                    messages.append({"role": "user", "content": question})
                    messages.append({"role": "assistant", "content": answer})
                print(json.dumps({"messages": messages}), file=file)
    return folder


def _packed(
    folders: list[Path], tokenizer: Tokenizer | None = None, copies: int = 1, **options: Any
) -> raydl.Loader:
    functions = [T.Tokenize(tokenizer)] if tokenizer else []
    streams = [
        sources.Stream(
            sorted(folder.iterdir()) * copies,
            shuffle_buffer=BUFFER,
            repeat=True,
            preprocess=functions,
            **options,
        )
        for folder in folders
    ]
    rows = sources.Pack(sources.Mix(streams, WEIGHTS), LENGTH, eos=EOS)
    return raydl.Loader(rows, global_batch_size=BATCH_SIZE)


def _windows(path: Path, copies: int = 1, **options: Any) -> raydl.Loader:
    rows = sources.Tokens([path] * copies, LENGTH, "uint16")
    return raydl.Loader(rows, global_batch_size=BATCH_SIZE, **options)


def _touch(batch: Any) -> int:
    if isinstance(batch, int):
        return batch
    for values in batch.values():
        np.asarray(values)[:, ::512].sum()
    return len(batch["input_ids"]) * LENGTH


def _race(
    title: str, passes: dict[str, Callable[[], Iterable[Any]]], burst: int, settings: Settings
) -> list[Comparison]:
    """`burst` spans the batches that come of filling the shuffle buffers once."""

    def rate(name: str) -> float:
        return steady_rate(passes[name](), _touch, burst, burst, 2 * settings.seconds)

    contenders = {name: partial(rate, name) for name in passes}
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):  # A worker has one core.
        return [compare(title, contenders, list(passes)[1], settings.few_rounds, TOKENS)]


def _closing(make: Callable[[], raydl.Loader]) -> Iterator[Any]:
    """So that no reader fills a buffer in another contender's time."""
    with make() as loader:
        yield from endless(loader)


def text(settings: Settings) -> list[Comparison]:
    prose, code, tokenizer = _corpus()
    corpus.write_corpus(settings.scratch, prose * 8, code * 4, FILES)
    folders = [settings.scratch / "prose", settings.scratch / "code"]
    chance = np.random.default_rng(0)
    calls = [
        [texts[n] for n in chance.integers(len(texts), size=BATCH_SIZE * 2)]
        for texts in [prose] * 7 + [code] * 3
        for _ in range(10)
    ]

    def count_tokens(texts: list[str]) -> int:
        return sum(map(len, peers.encode(tokenizer, texts)))

    alone = {"num_workers": CORES, "collate_fn": count_tokens, "prefetch_factor": 8}
    name = f"{CEILING}: the tokenizer alone, a process a core"
    order = chance.integers(len(calls), size=100_000)
    passes = {
        "raydl": partial(_closing, partial(_packed, folders, tokenizer)),
        name: lambda: DataLoader(calls, None, sampler=order, **alone),
        "Hugging Face datasets": partial(peers.hugging_face, folders, tokenizer, CORES),
        "Grain": partial(peers.grain_rows, folders, tokenizer, CORES),
        "Zephon": partial(zephon_peer.text, folders, tokenizer),
    }
    return _race("Mix, tokenize and pack text", passes, 200, settings)


def chats(settings: Settings, burst: int = 128) -> list[Comparison]:
    """The peers get a template with marks, which is faster for them. Padding does not count."""
    folder = _write_chats(settings.scratch / "chats")
    marked = chat_peers.chat_tokenizer(_corpus()[2], chat_peers.MARKED)
    chat = T.Chat(marked, chat_template=chat_peers.UNMARKED)

    def make() -> raydl.Loader:
        stream = sources.Stream(folder, shuffle_buffer=BUFFER, repeat=True, preprocess=[chat])
        rows = sources.Pack(stream, LENGTH, split=False, too_long="truncate")
        return raydl.Loader(rows, global_batch_size=BATCH_SIZE)

    def count_tokens(batch: Any) -> int:
        np.asarray(batch["labels"])[:, ::512].sum()
        return np.count_nonzero(batch["input_ids"])

    def rate(batches: Callable[[], Iterable[Any]]) -> float:
        return steady_rate(batches(), count_tokens, burst // 2, burst, 2 * settings.seconds)

    contenders = {
        "raydl": partial(rate, partial(_closing, make)),
        "Zephon": partial(rate, partial(zephon_peer.chats, folder, marked)),
        "TRL, its preparation alone": chat_peers.Trl(folder, marked).rate,
    }
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        title = "Apply a chat template, tokenize and pack"
        return [compare(title, contenders, "Zephon", settings.few_rounds, TOKENS)]


def tokenized(settings: Settings) -> list[Comparison]:
    folders = write_tokenized(settings.scratch)
    passes = {"raydl": partial(_closing, partial(_packed, folders))}
    for workers in (CORES, 0):
        passes |= {
            f"Grain, {workers} workers": partial(peers.grain_rows, folders, None, workers),
            f"Hugging Face datasets, {workers} workers": partial(
                peers.hugging_face, folders, None, workers
            ),
        }
    passes["Grain, its own packing"] = partial(peers.grain_rows, folders, None, CORES, True)
    passes["Zephon"] = partial(zephon_peer.tokenized, folders)
    return _race("Mix and pack tokenized Parquet", passes, 200, settings)


def token_files(settings: Settings) -> list[Comparison]:
    path = _write_tokens(settings.scratch / "tokens.bin")
    loaders = {
        "raydl": partial(_windows, path),
        **peers.memory_map_loaders(path),
        "raydl, per_shard=0": partial(_windows, path, readers=raydl.Readers(per_shard=0)),
    }
    built = {name: cache(make) for name, make in loaders.items()}
    passes = {name: lambda make=make: endless(make()) for name, make in built.items()}
    return _race("Shuffled windows of a token file", passes, 200, settings)


def resume_and_memory(settings: Settings, late: int = 20_000) -> list[Comparison]:
    folders = write_tokenized(settings.scratch)
    path = _write_tokens(settings.scratch / "tokens.bin")
    makers = {
        "Packed Parquet": partial(_packed, folders, lanes=4),
        "Tokens": partial(_windows, path),
    }

    results = []
    for name, make in makers.items():
        large = partial(make, copies=50)
        state = _state_at(late, large)
        starts = {
            "A fresh start": partial(_first_batch, large, None),
            f"raydl, resumed at step {late:,}": partial(_first_batch, large, state),
        }
        results.append(
            compare(f"{name}: the first batch", starts, "A fresh start", settings.rounds, "seconds")
        )
    print("\nPeak memory of each reader")
    for (name, make), copies in itertools.product(makers.items(), (1, 10)):
        show_peak(f"{name}, {copies} times the data", make(copies=copies), steps=3000)
    return results


def long_documents(settings: Settings, late: int = 1200) -> list[Comparison]:
    """One reader has all 64 lanes. By step `late`, each has nearly used up its first window."""
    folders = _write_long_documents(settings.scratch)
    streams = [
        sources.Stream(sorted(folder.iterdir()) * 4, shuffle_buffer=256, repeat=True, lanes=64)
        for folder in folders
    ]

    def make(documents: object) -> raydl.Loader:
        rows = sources.Pack(documents, LENGTH, eos=EOS)
        return raydl.Loader(rows, global_batch_size=64, readers=raydl.Readers(per_shard=1))

    alone = partial(make, streams[0])
    mixed = partial(make, sources.Mix(streams, WEIGHTS))
    starts = {
        "Without Mix": partial(_first_batch, alone, None),
        "raydl": partial(_first_batch, mixed, None),
        f"raydl, resumed at step {late:,}": partial(_first_batch, mixed, _state_at(late, mixed)),
    }
    title = f"Packed documents of {LONG_DOCUMENT:,} tokens in 64 lanes"
    result = compare(
        f"{title}: the first batch", starts, "Without Mix", settings.few_rounds, "seconds"
    )
    print("\nPeak memory of each reader")
    show_peak(f"{title}, without Mix", alone(), steps=500)
    show_peak(title, mixed(), steps=500)
    return [result]


def _state_at(step: int, make: Callable[[], raydl.Loader]) -> dict[str, Any]:
    with make() as loader:
        for _ in itertools.islice(loader, step):
            pass
        return loader.state_dict()


def _first_batch(make: Callable[[], raydl.Loader], state: dict[str, Any] | None) -> float:
    with make() as loader:
        if state:
            loader.load_state_dict(state)
        return duration(lambda: next(iter(loader)))
