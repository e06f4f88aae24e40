"""`RandomScene3D`: all parts of a scene move together, and none is left behind."""

import math

import numpy as np
import pytest
import torch

import raydl
from examples import driving
from raydl import collate, samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError
from tests.helpers.driving import (
    RANGE,
    K,
    apply,
    batches,
    blank,
    box,
    cam,
    corners,
    pose,
    random_boxes,
    run,
)
from tests.helpers.support import IN_PROCESS, loader

WILD = {"rotate": 180, "scale": (0.5, 2), "translate": (3, 2, 1), "flip": (0.5, 0.5)}
ALL = {"boxes": "boxes", "points": "points", "extrinsics": "E"}
RIG = np.stack([pose(60 * number, (1, 0, 1.5)) for number in range(6)])


def scene(seed=0, **more):
    chance = np.random.default_rng(seed)
    points = chance.uniform(-20, 20, (50, 5))
    return {"boxes": random_boxes(chance, 5), "points": points, "E": RIG, **more}


def assert_same_corners(after, before):
    """A mirror swaps a box's left and right, but its front stays its front."""
    for half in (slice(4), slice(4, 8)):
        distances = np.linalg.norm(after[half, None] - before[half], axis=-1)
        assert distances.min(axis=0).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rotate": (90, 90)}, [-2, 10, 1, 4, 2, 1.5, 0.5 + math.pi / 2, -1, 3]),
        ({"rotate": (180, 180)}, [-10, -2, 1, 4, 2, 1.5, 0.5 - math.pi, -3, -1]),
        ({"scale": (2, 2)}, [20, 4, 2, 8, 4, 3, 0.5, 6, 2]),
        ({"flip": 1}, [10, -2, 1, 4, 2, 1.5, -0.5, 3, -1]),
        ({"flip": (1, 0)}, [-10, 2, 1, 4, 2, 1.5, math.pi - 0.5, -3, 1]),
        ({"flip": 1, "rotate": (90, 90)}, [2, 10, 1, 4, 2, 1.5, math.pi / 2 - 0.5, 1, 3]),
    ],
)
def test_the_conventions(options, expected):
    sample = {"boxes": [[10, 2, 1, 4, 2, 1.5, 0.5, 3, 1]]}
    moved = run(T.RandomScene3D(**options, boxes="boxes"), sample)["boxes"]
    assert moved.dtype == np.float32
    np.testing.assert_allclose(moved, [expected], atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_everything_moves_by_the_drawn_matrix(seed):
    before = scene(seed)
    steps = [T.RandomScene3D(**WILD, **ALL, matrix="move"), T.RandomScene3D(**WILD)]
    after = run(steps, before, seed)
    move = after["move"]
    assert not np.allclose(move, np.eye(4), atol=0.1)
    np.testing.assert_allclose(after["points"][:, :3], apply(move, before["points"]), atol=1e-4)
    assert (after["points"][:, 3:] == before["points"][:, 3:]).all()
    for old, new in zip(before["boxes"], after["boxes"], strict=True):
        assert_same_corners(corners(new), apply(move, corners(old)))
        np.testing.assert_allclose(new[7:], move[:2, :2] @ old[7:], atol=1e-4)
        assert abs(new[6]) <= math.pi
    for old, new in zip(RIG, after["E"], strict=True):
        seen = apply(old, before["points"])
        np.testing.assert_allclose(apply(new, after["points"]), seen, atol=1e-9)
    assert (before["boxes"] == scene(seed)["boxes"]).all()
    assert (before["points"] == scene(seed)["points"]).all()


@pytest.mark.parametrize("to_scene", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        lambda rig: rig[0],
        lambda rig: rig[:, :3],
        lambda rig: np.stack([rig, rig[::-1]]),
        lambda rig: rig.tolist(),
        lambda rig: torch.from_numpy(rig),
        list,
    ],
)
def test_layouts_of_extrinsics(layout, to_scene):
    before = scene(E=layout(np.linalg.inv(RIG) if to_scene else RIG))
    after = run(T.RandomScene3D(**WILD, **ALL, camera_to_scene=to_scene), before)
    old, new = np.asarray(before["E"]), np.asarray(after["E"])
    assert old.shape == new.shape
    for index in np.ndindex(old.shape[:-2]):
        pair = [np.vstack([each[index][:3], (0, 0, 0, 1)]) for each in (old, new)]
        first, second = np.linalg.inv(pair) if to_scene else pair
        seen = apply(first, before["points"])
        np.testing.assert_allclose(apply(second, after["points"]), seen, atol=1e-4)


def test_both_directions_a_dict_of_sensors_and_a_missing_camera():
    there = {"front": RIG[0], "back": RIG[3], "broken": np.zeros((4, 4))}
    back = np.stack([np.linalg.inv(RIG[0]), np.zeros((4, 4))])
    before = scene(E=there, back=back)
    step = T.RandomScene3D(**WILD, **{**ALL, "extrinsics": ["E", "back"]}, camera_to_scene="back")
    after = run(step, before)
    np.testing.assert_allclose(after["E"]["front"] @ after["back"][0], np.eye(4), atol=1e-9)
    seen = apply(RIG[3], before["points"])
    np.testing.assert_allclose(apply(after["E"]["back"], after["points"]), seen, atol=1e-9)
    assert not after["E"]["broken"].any() and not after["back"][1].any()


def test_a_nan_spoils_nothing_else():
    before = scene()
    before["boxes"][1, 7:] = np.nan
    before["points"][3, 4] = np.nan
    after = run(T.RandomScene3D(**WILD, **ALL), before)
    for name in ("boxes", "points"):
        assert (np.isnan(after[name]) == np.isnan(before[name])).all()


@pytest.mark.parametrize("empty", [[], np.empty(0), np.empty((0, 9), np.float32)])
def test_an_empty_scene_beside_a_full_one(empty):
    steps = [
        T.RandomScene3D(10, **ALL),
        T.Filter3D(RANGE),
        T.Heatmap(num_classes=1, stride=1),
    ]
    samples = [scene(boxes=empty, points=[], labels=[]), scene(labels=[0] * 5)]
    padded = dict.fromkeys(["boxes", "points", "labels"], collate.Padded())
    (batch,) = batches(steps, samples, collate=padded)
    assert batch["boxes"].shape[::2] == (2, 9) and batch["labels"].dtype == torch.int64
    assert batch["heatmap_mask"].sum(1).tolist() == batch["boxes_mask"].sum(1).tolist()
    assert not batch["heatmap"][0].any() and batch["heatmap"][1].any()


@pytest.mark.parametrize("to_scene", [False, True])
def test_the_wrong_direction_is_refused(to_scene):
    sample = scene(E=RIG if to_scene else np.linalg.inv(RIG))
    with pytest.raises(ArgumentError, match=f"camera_to_scene={not to_scene}"):
        batches(T.RandomScene3D(**ALL, camera_to_scene=to_scene), [sample])
    run(T.RandomScene3D(**ALL, camera_to_scene=to_scene, upright=False), sample)


def test_a_camera_that_looks_down_fits_either_direction():
    for to_scene in (False, True):
        run(T.RandomScene3D(**ALL, camera_to_scene=to_scene), scene(E=np.diag([1.0, -1, -1, 1])))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"boxes": np.ones((3, 6))}, r"'boxes'.*\(N, 7\)"),
        ({"boxes": np.ones((0, 8))}, r"\(N, 7\)"),
        ({"boxes": np.ones((3, 4))}, r"\(N, 7\)"),
        ({"boxes": np.ones(7)}, r"\(N, 7\)"),
        ({"boxes": [np.ones((3, 7)), np.ones((2, 6))]}, r"\(N, 7\)"),
        ({"points": np.ones((9, 2))}, r"'points'.*\(N, 3\)"),
        ({"points": np.ones((4, 3000))}, "Transpose"),
        ({"points": "scan.bin"}, "numbers"),
        ({"E": np.eye(3)}, "4x4 or 3x4"),
        ({"E": RIG.transpose(0, 2, 1)}, "Transpose"),
        ({"E": K @ RIG[:, :3]}, r"Decode\(intrinsics='E'\)"),
    ],
)
def test_shapes_that_contradict_the_declaration(fields, message):
    with pytest.raises(ArgumentError, match=message):
        batches(T.RandomScene3D(**ALL), [scene(**fields)])


def test_a_declared_schema_is_checked_although_the_first_sample_is_empty():
    source = sources.Function(
        lambda _: {"b": []}, 2, schema={"b": sources.Array("float32", (None, 6))}
    )
    with pytest.raises(ArgumentError, match=r"\(N, 7\)"):
        loader(source, 1, transform=T.RandomScene3D(boxes="b"))


@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("radar", np.ones((9, 4)), "points="),
        ("past_boxes", np.ones((2, 7)), "boxes="),
        ("ego2global", np.eye(4), "extrinsics="),
        ("P", K @ RIG[:, :3], "extrinsics="),
        ("gt_velocity", np.ones((5, 2)), "columns 7 and 8"),
        ("occupancy", np.ones((8, 8, 4), np.uint8), "after this step"),
        ("waypoints", np.ones((6, 2)), "points="),
    ],
)
def test_a_part_of_the_scene_is_not_left_behind(name, value, way_out):
    sample = scene(**{name: value})
    for step in (T.RandomScene3D(**ALL), T.RandomApply([T.RandomScene3D(**ALL)], p=0.001)):
        with pytest.raises(ArgumentError, match=f"without '{name}'.*{way_out}.*ignore='{name}'"):
            batches(step, [sample])
    assert (run(T.RandomScene3D(**WILD, **ALL, ignore=name), sample)[name] == value).all()


def test_boxes_and_points_under_any_name_and_cameras_are_not_left_behind():
    with pytest.raises(ArgumentError, match=r"without 'gt'.*boxes="):
        batches(T.RandomScene3D(points="p"), [{"p": np.ones((5, 3)), "gt": scene()["boxes"]}])
    with pytest.raises(ArgumentError, match=r"without 'scan'.*points="):
        batches(T.RandomScene3D(boxes="b"), [{"b": [box(1, 1)], "scan": np.ones((999, 4))}])
    decode = T.Decode(intrinsics="K")
    with pytest.raises(ArgumentError, match=r"without 'K'.*extrinsics="):
        batches([decode, T.RandomScene3D(boxes="b")], [{"b": [], "image": blank(), "K": K}])
    with pytest.raises(ArgumentError, match=r"without 'K'.*extrinsics="):
        batches([decode, T.RandomScene3D(**ALL)], [scene(image=blank(), K=K @ RIG[1, :3])])
    with pytest.raises(ArgumentError, match=r"without 'K'.*Decode\(intrinsics"):
        batches([T.Decode(), T.RandomCrop(9), T.RandomScene3D(**ALL)], [scene(image=blank(), K=K)])
    with pytest.raises(ArgumentError, match=r"without 'radar.front'.*points="):
        batches(T.RandomScene3D(**ALL), [scene(radar={"front": np.ones((9, 4))})])
    with pytest.raises(ArgumentError, match="name what is to move"):
        batches(T.RandomScene3D(10), [{"a": 1}])


def test_other_fields_are_no_part_of_the_scene():
    others = {
        "cam2img": np.block([[K, np.zeros((3, 1))], [np.eye(4)[3]]]),
        "corners": np.array([[1.0, 2, 30, 40]] * 4),
        "lidar_depth": np.ones((300, 400), np.float32),
        "num_lidar_pts": np.arange(5),
        "lidar_path": "a.bin",
        "action": np.ones((16, 7)),
    }
    after = run(T.RandomScene3D(**WILD, **ALL), scene(**others))
    assert all(np.array_equal(after[name], value) for name, value in others.items())


def test_the_declaration_survives_other_steps():
    def nest(sample):
        return {"lidar": {"xyz": sample["points"]}, "gt": sample["gt"], "E": sample["E"]}

    steps = [
        T.RandomApply([T.RandomScene3D(**ALL)], p=0.001),
        T.Rename({"boxes": "gt"}),
        T.Map(nest),
        T.RandomScene3D(scale=(2, 2)),
        T.Cast("float16", field="xyz"),
    ]
    after = run(steps, scene())
    np.testing.assert_allclose(after["gt"][:, :6], 2 * scene()["boxes"][:, :6])
    assert after["lidar"]["xyz"].dtype == np.float16
    np.testing.assert_allclose(after["lidar"]["xyz"][:, :3], 2 * scene()["points"][:, :3], 1e-3)


def test_a_map_may_encode_the_boxes_only_after_the_last_3d_step():
    encode = T.Map(lambda boxes: boxes[:, :2], field="boxes")
    assert run([T.RandomScene3D(**ALL), encode], scene())["boxes"].shape == (5, 2)
    with pytest.raises(ArgumentError, match="Put that Map last"):
        batches([T.RandomScene3D(**ALL), encode, T.Filter3D(RANGE)], [scene()])


def test_points_are_normalized_only_after_the_last_3d_step():
    normalize = T.Normalize([0, 0, 0, 1, 0], [1, 1, 1, 2, 1], field="points")
    after = run([T.RandomScene3D(**ALL), normalize], scene())
    np.testing.assert_allclose(after["points"][:, 3], (scene()["points"][:, 3] - 1) / 2, 1e-6)
    with pytest.raises(ArgumentError, match="Put Normalize after"):
        batches([T.RandomScene3D(**ALL), normalize, T.Filter3D(RANGE)], [scene()])


def test_decode_cannot_take_over_a_field_of_the_scene():
    steps = [T.RandomScene3D(**ALL), T.Decode(intrinsics="E")]
    with pytest.raises(ArgumentError, match="Put Decode before"):
        batches(steps, [scene(image=blank())])


def test_draws():
    flip = [T.Decode(intrinsics="K"), T.RandomHorizontalFlip()]
    samples = [{"p": np.ones((1, 3)), **cam()}] * 200
    (alone,) = batches(flip, samples)
    step = T.RandomScene3D(
        30, (0.9, 1.1), (1, 2, 0), 0.5, points="p", extrinsics="E", matrix="move"
    )
    (batch,) = batches([step, *flip], samples)
    assert torch.equal(batch["K"], alone["K"])
    move = batch["move"].numpy()
    degrees = np.degrees(np.arctan2(move[:, 1, 0], move[:, 0, 0]))
    for values, low, high in [
        (degrees, -30, 30),
        (move[:, 2, 2], 0.9, 1.1),
        (move[:, 1, 3], -2, 2),
    ]:
        expected = np.linspace(low, high, 5)
        found = np.quantile(values, np.linspace(0, 1, 5))
        np.testing.assert_allclose(found, expected, atol=(high - low) / 10)
    assert not move[:, 2, 3].any() and 70 < (np.linalg.det(move) < 0).sum() < 130
    assert abs(np.corrcoef(degrees, batch["K"][:, 0, 0])[0, 1]) < 0.25


def test_the_frames_of_a_sequence_share_the_draw():
    step = T.RandomScene3D(**WILD, **ALL, matrix="move")

    def moves(transform):
        made = loader([scene()] * 6, 2, sampler=samplers.Sequences([3, 3]), transform=transform)
        return torch.stack([batch["move"] for batch, _ in zip(made, range(3), strict=False)])

    shared = moves(step)
    assert (shared == shared[0]).all() and not torch.equal(shared[0, 0], shared[0, 1])
    apart = moves(T.Compose([step], per_frame=True))
    assert not torch.equal(apart[0], apart[1])


@pytest.mark.parametrize(
    "options",
    [
        {"translate": (1, 2)},
        {"flip": 2},
        {"scale": (0, 1)},
        {"box_origin": "top"},
        {"camera_to_scene": True},
        {"boxes": "a", "points": "a"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(ArgumentError):
        T.RandomScene3D(**options)


@pytest.mark.ray
def test_readers_and_ranks_change_no_byte(cluster):
    alone = driving.make_loader(driving.Streets(), readers=IN_PROCESS)
    apart = driving.make_loader(driving.Streets(), readers=raydl.Readers(per_shard=1))
    whole = next(iter(alone))
    half = next(iter(apart.shard(1, 2)))
    assert torch.equal(whole["heatmap"][2:], half["heatmap"]) and half["heatmap"].any()
    assert torch.equal(whole["cams"]["ego2cam"][2:], half["cams"]["ego2cam"])
    assert all(map(torch.equal, whole["points"][2:], half["points"]))
