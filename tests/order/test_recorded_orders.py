"""Users' checkpoints depend on these recordings. A failure here means a broken promise.

`python -m tests.order.test_recorded_orders NAME` records new features in a new file,
`order_v1_NAME.json`. It changes no recording.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from raydl import samplers, sources
from raydl import transforms as T
from raydl.core.randomness import Draws
from tests.helpers import sampler_cases
from tests.helpers.pixels import recorded
from tests.helpers.support import encode, loader, photo

FIXTURE = Path(__file__).parents[1] / "fixtures" / "order_v1.json"
LOADERS = {
    name: lambda name=name: sampler_cases.case(name, seed=5) for name in sampler_cases.BUILT_IN
}
LOADERS["a billion"] = lambda: loader(range(10**9), 4)
LOADERS["large classes"] = lambda: loader(
    range(9**5), 4, sampler=samplers.Balanced(np.arange(9**5) % 9)
)
LOADERS["large groups"] = lambda: loader(
    range(9**5), 4, sampler=samplers.Grouped(np.arange(9**5) ** 2 % 7)
)
LOADERS["short groups"] = lambda: loader(
    range(26), 4, sampler=samplers.Grouped([*"edcba" * 5, "f"])
)
LOADERS["split"] = lambda: loader(sources.Function(int, 40).split([0.7, 0.3], [0, 1] * 20)[0], 4)
LOADERS["blocks"] = lambda: loader(
    range(70), 8, sampler=samplers.Blocks(shuffle_buffer=24, lanes=4)
)
LOADERS["stream"] = lambda: loader(
    sources.Stream(
        FIXTURE.parent / "stream", shuffle_buffer=12, lanes=2, repeat=True, preprocess=sometimes
    ),
    4,
)
TRANSFORMS = {
    "the other random steps": lambda: [
        T.RandomShortestSize([20, 30, 40]),
        T.RandomVerticalFlip(),
        T.RandomAffine(10, (0.1, 0.2), (0.9, 1.1), 5),
        T.ColorJitter(0.1, 0.2, 0.3, 0.4),
        T.GaussianBlur(3),
        T.RandomErasing(0.9, (0.002, 0.004), value="random"),
    ],
    "crops and flips": lambda: [
        T.RandomResizedCrop(32),
        T.RandomCrop(20, padding=2),
        T.RandomHorizontalFlip(),
    ],
}


def sometimes(row):
    return row if random.random() < 0.8 else None


def next_batches(made):
    passes = itertools.chain.from_iterable(itertools.repeat(made))
    return [
        [b.epoch, b.step, b.seed, *(b["n"] if b.indices is None else b.indices).tolist()]
        for b in itertools.islice(passes, 6)
    ]


def record_loader(name):
    made = LOADERS[name]()
    start = next_batches(made)
    state = made.state_dict()
    made.load_state_dict(state)
    return {"start": start, "state": state, "rest": next_batches(made)}


def record_transform(name):
    file = encode(photo())
    steps = [T.Decode(), *TRANSFORMS[name]()]
    # Just the numbers, to six places: a C library may round a sine's last bit its own way.
    texts = (repr(recorded(steps, file, key)) for key in range(3))
    return [[round(float(n), 6) for n in re.findall(r"(?<!\w)-?\d+\.?\d*", t)] for t in texts]


def record_keys():
    made = sampler_cases.case("shuffled", seed=5)
    rows = made._own._dispatcher.requests(2, needed=True).by_reader[0].rows
    keys = rows.cut(1, 2).keys(5).tolist()
    return [keys, Draws(keys[0], 1, "cams.0.image").uniform()]


def recordings():
    files = FIXTURE.parent.glob("order_v1*.json")
    return {name: each for file in files for name, each in json.loads(file.read_text()).items()}


@pytest.mark.parametrize("name", LOADERS)
def test_orders_and_saved_states(name):
    recording = recordings()[name]
    assert next_batches(LOADERS[name]()) == recording["start"]
    restored = LOADERS[name]()
    restored.load_state_dict(recording["state"])
    assert next_batches(restored) == recording["rest"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_random_parameters(name):
    assert record_transform(name) == recordings()[name]


def test_sample_keys():
    assert record_keys() == recordings()["keys"]


if __name__ == "__main__":
    fresh = {name: record_loader(name) for name in LOADERS} | {"keys": record_keys()}
    fresh |= {name: record_transform(name) for name in TRANSFORMS}
    new = {name: value for name, value in fresh.items() if name not in recordings()}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in new.items())
    with FIXTURE.with_stem(f"order_v1_{sys.argv[1]}").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
