"""GPU readers, CPU readers and DALI alone, bare and beside a training step: `make bench-gpu`."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torchvision.models import resnet50

import raydl
from benchmarks import image_peers as peers
from benchmarks.harness import CEILING, CORES, compare, start_ray
from benchmarks.images import augmentation, photos_in, repeated
from benchmarks.normalizing import MEAN, STD
from benchmarks.rates import Touch, steady_rate
from raydl import sources

PEER, RESIDENT = "DALI alone", f"{CEILING}: data already on the GPU"
Batches = Callable[[], Iterator[torch.Tensor]]


def dali_alone(work: peers.Work, size: int, on_gpu: bool, load: float) -> Iterator[torch.Tensor]:
    """As NVIDIA's ResNet example has it. `load` is the hardware decoder's share."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=size, num_threads=CORES, device_id=0 if on_gpu else None)
    with pipeline:
        jpegs, _ = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        options = {"device": "mixed", "hw_decoder_load": load} if on_gpu else {}
        images = fn.resize(fn.decoders.image_random_crop(jpegs, **options), size=[peers.SIDE] * 2)
        scaling = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scaling)
        )
    pipeline.build()
    while True:
        yield torch.from_dlpack(pipeline.run()[0].as_tensor())


def ours(
    source: sources.Source, size: int, on: str, readers: raydl.Readers
) -> Iterator[torch.Tensor]:
    steps = augmentation(normalize=True)
    with raydl.Loader(source, global_batch_size=size, transform=steps, readers=readers) as loader:
        yield from (batch["image"] for batch in loader.iterator().iter_torch_batches(device=on))


def look(images: torch.Tensor) -> int:
    images[:, 0, 0, 0].sum().item()  # Waits until the batch is really there.
    return len(images)


def training_step(device: torch.device) -> Touch:
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(images: torch.Tensor) -> int:
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss = logits.float().log_softmax(1)[:, 0].mean().neg()
        loss.backward()
        optimizer.step()
        loss.item()  # Or only the queueing of steps would be timed.
        return len(images)

    return step


def megabytes_taken(batches: Batches) -> float:
    """By all processes, over some batches. The GPU must be otherwise idle."""
    torch.cuda.empty_cache()
    before = least = torch.cuda.mem_get_info()[0]
    with contextlib.closing(batches()) as running:
        for images in itertools.islice(running, 20):
            look(images)
            least = min(least, torch.cuda.mem_get_info()[0])
    return (before - least) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=100, help="timed in each round")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--device", default="cuda:0", help='"cpu" only tries out this script')
    options = parser.parse_args()
    device, size, skipped = torch.device(options.device), options.batch_size, options.batches // 5
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")

    with tempfile.TemporaryDirectory() as scratch:
        photos = photos_in(options.data, scratch)
        source, work = repeated(photos, 2 * options.batches + 20, size, normalize=True)
        start_ray()
        readers = {"raydl, CPU readers": raydl.Readers(device="cpu")}
        if on_gpu:
            readers["raydl, GPU readers"] = raydl.Readers(device="gpu")
            readers["raydl, a GPU reader, per_shard=0"] = raydl.Readers(device="gpu", per_shard=0)
        loaders: dict[str, Batches] = {
            PEER: partial(dali_alone, work, size, on_gpu, 0.65),
            f"{PEER}, hw_decoder_load=1": partial(dali_alone, work, size, on_gpu, 1.0),
            **{name: partial(ours, source, size, options.device, r) for name, r in readers.items()},
        }
        if on_gpu:  # First, since DALI's pool in this process only grows.
            print("GPU memory, beyond this process's CUDA context")
            for name, batches in loaders.items():
                print(f"  {name:48}{megabytes_taken(batches):8,.0f} MB", flush=True)

        def race(title: str, contenders: dict[str, Batches], touch: Touch, peer: str) -> None:
            def rate(name: str) -> float:
                return steady_rate(contenders[name](), touch, max(skipped, 1), options.batches)

            rates = {name: partial(rate, name) for name in contenders}
            compare(title, rates, peer, options.rounds, "images a second")

        race(f"Onto {device}", loaders, look, PEER)
        resident = torch.randn(size, 3, peers.SIDE, peers.SIDE, device=device)
        loaders[RESIDENT] = partial(itertools.repeat, resident)
        race("Beside a ResNet-50 training step", loaders, training_step(device), RESIDENT)


if __name__ == "__main__":
    main()
