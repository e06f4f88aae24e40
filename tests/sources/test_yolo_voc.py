"""YOLO and VOC folders give the samples that `Coco` would, or an error that names the file."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pyarrow import fs
from pycocotools import mask as coco_mask
from torchvision.datasets import VOCDetection
from torchvision.ops import box_convert

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.cli import main
from raydl.errors import ArgumentError, DataError, PathError, StateMismatchError
from tests.helpers.layouts import voc_xml, write, write_voc, write_yolo
from tests.helpers.support import encode, loader, photo
from tests.sources.test_coco_frames import box_around

LISTS = dict.fromkeys(["image", "boxes", "labels"], collate.List())
DECODE = T.Decode(boxes="boxes", per_box=["labels"])
PHOTO = encode(photo())


@pytest.fixture
def yolo(tmp_path):
    return write_yolo(tmp_path / "signs")


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "VOCdevkit/VOC2012")


def listed(source, field):
    return [np.asarray(source[index][field]).tolist() for index in range(len(source))]


def test_yolo_boxes_are_pixels(yolo):
    train = sources.Yolo(yolo / "data.yaml", split="train")
    stored = torch.tensor(np.loadtxt(yolo / "labels/train/0.txt"))
    wanted = box_convert(stored[:, 1:], "cxcywh", "xyxy") * torch.tensor([64, 48, 64, 48])
    assert listed(train, "boxes") == [wanted.tolist(), [], [], [[16, 12, 48, 48]]]
    assert [boxes.tolist() for boxes in train.column("boxes")] == listed(train, "boxes")
    assert listed(train, "labels") == [[0, 2], [], [], [1]]
    assert listed(train, "image_id") == ["0", "1", "2", "3"]
    assert train.classes == ["stop", "no", "007"]
    assert train[2]["image"] == (yolo / "images/train/2.jpg").read_bytes()
    assert (train[2]["boxes"].shape, train[2]["boxes"].dtype) == ((0, 4), np.float32)
    assert train.subset([1]).aspect_ratios.tolist() == [64 / 48]
    sizes = [len(sources.Yolo(yolo, split=each)) for each in ("validation", "all", ["val", "val"])]
    assert sizes == [1, 5, 1]
    with pytest.raises(ArgumentError, match="holds the splits 'train', 'val'"):
        sources.Yolo(yolo)
    with pytest.raises(ArgumentError, match="no split 'test'"):
        sources.Yolo(yolo, split="test")


@pytest.mark.parametrize(
    "entries",
    [
        "path: /of/another/machine\ntrain: images/train",
        "path: signs\ntrain: images\\train\ntest:",
        "path: images\ntrain: [train]",
        "train: ../images/train",
        "train: lists/train.txt",
    ],
)
def test_the_ways_to_say_where_the_images_are(yolo, entries):
    wanted = listed(sources.Yolo(yolo, split="train"), "boxes")
    names = "".join(f"./images/train/{number}.jpg\r\n" for number in (3, 1, 2, 0))
    write(yolo, {"data.yaml": entries + "\nnames: {0: a, 2: c}", "lists/train.txt": names})
    source = sources.Yolo(yolo / "data.yaml")
    assert listed(source, "boxes") == wanted and source.classes == ["a", "N/A", "c"]


@pytest.mark.parametrize(
    ("shape", "numbers", "wanted"),
    [
        (3, "0.5 0.25 1 0 0 0", [[32, 12, 1], [0, 0, 0]]),
        (2, "0.5 0.25 -1 -1", [[32, 12, 2], [-64, -48, 0]]),
    ],
)
def test_yolo_keypoints(tmp_path, shape, numbers, wanted):
    description = f"train: .\nnc: 1\nkpt_shape: [2, {shape}]"
    files = {"a.jpg": PHOTO, "b.jpg": PHOTO, "a.txt": f"0 .5 .5 1 1 {numbers}"}
    source = sources.Yolo(write(tmp_path, {"pose.yml": description, **files}))
    assert listed(source, "keypoints") == [[wanted], []]
    assert main(["preview", str(tmp_path), "-o", str(tmp_path.parent / "pose.png")]) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/train/0.txt", "\n3 .5 .5 .1 .1", r"0\.txt, line 2: .* classes 0 to 2"),
        ("labels/train/0.txt", "0 32 24 10 10", "fractions of the image's size"),
        ("labels/train/0.txt", "0 .5 .5 .1", "there are 3 numbers"),
        ("labels/train/0.txt", "0 .5 .5 .1 .1 .9", "there are 5 numbers"),
        ("labels/train/0.txt", "0 .5 .5 -.1 .1", "negative"),
        ("labels/train/0.txt", "0 .5 nan .1 .1", "not finite"),
        ("labels/train/0.txt", "stop .5 .5 .1 .1", "line 1: .*'stop'"),
        ("labels/train/2.jpg.txt", "0 .5 .5 .1 .1", r"Rename it to 2\.txt"),
        ("images/train/5.heic", "x", r"5\.heic"),
        ("data.yaml", "train: images/train\nnc: 2\nnames: [a]", "`nc` is 2"),
        ("data.yaml", "train: images/train", "`names` must"),
        ("data.yaml", "", "no entries"),
        ("data.yaml", "train: [images", r"Cannot use .*data\.yaml"),
    ],
)
def test_bad_yolo_files(yolo, name, content, message):
    with pytest.raises(DataError, match=message):
        sources.Yolo(write(yolo, {name: content}), split="train")


def test_no_label_file_at_all_is_an_error(yolo):
    shutil.rmtree(yolo / "labels/val")
    with pytest.raises(PathError, match=r"No image of .*images/val has a label file.*labels/val"):
        sources.Yolo(yolo, split="all")


def test_a_yolo_image_without_a_size_is_a_bad_sample(yolo):
    source = sources.Yolo(write(yolo, {"images/train/0.jpg": "<html>"}), split="train")
    with pytest.raises(raydl.SampleError, match=r"0\.jpg"):
        source[0]
    assert source.aspect_ratios.tolist() == [64 / 48] * 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("labelled_on", ["upright", "stored"])
def test_boxes_lie_on_their_object_under_exif_turns(tmp_path, orientation, labelled_on):
    image = Image.new("L", (40, 64))
    image.paste(255, (8, 4, 24, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=100)
    seen = Image.open(tmp_path / "a.jpg")
    seen = ImageOps.exif_transpose(seen) if labelled_on == "upright" else seen
    left, top, right, bottom = box = box_around(np.asarray(seen) > 127)
    fractions = box_convert(torch.tensor(box) / torch.tensor(seen.size * 2), "xyxy", "cxcywh")
    objects = [("white", left + 1, top + 1, right, bottom, 0)]
    label = " ".join(map(str, [0, *fractions.tolist()]))
    write(tmp_path, {"data.yaml": "train: .\nnames: [white]", "a.txt": label})

    options = {} if labelled_on == "upright" else {"labelled_on": "stored"}
    found = [sources.Yolo(tmp_path, **options)]
    for size in (seen.size, (0, 0)):
        write(tmp_path, {"a.xml": voc_xml(objects, *size)})
        found.append(sources.Voc(tmp_path, labelled_on=labelled_on))
    for source in found:
        (batch,) = loader(source, 1, transform=[DECODE], collate=LISTS)
        white = batch["image"][0][0].numpy() > 127
        assert np.allclose(batch["boxes"][0], [box_around(white)], atol=0.01)
        height, width = white.shape
        assert source.aspect_ratios_of("image").tolist() == [width / height]
        states_a_size = source is found[1]
        expected = seen.width / seen.height if states_a_size else width / height
        assert source.aspect_ratios.tolist() == [expected]
    if orientation > 1:
        with pytest.raises(raydl.SampleError, match="labelled_on"):
            sources.Voc(tmp_path)[0]


def test_voc_matches_torchvision(voc):
    head = "<part><name>head</name><bndbox><xmin>2</xmin></bndbox></part><bndbox>"
    file = voc / "Annotations/0.xml"
    file.write_text(file.read_text().replace("<bndbox>", head, 1))
    source = sources.Voc(voc, split="trainval", difficult=True)
    reference = VOCDetection(voc.parents[1], image_set="trainval")
    assert len(source) == len(reference) and source.classes == ["ant", "cat", "dog"]
    for index, (_, target) in enumerate(reference):
        sample = source[index]
        objects = target["annotation"]["object"]
        boxes = np.reshape([list(map(float, own["bndbox"].values())) for own in objects], (-1, 4))
        assert np.array_equal(sample["boxes"], boxes - [1, 1, 0, 0])
        assert [source.classes[n] for n in sample["labels"]] == [own["name"] for own in objects]
        assert sample["difficult"].tolist() == [int(own["difficult"]) for own in objects]
        assert sample["image"] == (voc / f"JPEGImages/{sample['image_id']}.jpg").read_bytes()


def test_voc_splits_and_classes(voc):
    train = sources.Voc(voc, split="train")
    assert listed(train, "labels") == [[2], [], [1]] and "difficult" not in train[0]
    assert "2 objects, 1 difficult ones left out" in repr(train)
    assert listed(sources.Voc(voc, ["background", "ant"], split="val"), "labels") == [[1]]
    sizes = [len(sources.Voc(voc, split=each)) for each in ("all", "Segmentation/train")]
    assert sizes == [4, 1]
    with pytest.raises(ArgumentError, match="holds the splits 'train', 'trainval', 'val'"):
        sources.Voc(voc)
    with pytest.raises(DataError, match=r"0\.xml has a 'dog'"):
        sources.Voc(voc, ["cat"], split="train")
    with pytest.raises(PathError, match="folder that holds Annotations: .*VOC2012"):
        sources.Voc(voc.parent, split="train")


def test_voc_files_beside_their_images(tmp_path):
    files = dict.fromkeys(["train/a.jpg", "train/b.jpg", "valid/c.jpg"], PHOTO)
    files["train/a.xml"] = voc_xml([("ant", 0, 0, 8, 8, 0)])
    files["valid/c.xml"] = voc_xml([("bee", 1, 1, 8, 8, 0)])
    write(tmp_path, files)
    assert listed(sources.Voc(tmp_path, split="val"), "labels") == [[1]]
    with pytest.raises(ArgumentError, match="may number the classes differently"):
        sources.Voc(tmp_path / "valid")
    with pytest.raises(DataError, match="no XML file: 'train/b'"):
        sources.Voc(tmp_path, split="train")
    with pytest.raises(DataError, match=r"a\.xml .* first_pixel=0"):
        sources.Voc(tmp_path, split="train", unlabelled="skip")
    source = sources.Voc(tmp_path, split="train", unlabelled="background", first_pixel=0)
    assert listed(source, "boxes") == [[[0, 0, 8, 8]], []]
    source = sources.Voc(tmp_path, split="train", unlabelled="skip", first_pixel=1)
    assert listed(source, "boxes") == [[[-1, -1, 8, 8]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (voc_xml([])[:-5], "cut off"),
        ("<svg/>", "no VOC annotation"),
        (voc_xml([("cat", 9, 1, 2, 2, 0)]), "ends before it begins"),
        (voc_xml([("cat", "1,5", 1, 2, 2, 0)]), "xmin> is '1,5'"),
        (voc_xml([("cat", 1, 1, 2, 2, 7)]), "difficult"),
        (voc_xml([("", 1, 1, 2, 2, 0)]), "no <name>"),
    ],
)
def test_bad_voc_files(voc, content, message):
    with pytest.raises(DataError, match=rf"1\.xml.*{message}"):
        sources.Voc(write(voc, {"Annotations/1.xml": content}), split="train")


@pytest.mark.parametrize(
    ("source", "write_data", "change"),
    [
        (sources.Yolo, write_yolo, {"labels/train/1.txt": "0 .5 .5 .1 .1"}),
        (sources.Yolo, write_yolo, {"images/train/1.jpg": PHOTO}),
        (sources.Voc, write_voc, {"Annotations/2.xml": voc_xml([("cat", 8, 3, 9, 3, 0)])}),
    ],
)
def test_resume_after_a_move_but_not_after_a_change(tmp_path, source, write_data, change):
    def build(root, **options):
        return loader(source(root, split="train", **options), 2, transform=[DECODE], collate=LISTS)

    first = write_data(tmp_path / "first")
    raydl.testing.check(build(first), steps=3, worlds=[2])
    state = build(first).state_dict()
    moved = first.rename(tmp_path / "moved")
    elsewhere = build("moved", filesystem=fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))
    elsewhere.load_state_dict(state)
    origins = [origin for (origin,) in elsewhere.origins(0, 0)]
    assert all(origin.file.endswith(f"/{origin.row}.jpg") for origin in origins)
    with pytest.raises(raydl.StateMismatchError):
        build(write(moved, change)).load_state_dict(state)


def test_the_command_line(yolo, voc, tmp_path, capsys):
    wanted = {yolo: {"stop": 1, "no": 1, "007": 1}, voc: {"ant": 0, "cat": 1, "dog": 1}}
    for root, classes in wanted.items():
        arguments = [str(root), "--split=train", "--json"]
        assert main(["inspect", *arguments]) == 0
        assert json.loads(capsys.readouterr().out)["classes"] == classes
        assert main(["check", *arguments]) == 0
        assert main(["preview", *arguments, "-o", str(tmp_path / "grid.png")]) == 0
        capsys.readouterr()
        with pytest.raises(ArgumentError, match=r"use sources\.(Yolo|Voc)\.$"):
            sources.ImageFolder(root)
    write(yolo, {"labels/train/1.txt": "0 1"})
    assert main(["check", str(yolo / "data.yaml"), "--split=train"]) == 1
    assert "1.txt, line 1" in capsys.readouterr().err


def test_yolo_masks_are_those_of_pycocotools(tmp_path):
    chance = np.random.default_rng(0)
    polygons = [chance.integers(0, 1025, (corners, 2)) / 1024 for corners in (3, 4, 9, 20)]
    lines = "\n".join(" ".join(map(str, [0, *each.ravel()])) for each in polygons)
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {"a.jpg": PHOTO, "b.jpg": encode(photo(), exif=turned), "c.jpg": PHOTO}
    write(tmp_path, {**files, "a.txt": lines, "b.txt": lines, "data.yaml": "train: .\nnc: 1"})
    source = sources.Yolo(tmp_path, masks=True)
    steps = [T.Decode(boxes="boxes", per_box=["labels", "masks"], masks="masks")]
    lists = {**LISTS, "masks": collate.List()}
    batch = next(iter(loader(source, 3, transform=steps, collate=lists)))
    masks = dict(zip(batch["image_id"], batch["masks"], strict=True))
    for name, (height, width) in {"a": (48, 64), "b": (64, 48)}.items():
        in_pixels = [(each * [width, height]).ravel().tolist() for each in polygons]
        wanted = coco_mask.decode(coco_mask.frPyObjects(in_pixels, height, width))
        assert wanted.any() and np.array_equal(masks[name], wanted.transpose(2, 0, 1))
    assert masks["c"].shape == (0, 48, 64) and masks["a"].dtype == torch.uint8


def test_yolo_boxes_among_polygons(yolo):
    def areas(**options):
        source = sources.Yolo(yolo, split="train", masks=True, **options)
        assert list(map(len, listed(source, "masks"))) == list(map(len, listed(source, "boxes")))
        return [source[index]["masks"].any(axis=(1, 2)).tolist() for index in range(len(source))]

    with pytest.raises(DataError, match=r"0\.txt, line 1: it is a box.*missing_masks="):
        areas()
    assert areas(missing_masks="drop") == [[], [], [], [True]]
    assert areas(missing_masks="empty") == [[False, False], [], [], [True]]
    with pytest.raises(DataError, match="Leave out masks=True"):
        sources.Yolo(yolo, split="val", masks=True, missing_masks="drop")


def numbered_png(pixels):
    image = Image.fromarray(pixels.astype(np.uint8))
    image.putpalette(np.random.default_rng(0).bytes(768))
    return encode(image, "PNG")


@pytest.fixture
def segmented(voc):
    """Its image 2 has three objects, of which the second is difficult."""
    pixels = np.random.default_rng(0).choice([0, 1, 2, 3, 255], (48, 64))
    objects = [("cat", 1, 1, 64, 48, difficult) for difficult in (0, 1, 0)]
    files = {
        "Annotations/2.xml": voc_xml(objects),
        "SegmentationObject/2.png": numbered_png(pixels),
    }
    write(voc, files)
    return pixels


def test_voc_masks_follow_the_objects_of_the_xml_file(voc, segmented):
    for difficult, numbers in {False: [1, 3], True: [1, 2, 3]}.items():
        source = sources.Voc(voc, split="train", masks=True, difficult=difficult)
        assert listed(source, "image_id") == ["2"] and source[0]["masks"].dtype == np.uint8
        assert np.array_equal(source[0]["masks"], [segmented == number for number in numbers])
    with pytest.raises(DataError, match=r"2 of 4 images have no PNG.*'0', '3'"):
        sources.Voc(voc, split="all", masks=True)
    source = sources.Voc(voc, split="all", masks=True, unlabelled="skip")
    assert [np.shape(source[index]["masks"]) for index in (0, 1)] == [(0, 48, 64), (2, 48, 64)]

    write(voc, {"JPEGImages/2.jpg": encode(photo(96, 128))})
    enlarged = sources.Voc(voc, split="train", masks=True)[0]["masks"]
    assert np.array_equal(enlarged[0], np.kron(segmented == 1, np.ones((2, 2))))
    shutil.rmtree(voc / "SegmentationObject")
    with pytest.raises(PathError, match="no folder SegmentationObject"):
        sources.Voc(voc, split="train", masks=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (numbered_png(np.full((48, 64), 4)), "marks an object number 4"),
        (numbered_png(np.ones((40, 64))), "has the shape"),
        (encode(photo(), "PNG"), "one number for each"),
        (numbered_png(np.ones((48, 64)))[:-30], ""),
    ],
    ids=["class numbers", "size", "colours", "cut off"],
)
def test_bad_voc_masks(voc, segmented, content, message):
    state = loader(sources.Voc(voc, split="train", masks=True), 1).state_dict()
    write(voc, {"SegmentationObject/2.png": content})
    source = sources.Voc(voc, split="train", masks=True)
    with pytest.raises(raydl.SampleError, match=rf"2\.png.*{message}"):
        source[0]
    with pytest.raises(StateMismatchError):
        loader(source, 1).load_state_dict(state)
