"""`DecodeVideo` on any source, and clips under the image transforms."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import raydl
from raydl import collate, sources
from raydl import transforms as T
from testbed import http
from testbed.writers import write_tar
from tests.helpers.support import check_resumes_anywhere, loader, rows
from tests.media.files import H264, error, first_batch, make, played, table

FOUR = T.DecodeVideo(frames=4, stride=2, start=3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make(tmp_path_factory.mktemp("clip") / "a.mp4")


def test_every_source_gives_the_same_clips(movies, tmp_path):
    videos = sources.VideoFolder(movies)
    assert videos.classes == ["down", "left", "right", "up"]
    samples = list(videos)
    pq.write_table(pa.Table.from_pylist(samples), tmp_path / "a.parquet")
    write_tar(tmp_path / "a.tar", [{"mp4": s["video"], "cls": s["label"]} for s in samples])
    steps = [T.DecodeVideo(frames=3), T.RandomResizedCrop(16)]
    expected = first_batch(videos, *steps)["video"]
    assert expected.shape == (16, 3, 3, 16, 16) and expected.dtype == torch.uint8
    others = [
        (samples, []),
        (sources.Parquet(tmp_path / "a.parquet"), []),
        (sources.WebDataset(tmp_path / "a.tar"), [T.Rename({"mp4": "video"})]),
        (sources.Table({"path": list(videos.paths)}, files={"video": "{path}"}), []),
        (videos, [T.Map(lambda sample: {"video": sample["video"] + b""})]),
    ]
    for source, before in others:
        assert torch.equal(first_batch(source, *before, *steps)["video"], expected)
    stream = sources.Stream(tmp_path / "a.parquet", shuffle_buffer=0)
    assert torch.equal(next(iter(loader(stream, 16, transform=steps)))["video"], expected)


def test_clips_are_the_same_on_any_world_and_after_any_resume(movies):
    steps = [
        T.DecodeVideo(frames=2),
        T.RandomCrop(16),
        T.Normalize(0.4, 0.2),
        T.MixUp(num_classes=4),
    ]
    check_resumes_anywhere(lambda: loader(sources.VideoFolder(movies), 8, transform=steps), 4)


def test_reader_actors_give_the_same(cluster, movies):
    steps = [T.DecodeVideo(frames=4), T.RandomResizedCrop(48), T.Normalize(0.4, 0.2)]
    videos = sources.VideoFolder(movies)
    with loader(videos, 4, transform=steps, readers=raydl.Readers(per_shard=1)) as made:
        assert list(map(rows, made)) == list(map(rows, loader(videos, 4, transform=steps)))


def test_starts(path):
    def starts(count=1, **options):
        source = table(path, numbers=[list(range(40))] * count)
        step = T.DecodeVideo(**{"frames": 4, "stride": 10, **options}, per_frame="numbers")
        return first_batch(source, step)["numbers"].tolist()

    assert {own[0] for own in starts(60)} == set(range(10))
    assert starts(start="center") == [[4, 14, 24, 34]]
    assert starts(start=25) == [[25, 35, 39, 39]]
    assert starts(stride=30) == [[0, 30, 39, 39]]
    with pytest.raises(raydl.SampleError, match="starts at frame 40, but the video has only 40"):
        starts(start=40)
    with pytest.raises(raydl.errors.ArgumentError, match="no field 'centre'"):
        starts(start="centre")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.tar"])
def test_a_short_clip_reads_a_small_part_of_a_file(tmp_path, name):
    long = make(tmp_path / name.replace("tar", "mp4"), f"{H264} -crf 4 -preset ultrafast", 900)
    write_tar(tmp_path / "a.tar", [{"video": long.read_bytes()}])
    step = T.DecodeVideo(frames=8, start=500)

    def source(place):
        return sources.WebDataset(place) if name == "a.tar" else table(place)

    with http.Server(tmp_path) as web:
        for place in (tmp_path / name, web.url(name)):
            if name == "a.mkv":  # It has no table of frames, so indexing reads it once.
                first_batch(source(place), step)
            made = loader(source(place), 1, transform=step)
            web.sent.clear()
            assert error(next(iter(made))["video"][0], played(long)[500:508]) < 1.5
            most = max(made.metrics()["bytes_read"], web.bytes_sent)
            assert 0 < most < long.stat().st_size / 8


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(32), T.RandomHorizontalFlip()],
        [T.RandomCrop(32), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.Normalize(0.4, 0.2)],
        [T.RandAugment(), T.ToFloat(), T.RandomErasing(1)],
        [T.RandomRotation(30), T.Map(v2.RandomCrop(24), "image"), T.Pad(2)],
        [T.RandomChoice([T.Grayscale(3), T.GaussianBlur(3)]), T.Resize(20)],
    ],
    ids=["crop", "colour", "policy", "Map", "choice"],
)
def test_each_frame_gets_what_a_single_image_would(path, steps):
    source = table(path, n=range(3))
    clips, plain = first_batch(source, FOUR, *steps)["video"], first_batch(source, FOUR)["video"]
    for time in range(4):
        stills = [{"image": clip[time]} for clip in plain]
        assert torch.equal(clips[:, time], first_batch(stills, *steps)["image"])


def test_boxes_and_masks_follow(path):
    moving = [[[n, 2, n + 10, 20]] for n in range(40)]
    masks = np.zeros((40, 64, 96), np.uint8)
    masks[np.arange(40), :, np.arange(40)] = 1
    sample = {"video": path.read_bytes(), "boxes": moving, "masks": masks, "points": [[6, 8]]}
    bound = {"boxes": "boxes", "masks": "masks", "keypoints": "points"}
    decode = T.DecodeVideo(frames=2, stride=5, start=3, per_frame=["boxes", "masks"], **bound)
    batch = first_batch([sample], decode, T.RandomHorizontalFlip(1), T.Resize((128, 192)))
    assert batch["boxes"].tolist() == [[[[166, 4, 186, 40]], [[156, 4, 176, 40]]]]
    assert batch["points"].tolist() == [[[180, 16]]]
    assert batch["masks"][0, :, 0].nonzero().tolist() == [[0, 184], [0, 185], [1, 174], [1, 175]]
    with pytest.raises(raydl.SampleError, match="39 entries, but the video has 40 frames"):
        first_batch([{**sample, "boxes": moving[1:]}], decode)
    with pytest.raises(raydl.errors.ArgumentError, match="per_frame boxes"):
        first_batch([sample], decode, T.SanitizeBoundingBoxes())


def test_torchvision_moves_a_clip_with_its_boxes(path):
    sample = {"video": path.read_bytes(), "boxes": [[0, 0, 10, 10]]}
    decode = T.DecodeVideo(frames=4, stride=2, start=3, boxes="boxes")
    flips = [T.Map(v2.RandomHorizontalFlip(1)), T.RandomVerticalFlip(1)]
    batch = first_batch([sample], decode, *flips)
    assert batch["boxes"].tolist() == [[[86, 54, 96, 64]]]
    assert torch.equal(batch["video"], first_batch([sample], decode)["video"].flip(-1, -2))


def test_views_mixing_and_collators(path, movies):
    (plain,) = first_batch(table(path), FOUR)["video"]
    views = T.Views({"small": [T.Resize(8)], "flipped": [T.RandomHorizontalFlip(1)]})
    batch = first_batch(table(path), FOUR, views)
    assert batch["small"].shape == (1, 4, 3, 8, 12)
    assert torch.equal(batch["flipped"][0], F.horizontal_flip(plain))

    pair = sources.VideoFolder(movies).subset([0, 15])
    clips = first_batch(pair, FOUR, T.ToFloat())["video"]
    mixed = first_batch(pair, FOUR, T.ToFloat(), T.MixUp(num_classes=4))
    share = mixed["label"][0, 0]
    assert torch.allclose(mixed["video"][0], share * clips[0] + (1 - share) * clips[1], atol=1e-5)

    both = [{"video": path.read_bytes()}, {"video": pair[0]["video"]}]
    padded = first_batch(both, FOUR, collate={"video": collate.Padded()})
    assert padded["video"].shape == (2, 4, 3, 64, 96) and padded["video_mask"][1].sum() == 64 * 64
    assert torch.equal(
        first_batch(both, FOUR, collate={"video": collate.List()})["video"][0], plain
    )
    last = first_batch(table(path), FOUR, collate={"video": collate.Images("NHWC")})["video"]
    assert torch.equal(last[0], plain.permute(0, 2, 3, 1))
    with pytest.raises(raydl.errors.ArgumentError, match="has size 4x64x64"):
        first_batch(both, FOUR)
    with pytest.raises(raydl.errors.ArgumentError, match="takes only single images"):
        first_batch(both, FOUR, T.Mosaic(32))


def test_show_draws_four_frames_of_each_clip(movies):
    videos = sources.VideoFolder(movies)
    for steps in ([], [T.DecodeVideo(), T.RandomResizedCrop(32), T.Normalize(0.4, 0.2)]):
        grid = loader(videos, 4, transform=steps).show(2)
        assert grid.width // 224 == 4 and grid.height // 224 == 2
