"""Answers "is loading my bottleneck?" from a consumer's figures."""

from collections.abc import Iterator

from raydl.core.bad_samples import BadSample
from raydl.runtime.metrics.counters import FAULTS, STAGES, Figures
from raydl.runtime.pools.base import FROM_A_REPLICA
from raydl.runtime.spec import ShardSpec
from raydl.transforms.map import Map

_HARMLESS_WAIT = 0.05
_SECONDS_FOR_A_LARGE_PHOTO = 0.01
_MORE_CORES = 'add cores with Readers(placement="spread", per_shard=...)'

Line = tuple[str, str]  # A heading and its text.


def report(figures: Figures, spec: ShardSpec) -> str:
    """Returns the text of `stats()`."""
    title = (
        f"Rank {spec.rank.number} of {spec.rank.world_size}: {figures['batches']:,} batches, "
        f"{figures['samples']:,} samples"
    )
    return "\n".join([title, *(f"  {name:11} {text}" for name, text in _lines(figures))])


def advice(figures: Figures, spec: ShardSpec, gpu_may_help: bool = False) -> str:
    """Names the stage that takes the most time, and a setting that would help."""
    if figures["wait_share"] is None:
        return "There are too few batches to tell."
    if figures["wait_share"] < _HARMLESS_WAIT:
        return "Loading is not the bottleneck."
    if figures["transport"] == FROM_A_REPLICA:
        return "A replica on this node reads for this rank. See that one's stats()."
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


def _remedy(stage: str, figures: Figures, spec: ShardSpec) -> str:
    pipeline = spec.pipeline
    if stage == "read":
        return _remedy_for_reading(figures, spec)
    if stage == "decode":
        return _remedy_for_decoding(figures, spec)
    if stage == "transform" and any(isinstance(step, Map) for step in pipeline.chain.everything):
        return f"replace each Map by raydl's transforms or run it after the crop, or {_MORE_CORES}"
    if stage == "collate" and pipeline.collation.function:
        return f"set collate= to raydl's collators, or {_MORE_CORES}"
    if stage == "transfer":
        return "raise global_batch_size, or normalize on a GPU: iter_torch_batches(device=...)"
    return _MORE_CORES


def _remedy_for_reading(figures: Figures, spec: ShardSpec) -> str:
    pipeline = spec.pipeline
    decoded_by_source = set(pipeline.order.data.traits.video_fields) - pipeline.lazy_fields
    if pipeline.has_clips and decoded_by_source:
        return _remedy_by_caching(figures, spec)
    if not figures["bytes_read"]:  # It is the user's own `__getitem__`.
        return f"if the source decodes images, leave that to T.Decode, or {_MORE_CORES}"
    remedy = f"{_more_readers(figures)}, so that more reads overlap"
    if spec.order.has_indices:
        return remedy
    return f"wrap preprocess in sources.batched, or {remedy}"


def _remedy_for_decoding(figures: Figures, spec: ShardSpec) -> str:
    if figures["device"] != "cpu":
        return _more_readers(figures)
    core_seconds = figures["decode_seconds"] * figures["threads"]
    are_large = core_seconds > _SECONDS_FOR_A_LARGE_PHOTO * figures["samples"]
    if are_large and not (spec.pipeline.chain.shrinks or spec.pipeline.has_clips):
        return "for large photos, set Decode(max_side=1024)"
    return _remedy_by_caching(figures, spec)


def _remedy_by_caching(figures: Figures, spec: ShardSpec) -> str:
    if not spec.readers.cache:
        return f'set Readers(cache="8GB"), or {_MORE_CORES}'
    if spec.pipeline.has_clips and not figures["cache_misses"]:  # A larger one would keep no more.
        return _MORE_CORES
    return f"if the second epoch misses the cache too, raise Readers(cache=...), or {_MORE_CORES}"


def _more_readers(figures: Figures) -> str:
    return f"try Readers(per_shard={2 * figures['readers']})"


def _lines(figures: Figures) -> Iterator[Line]:
    yield from _lines_on_time(figures)
    if figures["device"] and figures["transport"] != FROM_A_REPLICA:
        readers = f"{figures['readers'] or 'in this process,'} on {figures['device']}"
        megabytes = figures["bytes_read"] / 1e6
        yield "Readers", f"{readers}, threads={figures['threads']}; {megabytes:,.1f} MB read"
    yield from _lines_on_sources(figures)
    if figures["too_long"]:
        yield "Too long", f"{figures['too_long']:,} documents read that do not fit into a row"
    if figures["backend"]:
        why = f", since {figures['device_reason']}" if figures["device_reason"] else ""
        yield "Pixels", f"{figures['backend']} back end{why}"
    if figures["transport"]:
        yield "Transport", figures["transport"]
    if figures["fallback"]:
        yield "Fallback", figures["fallback"]
    yield from _lines_on_caches(figures)
    yield "Faults", ", ".join(f"{figures[name]:,} {name.replace('_', ' ')}" for name in FAULTS)
    for sample in figures["latest_bad_samples"]:
        yield "", str(BadSample(**sample))
    yield "Advice", figures["advice"]


def _lines_on_time(figures: Figures) -> Iterator[Line]:
    share = figures["wait_share"]
    if share is not None:
        start = figures["startup_seconds"]
        yield "Throughput", f"{figures['samples_per_second']:,.0f} samples a second"
        yield "Waiting", f"{share:.0%} of the loop's time, after {start:.1f} s to start"
    if figures["samples"]:
        stages = []
        for name in STAGES:
            microseconds = 1e6 * figures[f"{name}_seconds"] / figures["samples"]
            decimals = 1 if microseconds < 10 else 0
            stages.append(f"{name} {microseconds:,.{decimals}f}")
        yield "Stages", f"{', '.join(stages)} µs a sample"


def _lines_on_sources(figures: Figures) -> Iterator[Line]:
    sources = figures["sources"]
    for name, source in sources.items():
        phrases = []
        for unit in ("rows", "tokens"):
            if unit in source:
                share = source[unit] / max(sum(each[unit] for each in sources.values()), 1)
                phrases.append(f"{source[unit]:,} {unit} ({share:.0%})")
        passes = "1 pass" if source["passes"] == 1 else f"{source['passes']:,} passes"
        yield f"Source {name}", ", ".join([*phrases, passes])


def _lines_on_caches(figures: Figures) -> Iterator[Line]:
    hits = figures["cache_hits"]
    if images := hits + figures["cache_misses"]:
        yield "Cache", f"{hits:,} hits, {hits / images:.0%} of images"
    from_disk = figures["disk_cache_hit_bytes"]
    if remote := from_disk + figures["disk_cache_miss_bytes"]:
        yield "Disk cache", f"{from_disk / 1e6:,.1f} MB, {from_disk / remote:.0%} of remote bytes"
