"""A stream or a source of a mix that gives no row is an error, never an empty epoch."""

import pytest

from raydl import sources
from raydl.errors import DataError
from tests.helpers.support import loader, shards


def numbers(folder, keep, files=8, **options):
    folder.mkdir()
    for file in range(files):
        lines = (f'{{"input_ids": [{10 * file + row}]}}\n' for row in range(10))
        (folder / f"{file}.jsonl").write_text("".join(lines))

    def kept(row):
        return row if keep(row["input_ids"][0]) else None

    return sources.Stream(folder, shuffle_buffer=0, preprocess=kept, **options)


@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: sources.Pack(mix, 2)])
@pytest.mark.parametrize("until", ["shortest", "longest"])
@pytest.mark.parametrize("repeat", [False, True])
def test_a_mix_names_its_empty_source(tmp_path, wrap, until, repeat):
    full = numbers(tmp_path / "full", lambda _: True, repeat=repeat)
    hollow = numbers(tmp_path / "hollow", lambda _: False, repeat=repeat)
    for shard in shards(loader(wrap(sources.Mix([full, hollow], [9, 1], until)), 4), 2):
        with pytest.raises(DataError, match=r"hollow/.* no row"):
            next(iter(shard))


def test_a_source_with_rows_in_only_some_lanes_is_no_error(tmp_path):
    full = numbers(tmp_path / "full", lambda _: True)
    sparse = numbers(tmp_path / "sparse", lambda number: number == 77)
    batches = list(loader(sources.Mix([full, sparse], until="longest"), 4))
    drawn = [row for b in batches for row in b["input_ids"][b["domain"] == 1].tolist()]
    assert drawn and all(row == [77] for row in drawn)


def test_an_empty_source_may_have_no_weight(tmp_path):
    parts = [numbers(tmp_path / "full", bool), numbers(tmp_path / "hollow", lambda _: False)]
    assert sum(len(batch["domain"]) for batch in loader(sources.Mix(parts, [1, 0]), 4)) == 79


@pytest.mark.parametrize("world", [1, 2])
def test_a_stream_without_a_step(tmp_path, world):
    hollow = numbers(tmp_path / "hollow", lambda _: False)
    sparse = numbers(tmp_path / "sparse", lambda number: number == 77)
    for made, message in [
        (loader(hollow, 4), "hollow/.* has no rows"),
        (loader(sparse, 4, last_batch="drop"), "sparse/"),
    ]:
        for shard in shards(made, world):
            with pytest.raises(DataError, match=message):
                list(shard)
