"""`LeRobot`, against datasets that LeRobot wrote and the values that its own reader gave."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import raydl
from examples.reaching import CAMERA, draw_demonstrations
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.cli import main
from raydl.errors import ArgumentError, DataError, PathError
from testbed import http, s3
from tests.helpers.support import REPOSITORY, check_resumes_anywhere, loader, rows

FRONT, WRIST, DEPTH = (f"observation.images.{name}" for name in ("front", "wrist", "front_depth"))
OFFSETS = {"action": range(4), "observation.state": [-1, 0], FRONT: [-2, 0], WRIST: [-1, 0]}
VERSIONS = ["v2.1", "v3.0"]
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
DATA = "data/chunk-000/file-000.parquet"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot") / "bucket"
    shutil.unpack_archive(REPOSITORY / "tests/fixtures/lerobot/recorded.tar.xz", root)
    return root


@pytest.fixture
def own(recorded, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(recorded, tmp_path / "own")


def windows_of(root, version, **options):
    return sources.LeRobot(
        root, OFFSETS | ({DEPTH: [-1, 0]} if version == "v3.0" else {}), **options
    )


def whole(source, transform=(), **options):
    made = loader(
        source, len(source), sampler=samplers.Sequential(), transform=list(transform), **options
    )
    return next(iter(made))


def check_values(source, recorded, version, kept=slice(None)):
    expected = np.load(recorded / f"{version}.npz")
    batch = whole(source, [T.Decode(WRIST)])
    assert set(batch) == {name for name in expected if "/" not in name}
    for name, values in batch.items():
        np.testing.assert_array_equal(np.asarray(values), expected[name][kept], name, strict=True)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_column(path, name, change):
    table = pq.read_table(path)
    values = pa.array(change(table[name].to_numpy().copy()), table[name].type)
    pq.write_table(table.set_column(table.column_names.index(name), name, values), path)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_value_is_that_of_lerobots_reader(recorded, version):
    source = windows_of(recorded / version, version)
    check_values(source, recorded, version)
    assert (source.fps, source.cameras, source.lengths.tolist()) == (10, [FRONT, WRIST], [5, 3, 6])
    expected = np.load(recorded / f"{version}.npz")
    stats = {f"stats/{n}/{kind}": own[kind] for n, own in source.stats.items() for kind in own}
    assert stats.keys() == {name for name in expected if "/" in name}
    for name, values in stats.items():
        assert values.shape == expected[name].shape and np.allclose(values, expected[name])


@pytest.mark.parametrize("version", VERSIONS)
def test_single_steps_and_windows_over_them(recorded, version):
    expected = np.load(recorded / f"{version}.npz")
    steps = sources.LeRobot(recorded / version, fields=["task", FRONT, "action"])
    batch = whole(steps)
    assert list(batch) == ["task", FRONT, "action"]
    assert batch["task"] == expected["task"].tolist() == steps.column("task").tolist()
    np.testing.assert_array_equal(batch[FRONT], expected[FRONT][:, 1])
    np.testing.assert_array_equal(steps[6][FRONT], expected[FRONT][6, 1])
    windows = sources.Windows(steps, "episode_index", {FRONT: [-2, 0], "task": [0, 1]})
    np.testing.assert_array_equal(whole(windows, [T.CenterCrop((64, 80))])[FRONT], expected[FRONT])
    assert windows[5]["task"] == ["push the cube"] * 2


@pytest.mark.parametrize("version", VERSIONS)
def test_chosen_episodes(recorded, version):
    source = windows_of(recorded / version, version, episodes=[2, 0])
    check_values(source, recorded, version, np.r_[:5, 8:14])
    assert source.episodes.tolist() == [0, 2]
    origin = loader(source, 11, sampler=samplers.Sequential(), transform=[T.Decode()]).origins(
        0, 0
    )[6][0]
    assert origin.row == {"v2.1": 1, "v3.0": 9}[version] and origin.file.endswith(".parquet")
    assert np.flatnonzero(~whole(source, exclude=[origin]).valid).tolist() == [6]
    unpadded = windows_of(recorded / version, version, pad=False)
    check_values(unpadded, recorded, version, [10])


def test_version_2_0_and_early_version_3(own, recorded):
    edit_json(own / "v2.1/meta/info.json", lambda info: info.update(codebase_version="v2.0"))
    (own / "v2.1/meta/episodes_stats.jsonl").unlink()
    for path in own.glob("v2.1/data/*/*"):  # Its lists have no fixed size.
        table = pq.read_table(path).replace_schema_metadata()
        pq.write_table(
            table.set_column(1, "action", table["action"].cast(pa.list_(pa.float32()))), path
        )
    check_values(windows_of(own / "v2.1", "v2.1"), recorded, "v2.1")
    with pytest.raises(PathError, match="statistics"):
        sources.LeRobot(own / "v2.1").stats  # noqa: B018
    (own / "v2.1/meta/stats.json").write_text('{"action": {"mean": [1, 2]}}')
    assert sources.LeRobot(own / "v2.1").stats["action"]["mean"].tolist() == [1, 2]

    tasks = pq.read_table(own / "v3.0/meta/tasks.parquet")
    pq.write_table(
        tasks.rename_columns(["task_index", "__index_level_0__"]), own / "v3.0/meta/tasks.parquet"
    )
    check_values(windows_of(own / "v3.0", "v3.0"), recorded, "v3.0")


def test_version_3_in_several_files(own, recorded):
    root = own / "v3.0"
    table = pq.read_table(root / DATA)
    pq.write_table(table[:8], root / DATA)
    pq.write_table(table[8:], root / "data/chunk-000/file-001.parquet")
    video = root / f"videos/{FRONT}/chunk-000/file-000.mp4"
    shutil.copy(video, video.with_name("file-007.mp4"))
    edit_column(root / EPISODES, "data/file_index", lambda _: [0, 0, 1])
    edit_column(root / EPISODES, f"videos/{FRONT}/file_index", lambda _: [0, 7, 7])
    episodes = pq.read_table(root / EPISODES)
    (root / "meta/episodes/chunk-001").mkdir()
    pq.write_table(episodes[:1], root / EPISODES)
    pq.write_table(episodes[1:2], root / "meta/episodes/chunk-000/file-001.parquet")
    with pytest.raises(DataError, match="counts 3 episodes, but meta/episodes has only 2"):
        sources.LeRobot(root)
    pq.write_table(episodes[2:], root / "meta/episodes/chunk-001/file-000.parquet")
    check_values(windows_of(root, "v3.0"), recorded, "v3.0")
    check_values(windows_of(root, "v3.0", episodes=[1, 2]), recorded, "v3.0", slice(5, None))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_web_server(recorded, version):
    with http.Server(recorded) as server:
        server.signature = "secret"
        source = windows_of(server.url(f"{version}/?Signature=secret"), version)
        check_values(source, recorded, version)
        assert "secret" not in repr(source) and "mean" in source.stats["action"]


def test_a_remote_window_takes_one_request_for_just_its_packets(tmp_path):
    (video,) = draw_demonstrations(tmp_path / "robot", 12).glob("videos/*/*/*")
    with http.Server(tmp_path) as server:
        source = sources.LeRobot(server.url("robot"), {CAMERA: [-1, 0]})
        expected = sources.LeRobot(tmp_path / "robot", {CAMERA: [-1, 0]})[100][CAMERA]
        source[0]
        server.sent.clear()
        np.testing.assert_array_equal(source[100][CAMERA], expected)
        ((path, size),) = server.sent
        assert path.endswith(".mp4") and size < video.stat().st_size / 20


@pytest.mark.parametrize("version", VERSIONS)
def test_the_hub(recorded, version, hub, monkeypatch):
    monkeypatch.setattr("raydl.formats.lerobot.folder._MOST_ASKED_FOR_SINGLY", 1)
    root = recorded / version
    hub.push(
        {
            str(path.relative_to(root)): path.read_bytes()
            for path in root.glob("**/*.*")
            if path.is_file()
        }
    )
    source = windows_of("hf://datasets/owner/name", version)
    hub.push({"meta/stats.json": b"{}", DATA: b""})
    check_values(source, recorded, version)
    assert "mean" in source.stats["action"]


def test_s3(recorded, monkeypatch):
    monkeypatch.setattr("raydl.formats.lerobot.folder._MOST_ASKED_FOR_SINGLY", 1)
    with s3.serve(recorded.parent) as port, contextlib.closing(s3.Proxy(port)) as proxy:
        for version in VERSIONS:
            source = windows_of(f"s3://bucket/{version}", version, filesystem=proxy.filesystem())
            check_values(source, recorded, version)


@pytest.mark.parametrize("steps", [[], [T.RandomCrop(8)]])
def test_a_frame_outside_the_tolerance_is_an_error_with_its_file_and_time(own, steps):
    edit_column(own / "v3.0" / DATA, "timestamp", lambda times: times + 0.02 * (np.arange(14) == 6))
    arguments = {"offsets": {FRONT: [-1, 0]}, "fields": [FRONT]}
    source = sources.LeRobot(own / "v3.0", **arguments)
    message = r"front/chunk-000/file-000\.mp4 has no frame for 0\.6200 s. The nearest is at 0\.6000"
    with pytest.raises(raydl.SampleError, match=message):
        whole(source, steps)
    batch = whole(source, steps, on_error="replace", max_error_rate=1)
    assert np.flatnonzero(~batch.valid).tolist() == [6, 7]
    lenient = whole(sources.LeRobot(own / "v3.0", tolerance=0.03, **arguments), steps)
    assert lenient[FRONT][batch.valid].equal(batch[FRONT][batch.valid])


def test_frames_go_by_time_and_stay_in_their_episode(own, recorded):
    edit_column(own / "v3.0" / DATA, "timestamp", lambda times: times + 0.1)
    source = sources.LeRobot(own / "v3.0", fields=[FRONT])
    np.testing.assert_array_equal(source[0][FRONT], np.load(recorded / "v3.0.npz")[FRONT][1, 1])
    with pytest.raises(raydl.SampleError, match=r"only the frames from 0\.0000 s to before 0\.5"):
        source[4]


def test_a_damaged_video_spoils_only_its_episode(own):
    (own / f"v2.1/videos/chunk-000/{FRONT}/episode_000001.mp4").write_bytes(b"no video" * 99)
    source = sources.LeRobot(own / "v2.1", {FRONT: [-1, 0]}, fields=[FRONT, "action"])
    with pytest.raises(raydl.SampleError, match=r"episode_000001\.mp4 cannot be read"):
        whole(source)
    batch = whole(source, [T.RandomCrop(8)], on_error="replace", max_error_rate=1)
    assert np.flatnonzero(~batch.valid).tolist() == [5, 6, 7]


def test_files_that_are_not_chosen_need_not_exist(own):
    (own / f"v2.1/videos/chunk-000/{FRONT}/episode_000001.mp4").unlink()
    with pytest.raises(
        PathError, match=r"episode_000001\.mp4 does not exist.*episodes= or fields="
    ):
        sources.LeRobot(own / "v2.1")
    assert len(sources.LeRobot(own / "v2.1", episodes=[0, 2])) == 11
    assert len(sources.LeRobot(own / "v2.1", fields=["action"])) == 14


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.update(codebase_version="v1.6"), "codebase_version 'v1.6'"),
        (lambda info: info.update(storage_format="lance"), "storage_format 'lance'"),
        (lambda info: info.pop("data_path"), "lacks 'data_path'"),
        (lambda info: info.update(data_path="../v2.1/meta/info.json"), "lies outside"),
        (lambda info: info["features"]["action"].update(shape=[7]), r"\(7,\), but its rows have"),
    ],
)
def test_metadata_that_does_not_fit_is_an_error(own, change, message):
    edit_json(own / "v3.0/meta/info.json", change)
    with pytest.raises(DataError, match=message):
        sources.LeRobot(own / "v3.0")


def test_rows_that_are_not_those_of_their_episodes_are_an_error(own):
    edit_column(own / "v3.0" / EPISODES, "length", lambda _: [6, 2, 6])
    with pytest.raises(
        DataError, match="At row 5 of .* episode 0, but there is a row of episode 1"
    ):
        sources.LeRobot(own / "v3.0")
    last = own / "v2.1/data/chunk-000/episode_000002.parquet"
    pq.write_table(pq.read_table(last).filter(pc.field("frame_index") < 5), last)
    with pytest.raises(DataError, match=r"episode_000002\.parquet.*no further row"):
        sources.LeRobot(own / "v2.1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": [3]}, "no episode 3. The dataset has 0, 1, 2"),
        ({"fields": ["actions"]}, "no column 'actions'"),
        ({"fields": ["task"], "offsets": {"action": [0]}}, "no field 'action'"),
        ({"root": "owner/name"}, "no meta/info.json.*hf://datasets/owner/name"),
    ],
)
def test_wrong_arguments(recorded, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        sources.LeRobot(**{"root": recorded / "v3.0", **arguments})


def test_image_steps_find_the_colour_cameras(recorded):
    source = sources.LeRobot(recorded / "v3.0", {FRONT: [-1, 0], DEPTH: [0]})
    for field in ("image", "observation.images", source.cameras):
        batch = whole(source, [T.Decode(field), T.Resize((6, 6), field=field)])
        assert batch[FRONT].shape == (14, 2, 3, 6, 6) and batch[WRIST].shape == (14, 3, 6, 6)
        assert batch[DEPTH].shape == (14, 1, 1, 32, 32)
    collators = {FRONT: collate.Images("NHWC"), "observation.state": collate.List()}
    batch = whole(source, [T.Resize((6, 7), field=[FRONT, DEPTH])], collate=collators)
    assert batch[FRONT].shape == (14, 2, 6, 7, 3) and batch[DEPTH].shape == (14, 1, 1, 6, 7)
    assert isinstance(batch["observation.state"], list)


def test_each_camera_may_have_its_own_draw(recorded):
    source = sources.LeRobot(recorded / "v3.0", {"image": [0, 0]}, fields=[FRONT, WRIST])
    plain = whole(source, [T.Decode()])
    for shared, agree in ((True, True), ("image", False)):
        flipped = whole(source, [T.Decode(), T.RandomVerticalFlip(shared=shared)])
        front, wrist = ((flipped[name] != plain[name]).flatten(2).any(2) for name in source.cameras)
        assert front[:, 0].equal(front[:, 1]) and wrist[:, 0].equal(wrist[:, 1])
        assert front.equal(wrist) == agree


def test_rows_too_many_for_memory_are_read_by_chunks(recorded, monkeypatch):
    def made():
        offsets = {"action": range(3), FRONT: [-1, 0]}
        source = sources.LeRobot(recorded / "v3.0", offsets, fields=[*offsets, "task"])
        return rows(whole(source, [T.RandomCrop(8)])), repr(loader(source, 2))

    in_memory, description = made()
    monkeypatch.setattr("raydl.sources.lerobot.data.CHUNK_BYTES_KEPT", 0)
    assert "Shuffled" in description and made()[0] == in_memory and "Blocks" in made()[1]


def test_ranks_restarts_and_reader_processes_change_nothing(recorded, cluster):
    source = sources.LeRobot(recorded / "v3.0", {FRONT: [-1, 0]}, fields=[FRONT, DEPTH, "task"])
    steps = [T.RandomResizedCrop(8), T.ColorJitter(0.3)]
    check_resumes_anywhere(lambda: loader(source, 4, transform=steps), 5, worlds=(2, 3))
    here = list(map(rows, loader(source, 4, transform=steps)))
    with loader(source, 4, transform=steps, readers=raydl.Readers(per_shard=1)) as there:
        assert list(map(rows, there)) == here


def test_a_split_keeps_episodes_whole(recorded):
    parts = sources.LeRobot(recorded / "v2.1").split([2 / 3, 1 / 3])
    first, second = (set(part.column("episode_index").tolist()) for part in parts)
    assert len(second) == 1 and first == {0, 1, 2} - second


def test_rows_need_no_pyav(recorded):
    code = (
        "import sys, raydl; raydl.sources.LeRobot(sys.argv[1], {'action': [0]}, fields='action')[0]"
    )
    code += "; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, recorded / "v3.0"], check=True, cwd=REPOSITORY)


def test_show_and_the_command_line(recorded, own, tmp_path, capsys):
    source = sources.LeRobot(recorded / "v3.0", {FRONT: [-1, 0]}, fields=[FRONT, "task"])
    for steps in ([], [T.RandomCrop(32)]):
        assert loader(source, 4, transform=steps).show(4).width > 64
    assert main(["inspect", str(recorded / "v2.1"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["source"], found["samples"], found["files"]) == ("LeRobot", 14, 6)
    assert found["image_sizes"]["width"]["most"] == 80
    drawn = draw_demonstrations(tmp_path / "robot", 1)
    for root in (recorded / "v3.0", drawn):
        assert main(["preview", str(root), "-o", str(tmp_path / "grid.png")]) == 0
        assert main(["check", str(root)]) == 0
    edit_column(own / "v3.0" / DATA, "timestamp", lambda times: times + 0.02 * (np.arange(14) == 6))
    assert main(["check", str(own / "v3.0")]) == 1
    assert "no frame for 0.6200 s" in capsys.readouterr().out


def test_statistics_agree_with_the_stored_ones_and_decode_only_their_camera(own, monkeypatch):
    source = windows_of(own / "v3.0", "v3.0")
    with monkeypatch.context() as patch:
        patch.setattr("raydl.media.video.Decoder.decoded", None)
        found = source.statistics(["action", WRIST])
    found |= source.statistics(FRONT)
    for name, tolerance in (("action", 1e-6), (WRIST, 1e-6), (FRONT, 0.02)):
        stored = source.stats[name]["mean"].ravel()
        np.testing.assert_allclose(found[name]["mean"], stored, atol=tolerance)
    step = T.Normalize(source.stats[FRONT]["mean"], source.stats[FRONT]["std"], field=FRONT)
    assert abs(whole(source, [step])[FRONT][:, 1].mean()) < 0.1
