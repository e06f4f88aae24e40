"""A label follows its pixels, or there is an error."""

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from raydl import collate, samplers, sources
from raydl import transforms as T
from tests.helpers.pixels import apply
from tests.helpers.support import encode, loader, photo
from tests.helpers.torchvision_features import HAS_KEYPOINTS

SIDE = 14  # Of a marker.
DECODE = T.Decode(
    boxes="boxes",
    per_box=["labels", "masks", "centres"],
    masks=["masks", "segments"],
    keypoints="centres",
    mask_fill=255,
)


def marked(height=96, width=128, seed=0):
    """On grey, a red and a green square, which are the labels 0 and 1."""
    chance, pixels = np.random.default_rng(seed), np.full((height, width, 3), 60, np.uint8)
    masks, boxes = np.zeros((2, height, width), np.uint8), []
    for label in range(2):
        x = label * width // 2 + chance.integers(4, width // 2 - SIDE - 4)
        y = chance.integers(4, height - SIDE - 4)
        pixels[y : y + SIDE, x : x + SIDE, label] = 255
        masks[label, y : y + SIDE, x : x + SIDE] = 1
        boxes.append([x, y, x + SIDE, y + SIDE])
    boxes = np.array(boxes, np.float32)
    return {
        "image": encode(Image.fromarray(pixels), "PNG"),
        "boxes": boxes,
        "labels": [0, 1],
        "masks": masks,
        "segments": masks[0] + 2 * masks[1],
        "centres": (boxes[:, :2] + boxes[:, 2:]) / 2,
    }


def grown(mask, steps):
    for _ in range(steps):
        padded = np.pad(mask, 1, constant_values=False)
        mask = np.any(
            [
                np.roll(padded, shift, (0, 1))[1:-1, 1:-1]
                for shift in np.ndindex(3, 3)
                for shift in [np.subtract(shift, 1)]
            ],
            axis=0,
        )
    return mask


def assert_found(sample, slack=3):
    """Returns how many keypoints could be checked. Each resize may shift a mask by a pixel."""
    sample = {name: np.asarray(value) for name, value in sample.items()}
    image, segments, checked = sample["image"], sample["segments"], 0
    assert segments.shape == image.shape[1:]
    assert not (image.max(axis=0) > 40)[~grown(segments != 255, slack)].any()
    assert not (image.max(axis=0) == 0)[~grown(segments == 255, slack)].any()
    for label in range(2):
        painted, own = image[label] > 158, sample["labels"] == label
        for mask in (segments == label + 1, (sample["masks"][own] == 1).any(axis=0)):
            core = ~grown(~mask, slack)
            assert painted[core].all() and not (~grown(~painted, slack))[~grown(mask, 0)].any()
        boxed = np.zeros_like(painted)
        for left, top, right, bottom in sample["boxes"][own].round().astype(int):
            boxed[top:bottom, left:right] = True
        assert not (~grown(~painted, slack))[~boxed].any()
        for (x, y), mask in zip(sample["centres"][own], sample["masks"][own], strict=True):
            row, column = int(y), int(x)
            is_inside = 0 <= x < mask.shape[1] and 0 <= y < mask.shape[0]
            if (
                is_inside
                and not grown(segments == 255, slack)[row, column]
                and (mask == 1).sum() > 30
            ):
                assert grown(painted, 1)[row, column]
                checked += 1
    return checked


TORCHVISION_FLIPS = [T.Map(v2.RandomHorizontalFlip()), T.Map(v2.RandomVerticalFlip(), "image")]
GEOMETRIC = [
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.Rotate90(),
    T.Resize((110, 90)),
    T.RandomShortestSize([90, 120]),
    T.ScaleJitter(128, (0.8, 1.3)),
    T.RandomResizedCrop(110, scale=(0.7, 1)),
    T.RandomCrop(100, pad_if_needed=True),
    T.CenterCrop(105),
    T.Crop(-5, 3, 100, 100),
    T.Pad((1, 5, 9, 2)),
    T.PadToMultiple(32),
    T.RandomZoomOut(side_range=(1, 1.4)),
    T.RandomAffine(20, (0.1, 0.1), (0.9, 1.1), 8, "bilinear"),
    T.RandomRotation(180, expand=True),
    T.RandomApply([T.RandomRotation(30, "bilinear")]),
    T.RandomChoice([T.Rotate90(2), T.RandomAffine(0, shear=10)]),
    T.Mosaic(200),
    *TORCHVISION_FLIPS,
    T.Albumentations(A.Compose([A.HorizontalFlip(), A.Transpose()])),
    T.Albumentations(A.Compose([A.PadIfNeeded(140, 140), A.Rotate(20, p=1)])),
]


def test_markers_are_where_the_labels_say_after_random_chains():
    chance, checked = np.random.default_rng(0), 0
    samples = [marked(90 + 3 * n, 128 - 5 * n, n) for n in range(5)]
    for seed in range(60):
        steps = [GEOMETRIC[n] for n in (seed % len(GEOMETRIC), *chance.choice(len(GEOMETRIC), 2))]
        if not HAS_KEYPOINTS and any(step in TORCHVISION_FLIPS for step in steps):
            continue
        for batch in loader(samples, 5, transform=[DECODE, *steps], collate=list, seed=seed):
            checked += sum(map(assert_found, batch))
    assert checked > 400


def test_a_keypoint_that_was_cut_off_lands_on_no_other_tile_of_a_mosaic():
    sample = {"image": encode(photo(64, 64)), "points": np.array([[[16, 16], [40, 16]]], "float32")}
    steps = [T.Decode(keypoints="points"), T.Crop(0, 0, 32, 32), T.Mosaic(64)]
    (batch,) = loader([sample] * 8, 8, transform=steps, collate=list)
    points = np.concatenate([each["points"] for each in batch])
    kept, cut_off = ((points >= 0) & (points < 64)).all(axis=-1).T
    assert kept.all() and not cut_off.any()


def test_the_marker_check_can_fail():
    for name, wrong in {"boxes": 9, "centres": 9}.items():
        (sample,) = apply([DECODE], [marked()])
        with pytest.raises(AssertionError):
            assert_found({**sample, name: sample[name] + wrong})


def test_iou_crop_empties_the_boxes_whose_centre_it_loses():
    steps = [DECODE, T.RandomIoUCrop(), T.SanitizeBoundingBoxes()]
    results = apply(steps, [marked()] * 60)
    assert {len(each["labels"]) for each in results} == {1, 2}
    for each in results:
        for label, box in zip(each["labels"], each["boxes"].astype(int), strict=True):
            assert (each["image"][label, box[1] : box[3], box[0] : box[2]] == 255).all()
    empty = {**marked(), "boxes": [], "labels": [], "masks": [], "centres": []}
    assert apply(steps, [empty])[0]["image"].shape == (3, 96, 128)


def test_the_warps_of_a_policy_move_labels():
    for each in apply([DECODE, T.RandAugment(1)], [marked()] * 60):
        if each["segments"].max() == 255:
            assert_found(each)


PAIRS = T.Decode(keypoints="points", flip_pairs=[(0, 1)])
POINTS = np.array([[[10, 20, 2], [30, 20, 1], [20, 30, 0]]], np.float32)


@pytest.mark.parametrize(
    ("step", "swaps"),
    [
        (T.RandomHorizontalFlip(1), True),
        (T.RandomVerticalFlip(1), True),
        (T.RandomHorizontalFlip(0), False),
        (T.Rotate90(), False),
        (T.Albumentations(A.HorizontalFlip(1)), True),
        (T.Albumentations(A.RandomRotate90(1)), False),
    ],
)
def test_left_and_right_swap_in_a_mirror(step, swaps):
    sample = {"image": encode(photo(48, 64)), "points": POINTS}
    (ours,), (plain,) = (
        apply([decode, step], [sample]) for decode in (PAIRS, T.Decode(keypoints="points"))
    )
    assert np.allclose(ours["points"], plain["points"][:, [1, 0, 2] if swaps else [0, 1, 2]])


CAMERAS = [marked(96, 128), marked(48, 96, 1)]
K = np.array([[100, 0, 60], [0, 100, 40], [0, 0, 1]], np.float32)


@pytest.mark.parametrize("form", [np.stack, list, "dict"])
@pytest.mark.parametrize("with_map", [False, True])
def test_each_camera_s_labels_follow_that_camera(form, with_map):
    def gathered(values):
        if form == "dict":
            return dict(zip("ab", values, strict=True))
        return (
            form(values)
            if len({np.shape(v) for v in values}) == 1 and np.ndim(values[0])
            else values
        )

    sample = {name: gathered([own[name] for own in CAMERAS]) for name in CAMERAS[0]}
    decode = T.Decode(
        boxes="boxes", per_box=["labels"], masks="segments", keypoints="centres", intrinsics="K"
    )
    steps = [
        decode,
        *[T.Map(dict)] * with_map,
        T.Resize((48, 64)),
        T.RandomHorizontalFlip(shared=False),
        T.SanitizeBoundingBoxes(),
    ]
    for result in apply(steps, [{**sample, "K": gathered([K, K])}] * 4):
        for number, key in enumerate("ab" if form == "dict" else (0, 1)):
            own = {name: value[key] for name, value in result.items()}
            (height, width), (x, y) = (
                CAMERAS[number]["segments"].shape,
                own["centres"][1].astype(int),
            )
            assert np.allclose(np.abs(np.diag(own["K"])), [6400 / width, 4800 / height, 1])
            assert own["image"][1, y, x] == 255 and own["segments"][y, x] == 2
            assert np.allclose(own["boxes"][1].reshape(2, 2).mean(axis=0), own["centres"][1])
        assert form == "dict" or result["K"].shape == (2, 3, 3)


def test_stacked_matrices_of_separate_fields():
    sample = {"left": CAMERAS[0]["image"], "right": CAMERAS[1]["image"], "K": np.stack([K, K])}
    both = ["left", "right"]
    (result,) = apply([T.Decode(both, intrinsics="K"), T.Resize((48, 64), field=both)], [sample])
    assert result["K"][:, 1, 1].tolist() == [50, 100]


def test_one_label_for_several_images_needs_them_to_move_alike():
    def build(files, **options):
        steps = [T.Decode(intrinsics="K"), T.RandomResizedCrop(20, **options)]
        return next(iter(loader([{"image": files, "K": K}], 1, transform=steps)))

    assert build([CAMERAS[0]["image"]] * 2)["K"].shape == (1, 3, 3)
    with pytest.raises(ValueError, match="one entry for each image"):
        build([each["image"] for each in CAMERAS])
    with pytest.raises(ValueError, match="one entry for each image"):
        build([CAMERAS[0]["image"]] * 2, shared=False)


FLIP = v2.RandomHorizontalFlip(1)


@pytest.mark.parametrize(
    "step",
    [
        T.Map(FLIP),
        T.Map(FLIP, "image"),
        T.Map(v2.Compose([v2.ToImage(), v2.RandomApply([FLIP], 1), v2.SanitizeBoundingBoxes()])),
        T.Map(lambda sample: FLIP(sample)),
        T.Albumentations(A.Compose([A.HorizontalFlip(1)], A.BboxParams("yolo", ["kinds"]))),
    ],
)
@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh"])
def test_other_libraries_flip_as_raydl_does(step, box_format):
    sample = {**marked(), "centres": POINTS[0, :2], "boxes": [[20, 30, 26, 38], [40, 20, 50, 30]]}
    del sample["segments"]
    keypoints = "centres"
    if isinstance(step, T.Map) and not HAS_KEYPOINTS:
        del sample["centres"]
        keypoints = None
    decode = T.Decode(
        boxes="boxes", box_format=box_format, per_box="labels", masks="masks", keypoints=keypoints
    )
    (ours,), (theirs,) = (
        apply([decode, each, T.Pad(1)], [sample]) for each in (T.RandomHorizontalFlip(1), step)
    )
    for name, value in ours.items():
        assert np.allclose(np.asarray(value), np.asarray(theirs[name]), atol=1e-4), name


def test_a_function_that_moves_its_own_boxes_still_gets_arrays():
    def flip(sample):
        boxes = sample["boxes"].copy().astype(np.float32)
        boxes[:, [2, 0]] = 128 - boxes[:, [0, 2]]
        return {**sample, "image": FLIP(sample["image"]), "boxes": boxes}

    (ours,), (theirs,) = (
        apply([DECODE, s], [marked()]) for s in (T.RandomHorizontalFlip(1), T.Map(flip))
    )
    assert np.array_equal(ours["boxes"], theirs["boxes"])


@pytest.mark.parametrize("step", [T.Map(FLIP), T.Albumentations(A.HorizontalFlip(1))])
def test_other_libraries_cannot_move_a_camera(step):
    sample = {"image": marked()["image"], "K": K}
    with pytest.raises(ValueError, match="camera matri"):
        loader([sample], 1, transform=[T.Decode(intrinsics="K"), step])
    for harmless in (T.Map(v2.RandomInvert(1)), T.Albumentations(A.InvertImg(1))):
        assert np.array_equal(apply([T.Decode(intrinsics="K"), harmless], [sample])[0]["K"], K)


def test_albumentations_is_seeded_by_the_sample_and_drops_labels_with_boxes():
    pipeline = A.Compose(
        [A.RandomCrop(90, 50), A.GaussNoise(p=1)], A.BboxParams("coco", min_visibility=0.9)
    )
    first, again = (apply([DECODE, T.Albumentations(pipeline)], [marked()] * 12) for _ in range(2))
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip(first, again, strict=True))
    assert len({each["image"].sum().item() for each in first}) == 12
    assert {tuple(each["labels"]) for each in first} >= {(0,), (1,)}
    for each in first:
        assert (
            len(each["boxes"]) == len(each["labels"]) == len(each["masks"]) == len(each["centres"])
        )
        for (x, y), mask in zip(each["centres"].astype(int), each["masks"], strict=True):
            assert mask[y, x] == 1


@pytest.mark.parametrize(
    "move",
    [
        lambda s: {"image": s["image"], "target": {"boxes": s["boxes"], "masks": s["masks"]}},
        lambda s: {
            "image": s["image"],
            "target": {"boxes": torch.tensor(s["boxes"]), "masks": s["masks"].numpy()},
        },
        lambda s: {
            "data": {"image": s["image"]},
            "target": {"boxes": s["boxes"], "masks": s["masks"]},
        },
        lambda s: (s["image"].permute(1, 2, 0).numpy(), {"boxes": s["boxes"], "masks": s["masks"]}),
    ],
)
def test_a_field_that_a_map_renames_or_nests_still_follows(move):
    flip = T.RandomHorizontalFlip(1)
    (expected,), (moved,) = (
        apply(steps, [marked()]) for steps in ([DECODE, flip], [DECODE, T.Map(move), flip])
    )
    target = moved[1] if isinstance(moved, tuple) else moved["target"]
    assert all(np.array_equal(target[name], expected[name]) for name in ("boxes", "masks"))


@pytest.mark.parametrize(
    "move",
    [
        lambda s: {"image": s["image"], "scaled": s["boxes"] / 2},
        lambda s: {"image": s["image"], "whole": s["boxes"].astype(int)},
        lambda s: {"image": s["image"], "any": s["masks"].amax(0)},
        lambda s: {"cams": {"image": [s["image"], 255 - s["image"]]}, "boxes": s["boxes"]},
    ],
)
def test_where_that_is_unclear_building_the_loader_fails(move):
    assert list(loader([marked()], 1, transform=[DECODE, T.Map(move), T.ToFloat()]))
    with pytest.raises(ValueError, match=r"Map\(fn, renames=.*after the geometric steps"):
        loader([marked()], 1, transform=[DECODE, T.Map(move), T.RandomHorizontalFlip(0.01)])


BOXED = T.Decode(boxes="boxes")
MIRROR = T.RandomHorizontalFlip(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda boxes: boxes + 1,
        lambda boxes: boxes.T,
        lambda boxes: boxes.ravel().tolist(),
        lambda boxes: boxes[:, :2],
    ],
)
@pytest.mark.parametrize(
    "step",
    [
        MIRROR,
        T.Map(FLIP),
        T.Map(FLIP, "image"),
        T.Map(lambda sample: FLIP(sample)),
        T.Albumentations(A.HorizontalFlip(1)),
        T.Views({"a": MIRROR}),
        T.Mosaic(64),
    ],
)
def test_no_step_leaves_behind_what_a_removed_label_may_have_become(change, step):
    move = T.Map(lambda s: {"image": s["image"], "target": change(s["boxes"])})
    with pytest.raises(ValueError, match=r"renames=\{'boxes': 'target'\}"):
        apply([BOXED, move, step], [marked()])


def test_nor_does_a_map_over_a_part_of_the_sample():
    sample = {"image": marked()["image"], "target": {"boxes": marked()["boxes"]}}
    renamed = T.Map(lambda target: {"corners": target["boxes"]}, "target")
    (result,) = apply([BOXED, renamed, MIRROR], [sample])
    assert np.array_equal(result["target"]["corners"], mirrored(marked()["boxes"]))
    changed = T.Map(lambda target: {"corners": target["boxes"] + 1}, "target")
    with pytest.raises(ValueError, match="renames="):
        apply([BOXED, changed, MIRROR], [sample])


def mirrored(boxes, width=128):
    typed = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(96, width))
    return FLIP(typed).numpy()


def test_renames_says_where_labels_and_the_image_went():
    def move(s):
        target = {"boxes": s["boxes"] + 1, "classes": np.add(s["labels"], 1)}
        return {"views": [s["image"], 255 - s["image"]], "target": target, "sums": [1, 2]}

    renames = {"image": "views.1", "boxes": "target.boxes", "labels": "target.classes"}
    renames |= dict.fromkeys(["masks", "segments", "centres"])
    flip = T.RandomHorizontalFlip(1, field="views.1")
    crop = T.Crop(0, 0, 96, 64, field="views.1")
    steps = [DECODE, T.Map(move, renames=renames), flip, crop, T.SanitizeBoundingBoxes()]
    (result,) = apply(steps, [marked()])
    assert np.array_equal(result["target"]["boxes"], mirrored(marked()["boxes"] + 1)[1:])
    assert result["target"]["classes"].tolist() == [2] and result["sums"] == [1, 2]


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        ({"box": "boxes"}, "'box', but the fields that the function is given are 'image', 'boxes'"),
        ({"boxes": "box"}, "'box', but the fields that the function returns are"),
        (["boxes"], "takes a dict like"),
        ({"boxes": ["a", "b"]}, "takes a dict like"),
    ],
)
def test_mistakes_in_renames(renames, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loader([marked()], 1, transform=[BOXED, T.Map(dict, renames=renames)])


@pytest.mark.parametrize(
    "move",
    [
        lambda s: {"image": s["image"], "boxes": s["boxes"]},
        lambda s: {**s, "area": s["boxes"][:, 2] * s["boxes"][:, 3]},
        lambda s: {"image": s["image"], "boxes": s["boxes"], "count": torch.tensor(2), "n": ["a"]},
        lambda s: {"image": s["image"], "boxes": s["boxes"], "meta": {"size": s["size"]}},
        lambda s: {name: s[name] for name in s if name != "labels"} | {"classes": [4, 5]},
    ],
)
def test_dropping_labels_or_adding_other_fields_is_ordinary(move):
    (result,) = apply([DECODE, T.Map(move), MIRROR], [{**marked(), "size": [96, 128]}])
    assert np.array_equal(result["boxes"], mirrored(marked()["boxes"]))


def test_a_column_that_a_batched_map_only_reads_is_not_missing():
    widths = T.Map(lambda c: {"widths": c["boxes"][..., 2]}, batched=True, columns=["boxes"])
    (result,) = apply([BOXED, widths, MIRROR], [marked()])
    assert np.array_equal(result["boxes"], mirrored(marked()["boxes"]))


def test_changed_classes_under_a_new_name_are_not_parted_from_their_boxes():
    move = T.Map(lambda s: {name: s[name] for name in s if name != "labels"} | {"classes": [4, 5]})
    with pytest.raises(ValueError, match=r"renames=\{'labels': 'classes'\}"):
        apply([DECODE, move, T.SanitizeBoundingBoxes()], [marked()])


def test_equal_values_do_not_tell_whose_label_it_is():
    cam = {"image": marked()["image"], "K": K}
    move = T.Map(lambda s: {name: {"image": s[name]["image"], "P": s[name]["K"]} for name in s})
    flip = T.RandomHorizontalFlip(1, field="b.image")
    with pytest.raises(ValueError, match="renames="):
        apply([T.Decode(intrinsics="K"), move, flip], [{"a": cam, "b": cam}])


def encoded_again(image):
    return encode(Image.fromarray(image.permute(1, 2, 0).numpy()), "PNG")


@pytest.mark.parametrize(
    "steps",
    [
        [T.Map(lambda image: image.double(), "image")],
        [T.Map(lambda image: image[0], "image")],
        [T.Map(lambda image: torch.cat([image, image]), "image")],
        [T.Map(lambda s: {"x": {"image": s["image"].double()}, "boxes": s["boxes"]})],
        [T.Map(lambda image: {"image": image}, "image")],
        [T.Map(encoded_again, "image"), T.Decode()],
    ],
)
def test_an_image_in_an_unusual_form_keeps_its_labels(steps):
    (result,) = apply([BOXED, *steps, MIRROR], [marked()])
    assert np.array_equal(result["boxes"], mirrored(marked()["boxes"]))


@pytest.mark.parametrize("step", [MIRROR, T.Albumentations(A.HorizontalFlip(1))])
def test_two_images_in_the_place_of_one_cannot_share_its_labels(step):
    twice = T.Map(lambda image: [image, 255 - image], "image")
    with pytest.raises(ValueError, match="unclear which labels"):
        apply([BOXED, twice, step], [marked()])
    assert apply([BOXED, T.Select("image"), twice, step], [marked()])


@pytest.mark.parametrize("field", [None, "image"])
def test_torchvision_s_own_transforms_need_no_hook_on_torch(field, monkeypatch):
    monkeypatch.delattr("torch.nn.modules.module.register_module_forward_pre_hook")
    for last in (v2.RandomApply([FLIP], 1), v2.ColorJitter(0.1)):
        (result,) = apply([BOXED, T.Map(v2.Compose([v2.ToImage(), last]), field)], [only_boxes()])
        is_mirrored = np.array_equal(result["boxes"], mirrored(marked()["boxes"]))
        assert is_mirrored == isinstance(last, v2.RandomApply)


def only_boxes():
    return {name: marked()[name] for name in ("image", "boxes")}


def test_a_transform_that_a_function_makes_on_the_spot_moves_labels_too():
    on_the_spot = T.Map(lambda sample: v2.RandomHorizontalFlip(1)(sample))
    (result,) = apply([BOXED, on_the_spot], [only_boxes()])
    assert np.array_equal(result["boxes"], mirrored(marked()["boxes"]))
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("collator", [collate.List(), collate.Padded(mask=False)])
@pytest.mark.parametrize(
    "steps", [[], [T.Decode(boxes="boxes", per_box="labels"), T.SanitizeBoundingBoxes()]]
)
@pytest.mark.parametrize("first", [0, 1])
def test_no_labels_are_integers_too(collator, steps, first):
    full = {"image": marked()["image"], "boxes": [[1.0, 2, 30, 40]], "labels": [3]}
    samples = [{**full, "boxes": [], "labels": []}, full][:: 1 - 2 * first]
    for size in (1, 2):
        for batch in loader(
            samples, size, transform=steps, collate={"labels": collator, "boxes": collator}
        ):
            assert {each.dtype for each in batch["labels"]} == {torch.int64}
            assert size == 1 or all(each.is_floating_point() for each in batch["boxes"])


def test_views_come_from_one_decode_and_draw_apart(monkeypatch):
    from raydl.imaging.backends import base

    decodes, decode = [], base.decode_with_pillow
    monkeypatch.setattr(base, "decode_with_pillow", lambda *a: decodes.append(1) or decode(*a))
    crop = [T.RandomResizedCrop(80, scale=(0.5, 1)), T.RandomHorizontalFlip()]
    (result,) = apply([DECODE, T.Views({"a": crop, "b": crop}), T.Pad(3, field="a")], [marked()])
    assert len(decodes) == 1 and not torch.equal(result["a"][:, 3:-3, 3:-3], result["b"])
    for view in "ab":
        assert_found(
            {"image": result[view]}
            | {name: result[f"{view}_{name}"] for name in list(marked())[1:]}
        )


def test_views_of_a_pair_and_mistakes(photos):
    views = T.Views({"a": T.CenterCrop(8), "b": [T.CenterCrop(4), T.ToFloat()]})
    a, b, label = next(iter(loader([(photo(), 3)], 1, transform=views)))
    assert (a.shape, b.shape, b.dtype, label) == ((1, 3, 8, 8), (1, 3, 4, 4), torch.float32, 3)
    with pytest.raises(ValueError, match="overwrite the field 'label'"):
        loader(photos, 1, transform=[T.Decode(), T.Views({"label": []})])
    with pytest.raises(ValueError, match="Put Decode"):
        loader(photos, 1, transform=views)


def test_copies_with_the_same_draws_are_refused(photos):
    both = ["weak", "strong"]
    start, crop = [T.Decode(), T.Rename({"image": both})], T.RandomResizedCrop(8, field=both)
    with pytest.raises(ValueError, match="Views, or set shared=False"):
        loader(photos, 2, transform=[*start, crop, T.ToFloat(field=both)])
    loader(photos, 2, transform=[*start, T.RandomResizedCrop(8, field=both, shared=False)])
    loader(photos, 2, transform=[*start, crop, T.ColorJitter(0.4, field="strong")])
    loader(photos, 2, transform=[*start, crop, T.Cast("float32", "strong")])
    loader(photos, 2, transform=[*start, crop, T.Views({"a": T.RandomCrop(4)}, "strong")])
    loader(photos, 2, transform=[T.Decode(), T.RandomResizedCrop(8), start[1]])


@pytest.mark.parametrize("per_frame", [False, True])
def test_a_step_can_draw_anew_for_each_frame(per_frame):
    frames = sources.Table({"image": [encode(photo())] * 8})
    noise = T.Map(lambda sample: {**sample, "noise": np.random.random()})
    steps = [
        T.Decode(),
        T.RandomCrop(20),
        T.Compose([T.RandomErasing(1, (0.02, 0.03)), noise], per_frame=per_frame),
    ]
    made = loader(frames, 1, sampler=samplers.Sequences([8]), transform=steps)
    batches = [batch for batch, _ in zip(made, range(6), strict=False)]
    assert len({batch["noise"].item() for batch in batches}) == (6 if per_frame else 1)
    changed = [(batch["image"] != batches[0]["image"]).float().mean() for batch in batches[1:]]
    assert max(changed) < 0.1 and (max(changed) > 0) == per_frame
