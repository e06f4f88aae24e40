"""A state notices files and code that changed, although every name, size and setting stayed."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import raydl
from raydl import collate, sources
from tests.helpers import release_2_cases, release_cases
from tests.helpers.support import loader, write_photos

FORMAT_3 = Path(__file__).parents[1] / "fixtures" / "states_format_3.json"
LISTS = {"collate": {"input_ids": collate.List()}}


def write_texts(folder, word="word", files=2, rows=40):
    folder.mkdir(exist_ok=True)
    for file in range(files):
        lines = (json.dumps({"text": f"{word} {file} {row}"}) + "\n" for row in range(rows))
        (folder / f"{file}.jsonl").write_text("".join(lines))
    return folder


def by_bytes(row):
    return {"input_ids": list(row["text"].encode())}


def by_words(row):
    return {"input_ids": [len(word) for word in row["text"].split()]}


def stream(folder, *functions):
    return sources.Stream(folder, shuffle_buffer=8, preprocess=functions)


def state_of(source, **options):
    saved = loader(source, 4, **options)
    next(iter(saved))
    return json.loads(json.dumps(saved.state_dict()))


def refusal(state, source, **options):
    with pytest.raises(raydl.StateMismatchError) as caught:
        loader(source, 4, **options).load_state_dict(state)
    return str(caught.value)


def resumes(state, source, **options):
    resumed = loader(source, 4, **options)
    resumed.load_state_dict(state)
    return next(iter(resumed)).step == state["step"]


def test_the_error_names_the_source_whose_tokenizer_changed(tmp_path):
    web, code = write_texts(tmp_path / "web"), write_texts(tmp_path / "code")

    def packed(tokenize):
        return sources.Pack(sources.Mix([stream(web, by_bytes), stream(code, tokenize)]), 16)

    state = state_of(packed(by_bytes))
    message = refusal(state, packed(by_words))
    assert "source 1, Stream(2 files in" in message and "code/" in message
    assert "gives other rows" in message and "source 0" not in message
    assert resumes(state, packed(lambda row: {"input_ids": np.array(by_bytes(row)["input_ids"])}))


@pytest.mark.parametrize("word", ["draw", "a longer word"])
def test_the_error_names_the_source_whose_file_changed(tmp_path, word):
    web, code = write_texts(tmp_path / "web"), write_texts(tmp_path / "code")

    def mix():
        return sources.Mix([stream(web), sources.Mix([stream(web), stream(code)])])

    state = state_of(mix())
    write_texts(code, word, files=1)
    message = refusal(state, mix())
    assert message.count("has other bytes") == 1 and "source 1.1, Stream(" in message


def test_a_filter_that_keeps_other_rows_is_noticed(tmp_path):
    def keeping(digit):
        return stream(
            write_texts(tmp_path), lambda row: {"x": 0.5} if digit in row["text"][-1] else None
        )

    assert "gives other rows" in refusal(state_of(keeping("1")), keeping("2"))


def test_the_fingerprint_of_a_batched_function_counts(tmp_path):
    def marked(name):
        def unchanged(rows):
            return rows

        unchanged.fingerprint = name
        return stream(write_texts(tmp_path), sources.batched(unchanged))

    state = state_of(marked("v1"))
    assert resumes(state, marked("v1")) and "gives other rows" in refusal(state, marked("v2"))


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, self.start + 100))


@pytest.mark.parametrize(
    "build",
    [
        Counting,
        lambda start: sources.Pack(sources.Function(lambda n: {"input_ids": [start, n]}, 99), 4),
    ],
)
def test_other_rows_from_the_users_own_dataset_are_noticed(build):
    state = state_of(build(0))
    assert resumes(state, build(0)) and "gives other rows" in refusal(state, build(7))


@pytest.mark.parametrize("wrap", [lambda source: source, lambda s: sources.Concat([s, s])])
@pytest.mark.parametrize("count", [1_000, 3_000_000])
def test_token_files_of_the_same_size_are_told_apart(tmp_path, wrap, count):
    def tokens(seed):
        np.save(tmp_path / "0.npy", np.random.default_rng(seed).integers(0, 999, count, "uint16"))
        return wrap(sources.Tokens(tmp_path, 8).subset(range(100)))

    state = state_of(tokens(0))
    assert resumes(state, tokens(0)) and "has other bytes" in refusal(state, tokens(1))


def test_a_foreign_sampler_with_other_indices_is_noticed():
    def sampler(start):
        return {"sampler": torch.utils.data.SubsetRandomSampler(range(start, start + 50))}

    state = state_of(range(100), **sampler(0))
    assert resumes(state, range(100), **sampler(0))
    assert "gives other indices" in refusal(state, range(100), **sampler(50))
    loader(range(100), 6, **sampler(0)).load_state_dict(state, rebatch=True)


def test_the_message_gives_a_way_on_that_works(tmp_path):
    state = state_of(stream(write_texts(tmp_path)))
    repaired = stream(write_texts(tmp_path, "Word"))
    assert 'remove "digests"' in refusal(state, repaired)
    del state["digests"]
    assert resumes(state, repaired)


def test_data_may_move_and_be_compressed_again(tmp_path):
    def build(name, time):
        folder = tmp_path / name
        folder.mkdir()
        lines = "".join(f'{{"file": "{n}.jpg"}}\n' for n in range(40))
        (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=time))
        return stream(folder, lambda row: {"path": f"{folder}/{row['file']}", "time": time / 3})

    assert resumes(state_of(build("here", 1)), build("there", 2))

    photos = write_photos(tmp_path / "photos", {"a": 5, "b": 5})
    state = state_of(sources.ImageFolder(photos))
    assert resumes(state, sources.ImageFolder(shutil.copytree(photos, tmp_path / "copy")))


def test_a_function_with_its_own_unseeded_noise_still_resumes(tmp_path):
    def noisy(row):
        return {**row, "noise": np.random.default_rng().integers(1 << 60)}

    state = state_of(stream(write_texts(tmp_path), noisy))
    assert state["digests"].keys() == {"files"} and resumes(state, stream(tmp_path, noisy))


def test_nothing_is_probed_between_epochs(tmp_path):
    saved = loader(stream(write_texts(tmp_path), by_bytes), 4, **LISTS)
    list(saved)
    state = saved.state_dict()
    assert "digests" not in state and resumes(state, stream(tmp_path, by_words), **LISTS)


def test_stored_states_of_format_3_load_and_are_still_what_is_saved(tmp_path):
    cases = release_2_cases.cases(release_cases.unpack(tmp_path, release_2_cases.FIXTURES))
    cases["foreign sampler"] = (lambda: (range(99), {"sampler": list(range(98, 0, -1))}), ())
    for name, state in json.loads(FORMAT_3.read_text()).items():
        build, _ = cases[name]
        made = release_cases.make_loader(build)
        made.load_state_dict({**state, "step": 0})  # A run keeps the order that it began with.
        saved = release_cases.steps_of(made, 2)[-1][1]
        assert {name: saved[name] for name in state} | {"format_version": 3} == state
        release_cases.make_loader(build).load_state_dict(state)
