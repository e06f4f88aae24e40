"""`loader.shard()` on streams, where the ranks share no coordinator."""

import json

import pytest

from tests.helpers.streams import numbers, stream, write_numbers
from tests.helpers.support import check_resumes_anywhere, run_on, run_script, shards

pytestmark = pytest.mark.filterwarnings("ignore:.*gets a filler")
COUNTS = [30, 3, 17, 9, 0, 12, 25, 6]

UNDER_TORCH = """
import json, os, sys, warnings
import torch.distributed as dist
import raydl

folder, rank = sys.argv[1], int(os.fork() == 0)
warnings.simplefilter("ignore")
read = []
note = lambda row: read.append(row["n"]) or row
rows = raydl.sources.Stream(f"{folder}/data", shuffle_buffer=24, lanes=4, preprocess=note)
here = raydl.Readers(per_shard=0)  # So that `read` is filled.
shard = raydl.Loader(rows, global_batch_size=8, readers=here).shard(rank, 2)
dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
states = [dist.barrier() or shard.state_dict() for batch in shard]
with open(f"{folder}/{rank}.json", "w") as file:
    json.dump([read, states], file)
dist.barrier()
os._exit(0)
"""


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
def test_ranks_that_cannot_talk_read_the_other_lanes_themselves(tmp_path, policy):
    folder = write_numbers(tmp_path, COUNTS)
    build = lambda: stream(folder, 8, {"last_batch": policy}, lanes=4, shuffle_buffer=24)  # noqa: E731
    check_resumes_anywhere(build, 20)
    assert run_on(shards(build(), 4), 20) == run_on(shards(build(), 1), 20)  # All ranks' states.
    one_after_another = [list(shard) for shard in shards(build(), 3)]
    assert len(set(map(len, one_after_another))) == 1
    assert sorted(n for own in one_after_another for n in numbers(own)) == sorted(numbers(build()))


def test_under_torch_distributed_each_rank_reads_only_its_own_lanes(tmp_path):
    folder = write_numbers(tmp_path / "data", COUNTS)
    run_script(UNDER_TORCH, tmp_path)
    (first, states), (second, same) = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1)
    )
    assert set(first + second) == set(range(sum(COUNTS)))
    probed = 2 * COUNTS[0]  # For the digest in the states.
    assert len(second) - probed <= COUNTS[0] + COUNTS[6]  # Its lanes end last.
    alone = stream(folder, 8, lanes=4, shuffle_buffer=24, preprocess=lambda row: row)
    assert states == same == [state for _, state in run_on([alone.iterator()], len(states))]
    assert states[-1]["epoch"] == 1
