"""States of format 4 go on with the batches that followed them. The fixture never changes."""

import hashlib
import itertools
import json
from pathlib import Path

import pytest

from raydl import sources
from tests.helpers.streams import document, write_documents
from tests.helpers.support import loader

FIXTURE = Path(__file__).parents[1] / "fixtures" / "states_format_4.json"


def write_data(root):
    documents = [document(number, 1 + number * 7 % 23) for number in range(1, 900)]
    write_documents(root / "web", documents[:512], 256)
    write_documents(root / "code", documents[512:700], 8)
    write_documents(root / "uneven", documents[700:], 9)
    (root / "large").mkdir()
    for number in range(2):
        rows = ({"input_ids": [number, n], "text": "x" * (n * 37 % 9000)} for n in range(1100))
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (root / "large" / f"{number}.jsonl").write_text(lines, newline="\n")
    return root


def cases(root):
    """Each has the loaders that the run has had. The state is of the last."""

    def stream(name, repeat=True, **options):
        return sources.Stream(root / name, shuffle_buffer=64, repeat=repeat, **options)

    def packed(size, split=True, **weights):
        mix = sources.Mix({name: stream(name) for name in weights}, weights)
        return loader(sources.Pack(mix, 16, split=split), size)

    def large(name, size):
        return loader(stream(name, columns=["input_ids"]), size)

    def finite():
        mix = sources.Mix([stream("code", False), stream("uneven", False)], [188, 199])
        return loader(sources.Pack(mix, 16), 2)

    return {
        "remixed, with notes": [
            lambda: packed(2, split=False, web=3, code=1),
            lambda: packed(2, split=False, uneven=1, web=1),
        ],
        "in a later round": [finite],
        "divided files": [lambda: large("large/0.jsonl", 4)],
        "appended and grown": [lambda: large("large/0.jsonl", 2), lambda: large("large", 32)],
        "a mix grown to 128 lanes": [
            lambda: packed(4, web=3, code=1),
            lambda: packed(128, web=3, code=1),
        ],
    }


def digests(made, steps):
    batches = itertools.islice(made, steps)
    listed = (json.dumps(batch["input_ids"].tolist()) for batch in batches)
    return [hashlib.sha256(text.encode()).hexdigest()[:12] for text in listed]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("format-4"))


@pytest.mark.parametrize("name", list(cases(Path())))
def test_it_goes_on_with_the_same_batches(root, name):
    recorded = json.loads(FIXTURE.read_text())[name]
    made = cases(root)[name][-1]()
    made.load_state_dict(recorded["state"])
    assert digests(made, len(recorded["next"])) == recorded["next"]
