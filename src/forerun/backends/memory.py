"""Measures the host memory that this process can still allocate."""

import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    subdirectory: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat; the kernel reclaims these before it kills


_CGROUP_V2 = _CgroupLayout("", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = _CgroupLayout(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def measure_available_memory() -> int:
    """Return the bytes left under the tightest limit: the host's, a cgroup's or `ulimit -v`.

    Everything already allocated, such as the weights of the target and the drafters, is excluded.
    """
    available = [psutil.virtual_memory().available, *_read_cgroup_headrooms()]
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space_limit != resource.RLIM_INFINITY:
        available.append(address_space_limit - psutil.Process().memory_info().vms)
    return max(int(min(available)), 0)


def check_weights_fit(byte_count: int) -> None:
    """Past a cgroup's limit the kernel kills the process, where other limits fail an allocation."""
    if byte_count > min(_read_cgroup_headrooms(), default=byte_count):
        raise MemoryError(f"the weights need {byte_count} bytes, more than the cgroup has left")


def _read_cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left in each cgroup that limits this process, ancestors included."""
    try:
        memberships = CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        # A container may mount its own cgroup as the root, so that only "." exists.
        relative_path = Path(path.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            headroom = _read_headroom(CGROUP_MOUNT / layout.subdirectory / ancestor, layout)
            if headroom is not None:
                yield headroom


def _read_headroom(directory: Path, layout: _CgroupLayout) -> int | None:
    try:
        limit = (directory / layout.limit_file).read_text().strip()
        usage = int((directory / layout.usage_file).read_text())
    except OSError:
        return None
    if limit == "max":
        return None
    try:
        statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    except OSError:  # sandboxed kernels omit it
        statistics = {}
    page_cache = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
    return int(limit) - usage + page_cache
