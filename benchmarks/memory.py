"""What raydl's reader actors hold, as Linux reports it."""

from pathlib import Path

import ray


def reader_pids() -> list[int]:
    actors = ray._private.state.actors().values()
    return [
        a["Pid"] for a in actors if a["State"] == "ALIVE" and a["ActorClassName"] == "ReaderShell"
    ]


def private_megabytes(pid: int | str) -> float:
    """Memory that is the process's own: neither shared libraries nor the object store."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def readers_megabytes() -> float:
    return sum(map(private_megabytes, reader_pids()))
