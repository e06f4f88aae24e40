"""A hit in the cache reads no file, and yet a changed file is noticed."""

import os
import shutil
import time

import pytest
from fsspec.implementations.local import LocalFileSystem

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.storage import stores
from testbed.writers import TFRECORD_COLUMNS, write_all, write_parquet, write_tar
from tests.helpers.support import AUGMENT, encode, loader, photo, rows

KINDS = {
    "photos": sources.ImageFolder,
    "tar": sources.WebDataset,
    "tfrecord": lambda path, **options: sources.TFRecord(path, TFRECORD_COLUMNS, **options),
    "parquet": sources.Parquet,
    "paths": lambda path, **options: sources.Table(
        {"n": range(9)}, files={"image": f"{path.parent}/photos/bee/{{n:03}}.jpg"}, **options
    ),
}
STEPS = [T.Rename({"jpg": "image", "image": "image"}), *AUGMENT]
CACHED = raydl.Readers(per_shard=0, cache="60MB")
on_both_stores = pytest.mark.parametrize(
    "filesystem", [None, LocalFileSystem()], ids=["local", "remote"]
)


@pytest.fixture
def root(tmp_path, folder, photos):
    shutil.copytree(folder, tmp_path / "photos")
    write_all(tmp_path, list(photos))
    time.sleep(0.05)  # A file that has only just been written is not trusted to stay.
    return tmp_path


def epoch(made):
    """Its batches, and the bytes read for them."""
    before = made.metrics()["bytes_read"]
    return list(map(rows, made)), made.metrics()["bytes_read"] - before


def overwrite(path, seed):
    """With another image of the same length."""
    path.write_bytes(encode(photo(16, 16, seed)).ljust(path.stat().st_size, b"\0"))


@on_both_stores
@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_reads_nothing(root, kind, filesystem):
    source = KINDS[kind](root / kind, filesystem=filesystem)
    with loader(source, 4, transform=STEPS, readers=CACHED) as made:
        plain = loader(source, 4, transform=STEPS)
        for number in range(3):
            batches, read = epoch(made)
            assert batches == epoch(plain)[0] and bool(read) == (number == 0)
        assert made.metrics()["cache_hits"] == 2 * len(source)


def test_subsets_and_joined_sources(root):
    source = sources.Concat([KINDS["photos"](root / "photos").subset([3, 1, 20])] * 2)
    with loader(source, 2, transform=AUGMENT, readers=CACHED) as made:
        plain = loader(source, 2, transform=AUGMENT)
        assert epoch(made)[0] == epoch(plain)[0]
        assert epoch(made) == (epoch(plain)[0], 0)


@on_both_stores
@pytest.mark.parametrize("kind", ["photos", "paths"])
def test_a_file_that_is_written_again_is_read_again(root, kind, filesystem):
    source, path = KINDS[kind](root / kind, filesystem=filesystem), root / "photos/bee/004.jpg"
    options = {"transform": AUGMENT, "sampler": raydl.samplers.Sequential()}
    with loader(source, 1, readers=CACHED, **options) as made:
        for seed in range(3):
            plain = loader(source, 1, **options)
            plain.set_epoch(2 * seed)
            assert epoch(made)[0] == epoch(plain)[0]
            assert epoch(made) == (epoch(plain)[0], 0)
            before = path.stat()
            overwrite(path, seed)
            if filesystem is None:  # As `cp -p` and rsync leave it.
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            time.sleep(0.05)


@on_both_stores
@pytest.mark.parametrize("kind", ["tar", "tfrecord", "photos"])
def test_a_file_that_is_gone_or_no_longer_fits_its_index_is_an_error(
    root, kind, filesystem, monkeypatch
):
    monkeypatch.setattr(stores, "_SECONDS_BETWEEN_STATS", 0)
    source = KINDS[kind](root / kind, filesystem=filesystem)
    with loader(
        source, 1, transform=STEPS, readers=CACHED, sampler=raydl.samplers.Sequential()
    ) as made:
        epoch(made)
        last = max(path for path in (root / kind).rglob("*.*"))
        last.unlink() if kind == "photos" else last.write_bytes(last.read_bytes())
        with pytest.raises(raydl.RaydlError, match=last.name):
            epoch(made)


def test_a_file_is_not_trusted_until_its_clock_has_ticked(root, monkeypatch):
    path = root / "photos/bee/004.jpg"
    entry, changed = stores.Entry(str(path), None), path.stat().st_ctime_ns
    for delay, is_trusted in ((1_000_000, False), (3_000_000_000, True)):
        monkeypatch.setattr(time, "time_ns", lambda delay=delay: changed + delay)
        assert (stores.LOCAL.version(entry, in_parts=False) is not None) == is_trusted


def test_loaders_with_other_options_share_pixels_but_not_samples(root):
    files = [encode(photo(seed=n)) for n in range(4)]
    path = write_parquet(root / "gaps.parquet", {"image": files, "label": [1, None, 3, None]})
    time.sleep(0.05)
    made = [
        loader(sources.Parquet(path, fill_null={"label": fill}), 4, transform=steps, readers=CACHED)
        for fill, steps in ((7, AUGMENT), (8, AUGMENT), (8, [T.Decode(mode="L"), AUGMENT[1]]))
    ]
    for _ in range(2):
        batches = [batch for each in made for batch in each]
        assert [batch["label"].max() for batch in batches] == [7, 8, 8]
        assert [batch["image"].shape[1] for batch in batches] == [3, 3, 1]
    assert made[1].metrics()["cache_misses"] == 0


def test_an_image_named_by_a_path_is_always_read(root):
    path = root / "photos/bee/004.jpg"
    source = sources.WebDataset(
        write_tar(root / "a.tar", [{"json": {"bytes": None, "path": str(path)}}])
    )
    steps = [T.Rename({"json": "image"}), *AUGMENT]
    time.sleep(0.05)
    with loader(source, 1, transform=steps, readers=CACHED) as made:
        plain = loader(source, 1, transform=steps)
        for seed in range(3):
            assert epoch(made)[0] == epoch(plain)[0]
            overwrite(path, seed)


def test_labels_still_follow_their_image():
    exif = photo().getexif()
    exif[0x0112] = 6
    files = [encode(photo(seed=n), exif=exif) for n in range(4)]
    table = sources.Table({"image": files, "boxes": [[[1.0, 2, 30, 40]]] * 4})
    steps = [T.Decode(boxes="boxes", max_side=40), *AUGMENT[1:]]
    with loader(table, 2, transform=steps, readers=CACHED) as made:
        plain = loader(table, 2, transform=steps)
        for _ in range(3):
            assert epoch(made)[0] == epoch(plain)[0]
        assert made.metrics()["cache_hits"] == 8


def test_large_fields_do_not_take_the_images_room():
    table = sources.Table(
        {"image": [encode(photo(seed=n)) for n in range(9)], "extra": [bytes(50_000)] * 9}
    )
    with loader(
        table, 3, transform=AUGMENT, readers=raydl.Readers(per_shard=0, cache=120_000)
    ) as made:
        epoch(made), epoch(made)
        assert made.metrics()["cache_hits"] == 9
