"""Against pycocotools."""

import gzip
import json
import pickle
import shutil
import time

import numpy as np
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from PIL import Image
from pycocotools import mask as reference
from pycocotools.coco import COCO

import raydl
from examples.scenes import draw_coco
from raydl import collate, errors, samplers, sources
from raydl import transforms as T
from raydl.display import grid
from tests.helpers.support import loader

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
DECODE = T.Decode(boxes="boxes", per_box=["labels", "masks"], masks="masks")
FIELDS = ["image", "boxes", "labels", "masks"]
LISTS = dict.fromkeys(FIELDS, collate.List())
IN_ORDER = samplers.Sequential()


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return draw_coco(tmp_path_factory.mktemp("coco"), 12)


@pytest.fixture
def build(scenes, tmp_path):
    """A source of the scenes, after `change` has had their annotations."""

    def build(change, size=None, **options):
        document = json.loads(scenes[1].read_text())
        change(document)
        (tmp_path / "changed.json").write_text(json.dumps(document))
        if size:
            Image.new("L", size[::-1]).save(tmp_path / document["images"][0]["file_name"])
        return sources.Coco(tmp_path if size else scenes[0], tmp_path / "changed.json", **options)

    return build


def with_outlines(outlines, height, width):
    def change(document):
        document["images"] = [{**document["images"][0], "height": height, "width": width}]
        first = document["annotations"][0]
        document["annotations"] = [{**first, "segmentation": each} for each in outlines]

    return change


def same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        torch.testing.assert_close(dict(batch), dict(other), rtol=0, atol=0)


def test_samples_are_pycocotools_objects_without_the_crowds(build, scenes, tmp_path):
    def change(document):
        chance = np.random.default_rng(0)
        chance.shuffle(document["images"]), chance.shuffle(document["annotations"])
        for entry in document["annotations"]:
            entry["iscrowd"] = int(entry["id"] % 5 == 0 or entry["image_id"] == 2)

    coco = build(change, masks=True, keypoints=True)
    theirs = COCO(tmp_path / "changed.json")
    assert [sample["image_id"] for sample in coco] == sorted(theirs.imgs)
    for sample, ratio in zip(coco, coco.aspect_ratios, strict=True):
        image = theirs.imgs[sample["image_id"]]
        objects = theirs.loadAnns(theirs.getAnnIds(image["id"], iscrowd=False))
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in objects)]
        size = (image["height"], image["width"])
        expected = {
            "boxes": np.float32(boxes).reshape(-1, 4),
            "labels": np.int64([each["category_id"] for each in objects]),
            "masks": np.uint8([theirs.annToMask(each) for each in objects]).reshape(-1, *size),
            "keypoints": np.float32([each["keypoints"] for each in objects]).reshape(-1, 5, 3),
        }
        for name, value in expected.items():
            np.testing.assert_array_equal(sample[name], value, strict=True)
        assert sample["image"] == (scenes[0] / image["file_name"]).read_bytes()
        assert ratio == size[1] / size[0]
    assert len(coco[1]["labels"]) == len(coco[9]["labels"]) == 0
    assert coco.classes == ["N/A", "triangle", "star", "N/A", "burst"]
    assert f"{len(theirs.getAnnIds(iscrowd=True))} crowds left out" in repr(coco)
    assert list(sources.Coco(*scenes)[0]) == ["image", "boxes", "labels", "image_id"]


@pytest.mark.parametrize(("height", "width"), [(37, 53), (1, 9), (8, 1), (300, 200)])
@pytest.mark.parametrize("step", [1, 0.5, 0.1, 0.01])
def test_any_polygons_have_pycocotools_pixels(build, height, width, step):
    """They cross themselves and each other, leave the image, repeat corners and meet in ties."""
    chance = np.random.default_rng(height)

    def polygon(least):
        corners = chance.uniform(-0.3, 1.3, (chance.integers(least, 9), 2)) * (width, height)
        corners = np.repeat(corners, chance.choice([1, 1, 1, 2], len(corners)), axis=0)
        return ((corners / step).round() * step).ravel().tolist()

    outlines = [[polygon(3), *(polygon(1) for _ in range(n % 3))] for n in range(150)]
    masks = build(with_outlines(outlines, height, width), (height, width), masks=True)[0]["masks"]
    for mask, polygons in zip(masks, outlines, strict=True):
        code = reference.merge(reference.frPyObjects(polygons, height, width))
        assert np.array_equal(mask, reference.decode(code)), polygons


@pytest.mark.parametrize(("height", "width"), [(16, 8), (1, 5), (256, 128), (400, 300)])
def test_run_lengths_compressed_or_not(build, height, width):
    chance = np.random.default_rng(0)
    masks = np.uint8([chance.random((height, width)) < p for p in (0, 1e-4, 0.02, 0.5, 0.999, 1)])

    def plain(mask):
        ends = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
        return np.diff(ends, prepend=0).tolist()

    codes = [reference.encode(np.asfortranarray(mask))["counts"].decode() for mask in masks]
    outlines = [{"size": [height, width], "counts": c} for c in [*codes, *map(plain, masks)]]
    outlines.insert(6, [[0, 0, width, 0, width, height, 0, height]])
    found = build(with_outlines(outlines, height, width), (height, width), masks=True)[0]["masks"]
    assert np.array_equal(found, [*masks, masks[-1], *masks])


@pytest.mark.parametrize("collator", [collate.List(), collate.Padded()], ids=repr)
def test_labels_stay_with_their_boxes_through_a_crop(scenes, collator):
    coco = sources.Coco(*scenes, masks=True)
    steps = [DECODE, T.CenterCrop((40, 50)), T.SanitizeBoundingBoxes()]
    collators = dict.fromkeys(FIELDS, collator)
    (batch,) = loader(coco, 12, sampler=IN_ORDER, transform=steps, collate=collators)
    for row, sample in enumerate(coco):
        top, left = (sample["masks"].shape[1] - 40) // 2, (sample["masks"].shape[2] - 50) // 2
        boxes = (sample["boxes"] - [left, top] * 2).clip(0, [50, 40] * 2)
        kept = (boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1)
        count, masks = kept.sum(), sample["masks"][kept, top : top + 40, left : left + 50]
        assert np.allclose(batch["boxes"][row][:count], boxes[kept], atol=1e-4)
        assert np.array_equal(batch["masks"][row][:count], masks)
        assert batch["labels"][row][:count].tolist() == sample["labels"][kept].tolist()
        assert batch["labels"][row].dtype == torch.int64 and not batch["labels"][row][count:].any()


@pytest.mark.parametrize("collator", [collate.List(), collate.Padded()], ids=repr)
@pytest.mark.parametrize("indices", [[9], [9, 2, 0]])
def test_images_of_any_size_and_without_objects_collate(scenes, collator, indices):
    coco = sources.Coco(*scenes, masks=True, keypoints=True).subset(indices)
    bound = {"boxes": "boxes", "masks": "masks", "keypoints": "keypoints"}
    steps = [T.Decode(per_box=["labels", "masks", "keypoints"], **bound), T.Resize(48)]
    collators = dict.fromkeys([*FIELDS, "keypoints"], collator)
    (batch,) = loader(coco, 3, sampler=IN_ORDER, transform=steps, collate=collators)
    for row in range(len(indices)):
        count = len(batch["labels"][row])
        assert batch["masks"][row].shape == (count, *batch["image"][row].shape[1:])
        assert batch["keypoints"][row].shape == (count, 5, 3)


def test_show_names_each_box(scenes, monkeypatch):
    texts, lettered = [], grid.lettered
    monkeypatch.setattr(grid, "lettered", lambda text: texts.append(text) or lettered(text))
    coco = sources.Coco(*scenes, masks=True).subset([0, 9])
    loader(coco, 2, sampler=IN_ORDER, transform=[DECODE], collate=LISTS).show()
    assert texts == [*(coco.classes[label] for label in coco[0]["labels"]), "#0", "#1"]
    assert "burst" in coco._repr_html_()


def test_parts_keep_their_ratios_and_columns_read_no_image(scenes, tmp_path):
    coco = sources.Coco(shutil.copytree(scenes[0], tmp_path / "images"), scenes[1])
    labels = coco[2]["labels"].tolist()
    coco[2]["labels"][:] = 0
    shutil.rmtree(tmp_path / "images")
    part = coco.subset([2, 0])
    assert part.aspect_ratios.tolist() == [0.75, 4 / 3]
    assert part.column("image_id").tolist() == [3, 1]
    assert part.column("labels")[0].tolist() == labels


def test_a_missing_image_is_a_bad_sample(scenes, tmp_path):
    images = shutil.copytree(scenes[0], tmp_path / "images")
    (images / "000001.jpg").unlink()
    coco = sources.Coco(images, scenes[1], masks=True)
    options = {"sampler": IN_ORDER, "transform": [DECODE], "collate": LISTS}
    with pytest.raises(raydl.SampleError, match="Sample 0 .*000001.jpg does not exist"):
        list(loader(coco, 12, **options))
    (batch,) = loader(coco, 12, on_error="replace", **options)
    assert batch.valid.tolist() == [False] + [True] * 11


def test_other_stores_compression_and_the_cache_change_nothing(scenes, tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(scenes[1].read_bytes()))
    remote = sources.Coco(scenes[0], tmp_path / "a.json.gz", True, filesystem=LocalFileSystem())
    local = sources.Coco(*scenes, masks=True)
    options = {"transform": [DECODE, T.RandomHorizontalFlip()], "collate": LISTS}
    same(loader(remote, 4, **options), loader(local, 4, **options))
    assert loader(remote, 4).state_dict() == loader(local, 4).state_dict()

    time.sleep(0.05)  # A file that has only just been written is not trusted to stay.
    cache = raydl.Readers(per_shard=0, cache="20MB")
    with loader(local, 4, readers=cache, **options) as cached:
        plain = loader(local, 4, **options)
        same(cached, plain)
        same(cached, plain)
    # A mask for each object is too large to keep, but boxes and labels are not.
    lists = dict.fromkeys(["boxes", "labels"], collate.List())
    options = {"transform": [T.Decode(boxes="boxes"), T.Resize((8, 8))], "collate": lists}
    with loader(sources.Coco(*scenes), 4, readers=cache, **options) as cached:
        list(cached)
        read = cached.metrics()["bytes_read"]
        list(cached)
        assert cached.metrics()["bytes_read"] == read


def test_annotations_travel_as_a_few_shared_arrays(scenes):
    arrays = []
    rest = pickle.dumps(sources.Coco(*scenes, True, True)._data, 5, buffer_callback=arrays.append)
    assert len(rest) < 2500 and len(arrays) < 20


def test_reader_actors_give_the_same_batches(cluster, scenes):
    coco = sources.Coco(*scenes, masks=True)
    sampler = samplers.Bucketed(coco.aspect_ratios)
    options = {"sampler": sampler, "transform": [DECODE], "collate": LISTS}
    with loader(coco, 4, readers=raydl.Readers(per_shard=1), **options) as made:
        same(made, loader(coco, 4, **options))


def test_other_annotations_are_another_run(build, scenes):
    state = loader(sources.Coco(*scenes), 4).state_dict()
    with pytest.raises(raydl.StateMismatchError, match="source was Coco"):
        loader(build(lambda document: document["annotations"].pop()), 4).load_state_dict(state)


def test_files_that_leave_things_out(build):
    bare = build(lambda document: document.pop("annotations"), masks=True, keypoints=True)[0]
    assert (bare["masks"].shape, bare["keypoints"].shape) == ((0, 96, 128), (0, 5, 3))

    def change(document):
        document["annotations"][0].update(segmentation=[[]], keypoints=[1, 2, 1])
        for entry in document["images"]:
            entry["id"] = f"n{entry['id']}"
        for entry in document["annotations"]:
            entry["image_id"] = f"n{entry['image_id']}"
            del entry["iscrowd"]

    with pytest.raises(errors.DataError, match="1 of .*such as annotation 1. Pass missing_masks="):
        build(change, masks=True)
    sample = build(change, masks=True, keypoints=True, missing_masks="empty")[0]
    fewer = build(change, masks=True, keypoints=True, missing_masks="drop")[0]
    for name in ("boxes", "labels", "masks", "keypoints"):
        assert np.array_equal(fewer[name], sample[name][1:])
    assert np.array_equal(build(change, missing_masks="drop")[0]["boxes"], sample["boxes"])
    assert sample["image_id"] == "n1" and not sample["masks"][0].any()
    assert sample["keypoints"][0].tolist() == [[1, 2, 1]] + [[0, 0, 0]] * 4


@pytest.mark.parametrize("ordinary", [0, 3])
def test_a_brush_export_must_say_whether_its_crowds_are_objects(build, scenes, ordinary):
    def change(document):
        for number, entry in enumerate(document["annotations"]):
            entry["iscrowd"] = int(number >= ordinary)

    with pytest.raises(errors.DataError, match="have iscrowd=1.*Pass crowds=True to keep them"):
        build(change)
    assert sum(map(len, build(change, crowds=False).column("labels"))) == ordinary

    kept = build(change, masks=True, crowds=True)
    theirs = COCO(scenes[1])
    for sample in kept:
        masks = [theirs.annToMask(each) for each in theirs.imgToAnns[sample["image_id"]]]
        assert sample["masks"].tolist() == np.array(masks).tolist()
    flags = np.concatenate(kept.column("iscrowd"))
    assert flags.tolist() == [0] * ordinary + [1] * (len(theirs.anns) - ordinary)


@pytest.mark.parametrize("on_disk", ["images/{}", "images\\{}"])
def test_names_with_backslashes(scenes, tmp_path, on_disk):
    document = json.loads(scenes[1].read_text())
    (tmp_path / "images").mkdir()
    for entry in document["images"]:
        name = entry["file_name"]
        shutil.copy(scenes[0] / name, tmp_path / on_disk.format(name))
        entry["file_name"] = f"images\\{name}"
    (tmp_path / "a.json").write_text(json.dumps(document))
    found = sources.Coco(tmp_path, tmp_path / "a.json")
    assert [each["image"] for each in found] == [each["image"] for each in sources.Coco(*scenes)]


def setting(part, **values):
    return lambda document: document[part][1].update(values)


def without(name):
    return lambda document: [entry.pop(name) for entry in document["annotations"]]


def coded(counts, size=(96, 128)):
    return setting("annotations", image_id=1, segmentation={"size": size, "counts": counts})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.pop("images"), "no list of 'images'"),
        (lambda document: document["images"].clear(), "'images' is empty"),
        (lambda document: document.pop("categories"), "no list of 'categories'"),
        (lambda document: document["images"].append("a.jpg"), "one image is 'a.jpg'"),
        (lambda document: document["images"][1].pop("width"), "image 2 has no 'width'"),
        (setting("images", id=1), "two images have the id 1"),
        (setting("images", id="b"), "some are strings"),
        (setting("images", height=0), "image 2 .*height is 0"),
        (setting("images", file_name=None), "image 2 .*file_name is None"),
        (setting("categories", id=1), "two categories have the id 1"),
        (setting("categories", id=-1), "id is -1"),
        (setting("annotations", image_id="1"), "annotation 2 .*no image has its image_id, '1'"),
        (setting("annotations", category_id=3), "no category has its category_id, 3"),
        (setting("annotations", iscrowd="0"), "iscrowd is '0'"),
        (without("bbox"), "annotation 1 has no 'bbox'"),
        (setting("annotations", bbox=[]), r"annotation 2 .*bbox must be \[x, y, width, height\]"),
        (setting("annotations", bbox=[1, 2, "3", 4]), "bbox must be"),
        (setting("annotations", bbox=[float("nan"), 2, 3, 4]), "annotation 2 has nan in its bbox"),
        (setting("annotations", keypoints=[1, 2]), "x, y and visibility"),
        (without("keypoints"), "Leave out keypoints=True"),
        (without("segmentation"), "Leave out masks=True"),
        (setting("annotations", segmentation=[0, 0, 5, 0, 5, 5]), "within a list of polygons"),
        (setting("annotations", segmentation=[[0, 0, 5, 0, 5]]), "flat list of x and y"),
        (setting("annotations", segmentation=[[0, 0, 5, 0, 5, 1e30]]), r"2 has 1e\+30 in its poly"),
        (setting("annotations", segmentation="a.png"), "polygons or RLE"),
        (coded([5, 5]), "covers 10 pixels, but the image has 12288"),
        (coded([12289, -1]), "not run lengths"),
        (coded([]), "not run lengths"),
        (coded("5a"), "cut off or damaged"),
        (coded([12288], (128, 96)), r"size \[128, 96\], its image \[96, 128\]"),
    ],
)
def test_malformed_annotations_are_named(build, change, message):
    with pytest.raises(errors.DataError, match=f"changed.json as COCO annotations: .*{message}"):
        build(change, masks=True, keypoints=True)


def test_wrong_files_and_folders(scenes, tmp_path):
    images, annotations = scenes
    (tmp_path / "cut.json").write_text(annotations.read_text()[:-9])
    (tmp_path / "results.json").write_text("[]")
    for given, message in [
        ((images, tmp_path / "cut.json"), "not JSON"),
        ((images, tmp_path / "results.json"), "list of results"),
        ((images, tmp_path / "none.json"), "none.json does not exist"),
        ((annotations, images), "is not a folder"),
        ((images.parent, annotations), "000001.jpg does not exist. Pass the folder"),
    ]:
        with pytest.raises(raydl.RaydlError, match=message):
            sources.Coco(*given)
