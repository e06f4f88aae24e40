"""The command line, on each format."""

import contextlib
import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from raydl.cli import inspect, main
from testbed.writers import write_tar, write_tfrecord
from tests.helpers.support import encode, photo, real_data

FILES = [encode(photo(30 + n, 50, n)) for n in range(9)]
FILES[4] = FILES[4][:-300]
FILES[7] = encode(photo(), "PNG")[:-300]  # Only decoding all of it shows the damage.


def write(folder, kind):
    if kind == "images":
        for number, file in enumerate(FILES):
            (folder / f"class {number // 5}").mkdir(exist_ok=True)
            (folder / f"class {number // 5}/{number}.jpg").write_bytes(file)
        (folder / "labels.csv").write_text("id,label\n")
    elif kind == "parquet":
        images = [{"bytes": file, "path": None} for file in FILES]
        table = pa.table({"photo": images, "label": [n // 5 for n in range(9)]})
        pq.write_table(table, folder / "part-0", row_group_size=4)
    elif kind == "tfrecord":
        records = [{"image/encoded": (f, "byte"), "image/class/label": (1, "int")} for f in FILES]
        write_tfrecord(folder / "train-00000-of-00001", records)
    else:
        with tarfile.open(folder / f"0.{kind}", "w:gz" if kind == "tgz" else "w") as archive:
            for number, file in enumerate(FILES):
                (member := folder / f"{number}.jpg").write_bytes(file)
                archive.add(member, member.name)
                member.unlink()
    return folder


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("images", "ImageFolder"),
        ("parquet", "Parquet"),
        ("tfrecord", "TFRecord"),
        ("tar", "WebDataset"),
        ("tgz", "Stream"),
    ],
)
def test_inspect_check_and_preview(run, tmp_path, tmp_path_factory, kind, source):
    folder = write(tmp_path, kind)
    code, found = run("inspect", folder, "--json")
    assert (code, found["source"], found["samples"]) == (0, source, None if kind == "tgz" else 9)
    assert found["image_sizes"]["height"]["least"] == 30 and found["schema"]
    assert list(found["classes"].values()) == ([5, 4] if kind in ("images", "parquet") else [])
    assert f"sources.{source}" in run("inspect", folder)[1]

    code, checked = run("check", folder, "--json")
    first = min(bad["index"] for bad in checked["bad_samples"])
    assert (code, checked["samples"]) == (1, 9) and first in (4, 5)  # A stream counts from one.
    assert [bad["index"] - first for bad in checked["bad_samples"]] == [0, 3]
    assert "9 samples checked, 2 bad." in run("check", folder, "--threads", 1)[1]

    grid = tmp_path_factory.mktemp("out") / "grid.png"
    assert run("preview", folder, "-o", grid, "-n", 4)[0] == 0
    assert Image.open(grid).width == 466


def test_a_glob_or_one_image(run, folder):
    assert run("check", folder / "cat/*.jpg") == (
        0,
        "5 samples checked, none bad. Images found: 5 in 'image'.\n",
    )
    assert run("inspect", folder / "cat/000.jpg", "--json")[1]["samples"] == 1


def test_text_files(run, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n{"n": \n{"n": 3}\n'))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n' * 50)[:-12])
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n'))
    code, checked = run("check", tmp_path, "--json")
    assert code == 1 and checked["bad_samples"][0]["index"] == 2
    assert [Path(bad["file"]).name[0] for bad in checked["bad_samples"]] == ["a", "b"]
    assert run("inspect", tmp_path, "--json")[1]["schema"] == {"n": "int64"}
    code, message = run("preview", tmp_path)
    assert code == 2 and "no images" in message


def test_real_files(run):
    assert run("check", real_data("images/ordinary"))[0] == 0


def test_unusable_input_exits_with_two(run, tmp_path, folder):
    assert run("inspect", tmp_path / "no", "--json") == (
        2,
        {"error": f"{tmp_path}/no does not exist."},
    )
    (tmp_path / "data.bin").write_bytes(b"neither this nor that")
    code, message = run("check", tmp_path)
    assert code == 2 and "--format" in message
    assert run("check", tmp_path, "--format", "parquet")[0] == 1
    assert run("preview", folder, "-o", tmp_path / "no/grid.png")[0] == 2
    assert run("bench", folder, "--cache", "lots")[0] == 2


def test_bench(run, cluster, folder, tmp_path):
    code, figures = run("bench", folder, "--seconds", 1, "--readers", 1, "--cache", "9MB", "--json")
    assert code == 0 and figures["samples_per_second"] > 0 and figures["cache_hits"] > 0
    pq.write_table(pa.table({"ids": [[1], [2, 3]] * 9}), tmp_path / "ragged.parquet")
    code, text = run("bench", tmp_path, "--seconds", 0.1, "--readers", 0)
    assert code == 0 and "Throughput" in text and "Advice" in text


def test_both_ways_to_start_it():
    script = shutil.which("raydl", path=Path(sys.executable).parent)
    for command in ([script], [sys.executable, "-m", "raydl"]):
        shown = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
        assert all(word in shown.stdout for word in ("inspect", "check", "preview", "exit codes"))


def test_no_bad_image_or_file_hides_another(run, tmp_path):
    good = [{"jpg": FILES[0]}] * 300
    write_tar(tmp_path / "a.tar", [*good, {"png": FILES[7]}])
    write_tar(tmp_path / "b.tar", [{"jpg": b"<html>"}])
    for name in "cd":
        cut = write_tar(tmp_path / f"{name}.tar", good)
        cut.write_bytes(cut.read_bytes()[:1000])
    code, checked = run("check", tmp_path, "--json")
    assert (code, checked["images"]) == (1, {"jpg": 301, "png": 1})
    assert [re.search(r"(\w)\.tar", bad["file"])[1] for bad in checked["bad_samples"]] == list(
        "abcd"
    )
    assert run("preview", tmp_path / "b.tar")[0] == 1


def test_a_tar_file_of_several_image_formats(run, tmp_path):
    mixed = write_tar(tmp_path / "0.tar", [{"jpg": FILES[0]}, {"png": encode(photo(), "PNG")}])
    assert run("preview", mixed, "-o", tmp_path / "grid.png", "--json")[1]["width"] == 466
    assert run("bench", mixed, "--seconds", 0.05, "--readers", 0)[0] == 0
    assert run("preview", mixed, "-o", tmp_path / "grid.psd")[0] == 2


def test_only_labels_are_counted_as_classes(run, tmp_path):
    table = pa.table({"label": [[1, 2], [3]], "target": [0.5, 0.7], "city": ["Ås", None]})
    pq.write_table(table, tmp_path / "0.parquet")
    assert run("inspect", tmp_path, "--json")[1]["classes"] == {}
    assert run("inspect", tmp_path, "--json", "--label", "city")[1]["classes"] == {
        "None": 1,
        "Ås": 1,
    }
    assert [run("inspect", tmp_path, "--label", name)[0] for name in ("label", "nope")] == [2, 2]


def test_inspect_lists_what_it_passed_over(tmp_path, run):
    for name in ("a.jsonl", "a.jsonl.bak", "README.md"):
        (tmp_path / name).write_text('{"n": 1}\n')
    code, text = run("inspect", tmp_path)
    assert code == 0 and "a.jsonl.bak" in text and "README.md" in text


@pytest.mark.parametrize("command", ["inspect", "check"])
def test_data_and_names_stay_text(tmp_path, command):
    escape = "\x1b]0;title\x07\x9b2J"
    rows = json.dumps({escape: escape}) + "\n" + escape + "\n"
    (tmp_path / f"{escape}.jsonl").write_text(rows, encoding="utf-8")
    (tmp_path / os.fsdecode(b"caf\xe9.jsonl")).write_text(rows, encoding="utf-8")
    printed = io.TextIOWrapper(
        io.BytesIO(), "utf-8", write_through=True
    )  # Strict, as terminals are.
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        main([command, str(tmp_path)])
    text = printed.buffer.getvalue().decode()
    assert "title" in text and not set(text) & set("\x1b\x07\x9b")
    assert command == "inspect" or "caf\\" in text


@pytest.mark.parametrize("kind", ["rows", "folder", "glob"])
def test_split_chooses(run, tmp_path, kind):
    for split, count in {"train": 3, "val": 2, "test": 1}.items():
        (tmp_path / split / "cat").mkdir(parents=True)
        for number in range(count):
            name, content = ("jsonl", b'{"n": 1}') if kind == "rows" else ("jpg", FILES[0])
            (tmp_path / split / f"cat/{number}.{name}").write_bytes(content)
    path = tmp_path / "**/*.jpg" if kind == "glob" else tmp_path
    for command in ("inspect", "check", "preview", "bench"):
        code, message = run(command, path)
        assert code == 2 and "'test', 'train', 'validation'" in message and "--split" in message
    for split, count in {"train": 3, "val,test": 3, "test": 1, "all": 6}.items():
        assert run("check", path, "--split", split, "--json")[1]["samples"] == count


def test_each_error_about_a_folder_has_an_option_that_settles_it(run, tmp_path):
    (tmp_path / "cat").mkdir()
    for name in ("cat/1.jpg", "cat/2.jpg", "cat/3.heic", "cover.jpg"):
        (tmp_path / name).write_bytes(FILES[0])
    assert "use --classes" in run("check", tmp_path)[1]
    assert "use --extensions" in run("check", tmp_path, "--classes", "cat")[1]
    assert "2 samples" in run("check", tmp_path, "--classes", "cat", "--extensions", "jpg")[1]
    assert "1 samples" in run("check", tmp_path, "--classes", "")[1]
    assert run("check", tmp_path / "cover.jpg", "--classes", "cat")[0] == 2


SIGNED = "https://me:SECRET@localhost/a.jsonl?sig=SECRET"


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_no_secret_is_printed(tmp_path, capsys, monkeypatch, as_json):
    (tmp_path / "a.jsonl").write_text(json.dumps({SIGNED: 1}))
    arguments = ["inspect", str(tmp_path), *as_json]

    def check_printed():
        printed = capsys.readouterr()
        assert "localhost" in printed.out + printed.err
        assert "SECRET" not in printed.out + printed.err
        return printed.out

    assert main(arguments) == 0
    result = check_printed()
    assert not as_json or list(json.loads(result)["schema"].values()) == ["int64"]
    with pytest.raises(SystemExit):
        main([*arguments, SIGNED])
    check_printed()

    monkeypatch.setattr(inspect, "run", Mock(side_effect=OSError(5, "No answer", SIGNED)))
    assert main(arguments) == 2
    check_printed()
    monkeypatch.setattr(inspect, "run", Mock(side_effect=RuntimeError(SIGNED)))
    with pytest.raises(RuntimeError) as raised:
        main(arguments)
    assert "SECRET" not in str(raised.value)
