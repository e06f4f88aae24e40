"""What users saved with a release resumes with the same bytes. These fixtures never change."""

import json

import pytest

from tests.helpers import release_2_cases, release_cases

RECORDED = release_cases.recordings() | release_cases.recordings(release_2_cases.FIXTURES)
# Where a lane ends, order 1 left its positions empty. This has `rest_of_the_epoch` for such states.
ENDS = json.loads((release_cases.FIXTURES.parent / "lane_ends.json").read_text())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    found = {}
    for release in (release_cases, release_2_cases):
        root = release_cases.unpack(tmp_path_factory.mktemp("release"), release.FIXTURES)
        found |= release.cases(root)
    return found


def in_format(version, state):
    """Without what later formats have added."""
    older = {**state, "format_version": version}
    for name in ("digests", "mix", "notes"):
        older.pop(name, None)
    if version == 1:
        older["fingerprint"].pop("content", None)
    return older


def check(name, build, per_shard=0):
    for recording in RECORDED[name][-1 if per_shard else 0 :]:
        ends = ENDS.get(name, {}).get(str(recording["state"]["step"]))
        with release_cases.make_loader(build, per_shard) as loader:
            loader.load_state_dict(recording["state"])
            digests, states = zip(
                *release_cases.steps_of(loader, len(recording["next"])), strict=True
            )
            if ends:
                full, rows = ends
                assert list(digests[:full]) == recording["next"][:full]
                loader.load_state_dict(recording["state"])
                assert release_cases.rest_of_the_epoch(loader)[1] == rows
                continue
        assert list(digests) == recording["next"]
        later = recording["later_state"]
        assert in_format(later["format_version"], states[-1]) == later


@pytest.mark.parametrize("name", [name for name in RECORDED if name != "RayDataset"])
def test_a_released_state_resumes(cases, name, monkeypatch):
    # Order 1 ended a mix before its shortest source, so it has no record of the rows that follow.
    monkeypatch.setattr("raydl.sources.mix.rounds.next_round", lambda *_: None)
    check(name, cases[name][0])


@pytest.mark.parametrize(
    "name", ["RayDataset", "Parquet in lanes", "stream of padded ends", "stream of jsonl, filtered"]
)
def test_it_resumes_on_reader_actors(cluster, cases, name):
    check(name, cases[name][0], per_shard=2)


def test_every_case_is_recorded_and_the_cursors_count_blocks(cases):
    assert cases.keys() == RECORDED.keys()
    for name, recordings in RECORDED.items():
        cursors = [cursor for each in recordings for cursor in each["state"].get("lanes", [])]
        if name.startswith("stream") and name != "stream of images":
            assert any(cursor[3:4] > [0] for cursor in cursors), name
