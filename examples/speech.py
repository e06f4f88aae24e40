"""Trains a tiny Whisper to transcribe a language of whistles, whose recordings it writes itself.

python -m examples.speech

To fine-tune the real one, take the model and the tokenizer from `from_pretrained`.
"""

import argparse
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, WhisperConfig, WhisperForConditionalGeneration

import raydl
from raydl import collate, samplers, sources
from raydl import transforms as T

HERTZ = {"do": 262, "mi": 660, "sol": 1568, "si": 3951}
SPECIAL = ["<start>", "<end>", "<pad>"]
RECORDED_RATE = 22_050
SECONDS = 1  # The longest sound that the tiny model takes. The real one takes 30.


def make_loader(clips: sources.Table, tokenizer: Any, seconds: int = 30, **options: Any) -> Any:
    steps = [
        T.DecodeAudio(sample_rate=16_000),
        T.LogMel.whisper(seconds=seconds),
        T.SpecAugment(n_time_masks=2, time_mask_param=50, n_freq_masks=1, freq_mask_param=9, p=0.1),
        T.Tokenize(tokenizer),
        T.Map(lambda row: {"input_features": row["audio"], "labels": row["input_ids"][1:]}),
    ]
    padded = {
        "input_features": collate.Padded(mask="attention_mask"),
        "labels": collate.Padded(value=-100, mask=False),
    }
    sampler = samplers.Bucketed(clips.column("seconds"))
    return raydl.Loader(clips, sampler=sampler, transform=steps, collate=padded, **options)


def write_sounds(folder: Path, count: int) -> sources.Table:
    """Each says one to three words, and each word is a whistle of its own pitch."""
    chance = np.random.default_rng(0)
    time = np.arange(RECORDED_RATE * 3 // 10) / RECORDED_RATE
    columns: dict[str, list[Any]] = {"path": [], "text": [], "seconds": []}
    for number in range(count):
        words = chance.choice(list(HERTZ), chance.integers(1, 4))
        whistles = [
            np.sin(2 * np.pi * HERTZ[word] * time) * np.hanning(len(time)) for word in words
        ]
        sound = np.concatenate(whistles) / 2
        sound += chance.normal(0, 0.003, len(sound))
        path = str(folder / f"{number}.wav")
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, RECORDED_RATE, len(sound), "NONE", ""))
            file.writeframes((sound * 2**15).astype("<i2").tobytes())
        columns["path"].append(path)
        columns["text"].append(" ".join(words))
        columns["seconds"].append(len(sound) / RECORDED_RATE)
    return sources.Table(columns, files={"audio": "{path}"})


def make_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *HERTZ])}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", special_tokens=[("<start>", 0), ("<end>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def make_model() -> WhisperForConditionalGeneration:
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = WhisperConfig(
        vocab_size=len(SPECIAL) + len(HERTZ),
        d_model=32,
        max_source_positions=50 * SECONDS,
        decoder_start_token_id=0,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=2,
        begin_suppress_tokens=None,
        init_std=0.1,
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return WhisperForConditionalGeneration(config)


def main(folder: Path, epochs: int = 20, **options: Any) -> list[float]:
    """Returns the mean loss of each epoch."""
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    clips = write_sounds(folder, 128)
    means = []
    with make_loader(clips, make_tokenizer(), SECONDS, global_batch_size=16, **options) as loader:
        for epoch in range(epochs):
            losses = []
            for batch in loader:
                loss = model(**batch).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            means.append(float(np.mean(losses)))
            print(f"epoch {epoch}: loss {means[-1]:.3f}")
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().epochs)
