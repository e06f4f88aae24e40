"""`Flattened` as data. tests/integrations/test_fine_tuning.py gives its batches to a model."""

import json

import pytest
import torch

from raydl import collate, samplers, sources
from raydl.errors import ArgumentError, ArgumentTypeError
from tests.helpers.support import loader, shards
from tests.runtime.test_micro_batches import with_readers

DOCUMENTS = [[5, 6], [7, 8, 9], [4]]
EXPECTED = {
    "input_ids": [[5, 6, 7, 8, 9, 4]],
    "labels": [[-100, 6, -100, 8, 9, -100]],
    "position_ids": [[0, 1, 0, 1, 2, 0]],
    "cu_seq_lens_q": [0, 2, 5, 6],
    "cu_seq_lens_k": [0, 2, 5, 6],
    "max_length_q": 3,
    "max_length_k": 3,
    "use_cache": False,
}
PACKED = {
    "input_ids": [[5, 6, 7, 8, 9], [4, 0, 0, 0, 0]],
    "position_ids": [[0, 1, 0, 1, 2], [0, 0, 0, 0, 0]],
    "segment_ids": [[1, 1, 2, 2, 2], [1, 0, 0, 0, 0]],
}
PADDED = {
    "input_ids": [[0, 5, 6], [7, 8, 9], [0, 0, 4]],
    "attention_mask": [[0, 1, 1], [1, 1, 1], [0, 0, 1]],
}


def plain(batch):
    return {name: getattr(value, "tolist", lambda v=value: v)() for name, value in batch.items()}


def flattened(source, size=4, **options):
    return loader(
        source, size, sampler=samplers.Sequential(), collate=collate.Flattened(), **options
    )


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize(
    "source",
    [
        [{"input_ids": ids, "text": "unused", "scores": [1.5]} for ids in [*DOCUMENTS, []]],
        [{"input_ids": torch.tensor(ids, dtype=torch.int16)} for ids in DOCUMENTS],
        sources.Table({"input_ids": DOCUMENTS}),
        sources.Table(PACKED),
        sources.Table({name: PACKED[name] for name in ("input_ids", "segment_ids")}),
        sources.Table(PADDED),
    ],
)
def test_documents_packed_rows_and_padded_rows_give_one_row(source, last_batch):
    (batch,) = flattened(source, last_batch=last_batch)
    assert plain(batch) == EXPECTED
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert plain(batch.to("cpu")) == EXPECTED


def test_labels_masks_and_further_fields():
    rows = [
        {"input_ids": [1, 2, 3], "labels": [1, -100, 3], "loss_mask": [1, 1, 1], "w": [0.5] * 3},
        {"input_ids": [4, 5, 6], "labels": [4, 5, 6], "loss_mask": [1, 1, 0], "w": [2.0] * 3},
    ]
    batch = plain(collate.Flattened(keep=["w"], seq_idx=True)(rows))
    assert batch["labels"] == [[-100, -100, 3, -100, 5, -100]]
    assert batch["w"] == [[0.5, 0.5, 0.5, 2, 2, 2]]
    assert batch["seq_idx"] == [[0, 0, 0, 1, 1, 1]]
    assert rows[1]["labels"] == [4, 5, 6]


def test_a_rank_with_only_a_filler_has_no_label():
    first, second = (next(iter(each)) for each in shards(flattened([{"input_ids": [5, 6]}]), 2))
    assert first["labels"].tolist() == [[-100, 6]]
    assert (second["input_ids"].tolist(), second["labels"].tolist()) == ([[5, 6]], [[-100, -100]])


def test_the_pieces_of_several_readers_are_flattened_together(tmp_path):
    for number in range(2):
        rows = [{"input_ids": [number] * (n + 1), "text": "a"} for n in range(5)]
        (tmp_path / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    documents = sources.Stream(tmp_path, shuffle_buffer=0, lanes=2)
    for source in (documents, sources.Pack(documents, 6)):
        made = loader(source, 4, collate=collate.Flattened())
        assert list(map(plain, with_readers(made.iterator(), 2))) == list(map(plain, made))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}], "needs the field 'input_ids', but the samples have 'text'"),
        ([([1, 2], 0)], "needs the field 'input_ids'"),
        ([{"input_ids": [1, 2], "labels": 0}], "sample 0 has no value for each token in 'labels'"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [1]}], "sample 1 has 1 tokens, but 0"),
        ([{"input_ids": [1.5]}], "an integer for each token"),
        ([{"input_ids": []}], "has no token"),
    ],
)
def test_bad_samples_are_named(rows, message):
    with pytest.raises(ArgumentError, match=message):
        list(flattened(rows))


def test_uses_that_need_a_row_for_each_sample_are_refused():
    rows = [{"input_ids": [1, 2]}]
    with pytest.raises(ArgumentTypeError, match="joins all fields"):
        loader(rows, 1, collate={"input_ids": collate.Flattened()})
    with pytest.raises(ArgumentError, match="meta cannot"):
        flattened(rows, meta=["valid"])
    with pytest.raises(ArgumentError, match="flattened batch"):
        list(flattened(rows).iterator().iter_rows())
