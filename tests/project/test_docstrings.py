"""Every public name has an example, and the example runs."""

import inspect
import json
import textwrap
import warnings

import numpy
import nvidia.dali
import pandas
import pyarrow
import pyarrow.compute
import pytest
import ray.data
import ray.train.torch
import torch
import torchvision.transforms.v2

import raydl
from examples.movies import draw_videos
from examples.reaching import draw_demonstrations
from examples.scenes import draw_coco
from raydl import collate, samplers, sources, transforms
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers import chats, layouts, tables, their_writers, vision_models
from tests.helpers.support import AUGMENT, IN_PROCESS, encode, loader, photo, write_photos

PUBLIC = {
    name: getattr(module, name)
    for module in (raydl, collate, samplers, sources, raydl.testing, transforms)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# `Loader`'s example starts a trainer, whose worker runs `Shard`'s.
MARKS = {"RayDataset": [pytest.mark.ray], "Loader": [pytest.mark.ray, pytest.mark.slow]}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """The files that the examples speak of."""
    place = tmp_path_factory.mktemp("examples")
    write_photos(place / "photos", dict.fromkeys("abcd", 8))
    draw_demonstrations(place / "robot", 1)
    draw_coco(place / "coco", 4)
    draw_videos(place / "videos", 1)
    (place / "labels.csv").write_text("id,age\n1,20\n")
    write_parquet(place / "clicks/0", {"features": [[0.5]], "label": [1]})
    (place / "tokens").mkdir()
    numpy.zeros(2048, numpy.uint16).tofile(place / "tokens/0.bin")
    chats.write_model_and_chats(place)
    if vision_models.IS_SUPPORTED:
        vision_models.write_model_and_chats(place)
    (place / "logs").mkdir()
    (place / "logs/0.jsonl").write_text(json.dumps({"n": 1}))
    write_tfrecord(place / "records-0", [{"image/encoded": (b"", "byte"), "label": (1, "int")}])
    for number in range(4):
        write_tar(place / f"train-{number:03}.tar", [{"jpg": encode(photo())}])
    layouts.write_examples(place)
    tables.write_examples(place)
    their_writers.write_examples(place)
    return place


def example_of(name):
    _, found, example = inspect.cleandoc(PUBLIC[name].__doc__).partition("Example:\n")
    assert found
    return textwrap.dedent(example)


def surroundings(place):
    """Real things for the names that the examples leave to their reader."""
    photos = sources.ImageFolder("photos")
    made = loader(photos, 8, transform=AUGMENT)
    batch = next(iter(made))
    batch["ids"] = collate.Ragged()([[1], [2, 3]])
    in_worker, steps = example_of("Shard"), place / "steps"

    def train():
        def step(images, labels):
            with steps.open("a") as log:
                print(*images.shape, len(labels), file=log)

        exec(in_worker, {"ray": ray, "step": step})

    modules = (raydl, collate, samplers, sources, numpy, nvidia, pandas, pyarrow, torch, ray)
    return {
        **{module.__name__.rpartition(".")[2]: module for module in (*modules, warnings)},
        **dict.fromkeys(("photos", "held_out", "real", "synthetic", "source"), photos),
        **dict.fromkeys(("left", "top", "right", "bottom", "mean", "std", "correct", "length"), 1),
        "torchvision": torchvision,
        "T": transforms,
        "pa": pyarrow,
        "train": train,
        "get": lambda index: {"cams": [photos[0]], "ids": [index]},
        "TorchTrainer": ray.train.torch.TorchTrainer,
        "DataLoader": torch.utils.data.DataLoader,
        "loader": made,
        "state": made.state_dict(),
        "batch": batch,
        "model": lambda images: images.flatten(1),
        "clicks": sources.Parquet("clicks"),
        "videos": [[1, 2], [3]],
        "pairs_of_image_and_label": [(torch.zeros(3, 8, 8, dtype=torch.uint8), 1)] * 4,
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in PUBLIC if name != "Shard"]
)
def test_an_example(name, place, monkeypatch, request):
    if name == "Delta" and not tables.HAS_DELTA:
        pytest.skip("deltalake needs Python 3.11")
    if "processor" in example_of(name).lower() and not vision_models.IS_SUPPORTED:
        pytest.skip("processors need Transformers 5")
    if name in MARKS:
        request.getfixturevalue("cluster")
    monkeypatch.chdir(place)
    # Ray is not needed to show what the other examples are about.
    if name not in MARKS:
        monkeypatch.setitem(raydl.Loader.__init__.__kwdefaults__, "readers", IN_PROCESS)
    exec(example_of(name).replace("s3://bucket", str(place)), surroundings(place))
    if name == "Loader":
        assert (place / "steps").read_text() == "32 3 224 224 32\n" * 3


@pytest.mark.parametrize("name", PUBLIC)
def test_public_members_have_docstrings(name):
    owners = [each for each in getattr(PUBLIC[name], "__mro__", ()) if "raydl" in each.__module__]
    for member in {member for owner in owners for member in vars(owner) if member[0] != "_"}:
        value = getattr(PUBLIC[name], member)
        assert inspect.getdoc(value) or not (callable(value) or isinstance(value, property)), member
