"""A mix with names, later weights, and a state that another mix has saved."""

import gzip
import itertools
import json
import os
import random
from collections import Counter

import numpy as np
import pytest

import raydl
from raydl import sources
from raydl.streams.indexed import IndexedStream
from raydl.streams.stages import files
from testbed.writers import write_parquet
from tests.helpers.streams import write_documents
from tests.helpers.support import check_resumes_anywhere, loader, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*(gets a filler|ranks share)")
NAMES = ["web", "code", "books", "chats"]
SIZES = {"web": 400, "code": 150, "books": 60, "chats": 90}


def documents(name):
    """Token `t` of document `d` of source `s` is 1,000,000 s + 1,000 d + t."""
    lengths = np.random.default_rng(len(name)).integers(1, 70 if name == "books" else 12, 999)
    first = 1_000_000 * (NAMES.index(name) + 1)
    return [
        list(range(first + 1000 * d, first + 1000 * d + lengths[d])) for d in range(SIZES[name])
    ]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    write_documents(root / "web", documents("web"), 16)
    write_documents(root / "code", documents("code"), 1, "parquet")
    write_documents(root / "books", documents("books"), 8)

    def source(name, repeat=False):
        if name == "chats":
            return sources.Table({"input_ids": documents(name)})
        return sources.Stream(root / name, shuffle_buffer=24, repeat=repeat)

    return source


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("raydl.sources.pack.data._TOKENS_AT_ONCE", 80)
    monkeypatch.setattr("raydl.sources.pack.data._FEWEST_WINDOW_ROWS", 6)
    monkeypatch.setattr("raydl.sources.pack.data._MOST_WINDOW_ROWS", 6)


def build(corpus, weights, wrap, size=8, repeat=False, **options):
    mix = sources.Mix({name: corpus(name, repeat) for name in weights}, weights, **options)
    if wrap == "rows":
        return loader(mix, size, collate={"input_ids": raydl.collate.Padded(mask=False)})
    return loader(sources.Pack(mix, 16, split=wrap == "cut"), size)


def tokens(batches):
    return [t for b in batches for t in b["input_ids"][b.valid].flatten().tolist() if t]


def of(name, found):
    return [token for token in found if token // 1_000_000 == NAMES.index(name) + 1]


def leg(made, state, world, steps, skip=0, **options):
    """Returns the tokens of some steps on some ranks, and the state after them."""
    ranks = shards(made, world)
    for rank in ranks if state else []:
        rank.load_state_dict(state, remix=True, **options)
    for rank in ranks:
        rank.skip(skip)
    found = tokens(itertools.chain(*itertools.islice(zip(*ranks, strict=True), steps)))
    (saved,) = {json.dumps(rank.state_dict()) for rank in ranks}
    return found, json.loads(saved)


@pytest.mark.parametrize("wrap", ["rows", "cut", "whole"])
@pytest.mark.parametrize("seed", range(8))
def test_any_chain_of_changes_finds_each_token_once_a_pass(corpus, wrap, seed):
    chance = random.Random(seed)
    seen = []
    state = None
    for _ in range(5):
        names = ["web", *chance.sample(NAMES[1:], chance.randrange(4))]
        chance.shuffle(names)
        weights = {name: SIZES[name] * chance.uniform(0.5, 2) for name in names}
        made = build(corpus, weights, wrap, size=chance.choice([4, 6, 8]))
        skip = chance.choice([0, 1, 2])
        skipped, _ = leg(made, state, 1, skip, rebatch=True)  # By a run that takes those steps.
        world = chance.randint(1, 3)
        found, state = leg(made, state, world, chance.randrange(3), skip, rebatch=True)
        found += skipped
        assert {NAMES[token // 1_000_000 - 1] for token in found} <= set(names)
        seen += found
    assert state["epoch"] == 0
    for name in chance.sample(NAMES, len(NAMES)):  # Each source alone, to its end.
        found, _ = leg(build(corpus, {name: 1}, wrap), state, 2, None, rebatch=True)
        assert sorted(of(name, seen) + found) == list(itertools.chain(*documents(name)))


@pytest.mark.parametrize("wrap", ["rows", "cut", "whole"])
def test_a_remix_in_later_passes_leaves_every_token_as_often_as_its_lane_has_passed(corpus, wrap):
    def weights(code):
        return {"web": 1, "code": code}

    seen = []
    state = None
    for code in (30, 10, 20):
        made = build(corpus, weights(code), wrap, size=1, until="longest")
        found, state = leg(made, state, 1, 130)
        seen += found
    counts = Counter(of("code", seen))
    assert len(counts) == sum(map(len, documents("code")))
    assert 1 < max(counts.values()) <= min(counts.values()) + 1 + (wrap == "whole")
    assert len(of("web", seen)) == len(set(of("web", seen)))


class Growing:
    """Corpora whose files arrive one batch at a time. Each token that is read tells its pass."""

    A_PASS = 10**8

    def __init__(self, root, monkeypatch, chance, first_files=1):
        self.root = root
        self.chance = chance
        self.tokens = {name: [] for name in NAMES}  # After each arrival.
        as_block = files.as_block
        good = IndexedStream._good

        def block_with_pass(rows, format):
            block = as_block(rows, format)
            stored = block.values if isinstance(block.values, list) else block.values.to_pylist()
            mark = block.pass_number * self.A_PASS
            marked = [{"input_ids": [t + mark for t in row["input_ids"]]} for row in stored]
            return block._replace(values=marked)

        def rows_with_pass(stream, rows, lane):
            rows.columns.fields["input_ids"] += lane.past.passes_before * self.A_PASS
            return good(stream, rows, lane)

        monkeypatch.setattr(files, "as_block", block_with_pass)
        monkeypatch.setattr(IndexedStream, "_good", rows_with_pass)
        monkeypatch.setattr("raydl.streams.order._FEWEST_LANES_GROWN_TO", 2)
        monkeypatch.setattr("raydl.formats.base.ROWS_A_BLOCK", 3)
        monkeypatch.setattr("raydl.formats.text.skipping.ROWS_A_BLOCK", 3)
        monkeypatch.setattr("raydl.formats.text.format._BYTES_A_GRAIN", 40)
        monkeypatch.setattr("raydl.sources.stream.files._FEWEST_BYTES_A_LANE", 1)
        monkeypatch.setattr("raydl.streams.indexed._FEWEST_SAMPLES_A_CHUNK", 1)
        for module in ("layout", "files"):
            monkeypatch.setattr(f"raydl.sources.stream.{module}.SMALL_SOURCE_BYTES", 500)
        for name in NAMES:
            self.append(name, count=4 if name == "web" else first_files)

    def append(self, name, count=1):
        """A new file's name may sort anywhere."""
        arrivals = self.tokens[name]
        found = set(arrivals[-1] if arrivals else ())
        for number in range(count):
            first = 1_000_000 * (NAMES.index(name) + 1) + 10_000 * (5 * len(arrivals) + number)
            lengths = [4 if name == "chats" else self.chance.randint(1, 6) for _ in range(24)]
            own = [list(range(first + 10 * d, first + 10 * d + n)) for d, n in enumerate(lengths)]
            found.update(*own)
            path = self.root / name / f"{self.chance.randrange(10**6):06}"
            path.parent.mkdir(exist_ok=True)
            if name == "chats":
                path = path.with_suffix(".npy")
                np.save(path, np.ravel(own))
            elif name == "code":
                path = path.with_suffix(".parquet")
                write_parquet(path, {"input_ids": own}, row_group_size=5)
            else:
                path = path.with_suffix(".jsonl.gz" if name == "books" else ".jsonl")
                text = "".join(json.dumps({"input_ids": each}) + "\n" for each in own).encode()
                path.write_bytes(gzip.compress(text) if name == "books" else text)
            os.utime(path, (0, 1000 + len(arrivals)))
        arrivals.append(found)

    def source(self, name, repeat):
        if name == "chats":
            return sources.Tokens(self.root / name, 4)
        return sources.Stream(self.root / name, shuffle_buffer=6, repeat=repeat)

    def passes_of(self, name, found):
        assert len(set(found)) == len(found)
        passes = {}
        for number, token in (divmod(each, self.A_PASS) for each in found):
            passes.setdefault(number, set()).update(of(name, [token]))
        return [passes.get(number, set()) for number in range(max(passes) + 1)]


def _build(growing, names, wrap, size, repeat):
    """With one name, there is no mix."""
    weights = {name: growing.chance.uniform(1, 2) for name in names}
    if len(names) > 1:
        return build(growing.source, weights, wrap, size, repeat)
    source = growing.source(names[0], repeat)
    if wrap == "rows":
        return loader(source, size, collate={"input_ids": raydl.collate.Padded(mask=False)})
    return loader(sources.Pack(source, 16, split=wrap == "cut"), size)


def _chain(growing, names, wrap, repeat):
    """Appends files and grows the batch. Returns the tokens before each arrival, and in all."""
    chance = growing.chance
    seen = []
    before = {name: [] for name in NAMES}
    state = None
    for size in (chance.choice([1, 2]), 2, chance.choice([4, 6]), 4, 16):
        for name in names if state and size < 16 else []:
            if chance.random() < 0.5:
                growing.append(name)
                before[name].append(list(seen))
        used = [name for name in names if not state or name != "books" or chance.random() < 0.6]
        made = _build(growing, used or names, wrap, size, repeat)
        steps = chance.randint(not state, 60 // size if repeat else 1)
        steps = steps if repeat or size < 16 else 0
        found, state = leg(made, state, min(chance.randint(1, 2), size), steps, rebatch=True)
        seen += found
    assert state["epoch"] == 0
    return seen, before, state


CASES = [("whole", 0), ("cut", 1), ("rows", 2), ("cut", 3)]
CHAINS = [["web"], ["code"], ["web", "code", "books"]]


@pytest.mark.parametrize(("wrap", "seed"), CASES)
def test_appended_files_and_more_lanes_leave_each_token_once_a_pass(
    tmp_path, monkeypatch, wrap, seed
):
    growing = Growing(tmp_path, monkeypatch, random.Random(f"{seed}{wrap}"))
    names = CHAINS[seed % 3]
    seen, before, state = _chain(growing, names, wrap, repeat=True)
    assert len(state["lanes"]) == 16 or names == ["code"]  # That has too few row groups.
    for name in names:
        made = _build(growing, names, wrap, 16, repeat=True)
        if len(names) > 1:
            made = build(growing.source, {name: 1}, wrap, 16, repeat=True)
        made.load_state_dict(state, remix=True)
        passes = growing.passes_of(name, seen)
        wanted = max(number for number, own in enumerate(passes) if own or not number) + 4
        found = list(seen)
        batches = iter(made)
        for _ in range(100):
            found += tokens(itertools.islice(batches, 12))
            passes = growing.passes_of(name, found)
            if all(own in growing.tokens[name] for own in passes[:wanted]) and passes[wanted:]:
                break
        arrivals = [growing.tokens[name].index(own) for own in passes[:wanted]]
        assert arrivals == sorted(arrivals)
        for arrival, earlier in enumerate(before[name], 1):
            begun = len([own for own in growing.passes_of(name, earlier) if own])
            assert arrivals[min(begun + 2, wanted - 1)] >= arrival or wrap != "rows"


@pytest.mark.parametrize(("wrap", "seed"), CASES)
def test_a_finite_stream_grows_at_once_and_reads_new_files_in_its_next_epoch(
    tmp_path, monkeypatch, wrap, seed
):
    growing = Growing(tmp_path, monkeypatch, random.Random(f"{seed}{wrap}"), first_files=5)
    names = ["web", "chats", "books"] if seed % 2 else ["web"]
    seen, _, state = _chain(growing, names, wrap, repeat=False)
    assert len(state["lanes"]) == 16
    for name in names:
        made = _build(growing, names, wrap, 16, repeat=False)
        if len(names) > 1:
            made = build(growing.source, {name: 1}, wrap, 16)
        made.load_state_dict(state, remix=True)
        assert sorted(of(name, seen) + tokens(made)) == sorted(growing.tokens[name][0])
        assert sorted(tokens(made)) == sorted(growing.tokens[name][-1])


@pytest.mark.parametrize("seed", range(3))
def test_token_files_join_the_next_pass_of_a_mix(tmp_path, monkeypatch, seed):
    growing = Growing(tmp_path, monkeypatch, random.Random(seed))
    wrap = ["rows", "cut", "whole"][seed % 3]
    seen = []
    state = None
    for size, steps in [(2, 8), (2, 1), (4, 3), (8, 150 if wrap == "rows" else 50)]:
        made = build(growing.source, {"web": 1, "chats": 99}, wrap, size, until="longest")
        found, state = leg(made, state, 1, steps, rebatch=True)
        seen += found
        growing.append("chats")
    assert len(state["lanes"]) == 8
    passes = growing.passes_of("chats", seen)
    whole = [growing.tokens["chats"].index(own) for own in passes[: len(passes) // 2]]
    assert whole == sorted(whole)
    assert (whole[0], whole[-1]) == (0, 3)


def test_later_weights_begin_at_their_row_after_the_lanes_have_grown(tmp_path, monkeypatch):
    growing = Growing(tmp_path, monkeypatch, random.Random(0))

    def scheduled(size):
        return build(growing.source, {"web": 1, "code": 0}, "rows", size, True, then={80: [0, 1]})

    _, state = leg(scheduled(2), None, 1, 16)

    def grown():
        made = scheduled(16)
        made.load_state_dict(state, rebatch=True)
        return made

    assert [int(batch["domain"].sum()) for batch in itertools.islice(grown(), 5)] == [
        0,
        0,
        0,
        16,
        16,
    ]
    whole, _ = leg(scheduled(16), state, 1, 5, rebatch=True)
    first, later_state = leg(scheduled(16), state, 4, 1, rebatch=True)
    assert first + leg(scheduled(16), later_state, 2, 4)[0] == whole


def test_files_that_were_changed_are_not_taken_for_appended(tmp_path, monkeypatch):
    growing = Growing(tmp_path, monkeypatch, random.Random(0))
    _, state = leg(_build(growing, ["web"], "rows", 2, True), None, 1, 3)
    first = min((tmp_path / "web").iterdir())
    growing.append("web")
    with pytest.raises(raydl.StateMismatchError, match="remix=True"):
        _build(growing, ["web"], "rows", 2, True).load_state_dict(state)
    for text, message in [("[2", "have other bytes"), ("[22", "source was")]:
        first.write_text(first.read_text().replace("[1", text, 1))
        os.utime(first, (0, 1000))
        with pytest.raises(raydl.StateMismatchError, match=message):
            _build(growing, ["web"], "rows", 2, True).load_state_dict(state, remix=True)


def test_each_source_goes_on_in_its_own_order_and_the_new_weights_apply_at_once(corpus):
    def documents_of(found):
        return [token for token in found if token % 1000 == 0]

    alone, _ = leg(build(corpus, {"web": 1}, "rows", size=1, repeat=True), None, 1, 300)
    first, state = leg(build(corpus, {"web": 1, "code": 1}, "rows", 1, True), None, 1, 101)
    second, state = leg(build(corpus, {"books": 1, "code": 1}, "rows", 1, True), state, 1, 50)
    third, _ = leg(build(corpus, {"code": 1, "web": 9}, "rows", 1, True), state, 1, 200)
    web = documents_of(of("web", first + second + third))
    assert web == documents_of(alone)[: len(web)]
    assert len(documents_of(of("web", third))) == 180


@pytest.mark.parametrize("wrap", ["rows", "whole"])
def test_a_remixed_run_resumes_anywhere(corpus, wrap):
    _, state = leg(build(corpus, {"web": 3, "books": 1}, wrap), None, 1, 3)

    def remixed():
        made = build(corpus, {"chats": 2, "books": 1}, wrap)
        made.load_state_dict(state, remix=True)
        return made

    raydl.testing.check(remixed, steps=8, worlds=(4, 3), resume_at=range(1, 8))


def test_naming_the_sources_or_changing_nothing_changes_no_batch(corpus):
    listed = loader(sources.Pack(sources.Mix([corpus("web"), corpus("code")]), 16), 8)
    _, state = leg(listed, None, 1, 3)
    rest, _ = leg(listed, state, 1, None)
    assert leg(build(corpus, {"web": 1, "code": 1}, "cut"), state, 1, None)[0] == rest


def test_sources_of_a_list_are_known_by_their_data(corpus):
    def made(*names):
        return loader(sources.Pack(sources.Mix(list(map(corpus, names))), 16), 8)

    before, state = leg(made("web", "code"), None, 1, 4)
    after, _ = leg(made("code"), state, 1, None)
    assert sorted(of("code", before) + after) == list(itertools.chain(*documents("code")))


def test_later_weights_begin_at_their_row(corpus):
    def scheduled():
        then = {80: {"web": 1, "code": 3}, 160: [0, 1]}
        return build(corpus, {"web": 1, "code": 0}, "rows", repeat=True, then=then)

    shares = [int(batch["domain"].sum()) for batch in itertools.islice(scheduled(), 25)]
    assert shares == [0] * 10 + [6] * 10 + [8] * 5
    check_resumes_anywhere(scheduled, 22, worlds=(3,), size=2000)


def test_a_source_that_loses_its_weight_does_not_hold_up_the_longest(corpus):
    made = build(corpus, {"web": 1, "code": 1}, "rows", until="longest", then={16: [0, 1]})
    assert set(of("code", tokens(made))) == set(itertools.chain(*documents("code")))


@pytest.mark.parametrize("cut", [True, False])
def test_stats_give_each_sources_tokens_by_name(corpus, cut):
    packs = {name: sources.Pack(corpus(name), 16, split=cut) for name in ("web", "chats")}
    packed = build(corpus, {"web": 4, "books": 1}, "cut" if cut else "whole")
    for made in (packed, loader(sources.Mix(packs), 8)):
        found = tokens(itertools.islice(made, 6))
        for name, figures in made.metrics()["sources"].items():
            assert figures["tokens"] == len(of(name, found))
            share = figures["tokens"] / len(found)
            assert f"{figures['tokens']:,} tokens ({share:.0%})" in made.stats()
    assert "Source books" in packed.stats()


def test_a_bad_sample_names_its_source():
    mix = sources.Mix({"good": [{"n": 1}] * 9, "odd": sources.Function(lambda n: 1 / 0, 9)})
    with pytest.raises(raydl.SampleError, match="of source odd is bad") as caught:
        list(loader(mix, 2))
    assert caught.value.source == "odd"


def test_what_a_remix_refuses(corpus):
    _, state = leg(build(corpus, {"web": 1, "code": 1}, "cut"), None, 1, 3)
    other = build(corpus, {"web": 2, "code": 1}, "cut")
    with pytest.raises(raydl.StateMismatchError, match="pass remix=True"):
        other.load_state_dict(state)
    swapped = sources.Mix({"web": corpus("books"), "code": corpus("code")})
    reseeded = sources.Pack(sources.Mix({"web": corpus("web")}), 16)
    for made, saved, message in [
        (loader(sources.Pack(swapped, 16), 8), state, "'web' of the mix.*other files"),
        (build(corpus, {"web": 1}, "whole"), state, "around the Mix has changed"),
        (loader(reseeded, 8, seed=1), state, "seed was 0"),
        (other, {k: v for k, v in state.items() if k != "mix"}, "take one step"),
        (other, {k: v for k, v in state.items() if k != "notes"}, "take one step"),
        (other, {**state, "mix": {**state["mix"], "sources": []}}, "does not fit"),
        (other, {}, "not what a raydl state_dict"),
    ]:
        with pytest.raises(raydl.StateMismatchError, match=message):
            made.load_state_dict(saved, remix=True)


def test_wrong_names_and_weights(corpus):
    named = {"web": corpus("web"), "code": corpus("code")}
    for options, message in [
        ({"weights": {"web": 1}}, "no weight for 'code'"),
        ({"weights": {"web": 1, "cod": 1}}, "a weight for 'cod'"),
        ({"then": {0: [1, 1]}}, "key of then must be at least 1"),
        ({"then": [1, 1]}, "then must map"),
        ({"then": {5: [0, 0]}}, "above 0"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            sources.Mix(named, **options)
    with pytest.raises(raydl.RaydlError, match="printable text"):
        sources.Mix({3: named["web"]})


@pytest.mark.parametrize("steps", [1, 3])
def test_a_look_at_the_schema_leaves_a_remix_and_a_rebatch_in_place(corpus, steps):
    before, state = leg(build(corpus, {"web": 1, "code": 1}, "cut"), None, 1, steps)
    shard = build(corpus, {"code": 1}, "cut", size=10).shard(0, 1)
    shard.load_state_dict(state, remix=True, rebatch=True)
    shard.schema()
    assert sorted(of("code", before) + tokens(shard)) == list(itertools.chain(*documents("code")))


def test_the_size_of_chunks_does_not_move_an_end_that_later_weights_bring(corpus, monkeypatch):
    found = []
    for rows in (1, 4, 7):
        monkeypatch.setattr("raydl.streams.read_ahead._FIRST_ROWS", rows)
        weights = {"web": 1, "chats": 9}
        found.append(tokens(build(corpus, weights, "cut", 2, until="longest", then={131: [0, 1]})))
    assert found[0] == found[1] == found[2]


def test_the_longest_source_is_read_whole_if_its_second_pass_has_begun_in_a_window(corpus):
    made = build(corpus, {"web": 1, "chats": 9}, "whole", size=1, until="longest")
    everything = set(itertools.chain(*documents("chats")))
    seen = set()
    for batch in itertools.islice(made, 48):
        seen.update(tokens([batch]))
        if 0 < len(everything - seen) < 60:
            alone = build(corpus, {"chats": 1}, "whole", size=1, until="longest")
            rest, _ = leg(alone, made.state_dict(), 1, None)
            assert everything <= seen.union(rest)
    assert everything <= seen
