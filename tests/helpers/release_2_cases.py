"""Loaders whose states and batches the second release recorded, in tests/fixtures/release_2.

They use only public names, so that any release since can run them. The videos are lossless RGB,
so their pixels depend on no version of FFmpeg.
"""

import random
from pathlib import Path

from raydl import collate, samplers, sources
from raydl import transforms as T

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_2"


@sources.batched
def tokenize(rows):
    return {"input_ids": [list(text.encode()) for text in rows["text"].to_pylist()]}


def sometimes(row):
    return row if random.random() < 0.7 else None


def cases(root):
    """By name: a function that gives a source and options, and the steps before each state."""

    def text(folder, **options):
        options = {"shuffle_buffer": 32, "preprocess": [tokenize], **options}
        return sources.Stream(root / folder, **options)

    def corpora(**options):
        web = text("web", preprocess=[sometimes, tokenize], **options)
        return [web, text("code", **options)]

    def tokens():
        return sources.Tokens(root / "tokens/raw", 16, dtype="uint16")

    def frames(**options):
        source = sources.Frames(root / "videos/**/*.mp4")
        return source, {"sampler": samplers.Sequences(source.lengths, **options)}

    padded = {"collate": {"input_ids": collate.Padded()}}
    clips = [T.DecodeVideo(frames=4, stride=2), T.RandomCrop(12), T.RandomHorizontalFlip()]
    builders = {
        "Mix, endless": lambda: (sources.Mix(corpora(repeat=True), [3, 1]), padded),
        "Mix until the shortest": lambda: (sources.Mix(corpora(), [1, 1]), padded),
        "Mix until the longest": lambda: (sources.Mix(corpora(), until="longest"), padded),
        "Mix of packs and Tokens": lambda: (
            sources.Mix([sources.Pack(text("web"), 16), sources.Pack(tokens(), 16)]),
            {},
        ),
        "Pack": lambda: (sources.Pack(text("web"), 48, eos=256), {}),
        "Pack of whole documents": lambda: (sources.Pack(text("code"), 48, split=False), {}),
        "Pack of a Mix": lambda: (sources.Pack(sources.Mix(corpora(repeat=True)), 32, eos=256), {}),
        "Tokens": lambda: (tokens(), {}),
        "Tokens of npy": lambda: (sources.Tokens(root / "tokens/npy", 16), {}),
        "Tokens of llm.c": lambda: (sources.Tokens(root / "tokens/llmc", 16), {}),
        "Tokens of Megatron": lambda: (sources.Tokens(root / "tokens/megatron", 16, "int32"), {}),
        "video clips": lambda: (sources.VideoFolder(root / "videos"), {"transform": clips}),
        "Frames": lambda: frames(),
        "Frames, once": lambda: frames(repeat=False),
    }
    return {name: (build, (3, 11)) for name, build in builders.items()}
