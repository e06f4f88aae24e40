"""The speech recipe trains Transformers' Whisper."""

from examples import speech
from tests.helpers.support import IN_PROCESS


def test_the_batches_are_what_whisper_takes(tmp_path):
    clips = speech.write_sounds(tmp_path, 8)
    tokenizer = speech.make_tokenizer()
    (batch,) = speech.make_loader(clips, tokenizer, global_batch_size=8, readers=IN_PROCESS)
    assert batch["input_features"].shape == (8, 80, 3000)
    for index, mask, labels in zip(
        batch.indices.tolist(), batch["attention_mask"], batch["labels"], strict=True
    ):
        text = clips[index]["text"]
        assert mask.sum() == 30 * len(text.split())
        assert tokenizer.decode(labels[labels != -100]) == f"{text} <end>"


def test_it_learns(tmp_path):
    losses = speech.main(tmp_path, epochs=6, readers=IN_PROCESS)
    assert losses[-1] < losses[0] / 2
