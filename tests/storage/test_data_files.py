"""Which files are data, and that they stay the files that they were."""

import gzip
import io
import os
import re
import tarfile
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.fs
import pytest

import raydl
from raydl import samplers, sources
from raydl.errors import ArgumentError, DataError
from testbed.writers import write_parquet, write_tar, write_tfrecord
from tests.helpers.streams import numbers, stream
from tests.helpers.support import loader, write_photos


def write_members(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"7"))
    return path


def both(path):
    return lambda: sources.WebDataset(path), lambda: sources.Stream(path, shuffle_buffer=0)


def test_a_name_alone_does_not_make_data_a_document(tmp_path):
    names = ["cars.parquet", "license_plates.parquet", "readme_corpus.parquet", "t.parquet.gzip"]
    for number, name in enumerate(names):
        write_parquet(tmp_path / name, {"n": [number]})
    for name in ("README.md", "LICENSE", "_SUCCESS", "cars.parquet.crc", "dataset_info.json"):
        (tmp_path / name).write_text("{}")
    assert sources.Parquet(tmp_path).column("n").tolist() == [0, 1, 2, 3]
    assert numbers(stream(tmp_path)) == [0, 1, 2, 3]


def test_backups_are_left_out(tmp_path):
    for name in ("a.jsonl", "a.jsonl.bak", "a.jsonl.tmp", "a.jsonl~", "a.jsonl.part"):
        (tmp_path / name).write_text('{"n": 1}\n')
    assert numbers(stream(tmp_path)) == numbers(stream(tmp_path / "a*")) == [1]
    assert numbers(stream(tmp_path / "a.jsonl.bak")) == [1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.json", '{"n": 2}\n'),
        ("b.json", '\ufeff{"other": 2}\r\n{"other": 3}\r\n'),
        ("b.json", '[\n  {\n    "n": 2\n  }\n]'),
        ("part-0001", '{"n": 2}\n'),
        ("deeper/rows", '{"n": 2}\n'),
        ("_b.jsonl", '{"n": 2}\n'),
        ("b.jsonl.crdownload", '{"n": 2}\n'),
        ("features-1.json", '{"n": 2}\n{"n": 3}\n'),
    ],
)
def test_rows_under_another_name_are_an_error_with_a_glob_that_works(tmp_path, name, content):
    folder = tmp_path / "data [v2]"
    (folder / "deeper").mkdir(parents=True)
    (folder / "a.jsonl").write_text('{"n": 1}\n')
    (folder / name).write_text(content)
    with pytest.raises(ArgumentError, match=name) as raised:
        stream(folder)
    advised = re.search(r"the glob '(.*?)'", str(raised.value))[1]
    assert numbers(stream(advised)) == [1]


def test_each_format_notices_its_own_kind_under_another_name(tmp_path):
    for build, write, name, content in [
        (sources.Parquet, write_parquet, "a.parquet", {"n": [1]}),
        (sources.WebDataset, write_tar, "a.tar", [{"cls": 1}]),
        (sources.TFRecord, write_tfrecord, "a.tfrecord", [{"n": (1, "int")}]),
    ]:
        folder = tmp_path / name[2:]
        folder.mkdir()
        first = write(folder / name, content)
        (folder / "part-0001").write_text("Some notes.")
        assert len(build(folder)) == 1
        second = write(folder / "part-0001", content)
        with pytest.raises(ArgumentError, match="part-0001"):
            build(folder)
        assert len(build([first, second])) == 2


SIDECARS = {
    "README.md": "# Rows",
    "LICENSE": "MIT",
    "CITATION.cff": "cff-version: 1.2.0",
    "Makefile": "all:",
    "prepare.py": "import json",
    "_SUCCESS": "",
    "_committed_1": '{"added": ["a"]}',
    "SHA256SUMS": "0a1b  a",
    "notes.txt": "Collected in May.",
    "preview.png": "\x89PNG",
    "dataset_info.json": '{"n": "int64"}',
    "dataset_infos.json": '{"default": {}}',
    "state.json": '{"_data_files": []}',
    "stats.json": '{"n": 2}',
    "test_stats.json": '{"n": 2}',
    "tokenizer_config.json": '{"model_max_length": 8}',
    "manifest.json": '{"filename": "a"}\n{"filename": "b"}\n',
    "label2id.json": '{"cat": 0}',
    "categories.json": '[{"id": 0}, {"id": 1}]',
    "columns.json": '{\n  "n": "int64"\n}',
}


def test_sidecars_are_no_error_for_any_format(tmp_path):
    for build, write, name, content in [
        (sources.Parquet, write_parquet, "a.parquet", {"n": [1]}),
        (sources.WebDataset, write_tar, "a.tar", [{"cls": 1}]),
        (sources.TFRecord, write_tfrecord, "a.tfrecord", [{"n": (1, "int")}]),
        (None, Path.write_text, "a.jsonl", '{"n": 1}\n'),
        (None, Path.write_text, "a.csv", "n\n1\n"),
    ]:
        folder = tmp_path / name[2:]
        folder.mkdir()
        write(folder / name, content)
        for sidecar, text in SIDECARS.items():
            (folder / sidecar).write_text(text)
        assert len(list(stream(folder).iterator().iter_rows())) == 1
        assert build is None or len(build(folder)) == 1


@pytest.mark.parametrize("extension", ["gz", "zst"])
def test_sidecars_are_told_from_rows_beside_compressed_data(tmp_path, extension):
    with pyarrow.output_stream(tmp_path / f"a.jsonl.{extension}") as file:
        for _ in range(3):  # The file is too long to be read whole for this.
            file.write(b'{"n": 1, "text": "%s"}\n' % os.urandom(500_000).hex().encode())
    for sidecar, text in SIDECARS.items():
        (tmp_path / sidecar).write_text(text)
    assert numbers(stream(tmp_path)) == [1, 1, 1]
    (tmp_path / "b.json").write_text('{"n": 2}')
    with pytest.raises(ArgumentError, match="b.json"):
        stream(tmp_path)


def test_the_state_of_a_saved_hugging_face_dataset_is_no_row(tmp_path):
    (tmp_path / "state.json").write_text('{"n": 1}')
    assert numbers(stream(tmp_path)) == [1]
    (tmp_path / "dataset_info.json").write_text("{}")
    (tmp_path / "data-00000-of-00001.arrow").write_bytes(b"\xff" * 8)
    with pytest.raises(ArgumentError, match="arrow tells no format"):
        stream(tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_tokenizer_beside_the_corpus_is_not_trained_on(tmp_path, name):
    for each in (name, "vocab.txt", "merges.txt", "tokenizer.json", "dataset_info.json"):
        (tmp_path / each).write_text('{"n": 1}\n')
    assert len(list(stream(tmp_path).iterator().iter_rows())) == 1


def test_shards_of_img2dataset_have_tables_beside_them(tmp_path):
    for shard in ("00000", "00001"):
        write_tar(tmp_path / f"{shard}.tar", [{"cls": 1}])
        write_parquet(tmp_path / f"{shard}.parquet", {"n": [1, 2]})
        (tmp_path / f"{shard}_stats.json").write_text('{"count": 1}')
    assert (len(sources.WebDataset(tmp_path)), len(sources.Parquet(tmp_path))) == (2, 4)


def test_a_small_table_does_not_hide_the_text_shards_beside_it(tmp_path):
    (tmp_path / "sources.csv").write_text("n\n1\n")
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text("A line.\n")
    with pytest.raises(ArgumentError, match="0.txt"):
        stream(tmp_path)
    assert len(list(stream(tmp_path, format="text").iterator().iter_rows())) == 3


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a (1).jsonl", "a copy.jsonl", "latest.jsonl"])
def test_the_same_rows_twice_are_an_error_unless_the_files_are_named(tmp_path, name):
    row = b'{"n": 1}\n'
    (tmp_path / "a.jsonl").write_bytes(row)
    if name == "latest.jsonl":
        (tmp_path / name).symlink_to("a.jsonl")
    else:
        (tmp_path / name).write_bytes(gzip.compress(row) if name.endswith("gz") else row)
    for paths in (tmp_path, tmp_path / "*"):
        with pytest.raises(ArgumentError, match="read twice") as raised:
            stream(paths)
        assert name in str(raised.value)
    assert numbers(stream([tmp_path / "a.jsonl", tmp_path / name])) == [1, 1]


def test_patterns_that_overlap_are_an_error_and_a_repeated_path_is_not(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"n": [1]})
    with pytest.raises(ArgumentError, match="matched by both"):
        sources.Parquet([tmp_path, tmp_path / "a*"])
    assert len(sources.Parquet([path, path, f"{tmp_path}/./a.parquet"])) == 3
    assert len(sources.Parquet([tmp_path] * 2)) == 2


def test_files_that_only_look_like_copies(tmp_path):
    (tmp_path / "blob").write_text('{"n": 3}\n')
    folder = tmp_path / "snapshot"
    folder.mkdir()
    (folder / "a.jsonl").write_text('{"n": 1}\n')
    (folder / "a (1).jsonl").write_text('{"n": 2}\n')
    for name in ("b.jsonl", "c.jsonl"):  # As the Hugging Face cache stores equal files.
        (folder / name).symlink_to("../blob")
    assert sorted(numbers(stream(folder))) == [1, 2, 3, 3]


def test_a_dangling_link_is_an_error(tmp_path):
    write_photos(tmp_path / "photos", {"b": 1})
    (tmp_path / "photos" / "a").symlink_to(tmp_path / "gone")
    write_parquet(tmp_path / "rows" / "b.parquet", {"n": [1]})
    (tmp_path / "rows" / "a.parquet").symlink_to(tmp_path / "gone")
    for build, path in [
        (sources.ImageFolder, "photos"),
        (sources.Parquet, "rows"),
        (sources.Parquet, "rows/*.parquet"),
        (stream, "rows"),
    ]:
        with pytest.raises(raydl.RaydlError, match="a(.parquet)? is a link"):
            build(tmp_path / path)


def test_links_lead_where_the_system_goes(tmp_path):
    write_parquet(tmp_path / "real" / "inner" / "b.parquet", {"n": [1]})
    write_parquet(tmp_path / "real" / "a.parquet", {"n": [2]})
    write_parquet(tmp_path / "a.parquet", {"n": [3]})
    (tmp_path / "real" / "inner" / "up").symlink_to("..")
    assert sorted(numbers(stream(tmp_path / "real" / "**" / "*.parquet"))) == [1, 2]
    (tmp_path / "link").symlink_to(tmp_path / "real" / "inner")
    assert numbers(stream(f"{tmp_path}/link/../a.parquet")) == [2]


@pytest.mark.parametrize(
    "filesystem", [None, pyarrow.fs.LocalFileSystem(), fsspec.filesystem("file")]
)
@pytest.mark.parametrize("kind", ["WebDataset", "TFRecord", "Parquet", "Stream"])
def test_a_file_that_is_rewritten_at_the_same_size(tmp_path, kind, filesystem):
    name, write = {
        "WebDataset": ("a.tar", lambda n: write_tar(path, [{"cls": n}])),
        "TFRecord": ("a.tfrecord", lambda n: write_tfrecord(path, [{"n": (n, "int")}])),
        "Parquet": ("a.parquet", lambda n: write_parquet(path, {"n": [n]})),
        "Stream": ("a.jsonl", lambda n: path.write_text(f'{{"n": {n}}}')),
    }[kind]
    path, options = tmp_path / name, {"shuffle_buffer": 0} if kind == "Stream" else {}
    write(1)
    before = path.stat()
    source = getattr(sources, kind)(str(path), filesystem=filesystem, **options)
    write(2)
    os.utime(path, (before.st_atime, before.st_mtime + 5))
    assert path.stat().st_size == before.st_size
    with pytest.raises(raydl.RaydlError, match="has changed"):
        list(loader(source, 1))


def test_an_empty_path_or_a_folder_is_one_bad_sample(tmp_path):
    (tmp_path / "file").write_bytes(b"x")
    paths = [str(tmp_path / "file"), "", str(tmp_path), str(tmp_path / "file")]
    source = sources.Table({"path": paths}, files={"data": "{path}"})
    shard = loader(source, 4, on_error="replace", sampler=samplers.Sequential()).iterator()
    assert [batch["data"] for batch in shard] == [[b"x"] * 4]
    assert "sample 1: " in shard.stats() and "is a folder" in shard.stats()


def test_tar_samples_may_have_any_name(tmp_path):
    names = ["README.md", "a.cls", "license.cls", "thumbs.cls", "readme.cls"]
    for build in both(write_members(tmp_path / "a.tar", names)):
        assert sum(len(batch["cls"]) for batch in loader(build(), 2)) == 4


def test_tar_files_that_were_joined_with_cat(tmp_path):
    first = write_members(tmp_path / "a.tar", ["0.cls", "1.cls"]).read_bytes()
    second = write_members(tmp_path / "b.tar", ["long" * 30 + ".cls"]).read_bytes()
    (tmp_path / "joined.tar").write_bytes(first + second + bytes(100))
    (tmp_path / "hole.tar").write_bytes(first[:1024] + bytes(512) + first[1536:])
    for build in both(tmp_path / "joined.tar"):
        assert sum(len(batch["cls"]) for batch in loader(build(), 1)) == 3
    for build in both(tmp_path / "hole.tar"):
        with pytest.raises(DataError, match="damaged"):
            list(loader(build(), 1))


def test_members_that_are_not_neighbours(tmp_path):
    path = write_members(tmp_path / "a.tar", ["0.txt", "1.txt", "0.cls", "1.cls"])
    assert sources.WebDataset(path)[1] == {"txt": "7", "cls": 7}
    with pytest.raises(raydl.RaydlError, match="0.cls lies apart"):
        list(stream(path, 1))


@pytest.mark.parametrize("lacking", [0, 2])
def test_a_sample_that_lacks_a_member_is_the_bad_one(tmp_path, lacking):
    names = [
        f"{n}.{end}" for n in range(4) for end in ("txt", "cls") if (n, end) != (lacking, "cls")
    ]
    for build in both(write_members(tmp_path / "a.tar", names)):
        order = {} if isinstance(build(), sources.Stream) else {"sampler": samplers.Sequential()}
        with pytest.raises(raydl.SampleError, match="'cls'") as raised:
            list(loader(build(), 4, **order))
        assert raised.value.index == lacking


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-5f2a.metadata.json", "Iceberg"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_read_only_by_its_files(tmp_path, log, kind):
    current = write_parquet(tmp_path / "data/part-1.parquet", {"n": [1]})
    write_parquet(tmp_path / "data/part-0.parquet", {"n": [0]})
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    with pytest.raises(raydl.errors.ArgumentError, match=f"table of {kind}"):
        sources.Parquet(tmp_path)
    assert sources.Parquet([current]).column("n").tolist() == [1]
