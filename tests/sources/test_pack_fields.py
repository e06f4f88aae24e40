"""What travels with the tokens: labels, masks, other lists of numbers, and kept fields."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raydl
from raydl import sources
from raydl.errors import ArgumentError
from tests.helpers.streams import document
from tests.helpers.support import check_resumes_anywhere, loader

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")


@pytest.fixture(params=["list", "table", "jsonl"])
def stored(request, tmp_path):
    def store(rows):
        if request.param == "list":
            return rows
        if request.param == "table":
            names = {name for row in rows for name in row}
            return sources.Table(
                pa.table({name: [row.get(name) for row in rows] for name in names})
            )
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return sources.Stream(tmp_path / "rows.jsonl", shuffle_buffer=0)

    return store


def unpacked(made, *names):
    """Each piece's values of some per-token fields, sorted by its tokens."""
    found = []
    for batch in made:
        for row in np.flatnonzero(batch.valid):
            segments = batch["segment_ids"][row]
            assert (batch["labels"][row][segments == 0] == -100).all()
            for segment in range(1, int(segments.max()) + 1):
                own = [batch[name][row][segments == segment] for name in ("input_ids", *names)]
                found.append([values.tolist() for values in own])
    return sorted(found)


def packed(source, length=16, **options):
    return loader(sources.Pack(source, length, **options), 2)


def test_labels_and_other_lists_of_numbers_travel_with_the_tokens(stored):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "weights": [0.5, 1.0, 2.0]},
        {"input_ids": [4, 5], "labels": [4, 5], "weights": [3.0, 4.0]},
    ]
    for row in rows:
        row |= {"attention_mask": [1] * len(row["input_ids"]), "embedding": [0.1] * 7, "text": "a"}
    made = packed(stored(rows))
    assert list(next(iter(made))) == [
        "input_ids",
        "position_ids",
        "segment_ids",
        "labels",
        "weights",
    ]
    assert unpacked(made, "labels", "weights") == [
        [[1, 2, 3], [-100, -100, 3], [0.5, 1, 2]],
        [[4, 5], [-100, 5], [3, 4]],
    ]


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "assistant_masks"])
def test_a_loss_mask_makes_the_labels(stored, name):
    rows = [{"input_ids": [1, 2, 3], name: [1, 0, 1]}, {"input_ids": [4, 5]}]
    assert unpacked(packed(stored(rows), eos=9), "labels", name) == [
        [[1, 2, 3, 9], [-100, -100, 3, 9], [1, 0, 1, 1]],
        [[4, 5, 9], [-100, 5, 9], [1, 1, 1]],
    ]


def test_a_tokenizers_padding_is_left_out_on_either_side(stored):
    rows = [
        {"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0], "labels": [1, 2, 0]},
        {"input_ids": [0, 4, 9], "attention_mask": [0, 1, 1], "labels": [0, 4, 9]},
    ]
    expected = [[[1, 2, 9], [-100, 2, 9]], [[4, 9], [-100, 9]]]
    assert unpacked(packed(stored(rows), eos=9), "labels") == expected


def test_eos_is_added_once_and_trained_on_like_the_token_before_it(stored):
    rows = [
        {"input_ids": [1, 9], "labels": [1, 9]},
        {"input_ids": [2, 3], "labels": [2, -100]},
        {"input_ids": [4, 9, 5], "labels": [-100, 9, 5]},
    ]
    assert unpacked(packed(stored(rows), eos=9), "labels") == [
        [[1, 9], [-100, 9]],
        [[2, 3, 9], [-100, -100, -100]],
        [[4, 9, 5, 9], [-100, 9, 5, 9]],
    ]


def test_a_mix_of_chats_and_plain_text_has_labels_for_both():
    chats = [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "images": [b"x"]}] * 3
    text = sources.Table({"input_ids": [[1 << 40, 5]] * 3})
    made = packed(sources.Mix([chats, text]), keep="images")
    assert (
        unpacked(made, "labels")
        == [[[1, 2, 3], [-100, -100, 3]]] * 3 + [[[1 << 40, 5], [-100, 5]]] * 3
    )
    assert sorted(next(iter(made))["images"][0]) == [[]] * 3 + [[b"x"]] * 3


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=40),
    length=st.integers(2, 17),
    split=st.booleans(),
    too_long=st.sampled_from(["split", "truncate", "drop"]),
)
def test_every_value_stays_with_its_token(lengths, length, split, too_long):
    given = [document(number, each) for number, each in enumerate([1, *lengths], 1)]
    rows = [{"input_ids": own, "labels": [-t for t in own], "half": own} for own in given]
    made = packed(sources.Table(pa.Table.from_pylist(rows)), length, split=split, too_long=too_long)
    steps = len(made)
    found = unpacked(made, "labels", "half")
    for tokens, labels, half in found:
        assert labels == [-100, *(-token for token in tokens[1:])] and half == tokens
    left = {"split": None, "truncate": length, "drop": 0}[too_long]
    expected = [own[:left] if len(own) > length else own for own in given]
    assert [token for tokens, *_ in found for token in tokens] == [*itertools.chain(*expected)]
    assert made.metrics()["too_long"] == sum(each > length for each in lengths)
    assert made.metrics()["batches"] == steps


def test_a_chat_that_is_longer_than_a_row_is_not_cut_unasked(stored):
    rows = [{"input_ids": [7], "labels": [7]}, {"input_ids": [1] * 5, "labels": [-100] * 4 + [1]}]
    with pytest.raises(raydl.SampleError, match="5 tokens, and a row has 4.*too_long="):
        list(packed(stored(rows), 4, split=False))
    made = packed(stored(rows), 4, split=False, too_long="drop")
    assert unpacked(made) == [[[7]]]
    assert "Too long    1 documents" in made.stats()
    with pytest.raises(raydl.SampleError, match="5 tokens"):
        list(packed(stored([{"input_ids": [1] * 5}]), 4, too_long="error"))


def test_kept_fields_and_costs_follow_their_documents(stored):
    rows = [
        {"input_ids": document(n, 1 + n % 4), "id": n, "images": [f"{n}.jpg"] * (n % 3)}
        for n in range(60)
    ]

    def cost(row):
        return len(row["input_ids"]) + 5 * len(row["images"])

    source = stored(rows)
    build = lambda: packed(source, 24, keep=["id", "images"], cost=cost)  # noqa: E731
    seen = []
    for batch in build():
        for row, (ids, images) in enumerate(zip(batch["id"], batch["images"], strict=True)):
            tokens = batch["input_ids"][row][batch["segment_ids"][row] > 0].tolist()
            assert tokens == [token for n in ids for token in rows[n]["input_ids"]]
            assert [list(own) for own in images] == [rows[n]["images"] for n in ids]
            assert sum(cost(rows[n]) for n in ids) <= 24
            seen += ids
    assert sorted(seen) == list(range(60))
    check_resumes_anywhere(build, 5, worlds=(2,))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "'labels' has 1 values for 2 tokens"),
        ([{"input_ids": [1] * n, "w": [1] * min(n, 2)} for n in (1, 2, 3)], {}, "'w' has 2 values"),
        ([{"input_ids": [1, 2], "labels": [None, 2]}], {}, "'labels' has a null"),
        ([{"input_ids": [1, 2], "loss_mask": [None, 1]}], {}, "'loss_mask' has a null"),
        ([{"input_ids": [1, 2], "labels": [0.5, 2]}], {}, "not all whole numbers"),
        ([{"input_ids": [1, 2], "labels": [np.nan, 2]}], {}, "not all whole numbers"),
        ([{"input_ids": [1], "weights": [2]}, {"input_ids": [1]}], {}, "no 'weights', which other"),
        ([{"input_ids": [1]}], {"cost": lambda row: None}, "cost= gives None"),
        ([{"input_ids": [1]}], {"cost": lambda row: 17}, 'takes 17 tokens.*to "drop"\\.?$'),
        ([{"input_ids": [1] * 17, "id": 1}], {"keep": "id"}, "takes 17 tokens"),
    ],
)
def test_a_document_that_does_not_fit_its_fields_is_a_bad_sample(rows, options, message):
    with pytest.raises(raydl.SampleError, match=message):
        list(packed(rows, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "image"}, "keep names 'image', but the documents have only 'input_ids'"),
        ({"keep": "labels"}, "makes itself"),
        ({"too_long": "cut"}, "too_long must be one of"),
        ({"cost": len, "split": True}, "no known cost"),
        ({"cost": len, "too_long": "truncate"}, "no known cost"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        packed([{"input_ids": [1]}], **options)


@pytest.mark.parametrize(("length", "mean"), [(1024, 300), (2048, 150), (4096, 900), (8192, 500)])
def test_chats_fill_their_rows_and_the_length_is_exact(length, mean):
    lengths = np.random.default_rng(0).lognormal(np.log(mean) - 0.32, 0.8, 6000).astype(int)
    table = sources.Table({"input_ids": [np.ones(n, np.int32) for n in lengths.clip(8, length)]})
    made = loader(sources.Pack(table, length, split=False), 16)
    for epoch in range(2):
        made.set_epoch(epoch)
        steps = len(made)
        filled = [batch["segment_ids"] > 0 for batch in made]
        assert len(filled) == steps and torch.cat(filled).float().mean() > 0.99


def test_a_pack_has_a_length_only_where_counting_is_cheap():
    small = sources.Preprocess(range(100), [lambda row: {"input_ids": [1] * 3}])
    assert len(packed(small, 10)) == 15
    huge = sources.Function(lambda n: {"input_ids": [1] * 1000}, 10**9)
    with pytest.raises(TypeError, match="has no len"):
        len(packed(huge))


def test_lists_that_are_not_per_token_are_dropped(stored):
    documents = [
        {"input_ids": [1, 2, 3], "tags": [7] * (n % 4), "embedding": [0.5, 0.2]} for n in range(12)
    ]
    (batch,) = loader(sources.Pack(stored(documents), 36), 16)
    assert set(batch) == {"input_ids", "position_ids", "segment_ids", "labels"}
    assert (batch["segment_ids"] > 0).sum() == 36
