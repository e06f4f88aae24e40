"""What raydl's reader actors hold, as Linux reports it."""

from pathlib import Path

from benchmarks.kills import actor_pids


def private_megabytes(pid: int | str) -> float:
    """Memory that is the process's own: neither shared libraries nor the object store."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def readers_megabytes() -> float:
    return sum(map(private_megabytes, actor_pids("ReaderShell")))
