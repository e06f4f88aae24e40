"""What holds on every indexed source, and the sources that need no file format."""

import pickle
import shutil

import datasets
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import torch
import torchvision

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from testbed.writers import TFRECORD_COLUMNS, write_all
from tests.helpers.support import (
    AUGMENT,
    check_resumes_anywhere,
    global_batches,
    loader,
    rows,
    shards,
)

KINDS = [
    "folder",
    "tar",
    "tfrecord",
    "parquet",
    "table",
    pytest.param("ray", marks=pytest.mark.ray),
    "concat",
]


@pytest.fixture(scope="module")
def stored(photos, tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("stored"), list(photos))


@pytest.fixture(scope="module", params=KINDS)
def kind(request, photos, stored):
    """A source of the same photos, and its image and label fields."""
    if request.param == "tar":
        return sources.WebDataset(stored / "tar"), "jpg", "cls"
    if request.param == "ray":
        request.getfixturevalue("cluster")
    table = {"file": list(photos.paths), "label": photos.labels}
    build = {
        "folder": lambda: photos,
        "tfrecord": lambda: sources.TFRecord(stored / "tfrecord", TFRECORD_COLUMNS),
        "parquet": lambda: sources.Parquet(stored / "parquet"),
        "table": lambda: sources.Table(table, files={"image": "{file}"}),
        "ray": lambda: sources.RayDataset(ray.data.from_items(list(photos), override_num_blocks=9)),
        "concat": lambda: sources.Concat(
            [sources.Parquet(stored / "parquet/000.parquet"), photos.subset(range(13, 26))]
        ),
    }
    return build[request.param](), "image", "label"


def augment(field):
    return [
        T.Decode(field),
        T.RandomResizedCrop(16, field=field),
        T.RandomHorizontalFlip(field=field),
    ]


def test_samples_and_columns(kind, photos):
    source, image, label = kind
    assert [(s[image], s[label]) for s in source] == [(s["image"], s["label"]) for s in photos]
    assert source.column(label).tolist() == photos.labels.tolist()
    assert source.subset([20, 3]).column(image).tolist() == [
        photos[20]["image"],
        photos[3]["image"],
    ]
    with pytest.raises(ValueError, match=f"'nothing'.*'{label}'"):
        source.column("nothing")


def test_batches_equal_the_folder_s(kind, photos):
    source, image, label = kind
    for sampler in (
        samplers.Shuffled(),
        samplers.Balanced(photos.labels),
        samplers.Weighted(range(26)),
    ):
        theirs = loader(photos, 8, sampler=sampler, transform=AUGMENT)
        ours = loader(source, 8, sampler=sampler, transform=augment(image))
        for batch, expected in zip(ours, theirs, strict=True):
            assert batch[image].equal(expected["image"]) and batch[label].equal(expected["label"])


@pytest.mark.parametrize("sampler", [None, samplers.Blocks(shuffle_buffer=16, lanes=2)])
def test_a_split_resumes_on_any_world(kind, sampler):
    source, image, label = kind
    part, _ = source.split([0.8, 0.2], stratify=label)
    run = check_resumes_anywhere(
        lambda: loader(part, 8, sampler=sampler, transform=augment(image)), 6
    )
    assert sorted(row[0] for step in run[:3] for row in step[2]) == list(range(21))


def test_all_kinds_through_actors(cluster, fresh_readers, photos, stored):
    parts = [
        sources.TFRecord(stored / "tfrecord", TFRECORD_COLUMNS),
        sources.Parquet(stored / "parquet"),
        sources.RayDataset(ray.data.from_items(list(photos))),
        sources.Table({"image": list(photos.paths), "label": photos.labels}, {"image": "{image}"}),
    ]
    both = sources.Concat(parts)
    options = {"transform": AUGMENT, "sampler": samplers.Domains(both)}
    with raydl.Loader(both, global_batch_size=8, **options) as made:
        assert list(map(rows, made)) == list(map(rows, loader(both, 8, **options)))


@pytest.mark.parametrize("name", ["tar", "tfrecord", "parquet"])
def test_states_survive_a_move(stored, tmp_path, name):
    build = {"tar": sources.WebDataset, "tfrecord": sources.TFRecord, "parquet": sources.Parquet}[
        name
    ]
    state = loader(build(stored / name), 4).state_dict()
    moved = shutil.copytree(stored / name, tmp_path / "elsewhere")
    loader(pickle.loads(pickle.dumps(build(moved))), 4).load_state_dict(state)
    backwards = build(sorted(moved.iterdir(), reverse=True))
    with pytest.raises(raydl.StateMismatchError, match="source was"):
        loader(backwards, 4).load_state_dict(state)


@pytest.mark.parametrize(
    "paths",
    [
        "{root}",
        "{root}/",
        "{root}/*.tar",
        "{root}/../t*r/00[01].tar",
        "{root}/../**/*.tar",
        "{root}/{{000..001}}.tar",
        "{root}/00{{0,1}}.tar",
        "file://{root}",
        ["{root}/000.tar", "{root}/001.tar"],
    ],
    ids=str,
)
def test_ways_to_name_files(stored, photos, paths):
    root = stored / "tar"
    named = (
        paths.format(root=root) if isinstance(paths, str) else [p.format(root=root) for p in paths]
    )
    for filesystem in (None, fsspec.filesystem("file"), pa.fs.LocalFileSystem()):
        found = sources.WebDataset(named, filesystem=filesystem)
        assert found.column("cls").tolist() == photos.labels.tolist()


def test_paths_that_lead_nowhere(stored, tmp_path):
    for path, message in [
        (stored / "tar/{000..002}.tar", "002.tar does not exist"),
        (stored / "tar/*.zip", r"\*.zip matches nothing"),
        (tmp_path, "holds no data files"),
    ]:
        with pytest.raises(FileNotFoundError, match=message):
            sources.WebDataset(path)
    odd = shutil.copy(stored / "tar/000.tar", tmp_path / "[a] {1,2}.tar")
    assert len(sources.WebDataset(odd)) == 13


def test_a_table_of_arrays():
    data = {
        "id": np.arange(6, dtype=np.int16),
        "grid": torch.arange(36.0).reshape(6, 2, 3),
        "name": list("abcdef"),
        "nested": {"flag": np.arange(6) > 2},
        "vectors": [torch.full((2,), n) for n in range(6)],
    }
    batch = next(iter(loader(sources.Table(data), 4)))
    assert batch["id"].equal(batch.indices) and batch["grid"].equal(data["grid"][batch.indices])
    assert batch["name"] == [data["name"][index] for index in batch.indices]
    assert batch["nested"]["flag"].equal(batch.indices > 2)
    assert batch["vectors"].equal(batch.indices[:, None].expand(4, 2))
    with pytest.raises(ValueError, match="equally long"):
        sources.Table({"a": [1], "b": [1, 2]})
    state = loader(sources.Table({"a": [1, 2]}), 1).state_dict()
    with pytest.raises(raydl.StateMismatchError):
        loader(sources.Table({"a": [2, 1]}), 1).load_state_dict(state)


def test_a_data_frame():
    frame = pd.DataFrame({"x": [0.5, 1.5, 2.5], "kind": pd.Categorical(["a", "b", "a"])}).iloc[
        [2, 0]
    ]
    assert list(sources.Table(frame)) == [{"x": 2.5, "kind": "a"}, {"x": 0.5, "kind": "a"}]
    assert sources.Table(frame.set_index("kind"))[0] == {"x": 2.5, "kind": "a"}
    assert sorted(next(iter(loader(frame, 2)))["x"].tolist()) == [0.5, 2.5]


def test_a_table_beside_a_folder_of_images(folder, photos, monkeypatch):
    monkeypatch.chdir(folder)
    frame = pd.DataFrame({"kind": ["bee", "cat", "cat", None], "id": [1, 4, 77, 1]})
    source = sources.Table(frame, files={"image": "{kind}/{id:03d}.jpg"})
    monkeypatch.chdir("/")
    assert source[0] == {"kind": "bee", "id": 1, "image": photos[13]["image"]}
    with pytest.raises(raydl.SampleError, match="cat/077.jpg does not exist"):
        list(loader(source.subset([0, 1, 2]), 3))
    with pytest.raises(raydl.SampleError, match="made from a null"):
        source[3]
    with pytest.raises(ValueError, match="no column 'name'"):
        sources.Table(frame, files={"image": "{name}.jpg"})


def test_concat(folder, photos):
    both = sources.Concat([photos, photos.subset([25, 0])])
    assert (both.sizes, both.classes, len(both.labels)) == ([26, 2], photos.classes, 28)
    assert both[27] == {**photos[0], "domain": 1} and both.paths[26] == photos.paths[25]
    assert both.subset([1, 2, 27]).sizes == [2, 1]
    assert sources.Concat([photos, both])[-1]["domain"] == 1
    with pytest.raises(ValueError, match="Source 1 has the classes 'cat'"):
        sources.Concat([photos, sources.ImageFolder(folder, classes=["cat"])])

    tables = sources.Concat(
        [sources.Table({"x": [[1, 2], [3, 4]]}), sources.Table({"x": [[5, 6]]})]
    )
    batch = next(iter(loader(tables, 3, sampler=samplers.Subset([1, 2, 0]))))
    assert (batch["x"].tolist(), batch["domain"].tolist()) == ([[3, 4], [5, 6], [1, 2]], [0, 1, 0])


def test_torchvision_and_hugging_face_datasets(folder, photos, tmp_path):
    expected = next(iter(loader(photos, 8, transform=AUGMENT)))
    images, labels = next(
        iter(loader(torchvision.datasets.ImageFolder(folder), 8, transform=AUGMENT[1:]))
    )
    assert images.equal(expected["image"]) and labels.equal(expected["label"])

    columns = {"image": [sample["image"] for sample in photos], "label": photos.labels}
    table = datasets.Dataset.from_dict(columns)
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "train.parquet")
    for source in (
        table.cast_column("image", datasets.Image()),
        table.cast_column("image", datasets.Image(decode=False)),
        sources.Parquet(tmp_path),
    ):
        made = loader(source, 8, transform=AUGMENT, sampler=samplers.Shuffled())
        assert rows(next(iter(made))) == rows(expected)


def test_to_a_ray_dataset_and_back(cluster, photos):
    made = loader(photos, 8, transform=AUGMENT, last_batch="pad", meta=["indices"])
    dataset = made.to_ray_dataset(epoch=1)
    made.set_epoch(1)
    expected = torch.cat([batch["image"][batch.valid] for batch in made])
    assert [row["indices"] for row in dataset.take_all()] == np.concatenate(
        list(made.plan(1))
    ).tolist()

    again = sources.RayDataset(dataset)
    assert len(pickle.dumps({**vars(again), "_blocks": None})) < 3000  # The pixels take 20,000.
    assert next(iter(loader(again, 26, sampler=samplers.Sequential())))["image"].equal(expected)


def test_ray_datasets_with_uneven_tensors_and_pandas_blocks(cluster):
    uneven = ray.data.from_items(
        [{"x": np.ones((n + 1, 2), np.float32)} for n in range(4)], override_num_blocks=1
    )
    assert [sample["x"].shape for sample in sources.RayDataset(uneven)] == [
        (n, 2) for n in (1, 2, 3, 4)
    ]
    frames = ray.data.from_pandas([pd.DataFrame({"x": [1, 2]}), pd.DataFrame({"x": [3]})])
    ranks = shards(loader(sources.RayDataset(frames), 2), 2)
    assert sorted(row[0] for step in global_batches(ranks) for row in step[2]) == [0, 1, 2]
