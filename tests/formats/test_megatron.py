import shutil
import struct

import numpy as np
import pytest
import torch
from pyarrow import fs

import raydl
from raydl import collate, samplers, sources
from raydl.errors import ArgumentError, DataError, PathError
from raydl.sources.pack import data as pack_data
from tests.helpers.support import check_resumes_anywhere, loader
from tests.helpers.their_writers import unpack

FIRST = "a_text_document"
SECOND = "b_text_sentence"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder / "megatron", unpack(folder)["megatron"]


def documents(source):
    return [source[index]["input_ids"].tolist() for index in range(len(source))]


@pytest.mark.parametrize("filesystem", [None, fs.LocalFileSystem()], ids=["mapped", "by range"])
def test_documents_are_what_megatron_reads(written, filesystem):
    root, expected = written
    everything = [document for own in expected.values() for document in own]
    assert [] in everything
    for paths in (root, [root / name for name in expected]):
        assert documents(sources.Tokens(paths, filesystem=filesystem)) == everything
    assert documents(sources.Tokens(root / "*_document", filesystem=filesystem)) == expected[FIRST]

    source = sources.Tokens(root, filesystem=filesystem)
    assert source.lengths.tolist() == list(map(len, everything))
    sampler = samplers.Bucketed(source.lengths)
    for batch in loader(source, 8, sampler=sampler, collate={"input_ids": collate.List()}):
        assert {each.dtype for each in batch["input_ids"]} == {torch.int64}
        assert [own.tolist() for own in batch["input_ids"]] == [
            everything[n] for n in batch.indices
        ]


def test_a_prefix_also_gives_windows(written):
    root, expected = written
    tokens = [token for document in expected[FIRST] for token in document]
    assert documents(sources.Tokens(root / FIRST, 4))[1] == tokens[4:8]
    with pytest.raises(PathError, match="typo does not exist"):
        sources.Tokens(root / "typo")


def test_a_pack_keeps_the_bounds_and_counts_its_rows_from_the_index(written, monkeypatch):
    root, expected = written
    monkeypatch.setattr(pack_data, "_MOST_STORED_TOKENS_COUNTED", 0)
    many = sources.Tokens([root / SECOND] * 60)  # Enough for two lanes.
    for source in (many, many.subset(range(0, 900, 3))):
        batches = loader(sources.Pack(source, 64), 4, last_batch="pad")
        assert len(batches) == len(list(batches))

    found = []
    for batch in loader(sources.Pack(sources.Tokens(root / SECOND), 64, split=False), 1):
        (tokens,), (segments,) = batch["input_ids"], batch["segment_ids"]
        found += [tokens[segments == n].tolist() for n in range(1, segments.max() + 1)]
    assert sorted(found) == sorted(filter(None, expected[SECOND]))


def test_a_packed_mix_resumes_anywhere(written):
    def build():
        parts = {name: sources.Tokens(written[0] / name) for name in (FIRST, SECOND)}
        mix = sources.Mix(parts, weights={FIRST: 1, SECOND: 3})
        return loader(sources.Pack(mix, 16, eos=0), 4)

    check_resumes_anywhere(build, 4, worlds=(2,), size=3000)


def test_an_index_that_is_missing_cut_or_changed(written, tmp_path):
    prefix = tmp_path / "corpus"
    shutil.copy(written[0] / f"{SECOND}.bin", f"{prefix}.bin")
    with pytest.raises(ArgumentError, match=r"no \.idx.*length="):
        sources.Tokens(prefix, dtype="int32")
    whole = (written[0] / f"{SECOND}.idx").read_bytes()
    index = prefix.with_suffix(".idx")
    for content, message in [
        (whole[:-8], "corpus.idx is cut off"),
        (whole[:-8] + struct.pack("<q", 999), "corpus.idx is damaged"),
        (whole[:34] + struct.pack("<i", 999) + whole[38:], "corpus.idx is damaged"),
        ((written[0] / f"{FIRST}.idx").read_bytes(), "corpus.bin is cut off or damaged"),
    ]:
        index.write_bytes(content)
        with pytest.raises(DataError, match=message):
            sources.Tokens(prefix)

    index.write_bytes(whole)
    state = loader(sources.Tokens(prefix), 1).state_dict()
    firsts = np.frombuffer(whole[-41 * 8 :], "<i8").copy()
    firsts[1:9] = 0
    index.write_bytes(whole[: -41 * 8] + firsts.tobytes())
    with pytest.raises(raydl.StateMismatchError):
        loader(sources.Tokens(prefix), 1).load_state_dict(state)


def test_sequences_that_no_document_holds_are_not_lost(written, tmp_path):
    """Some writers never end a document, and fairseq has none."""
    root, expected = written
    shutil.copy(root / f"{FIRST}.bin", tmp_path / "a.bin")
    whole = (root / f"{FIRST}.idx").read_bytes()
    head, body, firsts = whole[:26], whole[34 : -41 * 8], whole[-41 * 8 :]
    for count in (1, 40):
        (tmp_path / "a.idx").write_bytes(
            head + struct.pack("<Q", count) + body + firsts[: 8 * count]
        )
        assert documents(sources.Tokens(tmp_path)) == expected[FIRST]
    (tmp_path / "a.idx").write_bytes(head + body)
    assert documents(sources.Tokens(tmp_path)) == expected[FIRST]


def test_files_can_be_appended(written):
    def build(count):
        return loader(sources.Pack(sources.Tokens([written[0] / SECOND] * count), 16), 2)

    before = build(1)
    batches = iter(before)
    next(batches)
    after = build(2)
    after.load_state_dict(before.state_dict(), remix=True)
    assert len(after) == len(before)
    rest = [batch["input_ids"].tolist() for batch in batches]
    assert [batch["input_ids"].tolist() for batch in after] == rest
