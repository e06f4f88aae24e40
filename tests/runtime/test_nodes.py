"""Jobs across the nodes of a real Ray, all of them on this machine."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raydl
from examples import resume
from raydl import sources
from raydl.runtime import devices
from tests.helpers.ray_features import NEEDS_ELASTIC_TRAINING
from tests.helpers.stand_ins import StandInGpu
from tests.helpers.streams import write_numbers
from tests.helpers.support import (
    AUGMENT,
    IN_PROCESS,
    eventually,
    loader,
    no_actors,
    rows,
    run_script,
    tell_ray_train_of_new_nodes,
    trained_without_ray,
    write_photos,
)

SPREAD = raydl.Readers(per_shard=1, placement="spread", resources={"reader": 1})


@pytest.fixture
def nodes(cluster):
    yield cluster
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)
    eventually(no_actors)


def nodes_of(kind):
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor["Address"]["NodeID"] for actor in actors if actor["ActorClassName"] == kind]


def unplug(nodes, node):
    nodes.remove_node(node, allow_graceful=False)
    eventually(lambda: node.node_id not in [n["NodeID"] for n in ray.nodes() if n["Alive"]])
    time.sleep(1.5)  # Its actors notice only after a second.


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, shard):
        self.shard, self.batches = shard, iter(shard.iter_batches())

    def take(self, count):
        return [next(self.batches)["item"].tolist() for _ in range(count)]


def on(node, shard):
    here = NodeAffinitySchedulingStrategy(node.node_id, soft=False)
    return Worker.options(scheduling_strategy=here).remote(shard)


def test_spread_readers_ask_for_nodes_and_outlive_them(nodes, photos):
    from ray.autoscaler.v2.sdk import get_cluster_status

    def demands():
        waiting = get_cluster_status(nodes.address).resource_demands.ray_task_actor_demand
        return [count.bundle for demand in waiting for count in demand.bundles_by_count]

    source = photos.subset(list(range(26)) * 20)
    expected = list(map(rows, loader(source, 4, transform=AUGMENT)))
    with loader(source, 4, transform=AUGMENT, readers=SPREAD) as made, ThreadPoolExecutor() as pool:
        batches = map(rows, made)
        waiting = pool.submit(lambda: [next(batches) for _ in range(5)])
        eventually(lambda: {"reader": 1} in demands())
        first = nodes.add_node(num_cpus=0, resources={"reader": 1})
        seen = waiting.result()
        assert nodes_of("ReaderShell") == [first.node_id]
        second = nodes.add_node(num_cpus=0, resources={"reader": 1})
        unplug(nodes, first)
        assert [*seen, *batches] == expected
        assert nodes_of("ReaderShell") == [second.node_id]


def test_local_readers_stay_beside_their_worker_and_the_coordinator_s_node_may_go(nodes):
    doomed = nodes.add_node(num_cpus=0)
    with loader(range(8000), 4, readers=raydl.Readers(per_shard=1)) as made:
        first, second = made.streaming_split(2)
        leaving = on(doomed, first)
        ray.get(leaving.take.remote(3))
        batches = (batch["item"].tolist() for batch in second.iter_batches())
        seen = [next(batches) for _ in range(3)]
        eventually(lambda: nodes_of("Coordinator") == [doomed.node_id])
        assert sorted(nodes_of("ReaderShell")) == sorted([doomed.node_id, nodes.head_node.node_id])
        unplug(nodes, doomed)
        assert [*seen, *batches] == [indices[2:].tolist() for indices in made.plan()]
        assert nodes_of("Coordinator") == [nodes.head_node.node_id]


def test_a_path_that_a_node_cannot_see_is_no_bad_sample(nodes, tmp_path):
    folder = write_photos(tmp_path / "mounted", {"a": 2})
    source = sources.ImageFolder(folder)
    folder.rename(tmp_path / "elsewhere")
    node = nodes.add_node(num_cpus=0, resources={"reader": 1})
    with loader(source, 2, readers=SPREAD, on_error="replace") as made:
        with pytest.raises(FileNotFoundError, match=f"{folder} is missing .* {node.node_id}"):
            list(made)


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: sources.Concat([sources.ImageFolder(folder).subset([0])]),
        lambda folder: sources.Table({"n": [0]}, files={"image": f"{folder}/a/{{n:03}}.jpg"}),
        lambda folder: sources.Stream(write_numbers(folder / "a", [2, 2]), shuffle_buffer=0),
    ],
)
def test_an_empty_mount_point_is_named(tmp_path, build):
    folder = write_photos(tmp_path / "mounted", {"a": 1})
    made = loader(build(folder), 1, on_error="replace")
    folder.rename(tmp_path / "elsewhere")
    folder.mkdir()
    with pytest.raises(raydl.RaydlError, match=f"{folder}.* is missing or empty on node"):
        list(made)


class Environment:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return {
            "visible": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            "held": str(ray.get_gpu_ids()),
        }


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs are only logical ones")
def test_gpu_readers_see_their_worker_s_gpus_and_reserve_none(nodes, monkeypatch):
    @ray.remote(num_gpus=2, num_cpus=0)
    class GpuWorker:
        def read(self, shard):
            devices._gpu_here = lambda _: StandInGpu()
            (batch,) = shard.iter_batches()
            return dict(batch), os.environ["CUDA_VISIBLE_DEVICES"], shard.metrics()["fallback"]

    nodes.add_node(num_cpus=0, num_gpus=3)
    worker = GpuWorker.remote()
    made = loader(Environment(), 1, readers=raydl.Readers(device="gpu", per_shard=1))
    seen, visible, fallback = ray.get(worker.read.remote(made.iterator()))
    assert (seen["visible"][0], seen["held"][0], fallback) == (visible, "[]", None)
    ray.kill(worker)

    monkeypatch.setattr(devices, "_first_gpu", StandInGpu)
    spread = raydl.Readers(device="gpu", per_shard=1, placement="spread", resources={"GPU": 1})
    with loader(Environment(), 1, readers=spread) as made:
        with pytest.warns(raydl.RaydlWarning, match="host memory: they are spread"):
            (batch,) = made
    assert batch["visible"][0] in "012" and batch["held"] != ["[]"]


def test_a_script_s_own_classes_reach_other_nodes_and_it_never_loads_dali(nodes, folder):
    nodes.add_node(num_cpus=0, resources={"reader": 1})
    output = run_script(
        """
import sys, ray, raydl
from raydl import transforms as T

class Photos:
    files = raydl.sources.ImageFolder(sys.argv[2])
    def __len__(self): return 4
    def __getitem__(self, index): return self.files[index]

class Backwards(raydl.samplers.Sampler):
    def num_steps(self, epoch): return 1
    def batch(self, epoch, step): return [3, 2, 1, 0]

class Tag:
    def __call__(self, label): return label + 7

ray.init(address=sys.argv[1])
readers = raydl.Readers(per_shard=1, placement="spread", resources={"reader": 1})
(batch,) = raydl.Loader(Photos(), global_batch_size=4, sampler=Backwards(), readers=readers,
    transform=[T.Decode(), T.Resize((8, 8)), T.Map(Tag(), "label")])
print(batch.indices.tolist(), batch["label"].tolist(), "nvidia.dali" in sys.modules)
""",
        nodes.address,
        folder,
    )
    assert "[3, 2, 1, 0] [7, 7, 7, 7] False" in output


@pytest.mark.slow
@NEEDS_ELASTIC_TRAINING
def test_an_elastic_run_shrinks_and_sees_every_batch_in_order(nodes, tmp_path, monkeypatch):
    # Ray Train tries the old size first.
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "3")
    extra = nodes.add_node(num_cpus=0, resources={"slot": 1})
    nodes.add_node(num_cpus=0, resources={"slot": 1})
    tell_ray_train_of_new_nodes()
    reached, gone = tmp_path / "reached", tmp_path / "gone"

    def pause(step):
        if step == 13:
            reached.touch()
            eventually(gone.exists, 120)

    def remove_a_node():
        eventually(reached.exists, 200)
        eventually(lambda: len(list(tmp_path.glob("run/*/checkpoint_*/state.pt"))) == 2)
        unplug(nodes, extra)
        gone.touch()

    threading.Thread(target=remove_a_node, daemon=True).start()
    made = resume.make_loader(IN_PROCESS)
    scaling = ray.train.ScalingConfig(
        num_workers=(1, 2), resources_per_worker={"CPU": 0, "slot": 1}
    )
    final = resume.fit(made, str(tmp_path / "run"), scaling, pause, retries=3)
    assert final["seen"] == [b.tolist() for epoch in range(3) for b in made.plan(epoch)]
    assert (final["workers"][0], final["workers"][-1]) == (2, 1)
    torch.testing.assert_close(final["model"], trained_without_ray(made, 1))
