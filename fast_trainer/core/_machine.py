"""The cores and memory that this process may use, and its peak memory."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import psutil

_MEMORY_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """Returns the bytes of RAM, or the container's cap if that is lower."""
    limits = [psutil.virtual_memory().total]
    for cap in _MEMORY_CAPS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(cap).read_text()))
    return min(limits)


def spare_memory() -> int:
    """Returns the bytes that may be locked or filled without harm: half of those that are available."""
    return min(psutil.virtual_memory().available, usable_memory()) // 2


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
