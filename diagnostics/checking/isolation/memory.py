"""Keeps a check from using the memory that the host needs. Limits are known on Linux only."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from diagnostics.checking.errors import CheckSkippedError, InsufficientMemoryError

# The host's own call still has to allocate its results, and the check its reference outputs.
_MAX_FRACTION = 0.25
NEGLIGIBLE_BYTES = 2**22
_CGROUP = Path("/sys/fs/cgroup")


def require_memory(
    byte_count: int, available_bytes: float | None = None, max_fraction: float = _MAX_FRACTION
) -> None:
    """Raise `InsufficientMemoryError` if `byte_count` exceeds `max_fraction` of the free memory.

    `available_bytes` is the free memory of a device; by default it is that of this process.
    """
    if byte_count <= NEGLIGIBLE_BYTES:
        return
    if available_bytes is None:
        available_bytes = _get_available_bytes()
    if byte_count > max_fraction * available_bytes:
        raise InsufficientMemoryError(
            f"the check needs {byte_count / 1e6:,.0f} MB, which is more than "
            f"{max_fraction:.0%} of the free memory"
        )


def release_free_memory() -> None:
    """Return the allocator's free pages to the system, where the C library is glibc.

    It retains freed arrays of up to 32 MB, whose fragments can double the resident size.
    """
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def limit_memory(extra_bytes: int | None) -> Iterator[None]:
    """In a child process: make allocations fail beyond `extra_bytes` more than it uses now.

    None stands for half of the machine's memory. If the machine still runs out, the kernel kills
    this process and not the host.
    """
    if sys.platform != "linux":
        yield
        return
    import resource

    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000", encoding="ascii")
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    half_of_memory = os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() // 2
    limit = _read_kilobytes("/proc/self/status", "VmData") + (extra_bytes or half_of_memory)
    if limits[0] == resource.RLIM_INFINITY or limit < limits[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def _get_available_bytes() -> float:
    """Return the smallest headroom of the machine, the container and this process's limits."""
    if sys.platform != "linux":
        return math.inf
    import resource

    headrooms = [_read_kilobytes("/proc/meminfo", "MemAvailable")]
    for kind, field in (resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            headrooms.append(limit - _read_kilobytes("/proc/self/status", field))
    # Without a cgroup limit the files are missing, or `memory.max` says "max". The page cache is
    # reclaimable, so only anonymous memory counts as used.
    with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
        statistics = dict(map(bytes.split, (_CGROUP / "memory.stat").read_bytes().splitlines()))
        headrooms.append(int((_CGROUP / "memory.max").read_bytes()) - int(statistics[b"anon"]))
    return min(headrooms)


def _read_kilobytes(path: str, field: str) -> int:
    """Return the value of `field` in the `/proc` file at `path`, in bytes."""
    match = re.search(rf"^{field}:\s*(\d+)".encode(), Path(path).read_bytes(), re.MULTILINE)
    if match is None:
        raise CheckSkippedError(f"{path} does not report {field}")
    return int(match[1]) * 1024
