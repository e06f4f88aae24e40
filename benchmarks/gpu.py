"""GPU readers against DALI alone in the consumer's process: `make bench-gpu`."""

import argparse
import sys
import tempfile
from collections.abc import Iterator

import torch

import raydl
from benchmarks import image_peers as peers
from benchmarks.harness import CORES, compare, start_ray
from benchmarks.images import augmentation, photos_in, repeated
from benchmarks.normalizing import MEAN, STD
from benchmarks.rates import steady_rate

BATCH_SIZE, SKIPPED = 256, 16
PEER = "DALI alone"


def dali_alone(work: peers.Work, on_gpu: bool, **decoding: float) -> peers.Epoch:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size=BATCH_SIZE, num_threads=CORES, device_id=0 if on_gpu else None)
    with pipeline:
        jpegs, _ = fn.readers.file(files=work.paths, labels=work.labels, random_shuffle=True)
        images = fn.decoders.image(jpegs, device="mixed" if on_gpu else "cpu", **decoding)
        images = fn.random_resized_crop(images, size=(peers.SIDE, peers.SIDE))
        scaling = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scaling)
        )
    pipeline.build()

    def epoch() -> Iterator[torch.Tensor]:
        for _ in range(len(work.paths) // BATCH_SIZE):
            yield torch.from_dlpack(pipeline.run()[0].as_tensor())

    return epoch


def touch(images: torch.Tensor) -> int:
    images[:, 0, 0, 0].sum().item()  # Waits until the batch is really there.
    return len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=200, help="timed in each round")
    parser.add_argument("--device", default="cuda:0", help='"cpu" only tries out this script')
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")

    with tempfile.TemporaryDirectory() as scratch:
        photos = photos_in(options.data, scratch)
        source, work = repeated(photos, options.batches + 2 * SKIPPED, BATCH_SIZE, normalize=True)
        start_ray()
        settings = {"raydl": {}, "raydl, CPU readers": {"device": "cpu"}}
        settings |= {f"raydl, {n} GPU readers": {"per_shard": n} for n in (1, 4) if on_gpu}
        shards = {
            name: raydl.Loader(
                source,
                global_batch_size=BATCH_SIZE,
                transform=augmentation(normalize=True),
                readers=raydl.Readers(**own),
            ).iterator()
            for name, own in settings.items()
        }
        epochs = {
            PEER: dali_alone(work, on_gpu),
            # raydl leaves it unused, since its pixels would depend on the number of ranks.
            "DALI, no hardware decoder": dali_alone(work, on_gpu, hw_decoder_load=0.0),
        } | {
            name: lambda s=shard: (b["image"] for b in s.iter_torch_batches(device=options.device))
            for name, shard in shards.items()
        }
        contenders = {
            name: lambda epoch=epoch: steady_rate(epoch(), touch, SKIPPED, options.batches)
            for name, epoch in epochs.items()
        }
        compare(f"Onto {options.device}", contenders, PEER, options.rounds, "images a second")
        print(shards["raydl"].stats())


if __name__ == "__main__":
    main()
