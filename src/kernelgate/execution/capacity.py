"""Measures what a machine has room for, and chooses from that how many workers share one of its devices."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_GIB = 1 << 30
MAX_CORES_PER_DEVICE = 16
# What one process takes on average, with its context and its share of the compiling forks. Twenty workers on the
# bundled suite peak at 54 GB of an H100 and 32 GB of its host.
_GPU_BYTES_PER_WORKER = 2.75 * _GIB
_HOST_BYTES_PER_GPU_WORKER = 1.6 * _GIB
# A process that waits for its turn keeps only its context, and a small cache, on the GPU.
_GPU_BYTES_PER_IDLE_WORKER = 1.25 * _GIB
_HOST_BYTES_PER_CPU_WORKER = 0.75 * _GIB
# For the driver, which grows during a run, and for the fork servers.
_HOST_BYTES_SET_ASIDE = 1.5 * _GIB

# For each version of cgroups: where its memory controller is mounted, and the names of its limit, its usage, and the
# part of that usage which the kernel would reclaim.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class Capacity(NamedTuple):
    """What a node has for a run, as a process there finds it."""

    cores: float
    host_bytes: int
    # Of the one leased GPU. None if there is none, or if its driver does not tell.
    gpu_bytes: int | None = None


class WorkerCount(NamedTuple):
    """How many worker slots a device gets."""

    slots: int
    # The memory that keeps the number below what the cores could run, in words. Empty if none does.
    limited_by: str = ""


def count_cores() -> int:
    """Return how many cores this process may run on, which Slurm or `taskset` may have narrowed."""
    return len(os.sched_getaffinity(0))


def measure_free_host_bytes(root: Path = Path("/")) -> int:
    """Return how much more memory this process and its children can take, within the limits of its cgroups."""
    return min([psutil.virtual_memory().available, *_list_cgroup_headrooms(root)])


def choose_worker_count(
    capacity: Capacity, devices: int, needs_gpu: bool, workers_per_core: float, processes_per_slot: int
) -> WorkerCount:
    """Return how many worker slots one of a node's `devices` gets. It gets at least one.

    A slot has `processes_per_slot` processes, which take turns: one for the work tree, and maybe one for the base.
    """
    by_cores = int(min(capacity.cores / devices, MAX_CORES_PER_DEVICE) * workers_per_core)
    counts = [WorkerCount(by_cores)]

    host_bytes_per_slot = processes_per_slot * (_HOST_BYTES_PER_GPU_WORKER if needs_gpu else _HOST_BYTES_PER_CPU_WORKER)
    by_host = int((capacity.host_bytes - _HOST_BYTES_SET_ASIDE) / devices / host_bytes_per_slot)
    counts.append(WorkerCount(by_host, f"the host has {capacity.host_bytes / _GIB:.1f} GiB free"))

    if capacity.gpu_bytes is not None:
        gpu_bytes_per_slot = _GPU_BYTES_PER_WORKER + (processes_per_slot - 1) * _GPU_BYTES_PER_IDLE_WORKER
        by_gpu = int(capacity.gpu_bytes / gpu_bytes_per_slot)
        counts.append(WorkerCount(by_gpu, f"the GPU has {capacity.gpu_bytes / _GIB:.1f} GiB free"))
    return min((count._replace(slots=max(count.slots, 1)) for count in counts), key=lambda count: count.slots)


def _list_cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each memory limit of this process's cgroup, and of those above it."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable_key = _CGROUP_V1 if controllers else _CGROUP_V2
        # A container may have its own group mounted as the top, so that only the last of these folders exists.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                headroom = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
                yield headroom + _read_statistic(folder / "memory.stat", reclaimable_key)


def _read_statistic(file: Path, key: str) -> int:
    """Return one figure of a cgroup's `memory.stat`, or 0 if it has none."""
    if not file.exists():
        return 0
    return int(dict(line.split() for line in file.read_text().splitlines()).get(key, 0))
