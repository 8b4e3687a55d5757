"""How much more memory this process may take. Past that, the operating system ends it, and every weight with it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the files with the limit and the usage, and the prefix in `memory.stat`.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class HostMemory(NamedTuple):
    free: int
    total: int


def host_memory() -> HostMemory:
    """In bytes, under the tightest of the machine's size, a container's cap and `ulimit`."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.available, machine.total)]
    if psutil.LINUX:
        bounds += [*_control_groups(), *_resource_limits()]
    return HostMemory(max(0, min(each.free for each in bounds)), min(each.total for each in bounds))


def _control_groups() -> Iterator[HostMemory]:
    """The process's own and those above it. A container sees its own as the root, whatever the path says."""
    lines = _MEMBERSHIP.read_text(encoding="utf-8").splitlines() if _MEMBERSHIP.exists() else []
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in _FILES:
            continue
        limit_file, usage_file, prefix = _FILES[controller]
        own = PurePosixPath(name.lstrip("/"))
        for folder in (_GROUPS / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # The group is out of sight, or its limit is "max".
                limit, usage = (int((folder / file).read_bytes()) for file in (limit_file, usage_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text(encoding="utf-8").splitlines()))
                # Cached files count as used, but give way.
                cached = sum(int(counts.get(f"{prefix}{key}", 0)) for key in ("active_file", "inactive_file"))
                yield HostMemory(limit - usage + cached, limit)


def _resource_limits() -> Iterator[HostMemory]:
    process = psutil.Process()
    for resource, counter in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield HostMemory(limit - getattr(process.memory_info(), counter), limit)
