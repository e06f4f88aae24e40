"""Ray Data pipelines as streams, and streams as Ray datasets."""

import itertools
import os
import signal
import uuid
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import ray

import raydl
from raydl import sources
from raydl.sources.ray_dataset.runner import NoTable, PipelineRunner
from testbed.kills import actor_pids
from tests.helpers.streams import numbers, stream, write_numbers
from tests.helpers.support import loader, shards


def noted(folder, batch):
    (folder / uuid.uuid4().hex).touch()
    return {"n": batch["id"][batch["id"] % 3 > 0]}


def pipeline(folder, blocks):
    dataset = ray.data.range(156, override_num_blocks=blocks)
    return sources.RayDataset(
        dataset.map_batches(partial(noted, folder), batch_size=None), materialize=False
    )


def test_one_run_an_epoch_serves_all_ranks_and_it_resumes_on_other_blocks(cluster, tmp_path):
    expected = [n for n in range(156) if n % 3]
    with loader(pipeline(tmp_path, 6), 8) as made:
        assert not any(tmp_path.iterdir())
        ranks = shards(made, 2)
        for epoch in (1, 2):
            assert numbers(itertools.chain(*zip(*ranks, strict=True))) == expected
            assert len(list(tmp_path.iterdir())) == 6 * epoch
        list(itertools.islice(made, 5))
        state = made.state_dict()
    with loader(pipeline(tmp_path, 4), 8) as made:
        made.load_state_dict(state)
        batches = iter(made)
        first = next(batches)
        for pid in actor_pids("PipelineRunner"):
            os.kill(pid, signal.SIGKILL)
        assert numbers([first, *batches]) == expected[40:]


def test_only_recent_blocks_are_kept_and_a_rank_behind_them_gets_a_run_of_its_own(cluster):
    def large(batch):
        return {"n": batch["id"], "x": np.zeros((len(batch["id"]), 1 << 20), np.uint8)}

    dataset = ray.data.range(160, override_num_blocks=10).map_batches(large, batch_size=None)
    source = sources.RayDataset(dataset, materialize=False)
    runner = PipelineRunner([source._data._dataset])
    assert [runner.table_at("run", row).first_row for row in (0, 159)] == [0, 144]
    assert runner.table_at("run", 0) is NoTable.NO_LONGER_KEPT
    assert runner.table_at("run", 160) is NoTable.PAST_THE_END
    del runner
    with loader(source, 2) as made:
        leader, laggard = shards(made, 2)
        assert numbers(leader) == list(range(0, 160, 2))
        assert numbers(itertools.islice(laggard, 3)) == [1, 3, 5]


def test_a_rerun_in_another_order_is_refused(cluster):
    def source(order):
        return sources.RayDataset(ray.data.from_arrow(pa.table({"n": order})), materialize=False)

    with loader(source(range(8)), 2) as made:
        next(iter(made))
        state = made.state_dict()
    without_mark = {**state, "lanes": [state["lanes"][0][:2]]}
    with loader(source(range(8)), 2) as made:
        made.load_state_dict(without_mark)
        assert numbers(made) == list(range(2, 8))
    only_cursors = {name: part for name, part in state.items() if name != "digests"}
    with loader(source(range(7, -1, -1)), 2) as made:
        made.load_state_dict(only_cursors)
        with pytest.raises(raydl.RaydlError, match="began with another row.*seed"):
            list(made)


def test_it_can_be_mixed_and_its_error_is_raised(cluster, tmp_path):
    wide = sources.Stream(write_numbers(tmp_path / "a", [5] * 8), shuffle_buffer=0, repeat=True)
    with loader(sources.Mix([pipeline(tmp_path, 3), wide]), 8) as made:
        own = [n for batch in made for n in batch["n"][batch["domain"] == 0].tolist()]
    assert sorted(own) == [n for n in range(156) if n % 3]
    failing = sources.RayDataset(ray.data.range(4).map(lambda row: 1 // 0), materialize=False)
    with pytest.raises(raydl.RaydlError, match="(?s)The Ray dataset failed.*ZeroDivisionError"):
        list(loader(failing, 2))


def test_a_stream_s_epoch_as_a_ray_dataset(cluster, tmp_path):
    made = stream(
        write_numbers(tmp_path, [9, 30, 4]), 8, {"last_batch": "pad"}, shuffle_buffer=9, lanes=2
    )
    made.set_epoch(1)
    assert [row["n"] for row in made.to_ray_dataset(1).take_all()] == numbers(made)
