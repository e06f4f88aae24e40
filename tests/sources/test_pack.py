import itertools
import json
import os
import signal
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from examples import pretrain
from raydl import sources
from testbed.kills import actor_pids
from testbed.writers import write_parquet
from tests.helpers.streams import document, side_by_side, split, write_documents
from tests.helpers.support import check_resumes_anywhere, eventually, loader, no_actors, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
EOS, PAD = -1, -2


def documents(lengths, first=1):
    return [document(number, length) for number, length in enumerate(lengths, first)]


def pieces(batches):
    """Each row as its segments, once its fields are seen to agree."""
    for batch in batches:
        assert list(batch) == ["input_ids", "position_ids", "segment_ids", "labels"]
        assert all(field.dtype == torch.int64 for field in batch.values())
        for row in zip(*(field[batch.valid].tolist() for field in batch.values()), strict=True):
            segments = []
            for segment, run in itertools.groupby(zip(*row, strict=True), lambda each: each[2]):
                tokens, positions, _, labels = map(list, zip(*run, strict=True))
                if segment:
                    assert segment == len(segments) + 1 and positions == list(range(len(tokens)))
                    assert labels == [-100, *tokens[1:]]
                    segments.append(tokens)
                else:
                    assert set(tokens) == {PAD} and set(positions) == {0} and not row[2][-1]
                    assert set(labels) == {-100}
            yield segments


def test_the_example_of_the_manual(tmp_path):
    write_documents(tmp_path, [[5, 6], [], [7, 8, 9]])
    stream = sources.Stream(tmp_path, shuffle_buffer=0)
    (batch,) = loader(sources.Pack(stream, 5, eos=1), 2)
    assert batch["input_ids"].tolist() == [[5, 6, 1, 1, 7], [8, 9, 1, 0, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0], [0, 1, 2, 0, 0]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 3], [1, 1, 1, 0, 0]]


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=60),
    length=st.integers(1, 17),
    eos=st.sampled_from([None, EOS]),
    cuts=st.booleans(),
    lanes=st.integers(1, 3),
    format=st.sampled_from(["jsonl", "parquet"]),
)
def test_every_token_once_and_in_its_document(
    tmp_path_factory, lengths, length, eos, cuts, lanes, format
):
    given = documents(lengths)
    folder = write_documents(tmp_path_factory.mktemp("d"), given, 2, format)
    stream = sources.Stream(folder, shuffle_buffer=9, lanes=lanes)
    made = loader(sources.Pack(stream, length, eos=eos, split=cuts, pad=PAD), 3)
    if not any(lengths) and eos is None:
        with pytest.raises(raydl.errors.DataError, match="has no rows"):
            list(made)
        return
    packed = list(pieces(made))
    whole = [own + [EOS] * (eos is not None) for own in given]
    found = [piece for row in packed for piece in row]
    assert sorted(itertools.chain(*found)) == sorted(itertools.chain(*whole))
    assert all(len({token // 1000 for token in piece if token != EOS}) <= 1 for piece in found)
    if cuts:
        assert sum(sum(map(len, row)) < length for row in packed) <= lanes
    else:
        expected = [own[at : at + length] for own in whole for at in range(0, len(own), length)]
        assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda chance, n: chance.integers(1, 512, n),
        lambda chance, n: chance.exponential(256, n),
        lambda chance, n: chance.lognormal(np.log(256) - 0.5, 1, n),
        lambda chance, n: chance.normal(256, 30, n),
    ],
)
def test_whole_documents_fill_their_rows(draw):
    lengths = draw(np.random.default_rng(0), 4000).astype(int)
    source = sources.Table({"input_ids": [np.ones(length, int) for length in lengths]})
    segments = torch.cat(
        [batch["segment_ids"] for batch in loader(sources.Pack(source, 1024, split=False), 8)]
    )
    assert (segments > 0).sum() == lengths.sum() and (segments > 0).float().mean() > 0.97
    early, late = segments[:50].amax(dim=1), segments[50:100].amax(dim=1)
    assert abs(early.float().mean() - late.float().mean()) < 1.5  # Not from long to short.


@pytest.mark.parametrize("cuts", [True, False])
@pytest.mark.parametrize("repeat", [True, False])
def test_a_packed_mix_resumes_anywhere(tmp_path, monkeypatch, cuts, repeat):
    monkeypatch.setattr("raydl.sources.pack.data._TOKENS_AT_ONCE", 50)
    monkeypatch.setattr("raydl.sources.pack.data._FEWEST_WINDOW_ROWS", 4)
    monkeypatch.setattr("raydl.sources.pack.data._MOST_WINDOW_ROWS", 4)
    lengths = np.random.default_rng(0).integers(-9, 50, 160).clip(0)
    write_documents(tmp_path / "web", documents(lengths[:100]), 16)
    write_documents(tmp_path / "code", documents(lengths[100:], 500), 1, "parquet")

    def build():
        parts = [
            sources.Stream(tmp_path / n, shuffle_buffer=24, repeat=repeat) for n in ("web", "code")
        ]
        mix = sources.Mix(parts, [0.7, 0.3], "longest")
        return loader(sources.Pack(mix, 16, split=cuts, pad=PAD), 8)

    check_resumes_anywhere(build, 34, size=1200)


@pytest.mark.parametrize(("until", "cuts"), [("shortest", False), ("longest", True)])
def test_the_size_of_chunks_changes_no_batch_and_no_state(tmp_path, monkeypatch, until, cuts):
    monkeypatch.setattr("raydl.sources.pack.data._TOKENS_AT_ONCE", 200)
    lengths = np.random.default_rng(0).integers(-2, 9, 1200).clip(0)
    write_documents(tmp_path, documents(lengths[:900]), 4, "parquet")

    def build():
        table = sources.Table({"input_ids": documents(lengths[900:], 1000)})
        inner = sources.Mix([table, sources.Stream(tmp_path, shuffle_buffer=24, lanes=2)])
        mix = sources.Mix([sources.Stream(tmp_path, shuffle_buffer=24), inner], [0.6, 0.4], until)
        return loader(sources.Pack(mix, 64, split=cuts), 4, last_batch="pad")

    def run(first_rows, size):
        monkeypatch.setattr("raydl.streams.read_ahead._FIRST_ROWS", first_rows)
        monkeypatch.setattr("raydl.streams.base._CHUNK_BYTES_OVER_ALL_LANES", size)
        return side_by_side(split(build(), 1))

    whole_windows = run(256, 1 << 30)
    assert run(1, 200) == whole_windows
    for step in range(1, len(whole_windows) - 1, 5):
        _, state = whole_windows[step]
        assert side_by_side(split(build(), 1), 1, state) == [whole_windows[step + 1]]


def test_a_mix_of_long_documents_reads_few_of_them_ahead():
    class Books:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            return {"input_ids": np.full(10_000, index, np.int32)}

    made = loader(sources.Pack(sources.Mix([Books(), Books()]), 2048), 64)
    tracemalloc.start()
    try:
        next(iter(made))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 250e6  # 256 documents for each of the 64 lanes would take 650 MB.


@pytest.mark.parametrize("cuts", [True, False])
def test_a_document_of_a_million_tokens_resumes_in_its_middle(tmp_path, cuts):
    given = [[], list(range(1, 10**6 + 1)), [], [0]]
    stream = sources.Stream(write_documents(tmp_path, given, 1, "parquet"), shuffle_buffer=0)
    build = lambda: loader(sources.Pack(stream, 4096, split=cuts), 16)  # noqa: E731
    made, again = build(), build()
    before = list(itertools.islice(made, 9))
    assert len(json.dumps(made.state_dict())) < 600
    again.load_state_dict(made.state_dict())
    tokens = torch.cat([b["input_ids"][b["segment_ids"] > 0] for b in [*before, *again]])
    assert tokens.sort().values.equal(torch.arange(10**6 + 1))


def test_a_mix_of_packs_has_shares_of_tokens_and_a_pack_of_a_mix_shares_of_documents(tmp_path):
    long, short = (
        sources.Stream(
            write_documents(tmp_path / str(n), [[n] * n] * 9), shuffle_buffer=0, repeat=True
        )
        for n in (90, 10)
    )
    packs = loader(sources.Mix([sources.Pack(long, 30), sources.Pack(short, 30)]), 10)
    mixed = loader(sources.Pack(sources.Mix([long, short]), 30), 10)
    for made, share, counts in [(packs, 0.5, [50, 50]), (mixed, 0.9, [30, 30])]:
        tokens = torch.cat([batch["input_ids"] for batch in itertools.islice(made, 10)])
        assert (tokens == 90).float().mean() == pytest.approx(share)
        assert [own["rows"] for own in made.metrics()["sources"].values()] == counts
    assert [own["passes"] for own in mixed.metrics()["sources"].values()] == [4, 4]


def test_documents_of_every_form_and_width(tmp_path):
    np.save(tmp_path / "t.npy", np.arange(8, dtype=np.uint16))
    wide = pa.array([[1 << 40]], pa.list_(pa.uint64()))
    write_parquet(tmp_path / "w.parquet", {"input_ids": wide, "domain": ["kept out"]})
    parts = [
        sources.Tokens(tmp_path / "t.npy", 4),
        sources.Stream(tmp_path / "w.parquet", shuffle_buffer=0),
        [{"input_ids": torch.tensor([20, 21]), "other": None}, {"input_ids": (22,)}],
    ]
    found = pieces(loader(sources.Pack(sources.Mix(parts, until="longest"), 64, pad=PAD), 1))
    assert set(itertools.chain(*itertools.chain(*found))) == {*range(8), 1 << 40, 20, 21, 22}
    nested = sources.Pack([{"text": {"ids": [3, 4]}}], 2, field="text.ids")
    assert list(pieces(loader(nested, 1))) == [[[3, 4]]]


@pytest.mark.parametrize("value", ["some text", None, [1.5], [1, None], [[1]], [True], 7, [2**64]])
def test_what_is_no_list_of_tokens_is_a_bad_sample(tmp_path, value):
    packed = sources.Pack(
        sources.Stream(write_documents(tmp_path, [[1], value, [2]]), shuffle_buffer=0), 2
    )
    with pytest.raises(raydl.SampleError, match=r"Sample 2 \(.*000.jsonl.*not a list of token IDs"):
        list(loader(packed, 1))
    assert list(pieces(loader(packed, 1, on_error="replace"))) == [[[1], [2]]]


def test_what_cannot_be_packed(tmp_path):
    empty = sources.Stream(write_documents(tmp_path, [[]] * 3), shuffle_buffer=0, repeat=True)
    for build, message in [
        (lambda: sources.Pack([{"text": "a"}], 4), "no field 'input_ids'.*'text'.*Tokenize"),
        (lambda: sources.Pack([([1], 2)], 4), "not tuples"),
        (lambda: sources.Pack(empty, 4), "no tokens to pack"),
        (lambda: sources.Pack(empty, 0), "length"),
        (lambda: sources.Pack(empty, 10**9), "at most"),
        (lambda: sources.Pack(empty, 4, eos="</s>"), "eos"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            next(iter(loader(build(), 1)))


def test_a_tokenizer_goes_to_each_reader_once_and_kills_change_no_token(cluster, tmp_path):
    class Tokenizer:
        def __init__(self, log):
            self.log = log

        def __setstate__(self, state):
            vars(self).update(state)
            with self.log.open("a") as log:
                print(os.getpid(), file=log)

        def __call__(self, rows):
            if os.environ.get("RAYON_NUM_THREADS"):
                (self.log.parent / f"{os.getpid()}.{os.environ['RAYON_NUM_THREADS']}").touch()
            return {"input_ids": [list(text.encode()) for text in rows["text"].to_pylist()]}

    (tmp_path / "log").mkdir()
    for number in range(8):
        texts = [f"{number} {line} " * (line % 9) for line in range(300)]
        write_parquet(tmp_path / f"data/{number}.parquet", {"text": texts})
    tokenize = sources.batched(Tokenizer(tmp_path / "log/copies"))
    stream = sources.Stream(tmp_path / "data", shuffle_buffer=64, preprocess=tokenize, lanes=4)
    packed = sources.Pack(sources.Mix([stream, stream], [2, 1]), 512, eos=0)
    expected = side_by_side([loader(packed, 8).iterator()])
    with loader(packed, 8, readers=raydl.Readers(per_shard=2, threads=1)) as made:
        seen = []
        for batch in made:
            seen.append((rows(batch), made.state_dict()))
            if batch.step == 2:
                os.kill(actor_pids("ReaderShell")[0], signal.SIGKILL)
            if batch.step >= 14 and made.metrics()["restarts"]:  # Prefetching may hide the death.
                break
        assert made.metrics()["restarts"] == 1
    copies = (tmp_path / "log/copies").read_text().splitlines()
    assert len(copies) == len(set(copies)) == 3
    assert [path.suffix for path in (tmp_path / "log").glob("*.*")] == [".1"] * 3
    with loader(packed, 8) as made:
        assert seen + side_by_side(split(made, 3), state=seen[-1][1]) == expected
    eventually(no_actors)


@pytest.mark.slow
def test_the_pretraining_example_sees_the_same_tokens_after_a_kill(cluster, tmp_path, capsys):
    losses = pretrain.main(tmp_path)
    assert "were stopped" in capsys.readouterr().out
    assert len(losses) == pretrain.STEPS and losses[-1] < losses[0] - 1
