"""The GPU's DALI graph, as far as it can be checked without one."""

import gc
import os

import numpy as np
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from nvidia.dali import Pipeline, backend

from raydl import transforms as T
from raydl.imaging.backends import gpu_decoder
from raydl.imaging.backends.dali import FedPipeline
from raydl.imaging.backends.gpu import GpuBackend
from raydl.imaging.fusion import Frame
from tests.helpers.pixels import assert_close, images
from tests.helpers.support import GPU, encode, eventually, photo

on_both_devices = pytest.mark.parametrize("path", ["graph", pytest.param("gpu", marks=GPU)])


def fields(message, number):
    """DALI ships no Python classes for its protobuf messages."""
    unknown = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in unknown if field.field_number == number]


def test_the_gpu_s_graph_is_one_that_dali_s_schemas_allow():
    with Pipeline(gpu_decoder.IMAGES_A_RUN, 1, device_id=None) as pipeline:
        pipeline.set_outputs(gpu_decoder.define(on_gpu=True))
    registered = {
        "cpu": backend.RegisteredCPUOps(),
        "mixed": backend.RegisteredMixedOps(),
        "gpu": backend.RegisteredGPUOps(),
    }
    devices, fed, stated = {}, set(), set()
    for operator in fields(pipeline.serialize(), 5):
        name = fields(operator, 1)[0].decode()
        arguments = {fields(each, 1)[0].decode(): each for each in fields(operator, 4)}
        devices[name] = device = fields(arguments.pop("device"), 5)[0].decode()
        assert name in registered[device]
        schema = backend.GetSchema(name)
        for argument in {
            each.decode() for given in fields(operator, 2) for each in fields(given, 4)
        }:
            assert schema.IsTensorArgument(argument), (name, argument)
            fed.add(argument)
        for argument in {each for each in arguments if each[0] != "_"} - {"preserve_name"}:
            assert schema.HasArgument(argument), (name, argument)
            assert not schema.IsDeprecatedArg(argument), (name, argument)
            stated.add(argument)
    assert {"size", "interp_type", "start", "horizontal"} <= fed
    assert {"hw_decoder_load", "preallocate_width_hint"} <= stated
    assert devices == {
        **dict.fromkeys(["ExternalSource", "Cast"], "cpu"),
        "decoders__ImageSlice": "mixed",
        **dict.fromkeys(["Resize", "Flip", "Transpose"], "gpu"),
    }


@on_both_devices
@pytest.mark.parametrize("mode", ["RGB", "BGR", "L"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_it_agrees_with_the_native_back_end(path, mode, interpolation):
    files = [encode(photo(60 + 9 * n, 150 - 7 * n, seed=n)) for n in range(12)]
    flips = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    for steps in (
        [T.RandomResizedCrop(48, interpolation=interpolation), *flips],
        [T.Resize(40, interpolation), T.CenterCrop(20)],
    ):
        steps = [T.Decode(mode=mode), *steps]
        for ours, theirs in zip(images(steps, files, path), images(steps, files), strict=True):
            assert_close(ours, theirs, mean=1 if path == "graph" else 2)


@on_both_devices
def test_an_image_s_bytes_do_not_depend_on_its_slot(path):
    files = [encode(photo(64 + n, 80, seed=n)) for n in range(gpu_decoder.IMAGES_A_RUN + 3)]
    steps = [T.Decode(), T.Resize((32, 32))]
    forwards, backwards = images(steps, files, path), images(steps, files[::-1], path)
    assert all(a.equal(b) for a, b in zip(forwards, backwards[::-1], strict=True))


def test_each_new_pipeline_first_gets_a_full_batch(monkeypatch):
    sizes, run = [], Pipeline.run
    monkeypatch.setattr(
        Pipeline, "run", lambda p, **fed: sizes.append(len(fed["jpeg"])) or run(p, **fed)
    )
    size = gpu_decoder.IMAGES_A_RUN
    decoder = FedPipeline(lambda: gpu_decoder.define(False), None, 1, size, gpu_decoder._full_run)
    good, bad = (gpu_decoder.inputs([f], [Frame.whole((8, 8))]) for f in (encode(photo()), b"no"))
    decoder.run(good), decoder.run(good)
    with pytest.raises(RuntimeError):
        decoder.run(bad)
    assert np.array(decoder.run(good)[0]).shape == (3, 8, 8)
    assert sizes == [size, 1, 1, 1, size, 1]


def test_a_failed_pipeline_s_threads_end_though_its_error_is_kept():
    def threads():
        return len(os.listdir("/proc/self/task"))

    decoder, errors = GpuBackend("cpu", threads=4)._decoder, []
    gc.collect()
    before = threads()
    gc.disable()
    try:
        for _ in range(10):
            with pytest.raises(RuntimeError) as caught:
                decoder.run(gpu_decoder.inputs([b"no JPEG"], [Frame.whole((8, 8))]))
            errors.append(caught.value)
        eventually(lambda: threads() < before + 10)
    finally:
        gc.enable()
