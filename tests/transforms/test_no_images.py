"""A sample's list of images may be empty, as a chat without pictures has it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from examples.movies import draw_videos
from raydl import collate, sources
from raydl import transforms as T
from tests.helpers.support import encode, loader, photo
from tests.media.files import wav

FILE = encode(photo())
STEPS = [
    T.Decode(field="images"),
    T.RandomResizedCrop(8, field="images"),
    T.RandomApply([T.ColorJitter(0.2, field="images")]),
    T.Normalize(0.5, 0.5, field="images"),
]


@pytest.mark.parametrize("counts", [[0, 2, 0, 1], [2, 0, 0, 1], [0, 0]])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("image", [FILE, {"bytes": FILE, "path": "a.jpg"}, photo()])
@pytest.mark.parametrize("with_map", [False, True])
def test_an_empty_list_stays_one(counts, batch_size, image, with_map, tmp_path):
    rows = [{"images": [image] * count, "id": count} for count in counts]
    stored = [rows]
    if isinstance(image, bytes | dict):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
        stored.append(sources.Parquet(tmp_path / "a.parquet"))
    steps = [STEPS[0], *[T.Map(dict)] * with_map, *STEPS[1:]]
    for source in stored:
        made = loader(source, batch_size, transform=steps, collate={"images": collate.List()})
        pairs = [pair for batch in made for pair in zip(batch["images"], batch["id"], strict=True)]
        assert len(pairs) == len(counts)
        for images, count in pairs:
            assert type(images) is list
            assert [each.shape for each in images] == [(3, 8, 8)] * count


def test_with_bound_fields_and_views():
    rows = [{"images": [], "boxes": []}, {"images": [FILE] * 2, "boxes": [[[2, 2, 9, 9]]] * 2}]
    steps = [T.Decode("images", boxes="boxes"), T.RandomHorizontalFlip(1, field="images")]
    steps.append(T.SanitizeBoundingBoxes())
    ((empty, full),) = loader(rows, 2, transform=steps, collate=list, sampler=[0, 1])
    assert empty == rows[0] and full["boxes"][:, 0, 0].tolist() == [55, 55]

    steps = [STEPS[0], T.Views({"a": T.CenterCrop(4)}, "images")]
    ((empty, full),) = loader(rows, 2, transform=steps, collate=list, sampler=[0, 1])
    assert empty == rows[0] and full["images"][1]["a"].shape == (3, 4, 4)


@pytest.mark.parametrize("order", [1, -1])
def test_so_may_a_list_of_videos_or_sounds(order, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "indexes"))
    video = next(draw_videos(tmp_path / "videos", 1).rglob("*.mp4")).read_bytes()
    rows = [{"video": [], "audio": []}, {"video": [video], "audio": [wav(np.zeros(800))]}][::order]
    steps = [T.DecodeVideo(frames=2), T.CenterCrop(8, field="video"), T.DecodeAudio()]
    (batch,) = loader(rows, 2, transform=steps, collate=list, sampler=[0, 1])
    empty, full = batch[::order]
    assert empty == {"video": [], "audio": []}
    assert (full["video"][0].shape, full["audio"][0].shape) == ((2, 3, 8, 8), (800,))
