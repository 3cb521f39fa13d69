"""How many workers a machine gets, and what counts as a lack of memory."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.backends.cuda.inventory import measure_free_bytes
from kernelgate.errors import InfrastructureError
from kernelgate.execution.capacity import Capacity, choose_worker_count, measure_free_host_bytes
from kernelgate.harness.blame import is_out_of_memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("capacity", "devices", "processes", "slots", "limit"),
    [
        (Capacity(16, 120 * GIB, 78 * GIB), 1, 1, 20, ""),
        (Capacity(16, 60 * GIB, 22 * GIB), 1, 1, 8, "the GPU has 22.0 GiB free"),
        (Capacity(16, 14 * GIB, 22 * GIB), 1, 1, 7, "the host has 14.0 GiB free"),
        (Capacity(16, 14 * GIB, 22 * GIB), 1, 2, 3, "the host has 14.0 GiB free"),
        (Capacity(192, 100 * GIB, 78 * GIB), 8, 1, 7, "the host has 100.0 GiB free"),
        (Capacity(1, GIB, GIB), 1, 1, 1, ""),
    ],
)
def test_the_scarcest_resource_sets_the_number_of_workers(capacity, devices, processes, slots, limit):
    assert choose_worker_count(capacity, devices, True, 1.25, processes) == (slots, limit)


@given(st.integers(1, 256), st.integers(0, 1 << 41), st.integers(0, 1 << 38), st.integers(1, 8))
def test_more_of_anything_never_means_fewer_workers(cores, host_bytes, gpu_bytes, devices):
    def count(*capacity):
        return choose_worker_count(Capacity(*capacity), devices, True, 1.25, 2).slots

    assert 1 <= count(cores, host_bytes, gpu_bytes) <= count(cores + 1, host_bytes + GIB, gpu_bytes + GIB) <= 20


@pytest.mark.parametrize(
    "files",
    [
        {  # version 2, where the limit is on the job and not on its step
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/step/memory.current": "1\n",
            "sys/fs/cgroup/job/memory.max": "9000\n",
            "sys/fs/cgroup/job/memory.current": "5000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 4000\ninactive_file 1000\n",
        },
        {  # version 1, in a container that sees its own group at the top
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a:b\n4:memory:/docker/a:b\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000\n",
        },
    ],
)
def test_a_cgroup_limits_the_hosts_free_memory(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert measure_free_host_bytes(tmp_path) == 5000


def test_a_cards_free_memory_is_read_and_an_exclusive_card_is_refused(tmp_path, monkeypatch):
    answers = "--id=0) echo '22528, Default';; --id=1) echo '[N/A], Default';; *) echo '9, Exclusive_Process';;"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $3 in {answers} esac")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert (measure_free_bytes("0"), measure_free_bytes("1")) == (22 * GIB, None)
    with pytest.raises(InfrastructureError, match=r"GPU 2 is in the compute mode Exclusive_Process.*-c DEFAULT"):
        measure_free_bytes("2")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), True),
        (OSError(12, "Cannot allocate memory"), True),
        (MemoryError(), True),
        (RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (AssertionError("assert 'fine' == 'out of memory'"), False),
    ],
)
def test_every_way_of_saying_out_of_memory_is_understood_also_as_a_cause(error, expected):
    wrapper = ValueError("the launch failed")
    wrapper.__cause__ = error
    assert is_out_of_memory(error) == is_out_of_memory(wrapper) == expected
