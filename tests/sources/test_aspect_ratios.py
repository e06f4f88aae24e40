import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from pyarrow import fs

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from raydl.errors import ArgumentError, DataError, RaydlWarning
from raydl.storage import index_cache
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File
from raydl.storage.stores import LOCAL
from testbed import http
from testbed.writers import write_tar
from tests.helpers.layouts import write, write_yolo, write_zip
from tests.helpers.support import encode, loader, photo, real_data
from tests.imaging.test_headers import LARGE, exif

FIXTURE = Path(__file__).parents[1] / "fixtures" / "sizes_v1.npz"
FILES = {
    "0.jpg": encode(photo(40, 80)),
    "1.jpg": encode(photo(40, 80), exif=exif(6)),
    "2.png": encode(photo(30, 45), "PNG"),
    "3.jpg": encode(LARGE, exif=exif(8, 60_000), icc_profile=bytes(70_000)),
    "4.webp": encode(photo(20, 60), "WEBP"),
    "5.png": encode(LARGE, "PNG", compress_level=0),
}
RATIOS = [2, 0.5, 1.5, 5 / 7, 3, 1.4]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def settled(monkeypatch):
    """A file that has only just been written would not be cached."""
    for module in ("storage.stores.local", "storage.stores.remote", "imaging.stored_sizes"):
        monkeypatch.setattr(f"raydl.{module}.has_settled", lambda _: True)


@pytest.fixture
def bytes_read(monkeypatch):
    """Returns a source's ratios, and how many bytes were read for them."""
    counts = []
    monkeypatch.setattr(Fetcher, "count_bytes", lambda _, count: counts.append(count))

    def measure(source):
        counts.clear()
        return source.aspect_ratios.tolist(), sum(counts)

    return measure


def as_tar(path, files):
    return write_tar(path, [{name.partition(".")[2]: file} for name, file in files.items()])


def two_tars(root):
    items = list(FILES.items())
    as_tar(root / "a.tar", dict(items[:4]))
    as_tar(root / "b.tar", dict(items[4:]))
    return lambda: sources.WebDataset(root)


def paired(root):
    write(root / "photos", FILES)
    write(root / "captions", {f"{number}.txt": "text" for number in range(6)})
    return lambda: sources.PairedFiles({"text": root / "captions", "photo": root / "photos"})


def folder(root, **options):
    write(root, FILES)
    return lambda: sources.ImageFolder(root, **options)


def table(root):
    write(root, FILES)
    return lambda: sources.Table({"name": list(FILES)}, files={"photo": f"{root}/{{name}}"})


def zipped(kind, method):
    def build(root):
        path = write_zip(root / "a.zip", FILES, method)
        return lambda: kind(path)

    return build


SOURCES = {
    "folder": folder,
    "remote folder": lambda root: folder(
        root, filesystem=fs.SubTreeFileSystem("/", fs.LocalFileSystem())
    ),
    "stored zip": zipped(sources.ImageFolder, zipfile.ZIP_STORED),
    "deflated zip": zipped(sources.ImageFolder, zipfile.ZIP_DEFLATED),
    "tars": two_tars,
    "zip shard": zipped(sources.WebDataset, zipfile.ZIP_DEFLATED),
    "paired": paired,
    "table": table,
}


@pytest.mark.parametrize("name", SOURCES)
def test_headers_are_read_once(name, tmp_path, settled, bytes_read):
    build = SOURCES[name](tmp_path)
    ratios, count = bytes_read(build())
    assert ratios == RATIOS and count > 0
    if "zip" not in name or "stored" in name:  # The end of a deflated PNG is far away.
        assert count < len(FILES["5.png"])
    assert bytes_read(build()) == (RATIOS, 0)
    assert bytes_read(pickle.loads(pickle.dumps(build()))) == (RATIOS, 0)


@pytest.mark.parametrize("name", SOURCES)
def test_a_subset_reads_only_its_own(name, tmp_path, settled, bytes_read):
    source = SOURCES[name](tmp_path)()
    ratios, count = bytes_read(source.subset([4, 1, 4]))
    assert ratios == [3, 0.5, 3] and count < 10_000
    assert bytes_read(source)[0] == RATIOS
    assert bytes_read(source.subset([2, 3, 5]).subset([2, 0])) == ([1.4, 1.5], 0)


def test_concat(tmp_path):
    class Own(sources.Source):
        aspect_ratios = (0.1, 0.2)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"image": b""}

    photos = folder(tmp_path)()
    both = sources.Concat([photos.subset([1, 0]), Own().subset([1]), photos])
    assert both.aspect_ratios.tolist() == [0.5, 2, 0.2, *RATIOS]
    assert both.subset([8, 2]).aspect_ratios.tolist() == [1.4, 0.2]
    assert not both.aspect_ratios.flags.writeable


def test_a_photo_turned_in_place_is_read_again(tmp_path, settled, bytes_read):
    """As `exiftool -P` does it, which keeps the file's length and time."""
    build = folder(tmp_path)
    bytes_read(build())
    path = tmp_path / "1.jpg"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(encode(photo(40, 80), exif=exif(1)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert bytes_read(build()) == ([2, 2, *RATIOS[2:]], before.st_size)

    (tmp_path / "0.jpg").rename(tmp_path / "9.jpg")
    assert bytes_read(build()) == ([2, *RATIOS[2:], 2], len(FILES["0.jpg"]))


def test_a_file_touched_since_the_listing_is_no_bad_sample(tmp_path):
    photos = folder(tmp_path)()
    os.utime(tmp_path / "1.jpg", (1e9, 1e9))
    assert photos.aspect_ratios.tolist() == RATIOS


def test_a_file_whose_clock_has_not_ticked_is_not_cached(tmp_path, monkeypatch, bytes_read):
    monkeypatch.setattr("raydl.storage.stores.local.has_settled", lambda _: False)
    build = folder(tmp_path)
    assert bytes_read(build()) == bytes_read(build())


def test_over_http(tmp_path, settled):
    write(tmp_path, FILES)
    with http.Server(tmp_path) as server:
        for wanted in ([2, 0.5], [0.5, 2]):
            files = {"a.jpg": FILES["0.jpg"], "b.jpg": FILES["1.jpg"]}
            if wanted[0] < 1:
                files = dict(zip(files, reversed(files.values()), strict=True))
            os.utime(as_tar(tmp_path / "a.tar", files), (1e9 + wanted[0] * 10,) * 2)
            assert sources.WebDataset(server.url("a.tar")).aspect_ratios.tolist() == wanted
            shards = sources.WebDataset(server.url("a.tar"))
            server.sent.clear()
            assert shards.aspect_ratios.tolist() == wanted and not server.sent

        urls = [server.url(name) for name in [*FILES, "lost.jpg"]]
        for server.ranges in (False, True):
            shutil.rmtree(os.environ["XDG_CACHE_HOME"])
            listed = sources.Table({"url": [*urls, None]}, files={"image": "{url}"})
            assert listed.aspect_ratios.tolist() == [*RATIOS, 1.4, 1.4]


@pytest.mark.filterwarnings("ignore:.*([Bb]ad sample|[Rr]eplac)")
@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_a_damaged_header_is_a_bad_sample_in_its_turn(kind, tmp_path):
    good = FILES["0.jpg"]
    files = {
        f"{n}.jpg": file for n, file in enumerate([b"", good, b"<html>", good[:99], good, good])
    }
    field = "jpg" if kind == "tar" else "image"
    source = {
        "folder": lambda: sources.ImageFolder(write(tmp_path, files)),
        "tar": lambda: sources.WebDataset(as_tar(tmp_path / "a.tar", files)),
        "zip": lambda: sources.ImageFolder(write_zip(tmp_path / "a.zip", files)),
    }[kind]()
    assert source.aspect_ratios.tolist() == [2] * 6
    resize = T.ResizeToBucket([(16, 16), (8, 16)], field=field)
    options = {
        "sampler": samplers.Grouped(resize.assign(source.aspect_ratios)),
        "transform": [T.Decode(field), resize],
        "last_batch": "drop",
    }
    with pytest.raises(raydl.SampleError):
        list(loader(source, 6, **options))
    (batch,) = loader(source, 6, on_error="replace", max_error_rate=1, **options)
    assert sorted(batch.indices[batch.valid].tolist()) == [1, 4, 5]


def test_a_damaged_zip_member(tmp_path):
    path = write_zip(tmp_path / "a.zip", FILES)
    with zipfile.ZipFile(path) as archive:
        places = [archive.getinfo(name).header_offset for name in ("0.jpg", "4.webp")]
    data = bytearray(path.read_bytes())
    data[places[0]] = 0
    data[places[1] + 36 : places[1] + 60] = b"\xff" * 24
    path.write_bytes(data)
    assert sources.ImageFolder(path).aspect_ratios.tolist() == [5 / 7, 0.5, 1.5, 5 / 7, 5 / 7, 1.4]


def test_which_field(tmp_path):
    wide, tall = FILES["0.jpg"], FILES["1.jpg"]
    samples = [{"depth.png": tall, "jpg": wide, "txt": "a"}, {"depth.png": tall, "png": wide}]
    shards = sources.WebDataset(write_tar(tmp_path / "a.tar", samples))
    assert shards.aspect_ratios.tolist() == [2, 2]
    assert shards.subset([1]).aspect_ratios_of("depth.png").tolist() == [0.5]
    with pytest.raises(ArgumentError, match=r"No field 'image' .* 'depth.png', 'jpg'"):
        shards.aspect_ratios_of("image")
    with pytest.raises(DataError, match="has the header of an image"):
        shards.aspect_ratios_of("txt")

    write(tmp_path, {"edges/a.png": tall, "photos/a.jpg": wide})
    pairs = sources.PairedFiles({"edges": tmp_path / "edges", "image": tmp_path / "photos"})
    assert (pairs.aspect_ratios.tolist(), pairs.aspect_ratios_of("edges").tolist()) == ([2], [0.5])


def test_sources_without_image_files():
    rows = sources.Table({"width": [4], "height": [2]})
    for source in (rows, rows.subset([0]), sources.Concat([rows]), sources.Function(int, 3)):
        assert not hasattr(source, "aspect_ratios")
    with pytest.raises(ArgumentError, match=r'column\("width"\)'):
        T.ResizeToBucket([(8, 8)]).assign(rows.aspect_ratios)


def test_yolo_uses_the_cache(tmp_path, settled, bytes_read):
    write_yolo(tmp_path)
    first, second = (bytes_read(sources.Yolo(tmp_path, split="train")) for _ in range(2))
    assert first[1] > 0 and second == (first[0], 0)


def test_a_cache_that_is_damaged_or_cannot_be_written(tmp_path, settled, monkeypatch):
    build = folder(tmp_path / "photos")
    assert build().aspect_ratios.tolist() == RATIOS
    (stored,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz")
    stored.write_bytes(stored.read_bytes()[:200])
    assert build().aspect_ratios.tolist() == RATIOS
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))
    with pytest.warns(RaydlWarning, match="cannot be cached"):
        assert build().aspect_ratios.tolist() == RATIOS


def cache_of_a_pinned_tar(root, monkeypatch):
    """The tar has the same version on every machine."""
    monkeypatch.setattr(type(LOCAL), "version", lambda *_, **__: (1, 2, 3, 4))
    images = {f"{n}.bmp": encode(photo(4, n), "BMP") for n in (2, 8)} | {"3.bmp": b"damaged"}
    path = as_tar(root / "a.tar", images)
    return sources.WebDataset(path), index_cache.cache_path("sizes", File(LOCAL, str(path)))


def test_the_stored_format(tmp_path, monkeypatch, bytes_read):
    source, cached = cache_of_a_pinned_tar(tmp_path, monkeypatch)
    shutil.copy(FIXTURE, cached)
    assert bytes_read(source) == ([0.5, 2, 0.5], 0)

    with np.load(FIXTURE) as stored:
        np.savez(cached, **{**stored, "stamp": stored["stamp"] + 1, "sizes": stored["sizes"] + 1})
    ratios, count = bytes_read(cache_of_a_pinned_tar(tmp_path, monkeypatch)[0])
    assert ratios == [0.5, 2, 0.5] and count > 0


@pytest.mark.filterwarnings("ignore:.*([Bb]ad sample|[Rr]eplac)")
def test_real_files():
    photos = sources.ImageFolder(real_data("images"))
    resize = T.ResizeToBucket([(32, 32), (24, 40), (40, 24), (8, 64), (64, 8)])
    sampler = samplers.Grouped(resize.assign(photos.aspect_ratios))
    steps = [T.Decode(max_side=100), resize]
    seen = 0
    for batch in loader(photos, 4, sampler=sampler, transform=steps, on_error="replace"):
        height, width = batch["original_size"][batch.valid].double().T
        indices = batch.indices[batch.valid].numpy()
        assert (width / height).tolist() == photos.aspect_ratios[indices].tolist()
        seen += len(width)
    assert seen == (photos.labels == photos.classes.index("ordinary")).sum()
