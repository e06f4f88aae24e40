"""Labels that say what they are, by torchvision's types or Pillow's modes, follow their image."""

import io
import pickle

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors as tv
from torchvision.ops import box_convert
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from raydl import collate, sources
from raydl import transforms as T
from tests.helpers.pixels import apply, assert_close
from tests.helpers.support import encode, loader, photo
from tests.imaging.test_bound_fields import BOXES, HEIGHT, MASKS, PAIRS, WIDTH

pytest.importorskip("torchvision", "0.23")  # For keypoints and turned boxes.

SIZE = (HEIGHT, WIDTH)
PHOTO = photo(*SIZE)
CLASSES = MASKS[0] * 7 + MASKS[1] * 200
POINTS = torch.tensor([[[10.0, 20], [25, 30]], [[60, 15], [70, 40]], [[1, 1], [2, 2]]])
FLIP = T.RandomHorizontalFlip(1)


def boxes(format="xyxy", dtype=torch.float32, size=SIZE, **options):
    values = box_convert(torch.tensor(BOXES), "xyxy", format).to(dtype)
    return tv.BoundingBoxes(values, format=format, canvas_size=size, **options)


def typed(**options):
    """As torchvision's detection datasets give it."""
    target = {
        "boxes": boxes(**options),
        "masks": tv.Mask(MASKS),
        "points": tv.KeyPoints(POINTS, canvas_size=SIZE),
        "labels": torch.tensor([4, 5, 6]),
        "area": torch.tensor([1.0, 2, 3]),
        "size": torch.tensor([3, HEIGHT, WIDTH]),
    }
    return F.to_image(PHOTO), target


def palette(classes=CLASSES, format="PNG"):
    image = Image.fromarray(classes).convert("P")
    image.putpalette([value for n in range(256) for value in (255 - n, n * 7 % 256, 90)])
    return Image.open(io.BytesIO(encode(image, format, optimize=False)))


def batch_of(sample, *steps, **options):
    return next(iter(loader([sample] * 2, 2, transform=list(steps), **options)))


@pytest.mark.parametrize("format", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("name", PAIRS)
def test_typed_tensors_move_as_in_torchvision(name, format):
    ours, theirs = PAIRS[name]
    image, given = typed(format=format)
    ((moved, target),) = apply([ours], [(image, given)])
    expected = theirs(given["boxes"])
    assert_close(moved, theirs(image), mean=1)
    assert (target["boxes"].format, target["boxes"].dtype) == (expected.format, expected.dtype)
    assert target["boxes"].canvas_size == target["points"].canvas_size == moved.shape[1:]
    assert torch.allclose(target["boxes"], expected, atol=1e-3)
    assert type(target["masks"]) is tv.Mask
    assert_close(target["masks"], theirs(given["masks"]), mean=0.001 * name.startswith("affine"))
    assert torch.equal(given["boxes"], boxes(format))


@pytest.mark.parametrize("name", ["horizontal", "vertical", "pad", "multiple", "centre", "resize"])
def test_typed_keypoints_count_from_the_middle_of_a_pixel(name):
    ours, theirs = PAIRS[name]
    ((_, target),) = apply([ours], [typed()])
    expected = theirs(typed()[1]["points"])
    # torchvision resizes them as if they counted from the corner, which is off by a fraction.
    assert torch.allclose(target["points"], expected, atol=0.2 if name == "resize" else 1e-4)


def test_integer_and_unclamped_boxes_stay_so():
    for given in (boxes("xywh", torch.int64), boxes(clamping_mode=None)):
        (ours,) = apply([FLIP, T.CenterCrop(40)], [{"image": PHOTO, "boxes": given}])
        expected = F.center_crop(F.hflip(given), 40)
        assert ours["boxes"].dtype == given.dtype and torch.equal(ours["boxes"], expected)


@pytest.mark.parametrize(
    "steps",
    [
        [FLIP],
        [T.Decode(), T.ToFloat(), T.RandomApply([FLIP], 1)],
        [T.Decode(boxes="boxes", masks="masks"), FLIP],
        [T.Cast("float64", "boxes"), T.Cast("int64", "masks"), FLIP],
        [FLIP, T.Cast("float64", "boxes"), T.Cast("int64", "masks"), FLIP, FLIP],
        [T.Lookup([0, 1], "masks"), FLIP],
        [T.Map(dict, batched=True), FLIP],
        [T.Map(v2.RandomHorizontalFlip(1), "image")],
        [FLIP, T.Map(v2.RandomHorizontalFlip(1)), FLIP],
        [T.RandomHorizontalFlip(1, field=["image", "masks"])],
        [T.Albumentations(A.HorizontalFlip(1))],
    ],
)
@pytest.mark.parametrize("image", [PHOTO, F.to_image(PHOTO), F.pil_to_tensor(PHOTO)])
def test_they_follow_in_a_loader_whatever_comes_first(steps, image):
    batch = batch_of({"image": image, "boxes": boxes("cxcywh"), "masks": tv.Mask(MASKS)}, *steps)
    assert np.allclose(batch["boxes"][1], F.hflip(boxes("cxcywh")), atol=1e-4)
    assert np.array_equal(batch["masks"][1], MASKS[..., ::-1])


def test_a_declared_schema_and_a_map_may_give_them():
    def get(index):
        return {"image": F.to_image(PHOTO), "boxes": boxes()}

    stated = {"image": sources.Array("uint8", (3, *SIZE)), "boxes": sources.Array(float, (None, 4))}
    (declared,) = loader(sources.Function(get, 1, schema=stated), 1, transform=FLIP)
    wrap = T.Map(lambda sample: {**sample, "boxes": boxes()})
    for batch in (declared, batch_of({"image": encode(PHOTO)}, T.Decode(), wrap, FLIP)):
        assert np.array_equal(batch["boxes"][0], F.hflip(boxes()))


@pytest.mark.parametrize("given", [boxes(), BOXES])
def test_a_map_may_change_their_format(given):
    steps = [T.Decode(boxes="boxes"), T.Map(v2.ConvertBoundingBoxFormat("xywh")), FLIP]
    batch = batch_of({"image": PHOTO, "boxes": given}, *steps)
    assert np.array_equal(batch["boxes"][0], F.hflip(boxes("xywh")))


def test_sanitizing_drops_what_belongs_to_a_box():
    crop = (5, 0, 50, 45)
    ((_, ours),) = apply([T.Crop(*crop), T.SanitizeBoundingBoxes()], [typed()])
    image, target = typed()
    cropped = {name: F.crop(target[name], *crop) for name in ("boxes", "masks")}
    theirs = v2.SanitizeBoundingBoxes()({**cropped, "labels": target["labels"]})
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert [len(ours[name]) for name in ("boxes", "area", "points", "size")] == [1, 1, 1, 3]

    plain = {"image": image, "boxes": BOXES, "labels": [4, 5, 6]}
    (ours,) = apply([T.Decode(boxes="boxes"), T.Crop(*crop), T.SanitizeBoundingBoxes()], [plain])
    assert list(ours["labels"]) == [4]


@pytest.mark.parametrize(
    "steps",
    [
        [T.Crop(5, 0, 50, 45), T.SanitizeBoundingBoxes()],
        [T.Albumentations(A.Crop(0, 5, 45, 55))],
        [T.Mosaic(64)],
    ],
)
def test_classes_under_another_name_are_not_parted_from_their_boxes(steps):
    classes = torch.tensor([4, 5, 6])
    sample = {"image": PHOTO, "boxes": boxes(), "masks": tv.Mask(MASKS), "classes": classes}
    for given, name in ((sample, "classes"), ((PHOTO, boxes(), classes), "2")):
        with pytest.raises(ValueError, match=f"'{name}' seems to have an entry for each box"):
            loader([given] * 4, 4, transform=steps)
    bind = T.Decode(boxes="boxes", per_box="classes")
    ((ours, *_),) = loader([sample] * 4, 4, transform=[bind, *steps], collate=list)
    assert len(ours["classes"]) == len(ours["boxes"]) != 3


def test_mosaic_iou_crop_and_views_take_them_as_bound_ones():
    sample = {"image": PHOTO, "boxes": boxes(), "labels": torch.tensor([4, 5, 6])}
    bind = T.Decode(boxes="boxes", per_box="labels")
    for step in (T.Mosaic(64), T.RandomIoUCrop(), T.Views({"a": T.RandomCrop(40)})):
        steps = [step, T.SanitizeBoundingBoxes()]
        (ours,) = loader([sample] * 4, 4, transform=steps, collate=list)
        plain = [{**sample, "boxes": BOXES}] * 4
        (bound,) = loader(plain, 4, transform=[bind, *steps], collate=list)
        for own, other in zip(ours, bound, strict=True):
            assert own.keys() == other.keys()
            assert all(np.allclose(own[name], other[name], atol=1e-4) for name in own)


@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_their_canvas_says_whether_they_were_drawn_before_the_exif_turn(frame):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode(PHOTO, exif=exif)
    stored = {"boxes": boxes(), "mask": tv.Mask(CLASSES)}
    upright = {name: F.rotate(value, -90, expand=True) for name, value in stored.items()}
    (ours,) = apply([T.Decode()], [{"image": file, **(stored if frame == "stored" else upright)}])
    assert ours["image"].shape[:0:-1] == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).size
    assert torch.allclose(ours["boxes"], upright["boxes"], atol=1e-4)
    assert torch.equal(ours["mask"], upright["mask"])
    mask = palette(CLASSES if frame == "stored" else upright["mask"].numpy())
    assert torch.equal(apply([T.Decode()], [(file, mask)])[0][1], upright["mask"])


def test_each_follows_the_nearest_image():
    cam = {"image": PHOTO, "boxes": boxes()}
    (ours,) = apply([T.RandomHorizontalFlip(1, field="cams.1.image")], [{"cams": [cam, cam]}])
    assert [own["boxes"][0, 0] for own in ours["cams"]] == [5, 60]

    listed = {"image": [PHOTO] * 6, "target": [{"boxes": boxes()}] * 6}
    (ours,) = apply([T.RandomHorizontalFlip(shared=False)], [listed])
    is_flipped = [not torch.equal(own, F.pil_to_tensor(PHOTO)) for own in ours["image"]]
    assert [own["boxes"][0, 0] == 60 for own in ours["target"]] == is_flipped
    assert len(set(is_flipped)) == 2

    steps = [T.CenterCrop(8, field="other"), FLIP]
    (ours,) = apply(steps, [{"other": PHOTO, **cam}])
    assert torch.equal(ours["boxes"], F.hflip(boxes()))


def test_a_typed_image_has_its_channels_first():
    image = tv.Image(torch.arange(5 * 4 * 3, dtype=torch.uint8).reshape(5, 4, 3))
    assert torch.equal(apply([FLIP], [{"image": image}])[0]["image"], F.hflip(image))


ROTATED = tv.BoundingBoxes([[9.0, 9, 4, 4, 30]], format="XYWHR", canvas_size=SIZE)
CAM = {"image": PHOTO, "boxes": boxes("xywh")}


@pytest.mark.parametrize(
    ("sample", "steps", "message"),
    [
        ({**CAM, "boxes": ROTATED}, [FLIP], "rotated boxes"),
        ({**CAM, "boxes": boxes(size=(9, 9))}, [FLIP], r"canvas_size is \(9, 9\).*60x90"),
        (CAM, [T.Decode(boxes="boxes", box_format="cxcywh")], "say that they are 'xywh'"),
        ({"a": PHOTO, "b": PHOTO, "boxes": boxes()}, [T.Resize(9, field="a")], "any of 'a', 'b'"),
        ({**CAM, "depth": Image.new("I;16", (9, 9))}, [FLIP], "do not fit.*make it a plain array"),
        ({**CAM, "label": 1}, [T.MixUp(num_classes=2)], "cannot be mixed"),
        ({**CAM, "mask": palette()}, [T.Resize(9, field="mask")], "Name only the image"),
        ({**CAM, "mask": palette()}, [FLIP, T.Resize(9, field="mask")], "Name only the image"),
        (CAM, [T.Map(v1.RandomHorizontalFlip(), "image")], "without its boxes"),
        ((PHOTO, palette()), [T.Map(v1.RandomHorizontalFlip(), "image")], "without its boxes"),
        (
            {**CAM, "boxes": BOXES},
            [T.Decode(boxes="boxes"), T.Map(lambda x: v2.RandomVerticalFlip()(x), "image")],
            "without its boxes",
        ),
        (
            {**CAM, "mask": CLASSES},
            [T.Decode(masks="mask", mask_fill=255), T.Map(v2.Compose([v2.ToImage(), v2.Pad(2)]))],
            "mask_fill is 255",
        ),
    ],
)
def test_what_cannot_follow_is_an_error(sample, steps, message):
    with pytest.raises(Exception, match=message):
        batch_of(sample, *steps)


def test_steps_that_move_nothing_take_any_labels():
    sample = {"image": PHOTO, "boxes": ROTATED}
    steps = [T.Decode(), T.Map(v1.ColorJitter(0.2), "image"), T.Normalize(0.5, 0.5)]
    assert torch.equal(batch_of(sample, *steps)["boxes"][0], ROTATED)

    pad = v2.Pad(2, fill={tv.Mask: 255, "others": 0})
    steps = [T.Decode(masks="mask", mask_fill=255), T.Map(v2.Compose([v2.RandomCrop(9), pad]))]
    assert batch_of({"image": PHOTO, "mask": CLASSES}, *steps)["mask"][0, 0, 0] == 255


@pytest.mark.parametrize("twin", [PHOTO.convert("L"), F.to_image(PHOTO)])
def test_a_second_image_is_not_left_behind_unasked(twin):
    sample = {"image": PHOTO, "other": twin}
    with pytest.raises(ValueError, match=r"""field=\["image", 'other'\]"""):
        loader([sample], 1, transform=FLIP)
    given = F.to_image(twin)
    for fields, expected in ((["image", "other"], F.hflip(given)), (["image"], given)):
        batch = batch_of(sample, T.RandomHorizontalFlip(1, field=fields))
        assert torch.equal(batch["other"][0], expected)
    assert batch_of(sample, T.Resize(9), T.Resize(9, field="other"))
    assert batch_of(sample, T.ColorJitter(0.3))
    assert batch_of({"image": photo(20, 30), "other": twin}, FLIP)


@pytest.mark.parametrize(
    ("sample", "mask"),
    [
        ((PHOTO, palette()), 1),
        ((F.to_dtype(F.pil_to_tensor(PHOTO), scale=True), palette()), 1),
        ((PHOTO.convert("P"), palette()), 1),
        ({"image": PHOTO, "gt": palette()}, "gt"),
        ({"image": PHOTO, "gt_left": palette()}, "gt_left"),
        ({"image": PHOTO, "segMap": palette(format="GIF")}, "segMap"),
        ({"image": PHOTO, "mask": palette(format="GIF")}, "mask"),
        ({"image": PHOTO, "label_image": Image.fromarray(CLASSES.astype(np.int32))}, "label_image"),
    ],
)
def test_a_palette_mask_arrives_as_its_class_numbers(sample, mask):
    assert np.array_equal(batch_of(sample)[mask][1], CLASSES)
    assert np.array_equal(batch_of(sample, T.ToFloat())[mask][1], CLASSES)
    expected = F.resize(F.hflip(tv.Mask(CLASSES)), 33)
    assert np.array_equal(batch_of(sample, T.Decode(), FLIP, T.Resize(33))[mask][1], expected)


@pytest.mark.parametrize("values", [CLASSES > 0, (CLASSES * np.uint16(300)).astype(">u2")])
@pytest.mark.parametrize("steps", [[], [T.RandomApply([T.RandomHorizontalFlip(0)])]])
def test_masks_of_one_bit_and_of_sixteen(values, steps):
    samples = [{"image": PHOTO, "mask": Image.fromarray(values)}] * 8
    (batch,) = loader(samples, 8, transform=steps)
    assert (
        batch["mask"].numpy().tobytes()
        == np.stack([values] * 8).astype(values.dtype.name).tobytes()
    )


def test_a_palette_mask_in_each_collator():
    samples = [(PHOTO, palette()), (PHOTO, palette(CLASSES[:50, :70]))]
    values, is_real = collate.Padded(value=255)(samples)[1]
    assert values.shape == is_real.shape == (2, *SIZE) and values[1, 50, 0] == 255
    assert np.array_equal(collate.List()(samples)[1][0], CLASSES)
    assert batch_of(samples[0], collate=list)[0][1].mode == "P"


@pytest.mark.parametrize(
    ("sample", "path"),
    [
        ((palette(), 3), 0),
        ((palette(), palette()), 0),
        ({"image": palette(format="GIF"), "mask": palette()}, "image"),
        ({"sprite": palette(), "label": 3}, "sprite"),
        ({"anchor": PHOTO, "positive": palette(format="GIF")}, "positive"),
        ({"left_image": PHOTO, "right_image": palette()}, "right_image"),
        ({"imageA": PHOTO, "imageB": palette()}, "imageB"),
        ({"anchor": PHOTO, "positive": palette()}, "positive"),
        ({"LR": photo(30, 45), "HR": palette()}, "HR"),
        ({"x": palette(), "y": np.zeros((4, 8, 8), np.float32)}, "x"),
    ],
)
def test_a_palette_photo_stays_a_picture(sample, path):
    expected = F.pil_to_tensor(sample[path].convert("RGB"))
    assert torch.equal(batch_of(sample)[path][0], expected)
    flip = T.RandomHorizontalFlip(1, field=path)
    assert torch.equal(batch_of(sample, flip)[path][0], F.hflip(expected))


@pytest.mark.parametrize(
    ("first", "steps"),
    [
        (PHOTO, []),
        (PHOTO, [T.Resize(9, field=[0, 1])]),
        (PHOTO, [T.Resize(9, field=[0, 1]), T.ToFloat(field=[0, 1])]),
        (PHOTO, [T.Map(v2.Resize(9), 0), T.Map(v2.Resize(9), 1)]),
        (photo(30, 45), [T.Resize(9, field=[0, 1])]),
    ],
)
def test_a_palette_photo_that_passes_for_a_mask_is_an_error_that_names_the_way_on(first, steps):
    pairs = [(first, PHOTO), (first, palette())]
    with pytest.raises(Exception, match=r"field '1'.*unless Decode\(field="):
        list(loader(pairs, 2, transform=steps))
    (batch,) = loader(pairs, 2, transform=[T.Decode([0, 1]), *steps])
    assert batch[1].shape[:2] == (2, 3)


def test_frames_and_decoded_fields_are_pictures():
    expected = F.pil_to_tensor(palette().convert("RGB"))
    assert torch.equal(batch_of({"views": [PHOTO, palette()]})["views"][1][0], expected)
    assert torch.equal(batch_of((PHOTO, palette()), T.Decode([0, 1]))[1][0], expected)


FILE = encode(palette(), "PNG")


@pytest.mark.parametrize(
    ("mask", "first"),
    [
        *((mask, T.Decode(masks="mask")) for mask in (FILE, palette(), CLASSES)),
        ({"bytes": FILE, "path": None}, T.Decode(masks="mask")),
        (palette(), T.Decode()),
        (tv.Mask(CLASSES), T.Decode()),
    ],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_cast_and_lookup_on_a_mask(mask, first, place):
    moved = F.resize(F.hflip(tv.Mask(CLASSES)), 33).long()
    table = {0: 0, 7: 1, 200: -100}
    for step, expected in (
        (T.Cast("int64", "mask"), moved),
        (T.Cast(bool, "mask"), moved > 0),
        (T.Lookup(table, "mask"), moved.clone().apply_(table.get)),
    ):
        steps = [FLIP, T.Resize(33)]
        steps.insert(place, step)
        ours = batch_of({"image": PHOTO, "mask": mask}, first, *steps)["mask"][1]
        assert ours.dtype == expected.dtype and torch.equal(ours, expected)


def test_lookup_sees_the_pixels_that_steps_added_and_not_those_cropped_away():
    sample = {"image": PHOTO, "mask": FILE}
    start = [T.Decode(masks="mask", mask_fill=255), T.Crop(0, 0, 50, 40), T.Pad(1)]
    ours = batch_of(sample, *start, T.Lookup({0: 0, 7: 1, 255: -1}, "mask"))["mask"][0]
    assert np.array_equal(ours, np.pad(MASKS[0, :50, :40].astype(int), 1, constant_values=-1))
    with pytest.raises(Exception, match="255 is not in the table"):
        batch_of(sample, *start, T.Lookup([0, 7], "mask"))
    with pytest.raises(Exception, match="mask_fill=255 does not fit masks of bool"):
        batch_of(sample, start[0], T.Cast(bool, "mask"), T.Pad(1))


def test_cast_and_lookup_on_other_bound_fields():
    sample = {"image": [PHOTO] * 2, "boxes": [[[9, 9, 5, 5]]] * 2, "labels": [["b"], ["a"]]}
    decode = T.Decode(boxes="boxes", box_format="cxcywh", per_box="labels")
    steps = [decode, T.Lookup(["a", "b"], "labels"), T.Cast("int32", "boxes"), FLIP]
    (ours,) = apply(steps, [sample])
    assert ours["labels"].tolist() == [[1], [0]]
    assert ours["boxes"].dtype == np.int32 and ours["boxes"][0].tolist() == [[81, 9, 5, 5]]


@pytest.mark.parametrize("where", ["dataset", "map"])
def test_an_albumentations_pipeline_in_your_own_code_is_seeded_by_the_sample(where):
    def pixels(batch_size):
        noisy = Noisy()
        source, steps = torch.utils.data.Subset(noisy, range(6)), []
        if where == "map":
            source, steps = [{"index": 0}] * 6, T.Map(lambda sample: noisy[sample["index"]])
        made = loader(source, 6, transform=steps, sampler=range(6))
        made = pickle.loads(pickle.dumps(made)) if where == "dataset" else made
        shards = [made.shard(rank, 6 // batch_size) for rank in range(6 // batch_size)][::-1]
        parts = [next(iter(shard.iter_torch_batches()))["noise"] for shard in shards]
        return torch.cat(parts[::-1])

    whole = pixels(6)
    assert torch.equal(whole, pixels(2)) and len(whole.flatten(1).unique(dim=0)) == 6


def test_and_so_is_one_in_an_iterable_dataset():
    def first():
        return next(iter(loader(NoisyStream(), 2)))["noise"]

    assert torch.equal(first(), first()) and not torch.equal(*first())


class NoisyStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.samples = Noisy()

    def __iter__(self):
        return map(self.samples.__getitem__, range(6))


class Noisy:
    def __init__(self):
        self.transform = A.Compose([A.GaussNoise(p=1)])

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"noise": self.transform(image=np.asarray(photo(8, 8)))["image"]}
