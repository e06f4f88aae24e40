"""Reprs, pictures, a real kernel, and Ray's client."""

import socket
import subprocess
import sys

import nbformat
import numpy as np
import pytest
import torch
import torchvision
from nbclient import NotebookClient
from PIL import Image, ImageColor
from torchvision import tv_tensors
from tqdm import tqdm

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from raydl.display import grid
from raydl.display.colours import colour
from raydl.display.lettering import lettered
from tests.helpers.streams import write_numbers
from tests.helpers.support import (
    AUGMENT,
    REPOSITORY,
    encode,
    eventually,
    loader,
    photo,
    run_script,
    write_photos,
)


def tile(picture, number=0, columns=1, height=224):
    left, top = 6 + number % columns * 230, 26 + number // columns * (height + 26)
    return np.asarray(picture)[top : top + height, left : left + 224].astype(int)


def test_html_gives_the_facts_and_escapes_users_text(tmp_path):
    photos = sources.ImageFolder(write_photos(tmp_path / "<i>", {"<script>": 3, "b&b": 2}))
    sampler = samplers.Balanced.from_groups({"<script>": [0, 1, 2], "b": [3, 4]})
    made = loader(photos, 2, sampler=sampler, transform=[T.Rename({"label": "<u>"})])
    stream = sources.Stream(write_numbers(tmp_path / "<i>s", [3]), shuffle_buffer=0)
    shown = [photos, photos.subset([0]), made, made.plan(), stream, loader(stream, 1)]
    for page in (each._repr_html_() for each in [*shown, sources.Table({"<u>": [1]})]):
        assert "&lt;" in page and not any(tag in page for tag in ("<script", "<i>", "<u>"))
    text = " ".join(made._repr_html_().replace("<", ">").split(">")[::2]).split()
    for fact in ("samples 5", "b&amp;b 2", "steps per epoch 3", "image bytes", "label int64"):
        assert fact in " ".join(text)
    assert repr(sampler) == "Balanced(classes=[3, 2], num_samples=5, per_class=1, shuffle=True)"
    assert "&lt;100 values from 0 to 99&gt;" in samplers.Subset(range(100))._repr_html_()


def test_a_plan_pictures_its_classes(photos):
    balanced = loader(
        photos, 6, sampler=samplers.Balanced(photos.labels, per_class=2, shuffle=False)
    )
    title, first, *_, legend = repr(balanced.plan()).splitlines()
    assert "5 steps of 6" in title
    assert (first.split(), legend) == (["0", "aabbcc"], "a = ant, b = bee, c = cat")
    assert balanced.plan()._repr_html_().count(colour(2)) == 8 + 1

    in_order = {"sampler": samplers.Sequential()}
    assert "   1  aaaabbbb" in repr(loader(photos, 8, **in_order).plan())
    assert "   1  3 4 5" in repr(loader(range(9), 3, **in_order).plan())
    assert "b = domain 1" in repr(loader(range(9), 2, sampler=samplers.Domains([4, 5])).plan())
    assert "endless" in repr(loader(range(9), 2, sampler=samplers.Cycle(range(9))).plan())


@pytest.mark.parametrize(
    "last",
    [
        [],
        [T.ToFloat()],
        [T.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.1))],
        [T.ToFloat(), T.Map(dict)],
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "BGR"])
def test_show_has_the_loader_s_samples_as_they_look(photos, last, mode):
    crop = T.RandomResizedCrop(224)
    made = loader(photos, 3, transform=[T.Decode(mode=mode), crop, *last])
    picture = made.show(4)
    expected = torch.cat([b["image"] for b in loader(photos, 3, transform=[T.Decode(), crop])])
    for number in range(4):
        assert (
            np.abs(tile(picture, number, 2) - expected[number].permute(1, 2, 0).numpy()).max() <= 1
        )
    assert made.state_dict()["step"] == 0 and next(iter(made)).epoch == 0


def test_show_draws_boxes_and_captions(photos, monkeypatch):
    view = {"image": encode(Image.new("RGB", (448, 448))), "boxes": [[40, 80, 240, 400]]}
    source = sources.Function(lambda _: {"cams": [view, view], "label": "kerb"}, 5)
    captions, caption = [], grid._caption
    monkeypatch.setattr(grid, "_caption", lambda *given: captions.append(caption(*given)) or "")
    steps = [T.Decode(boxes="boxes"), T.RandomHorizontalFlip(1)]
    picture = loader(source, 2, transform=steps, sampler=samplers.Sequential()).show(1)
    rows, columns = np.nonzero((tile(picture, 1, 2) == ImageColor.getrgb(colour(0))).all(axis=2))
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == [104, 40, 204, 200]
    loader(photos, 2, sampler=samplers.Subset([25])).show()
    assert captions == ["#0  cams.0.image  kerb", "#0  cams.1.image  kerb", "#25  cat"]


def test_show_takes_images_in_any_form_and_names_the_fields_without_one():
    square = photo(224, 224)
    for form in (square, np.array(square), torch.tensor(np.array(square)).permute(2, 0, 1) / 255):
        assert np.array_equal(tile(loader([(form, 3)], 1).show()), square)
    with pytest.raises(raydl.RaydlError, match="no image among 'price'"):
        loader(sources.Table({"price": [1.5]}), 1).show()


def test_tqdm_knows_the_length(photos):
    assert tqdm(loader(photos, 8, transform=AUGMENT), disable=True).total == 4


COUNT_ACTORS = """
import time
def living():
    from tests.helpers.support import live_actors
    return sorted(len(pids) for pids in live_actors().values())
deadline = time.monotonic() + 20
while living() != [1, 1] and time.monotonic() < deadline:
    time.sleep(0.1)
print("actors", living(), "DALI", "nvidia.dali" in __import__("sys").modules)
"""


@pytest.mark.slow
def test_the_quickstart_runs_and_a_cell_run_again_leaks_no_actor(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    book = nbformat.read(REPOSITORY / "examples/quickstart.ipynb", 4)
    build = next(cell for cell in book.cells if "raydl.Loader(" in cell.source)
    for source in (build.source, "next(iter(loader)).step", COUNT_ACTORS):
        book.cells.append(nbformat.v4.new_code_cell(source))
    NotebookClient(book, timeout=120).execute(cwd=REPOSITORY / "examples")

    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert ["text/html" in each for each in results[:4]] == [True, True, False, True]
    assert "image/png" in results[2] and results[4]["text/plain"] == "True"
    assert "actors [1, 1] DALI False" in "".join(output.get("text", "") for output in outputs)


@pytest.mark.slow
def test_over_ray_s_client_readers_run_here_or_on_the_cluster(cluster):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    serve = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy", "--host=127.0.0.1"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*serve, f"--port={port}", f"--address={cluster.address}"]) as server:
        try:
            eventually(listens, 60)
            run_script(
                """
import os, sys, ray, raydl
class Parents:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return {"index": index, "parent": os.getppid()}
def build(**options):
    return raydl.Loader(Parents(), global_batch_size=4, readers=raydl.Readers(**options))
def read(loader):
    loader.set_epoch(0)
    batches = list(loader)
    return [batch["index"].tolist() for batch in batches], int(batches[0]["parent"][0])
expected, _ = read(build(per_shard=0))
here, there = build(per_shard=1), build(per_shard=1, placement="spread")
ray.init(sys.argv[1])
assert read(here) == (expected, os.getpid())
order, parent = read(there)
assert order == expected and parent not in (os.getpid(), os.getppid())
count = ray.remote(lambda loader: len(list(loader.iterator().iter_batches())))
assert ray.get(count.remote(here)) == 2
ray.shutdown()
ray.init(sys.argv[1])
assert read(there)[0] == expected
""",
                f"ray://127.0.0.1:{port}",
            )
        finally:
            server.kill()


@pytest.mark.parametrize("last_batch", ["partial", "pad"])
@pytest.mark.parametrize("batch_size", [3, 20, 256])
def test_show_gives_as_many_as_asked_for(photos, batch_size, last_batch):
    made = loader(photos, batch_size, transform=AUGMENT, last_batch=last_batch)
    assert made.show(9).size == (696, 756)


def test_a_plan_names_classes_only_for_their_own_labels(photos, folder):
    assert repr(loader(photos, 4, sampler=samplers.Balanced(np.arange(26) % 2)).plan()).endswith(
        "b = 1"
    )
    dataset = torchvision.datasets.ImageFolder(folder)
    shown = repr(loader(dataset, 4, sampler=torch.utils.data.RandomSampler(dataset)).plan())
    assert "RandomSampler" in shown and shown.endswith("c = cat")


def test_torchvision_s_boxes_are_drawn():
    boxes = tv_tensors.BoundingBoxes([[10, 20, 30, 40]], format="XYWH", canvas_size=(224, 224))
    target = {"boxes": boxes, "masks": tv_tensors.Mask(torch.zeros(1, 224, 224, dtype=torch.uint8))}
    picture = loader([(torch.zeros(3, 224, 224).bfloat16(), target)], 1).show()
    rows, columns = np.nonzero(tile(picture).any(axis=2))
    assert [picture.width, columns.min(), rows.min(), columns.max(), rows.max()] == [
        236,
        10,
        20,
        40,
        60,
    ]


def test_no_letter_is_drawn_as_an_empty_box():
    assert lettered("\U0010fffe")["text"] == r"\U0010fffe"
    drawn = {bytes(own["font"].getmask(own["text"])) for own in map(lettered, "öяж猫犬")}
    assert len(drawn) == 5
