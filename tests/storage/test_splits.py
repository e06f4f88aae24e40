"""Splits are never merged unasked, and names that only look like splits are no error."""

import numpy as np
import pyarrow.compute as pc
import pytest
import torchvision

import raydl
from raydl import sources
from raydl.errors import ArgumentError
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.streams import numbers, stream
from tests.helpers.support import encode, loader, photo

JPEG = encode(photo(8, 8))


@pytest.fixture
def root(tmp_path_factory):
    """A folder whose own name tells no split, as that of `tmp_path` does."""
    return tmp_path_factory.mktemp("rows")


def write_rows(root, names):
    """Each file has one row, which holds its place among the names."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'{{"n": {number}}}\n')
    return root


def read(paths, **options):
    return sorted(numbers(stream(paths, format="jsonl", **options)))


def write_images(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(JPEG)
    return root


def labelled(source, root):
    names = [source.classes[label] for label in source.labels]
    paths = [path.removeprefix(f"{root}/") for path in source.paths]
    return dict(zip(paths, names, strict=True))


@pytest.mark.parametrize(
    ("training", "held_out", "split"),
    [
        ("train.jsonl", "test.jsonl", "test"),
        ("c4-train.0", "c4-validation.0", "validation"),
        ("c4-train.00000-of-01024.json", "c4-validation.00000-of-00008.json", "val"),
        ("train2017/a.jsonl", "val2017/a.jsonl", "val"),
        ("training/a.jsonl", "testing/a.jsonl", "test"),
        ("x_train.jsonl", "x_eval.jsonl", "eval"),
        ("wiki.train.tokens", "wiki.valid.tokens", "validation"),
        ("TrainSet.jsonl", "DevSet.jsonl", "dev"),
        ("data/train-00000-of-00001-a1b2c3d4.jsonl", "data/test-00000-of-00001.jsonl", "test"),
        ("en/train/0000.jsonl", "en/validation/0000.jsonl", "validation"),
        ("x-train.tfrecord-00000-of-00001", "x-test.tfrecord-00000-of-00001", "test"),
        ("split=train/0.jsonl", "split=holdout/0.jsonl", "holdout"),
        ("train/test_tube.jsonl", "test/train.jsonl", "test"),
        ("SemEval2017-train.jsonl", "SemEval2017-test.jsonl", "test"),
        ("tweet_eval-train.jsonl", "tweet_eval-validation.jsonl", "val"),
        ("00.jsonl", "val.jsonl", "val"),
        ("wiki.jsonl", "wiki_test.jsonl", "test"),
    ],
)
def test_the_names_that_splits_go_by(root, training, held_out, split):
    write_rows(root, [training, held_out])
    for paths in (root, root / "*"):
        with pytest.raises(ArgumentError, match="""splits .*'train'.*split="all\""""):
            read(paths)
        assert read(paths, split="train") == [0]
        assert read(paths, split=split) == [1]
        assert read(paths, split=["train", split]) == read(paths, split="all") == [0, 1]
    assert read([root / training, root / held_out]) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        "pretrain.jsonl contest.jsonl interval.jsonl latest.jsonl medieval.jsonl devices.jsonl",
        "trainers.jsonl testimony.jsonl values.jsonl evaluate.jsonl",
        "train_tickets.jsonl test_scores.jsonl flights.jsonl hotels.jsonl",
        "bus.jsonl train.jsonl tram.jsonl",
        "dev.jsonl prod.jsonl test.jsonl",
        "train-0.jsonl train-1.jsonl",
        "train2014/a.jsonl train2017/a.jsonl",
        "en/train.jsonl de/train.jsonl",
        "test/a.jsonl test/b.jsonl",
        "train/unit_test.jsonl train/valid_code.jsonl train/other.jsonl",
        "is_test=0/a.jsonl is_train=1/a.jsonl",
        "github_dev.jsonl books.jsonl",
    ],
)
def test_names_that_are_no_splits(root, names):
    write_rows(root, names.split())
    assert read(root) == list(range(len(names.split())))


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl a.jsonl b.jsonl c.jsonl",
        "news_train.jsonl wiki_test.jsonl extra.jsonl",
        "corpus.jsonl valid.jsonl test.jsonl",
    ],
)
def test_other_files_do_not_hide_the_splits(root, names):
    with pytest.raises(ArgumentError, match="holds the splits 'test'"):
        read(write_rows(root, names.split()))


def test_choosing_the_training_split_loses_no_undivided_corpus(root):
    write_rows(root, ["c4/train.jsonl", "c4/val.jsonl", "c4/extra/0.jsonl", "submission.jsonl"])
    assert read(root, split="train") == [0]
    write_rows(root, ["books/0.jsonl"])
    for paths in (root, [root / "c4", root / "books"]):
        with pytest.raises(ArgumentError, match="for training: 'books/0.jsonl'. Give a list"):
            read(paths, split="train")
    assert read(root, split="val") == [1]
    assert read(root, split=["train", "books"]) == read([root / "c4/train*", root / "books"])


def test_a_path_that_has_chosen_already(root):
    folder = write_rows(root / "test", ["train/0.jsonl", "val/0.jsonl", "val/1.jsonl"])
    assert read(folder / "val") == read(folder / "val", split="validation") == [1, 2]
    assert read(folder / "t*") == read(folder, split="train") == [0]
    assert read([folder / "train", folder / "val"]) == read(folder / "{train,val}") == [0, 1, 2]
    assert read([folder / "train/0.jsonl", folder / "val/0.jsonl"], split="val") == [1]


def test_any_name_chooses_and_a_wrong_one_is_an_error(root):
    write_rows(root, ["train_sft-0.jsonl", "train_gen-0.jsonl", "test-0.jsonl", "unlabeled.jsonl"])
    assert read(root, split="train") == [0, 1]
    assert read(root, split=["train_gen", "unlabeled"]) == [1, 3]
    with pytest.raises(ArgumentError, match="no split 'val'. Its splits are 'test', 'train'"):
        read(root, split=["train", "val"])
    with pytest.raises(ArgumentError, match="leave split= out"):
        read(root / "unlabeled.jsonl", split="train")
    for wrong in ("", [], 3, [0.8, 0.2], "train[:10%]"):
        with pytest.raises(raydl.RaydlError, match="split"):
            read(root, split=wrong)


def test_only_the_chosen_split_must_be_in_order(root):
    write_rows(root, ["train.jsonl", "val.jsonl", "test.json"])
    assert read(root, split="train") == [0]
    with pytest.raises(ArgumentError, match="test.json"):
        read(root, split="test")


def test_a_filter_on_a_partition_chooses_the_split(root):
    for number, split in enumerate(["train", "test"]):
        write_parquet(root / f"split={split}" / "0.parquet", {"n": [number]})
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.Parquet(root, filter=pc.field("n") >= 0)
    for options in ({"filter": pc.field("split") == "test"}, {"split": "test"}):
        assert list(sources.Parquet(root, **options)) == [{"n": 1, "split": "test"}]


@pytest.mark.parametrize("kind", ["Parquet", "WebDataset", "TFRecord", "Tokens", "Stream"])
def test_every_source_takes_split(root, kind):
    extension, write, options = {
        "Parquet": ("parquet", lambda path, n: write_parquet(path, {"n": range(n)}), {}),
        "WebDataset": ("tar", lambda path, n: write_tar(path, [{"cls": 1}] * n), {}),
        "TFRecord": ("tfrecord", lambda path, n: write_tfrecord(path, [{"n": (1, "int")}] * n), {}),
        "Tokens": ("npy", lambda path, n: np.save(path, np.arange(n)), {"length": 1}),
        "Stream": ("txt", lambda path, n: path.write_text("a\n" * n), {"shuffle_buffer": 0}),
    }[kind]
    paths = [root / f"test.{extension}", root / f"train.{extension}"]
    write(paths[0], 2)
    write(paths[1], 3)

    def build(paths, **split):
        return loader(getattr(sources, kind)(paths, **options, **split), 1)

    with pytest.raises(ArgumentError, match="splits 'test', 'train'"):
        build(root)
    assert [len(list(build(root, split=name))) for name in ("train", "test", "all")] == [3, 2, 5]
    assert build(root, split="all").state_dict() == build(paths).state_dict()
    assert build(root, split="train").state_dict() == build(paths[1]).state_dict()


def test_the_argument_leaves_the_method_alone(root):
    write_images(root, "train/a/1.jpg train/a/2.jpg test/a/3.jpg")
    halves = sources.ImageFolder(root, split="train").split([0.5, 0.5])
    assert list(map(len, halves)) == [1, 1]


@pytest.mark.parametrize("outer", ["", "archive/"])
def test_splits_of_classes(root, outer):
    write_images(root / outer, "train/ant/1.jpg train/bee/2.jpg train/train/3.jpg val/bee/4.jpg")
    with pytest.raises(ArgumentError, match="splits 'train', 'validation'"):
        sources.ImageFolder(root)
    train = sources.ImageFolder(root, split="train")
    theirs = torchvision.datasets.ImageFolder(root / outer / "train")
    assert list(zip(train.paths, train.labels.tolist(), strict=True)) == theirs.samples
    val = sources.ImageFolder(root, split="val")
    assert (val.classes, val.labels.tolist()) == (theirs.classes, [1])
    assert labelled(sources.ImageFolder(root, split="all"), root / outer) == {
        "train/ant/1.jpg": "ant",
        "train/bee/2.jpg": "bee",
        "train/train/3.jpg": "train",
        "val/bee/4.jpg": "bee",
    }


def test_a_split_that_was_unpacked_into_a_folder_of_its_own_name(root):
    write_images(
        root, "x_train/x_train/ant/1.jpg x_train/x_train/bee/2.jpg x_test/x_test/bee/3.jpg"
    )
    for split, labels in [("train", [0, 1]), ("test", [1]), ("all", [1, 0, 1])]:
        source = sources.ImageFolder(root, split=split)
        assert (source.classes, source.labels.tolist()) == (["ant", "bee"], labels)
        assert source[0]["image"] == JPEG


def test_all_splits_keep_the_order_and_state_that_they_have_as_classes(root):
    write_images(root, "train/b/1.jpg train/a/2.jpg train/a-b/3.jpg val/a/4.jpg val/a/x/0.jpg")
    merged = sources.ImageFolder(root, split="all")
    assert list(merged.paths) == [path for path, _ in torchvision.datasets.ImageFolder(root).imgs]
    as_classes = sources.ImageFolder(root, ["train", "val"])
    assert loader(merged, 1).state_dict() == loader(as_classes, 1).state_dict()


def test_a_held_out_folder_never_gets_other_labels_than_training(root):
    write_images(root, "train/ant/1.jpg train/bee/2.jpg val/bee/3.jpg test/ant/4.jpg")
    with pytest.raises(ArgumentError, match="'bee' would have the label 0 here and 1 there"):
        sources.ImageFolder(root / "val")
    assert sources.ImageFolder(root / "val", ["ant", "bee"]).labels.tolist() == [1]
    assert sources.ImageFolder(root / "test").labels.tolist() == [0]


def test_the_advice_for_a_split_with_further_classes_keeps_them(root):
    write_images(root, "train/good/1.jpg test/broken/2.jpg test/good/3.jpg")
    with pytest.raises(ArgumentError, match=r"classes=\[\*train.classes, 'broken'\]"):
        sources.ImageFolder(root / "test")


def test_a_held_out_folder_of_unsorted_images_is_no_class(root):
    write_images(root, "train/ant/images/1.jpg train/bee/images/2.jpg val/images/3.jpg")
    for folder, split in [(root / "val", None), (root, "val"), (root, "all")]:
        with pytest.raises(ArgumentError, match="no such class. Give the folder .*val/images "):
            sources.ImageFolder(folder, split=split)
    assert sources.ImageFolder(root, split="train").classes == ["ant", "bee"]
    assert sources.ImageFolder(root / "val/images").labels is None
    assert sources.ImageFolder(root / "val", ["images"]).labels.tolist() == [0]


def test_a_folder_around_the_classes_is_no_class(root):
    write_images(root, "images/ant/1.jpg images/bee/2.jpg")
    with pytest.raises(ArgumentError, match="may be the classes. Give the folder .*/images "):
        sources.ImageFolder(root)
    assert sources.ImageFolder(root, ["images"]).labels.tolist() == [0, 0]


def test_splits_beside_as_many_other_folders(root):
    write_images(root, "box_train/1.jpg box_train/2.jpg box_test/3.jpg query/4.jpg truth/5.jpg")
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.ImageFolder(root)
    write_images(root, "more/6.jpg")
    assert len(sources.ImageFolder(root, split="train")) == 2


def test_splits_without_classes(root):
    write_images(root, "train2017/1.jpg train2017/2.jpg val2017/3.jpg")
    (root / "annotations").mkdir()
    with pytest.raises(ArgumentError, match="splits 'train', 'validation'.*classes="):
        sources.ImageFolder(root)
    for split, count in [("train", 2), ("val2017", 1), ("all", 3)]:
        source = sources.ImageFolder(root, split=split)
        assert (len(source), source.classes, list(source[0])) == (count, [], ["image"])
    assert sources.ImageFolder(root, ["train2017", "val2017"]).labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize("between", ["/", "_"], ids=["folders", "names"])
def test_splits_inside_classes(root, between):
    names = "ant/train/1.jpg ant/test/2.jpg bee/train/3.jpg"
    write_images(root, names.replace("train/", f"train{between}").replace("t/2", f"t{between}2"))
    with pytest.raises(ArgumentError, match="splits 'test', 'train'"):
        sources.ImageFolder(root)
    for split, labels in [("train", [0, 1]), ("test", [0]), ("all", [0, 0, 1])]:
        source = sources.ImageFolder(root, split=split)
        assert (source.classes, source.labels.tolist()) == (["ant", "bee"], labels)


@pytest.mark.parametrize(
    "names",
    [
        "bus/1.jpg train/1.jpg",
        "train/1.jpg",
        "faces/1.jpg faces/2.jpg",
        "bullet_train/1.jpg test_tube/1.jpg",
        "bus/red/1.jpg train/red/1.jpg",
        "bullet_train/1.jpg test_tube/1.jpg valley/1.jpg train_station/1.jpg cat/1.jpg",
        "cat/1.jpg dog/1.jpg egg/1.jpg test/1.jpg train/1.jpg",
        "cat/x/1.jpg dog/x/1.jpg egg/x/1.jpg test/x/1.jpg train/x/1.jpg",
        "a/train.jpg a/test.jpg a/dog.jpg b/valid.jpg",
    ],
)
def test_classes_that_are_no_splits(root, names):
    ours = sources.ImageFolder(write_images(root, names))
    theirs = torchvision.datasets.ImageFolder(root)
    assert ours.classes == theirs.classes
    assert list(zip(ours.paths, ours.labels.tolist(), strict=True)) == theirs.samples
