import csv
import random

import pyarrow as pa
import pytest

import raydl
from raydl.formats.csv import sheet
from tests.helpers.streams import read

SQL = "a;\nb;\nc;\nd"


def table(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "genre\nrock|pop\njazz|soul\n", [["genre"], ["rock|pop"], ["jazz|soul"]]),
        ("a.csv", "tags\na;b\nc;d\ne;f\n", [["tags"], ["a;b"], ["c;d"], ["e;f"]]),
        ("a.csv", "id,sql\n" + f'1,"{SQL}"\n' * 2, [["id", "sql"], [1, SQL], [1, SQL]]),
        ("a.csv", "id,token\n1, cat\n2,cat\n", [["id", "token"], [1, " cat"], [2, "cat"]]),
        ("a.csv", "id, token\n1, cat\n2, dog\n", [["id", "token"], [1, "cat"], [2, "dog"]]),
        ("a.csv", "id;price\n1;1,25\n2;12,5\n", [["id", "price"], [1, 1.25], [2, 12.5]]),
        ("a.csv", "id;price\n1;1.234\n2;12.5\n", [["id", "price"], [1, 1.234], [2, 12.5]]),
        ("a.tsv", 'n\ttext\n1\t"so\n2\t5" disk\n', [["n", "text"], [1, '"so'], [2, '5" disk']]),
        (
            "a.tsv",
            'n\ttext\n1\t"open\n2\tb\n3\tc\n',
            [["n", "text"], [1, '"open'], [2, "b"], [3, "c"]],
        ),
        ("a.tsv", 'n\ttext\n1\t"Hi," he said\n', [["n", "text"], [1, '"Hi," he said']]),
        ("a.tsv", 'n\ttext\n1\t"a\tb\nc"\n', [["n", "text"], [1, "a\tb\nc"]]),
        ("user.records.csv", "n\n1\n", [["n"], [1]]),
    ],
)
def test_cells_are_found_where_they_are(tmp_path, name, content, expected):
    assert table(read(tmp_path, name, content)) == expected


def test_a_point_between_semicolons_may_be_a_thousands_mark(tmp_path):
    with pytest.raises(raydl.RaydlError, match="line 2.*'1.234'.*thousands"):
        read(tmp_path, "a.csv", "id;price\n1;1.234\n2;12,5\n")
    stated = read(tmp_path, "a.csv", "id;price\n1;1.234\n", columns={"price": pa.float64()})
    assert stated == [{"price": 1.234}]


def test_two_readings_need_a_delimiter(tmp_path):
    content = "a,b;c\nd,e;f\n"
    with pytest.raises(raydl.RaydlError, match="delimiter="):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, delimiter=";") == [{"a,b": "d,e", "c": "f"}]
    assert read(tmp_path, "a.csv", content, delimiter=",") == [{"a": "d", "b;c": "e;f"}]
    assert read(tmp_path, "a.csv", "a:b\n1:x\n", delimiter=":") == [{"a": 1, "b": "x"}]


@pytest.mark.parametrize("skip_spaces", [False, True])
def test_a_long_line_is_split_as_python_splits_it(monkeypatch, skip_spaces):
    monkeypatch.setattr(sheet, "_LONG_LINE", 0)
    chance, split = random.Random(0), 0
    for _ in range(3000):
        line = "".join(chance.choices('a ,"', k=chance.randint(1, 9))) + chance.choice(["", "\r\n"])
        try:
            (expected,) = csv.reader([line], strict=True, skipinitialspace=skip_spaces)
        except csv.Error:
            expected = None
        assert sheet._split_if_long(line, ",", skip_spaces) == expected, line
        split += expected is not None
    assert split > 1500


def test_a_long_line_among_short_ones(tmp_path):
    long = 'some "words", ' * 100_000
    content = 'n,text\n1,a\n2,"{}"\n3,"b\nc"\n'.format(long.replace('"', '""'))
    assert [row["text"] for row in read(tmp_path, "a.csv", content)] == ["a", long, "b\nc"]
