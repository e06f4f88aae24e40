"""The copy from pinned memory, which another thread makes while a step runs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from raydl.batching.upload import Upload
from raydl.core.cuda import on_loading_stream
from tests.cuda.devices import keep_busy, on_a_gpu, on_each_device


def uploaded(array, device, is_slow=False):
    device = torch.device(device)
    with Upload(device, device if device.type == "cuda" else None) as upload:
        if is_slow:
            keep_busy()
        return upload, upload.place(array)


@on_each_device
def test_held_batches_keep_their_values_though_the_host_s_memory_is_used_again(device):
    array, held = np.empty((64, 3, 32, 32), np.uint8), []
    for number in range(20):
        array[:] = number
        upload, tensor = uploaded(array[..., ::-1], device)
        upload.hand_over()
        held.append(tensor)
    assert [each.unique().tolist() for each in held] == [[n] for n in range(20)]


@on_a_gpu
def test_a_step_waits_for_a_slow_upload():
    with ThreadPoolExecutor(1) as thread:
        for number in range(1, 5):
            array = np.full(1 << 20, number)
            upload, tensor = thread.submit(uploaded, array, "cuda:0", is_slow=True).result()
            upload.hand_over()
            assert tensor.sum().item() == number << 20


@on_a_gpu
def test_a_batch_that_a_slow_step_has_dropped_is_not_overwritten():
    sums = []
    for number in range(8):
        upload, tensor = uploaded(np.full(1 << 20, number), "cuda:0")
        upload.hand_over()
        keep_busy()
        sums.append(tensor.sum())
        del tensor
    assert [each.item() for each in sums] == [number << 20 for number in range(8)]


@on_a_gpu
def test_an_upload_does_not_queue_behind_a_step():
    array = np.ones(1 << 20)
    uploaded(array, "cuda:0"), torch.cuda.synchronize()
    keep_busy(4 * 10**9)
    step = torch.cuda.current_stream().record_event()
    _, tensor = uploaded(array, "cuda:0")
    with on_loading_stream(tensor.device):
        assert tensor.cpu().numpy().all() and not step.query()
