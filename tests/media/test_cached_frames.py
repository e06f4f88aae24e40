"""The cache holds the frames of clips and windows, and changes no byte of them."""

import os
import time

import pytest
from fsspec.implementations.local import LocalFileSystem

import raydl
from examples.reaching import CAMERA, draw_demonstrations
from raydl import sources
from raydl import transforms as T
from raydl.imaging.cache import store
from raydl.media import Limits
from raydl.media.frame_index import index_of
from raydl.media.video import Decoder
from raydl.runtime.metrics import report
from testbed import http
from testbed.writers import write_tar
from tests.helpers.support import loader, rows
from tests.media.files import COUNT, HEIGHT, WIDTH, copied, make, played, table

CROP = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
CLIP = T.DecodeVideo(frames=3, stride=2, start="start")
STARTS = [0, 1, 7, 20, 21, COUNT - 2]


def cached(source, steps, size="32MB", threads=1, **options):
    readers = raydl.Readers(per_shard=0, threads=threads, cache=size)
    return loader(source, 2, transform=steps, readers=readers, **options)


def epoch(made):
    """Returns its batches, and how the counts have grown."""
    before = made.metrics()
    batches = list(map(rows, made))
    names = ("cache_hits", "cache_misses", "bytes_read")
    return batches, {name: made.metrics()[name] - before[name] for name in names}


def settle():
    time.sleep(0.05)  # A file that has only just been written is not trusted to stay.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("cached")
    (root / "videos").mkdir()
    video = make(root / "videos/a.mp4")
    copied(video, "turned.mp4", before="-display_rotation 90")
    draw_demonstrations(root / "robot", 2)
    settle()
    return root


def windows(root, **options):
    frames = sources.Frames(root / "videos", **options)
    return sources.Windows(frames, "video", {"image": [0, -2, -1]}).subset(range(0, 2 * COUNT, 7))


def lerobot(root, offsets):
    return sources.LeRobot(root / "robot", offsets).subset(range(12))


JOBS = {
    "windows": lambda root: (windows(root), CROP),
    "remote windows": lambda root: (windows(root, filesystem=LocalFileSystem()), CROP),
    "mixed windows": lambda root: (sources.Mix([windows(root)], [1]), CROP),
    "lerobot": lambda root: (lerobot(root, {CAMERA: [-1, 0]}), CROP),
    "lerobot as arrays": lambda root: (lerobot(root, {CAMERA: [-1, 0]}), []),
    "lerobot's own frame": lambda root: (lerobot(root, {"action": [0, 1]}), CROP),
    "clips": lambda root: (table(root / "videos/turned.mp4", start=STARTS), [CLIP, *CROP]),
    "clips of bytes": lambda root: (
        [{"video": (root / "videos/a.mp4").read_bytes(), "start": n} for n in STARTS],
        [CLIP],
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_second_epoch_neither_decodes_nor_reads(root, job, monkeypatch):
    source, steps = JOBS[job](root)
    plain = loader(source, 2, transform=steps)
    expected = [epoch(plain)[0] for _ in range(2)]
    with cached(source, steps, threads=2) as made:
        first, counts = epoch(made)
        assert first == expected[0] and counts["cache_misses"]
        monkeypatch.setattr(Decoder, "__init__", None)
        second, counts = epoch(made)
        assert second == expected[1]
        assert counts["cache_hits"] and not (counts["cache_misses"] or counts["bytes_read"])


@pytest.mark.parametrize("job", ["windows", "remote windows", "clips"])
def test_a_part_fits(root, job):
    source, steps = JOBS[job](root)
    plain = loader(source, 2, transform=steps)
    with cached(source, steps, size=int(7.5 * HEIGHT * WIDTH * 3)) as made:
        for _ in range(2):
            batches, counts = epoch(made)
            assert batches == epoch(plain)[0]
        assert counts["cache_hits"] >= 7 and counts["cache_misses"]


def test_cached_frames_are_those_that_ffmpeg_plays(root):
    path = root / "videos/a.mp4"
    with cached(table(path, start=[3, 5]), [CLIP]) as made:
        epoch(made)
        (batch,) = made
    for start, clip in zip(batch["start"].tolist(), batch["video"].numpy(), strict=True):
        assert abs(clip.astype(int) - played(path)[start : start + 5 : 2]).mean() < 1


def test_a_hit_fetches_nothing_from_a_server(root):
    with http.Server(root) as server:
        source = sources.LeRobot(server.url("robot"), {CAMERA: [-1, 0]}).subset(range(8))
        with cached(source, CROP) as made:
            epoch(made)
            server.sent.clear()
            _, counts = epoch(made)
            assert not counts["cache_misses"]
            assert all(size <= 1 for _, size in server.sent)  # A byte tells the version.


def test_the_videos_of_one_archive_stay_apart(root, tmp_path):
    samples = [{"mp4": path.read_bytes()} for path in sorted((root / "videos").iterdir())]
    write_tar(tmp_path / "a.tar", samples)
    settle()
    source = sources.WebDataset(tmp_path / "a.tar")
    steps = [T.DecodeVideo("mp4", frames=2, start=0), T.Resize((8, 8), field="mp4")]
    plain = loader(source, 2, transform=steps)
    with cached(source, steps) as made:
        for _ in range(2):
            batches, counts = epoch(made)
            assert batches == epoch(plain)[0]
        assert counts["cache_hits"] == 4


def test_a_file_that_is_written_again_is_decoded_again(tmp_path):
    """It even keeps its size and its time."""
    path = make(tmp_path / "a.avi", "-c:v rawvideo -pix_fmt yuv420p", count=6)
    settle()
    source = table(path, start=[0, 1])
    plain = loader(source, 2, transform=[CLIP])
    with cached(source, [CLIP]) as made:
        (before,), _ = epoch(made)
        epoch(plain)
        status = path.stat()
        with path.open("r+b") as file:
            file.seek(status.st_size // 2)
            file.write(bytes(range(200)))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        settle()
        batches, counts = epoch(made)
        assert batches == epoch(plain)[0] and batches != [before]
        assert not counts["cache_hits"]


def test_a_file_without_a_version_is_never_cached(root):
    class WithoutTimes(LocalFileSystem):
        def info(self, path, **options):
            found = super().info(path, **options)
            return {name: found[name] for name in ("name", "size", "type")}

    with cached(windows(root, filesystem=WithoutTimes()), CROP) as made:
        epoch(made)
        _, counts = epoch(made)
        assert counts["bytes_read"] and not counts["cache_hits"]


def test_damage_makes_the_same_bad_samples(tmp_path):
    path = make(tmp_path / "a.mp4")
    start, stop = index_of(path.read_bytes(), Limits()).extents[COUNT // 2].tolist()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * (stop - start))
    settle()
    source = table(path, start=range(COUNT))
    options = {"on_error": "replace", "max_error_rate": 1}
    plain = loader(source, 2, transform=[CLIP], **options)
    with cached(source, [CLIP], **options) as made:
        for _ in range(2):
            assert epoch(made)[0] == epoch(plain)[0]
        assert made.metrics()["bad_samples"] == plain.metrics()["bad_samples"] > 0


def test_a_full_disk_is_no_bad_sample(root, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    source, steps = JOBS["windows"](root)
    with cached(source, steps, on_error="replace") as made:
        monkeypatch.setattr(store.os, "pwrite", refuse)
        with pytest.raises(raydl.errors.CacheError):
            epoch(made)


@pytest.mark.parametrize(
    ("job", "stage"), [("clips", "decode"), ("windows", "decode"), ("lerobot as arrays", "read")]
)
def test_the_advice_names_the_cache_only_while_that_helps(root, job, stage):
    def advice(made, **figures):
        busy = {"wait_share": 0.5, "readers": 2, "threads": 1, "device": "cpu", "samples": 9}
        figures |= {**busy, f"{stage}_seconds": 900}
        return report.advice({**made.metrics(), **figures}, made._own.spec)

    source, steps = JOBS[job](root)
    assert 'set Readers(cache="8GB")' in advice(loader(source, 2, transform=steps))
    with cached(source, steps) as made:
        assert "raise Readers(cache=" in advice(made, cache_misses=5)
        assert "cache" not in advice(made, cache_misses=0)
