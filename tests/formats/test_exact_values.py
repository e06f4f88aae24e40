"""A value arrives as it was stored, or there is an error that names its column."""

import json
import math
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import raydl
from raydl import collate, sources
from raydl import transforms as T
from raydl.formats.text import survey
from testbed.writers import write_parquet, write_tfrecord
from tests.helpers.streams import read, stream
from tests.helpers.support import loader

LARGE = 900719925474099301
PARQUET = {
    "indexed": sources.Parquet,
    "stream": lambda path, **options: sources.Stream(path, shuffle_buffer=0, **options),
}
both_ways = pytest.mark.parametrize("parquet", PARQUET.values(), ids=PARQUET)


def batch_of(source, size=8, **options):
    if not isinstance(source, sources.Stream):
        options["sampler"] = raydl.samplers.Sequential()
    (batch,) = loader(source, size, **options)
    return batch


def column(rows, name):
    return [row[name] for row in rows]


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def pickled_objects(marker, nesting):
    try:
        from ray.data._internal.object_extensions.arrow import ArrowPythonObjectType
    except ImportError:  # Older Ray
        from ray.air.util.object_extensions.arrow import ArrowPythonObjectType

    stored = pa.array([pickle.dumps(Touch(marker))], pa.large_binary())
    array = pa.ExtensionArray.from_storage(ArrowPythonObjectType(), stored)
    for kind in nesting:
        array = {
            "struct": lambda inner: pa.StructArray.from_arrays([inner], ["inner"]),
            "list": lambda inner: pa.ListArray.from_arrays([0, 1], inner),
            "map": lambda inner: pa.MapArray.from_arrays([0, 1], pa.array(["key"]), inner),
        }[kind](array)
    return pa.table({"n": [1], "trap": array})


@pytest.mark.parametrize("nesting", ["", "struct", "map", "list", "list struct", "struct map list"])
def test_nothing_is_unpickled_at_any_depth(tmp_path, nesting):
    table = pickled_objects(tmp_path / "ran", nesting.split())
    pq.write_table(table, path := tmp_path / "a.parquet")
    from_file = [lambda make=make: make(path) for make in PARQUET.values()]
    if "map" in nesting and "pickled_object" not in str(pq.read_schema(path).field("trap").type):
        while from_file:  # Old pyarrow reads a map's values as plain bytes.
            batch_of(from_file.pop()())
    for build in (
        *from_file,
        lambda: sources.Table(table),
        lambda: sources.Stream(path, shuffle_buffer=0, format=lambda _: iter([table])),
    ):
        with pytest.raises(raydl.RaydlError, match="'trap.*pickle"):
            batch_of(build())
    assert batch_of(sources.Parquet(path, ["n"]))["n"].tolist() == [1]
    assert not (tmp_path / "ran").exists()


def test_integers_past_int64_arrive_as_uint64(tmp_path):
    values = [2**64 - 1, 7]
    (tmp_path / "a.jsonl").write_text(jsonl(*({"id": value} for value in values)))
    path = write_parquet(tmp_path / "b.parquet", {"id": pa.array(values, pa.uint64())})
    for source in (
        sources.Stream(tmp_path / "a.jsonl", shuffle_buffer=0),
        sources.Function(lambda index: {"id": values[index]}, 2),
        sources.Table({"id": values}),
        *(make(path) for make in PARQUET.values()),
    ):
        assert batch_of(source)["id"].tolist() == values


def test_integers_past_uint64_stay_pythons(tmp_path):
    assert column(read(tmp_path, "a.jsonl", jsonl({"id": 2**70 + 1}, {"id": 1})), "id") == [
        2**70 + 1,
        1,
    ]


@pytest.mark.parametrize("values", [[LARGE, 0.5], [2**64 - 1, -1], [LARGE, None]])
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: [value, value]])
def test_integers_that_no_dtype_holds_are_refused(tmp_path, values, wrap):
    rows = [{"id": wrap(value)} for value in values]
    with pytest.raises(raydl.RaydlError, match="'id'"):
        read(tmp_path, "a.jsonl", jsonl(*rows))
    with pytest.raises(raydl.RaydlError, match="'id'"):
        batch_of(sources.Function(rows.__getitem__, 2))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"n,id\n1,{LARGE}\n2,\n"),
        ("a.csv", "n,id\n" + "1,5\n" * 2000 + f"1,{LARGE}\n2,\n"),
        ("a.jsonl", jsonl({"id": LARGE}, {"id": None})),
    ],
    ids=["csv", "late in csv", "jsonl"],
)
def test_a_gap_beside_a_large_integer_needs_a_fill(tmp_path, name, content):
    with pytest.raises(raydl.RaydlError, match="'id'.*fill_null="):
        read(tmp_path, name, content)
    assert column(read(tmp_path, name, content, fill_null={"id": -1}), "id")[-2:] == [LARGE, -1]


def test_a_null_among_numbers_in_text_is_nan(tmp_path):
    for name, content in [("a.jsonl", jsonl({"x": 0.5}, {"x": None})), ("a.csv", "x,y\n.5,a\n,b")]:
        half, gap = column(read(tmp_path, name, content), "x")
        assert half == 0.5 and math.isnan(gap)


@pytest.mark.parametrize("odd", [None, 2.5])
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_late_gap_or_fraction_widens_all_batches_or_is_refused(tmp_path, monkeypatch, kind, odd):
    values = [*range(2100), odd, *range(199)]
    csv = "n,m\n" + "".join(f"{'' if n is None else n},0\n" for n in values)
    (tmp_path / f"a.{kind}").write_text(
        csv if kind == "csv" else jsonl(*({"n": n} for n in values))
    )
    assert [batch["n"].is_floating_point() for batch in stream(tmp_path, 100)] == [True] * 23
    monkeypatch.setattr(survey, "_ROWS", 1024)
    with pytest.raises(raydl.RaydlError, match="'n' began as integers, but holds .* line 210[12]"):
        list(stream(tmp_path, 100))
    stated = stream(tmp_path, 100, columns={"n": pa.float64()})
    assert [batch["n"].is_floating_point() for batch in stated] == [True] * 23


def test_a_fraction_and_a_fill_in_one_block(tmp_path):
    content = "n,m\n" + "1,1\n" * 2000 + "2.5,\n3,4\n"
    rows = read(tmp_path, "a.csv", content, fill_null={"m": -1})
    assert rows[-2:] == [{"n": 2.5, "m": -1}, {"n": 3, "m": 4}]


def test_a_late_leading_zero_is_not_dropped(tmp_path):
    content = "zip\n" + "90210\n" * 2000 + "00501\n"
    with pytest.raises(raydl.SampleError, match="'zip' holds '00501'.*columns="):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, columns={"zip": pa.string()})[-1] == {"zip": "00501"}


@both_ways
def test_a_file_of_nulls_takes_the_type_of_the_others(tmp_path, parquet):
    write_parquet(tmp_path / "a.parquet", {"x": pa.nulls(1), "s": pa.nulls(1)})
    write_parquet(tmp_path / "b.parquet", {"x": pa.array([0.5], pa.float32()), "s": ["b"]})
    batch = batch_of(parquet(tmp_path))
    assert str(batch["x"].dtype) == "torch.float32" and batch["s"] == [None, "b"]
    assert batch["x"].nan_to_num(9).tolist() == [9, 0.5]


@both_ways
def test_nulls_inside_lists(tmp_path, parquet):
    path = write_parquet(tmp_path / "a.parquet", {"ids": [[1, None, 3], [4]]})
    with pytest.raises(raydl.RaydlError, match=r"'ids'.*fill_null=.*collate\.List\(\)"):
        batch_of(parquet(path))
    assert batch_of(parquet(path), collate=collate.List())["ids"][0] == [1, None, 3]
    filled = batch_of(parquet(path, fill_null={"ids": 0}), collate={"ids": collate.List()})
    assert [ids.tolist() for ids in filled["ids"]] == [[1, 0, 3], [4]]


@both_ways
def test_fills_keep_the_type_and_reach_into_structs(tmp_path, parquet):
    table = {"id": [LARGE, None], "s": ["a", None], "at": [{"x": 1, "y": 0.5}, None]}
    path = write_parquet(tmp_path / "a.parquet", table)
    batch = batch_of(parquet(path, fill_null={"id": -1, "s": "", "at.x": 0}))
    assert batch["id"].tolist() == [LARGE, -1] and batch["s"] == ["a", ""]
    assert batch["at"]["x"].tolist() == [1, 0] and batch["at"]["y"][1].isnan()
    for wrong in ({"id": 0.5}, {"id": "none"}, {"di": 0}, {"at.z": 0}):
        with pytest.raises(raydl.RaydlError, match="fill_null"):
            batch_of(parquet(path, fill_null={"id": 0} | wrong))


def test_a_sequence_example_of_byte_strings(tmp_path):
    words = [[[b"a"], [b"bc"]], [[b"d"]]]
    records = [{"n": (n, "int")} for n in range(2)]
    write_tfrecord(tmp_path / "a.tfrecord", records, [{"words": (w, "byte")} for w in words])
    for source in (sources.TFRecord(tmp_path), sources.Stream(tmp_path, shuffle_buffer=0)):
        assert batch_of(source, collate=collate.List())["words"] == words


@both_ways
def test_a_filter_prunes_partitions_and_row_groups(tmp_path, parquet):
    for year in (2023, 2024):
        table = {"n": range(year * 100, year * 100 + 40), "odd": [False, True] * 20}
        write_parquet(tmp_path / f"year={year}" / "a.parquet", table, row_group_size=10)
    # What must not be read is overwritten.
    for year, groups in [(2023, range(4)), (2024, range(2))]:
        path = tmp_path / f"year={year}" / "a.parquet"
        content, footer = bytearray(path.read_bytes()), pq.read_metadata(path)
        for chunk in (footer.row_group(n).column(c) for n in groups for c in range(2)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            content[start : start + 20] = b"\xff" * 20
        path.write_bytes(content)
    wanted = (pc.field("year") == 2024) & (pc.field("n") >= 202425) & pc.field("odd")
    batch = batch_of(parquet(tmp_path, columns=["n"], filter=wanted), 40)
    assert list(batch) == ["n"] and batch["n"].tolist() == list(range(202425, 202440, 2))
    with pytest.raises(raydl.RaydlError, match="filter=.*missing"):
        batch_of(parquet(tmp_path, filter=pc.field("missing") > 1))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "n,s\n1,a\n2,b\n3,a\n"),
        ("a.jsonl", jsonl(*({"n": n, "s": "ba"[n % 2]} for n in (1, 2, 3)))),
    ],
)
def test_a_filter_on_text_formats(tmp_path, name, content):
    rows = read(tmp_path, name, content, columns=["n"], filter=pc.field("s") == "a")
    assert rows == [{"n": 1}, {"n": 3}]


def test_text_is_a_row_a_line(tmp_path):
    rows = read(tmp_path, "a.txt", '\ufeff one\r\n\n"two", 3\u2028x\nlast', format="text")
    assert column(rows, "text") == [" one", "", '"two", 3\u2028x', "last"]


def test_a_stray_nul_is_text_but_utf_16_is_not(tmp_path):
    assert read(tmp_path, "a.txt", "first\0 line", format="text") == [{"text": "first\0 line"}]
    for content in ("one\n".encode("utf-16-le"), "漢字のテキスト 1\n".encode("utf-16")):
        with pytest.raises(raydl.RaydlError, match="UTF-16"):
            read(tmp_path, "a.txt", content, format="text")


@pytest.mark.parametrize("depth", [101, 5000])
def test_json_has_a_depth_limit(tmp_path, depth):
    def nested(levels):
        return '{"a": ' * levels + "1" + "}" * levels

    with pytest.raises(raydl.SampleError, match="more than 100 levels"):
        read(tmp_path, "a.jsonl", nested(depth))
    assert read(tmp_path, "a.jsonl", nested(100)) == [json.loads(nested(100))]


@both_ways
def test_a_row_group_has_a_size_limit_however_small_its_file(tmp_path, parquet):
    path = write_parquet(tmp_path / "a.parquet", {"n": [7] * 100_000})
    assert path.stat().st_size < 5000
    with pytest.raises(raydl.RaydlError, match="max_row_group_bytes"):
        next(iter(loader(parquet(path, max_row_group_bytes=100_000), 2)))
    assert next(iter(loader(parquet(path, max_row_group_bytes=10**6), 2)))["n"].tolist() == [7, 7]


def test_preprocess_must_not_return_a_list(tmp_path):
    with pytest.raises(raydl.RaydlError, match="list"):
        read(tmp_path, "a.jsonl", jsonl({"n": 1}), preprocess=lambda row: [row, row])


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_batched_map(by_rows):
    rows = [{"n": n, "s": "ab"[: n % 3]} for n in range(6)]
    source = (
        sources.Function(rows.__getitem__, 6)
        if by_rows
        else sources.Table(pa.Table.from_pylist(rows))
    )
    sizes = []

    def both(columns):
        sizes.append(len(columns["n"]))
        return {"sum": columns["n"] + [len(s) for s in columns["s"]], "s": columns["s"]}

    batch = batch_of(source, 6, transform=[T.Map(both, batched=True)])
    assert batch["sum"].tolist() == [0, 2, 4, 3, 5, 7] and batch["s"] == column(rows, "s")
    assert sizes[-1] == 6

    def picky(columns):
        if 4 in columns["n"]:
            raise ValueError("no fours")
        return columns

    with pytest.raises(raydl.SampleError, match="no fours") as raised:
        batch_of(source, 6, transform=[T.Map(picky, batched=True)])
    assert raised.value.index == 4
    with pytest.raises(raydl.RaydlError, match="row for row"):
        shorter = T.Map(lambda columns: {"n": columns["n"][:1]}, batched=True)
        batch_of(source, 6, transform=[shorter], on_error="replace")


def test_rename_takes_whichever_name_a_sample_has():
    rows = [{"jpg": b"a"}, {"png": b"b"}, {"jpg": b"c", "png": b"d"}]
    rename = [T.Rename({"jpg": "image", "png": "image"})]
    assert batch_of(sources.Function(rows.__getitem__, 2), transform=rename)["image"] == [
        b"a",
        b"b",
    ]
    with pytest.raises(raydl.RaydlError, match="image"):
        batch_of(sources.Function(rows.__getitem__, 3), transform=rename)
