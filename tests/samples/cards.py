"""Operators that double their input, and that depend in one way each on the GPU that they are compiled for."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

# As libraries do, this asks once, on import.
IS_AMD = torch.version.hip is not None
PROPERTIES = torch.cuda.get_device_properties(0)
TARGET = triton.runtime.driver.active.get_current_target()


def inputs(n, device):
    return {"x": torch.randn(n, device=device)}


def trainable_inputs(n, device):
    return (torch.randn(n, device=device, requires_grad=True),)  # torch 2.11's `apply` takes no keywords


def reference(x):
    return x * 2


@triton.jit
def _double(x_ptr, y_ptr, n, IN_PTX: tl.constexpr = False):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < n)
    y = tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=f,f", [x], tl.float32, True, 1) if IN_PTX else x * 2
    tl.store(y_ptr + at, y, mask=at < n)


@triton.jit
def _double_in_libdevice(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < n)
    tl.store(y_ptr + at, libdevice.add_rn(x, x), mask=at < n)


def double(x, kernel=_double, **options):
    y = torch.empty(len(x), device=x.device)
    kernel[(triton.cdiv(len(x), 128),)](x.contiguous(), y, len(x), **options)
    return y


def nvidia_option(x):
    return double(x, maxnreg=None)


def amd_option(x):
    assert torch.version.hip, "this needs ROCm"
    return double(x, waves_per_eu=2)


def adapting(x):
    assert (TARGET.backend == "hip") == IS_AMD == PROPERTIES.gcnArchName.startswith("gfx") == (TARGET.warp_size == 64)
    return double(x, num_warps=1024 // PROPERTIES.warp_size, **{"waves_per_eu" if IS_AMD else "maxnreg": 32})


def too_many_warps(x):
    return double(x, num_warps=32)


def in_ptx(x):
    return double(x, IN_PTX=True)


def refusing(x):
    if IS_AMD:
        raise NotImplementedError("only for NVIDIA")
    return nvidia_option(x)


def skipping(x):
    if IS_AMD:
        pytest.skip("only for NVIDIA")
    return nvidia_option(x)


def incomplete_table(x):
    return double(x, num_warps={"cuda": 4}[TARGET.backend])


def vendor_package(x):
    if IS_AMD:
        __import__("a_package_of_rocm")
    return double(x)


def after_a_read(x, first=double):
    """Makes its faulty launch only if it sees the right result of the first one."""
    return nvidia_option(x) if torch.equal(first(x), x * 2) else x * 2


def after_an_unknown_read(x):
    return after_a_read(x, lambda x: double(x, IN_PTX=PROPERTIES.major == 7))


def in_cuda_libdevice(x):
    return double(x, _double_in_libdevice)


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return double(x)

    @staticmethod
    def backward(context, gradient):
        return nvidia_option(gradient)


def tuned(*configs):
    kernel = triton.autotune([triton.Config(*config) for config in configs], key=[])(_double)
    return lambda x: double(x, kernel)


one_config_fits = tuned(({}, 32), ({}, 4))
no_config_fits = tuned(({}, 32), ({"IN_PTX": False}, 32))
option_in_a_later_config = tuned(({}, 4), ({"maxnreg": 32}, 4))


@triton.jit
def _double_by_gathering(x_ptr, y_ptr, n, SIZE: tl.constexpr):
    """The source of a gather across warps lies in shared memory."""
    source, at = tl.arange(0, SIZE), tl.arange(0, 128)
    x = tl.gather(tl.load(x_ptr + source, mask=source < n, other=0.0), at, 0)
    tl.store(y_ptr + at, x * 2, mask=at < n)


def large_tiles(x):
    configs = [triton.Config({"SIZE": 1 << 15}, num_warps) for num_warps in (16, 8)]
    return double(x, triton.autotune(configs, key=[])(_double_by_gathering))


def retrying(x):
    try:
        return too_many_warps(x)
    except triton.OutOfResources:
        return double(x)
