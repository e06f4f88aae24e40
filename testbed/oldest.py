"""Prints pip constraints that hold each dependency to the series of its lower bound."""

import re
from pathlib import Path

_PROJECT = Path(__file__).parent.parent / "pyproject.toml"
_BOUNDED = re.compile(r'"([\w-]+)(?:\[[\w,]+\])?>=([\d.]+)')


def constraints() -> list[str]:
    """Python 3.10 has no TOML parser, and the quoted requirements need none."""
    _, requirements = _PROJECT.read_text().split("[project]")
    return sorted({f"{name}=={bound}.*" for name, bound in _BOUNDED.findall(requirements)})


if __name__ == "__main__":
    print(*constraints(), sep="\n")
