"""Random clips, consecutive frames, audio files, segments of them and their spectrograms."""

import io
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision.transforms import v2

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import endless, repeated_rate, steady_rate
from benchmarks.settings import Settings
from raydl import collate, samplers, sources
from raydl import transforms as T

VIDEOS, LENGTH, HEIGHT, WIDTH, GOP = 16, 300, 360, 640, 60
FRAMES, STRIDE, SIDE, CLIPS_A_BATCH = 16, 2, 224, 8
SPAN = (FRAMES - 1) * STRIDE + 1
RATE, SOUNDS_A_BATCH = 16_000, 32
RECORDINGS, RECORDING_SECONDS, SEGMENTS = 4, 15 * 60, 25_600
AUGMENT = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])


def write_videos(settings: Settings) -> list[str]:
    """A camera pans and zooms over a photo, with some noise. H.264 with B-frames."""
    noise = np.random.default_rng(0).integers(0, 8, (7, HEIGHT, WIDTH, 3), np.uint8)
    paths = [settings.scratch / f"{number:02}.mp4" for number in range(VIDEOS)]
    for number, path in enumerate(paths[:4]):
        photo = Image.open(io.BytesIO(settings.photos[50 * number % len(settings.photos)]["image"]))
        photo = photo.convert("RGB").resize((2 * WIDTH, 2 * HEIGHT))
        with av.open(path, "w") as container:
            options = {"g": str(GOP), "preset": "veryfast"}
            stream = container.add_stream("h264", rate=30, options=options)
            stream.height, stream.width = HEIGHT, WIDTH
            for time in range(LENGTH):
                box = (1.3 * time, 0.7 * time, WIDTH + 2 * time, HEIGHT + 1.1 * time)
                view = np.asarray(photo.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, box))
                frame = av.VideoFrame.from_ndarray(view.clip(0, 248) + noise[time % 7])
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    for number, path in enumerate(paths[4:]):
        path.write_bytes(paths[number % 4].read_bytes())
    return list(map(str, paths))


def clip_by_pyav(path: str) -> torch.Tensor:
    """It trusts the frame rate, seeks, and converts only the frames that it keeps."""
    with av.open(path) as container:
        stream, reformatter = container.streams.video[0], VideoReformatter()
        stream.codec_context.thread_count = 1
        tick = int(1 / (stream.average_rate * stream.time_base))
        start = random.randrange(stream.frames - SPAN + 1) * tick
        container.seek(start, stream=stream)
        ahead = itertools.dropwhile(lambda frame: frame.pts < start, container.decode(stream))
        kept = itertools.islice(ahead, 0, SPAN, STRIDE)
        frames = [reformatter.reformat(f, format="rgb24", threads=1).to_ndarray() for f in kept]
    return AUGMENT(torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))


def clip_by_torchcodec(path: str) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    start = random.randrange(len(decoder) - SPAN + 1)
    return AUGMENT(decoder.get_frames_in_range(start, start + SPAN, STRIDE).data)


class _Files:
    def __init__(self, paths: list[Any], load: Callable[[Any], Any]) -> None:
        self._paths, self._load = paths, load

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Any:
        return self._load(self._paths[index])


def _data_loader(dataset: Any, batch_size: int | None, workers: int = CORES, **options: Any) -> Any:
    return DataLoader(
        dataset, batch_size, num_workers=workers, persistent_workers=workers > 0, **options
    )


def _race(
    title: str, loaders: dict[str, Iterable[Any]], unit: str, settings: Settings, count: int = 4
) -> Comparison:
    def touch(batch: Any) -> int:
        if isinstance(batch, int):
            return batch
        values = next(iter(batch.values())) if isinstance(batch, dict) else batch
        values.numpy().reshape(-1)[::1024].sum()
        return len(values)

    def rate(loader: Iterable[Any]) -> float:
        return steady_rate(endless(loader), touch, count, count, 3 * settings.seconds)

    contenders = {name: partial(rate, loader) for name, loader in loaders.items()}
    return compare(title, contenders, next(iter(loaders)), settings.rounds, f"{unit} a second")


def video(settings: Settings) -> list[Comparison]:
    paths = write_videos(settings)
    return [_clips(paths * 200, settings), _frames(paths, settings)]


def _clips(paths: list[str], settings: Settings) -> Comparison:
    steps = [T.DecodeVideo(frames=FRAMES, stride=STRIDE), T.RandomResizedCrop(SIDE)]
    ours = raydl.Loader(
        sources.Table({"path": paths}, files={"video": "{path}"}),
        global_batch_size=CLIPS_A_BATCH,
        transform=[*steps, T.RandomHorizontalFlip(), T.Select("video")],
    )
    peers = {
        f"DataLoader, {name}": _data_loader(_Files(paths, load), CLIPS_A_BATCH, shuffle=True)
        for name, load in (("torchcodec", clip_by_torchcodec), ("PyAV", clip_by_pyav))
    }
    with ours:
        return _race("Random clips", {**peers, "raydl": ours}, "clips", settings)


class _Straight(IterableDataset):
    """Each worker decodes whole files to RGB, and sends only how many frames it has done."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def __iter__(self) -> Iterator[int]:
        for path in itertools.cycle(self._paths[get_worker_info().id :: CORES]):
            with av.open(path) as container:
                stream, reformatter = container.streams.video[0], VideoReformatter()
                stream.codec_context.thread_count = 1
                for number, frame in enumerate(container.decode(stream), 1):
                    reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    if number % 50 == 0:
                        yield 50


def _frames(paths: list[str], settings: Settings) -> Comparison:
    frames = sources.Frames(paths)
    sampler = samplers.Sequences(frames.lengths)
    with raydl.Loader(frames, global_batch_size=8, sampler=sampler) as ours:
        loaders = {"Decoding straight through": _data_loader(_Straight(paths), None), "raydl": ours}
        return _race("Consecutive frames", loaders, "frames", settings, 16)


def _sound(path: str) -> torch.Tensor:
    return torch.from_numpy(soundfile.read(path, dtype="float32")[0])


def _padded(sounds: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    values = torch.nn.utils.rnn.pad_sequence(sounds, batch_first=True)
    mask = np.arange(values.shape[1]) < np.array(list(map(len, sounds)))[:, None]
    return {"audio": values, "audio_mask": torch.from_numpy(mask)}


def _voice(length: int, chance: np.random.Generator) -> np.ndarray:
    time = np.arange(length) / RATE
    voice = np.sin(900 * time + 30 * np.sin(5 * time)) * np.sin(7 * time) / 3
    return voice + chance.normal(0, 0.01, length)


def audio(settings: Settings) -> list[Comparison]:
    utterances = [_utterances(kind, settings) for kind in ("wav", "flac", "mp3")]
    return [*utterances, *(_segments(kind, settings) for kind in ("wav", "flac"))]


def log_mel(settings: Settings) -> list[Comparison]:
    """On one thread, from samples in memory. The peers work sound by sound, or on a batch."""
    import torchaudio
    from transformers import WhisperFeatureExtractor

    chance = np.random.default_rng(0)
    lengths = chance.integers(2 * RATE, 15 * RATE, 8)
    short = [_voice(length, chance).astype(np.float32) for length in lengths]
    full = [_voice(30 * RATE, chance).astype(np.float32) for _ in short]
    extract = partial(WhisperFeatureExtractor(), sampling_rate=RATE)
    options = {"n_fft": 512, "win_length": 400, "hop_length": 160, "n_mels": 80}
    mels = torchaudio.transforms.MelSpectrogram(**options)

    def by_torchaudio(sound: np.ndarray) -> torch.Tensor:
        return mels(torch.from_numpy(sound)).clamp_(min=1e-10).log_()

    whisper = {"Transformers": _one_by_one(extract), "Transformers, batched": extract}
    plain = {"torchaudio": _one_by_one(by_torchaudio)}
    batched = {"torchaudio, batched": lambda sounds: by_torchaudio(np.stack(sounds))}
    races = [
        ("Whisper's features, 2 to 15 s", short, T.LogMel.whisper(), whisper),
        ("Whisper's features, 30 s", full, T.LogMel.whisper(), whisper),
        ("Log-mel, 2 to 15 s", short, T.LogMel(**options), plain),
        ("Log-mel, 30 s", full, T.LogMel(**options), plain | batched),
    ]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [_race_features(*race, settings) for race in races]
    finally:
        torch.set_num_threads(threads)


_OfSounds = Callable[[list[np.ndarray]], object]


def _one_by_one(function: Callable[[np.ndarray], object]) -> _OfSounds:
    return lambda sounds: list(map(function, sounds))


def _race_features(
    title: str,
    sounds: list[np.ndarray],
    step: T.LogMel,
    peers: dict[str, _OfSounds],
    settings: Settings,
) -> Comparison:
    chance = np.random.default_rng(0)
    functions = {**peers, "raydl": _one_by_one(lambda sound: step({"audio": sound}, chance))}

    def rate(function: _OfSounds) -> float:
        def work() -> int:
            function(sounds)
            return len(sounds)

        return repeated_rate(work, settings.seconds / 3)

    contenders = {name: partial(rate, function) for name, function in functions.items()}
    return compare(title, contenders, next(iter(peers)), settings.rounds, "sounds a second")


def _utterances(kind: str, settings: Settings) -> Comparison:
    """Whole files of 2 to 15 seconds."""
    chance = np.random.default_rng(0)
    paths = [str(Path(settings.scratch, f"{number}.{kind}")) for number in range(64)]
    for path in paths:
        soundfile.write(path, _voice(chance.integers(2 * RATE, 15 * RATE), chance), RATE)
    source = sources.Table({"path": paths * 400}, files={"audio": "{path}"})
    files = _Files(paths * 400, _sound)
    return _race_sounds(kind.upper(), source, T.DecodeAudio(), files, "files", settings)


class _Segment(NamedTuple):
    path: str
    start: float
    seconds: float


def _segment(segment: _Segment) -> torch.Tensor:
    start = round(segment.start * RATE)
    length = round(segment.seconds * RATE)
    return torch.from_numpy(soundfile.read(segment.path, length, start=start, dtype="float32")[0])


def _segments(kind: str, settings: Settings) -> Comparison:
    """Parts of 2 to 10 seconds, anywhere in recordings of 15 minutes."""
    chance = np.random.default_rng(0)
    paths = [Path(settings.scratch, f"long{number}.{kind}") for number in range(RECORDINGS)]
    soundfile.write(paths[0], _voice(RECORDING_SECONDS * RATE, chance), RATE)
    for path in paths[1:]:
        path.write_bytes(paths[0].read_bytes())
    table = {
        "path": [str(paths[number % RECORDINGS]) for number in range(SEGMENTS)],
        "start": chance.uniform(0, RECORDING_SECONDS - 10, SEGMENTS).tolist(),
        "seconds": chance.uniform(2, 10, SEGMENTS).tolist(),
    }
    source = sources.Table(table, files={"audio": "{path}"})
    step = T.DecodeAudio(start="start", seconds="seconds")
    files = _Files(list(map(_Segment, *table.values())), _segment)
    return _race_sounds(f"Segments of {kind.upper()}", source, step, files, "segments", settings)


def _race_sounds(
    title: str, source: Any, step: T.DecodeAudio, files: _Files, unit: str, settings: Settings
) -> Comparison:
    """Both sides pad the sounds, and give a mask."""
    peer = partial(_data_loader, files, SOUNDS_A_BATCH, shuffle=True, collate_fn=_padded)
    peers = {"DataLoader, soundfile": peer(), "The same, no workers": peer(workers=0)}
    ours = raydl.Loader(
        source,
        global_batch_size=SOUNDS_A_BATCH,
        transform=[step, T.Select("audio")],
        collate={"audio": collate.Padded()},
    )
    with ours:
        return _race(title, {**peers, "raydl": ours}, unit, settings, 8)
