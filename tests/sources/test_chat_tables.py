"""A table of chats, as LLaVA's is, mixes rows that name images with rows that are only text."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raydl import SampleError, collate, samplers, sources
from raydl import transforms as T
from tests.helpers.layouts import write
from tests.helpers.support import encode, loader, photo
from tests.helpers.vision_models import llava_processor, model_for

FILES = {"image": "imgs/{image}"}
IMAGES = {"a.jpg": encode(photo(30, 40, 0)), "b.jpg": encode(photo(50, 20, 1))}


@pytest.fixture(scope="module")
def processor():
    return llava_processor()


@pytest.fixture(autouse=True)
def _with_images(tmp_path, monkeypatch):
    write(tmp_path / "imgs", IMAGES)
    monkeypatch.chdir(tmp_path)


def chat(image=None, placeholders=None):
    if placeholders is None:
        placeholders = len(image) if isinstance(image, list) else int(bool(image))
    turns = [("human", "<image>\n" * placeholders + "What is this?"), ("gpt", "A blur.")]
    row = {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}
    return {**row, "image": image} if image else row


def table_of(chats, format="json"):
    if format == "parquet":
        columns = {name: [row.get(name) for row in chats] for name in chat("a.jpg")}
        pq.write_table(pa.table(columns), "llava.parquet")
        return sources.Parquet("llava.parquet", files=FILES)
    with open("llava.json", "w") as file:
        json.dump(chats, file)
    return sources.Table("llava.json", files=FILES)


def batches(source, processor, size, **options):
    steps = [T.Chat(processor), T.ProcessImages(processor)]
    options |= {"collate": collate.PaddedInputs(), "sampler": samplers.Sequential()}
    return list(loader(source, size, transform=steps, **options))


@pytest.mark.parametrize(
    ("names", "format"),
    [
        (["a.jpg", None, "b.jpg", None], "json"),
        ([None, None, "b.jpg", "a.jpg"], "json"),
        ([None, "a.jpg", ["b.jpg", "a.jpg"], None], "json"),
        ([None, None, "b.jpg", "a.jpg"], "parquet"),
    ],
)
def test_rows_with_any_number_of_images(processor, names, format):
    table = table_of(list(map(chat, names)), format)
    assert table[names.index(None)]["image"] is None
    lists = [[each] if isinstance(each, str) else each or [] for each in names]
    by_hand = [{**chat(own), "image": list(map(IMAGES.get, own))} for own in lists]
    for size in (1, 4):
        found = batches(table, processor, size)
        wanted = batches(sources.Function(by_hand.__getitem__, 4), processor, size)
        for one, other in zip(found, wanted, strict=True):
            assert one.keys() == other.keys()
            assert all(torch.equal(one[name], other[name]) for name in one.keys() - {"id"})
    assert len(found[0]["pixel_values"]) == sum(map(len, lists))


def test_packed_rows_train_the_model(processor):
    table = table_of([chat(), chat("a.jpg"), chat(), chat("b.jpg")])
    packed = sources.Pack(sources.Preprocess(table, [T.Chat(processor)]), 512, keep=["images"])
    batch = next(iter(loader(packed, 1, transform=[T.ProcessImages(processor)])))
    assert len(batch["pixel_values"]) > 0 and model_for(processor)(**batch).loss.isfinite()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(placeholders=1), "placeholder"),
        (chat("lost.jpg"), "lost.jpg does not exist"),
        (chat(["a.jpg", None]), "made from a null"),
    ],
)
def test_a_chat_that_lacks_its_image_is_a_bad_sample(processor, row, message):
    with pytest.raises(SampleError, match=message):
        batches(table_of([chat("a.jpg"), row]), processor, 2)


def test_without_chats_a_row_needs_its_file():
    table = table_of([{"image": "a.jpg", "label": 0}, {"label": 1}])
    with pytest.raises(SampleError, match="made from a null"):
        list(loader(table, 2))
