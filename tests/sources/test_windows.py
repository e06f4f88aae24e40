"""`Windows` over each kind of source, against windows that are cut by hand."""

import io
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

import raydl
from examples.movies import write_video
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.media.video import Decoder
from raydl.sources.parquet import ParquetData
from raydl.sources.windows.episodes import Episodes
from raydl.storage.fetcher import Fetcher
from testbed.writers import write_tar
from tests.helpers.support import check_resumes_anywhere, encode, loader, photo, rows

LENGTHS = [7, 1, 12, 4]
SIZE = sum(LENGTHS)
EPISODES = np.repeat([5, 2, 9, 0], LENGTHS)
ACTIONS = np.arange(SIZE * 2, dtype=np.float32).reshape(SIZE, 2)
COLUMNS = {"episode": EPISODES, "action": ACTIONS, "n": np.arange(SIZE), "reward": -ACTIONS[:, 0]}
OFFSETS = {"action": range(4), "n": [-2, 0, -1]}


def by_hand(offsets, lengths=LENGTHS):
    """For each row, the rows of its window and whether each is padding."""
    windows, masks, first = [], [], 0
    for length in lengths:
        for time in range(length):
            windows.append([first + min(max(time + step, 0), length - 1) for step in offsets])
            masks.append([not 0 <= time + step < length for step in offsets])
        first += length
    return np.array(windows), np.array(masks)


def whole(source, **options):
    return next(iter(loader(source, len(source), sampler=samplers.Sequential(), **options)))


def row_of(index):
    return {name: values[index] for name, values in COLUMNS.items()}


def parquet(folder, lists=False):
    actions = pa.array(list(ACTIONS), pa.list_(pa.float32(), -1 if lists else 2))
    pq.write_table(pa.table(COLUMNS | {"action": actions}), folder / "0.parquet", row_group_size=5)
    return sources.Parquet(folder)


def hdf5(folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "0.h5", "w") as file:
        for name, values in COLUMNS.items():
            file.create_dataset(name, data=values, chunks=(5, *values.shape[1:]))
    return sources.ArrayFiles(folder / "0.h5", list(COLUMNS))


def arrow(folder):
    table = pa.table(COLUMNS | {"action": pa.array(list(ACTIONS))})
    with pa.ipc.new_file(folder / "0.arrow", table.schema) as writer:
        writer.write_table(table, 5)
    return sources.Arrow(folder)


def reversed_subset(_):
    table = sources.Table({name: values[::-1].copy() for name, values in COLUMNS.items()})
    return table.subset(range(SIZE - 1, -1, -1))


SOURCES = {
    "table": lambda _: sources.Table(COLUMNS),
    "parquet": parquet,
    "parquet lists": lambda folder: parquet(folder, lists=True),
    "arrow": arrow,
    "arrays": lambda _: sources.ArrayFiles(COLUMNS),
    "hdf5": hdf5,
    "dataset": lambda _: list(map(row_of, range(SIZE))),
    "tensors": lambda _: [row_of(n) | {"action": torch.tensor(ACTIONS[n])} for n in range(SIZE)],
    "subset": reversed_subset,
    "concat": lambda folder: sources.Concat(
        [parquet(folder).subset(range(8)), list(map(row_of, range(8, SIZE)))]
    ),
    "concat of tables": lambda folder: sources.Concat(
        [parquet(folder).subset(range(8)), sources.Table(COLUMNS).subset(range(8, SIZE))]
    ),
}


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("kind", SOURCES)
def test_windows_are_those_cut_by_hand(kind, pad, tmp_path):
    source = SOURCES[kind](tmp_path)
    future, future_is_pad = by_hand(OFFSETS["action"])
    past, past_is_pad = by_hand(OFFSETS["n"])
    expected = COLUMNS | {"action": ACTIONS[future], "n": past}
    expected |= {"action_is_pad": future_is_pad, "n_is_pad": past_is_pad}
    kept = pad | ~(future_is_pad.any(1) | past_is_pad.any(1))
    for episodes in ("episode", LENGTHS):
        windows = sources.Windows(source, episodes, OFFSETS, pad)
        batch = whole(windows)
        assert [name for name in batch if name != "domain"] == list(expected)
        assert windows.lengths.tolist() == (LENGTHS if pad else [2, 7])
        for name, values in expected.items():
            np.testing.assert_array_equal(batch[name].numpy(), values[kept], strict=True)
            np.testing.assert_array_equal(windows.column(name), values[kept], strict=True)
            np.testing.assert_array_equal(windows[-1][name], values[kept][-1])


@pytest.mark.parametrize("kind", ["table", "parquet", "dataset"])
def test_any_number_of_ranks_and_restarts_give_the_same_windows(kind, tmp_path):
    windows = sources.Windows(SOURCES[kind](tmp_path), "episode", OFFSETS)
    check_resumes_anywhere(lambda: loader(windows, 6), steps=6, worlds=(2, 3))


def test_columns_are_gathered_without_making_rows(tmp_path, monkeypatch):
    for kind in ("table", "parquet", "parquet lists", "arrays"):
        made = loader(sources.Windows(SOURCES[kind](tmp_path), "episode", OFFSETS), 8)
        with monkeypatch.context() as patch:
            patch.setattr("raydl.core.columns.rows_of", None)
            patch.setattr("raydl.sources.windows.time_axis.of_values", None)
            assert [batch["action"].shape for batch in made] == [(8, 4, 2)] * 3


def test_every_field_may_have_offsets(tmp_path):
    for kind in ("table", "parquet", "arrays", "hdf5", "arrow"):
        (tmp_path / kind).mkdir()
        windows = sources.Windows(
            SOURCES[kind](tmp_path / kind), LENGTHS, dict.fromkeys(COLUMNS, (1,))
        )
        assert whole(windows)["n"].tolist() == by_hand([1])[0].tolist()


@pytest.mark.parametrize(
    ("episodes", "offsets", "message"),
    [
        ("mixed", OFFSETS, "'mixed' is 0 in row 0 and then again in row 2"),
        ("nulls", OFFSETS, "missing values"),
        ("action", OFFSETS, "flat sequence"),
        ("absent", OFFSETS, "no column 'absent'"),
        ([7, 12], OFFSETS, "add up to 19, but the source has 24"),
        (np.cumsum(LENGTHS), OFFSETS, r"numpy\.diff"),
        (EPISODES, OFFSETS, "name of their column"),
        ([25, -1], OFFSETS, "negative"),
        (LENGTHS, {"actoin": [0]}, "no field 'actoin'. The fields are 'episode', 'action'"),
        (LENGTHS, {"reward": [0]}, "adds the field 'reward_is_pad'"),
        (LENGTHS, {"action": []}, "is empty"),
        (LENGTHS, {"action": [-0.1, 0]}, "count rows"),
        (LENGTHS, {"action": 16}, "must be a sequence"),
        (LENGTHS, {}, "must be like"),
    ],
)
def test_mistakes_are_errors_when_it_is_built(episodes, offsets, message):
    more = {"mixed": np.arange(SIZE) % 2, "nulls": [None, *EPISODES[1:]], "reward_is_pad": EPISODES}
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        sources.Windows(sources.Table(COLUMNS | more), episodes, offsets)


def test_windows_that_fit_no_episode_are_an_error():
    with pytest.raises(ArgumentError, match="an episode of 13 rows, but the longest has 12"):
        sources.Windows(sources.Table(COLUMNS), LENGTHS, {"n": [12]}, pad=False)


def test_each_source_of_a_concat_has_its_own_episodes():
    part = sources.Table({"episode": [0, 0, 0], "n": [0, 1, 2]})
    nested = sources.Concat([sources.Concat([part, part]), part]).subset(range(1, 9))
    assert sources.Windows(nested, "episode", {"n": [1]}).lengths.tolist() == [2, 3, 3]


def test_a_state_knows_the_windows():
    def made(episodes=LENGTHS, offsets=OFFSETS):
        return loader(sources.Windows(sources.Table(COLUMNS), episodes, offsets), 4)

    first = made()
    next(iter(first))
    made("episode", dict(reversed(OFFSETS.items()))).load_state_dict(first.state_dict())
    for other in (made(LENGTHS[::-1]), made(offsets=OFFSETS | {"action": range(5)})):
        with pytest.raises(raydl.RaydlError, match="Windows"):
            other.load_state_dict(first.state_dict())


def test_origins_and_exclude_go_by_a_windows_own_row(tmp_path):
    windows = sources.Windows(parquet(tmp_path), "episode", OFFSETS, pad=False)
    options = {"sampler": samplers.Sequential()}
    origins = [own[0] for own in loader(windows, 9, **options).origins(0, 0)]
    assert [origin.row for origin in origins] == [2, 3, *range(10, 17)]
    assert origins[0].file.endswith("0.parquet")
    without_a_window = origins[0]._replace(row=7)
    batch = whole(windows, exclude=[origins[3], without_a_window])
    assert np.flatnonzero(~batch.valid).tolist() == [3]


def test_a_split_keeps_episodes_whole():
    episodes = np.repeat(np.arange(20), 5)
    table = sources.Table({"episode": episodes, "task": episodes % 2, "n": np.arange(100)})
    windows = sources.Windows(table, "episode", {"n": range(3)})
    train, held_out = windows.split([0.8, 0.2], stratify="task")
    assert Counter(held_out.column("task").tolist()) == {0: 10, 1: 10}
    assert sorted({*train.column("n").ravel(), *held_out.column("n").ravel()}) == list(range(100))
    for first, second in (
        (train, held_out),
        train.split([0.5, 0.5], seed=1),
        sources.Concat([train, held_out]).split([0.7, 0.3]),
    ):
        assert len(second) and set(first.column("n").ravel()).isdisjoint(second.column("n").ravel())
    with pytest.raises(ArgumentError, match="keeps each episode whole"):
        sources.Windows(table, [100], {"n": range(3)}).split([0.9, 0.1])


@pytest.mark.parametrize(("length", "most_reads"), [(100, 1.03), (330, 1.25)])
def test_blocks_reads_each_chunk_about_once(length, most_reads, tmp_path, monkeypatch):
    size = 19_800
    pq.write_table(pa.table({"n": np.arange(size)}), tmp_path / "0.parquet", row_group_size=100)
    windows = sources.Windows(
        sources.Parquet(tmp_path), [length] * (size // length), {"n": [-3, 0, 15]}
    )
    loads = []
    load = ParquetData._load
    monkeypatch.setattr(ParquetData, "_load", lambda *given: loads.append(given) or load(*given))
    monkeypatch.setattr("raydl.runtime.group_size._BYTES_A_CALL", 1)
    made = loader(windows, 40, sampler=samplers.Blocks(lanes=4))
    seen = torch.cat([batch["n"][:, 1] for batch in made])
    assert sorted(seen.tolist()) == list(range(size))
    assert len(loads) <= most_reads * size / 100 + 8  # The next epoch is begun.
    firsts = [made.plan(epoch)[0] // 100 for epoch in range(4)]
    assert len({tuple(sorted(set(first.tolist()))) for first in firsts}) == 4


def test_a_mix_and_a_concat_of_windows(tmp_path):
    parts = [
        sources.Windows(SOURCES[kind](tmp_path), LENGTHS, OFFSETS)
        for kind in ("parquet", "dataset")
    ]
    future, _ = by_hand(OFFSETS["action"])
    for joined in (sources.Mix(parts, [1, 1]), sources.Concat(parts)):
        batch = next(iter(loader(joined, 16)))
        assert set(batch["domain"].tolist()) == {0, 1}
        np.testing.assert_array_equal(batch["action"], ACTIONS[future[batch["n"][:, 1]]])
        check_resumes_anywhere(lambda joined=joined: loader(joined, 4), 3, (2,), size=2000)


class Noisy:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        value = index + random.random()
        return {"a": value, "b": value, "c": value}


def test_a_random_dataset_gives_one_row_for_a_whole_window():
    windows = sources.Windows(Noisy(), LENGTHS, {"a": [0, 1, 20, 21], "b": [-1, 0, 1]})
    batch = whole(windows)
    assert batch["a"][:, 0].equal(batch["c"]) and batch["b"][:, 1].equal(batch["c"])
    assert batch["a"][:, 1].equal(batch["b"][:, 2]) and batch["a"][:, 2].equal(batch["a"][:, 3])
    assert len(set((batch["c"] % 1).tolist())) == SIZE
    check_resumes_anywhere(lambda: loader(windows, 6), steps=3, worlds=(2, 3))


def test_a_bad_row_spoils_just_the_windows_that_hold_it():
    def get(index):
        return {"n": index, "x": 1 / (index - 10)}

    windows = sources.Windows(sources.Function(get, SIZE), LENGTHS, {"x": [0, 2]})
    with pytest.raises(raydl.SampleError, match=r"8.*row 10 of the source.*ZeroDivisionError"):
        whole(windows)
    batch = whole(windows, on_error="replace", max_error_rate=1)
    assert np.flatnonzero(~batch.valid).tolist() == [8, 10]


def test_tuples_take_positions():
    dataset = torch.utils.data.TensorDataset(torch.tensor(ACTIONS), torch.arange(SIZE))
    actions, numbers, is_pad = whole(sources.Windows(dataset, LENGTHS, {0: [-1, 0]}))
    past, expected = by_hand([-1, 0])
    assert actions.tolist() == ACTIONS[past].tolist() and is_pad.tolist() == expected.tolist()
    assert numbers.tolist() == list(range(SIZE))


def test_text_and_uneven_values(tmp_path):
    lines = [{"word": str(n), "ids": list(range(n % 3 + 1)), "n": n} for n in range(SIZE)]
    (tmp_path / "0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for source in (sources.Table(tmp_path / "0.jsonl"), lines):
        windows = sources.Windows(source, LENGTHS, {"word": [0, 1], "ids": [0, 1]})
        batch = whole(windows, collate={"ids": collate.List()})
        assert batch["word"][:2] == [["0", "1"], ["1", "2"]]
        assert [np.asarray(ids).tolist() for ids in batch["ids"][1]] == [[0, 1], [0, 1, 2]]


@pytest.mark.parametrize("batch_size", [1, 2, SIZE])
def test_padding_is_within_each_step_whether_or_not_the_steps_are_alike(batch_size):
    ids = [[n + 1] * (n // 2 % 3 + 1) for n in range(SIZE)]
    past, _ = by_hand([-1, 0])
    for source in (sources.Table({"ids": ids}), [{"ids": np.array(own)} for own in ids]):
        windows = sources.Windows(source, LENGTHS, {"ids": [-1, 0]})
        options = {"collate": {"ids": collate.Padded()}, "sampler": samplers.Sequential()}
        found = []
        for batch in loader(windows, batch_size, **options):
            for steps, masks in zip(batch["ids"], batch["ids_mask"], strict=True):
                found.append([step[mask].tolist() for step, mask in zip(steps, masks, strict=True)])
        assert found == [[ids[row] for row in rows] for rows in past]
    raydl.testing.check(lambda: loader(windows, 6, **options), steps=2)


def test_a_dotted_path_names_a_part_of_a_record():
    records = [{"obs": {"joints": [n, -n], "goal": n}} for n in range(SIZE)]
    past, _ = by_hand([-1, 0])
    for source in (sources.Table(pa.Table.from_pylist(records)), records):
        windows = sources.Windows(source, LENGTHS, {"obs.joints": [-1, 0]})
        batch = whole(windows)
        assert batch["obs"]["joints"].tolist() == np.stack([past, -past], -1).tolist()
        assert batch["obs"]["goal"].shape == windows.column("obs.goal").shape == (SIZE,)
        assert windows.column("obs.joints").shape == (SIZE, 2, 2)
        assert batch["obs.joints_is_pad"].shape == (SIZE, 2)
        with pytest.raises(ArgumentError, match=r"'obs\.joints' twice"):
            sources.Windows(source, LENGTHS, {"obs.joints": [0], "obs": [1]})


def test_rows_of_another_structure_are_a_bad_sample():
    records = [{"objects": [{"x": 1.0}] * (1 + n // 2)} for n in range(4)]
    windows = sources.Windows(records, [4], {"objects": [0, 1]})
    assert windows[0]["objects"][0]["x"].tolist() == [1, 1]
    with pytest.raises(raydl.SampleError, match="a list of 1 in one row .* a list of 2 in another"):
        windows[1]


def picture(number):
    """Its channels tell the row, the column and the number."""
    grid = np.mgrid[:24, :32]
    return np.stack([*grid, np.full((24, 32), number)], -1).astype(np.uint8)


def png(number):
    return encode(Image.fromarray(picture(number)), "PNG")


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    (root / "a").mkdir()
    for number in range(SIZE):
        (root / f"a/{number:02}.png").write_bytes(png(number))
    return root


def tar_of_pictures(_, folder):
    write_tar(folder / "0.tar", [{"image": png(number)} for number in range(SIZE)])
    return sources.WebDataset(folder / "0.tar")


def parquet_of_pictures(_, folder):
    table = pa.table({"image": [{"bytes": png(n), "path": ""} for n in range(SIZE)]})
    pq.write_table(table, folder / "0.parquet", row_group_size=5)
    return sources.Parquet(folder)


IMAGE_SOURCES = {
    "folder": lambda root, _: sources.ImageFolder(root),
    "named files": lambda root, _: sources.Table(COLUMNS, {"image": f"{root}/a/{{n:02}}.png"}),
    "paired": lambda root, _: sources.PairedFiles({"image": f"{root}/a/*.png"}),
    "parquet": parquet_of_pictures,
    "tar": tar_of_pictures,
    "arrays": lambda *_: sources.ArrayFiles({"image": np.stack(list(map(picture, range(SIZE))))}),
    "pillow": lambda *_: [{"image": Image.open(io.BytesIO(png(n)))} for n in range(SIZE)],
    "files": lambda root, _: [{"image": sources.File(path)} for path in sorted(root.glob("a/*"))],
}


@pytest.mark.parametrize("kind", IMAGE_SOURCES)
def test_images_arrive_stacked_with_one_draw(kind, pictures, tmp_path):
    windows = sources.Windows(
        IMAGE_SOURCES[kind](pictures, tmp_path), LENGTHS, {"image": [-2, 0, 1]}
    )
    images = whole(windows, transform=[T.Decode(), T.RandomCrop(8), T.RandomHorizontalFlip()])[
        "image"
    ]
    assert images.shape == (SIZE, 3, 3, 8, 8)
    assert images[:, :, 2, 0, 0].tolist() == by_hand([-2, 0, 1])[0].tolist()
    assert (images[:, :, :2] == images[:, :1, :2]).all()
    assert len(images[:, 0, :2].unique(dim=0)) > SIZE // 2


@pytest.mark.parametrize(("kind", "name"), [("named files", "action"), ("folder", "label")])
def test_a_window_of_numbers_reads_one_image(kind, name, pictures, tmp_path, monkeypatch):
    windows = sources.Windows(IMAGE_SOURCES[kind](pictures, tmp_path), LENGTHS, {name: range(16)})
    read = []
    read_one = Fetcher.read_one
    monkeypatch.setattr(Fetcher, "read_one", lambda *given: read.append(given) or read_one(*given))
    assert windows[8]["image"] == png(8) and len(read) == 1


def test_the_image_cache_changes_no_window(pictures):
    windows = sources.Windows(sources.ImageFolder(pictures), LENGTHS, {"image": [-1, 0]})
    steps = [T.Decode(), T.RandomCrop(8)]
    plain = loader(windows, 8, transform=steps)
    cached = loader(windows, 8, transform=steps, readers=raydl.Readers(per_shard=0, cache="16MB"))
    for _ in range(2):
        assert list(map(rows, cached)) == list(map(rows, plain))


def test_cameras_gain_the_axis_at_their_leaves_and_their_matrices_follow():
    def get(index):
        return {
            "cams": [{"image": png(10 * index + n), "K": np.eye(3) * [n + 1]} for n in range(2)]
        }

    windows = sources.Windows(sources.Function(get, 5), [5], {"cams": [-1, 0]})
    camera = windows[3]["cams"][1]
    assert camera["image"] == [png(21), png(31)] and camera["K"].shape == (2, 3, 3)
    steps = [T.Decode(intrinsics="K"), T.RandomCrop(8, shared="image")]
    cams = whole(windows, transform=steps)["cams"]
    for number, camera in enumerate(cams):
        assert camera["image"].shape == (5, 2, 3, 8, 8)
        top, left = camera["image"][:, :, :2, 0, 0].double().unbind(-1)
        assert top[:, 0].equal(top[:, 1]) and camera["K"][..., 1, 2].equal(-top * (number + 1))
        assert camera["K"][..., 0, 2].equal(-left * (number + 1))
    assert not cams[0]["image"][:, :, :2].equal(cams[1]["image"][:, :, :2])


def test_typed_labels_follow_their_frames():
    def get(index):
        image = tv_tensors.Image(torch.tensor(picture(index)).permute(2, 0, 1))
        return {"image": image, "mask": tv_tensors.Mask(image[1] + index)}

    windows = sources.Windows(sources.Function(get, 5), [5], {"image": [-1, 0], "mask": [-1, 0]})
    batch = whole(windows, transform=[T.RandomCrop(8)])
    assert batch["mask"].equal(batch["image"][:, :, 1] + batch["image"][:, :, 2])


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for number, length in enumerate([9, 14]):
        scene = np.asarray(photo(48, 100, number))
        write_video(root / f"{number}.mp4", np.stack([scene[:, n : n + 64] for n in range(length)]))
    return sources.Frames(root)


@pytest.mark.parametrize("episodes", ["video", [4, 19]])
@pytest.mark.parametrize(
    "steps",
    [[], [T.RandomResizedCrop(16), T.RandomHorizontalFlip()], [T.Map(dict), T.CenterCrop(9)]],
)
def test_a_window_of_frames_is_what_its_frames_give(frames, episodes, steps):
    offsets = {"image": [0, -3, 2]}
    pixels = sources.ArrayFiles({"image": whole(frames)["image"].numpy()})
    lengths = frames.lengths if episodes == "video" else episodes
    expected = whole(sources.Windows(pixels, lengths, offsets), transform=steps)["image"]
    windows = sources.Windows(frames, episodes, offsets)
    assert expected.shape[:3] == (23, 3, 3) and whole(windows, transform=steps)["image"].equal(
        expected
    )
    assert windows[5]["image"].shape == (3, 3, 48, 64)


def test_a_window_of_frames_takes_one_seek_and_stays_lazy(frames, monkeypatch):
    starts, outputs = [], []
    frames_from, pixels = Decoder._frames_from, Decoder.pixels

    def noted(self, frame, out=None):
        outputs.append(out)
        return pixels(self, frame, out)

    monkeypatch.setattr(Decoder, "_frames_from", lambda *a: starts.append(a) or frames_from(*a))
    monkeypatch.setattr(Decoder, "pixels", noted)
    windows = sources.Windows(frames, "video", {"image": [0, -2, -1]}).subset(range(9))
    for source in (windows, sources.Mix([windows], [1])):
        made = loader(source, 9, transform=[T.RandomCrop(8)])
        starts.clear()
        outputs.clear()
        assert next(iter(made))["image"].shape == (9, 3, 3, 8, 8)
        assert len(starts) == 9 and all(out is None for out in outputs)

    outputs.clear()
    assert sources.Windows(frames, "video", {"frame": range(16)})[0]["image"].shape == (3, 48, 64)
    assert len(outputs) == 1


@pytest.mark.parametrize(
    "before", [T.Decode(), T.Map(abs, field="frame"), T.Map(dict, batched=True, columns="frame")]
)
def test_a_window_of_frames_stays_a_clip_past_steps_that_need_no_pixels(frames, before):
    windows = sources.Windows(frames, "video", {"image": [0, 0]})
    crop = T.RandomCrop(8, shared=False)
    images = whole(windows, transform=[before, crop])["image"]
    assert images[:, 0].equal(images[:, 1])
    assert images.equal(whole(windows, transform=[crop])["image"])


@pytest.mark.parametrize("before", [T.Map(dict), T.Decode(mode="L"), T.Decode(max_side=40)])
def test_the_frames_of_a_decoded_window_never_get_draws_of_their_own(frames, before):
    windows = sources.Windows(frames, "video", {"image": [0, 0]})
    flip = T.RandomApply([T.RandomHorizontalFlip(1.0)], shared=False)
    for step in (T.RandomCrop(8, shared=False), flip):
        with pytest.raises(ArgumentError, match="for each frame of the window 'image'"):
            loader(windows, 4, transform=[before, step])
    images = whole(windows, transform=[before, T.RandomCrop(8, shared=["image"])])["image"]
    assert images[:, 0].equal(images[:, 1])


def test_statistics_without_padding_count_the_ends_of_episodes():
    steps = sources.Table(COLUMNS)
    windows = sources.Windows(steps, "episode", OFFSETS, pad=False)
    joined = sources.Concat([steps.subset([7]), windows])
    for source in (windows, *windows.split([0.5, 0.5]), joined, joined.subset(range(3, 10))):
        expected = ACTIONS[np.isin(EPISODES, source.column("episode"))]
        found = source.statistics("action")["action"]
        assert found["count"][0] == len(expected)
        np.testing.assert_allclose(found["mean"], expected.mean(0))
        np.testing.assert_array_equal(found["max"], expected.max(0))


def test_a_random_part_of_the_rows_is_refused():
    steps = sources.Table(COLUMNS)
    part, _ = steps.split([0.8, 0.2])
    for source in (part, part.subset(range(5)), sources.Concat([steps, part])):
        with pytest.raises(ArgumentError, match="split the windows"):
            sources.Windows(source, "episode", OFFSETS)
    every_other = sources.Windows(steps.subset(range(0, SIZE, 2)), "episode", OFFSETS)
    assert every_other[1]["n"].tolist() == [0, 2, 0]


@pytest.mark.parametrize("pad", [True, False])
def test_sequences_play_the_episodes_of_windows_and_of_their_parts(pad):
    windows = sources.Windows(sources.Table(COLUMNS), "episode", OFFSETS, pad)
    for source in (windows, *windows.split([0.5, 0.5])):
        sampler = samplers.Sequences(source.lengths, shuffle=False, repeat=False)
        batches = list(loader(source, 1, sampler=sampler))
        episodes = [batch["episode"].item() for batch in batches]
        assert episodes == source.column("episode").tolist()
        assert list(Counter(episodes).values()) == source.lengths.tolist()
    assert not hasattr(sources.Table(COLUMNS).subset([0]), "lengths")


def test_a_stage_of_the_users_gets_arrays(frames):
    def brightness(row):
        return row | {"mean": row["image"].mean()}

    stream = sources.Preprocess(sources.Windows(frames, "video", {"image": [-1, 0]}), [brightness])
    batch = next(iter(loader(stream, 4, transform=[T.RandomCrop(8)])))
    assert batch["image"].shape == (4, 2, 3, 8, 8) and batch["mean"].shape == (4,)


def test_windows_of_videos_and_of_arrays_share_a_batch(frames):
    columns = {name: values.numpy() for name, values in whole(frames).items()}
    parts = [frames, sources.ArrayFiles(columns)]
    offsets = {"image": [-1, 0]}
    for both in (
        sources.Concat([sources.Windows(part, "video", offsets) for part in parts]),
        sources.Windows(sources.Concat(parts), "video", offsets),
    ):
        images = whole(both, transform=[T.CenterCrop(8)])["image"]
        assert images.shape == (46, 2, 3, 8, 8) and images[:23].equal(images[23:])


@pytest.mark.parametrize("kind", ["table", "parquet", "hdf5", "dataset"])
def test_statistics_count_each_row_once(kind, tmp_path):
    steps = SOURCES[kind](tmp_path)
    windows = sources.Windows(steps, LENGTHS, OFFSETS)
    unpadded = sources.Windows(steps, LENGTHS, OFFSETS, pad=False)
    for source, own in (
        (windows, range(SIZE)),
        (unpadded, [*range(7), *range(8, 20)]),
        (sources.Concat([windows.subset(range(7)), windows]), [*range(7), *range(SIZE)]),
    ):
        found = source.statistics("action")["action"]
        np.testing.assert_allclose(found["mean"], ACTIONS[own].mean(0), rtol=1e-6)
        np.testing.assert_allclose(found["std"], ACTIONS[own].std(0), rtol=1e-6)


def test_samples_are_counted_up_to_any_row():
    chance = np.random.default_rng(0)
    for _ in range(200):
        before, after = chance.integers(3, size=2)
        episodes = Episodes(chance.integers(7, size=5), before, after)
        offset = chance.integers(-8, 9)
        steps = episodes.steps(np.arange(len(episodes)), np.array([offset])).rows
        bounds = np.arange(episodes.lengths.sum() + 1)
        assert episodes.samples_before(bounds, offset).tolist() == (steps < bounds).sum(0).tolist()


def test_a_null_of_json_is_nan_in_its_windows(tmp_path):
    lines = [{"reward": None if n == 2 else n, **({"note": "a"} if n else {})} for n in range(4)]
    (tmp_path / "0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    batch = whole(sources.Windows(sources.Table(tmp_path / "0.jsonl"), [4], {"reward": [0, 1]}))
    np.testing.assert_array_equal(batch["reward"], [[0, 1], [1, np.nan], [np.nan, 3], [3, 3]])


def test_the_order_of_runs_of_chunks_never_changes(tmp_path):
    pq.write_table(pa.table({"n": np.arange(400)}), tmp_path / "0.parquet", row_group_size=10)
    windows = sources.Windows(sources.Parquet(tmp_path), [400], {"n": [-1, 2]})
    plan = loader(windows, 2, sampler=samplers.Blocks(lanes=2)).plan(1)
    assert [int(plan[step][0]) for step in range(0, 200, 25)] == [
        20,
        31,
        64,
        83,
        278,
        296,
        322,
        108,
    ]
