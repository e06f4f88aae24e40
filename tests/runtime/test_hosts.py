"""Jobs on Ray nodes that share no address, process or memory. Each `job` runs on the head."""

import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
import ray.train.torch
import torch
from ray.train.v2.api.exceptions import TrainingFailedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raydl
import tests
from examples import checkpoints
from raydl import sources
from raydl import transforms as T
from testbed.hosts import obstacle, start_head
from tests.helpers.ray_features import NEEDS_ELASTIC_TRAINING
from tests.helpers.streams import write_numbers
from tests.helpers.support import (
    AUGMENT,
    IN_PROCESS,
    eventually,
    join,
    loader,
    rows,
    tell_ray_train_of_new_nodes,
)

pytestmark = pytest.mark.slow

READER = {"reader": 1}
LOCAL = raydl.Readers(per_shard=1)
SPREAD = raydl.Readers(per_shard=1, placement="spread", resources=READER)
NORMALIZE = T.Normalize(0.45, 0.25)


@pytest.fixture(scope="module")
def head():
    if reason := obstacle():
        pytest.skip(reason)
    ray.cloudpickle.register_pickle_by_value(tests)
    with start_head() as head:
        head.run(lambda _: ray.cloudpickle.register_pickle_by_value(__import__("tests")))
        yield head


@pytest.fixture
def many_photos(photos):
    """At four a batch, more steps than any reader works ahead."""
    return photos.subset(list(range(26)) * 160)


def nodes_of(kind):
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return sorted(actor["Address"]["NodeID"] for actor in actors if actor["ActorClassName"] == kind)


def on(host, definition):
    here = NodeAffinitySchedulingStrategy(host.node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(definition)


def take(batches, count=None):
    return list(map(rows, itertools.islice(batches, count)))


class Worker:
    def __init__(self, shard):
        self.shard, self.batches = shard, iter(shard.iter_batches())

    def take(self, count=None):
        """Without importing torch."""
        batches = itertools.islice(self.batches, count)
        return [(batch.indices.tolist(), batch["image"].tobytes()) for batch in batches]

    def jump_to(self, epoch):
        self.shard.set_epoch(epoch)
        self.batches = iter(self.shard.iter_batches())
        return self.take(3)

    def describe(self):
        home = os.environ["HOME"]
        return {
            "transport": self.shard.metrics()["transport"],
            "address": ray.util.get_node_ip_address(),
            "shm": os.stat("/dev/shm").st_dev,
            "routes": len(Path("/proc/net/route").read_text().splitlines()) - 1,
            "reports usage": os.environ["RAY_USAGE_STATS_ENABLED"] != "0",
            "probes metadata": not Path(home, "ray_bootstrap_config.yaml").exists(),
        }


def test_local_batches_stay_on_their_host_and_the_coordinator_s_host_may_vanish(head, many_photos):
    def build(readers):
        transform = [T.Decode(), T.RandomResizedCrop(64), NORMALIZE]
        # With the default sampler, a rank would have its whole epoch's plan from the start.
        sampler = raydl.samplers.Subset(range(len(many_photos)), shuffle=True)
        return loader(many_photos, 8, transform=transform, sampler=sampler, readers=readers)

    def job(hosts):
        doomed, other = hosts.add(2)
        with build(LOCAL) as made:
            first, second = made.streaming_split(2)
            leaving = on(doomed, Worker).remote(first)
            seen = [ray.get(leaving.take.remote(3))]
            staying = on(other, Worker).remote(second)
            seen.append(ray.get(staying.take.remote(3)))
            places = ray.get([leaving.describe.remote(), staying.describe.remote()])
            assert [place.pop("address") for place in places] == [doomed.address, other.address]
            assert len({os.stat("/dev/shm").st_dev, *(place.pop("shm") for place in places)}) == 3
            assert nodes_of("ReaderShell") == sorted([doomed.node_id, other.node_id])
            assert nodes_of("Coordinator") == [doomed.node_id]

            doomed.vanish()
            before = other.bytes_sent()
            rest = staying.take.remote()
            ray.wait([rest], fetch_local=False)
            sent = other.bytes_sent() - before
            ray.get(staying.jump_to.remote(1000))  # It may have had this epoch's plan already.
            assert nodes_of("Coordinator") == [other.node_id]
            return places, sent, [seen[0], seen[1] + ray.get(rest)]

    places, sent, seen = head.run(job)
    first, second = (Worker(build(IN_PROCESS).shard(rank, 2)) for rank in range(2))
    assert seen == [first.take(3), second.take()]
    assert sent < len(many_photos) / 2 * 3 * 64 * 64 / 10
    confined = {"routes": 1, "reports usage": False, "probes metadata": False}
    assert places == [{"transport": "shared memory", **confined}] * 2


def test_spread_readers_outlast_a_broken_link_and_a_vanished_host(head, many_photos):
    def job(hosts):
        (first,) = hosts.add(1, READER)
        made = loader(many_photos, 4, transform=AUGMENT, readers=SPREAD)
        with made, ThreadPoolExecutor() as pool:
            batches = itertools.chain(made, made)
            seen = take(batches, 5)

            first.disconnect()
            arrived = []
            waiting = pool.submit(arrived.extend, map(rows, itertools.islice(batches, len(made))))
            time.sleep(2)  # Several health checks, but too few to be given up.
            assert not waiting.done()
            first.reconnect()
            waiting.result()
            assert nodes_of("ReaderShell") == [first.node_id]

            (second,) = hosts.add(1, READER)
            first.vanish()
            seen += arrived + take(batches)
            assert nodes_of("ReaderShell") == [second.node_id]
            return seen

    made = loader(many_photos, 4, transform=AUGMENT)
    assert head.run(job) == take(itertools.chain(made, made))


def test_a_stream_goes_on_when_a_link_comes_back_after_its_host_was_given_up(head, tmp_path):
    files = write_numbers(tmp_path, [900, 1100, 700, 1300])
    source = sources.Stream(files, shuffle_buffer=64, lanes=2)

    def job(hosts):
        cut_off, kept = hosts.add(2, READER)
        readers = raydl.Readers(per_shard=2, placement="spread", resources={"reader": 0.5})
        with loader(source, 4, readers=readers) as made:
            batches = iter(made)
            seen = take(batches, 5)
            if cut_off.node_id not in nodes_of("ReaderShell"):
                cut_off, kept = kept, cut_off
            cut_off.disconnect()
            eventually(lambda: not cut_off.node(), 60)
            cut_off.reconnect()  # Its reader's late replies must not be taken.
            seen += take(batches)
            assert nodes_of("ReaderShell") == [kept.node_id] * 2
            return seen

    assert head.run(job) == take(loader(source, 4))


def test_a_folder_that_one_host_lacks_is_named_and_is_no_bad_sample(head, folder, photos):
    def job(hosts):
        hosts.add(1, {"mounted": 1, **READER})
        (bare,) = hosts.add(1, READER, lacking=[folder])
        name = ray.get(on(bare, lambda: socket.gethostname()).remote())

        def build(per_shard, resources):
            readers = raydl.Readers(per_shard=per_shard, placement="spread", resources=resources)
            return loader(photos, 4, transform=AUGMENT, readers=readers, on_error="replace")

        message = f"{folder} is missing or empty on node {name} .*{bare.node_id}"
        with build(2, READER) as made, pytest.raises(FileNotFoundError, match=message):
            list(made)
        with build(1, {"mounted": 1}) as made:
            return take(made)

    assert head.run(job) == take(loader(photos, 4, transform=AUGMENT))


def test_images_cross_the_network_as_uint8(head, photos):
    source, start = photos.subset(list(range(26)) * 4), [T.Decode(), T.RandomResizedCrop(160)]
    recipes = [[NORMALIZE], [NORMALIZE, T.RandomErasing(), T.MixUp(num_classes=3)]]

    def job(hosts):
        (host,) = hosts.add(1, READER)
        seen, sent = [], []
        for steps in recipes:
            with loader(source, 8, transform=[*start, *steps], readers=SPREAD) as made:
                before = host.bytes_sent()
                seen.append(take(made))
                sent.append(host.bytes_sent() - before)
        return seen, sent

    seen, sent = head.run(job)
    assert seen == [take(loader(source, 8, transform=[*start, *steps])) for steps in recipes]
    for count in sent:  # Floats would make it 4. Batches that are read ahead add some.
        assert 1 < count / (len(source) * 3 * 160 * 160) < 2


def train(config):
    """Keeps every global batch of two datasets, and the number of workers that it was read on."""
    shards = {name: ray.train.get_dataset_shard(name) for name in ("photos", "numbers")}
    saved = checkpoints.restore(shards)
    seen, worlds = saved.get("seen", []), saved.get("worlds", [])
    world = ray.train.get_context().get_world_size()
    passes = (itertools.chain.from_iterable(itertools.repeat(each, 9)) for each in shards.values())
    for batches in zip(*passes, strict=False):
        gathered = [None] * world
        torch.distributed.all_gather_object(gathered, list(map(rows, batches)))
        seen.append([join(parts) for parts in zip(*gathered, strict=True)])
        worlds.append(world)
        if len(seen) % 3 == 0:
            checkpoints.save(shards, seen=seen, worlds=worlds)
        if len(seen) == config["steps"]:
            return
        config["mishap"](len(seen), world)


@NEEDS_ELASTIC_TRAINING
def test_ray_train_grows_then_restarts_on_fewer_and_on_more_hosts(head, photos, tmp_path):
    numbers = sources.Stream(write_numbers(tmp_path / "numbers", [9, 14, 7] * 2), shuffle_buffer=12)

    def build(readers):
        return {
            "photos": loader(photos, 6, transform=[*AUGMENT, NORMALIZE], readers=readers),
            "numbers": loader(numbers, 6, readers=readers),
        }

    def mishap(step, world):
        if (step, world) == (4, 1):
            eventually(lambda: False, 200)  # Until Ray Train ends this worker, to grow.
        if (step, world) in [(7, 2), (10, 1)]:
            raise RuntimeError(f"crash at step {step}")

    def fit(workers):
        scaling = ray.train.ScalingConfig(
            num_workers=workers,
            resources_per_worker={"CPU": 0, "slot": 1},
            elastic_resize_monitor_interval_s=1,
        )
        return ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"steps": 15, "mishap": mishap},
            datasets=build(LOCAL),
            scaling_config=scaling,
            run_config=ray.train.RunConfig("run", str(tmp_path)),
        ).fit()

    def job(hosts):
        def grow():
            eventually(lambda: list(tmp_path.glob("run/checkpoint_manager_snapshot.json")), 200)
            eventually(lambda: list(tmp_path.glob("run/checkpoint_*/state.pt")), 200)
            hosts.add(2, {"slot": 1})
            tell_ray_train_of_new_nodes()

        hosts.add(1, {"slot": 1})
        with ThreadPoolExecutor() as pool:
            growing = pool.submit(grow)
            with pytest.raises(TrainingFailedError, match="crash at step 7"):
                fit((1, 2))
            growing.result()
            with pytest.raises(TrainingFailedError, match="crash at step 10"):
                fit(1)
            return checkpoints.load(fit(3).checkpoint)

    final = head.run(job)
    passes = (itertools.chain.from_iterable([made] * 9) for made in build(IN_PROCESS).values())
    expected = zip(*(take(each, 15) for each in passes), strict=True)
    assert final["seen"] == [[join([part]) for part in step] for step in expected]
    assert final["worlds"] == [1] * 3 + [2] * 3 + [1] * 3 + [3] * 6
