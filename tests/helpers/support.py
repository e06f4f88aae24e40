"""Data to test on, and ways to compare runs."""

import hashlib
import io
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import raydl
from raydl import transforms as T
from raydl.core import tree

REPOSITORY = Path(__file__).parents[2]
AUGMENT = [T.Decode(), T.RandomResizedCrop(16), T.RandomHorizontalFlip()]
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
IN_PROCESS = raydl.Readers(per_shard=0)


def real_data(name):
    """Real photos, where a copy lies beside the checkout."""
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"no {name} beside the checkout")
    return path


def photo(height=48, width=64, seed=0):
    """Smooth shapes with some grain, like a photograph."""
    chance = np.random.default_rng(seed)
    coarse = Image.fromarray(chance.integers(0, 256, (6, 8, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    grain = chance.integers(-12, 13, smooth.shape)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_photos(root, counts):
    seed = 0
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            seed += 1
            photo(40 + seed % 17, 70 - seed % 23, seed).save(root / name / f"{number:03}.jpg")
    return root


def loader(source, batch_size, **options):
    """A loader that reads in this process."""
    return raydl.Loader(source, global_batch_size=batch_size, **{"readers": IN_PROCESS, **options})


def shards(loader, count):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not divide among|is smaller than|lanes)")
        return [loader.shard(rank, count) for rank in range(count)]


def rows(batch):
    """A batch as a list of (index, valid, first, digest of every byte of the row)."""
    columns = []

    def collect(node):
        if isinstance(node, dict | tuple):
            for _, child in tree.children(node):
                collect(child)
        elif isinstance(node, list) and isinstance(node[0], dict):
            for child in node:
                collect(child)
        else:
            columns.append(node)

    collect(batch)
    indices = [None] * len(batch.valid) if batch.indices is None else batch.indices.tolist()
    return [
        (index, bool(batch.valid[row]), bool(batch.first[row]), _digest(c[row] for c in columns))
        for row, index in enumerate(indices)
    ]


def _digest(values):
    state = hashlib.md5()
    for value in values:
        state.update(value.numpy().tobytes() if torch.is_tensor(value) else repr(value).encode())
    return state.hexdigest()


def join(parts, slicing="contiguous"):
    """The real rows of a global batch, in order, from those of each rank."""
    if slicing == "strided":
        joined = [part[n] for n in range(len(parts[0])) for part in parts if n < len(part)]
    else:
        joined = [row for part in parts for row in part]
    return [row for row in joined if row[1]]


def global_batches(shards, slicing="contiguous"):
    """One pass over all shards in lockstep: (epoch, step, rows) for each step."""
    passes = zip(*shards, strict=True)
    while True:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*gets a filler")
            batches = next(passes, None)
        if batches is None:
            return
        (at,) = {(batch.epoch, batch.step) for batch in batches}
        yield (*at, join([rows(batch) for batch in batches], slicing))


def run_script(code, *arguments, timeout=240, **options):
    result = subprocess.run(
        [sys.executable, *(["-c", code] if code else []), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **{"cwd": REPOSITORY, **options},
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def live_actors():
    """The process ID of each of raydl's actors that is not dead, by class."""
    import ray

    found = {"ReaderShell": [], "Coordinator": []}
    for actor in ray._private.state.actors().values():
        if actor["State"] != "DEAD" and actor["ActorClassName"] in found:
            found[actor["ActorClassName"]].append(actor["Pid"])
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def no_actors():
    return not any(live_actors().values())


def tell_ray_train_of_new_nodes():
    """It sizes an elastic run by a list of nodes that is otherwise up to 20 seconds old."""
    import ray
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as scaling

    ray.get(scaling.get_or_create_autoscaling_coordinator()._tick.remote())


def run_on(shards, steps, slicing="contiguous"):
    """The next global batches, across epochs, each with the state that all ranks save after it."""
    taken = []
    while len(taken) < steps:
        for batch in global_batches(shards, slicing):
            (state,) = {json.dumps(shard.state_dict()) for shard in shards}
            taken.append((batch, json.loads(state)))
            if len(taken) == steps:
                break
    return taken


def check_resumes_anywhere(build, steps, worlds=(4, 3, 8), size=1000):
    """Runs `raydl.testing.check` with a resume at every step, and returns the global batches.

    Each state must also have fewer than `size` characters.
    """
    raydl.testing.check(build, steps=steps, worlds=worlds, resume_at=range(1, steps))
    whole = run_on(shards(build(), 1), steps)
    assert max(len(json.dumps(state)) for _, state in whole) < size
    return [batch for batch, _ in whole]


def trained_without_ray(made, world):
    """The weights of examples/resume.py, with gradients averaged as its workers average them."""
    torch.manual_seed(0)
    model, ranks = torch.nn.Linear(3, 3), shards(made, world)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batches in (step for _ in range(3) for step in zip(*ranks, strict=True)):
        optimizer.zero_grad()
        for batch in batches:
            (
                torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]) / world
            ).backward()
        optimizer.step()
    return dict(model.state_dict())


def state_after_a_step(made):
    """Only a state from within an epoch holds a digest of the files' bytes."""
    next(iter(made))
    return made.state_dict()
