"""Files are paired by name, never by their place in a listing."""

import json

import numpy as np
import pytest
from PIL import Image

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.cli import main
from raydl.errors import ArgumentError, DataError
from testbed import http
from tests.helpers.layouts import write, write_scans
from tests.helpers.support import loader


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "image_name", "mask_name"),
    [
        ("i", "m", "i/{}.jpg", "m/{}.png"),
        ("i [1]", "m/*", "i [1]/{}.jpg", "m/{}.png"),
        ("i/**/*.jpg", "m", "i/x/y/{}.jpg", "m/x/y/{}.png"),
        ("i/*", "m/*/*.png", "i/x/{}.jpg", "m/x/{}.png"),
        ("i/*.*", "m/mask_*.png", "i/{}.jpg", "m/mask_{}.png"),
        ("d/*.png", "d/*_mask.png", "d/{}.png", "d/{}_mask.png"),
        ("*/scan.png", "*/label.png", "{}/scan.png", "{}/label.png"),
        ("*/i/*.nii.gz", "*/m/*.png", "x/i/{}.nii.gz", "x/m/{}.png"),
    ],
)
def test_layouts(tmp_path, image, mask, image_name, mask_name):
    names = ["1", "1.5", "10", "1_b", "é"]  # A suffix changes their order.
    for name in names:
        write(tmp_path, {image_name.format(name): f"i{name}", mask_name.format(name): f"m{name}"})
    source = sources.PairedFiles({"image": image, "mask": mask})
    wanted = [{"image": f"i{name}".encode(), "mask": f"m{name}".encode()} for name in names]
    assert [source[index] for index in range(len(source))] == wanted
    assert [key.rpartition("/")[2] for key in source.column("__key__")] == names


def test_files_without_exactly_one_partner(tmp_path):
    write(tmp_path, dict.fromkeys(["i/a.jpg", "i/b.jpg", "m/b.png", "m/c.png", "n/b_m.png"], "x"))
    with pytest.raises(DataError, match=r"i/a\.jpg has no 'mask'"):
        sources.PairedFiles({"image": "i", "mask": "m"})
    source = sources.PairedFiles({"image": "i", "mask": "m"}, unpaired="skip")
    assert source.column("__key__").tolist() == ["b"]
    with pytest.raises(DataError, match="'image' has 'a', 'mask' has 'b_m'"):
        sources.PairedFiles({"image": "i", "mask": "n"}, unpaired="skip")
    write(tmp_path, {"i/b.png": "y"})
    with pytest.raises(DataError, match=r"Both .*b\.jpg and .*b\.png"):
        sources.PairedFiles({"image": "i", "mask": "m"})


def test_splits_and_decoded_files(tmp_path):
    for name in ("train/a", "train/b", "val/c"):
        write(tmp_path, {f"t/{name}.txt": name, f"j/{name}.json": '{"n": 1}'})
    write(tmp_path, {"j/train/b.json": "{"})
    with pytest.raises(ArgumentError, match="holds the splits"):
        sources.PairedFiles({"text": "t", "facts": "j"})
    source = sources.PairedFiles({"text": "t", "facts": "j"}, split="train")
    assert source[0] == {"text": "train/a", "facts": {"n": 1}}
    assert source.column("text").tolist() == ["train/a", "train/b"]
    with pytest.raises(raydl.SampleError, match=r"b\.json"):
        source[1]


def test_masks_follow_and_states_know_the_files(tmp_path):
    def build(root):
        fields = {"image": f"{root}/images/{{0..3}}.jpg", "mask": f"{root}/masks/{{0..3}}.png"}
        steps = [T.Decode(masks="mask"), T.RandomHorizontalFlip(1)]
        return loader(sources.PairedFiles(fields), 2, transform=steps)

    write_scans(tmp_path / "scans")
    raydl.testing.check(build("scans"), steps=3, worlds=[2])
    state = build("scans").state_dict()
    with http.Server(tmp_path) as server:
        remote = build(server.url("scans"))
        remote.load_state_dict(state)
        for batch in remote:
            for index, mask in zip(batch.indices.tolist(), batch["mask"], strict=True):
                stored = np.asarray(Image.open(f"scans/masks/{index}.png"))
                assert np.array_equal(mask.squeeze(), stored[:, ::-1])
    write(tmp_path, {"scans/masks/3.png": (tmp_path / "scans/masks/0.png").read_bytes()})
    with pytest.raises(raydl.StateMismatchError):
        build("scans").load_state_dict(state)


def test_images_and_masks_are_no_classes(tmp_path, capsys):
    write_scans(tmp_path)
    with pytest.raises(ArgumentError, match=r"sources\.PairedFiles"):
        sources.ImageFolder(tmp_path)
    assert len(sources.ImageFolder(tmp_path, ["images", "masks"])) == 8
    assert main(["inspect", ".", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["source"], found["samples"], found["files"]) == ("PairedFiles", 4, 8)
    assert list(found["schema"]) == ["image", "mask"]
