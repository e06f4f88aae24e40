"""Answers "is loading my bottleneck?" from a consumer's figures."""

from collections.abc import Iterator
from typing import Any

from raydl.core.bad_samples import BadSample
from raydl.runtime.metrics.counters import FAULTS, STAGES
from raydl.runtime.spec import ShardSpec
from raydl.transforms.map import Map

_HARMLESS_WAIT = 0.05
_SECONDS_FOR_A_LARGE_PHOTO = 0.01
_MORE_CORES = 'add cores with Readers(placement="spread", per_shard=...)'


def report(figures: dict[str, Any], spec: ShardSpec) -> str:
    title = (
        f"Rank {spec.rank.number} of {spec.rank.world_size}: {figures['batches']:,} batches, "
        f"{figures['samples']:,} samples"
    )
    return "\n".join([title, *(f"  {name:11} {text}" for name, text in _lines(figures))])


def advice(figures: dict[str, Any], spec: ShardSpec, gpu_may_help: bool = False) -> str:
    if figures["wait_share"] is None:
        return "There are too few batches to tell."
    if figures["wait_share"] < _HARMLESS_WAIT:
        return "Loading is not the bottleneck."
    if not figures["readers"]:
        return "Nothing reads ahead. Use reader processes: Readers(per_shard=None)."
    # The readers share their stages, but the transfer is the consumer's alone.
    load = {stage: figures[f"{stage}_seconds"] / figures["readers"] for stage in STAGES}
    load["transfer"] = figures["transfer_seconds"]
    stage = max(load, key=load.__getitem__)
    remedy = _remedy(stage, figures, spec)
    if gpu_may_help and stage in ("decode", "transform"):
        remedy = f'try Readers(device="gpu"), or {remedy}'
    return f"Most time goes to {stage}: {remedy}."


def _remedy(stage: str, figures: dict[str, Any], spec: ShardSpec) -> str:
    pipeline = spec.pipeline
    more_readers = f"try Readers(per_shard={2 * figures['readers']})"
    if stage == "read" and not figures["bytes_read"]:  # It is the user's own `__getitem__`.
        return f"if the source decodes images, leave that to T.Decode, or {_MORE_CORES}"
    if stage == "read":
        wrap = "" if pipeline.order.has_indices else "wrap preprocess in sources.batched, or "
        return f"{wrap}{more_readers}, so that more reads overlap"
    if stage == "decode":
        if figures["device"] != "cpu":
            return more_readers
        is_large = figures["decode_seconds"] * figures["threads"] > (
            _SECONDS_FOR_A_LARGE_PHOTO * figures["samples"]
        )
        if is_large and not pipeline.chain.shrinks:
            return "for large photos, set Decode(max_side=1024)"
        if not spec.readers.cache:
            return f'set Readers(cache="8GB"), or {_MORE_CORES}'
        return (
            f"if the second epoch misses the cache too, raise Readers(cache=...), or {_MORE_CORES}"
        )
    if stage == "transform" and any(isinstance(step, Map) for step in pipeline.chain.everything):
        return f"replace each Map by raydl's transforms or run it after the crop, or {_MORE_CORES}"
    if stage == "collate" and pipeline.collation.function:
        return f"set collate= to raydl's collators, or {_MORE_CORES}"
    if stage == "transfer":
        return "raise global_batch_size, or normalize on a GPU: iter_torch_batches(device=...)"
    return _MORE_CORES


def _lines(figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if figures["wait_share"] is not None:
        share, start = figures["wait_share"], figures["startup_seconds"]
        yield "Throughput", f"{figures['samples_per_second']:,.0f} samples a second"
        yield "Waiting", f"{share:.0%} of the loop's time, after {start:.1f} s to start"
    if figures["samples"]:
        each = {name: 1e6 * figures[f"{name}_seconds"] / figures["samples"] for name in STAGES}
        stages = ", ".join(f"{name} {time:,.{int(time < 10)}f}" for name, time in each.items())
        yield "Stages", f"{stages} µs a sample"
    if figures["device"]:
        readers = f"{figures['readers'] or 'in this process,'} on {figures['device']}"
        megabytes = figures["bytes_read"] / 1e6
        yield "Readers", f"{readers}, threads={figures['threads']}; {megabytes:,.1f} MB read"
    total = sum(own["rows"] for own in figures["sources"].values()) or 1
    for name, own in figures["sources"].items():
        passes = f"{own['passes']:,} pass{'' if own['passes'] == 1 else 'es'}"
        yield f"Source {name}", f"{own['rows']:,} rows ({own['rows'] / total:.0%}), {passes}"
    if figures["backend"]:
        why = f", since {figures['device_reason']}" if figures["device_reason"] else ""
        yield "Pixels", f"{figures['backend']} back end{why}"
    if figures["transport"]:
        yield "Transport", figures["transport"]
    if figures["fallback"]:
        yield "Fallback", figures["fallback"]
    hits, misses = figures["cache_hits"], figures["cache_misses"]
    if hits or misses:
        yield "Cache", f"{hits:,} hits, {hits / (hits + misses):.0%} of images"
    kept, fetched = figures["disk_cache_hit_bytes"], figures["disk_cache_miss_bytes"]
    if kept or fetched:
        yield "Disk cache", f"{kept / 1e6:,.1f} MB, {kept / (kept + fetched):.0%} of remote bytes"
    yield "Faults", ", ".join(f"{figures[name]:,} {name.replace('_', ' ')}" for name in FAULTS)
    for sample in figures["latest_bad_samples"]:
        yield "", str(BadSample(**sample))
    yield "Advice", figures["advice"]
