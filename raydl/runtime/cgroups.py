"""Reads the limits that a container or a job scheduler has set, from cgroups v1 and v2."""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def cpu_quota(root: Path = _ROOT) -> float:
    """Returns the CPUs' worth of time that this process's group may use, or infinity."""
    quotas = [math.inf]
    for folder in _folders(root, "cpu"):
        words = _words(folder / "cpu.max")
        words = words or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdigit, words)):  # No limit is "max", or -1.
            quota, period = map(int, words)
            quotas.append(quota / period)
    return min(quotas)


def free_memory(root: Path = _ROOT) -> float:
    """Returns the bytes that are left to this process's group, or infinity if nothing says."""
    node = _table(root / "proc/meminfo")
    amounts = [node.get("MemAvailable:", math.inf) * 1024]
    for folder in _folders(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            # Cached files count as used, but give way. In v1 only the totals include subgroups.
            stats = _table(folder / "memory.stat")
            kinds = ("active_file", "inactive_file")
            cached = sum(stats.get(f"total_{kind}", stats.get(kind, 0)) for kind in kinds)
            amounts.append(max(int(limit[0]) - int(used[0]) + cached, 0))
    return min(amounts)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of this process's group and those above it, whose limits hold too."""
    groups = {}  # By controller. That of v2 is "".
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(group)))
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, about = line.partition(" - ")
        if about.startswith("cgroup2 "):
            own = groups.get("")
        elif about.startswith("cgroup ") and controller in about.split()[-1].split(","):
            own = groups.get(controller)
        else:
            continue
        # In a container, the mount shows only a part of the tree.
        shown, mount_point = mount.split()[3:5]
        below = own.relative_to(shown) if own and own.is_relative_to(shown) else Path()
        for level in (below, *below.parents):
            yield root / mount_point.lstrip("/") / level


def _table(file: Path) -> dict[str, int]:
    rows = map(str.split, _lines(file))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _words(file: Path) -> list[str]:
    return " ".join(_lines(file)).split()


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").splitlines()
    except OSError:
        return []
