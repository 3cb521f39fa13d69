"""An operator that doubles its input, sound and with faults. Tests copy this file into their projects."""

import ctypes
import os
import time

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def inputs(n, device, dtype=torch.float32, grad=False):
    return {"x": torch.randn(n, dtype=dtype, device=device, requires_grad=grad)}


def double(x):
    return 2 * x


@triton.jit
def _scale(x_ptr, y_ptr, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n) * factor.to(tl.float32), mask=at < n)


def sound(x):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _scale[(triton.cdiv(x.numel(), 32768),)](x.contiguous(), y, x.numel(), 2.0, BLOCK=32768)
    return y


@triton.jit
def _double_all_it_reads(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at), mask=at < n)


def reads_too_far(x):
    y = torch.empty_like(x)
    _double_all_it_reads[(1,)](x, y, len(x), BLOCK=128)
    return y


def wrong(x):
    y = sound(x)
    y[-3:] = 7
    return y


def wrong_when_large(x):
    return sound(x) if x.numel() < 1000 else sound(x).zero_()


def raises(x):
    raise RuntimeError("[bold]no[/bold] <script>alert(1)</script> \x1b[2J")


def crashes(x):
    print("last words")
    ctypes.string_at(0)


def exits(x):
    os._exit(0)


def interrupts(x):
    raise KeyboardInterrupt


def hangs(x):
    time.sleep(3600)


def doubles_memory(x):
    scratch = torch.empty_like(x)
    y = sound(x)
    del scratch
    return y


def sleeps(x):
    time.sleep(0.02)
    return sound(x)


def syncs(x):
    x[0].item()
    return sound(x)


def poisons_its_context(x):
    _scale[(1 << 22,)](x, x, 2**31 - 1, 2.0, BLOCK=512)
    return x


def on_a_side_stream(x):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        y = double(x)
    torch.cuda.current_stream().wait_stream(stream)
    return y


def slow_to_set_up(x):
    time.sleep(0.3)
    return sound


def double_in_place(x):
    if x.abs().max() > 100:
        raise OverflowError("the input was not restored between calls")
    x.mul_(2)


def narrows(x):
    return (2 * x.float()).to(x.dtype)


def only_float32(x):
    assert x.dtype == torch.float32
    return double(x)


@triton.jit
def _bessel(x_ptr, BLOCK: tl.constexpr):
    libdevice.j0(tl.load(x_ptr + tl.arange(0, BLOCK)))


def needs_libdevice(x):
    _bessel[(1,)](x, BLOCK=16)
    return double(x)


def broken_inputs(n, device):
    raise KeyError("no inputs today")
