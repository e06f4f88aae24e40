"""Chats with images reach a model as its Transformers processor would have given them."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, BadImage, DataError, SampleError, StateMismatchError
from raydl.imaging import encoded
from testbed.writers import write_tar
from tests.helpers.chats import write_lines
from tests.helpers.support import encode, loader, photo
from tests.helpers.vision_models import llava_processor, model_for, qwen_processor

RNG = np.random.default_rng(0)
PROCESSORS = {
    "Qwen2-VL": qwen_processor,
    "Qwen2.5-VL": lambda: qwen_processor("Qwen2_5_VLProcessor"),
    "Qwen3-VL": lambda: qwen_processor("Qwen3VLProcessor"),
    "LLaVA": llava_processor,
}


def _files():
    clear = photo(33, 50, 2).convert("RGBA")
    clear.putalpha(photo(33, 50, 3).convert("L"))
    exif = Image.Exif()
    exif[0x0112] = 6
    return [
        encode(photo(48, 70, 0)),
        encode(photo(9, 14, 1).convert("L"), "PNG"),
        encode(clear, "PNG"),
        encode(photo(61, 20, 4), "WEBP"),
        encode(photo(30, 75, 5), exif=exif),
    ]


FILES = _files()
TURNED = 4
NUMBERS = [[], [0], [1, 2], [], [3, 0, 1], [2]]  # The images of each chat.


def upright(number):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[number])))


def messages(chat, image=lambda number: {}):
    """The first image comes in the first question, and any others in the second."""
    parts = [{"type": "image", **image(number)} for number in NUMBERS[chat]]
    turns = [
        ("user", [*parts[:1], {"type": "text", "text": f"What is {chat}?"}]),
        ("assistant", [{"type": "text", "text": "A cat" + "!" * chat}]),
        ("user", [{"type": "text", "text": "And"}, *parts[1:]]),
        ("assistant", [{"type": "text", "text": "A dog"}]),
    ]
    return [{"role": role, "content": content} for role, content in turns]


def row(chat, image=FILES.__getitem__):
    return {"messages": messages(chat), "images": list(map(image, NUMBERS[chat]))}


ROWS = list(map(row, range(len(NUMBERS))))


def processed(processor, chats):
    text = [processor.apply_chat_template(messages(chat)) for chat in chats]
    images = [upright(number) for chat in chats for number in NUMBERS[chat]]
    return processor(text=text, images=images or None, padding=True, return_tensors="pt")


def assert_same_images(batch, expected):
    for name in ("pixel_values", "image_grid_thw"):
        assert (name in batch) == (name in expected)
        if name in expected:
            torch.testing.assert_close(batch[name], expected[name], atol=1e-5, rtol=0)


def chats_in(batch, processor):
    text = processor.decode(batch["input_ids"][0])
    return [int(part[0]) for part in text.split("What is ")[1:]]


def packed(source, processor, length=400, **options):
    pack = sources.Pack(source, length, split=False, keep=["images"])
    return loader(pack, 2, transform=[T.ProcessImages(processor)], **options)


def test_sizes_are_those_of_smart_resize():
    chance = np.random.default_rng(0)
    for step, least, most in [
        (28, 3136, 1003520),
        (32, 65536, 65536),
        (14, 1, 196),
        (16, 256, 9e6),
    ]:
        resize = T.ResizeToBudget(int(most), step, least)
        sizes = np.exp(chance.uniform(0, 9, (2000, 2))).astype(int).tolist()
        for size in [*sizes, *([step * n + step // 2] * 2 for n in range(9))]:
            if max(size) / min(size) > 200:
                with pytest.raises(BadImage, match="200 times"):
                    resize.output_size(*size)
            else:
                assert resize.output_size(*size) == smart_resize(*size, step, least, most)


@pytest.mark.parametrize(
    "make",
    [
        qwen_processor,
        lambda: qwen_processor(merge_size=1, temporal_patch_size=1, do_normalize=False),
        llava_processor,
        lambda: llava_processor(size={"shortest_edge": 19}),
        lambda: llava_processor("LlavaImageProcessor", do_pad=True),
        lambda: llava_processor("SiglipImageProcessor", size={"height": 24, "width": 24}),
    ],
)
def test_padded_batches_are_the_processors_own(make):
    processor = make()
    steps = pickle.loads(pickle.dumps([T.Chat(processor), T.ProcessImages(processor)]))
    order = [1, 2, 0, 3, 4, 5]  # The second batch has no image.
    for batch in loader(ROWS, 2, sampler=order, transform=steps, collate=collate.PaddedInputs()):
        expected = processed(processor, batch.indices.tolist())
        assert set(batch) == {*expected, "labels"}
        assert_same_images(batch, expected)
        for name in expected.keys() - {"pixel_values"}:
            assert batch[name].equal(expected[name])
        for chat, labels in zip(batch.indices.tolist(), batch["labels"], strict=True):
            trained = processor.decode(labels[labels != -100], skip_special_tokens=True)
            assert "".join(trained.split()) == f"Acat{'!' * chat}Adog"


@pytest.mark.parametrize("name", PROCESSORS)
def test_packed_rows_give_the_loss_of_each_chat_alone(name):
    processor = PROCESSORS[name]()
    model = model_for(processor)
    chat = T.Chat(processor)
    source = sources.Preprocess(ROWS, [chat], lanes=1)
    text_only = sources.Preprocess([ROWS[0], ROWS[3]] * 2, [chat], lanes=1)
    batches = [next(iter(packed(each, processor))) for each in (source, text_only)]
    for batch in batches:
        chats = chats_in(batch, processor)
        assert len(chats) > 2
        assert_same_images(batch, processed(processor, chats))
        assert not {"pixel_values", "cu_seq_lens_q"} <= set(batch)
        with torch.no_grad():
            together = model(**batch)
            alone = []
            for number in chats:
                labels = torch.tensor(chat(ROWS[number], RNG)["labels"])[None]
                output = model(**processed(processor, [number]), labels=labels)
                alone.append((output.logits, output.loss, (labels != -100).sum()))
        logits, losses, counts = zip(*alone, strict=True)
        torch.testing.assert_close(together.logits, torch.cat(logits, 1), atol=2e-3, rtol=0)
        assert together.loss.item() == pytest.approx(np.average(losses, weights=counts), abs=1e-4)


def test_a_turned_photo_is_counted_upright_and_without_decoding(monkeypatch):
    processor = qwen_processor()
    text = "<|image_pad|> and <|image_pad|>"
    expected = processor(text=[text], images=[upright(TURNED), upright(2)], return_tensors="np")
    with monkeypatch.context() as patch:
        patch.delattr(encoded, "pillow_pixels")
        tokens = T.Tokenize(processor)({"text": text, "images": [FILES[TURNED], FILES[2]]}, RNG)
    found = T.ProcessImages(processor)(tokens, RNG)
    assert np.array_equal(found["input_ids"], expected["input_ids"][0])
    assert np.array_equal(found["image_grid_thw"], expected["image_grid_thw"])
    assert np.abs(found["pixel_values"] - expected["pixel_values"]).mean() < 0.01
    assert (tokens["labels"] == -100).tolist() == (found["mm_token_type_ids"] == 1).tolist()


@pytest.mark.parametrize("form", ["paths", "parts", "openai", "structs", "sharegpt", "tar"])
def test_every_stored_form_gives_the_same_batches(form, tmp_path):
    processor = qwen_processor()
    chats = range(len(NUMBERS))
    for number, data in enumerate(FILES):
        (tmp_path / f"{number}.img").write_bytes(data)
    name = "{}.img".format
    steps = [T.Chat(processor, image_root=tmp_path)]
    path = tmp_path / "a.jsonl"
    if form == "paths":
        rows = [
            row(chat, name) if NUMBERS[chat] else {"messages": messages(chat)} for chat in chats
        ]
        write_lines(path, rows)
    elif form in ("parts", "openai"):
        parts = {
            "parts": lambda number: {"image": name(number)},
            "openai": lambda number: {"type": "image_url", "image_url": {"url": name(number)}},
        }
        write_lines(path, [{"messages": messages(chat, parts[form])} for chat in chats])
    elif form == "sharegpt":
        rows = [{"conversations": [], "image": row(chat, name)["images"]} for chat in chats]
        for chat, own in enumerate(rows):
            for message in messages(chat):
                value = "".join(part.get("text", "<image>") for part in message["content"])
                own["conversations"].append({"from": message["role"], "value": value})
        write_lines(path, rows)
    elif form == "structs":
        path = tmp_path / "a.parquet"
        rows = [row(chat, lambda n: {"bytes": FILES[n], "path": "gone"}) for chat in chats]
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path = tmp_path / "a.tar"
        samples = [{f"{n}.jpg": data for n, data in enumerate(each["images"])} for each in ROWS]
        write_tar(path, [{"json": messages(chat), **samples[chat]} for chat in chats])

        def gather(sample):
            images = [sample[name] for name in sorted(sample) if name.endswith("jpg")]
            return {"messages": sample["json"], "images": list(filter(None, images))}

        steps.insert(0, gather)

    made = packed(sources.Stream(path, shuffle_buffer=0, preprocess=steps), processor, 200)
    seen = set()
    for _, batch in zip(range(3), made, strict=False):
        found = chats_in(batch, processor)
        expected = processed(processor, found)
        assert batch["input_ids"][0].equal(expected["input_ids"][expected["attention_mask"] == 1])
        assert_same_images(batch, expected)
        seen |= set(found)
    assert seen & {2, 4}


def test_a_state_knows_the_budget():
    def build(max_pixels):
        processor = qwen_processor(max_pixels=max_pixels)
        return packed(sources.Preprocess(ROWS, [T.Chat(processor)], lanes=1), processor, 200)

    first = build(1536)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    resumed = build(1536)
    resumed.load_state_dict(state)
    expected = next(batches)
    found = next(iter(resumed))
    assert found["input_ids"].equal(expected["input_ids"])
    assert_same_images(found, expected)
    with pytest.raises(StateMismatchError):
        build(1600).load_state_dict(state)


def test_each_micro_batch_has_its_own_images():
    processor = qwen_processor()
    chats = sources.Preprocess(ROWS, [T.Chat(processor)], lanes=1)
    seen = []
    for batch in packed(chats, processor, 200, micro_batch_size=1):
        own = chats_in(batch, processor)
        assert batch["position_ids"].shape[2] <= 200
        assert_same_images(batch, processed(processor, own))
        seen += own
    assert set(seen) == set(range(len(ROWS)))


def test_images_may_be_augmented_first():
    processor = qwen_processor()
    steps = [T.Chat(processor), T.Decode("images"), T.RandomHorizontalFlip(1, field="images")]
    steps.append(T.ProcessImages(processor))
    (batch,) = loader(ROWS[:2], 2, sampler=samplers.Sequential(), transform=steps)
    expected = processor.image_processor(ImageOps.mirror(upright(0)), return_tensors="pt")
    assert (batch["pixel_values"] - expected["pixel_values"]).abs().max() < 0.02

    steps[2] = T.CenterCrop(16, field="images")
    with pytest.raises(SampleError, match=r"need \[4\] tokens, but its text has \[20\]"):
        list(loader(ROWS[:2], 2, transform=steps))


@pytest.mark.parametrize("make", [qwen_processor, llava_processor])
def test_bad_rows(make):
    chat = T.Chat(make(), train_on="all")
    good = chat(ROWS[2], RNG)
    assert ((good["labels"] == -100) == (good["mm_token_type_ids"] == 1)).all()
    video = [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]
    for change, error, message in [
        ({"images": FILES[:1]}, DataError, "1 images, but 2 placeholders"),
        ({"images": FILES[:3]}, DataError, "3 images, but 2 placeholders"),
        ({"images": None}, DataError, "0 images, but 2 placeholders"),
        ({"images": [FILES[0], None]}, BadImage, "missing"),
        ({"images": [FILES[0], b"text"]}, BadImage, "image 1: it is no image"),
        ({"images": [FILES[0], "gone.jpg"]}, DataError, "gone.jpg"),
        ({"messages": video}, DataError, "only images"),
    ]:
        with pytest.raises(error, match=message):
            chat(ROWS[2] | change, RNG)


def test_images_are_never_lost_in_silence():
    processor = qwen_processor()
    chats = sources.Preprocess(ROWS, [T.Chat(processor)], lanes=1)
    with pytest.raises(ArgumentError, match=r"keep=\[.images.\]"):
        next(iter(loader(sources.Pack(chats, 400, split=False), 2)))
    with pytest.raises(ArgumentError, match="ProcessImages"):
        next(iter(loader(chats, 2, collate=collate.Flattened())))
    with pytest.raises(ArgumentError, match="ProcessImages"):
        list(loader(sources.Pack(chats, 400, keep=["images"]), 1))
    without_room = [T.Chat(processor.tokenizer, chat_template=processor.chat_template)]
    with pytest.raises(SampleError, match="same processor"):
        list(loader(ROWS, 2, transform=[*without_room, T.ProcessImages(processor)]))


def test_processors_that_do_something_else_are_refused():
    class Mirroring(transformers.CLIPImageProcessor):
        def center_crop(self, image, size, **options):
            return super().center_crop(image, size, **options).flip(-1)

    processor = llava_processor()
    processor.image_processor = Mirroring(size={"shortest_edge": 24}, crop_size=24)
    with pytest.raises(ArgumentError, match="other pixel_values"):
        T.ProcessImages(processor)
    unknown = transformers.CLIPProcessor(processor.image_processor, processor.tokenizer)
    with pytest.raises(ArgumentError, match="but not CLIPProcessor"):
        T.Chat(unknown)
