import copy
import pickle

import numpy as np
import pytest
import torch

import raydl
from raydl import samplers
from raydl import transforms as T
from raydl.core.buffers import BufferPool
from raydl.readers import reader_count, thread_count
from tests.helpers.support import AUGMENT, loader, rows, run_script


def test_a_batch(photos):
    batch = next(iter(loader(photos, 8, transform=AUGMENT)))
    assert isinstance(batch, raydl.Batch) and list(batch) == ["image", "label"]
    assert batch["image"].shape == (8, 3, 16, 16) and batch["image"].is_contiguous()
    assert (batch["image"].dtype, batch["label"].dtype) == (torch.uint8, torch.int64)
    assert batch["label"].tolist() == photos.labels[batch.indices].tolist()
    assert (batch.epoch, batch.step, batch.global_size) == (0, 0, 8)
    assert batch.valid.all() and not batch.first.any()


def test_undecoded_bytes_arrive_as_a_list(photos):
    batch = next(iter(loader(photos, 2, sampler=samplers.Sequential())))
    assert batch["image"] == [photos[0]["image"], photos[1]["image"]]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        raydl.Batch.copy,
        lambda b: b.to("cpu"),
        lambda b: pickle.loads(pickle.dumps(b)),
    ],
)
def test_copies_keep_the_attributes(photos, duplicate):
    batch = next(iter(loader(photos, 4, transform=AUGMENT)))
    other = duplicate(batch)
    assert other is not batch and rows(other) == rows(batch) and other.seed == batch.seed


def test_to_moves_fields_and_attributes(photos):
    moved = next(iter(loader(photos, 4, transform=AUGMENT))).to("meta")
    assert moved["image"].is_meta and moved.valid.is_meta and moved.step == 0


def test_epochs_differ_and_a_rerun_repeats_them(photos):
    def run(**options):
        made = loader(photos, 8, transform=AUGMENT, sampler=samplers.Sequential(), **options)
        return [[row for batch in made for row in rows(batch)] for _ in range(2)]

    first, second = run()
    assert run() == [first, second]
    assert not set(first) & set(second) and not set(first) & set(run(seed=1)[0])
    for threads in (1, 3):
        assert run(readers=raydl.Readers(per_shard=0, threads=threads)) == [first, second]


def test_each_pass_is_the_next_epoch(photos):
    made = loader(photos, 8)
    iter(made)  # Not a pass until its first batch.
    assert [next(iter(made)).epoch for _ in range(2)] == [0, 1]
    assert [(batch.epoch, batch.step) for batch in made] == [(2, step) for step in range(4)]
    made.set_epoch(7)
    assert [b.indices.tolist() for b in made] == [indices.tolist() for indices in made.plan(7)]
    assert len({batch.seed for _ in range(2) for batch in made}) == 8


def test_an_overtaken_pass_says_so(photos):
    made = loader(photos, 8)
    older = iter(made)
    next(older), next(iter(made))
    with pytest.raises(raydl.RaydlError, match="a newer one began"):
        next(older)


def test_plan(photos):
    plan = loader(photos, 8, sampler=samplers.Sequential()).plan()
    assert (
        len(plan) == 4 and plan[1].tolist() == list(range(8, 16)) and plan[-1].tolist() == [24, 25]
    )
    for step in (4, -5):
        with pytest.raises(IndexError):
            plan[step]


@pytest.mark.parametrize("size", [511, 512, 513, 514, 515])
@pytest.mark.parametrize("policy", ["partial", "drop"])
def test_epochs_that_end_near_the_end_of_a_block(photos, size, policy):
    made = loader(photos.subset(np.zeros(size, int)), 2, last_batch=policy)
    steps = size // 2 if policy == "drop" else -(-size // 2)
    assert len(made) == len(list(made.plan())) == steps
    assert [batch.step for batch in made] == list(range(steps))
    assert next(iter(made)).epoch == 1


def test_meta_fields(photos):
    *_, batch = loader(photos, 8, last_batch="pad", meta=["valid", "indices", "step"])
    assert batch["valid"].tolist() == [True] * 2 + [False] * 6
    assert batch["indices"].equal(batch.indices) and batch["step"].tolist() == [3] * 8


def test_a_collate_function_gets_tensors_and_its_result_is_untouched(photos):
    transform = [T.Decode(), T.ToFloat()]
    samples = next(iter(loader(photos, 3, transform=transform, collate=list, meta=["valid"])))
    assert type(samples) is list and list(samples[0]) == ["image", "label", "valid"]
    assert samples[0]["image"].dtype == torch.float32 and samples[0]["image"].shape[0] == 3


def test_images_of_unequal_size_name_the_file_and_the_fix(photos):
    with pytest.raises(ValueError, match=r"\.jpg\) in field 'image' has size .*Resize"):
        next(iter(loader(photos, 8, transform=[T.Decode()])))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"global_batch_size": 0}, ValueError, "global_batch_size must be at least 1"),
        ({"global_batch_size": 2.0}, TypeError, "global_batch_size must be an integer"),
        ({"global_batch_size": 99, "last_batch": "drop"}, ValueError, "leaves no step"),
        ({"last_batch": "keep"}, ValueError, "'partial', 'pad', 'drop'"),
        ({"slicing": "random"}, ValueError, "'contiguous', 'strided'"),
        ({"meta": ["rank"]}, ValueError, "'valid'"),
        ({"readers": 2}, TypeError, "raydl.Readers"),
        ({"transform": [T.Decode]}, TypeError, r"Write Decode\("),
        ({"transform": [T.Resize(8)]}, ValueError, r"transform\[0\], Resize.*Put Decode"),
        ({"transform": [T.Decode("img")]}, ValueError, "no field 'img'.*'image', 'label'"),
        ({"transform": [T.Decode("label")]}, ValueError, "'label'.*int64"),
        ({"transform": [T.Decode(), T.Normalize((0, 0), 1)]}, ValueError, "2 values for 3"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_built(photos, options, error, message):
    with pytest.raises(error, match=message) as caught:
        raydl.Loader(photos, **{"global_batch_size": 4, **options})
    assert isinstance(caught.value, raydl.RaydlError)


@pytest.mark.parametrize(
    "options", [{"per_shard": -1}, {"prefetch": 0}, {"timeout": 0}, {"resources": {"CPU": 1}}]
)
def test_bad_reader_settings(options):
    with pytest.raises(raydl.RaydlError):
        raydl.Readers(**options)


def test_default_readers_use_the_cores_without_exceeding_them():
    for cores in range(1, 200):
        count = reader_count(raydl.Readers(), cores, on_gpu=False)
        threads = thread_count(raydl.Readers(), cores, count)
        assert count <= 8 and 0.75 * cores <= count * threads <= cores


def test_a_buffer_is_reused_only_after_its_last_view():
    pool = BufferPool(2)
    array = pool.empty((4, 1 << 18), np.uint8)
    address = array.ctypes.data
    view = torch.from_numpy(array[1:])[0, :5]
    del array
    assert pool.empty((4, 1 << 18), np.uint8).ctypes.data != address
    del view
    held = [pool.empty((4, 1 << 18), np.uint8) for _ in range(2)]
    assert address in [array.ctypes.data for array in held]


def test_imports_are_light_and_in_process_reading_needs_no_ray(folder):
    run_script(
        """
import sys, raydl
from raydl import transforms as T
loader = raydl.Loader(raydl.sources.ImageFolder(sys.argv[1]), global_batch_size=4,
    transform=[T.Decode(), T.Resize((8, 8))], readers=raydl.Readers(per_shard=0))
assert len(loader) == len(list(loader.plan())) == 7
assert not {"ray", "nvidia.dali", "torch", "av"} & set(sys.modules)
assert len(list(loader)) == 7 and "ray" not in sys.modules
""",
        folder,
    )
