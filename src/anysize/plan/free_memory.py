"""How much memory this process holds, and how much more it could have."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
"""By controller, for cgroups v2 and v1: the limits, the usage, and the parts of it that are only cached files."""


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def free_bytes(root: Path = Path("/")) -> int:
    """What the machine has available, or what the tightest cgroup round this process leaves, as in a container."""
    return max(min([psutil.virtual_memory().available, *_left_by_cgroups(root)]), 0)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8", "replace").splitlines()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    return next((int(line) for line in _lines(path) if line.isdecimal()), None)


def _left_by_cgroups(root: Path) -> Iterator[int]:
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, own = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            limits, usage, cached = _FILES[controller]
            # A limit holds for all groups below it. A container may see its own group as the root, whatever its name.
            for group in (Path(own.lstrip("/")), *Path(own.lstrip("/")).parents):
                folder = root / "sys/fs/cgroup" / controllers / group
                counts = dict(entry.partition(" ")[::2] for entry in _lines(folder / "memory.stat"))
                used = (_number(folder / usage) or 0) - sum(int(counts.get(name, 0)) for name in cached)
                yield from (limit - max(used, 0) for name in limits if (limit := _number(folder / name)) is not None)
