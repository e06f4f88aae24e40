"""Streams of numbered rows, and ranks that run side by side as they would in a job."""

import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from raydl import sources
from testbed.writers import write_parquet
from tests.helpers.support import join, loader, rows


def write_numbers(folder, counts):
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, count in enumerate(counts):
        lines = (json.dumps({"n": n}) + "\n" for n in range(start, start + count))
        (folder / f"{number:03}.jsonl").write_text("".join(lines))
        start += count
    return folder


def stream(paths, batch_size=4, loading=(), **options):
    return loader(
        sources.Stream(paths, **{"shuffle_buffer": 0, **options}), batch_size, **dict(loading)
    )


def read(tmp_path, name, content, loading=(), **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(stream(tmp_path / name, 2, loading, **options).iterator().iter_rows())


def numbers(batches):
    return [n for batch in batches for n in batch["n"][batch.valid].tolist()]


def by_domain(batches):
    found = {}
    for batch in batches:
        for domain, n in zip(batch["domain"][batch.valid].tolist(), numbers([batch]), strict=True):
            found.setdefault(domain, []).append(n)
    return found


def split(made, world):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not divide among|ranks share)")
        return made.streaming_split(world)


def side_by_side(shards, steps=None, state=None):
    """One pass, with a barrier at every step: its real rows and its state."""
    barrier = threading.Barrier(len(shards), timeout=60)

    def run(shard):
        if state:
            shard.load_state_dict(state)
        seen = []
        try:
            for batch in shard:
                barrier.wait()
                seen.append((rows(batch), json.dumps(shard.state_dict())))
                if len(seen) == steps:
                    break
        except BaseException:
            barrier.abort()
            raise
        return seen

    with ThreadPoolExecutor(len(shards)) as pool:
        ranks = list(pool.map(run, shards))
    taken = []
    for step in zip(*ranks, strict=True):
        (saved,) = {state for _, state in step}
        taken.append((join([own for own, _ in step]), json.loads(saved)))
    return taken


def document(number, length):
    """Token `t` of document `d` is 1000 d + t, so that every token can be traced."""
    return list(range(1000 * number, 1000 * number + length))


def write_documents(folder, documents, files=1, format="jsonl", **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        own = documents[number * len(documents) // files : (number + 1) * len(documents) // files]
        path = folder / f"{number:03}.{format}"
        if format == "parquet":
            column = pa.array(own, pa.list_(pa.int32()))
            write_parquet(path, {"input_ids": column}, **options)
        else:
            path.write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in own))
    return folder
