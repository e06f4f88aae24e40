"""`sources.File`, and the videos that built-in sources leave unread."""

import copy
import hashlib
import io
import pickle

import fsspec
import numpy as np
import pytest
import soundfile
import torch

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.sources import File
from testbed import http
from testbed.programs import ffmpeg
from testbed.writers import write_tar
from tests.helpers.support import encode, loader, photo, rows
from tests.media.files import H264, error, make, played, table

CLIP = T.DecodeVideo(frames=8, start=500)
RATE = 16_000


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "class"
    folder.mkdir()
    return make(folder / "a.mp4", f"{H264} -crf 4 -preset ultrafast", 900)


@pytest.fixture(scope="module")
def frames(video):
    return played(video)[500:508]


@pytest.fixture
def photos(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(4)]
    for number, path in enumerate(paths):
        path.write_bytes(encode(photo(seed=number), "PNG"))
    return paths


def batch_and_bytes_read(source, *steps, size=1, **options):
    made = loader(source, size, transform=steps, sampler=raydl.samplers.Sequential(), **options)
    return next(iter(made)), made.metrics()["bytes_read"]


def relabel(sample):
    sample["label"] = np.random.randint(9)
    return sample


class Relabel(T.Transform):
    def __call__(self, sample, rng):
        return {**sample, "label": rng.normal(size=2)}


PASSING_ON = {
    "same": [T.Map(lambda sample: sample), CLIP],
    "in place": [T.Map(relabel), CLIP],
    "copy": [T.Map(lambda sample: {**sample, "label": torch.tensor(sample["label"])}), CLIP],
    "or": [T.Map(lambda sample: sample | {"name": "x"}), CLIP],
    "field": [T.Map(lambda label: label + 1, "label"), CLIP],
    "transform": [Relabel(), CLIP],
    "columns": [T.Map(dict, batched=True, columns=["label"]), CLIP],
    "renamed": [T.Rename({"video": "v"}), T.Map(dict), T.Rename({"v": "video"}), CLIP],
    "nested": [T.Cast("float32", "label"), T.ByEpoch({0: [T.Map(dict), CLIP]})],
}


@pytest.mark.parametrize("steps", PASSING_ON.values(), ids=PASSING_ON)
def test_only_the_clip_is_read_wherever_the_decoder_stands(video, frames, steps):
    for source in (sources.VideoFolder(video.parents[1]), [{"video": File(video), "label": 0}]):
        batch, count = batch_and_bytes_read(source, *steps)
        assert error(batch["video"][0], frames) < 1.5
        assert 0 < count < video.stat().st_size / 8


def test_a_map_passes_on_the_videos_of_tables_and_tars(video, frames, tmp_path):
    archive = write_tar(tmp_path / "a.tar", [{"video": video.read_bytes()}])
    for source in (table(video), sources.WebDataset(archive)):
        batch, count = batch_and_bytes_read(source, T.Map(dict), CLIP)
        assert error(batch["video"][0], frames) < 1.5
        assert 0 < count < video.stat().st_size / 8


def test_a_map_can_make_a_file_of_a_url(video, frames):
    with http.Server(video.parent) as web:
        source = sources.Table({"url": [web.url(video.name)] * 2})
        steps = [T.Map(lambda row: {"video": File(row["url"])}), CLIP]
        batch, count = batch_and_bytes_read(source, *steps, size=2)
        assert error(batch["video"][1], frames) < 1.5
        assert 0 < count <= web.bytes_sent < video.stat().st_size / 2


def digest_or_nothing(sample):
    try:
        return hashlib.md5(dict(sample)["video"]).hexdigest()
    except TypeError:
        return ""


LOOKUPS = {
    "key": lambda sample: sample["video"],
    "get": lambda sample: sample.get("video"),
    "pop": lambda sample: sample.copy().pop("video"),
    "setdefault": lambda sample: sample.setdefault("video"),
    "values": lambda sample: next(iter(sample.values())),
    "items": lambda sample: dict(sample.items())["video"],
    "or": lambda sample: (sample | {})["video"],
    "deepcopy": lambda sample: copy.deepcopy(sample)["video"],
    "pickle": lambda sample: pickle.loads(pickle.dumps({**sample}))["video"],
    "copy": lambda sample: io.BytesIO({**sample}["video"]).read(),
    "keywords": lambda sample: (lambda video, **_: video.strip(b""))(**sample),
}


@pytest.mark.parametrize("look_up", LOOKUPS.values(), ids=LOOKUPS)
def test_a_map_that_looks_at_a_built_in_sources_video_gets_its_bytes(video, look_up):
    stored = video.read_bytes()

    def look(sample):  # Not at the first sample, so that the source leaves the files unread.
        value = look_up(sample) if sample["n"] else stored
        return {**sample, "is_right": type(value) is bytes and value == stored}

    source = sources.Table({"name": [str(video)] * 2, "n": [0, 1]}, files={"video": "{name}"})
    steps = [T.Map(lambda row: {**dict.fromkeys(["video"]), **row}), T.Map(look), CLIP]
    batch, count = batch_and_bytes_read(source, *steps, size=2)
    assert batch["is_right"].all()
    assert len(stored) < count < 1.5 * len(stored)


@pytest.mark.parametrize(
    "step",
    [
        T.Map(lambda sample: {**sample, "seen": digest_or_nothing(sample)}),
        T.Map(lambda c: {**c, "seen": [digest_or_nothing({"video": c["video"][0]})]}, batched=True),
    ],
    ids=["swallows errors", "batched"],
)
def test_a_map_that_needs_the_bytes_in_other_ways_gets_them(video, step):
    batch, _ = batch_and_bytes_read(table(video), step, CLIP)
    assert batch["seen"] == [hashlib.md5(video.read_bytes()).hexdigest()]


def test_a_map_gets_the_file_that_a_user_has_made(photos):
    def look(sample):
        return {"path": sample["image"].path, "size": len(sample["image"].read())}

    batch, count = batch_and_bytes_read([{"image": File(photos[0])}], T.Map(look))
    assert batch["path"] == [str(photos[0])]
    assert batch["size"].tolist() == [count] == [photos[0].stat().st_size]


@pytest.mark.parametrize("steps", [[], [T.Map(dict)]], ids=["columns", "rows"])
def test_images_decode_as_their_bytes_do(photos, steps):
    def batch(load):
        samples = [{"image": load(path)} for path in photos]
        return batch_and_bytes_read(samples, *steps, T.Decode(), T.RandomCrop(20), size=4)

    ours, count = batch(File)
    theirs, _ = batch(lambda path: path.read_bytes())
    assert ours["image"].equal(theirs["image"])
    assert count == sum(path.stat().st_size for path in photos)


def test_masks_and_lists_of_images_may_be_files(photos, tmp_path):
    mask = photo().convert("L")
    mask.save(tmp_path / "mask.png")
    sample = {"image": File(photos[0]), "mask": File(tmp_path / "mask.png")}
    sample["views"] = [File(path) for path in photos]
    steps = [T.Decode(masks="mask"), T.Decode("views"), T.RandomHorizontalFlip(1)]
    batch, _ = batch_and_bytes_read([sample], *steps)
    assert np.array_equal(batch["mask"][0], np.asarray(mask)[:, ::-1])
    assert np.array_equal(batch["views"][3][0].permute(1, 2, 0), photo(seed=3))


@pytest.mark.parametrize("start", [0, 41.5, "center", "random"])
def test_only_the_part_of_a_wav_file_is_read(tmp_path, start):
    values = np.random.default_rng(0).integers(-9999, 9999, (60 * RATE, 2), np.int16)
    soundfile.write(tmp_path / "a.wav", values, RATE)
    step = T.DecodeAudio(seconds=1, start=start, mono=False)
    batch, count = batch_and_bytes_read([{"audio": File(tmp_path / "a.wav")}], T.Map(dict), step)
    found = (batch["audio"][0].numpy().T * 32768).astype(np.int16)
    first = values.tobytes().index(found.tobytes()) // 4
    assert first == {0: 0, 41.5: 41.5 * RATE, "center": 29.5 * RATE}.get(start, first)
    assert found.nbytes == 4 * RATE < count < 2 * found.nbytes


def test_other_sounds_are_read_up_to_the_parts_end(tmp_path):
    values = np.random.default_rng(0).integers(-9999, 9999, 120 * RATE, np.int16)
    soundfile.write(tmp_path / "a.flac", values, RATE)
    source = [{"audio": File(tmp_path / "a.flac")}]
    batch, count = batch_and_bytes_read(source, T.DecodeAudio(seconds=1, start=2))
    assert np.array_equal(batch["audio"][0] * 32768, values[2 * RATE : 3 * RATE])
    assert count < (tmp_path / "a.flac").stat().st_size / 4


def test_a_sound_starts_with_the_clip_from_the_same_file(tmp_path):
    path = tmp_path / "a.mp4"
    ffmpeg("-i", make(tmp_path / "mute.mp4"), "-f", "lavfi", "-i", "anoisesrc=d=2", path)
    steps = [
        T.Rename({"video": ["video", "audio"]}),
        T.DecodeVideo(frames=2, start=30),
        T.DecodeAudio(seconds=0.1),
    ]
    ours, _ = batch_and_bytes_read([{"video": File(path)}], *steps)
    theirs, _ = batch_and_bytes_read([{"video": path.read_bytes()}], *steps)
    from_zero, _ = batch_and_bytes_read([{"audio": File(path)}], steps[-1])
    assert ours["audio"].equal(theirs["audio"])
    assert not ours["audio"].equal(from_zero["audio"])


def test_an_undecoded_file_reaches_the_batch_as_bytes(photos, tmp_path):
    def get(index):
        return {"data": File(photos[index])}

    (tmp_path / "rows.jsonl").write_text('{"n": 0}\n{"n": 1}\n')
    lines = sources.Stream(
        tmp_path / "rows.jsonl", shuffle_buffer=0, preprocess=[lambda row: get(row["n"])]
    )
    expected = {path.read_bytes() for path in photos[:2]}
    for source in (
        sources.Function(get, 2),
        sources.Function(get, 2, schema={"data": bytes}),
        sources.Iterable([get(0), get(1)]),
        lines,
    ):
        assert set(next(iter(loader(source, 2)))["data"]) == expected
    samples = next(iter(loader(sources.Function(get, 2), 2, collate=list)))
    assert {sample["data"] for sample in samples} == expected


@pytest.mark.parametrize(
    "steps",
    [[], [T.Decode("x")], [T.DecodeVideo("x")], [T.DecodeAudio("x")], [T.Map(File.read, "x")]],
    ids=["batch", "image", "video", "audio", "read"],
)
def test_a_missing_file_is_a_bad_sample_that_names_it(tmp_path, steps):
    with pytest.raises(raydl.SampleError, match=r"gone\.bin does not exist") as raised:
        batch_and_bytes_read([{"x": File(tmp_path / "gone.bin")}], *steps)
    assert raised.value.file == str(tmp_path / "gone.bin")


@pytest.mark.parametrize("step", [T.Decode("x"), T.DecodeVideo("x"), T.DecodeAudio("x")])
def test_a_damaged_file_is_named(tmp_path, step):
    (tmp_path / "junk").write_bytes(b"junk" * 99)
    source = sources.Table({"x": [str(tmp_path / "junk")]})
    with pytest.raises(raydl.SampleError) as raised:
        batch_and_bytes_read(source, T.Map(File, "x"), step)
    assert raised.value.file == str(tmp_path / "junk")


def test_a_missing_file_leaves_its_neighbours_alone(photos):
    samples = [{"image": File(path)} for path in photos]
    photos[2].unlink()
    batch, _ = batch_and_bytes_read(samples, T.Decode(), size=4, on_error="replace")
    assert batch.valid.tolist() == [True, True, False, True]


def test_a_file_may_lie_in_a_given_file_system(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{tmp_path}/a", b"in memory")
    batch, _ = batch_and_bytes_read([{"x": File(f"{tmp_path}/a", filesystem=memory)}])
    assert batch["x"] == [b"in memory"]


def test_remote_files_get_the_loaders_retries_and_disk_cache(photos, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    readers = raydl.Readers(per_shard=0, disk_cache="64MB", disk_cache_dir=cache)
    with http.Server(photos[0].parent) as web:
        made = loader([{"x": File(web.url(path.name))} for path in photos], 4, readers=readers)
        web.faults.extend([503, "drop"])
        (first,) = made
        assert made.metrics()["retries"] > 0
        web.sent.clear()
        (second,) = made
        assert set(first["x"]) == set(second["x"]) == {path.read_bytes() for path in photos}
        assert web.bytes_sent <= len(photos)  # A byte of each tells its version.


def test_a_file_is_a_plain_value_that_hides_secrets():
    file = File("https://user:hunter2@host/a.mp4")
    assert pickle.loads(pickle.dumps(file)) == file
    assert "hunter2" not in repr(file)
    for path in (None, b"a.mp4", "", "a\0"):
        with pytest.raises(raydl.RaydlError, match="path"):
            File(path)
    with pytest.raises(TypeError, match="pyarrow or fsspec"):
        File("a.mp4", filesystem="s3")


def test_files_and_draws_are_the_same_through_reader_actors(cluster, movies):
    paths = sorted(movies.rglob("*.mp4"))[:4]
    samples = [{"video": File(path), "data": File(path)} for path in paths]
    noise = T.Map(lambda columns, rng: {"noise": rng.normal(2)}, batched=True, columns=[])
    steps = [noise, T.Map(dict), T.DecodeVideo(frames=2), T.RandomCrop(16)]
    expected = list(map(rows, loader(samples, 2, transform=steps)))
    with loader(samples, 2, transform=steps, readers=raydl.Readers(per_shard=2)) as made:
        assert list(map(rows, made)) == expected
