"""States of mixed, packed, iterable and rebatched runs, as they were first written."""

import json
from pathlib import Path

import numpy as np
import pytest

from raydl import sources
from tests.helpers.release_cases import steps_of
from tests.helpers.support import loader

STORED = Path(__file__).parents[1] / "fixtures" / "states_format_2_language.json"
NAMES = ["mix", "pack", "fitted", "packs mixed", "iterable", "tokens", "rebatched"]


class Counting:
    def __iter__(self):
        return ({"n": n} for n in range(300))


def build(name, root):
    documents = [[1000 * d + t for t in range(d * 7 % 23)] for d in range(240)]
    for number in range(8):
        lines = (json.dumps({"input_ids": each}) for each in documents[number:160:8])
        (root / f"{number}.jsonl").write_text("\n".join(lines))
    np.arange(999, dtype="<u2").tofile(root / "tokens.bin")
    web = sources.Stream(root / "*.jsonl", shuffle_buffer=16, repeat=True)
    table = sources.Table({"input_ids": documents[160:]})
    mix = sources.Mix([web, table], [0.7, 0.3])
    numbers = [sources.Table({"n": range(size)}) for size in (9, 70)]
    source = {
        "mix": sources.Mix(numbers, [1, 2], "longest"),
        "pack": sources.Pack(mix, 16, eos=1),
        "fitted": sources.Pack(mix, 16, split=False),
        "packs mixed": sources.Mix([sources.Pack(web, 16), sources.Pack(table, 16)]),
        "iterable": sources.Iterable(Counting(), lanes=2),
    }.get(name, sources.Tokens(root / "tokens.bin", 8, "uint16"))
    return loader(source, 4)


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_in_the_same_order(tmp_path, name):
    stored, made = json.loads(STORED.read_text())[name], build(name, tmp_path)
    made.load_state_dict(stored["state"])
    steps = 20 if name == "packs mixed" else 30  # Then a lane ends, whose positions were empty.
    assert [digest for digest, _ in steps_of(made, steps)] == stored["next"][:steps]
