import gzip
import json

import pyarrow as pa
import pytest

import raydl
from raydl import sources
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.streams import numbers, read, stream

CSV = 'id,price,name\n1,2.5,plain\n2,3,"a, é"\n3,4.25,last\n'
CLEAN = [
    {"id": 1, "price": 2.5, "name": "plain"},
    {"id": 2, "price": 3, "name": "a, é"},
    {"id": 3, "price": 4.25, "name": "last"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def write(kind, path, count):
    values = range(count)
    if kind == "parquet":
        write_parquet(path, {"n": values}, row_group_size=700)
    elif kind == "tfrecord":
        write_tfrecord(path, [{"n": (n, "int")} for n in values])
    elif kind == "tar":
        write_tar(path, [{"cls": n} for n in values])
    else:
        lines = ["n", *map(str, values)] if kind == "csv" else [f'{{"n": {n}}}' for n in values]
        path.write_text("\n".join(lines))
    renamed = {"preprocess": lambda row: {"n": row["cls"]}}
    return {"tfrecord": {"columns": {"n": pa.int64()}}, "tar": renamed}.get(kind, {})


@pytest.mark.parametrize("codec", [None, "gzip", "zstd"])
@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "tar", "jsonl", "csv"])
def test_every_format_and_codec_reads_resumes_and_notices_a_cut(tmp_path, kind, codec):
    path = tmp_path / f"a.{kind}"
    options = write(kind, path, 1500)
    if codec:
        packed = pa.compress(path.read_bytes(), codec, asbytes=True)
        path = path.rename(f"{path}.{codec[:2]}")
        path.write_bytes(packed)
    made = stream(tmp_path, 100, **options)
    steps = [(batch, made.state_dict()) for batch in made]
    assert numbers(batch for batch, _ in steps) == list(range(1500))
    made.load_state_dict(steps[11][1])
    assert numbers(made) == list(range(1200, 1500))

    if codec or kind not in ("jsonl", "csv"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
        with pytest.raises(raydl.RaydlError, match=f"{path.name} is cut off"):
            list(stream(tmp_path, 100, {"on_error": "replace"}, **options))


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "\n" + CSV.replace("\n", "\n\n") + ",,\n",
        CSV.rstrip(),
        "id;price;name\n1;2.5;plain\n2;3;a, é\n3;4.25;last\n",
        "id;price;name\n1;2,5;plain\n2;3;a, é\n3;4,25;last\n",
        "sep=;\nid;price;name\n1;2.5;plain\n2;3;a, é\n3;4.25;last\n",
        "id\tprice\tname\n1\t2.5\tplain\n2\t3\ta, é\n3\t4.25\tlast\n",
        "Sales report\n\n" + CSV,
        "Sales report,,\n,,\n" + CSV,
        "Sales, March\n" + CSV,
        CSV.replace("\n", ",\n"),
        CSV.replace("id,price,name", "id, price ,name").replace(",2.5", ", 2.5 "),
        ',id,price,name\n0,1,2.5,plain\n1,2,3,"a, é"\n2,3,4.25,last\n',
    ],
    ids=range(16),
)
def test_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == CLEAN


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        "\ufeff" + JSONL,
        JSONL.replace("\n", "\r\n"),
        JSONL.replace("\n", "\n \n"),
        JSONL.rstrip(),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    assert read(tmp_path, "a.jsonl", content) == CLEAN
    assert read(tmp_path, "a.jsonl", content, columns={"price": pa.float32()})[2] == {"price": 4.25}


def test_csv_values(tmp_path):
    content = 'zip,ok,note,gap\n01234,true,"two\nlines",\n99999,False,,7\n'
    first, second = read(tmp_path, "a.csv", content)
    assert (first["zip"], first["ok"], first["note"], second["note"]) == (
        "01234",
        True,
        "two\nlines",
        "",
    )
    assert first["gap"] != first["gap"] and second["gap"] == 7
    assert read(tmp_path, "a.csv", content, columns={"zip": pa.int32()}) == [
        {"zip": 1234},
        {"zip": 99999},
    ]
    (tmp_path / "b.csv").write_text("gap;note;ok;zip\n1;x;true;5\n")
    assert [row["zip"] for row in stream(tmp_path).iterator().iter_rows()] == [
        "01234",
        "99999",
        "5",
    ]


def test_a_column_whose_type_changes_late(tmp_path):
    early = "n,name\n" + "1,a\n" * 2000
    assert read(tmp_path, "a.csv", early + "2.5,a\n")[-1]["n"] == 2.5
    with pytest.raises(
        raydl.SampleError, match="a.csv.*line 2002: column 'n' holds 'many'.*columns="
    ):
        read(tmp_path, "a.csv", early + "many,a\n")
    assert read(tmp_path, "a.jsonl", '{"n": 1}\n' * 2001 + '{"n": 2.5}')[-1]["n"] == 2.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            CSV.replace('"a, é"', '"a\nb"').replace("3,4.25,last", "9,9\n3,4.25,last"),
            "line 5: it has 2 cells",
        ),
        ("a.csv", CSV.encode() + b"4,1,caf\xe9\n", "line 5: .*not UTF-8"),
        ("a.jsonl", JSONL + '\n{"id": 4,\n', "line 5: it is not JSON"),
        ("a.jsonl", JSONL + "\n[4]\n", "line 5: .*not an object"),
    ],
)
def test_a_malformed_row_is_a_bad_sample(tmp_path, name, content, message):
    with pytest.raises(raydl.SampleError, match=message) as caught:
        read(tmp_path, name, content)
    assert (caught.value.file, caught.value.index) == (str(tmp_path / name), 5)
    assert [row["id"] for row in read(tmp_path, name, content, {"on_error": "replace"})] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("utf-16"), "UTF-16"),
        ("a.csv", CSV + '4,1,"open\n5,1,x\n', "quotes from line 5"),
        ("a.csv", "1,2\n3,4\n", "no header"),
        ("a.csv", "x,y\nrow,1,2\nother,3,4\n", "no header as wide"),
        ("a.csv", "a,a\n1,2\n", "repeats a name"),
        ("a.csv", 'n,x\n"1,234",1\n5,2\n', "line 2: .*'1,234'.*thousands"),
        ("a.csv", "Sales, March\nid,price\n1,2\n3,4\n5,6\n", "line 2: .*may be a header"),
        ("a.jsonl", json.dumps(CLEAN, indent=1), "one JSON document"),
        ("a.dat", "", "Set format="),
    ],
)
def test_files_that_cannot_be_read_say_why(tmp_path, name, content, message):
    with pytest.raises(raydl.RaydlError, match=f"{name}.*{message}"):
        read(tmp_path, name, content, {"on_error": "replace"})


def test_a_user_s_format_may_yield_arrow_batches(tmp_path):
    def arrow_stream(file):
        return pa.ipc.open_stream(file)

    with pa.ipc.new_stream(tmp_path / "a.arrow", pa.schema({"n": pa.int8()})) as writer:
        writer.write_table(pa.table({"n": pa.array(range(9), pa.int8())}), 4)
    (tmp_path / "b.arrow.gz").write_bytes(gzip.compress((tmp_path / "a.arrow").read_bytes()))
    assert numbers(stream(tmp_path, format=arrow_stream)) == list(range(9)) * 2
    with pytest.raises(raydl.RaydlError, match="a.arrow failed: ZeroDivisionError"):
        list(stream(tmp_path, format=lambda file: 1 / 0))
    assert "2 files" in repr(sources.Stream(tmp_path, shuffle_buffer=0, format=arrow_stream))
