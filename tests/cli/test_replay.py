"""`raydl replay` shows the rows that a run had at one step."""

import json
import sys

import numpy as np
import pytest
from PIL import Image

from raydl.cli import main

SCRIPT = """
import raydl
from raydl import sources, transforms as T

here = raydl.Readers(per_shard=0)

def text():
    stream = sources.Stream("rows.jsonl", shuffle_buffer=0)
    return raydl.Loader(stream, global_batch_size=2, readers=here)

def packed():
    pack = sources.Pack(sources.Stream("rows.jsonl", shuffle_buffer=0), 4)
    return raydl.Loader(pack, global_batch_size=1, readers=here)

def photos():
    folder = sources.ImageFolder("photos")
    return raydl.Loader(folder, global_batch_size=4, transform=[T.Decode()], readers=here)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "replayed_job.py").write_text(SCRIPT)
    rows = [{"text": f"{n}\x1b[2J\nRow 9", "input_ids": [n % 2, 2]} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("replayed_job")
    del sys.modules["replayed_job"]


def test_it_prints_rows_safely_from_a_step_or_a_state(job, tmp_path, capsys):
    assert main(["replay", "replayed_job:text", "--step", "2", "--rows", "1"]) == 0
    assert capsys.readouterr().out.splitlines()[:4] == [
        "Epoch 0, step 2",
        "Row 1",
        f"  from source 0, {tmp_path}/rows.jsonl, row 5",
        r"  text: 5\x1b[2J\nRow 9",
    ]
    made = job.text()
    made.skip(7)
    (tmp_path / "state.json").write_text(json.dumps(made.state_dict()))
    assert main(["replay", "replayed_job:text", "--state", "state.json", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["epoch"], [row["origins"][0]["row"] for row in result["rows"]]) == (1, [6, 7])


def test_it_decodes_each_document_of_a_packed_row(job, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({"even": 0, "odd": 1, "row": 2}, "row")
    tokenizers.Tokenizer(words).save("words.json")
    assert main(["replay", "replayed_job:packed", "--step", "1", "--tokenizer", "words.json"]) == 0
    assert "document 1: even row\n  document 2: odd row" in capsys.readouterr().out


def test_it_draws_as_show_does(job, tmp_path, capsys):
    for number in range(6):
        (folder := tmp_path / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (40 * number, 0, 0)).save(folder / f"{number}.png")
    assert main(["replay", "replayed_job:photos", "--step", "0", "-o", "grid.png", "--json"]) == 0
    assert np.array_equal(Image.open("grid.png"), job.photos().show(4))
    for row in json.loads(capsys.readouterr().out)["rows"]:
        file = job.photos().dataset.paths[row["index"]]
        assert row["origins"] == [{"source": 0, "file": file, "row": 0}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replayed_job --step 0", "not a module and a function"),
        ("no_such_job:text --step 0", "Cannot import"),
        ("replayed_job:here --step 0", "no function 'here'"),
        ("os:getcwd --step 0", "returned a str"),
        ("replayed_job:text", "Give --step"),
        ("replayed_job:text --step 4", "no step 4"),
        ("replayed_job:text --step 0 --rows 2", "from 0 to 1"),
        ("replayed_job:text --state rows.jsonl", "is not JSON"),
        ("replayed_job:text --step 0 -o grid.png", "no image"),
    ],
)
def test_wrong_arguments(job, capsys, arguments, message):
    assert main(["replay", *arguments.split()]) in (1, 2)
    assert message in capsys.readouterr().err
