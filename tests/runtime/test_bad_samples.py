import gzip
import json
import logging
import struct
import zlib

import pytest

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from testbed.writers import write_all, write_tar, write_tfrecord
from tests.helpers.streams import numbers, stream, write_numbers
from tests.helpers.support import (
    AUGMENT,
    check_resumes_anywhere,
    encode,
    loader,
    photo,
    rows,
    run_script,
    shards,
    write_photos,
)

BAD = [3, 4, 11]


@pytest.fixture
def damaged(tmp_path):
    """Twelve photos: as they were, and with three of them spoiled."""
    sound = sources.ImageFolder(write_photos(tmp_path / "sound", {"a": 12}))
    write_photos(tmp_path / "damaged", {"a": 12})
    for index, data in zip(BAD, [b"", b"<html>", sound[11]["image"][:-200]], strict=True):
        (tmp_path / f"damaged/a/{index:03}.jpg").write_bytes(data)
    return sound, sources.ImageFolder(tmp_path / "damaged")


@pytest.mark.parametrize("policy", ["partial", "pad"])
def test_replace_keeps_shapes_and_neighbours(damaged, policy):
    options = {"transform": AUGMENT, "last_batch": policy, "meta": ["valid"]}
    made = loader(damaged[1], 5, on_error="replace", **options)
    for batch, sound in zip(made, loader(damaged[0], 5, **options), strict=True):
        for row, expected in zip(rows(batch), rows(sound), strict=True):
            successor = {3: 5, 4: 5, 11: 0}.get(expected[0])
            assert row == expected if successor is None else row[:2] == (successor, False)
        assert batch["valid"].equal(batch.valid) and batch.global_size == batch.valid.sum()
    assert "3 bad samples" in made.stats() and all(f"{n:03}.jpg" in made.stats() for n in BAD)


def test_replacements_follow_the_one_rule(damaged):
    def build():
        return loader(damaged[1], 8, transform=AUGMENT, on_error="replace", last_batch="pad")

    run = check_resumes_anywhere(build, 4)
    assert sorted(row[0] for step in run[:2] for row in step[2]) == sorted(
        set(range(12)) - set(BAD)
    )
    halves = [next(iter(shard)) for shard in shards(build(), 2)]
    assert rows(halves[0]) + rows(halves[1]) == rows(next(iter(build())))
    assert halves[0].global_size is None


def test_replace_through_readers_that_divide_each_step(damaged, cluster):
    options = {"transform": AUGMENT, "on_error": "replace", "sampler": samplers.Blocks(lanes=2)}
    with loader(damaged[1], 5, readers=raydl.Readers(per_shard=2), **options) as made:
        shard = made.iterator()
        assert list(map(rows, shard)) == list(map(rows, loader(damaged[1], 5, **options)))
        assert sorted(bad["index"] for bad in shard.metrics()["latest_bad_samples"]) == BAD


def test_a_stream_drops_bad_rows_and_masks_bad_images(damaged, tmp_path):
    def fussy(row):
        return {"n": row["n"], "inverse": 1 / (row["n"] % 5)}

    folder = write_numbers(tmp_path / "numbers", [20])
    with pytest.raises(raydl.SampleError, match="Sample 1 .*000.jsonl.*ZeroDivisionError"):
        list(stream(folder, preprocess=fussy))
    made = stream(folder, 4, {"on_error": "replace"}, preprocess=fussy)
    assert [len(batch["n"]) for batch in made] == [4] * 4 and "4 bad samples" in made.stats()

    write_all(tmp_path, [{**sample, "label": n} for n, sample in enumerate(damaged[1])])
    batches = list(
        stream(
            tmp_path / "parquet",
            4,
            {"on_error": "replace", "transform": [*AUGMENT, T.Rename({"label": "n"})]},
        )
    )
    assert numbers(batches) == sorted(set(range(12)) - set(BAD)) and {
        len(b["n"]) for b in batches
    } == {4}


def test_the_log_is_rate_limited_and_mostly_bad_data_stops_the_job(caplog, tmp_path):
    def every(period):
        return sources.Function(lambda index: 1 / (index % period == 0), 1000)

    tolerated = loader(every(3), 50, on_error="replace", max_error_rate=0.8)
    with caplog.at_level(logging.WARNING, "raydl"):
        assert sum(batch.global_size for batch in tolerated) == 334
    assert len(caplog.records) == 5 and tolerated.stats().count("  sample ") == 100
    with pytest.raises(
        raydl.RaydlError, match=r"\d\d% of recent.*max_error_rate=0.5.*ZeroDivision"
    ):
        list(loader(every(3), 50, on_error="replace"))
    with pytest.raises(raydl.RaydlError, match="nothing can replace it"):
        list(loader(every(3).subset([1, 2]), 2, on_error="replace"))
    with pytest.raises(raydl.RaydlError, match="100% of recent"):
        list(
            stream(
                write_numbers(tmp_path, [200]),
                4,
                {"on_error": "replace"},
                preprocess=lambda row: row["x"],
                repeat=True,
            )
        )


def test_a_failing_network_in_user_code_is_retried_and_never_replaced():
    faults = [ConnectionResetError(), TimeoutError(), OSError(5, "Input/output error")]

    def flaky(index):
        if faults and index == 2:
            raise faults.pop()
        return index

    (batch,) = loader(sources.Function(flaky, 4), 4, on_error="replace")
    assert batch.valid.all() and not faults
    hurried = {"on_error": "replace", "readers": raydl.Readers(per_shard=0, timeout=0.1)}
    for fault in (ConnectionResetError(), PermissionError()):
        faults[:] = [fault] * 1000
        for source, steps in [(sources.Function(flaky, 4), []), (range(4), [T.Map(flaky, "item")])]:
            with pytest.raises(OSError, match=f"Cannot read.*{type(fault).__name__}"):
                list(loader(source, 4, transform=steps, **hurried))


def test_an_image_that_changed_or_vanished_is_named(tmp_path):
    found = sources.ImageFolder(write_photos(tmp_path, {"a": 2}))
    (tmp_path / "a/000.jpg").write_bytes(encode(photo(9, 9)))
    (tmp_path / "a/001.jpg").unlink()
    for index, message in enumerate(["000.jpg has changed", "001.jpg does not exist"]):
        with pytest.raises(raydl.SampleError, match=message):
            found[index]


def test_damage_inside_a_jpeg_is_judged_alike_for_every_crop():
    sound = encode(photo(160, 160))
    for junk in (
        b"\xff\xc4\x00\x02",
        b"\xff\xc0",
        b"\xff\xd8",
        b"\xff\x07",
        bytes(40),
        b"\xff\xd9",
    ):
        data = sound[:-1500] + junk + sound[-1500:]
        verdicts = set()
        for top in (0, 152):
            steps = [T.Decode(), T.Crop(top, 0, 8, 8)]
            (batch,) = loader(
                [{"image": data}, {"image": sound}], 2, transform=steps, on_error="replace"
            )
            verdicts.add(tuple(batch.valid.tolist()))
        assert len(verdicts) == 1, junk


def test_absurd_inputs_are_refused_under_a_memory_limit(tmp_path):
    jpeg, png = encode(photo()), encode(photo(), "PNG")
    at = jpeg.index(b"\xff\xc0") + 5
    (tmp_path / "huge.jpg").write_bytes(
        jpeg[:at] + struct.pack(">HH", 65000, 65000) + jpeg[at + 4 :]
    )
    header = b"IHDR" + struct.pack(">II", 90000, 90000) + png[24:29]
    (tmp_path / "huge.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    (tmp_path / "sliver.png").write_bytes(encode(photo(1, 30000), "PNG"))
    (tmp_path / "bomb.jsonl.gz").write_bytes(
        gzip.compress(b"1" * (1 << 24)) * 256
    )  # One 4 GB line.
    output = run_script(
        """
import json, resource, sys, raydl
from raydl import sources, transforms as T
import raydl.imaging.backends.reference
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
images = sources.ImageFolder(sys.argv[1])
cases = [(images.subset([n]), [T.Decode(), T.Resize(512)]) for n in range(3)]
here = raydl.Readers(per_shard=0)
for source, steps in [*cases, (sources.Stream(sys.argv[1], shuffle_buffer=0), [])]:
    try:
        list(raydl.Loader(source, global_batch_size=1, transform=steps, readers=here))
    except raydl.RaydlError as error:
        print(json.dumps(str(error)))
""",
        tmp_path,
    )
    expected = [
        "65000x65000 pixels",
        "exceeds limit",
        "would blow",
        "line 1 is larger than max_record_bytes",
    ]
    for line, part in zip(output.splitlines(), expected, strict=True):
        assert part in json.loads(line)


def test_the_caps_are_adjustable(tmp_path, photos):
    with pytest.raises(raydl.SampleError, match=r"max_pixels=100\)"):
        list(loader(photos, 2, transform=[T.Decode(max_pixels=100)]))
    tar = write_tar(tmp_path / "a.tar", [{"bin": bytes(size)} for size in (10, 999)])
    record = write_tfrecord(tmp_path / "a.tfrecord", [{"x": (bytes(n), "byte")} for n in (10, 999)])
    for build, path in [(sources.WebDataset, tar), (sources.TFRecord, record)]:
        assert build(path)[1] and build(path, max_record_bytes=100)[0]
        with pytest.raises(raydl.SampleError, match="max_record_bytes=100"):
            build(path, max_record_bytes=100)[1]
        with pytest.raises(raydl.RaydlError, match="larger than max_record_bytes"):
            list(stream(path, max_record_bytes=100))
