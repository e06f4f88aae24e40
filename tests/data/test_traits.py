"""A source behaves alike whether it is read directly or through a wrapper."""

import dataclasses
import json

import numpy as np
import pytest

import raydl
from raydl import sources
from raydl import transforms as T
from raydl.data.traits import Traits
from raydl.sources.base import data_of, stream_summary
from testbed.writers import write_tar
from tests.helpers.streams import write_documents
from tests.helpers.support import encode, loader, photo, write_photos

WRAPPERS = {
    "subset": lambda source: source.subset(range(len(source))),
    "Concat": lambda source: sources.Concat([source, source]),
    "Mix": lambda source: sources.Mix([source, source]),
}


def tar_of(path, members):
    write_tar(path, members)
    return sources.WebDataset(path)


def lines_of(path, values):
    path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    return sources.Stream(path, shuffle_buffer=0)


def test_joining_has_a_rule_for_every_trait():
    changed = {bool: True, int: 5, str: "line", tuple: ("x",), type(None): "they disagree"}
    fields = dataclasses.fields(Traits)
    traits = Traits(**{field.name: changed[type(field.default)] for field in fields})
    assert Traits.joined([traits]) == traits
    assert Traits.joined([Traits()]) == Traits()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_sample_that_lacks_a_member_is_a_bad_one(tmp_path, wrap):
    members = [{"txt": b"a", "cls": b"1"} for _ in range(32)]
    del members[20]["cls"]
    with pytest.raises(raydl.SampleError, match="it lacks"):
        list(loader(wrap(tar_of(tmp_path / "a.tar", members)), 4))


@pytest.mark.parametrize("join", [sources.Concat, sources.Mix])
def test_a_source_with_fewer_fields_than_another_has_no_bad_samples(tmp_path, join):
    labelled = tar_of(tmp_path / "a.tar", [{"txt": b"a", "cls": b"1"}] * 8)
    unlabelled = tar_of(tmp_path / "b.tar", [{"txt": b"b"}] * 8)
    texts = {batch["txt"][0] for batch in loader(join([labelled, unlabelled]), 1)}
    assert texts == {"a", "b"}


def test_a_mix_knows_its_integers_before_the_first_batch_and_counts_lines(tmp_path):
    whole = lines_of(tmp_path / "a.jsonl", range(8))
    mix = loader(sources.Mix([whole, whole]), 4)
    traits = mix._pipeline.order.data.traits
    assert traits.integer_fields == ("x",)
    assert traits.row_noun == "line"


def test_a_mix_of_integers_and_fractions_has_floats(tmp_path):
    whole = lines_of(tmp_path / "a.jsonl", range(8))
    halves = lines_of(tmp_path / "b.jsonl", [n + 0.5 for n in range(8)])
    assert all(batch["x"].is_floating_point() for batch in loader(sources.Mix([whole, halves]), 1))


def test_a_mix_and_a_pack_show_the_files_of_their_sources(tmp_path):
    stream = sources.Stream(write_documents(tmp_path, [[1, 2]] * 6, files=3), shuffle_buffer=0)
    assert stream_summary(sources.Pack(stream, 4))["files"] == 3
    assert stream_summary(sources.Mix([stream, stream]))["files"] == 6


def test_a_concat_knows_which_samples_are_repeats():
    table = sources.Table({"x": range(4)})
    both = data_of(sources.Concat([table.subset([3, 3, 0]), table]))
    ids = both.sample_ids(np.arange(7)).tolist()
    assert ids[0] == ids[1]
    assert len(set(ids)) == 6


def test_a_bad_sample_is_named_by_its_file_with_an_image_cache(tmp_path):
    root = write_photos(tmp_path, {"a": 3})
    (root / "a" / "001.jpg").write_bytes(encode(photo())[:20])
    readers = raydl.Readers(per_shard=0, cache="10MB")
    steps = [T.Decode(), T.Resize((8, 8))]
    with (
        loader(sources.ImageFolder(root), 3, transform=steps, readers=readers) as made,
        pytest.raises(raydl.SampleError, match=r"001\.jpg"),
    ):
        list(made)
