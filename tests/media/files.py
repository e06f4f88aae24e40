"""Files made, and decoded for comparison, by the ffmpeg program."""

import io

import numpy as np
import soundfile

from raydl import sources
from raydl import transforms as T
from testbed.programs import ffmpeg
from tests.helpers.support import loader

HEIGHT, WIDTH, COUNT = 64, 96, 40
H264 = "-c:v libx264 -g 12 -bf 3 -b_strategy 0 -sc_threshold 0 -pix_fmt yuv420p"


def make(path, options=H264, count=COUNT, size=f"{WIDTH}x{HEIGHT}"):
    """Every frame differs clearly from every other."""
    scene = f"testsrc2=s={size}:r=25,scroll=h=0.021:v=0.013"
    ffmpeg("-f", "lavfi", "-i", scene, "-frames:v", count, *options.split(), path)
    return path


def copied(path, name, before="", after=""):
    ffmpeg(*before.split(), "-i", path, "-c", "copy", *after.split(), path.with_name(name))
    return path.with_name(name)


def played(path, size=(HEIGHT, WIDTH)):
    """All frames from the start, as (T, C, H, W)."""
    options = "-fps_mode passthrough -sws_flags bilinear -f rawvideo -pix_fmt rgb24 -"
    frames = np.frombuffer(ffmpeg("-i", path, *options.split()), np.uint8)
    return frames.reshape(-1, *size, 3).transpose(0, 3, 1, 2)


def table(path, **columns):
    rows = len(next(iter(columns.values()), [0]))
    return sources.Table({"path": [str(path)] * rows, **columns}, files={"video": "{path}"})


def first_batch(source, *steps, **options):
    options = {"transform": steps, "sampler": range(len(source)), **options}
    return next(iter(loader(source, len(source), **options)))


def decoded(value, **options):
    return first_batch([{"audio": value}], T.DecodeAudio(**options))["audio"][0].numpy()


def wav(values, rate=8000, subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, values, rate, subtype, format="WAV")
    return file.getvalue()


def error(ours, theirs):
    """The mean difference of the worst frame."""
    assert ours.shape == theirs.shape
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean(axis=(-3, -2, -1)).max()
