"""The real coordinator and reader actors."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import raydl
from raydl import samplers, sources
from raydl import transforms as T
from tests.helpers.support import (
    AUGMENT,
    encode,
    eventually,
    global_batches,
    live_actors,
    loader,
    no_actors,
    photo,
    run_script,
    shards,
)

pytestmark = pytest.mark.usefixtures("cluster")
ONE_READER = raydl.Readers(per_shard=1)


def test_the_one_rule(photos):
    transform = [*AUGMENT, T.Normalize(0.4, 0.3)]
    alone = shards(loader(photos, 8, transform=transform), 1)
    with loader(photos, 8, transform=transform, readers=ONE_READER) as made:
        ranks = made.streaming_split(2)
        for _ in range(3):
            assert [len(shard) for shard in ranks] == [4, 4]
            assert list(global_batches(ranks)) == list(global_batches(alone))
        assert {name: len(pids) for name, pids in live_actors().items()} == {
            "ReaderShell": 2,
            "Coordinator": 1,
        }
    eventually(no_actors)


def test_relative_paths_in_user_code_mean_what_they_did_when_built(tmp_path, monkeypatch):
    (tmp_path / "offset").write_text("40")
    monkeypatch.chdir(tmp_path)
    source = sources.Function(lambda index: {"x": index + int(Path("offset").read_text())}, 4)
    with loader(source, 4, sampler=samplers.Sequential(), readers=ONE_READER) as made:
        monkeypatch.chdir("/")
        assert [batch["x"].tolist() for batch in made] == [[40, 41, 42, 43]]


def test_a_collate_function_s_result_is_writable(photos):
    def collate(samples):
        images = torch.stack([sample["image"] for sample in samples])
        return [images, images.numpy().copy(), images.bfloat16(), {"note": "kept"}]

    with loader(photos, 4, transform=AUGMENT, collate=collate, readers=ONE_READER) as made:
        tensor, array, halves, note = next(iter(made))
    assert tensor.equal(next(iter(loader(photos, 4, transform=AUGMENT)))["image"])
    assert np.array_equal(array, tensor) and halves.equal(tensor.bfloat16())
    assert array.flags.writeable and note == {"note": "kept"}


def test_a_pickled_shard_outlives_its_loader_and_its_peers(photos):
    made = loader(photos.subset(np.arange(1200) % 26), 2)
    first, second = (pickle.loads(pickle.dumps(shard)) for shard in made.streaming_split(2))
    expected = [indices[1] for indices in made.plan()]
    del made
    next(iter(first))
    first.close()
    assert [batch.indices.item() for batch in second] == expected
    del second
    eventually(no_actors)


def test_dropping_the_last_reference_ends_the_actors(photos):
    made = loader(photos, 4, readers=ONE_READER)
    gc.disable()
    try:
        next(iter(made))
        assert not no_actors()
        del made
        eventually(no_actors)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_plain_script_starts_its_own_ray_and_survives_a_new_one(folder):
    output = run_script(
        """
import sys, ray, raydl
from raydl import transforms as T
loader = raydl.Loader(raydl.sources.ImageFolder(sys.argv[1]), global_batch_size=8,
    transform=[T.Decode(), T.RandomResizedCrop(8)])
for _ in range(2):
    print("seen", [(batch.epoch, len(batch["image"])) for batch in loader], ray.is_initialized())
    ray.shutdown()
print("loaded DALI:", "nvidia.dali" in sys.modules)
""",
        folder,
    )
    assert "seen [(0, 8), (0, 8), (0, 8), (0, 2)] True" in output
    assert "seen [(1, 8), (1, 8), (1, 8), (1, 2)] True" in output
    assert "loaded DALI: False" in output


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.usefixtures("fresh_readers")
def test_readers_import_dali_only_for_a_file_that_needs_it_and_never_torch(cluster, mode):
    image = photo().convert(mode)
    table = sources.Table({"image": [encode(image), encode(image, progressive=True)] * 2})
    steps = [
        *AUGMENT,
        T.ColorJitter(0.4, 0.4, 0.4, 0.1),
        T.GaussianBlur(3),
        T.RandomAffine(10, interpolation="bilinear"),
    ]
    steps += [T.Normalize(0.5, 0.2), T.RandomErasing(1)]
    eventually(no_actors)
    with loader(table, 2, transform=steps, readers=raydl.Readers(per_shard=1)) as made:
        list(made)
        (pid,) = live_actors()["ReaderShell"]
        mapped = Path(f"/proc/{pid}/maps").read_text()
    assert "libtorch" not in mapped and ("libdali" in mapped) == (mode == "CMYK")
