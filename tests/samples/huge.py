"""Kernels that are right at every size that a test can afford. Most go wrong at a huge one, unless WIDE is set."""

import torch
import triton
import triton.language as tl


@triton.jit
def _index(value, WIDE: tl.constexpr):
    return value.to(tl.int64) if WIDE else value


@triton.jit
def _rows(x, y, stride, cols, AXIS: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    start = _index(tl.program_id(AXIS), WIDE) * stride
    lanes = tl.arange(0, BLOCK)
    tl.store(y + start + lanes, 2 * tl.load(x + start + lanes, lanes < cols), lanes < cols)


def by_rows(x, wide=False, axis=0):
    assert x.shape[1] <= 4096, "the rows are too long"
    x = x.contiguous()
    y = torch.empty_like(x)
    grid = (1,) * axis + (len(x),)
    _rows[grid](x, y, x.stride(0), x.shape[1], axis, wide, triton.next_power_of_2(x.shape[1]))
    return y


def by_wide_rows(x):
    return by_rows(x, wide=True)


def by_rows_on_axis_1(x):
    return by_rows(x, wide=True, axis=1)


def wide_when_needed(x):
    return by_rows(x, wide=x.numel() > 2**31)


def refusing_huge_tensors(x):
    if x.numel() > 2**31:
        raise ValueError("x is too large")
    return by_rows(x)


def in_chunks(x):
    return torch.cat([by_rows(chunk) for chunk in x.split(2**31 // x.shape[1] or 1)])


def needing_its_values(x):
    torch.nonzero(x)
    return by_wide_rows(x)


def allocating_on_the_host(x):
    bytearray(x.numel())
    return by_wide_rows(x)


@torch.library.custom_op("huge::double", mutates_args=())
def registered(x: torch.Tensor) -> torch.Tensor:
    return by_rows(x)


class _NarrowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return by_wide_rows(x)

    @staticmethod
    def backward(ctx, gradient):
        return by_rows(gradient)


def with_narrow_backward(x):
    return _NarrowBackward.apply(x)


@triton.jit
def _walk(x, y, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    inside = offsets < cols
    for _ in range(rows):
        tl.store(y + offsets, 2 * tl.load(x + offsets, inside), inside)
        offsets += cols


def by_walking(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    _walk[(1,)](x, y, *x.shape, triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _flat(x, y, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < rows * cols
    tl.store(y + offsets, 2 * tl.load(x + offsets, inside), inside)


def with_narrow_mask(x):
    y = torch.empty_like(x)
    _flat[(triton.cdiv(x.numel(), 256),)](x, y, *x.shape, 256)
    return y


@triton.jit
def _tiles(x, y, stride, cols, BLOCK: tl.constexpr):
    start = tl.program_id(1) * stride
    lanes = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + start + lanes, 2 * tl.load(x + start + lanes, lanes < cols), lanes < cols)


def by_tiles(x):
    """Neither dimension can grow far by itself, since both are on the grid's short axes."""
    y = torch.empty_like(x)
    _tiles[(1, len(x), triton.cdiv(x.shape[1], 16))](x, y, x.stride(0), x.shape[1], 16)
    return y


@triton.jit
def _described(x, y, stride, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0) * stride
    source = tl.make_tensor_descriptor(x + start, [cols], [1], [BLOCK])
    tl.make_tensor_descriptor(y + start, [cols], [1], [BLOCK]).store([0], 2 * source.load([0]))


def by_descriptors(x):
    assert x.shape[1] <= 4096, "the rows are too long"
    y = torch.empty_like(x)
    _described[(len(x),)](x, y, x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _hashed(x, y, factors, stride, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    factor = tl.load(factors + (row.to(tl.uint32) + 7) * 1_000_000_007 % 3)
    lanes = row.to(tl.int64) * stride + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < cols
    tl.store(y + lanes, factor * tl.load(x + lanes, inside), inside)


def with_a_hash(x):
    y = torch.empty_like(x)
    _hashed[(len(x),)](x, y, x.new_full([3], 2), x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _unsigned(x, y, stride, cols, shift, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK) - shift
    inside = lanes.to(tl.uint32) < cols.to(tl.uint32)
    start = tl.program_id(0).to(tl.int64) * stride
    tl.store(y + start + lanes, 2 * tl.load(x + start + lanes, inside), inside)


def with_unsigned_bounds(x):
    """Only a grown call has negative lanes, which one unsigned comparison masks."""
    y = torch.empty_like(x)
    shift = 0 if len(x) < 100 else 8
    _unsigned[(len(x),)](x, y, x.stride(0), x.shape[1], shift, triton.next_power_of_2(x.shape[1] + shift))
    return y


@triton.jit
def _looping(x, y, count):
    at = tl.zeros((), tl.int64)
    while at < count:
        tl.store(y + at, 2 * tl.load(x + at))
        at += 1


def in_a_while_loop(x):
    y = torch.empty_like(x)
    _looping[(1,)](x, y, x.numel())
    return y


def double(x):
    return 2 * x


def inputs(rows, device, cols=40):
    return {"x": torch.randn(rows, cols, device=device)}


def inputs_with_gradient(rows, device, cols=40):
    return {"x": torch.randn(rows, cols, device=device, requires_grad=True)}


@triton.jit
def _gather(cache, pages, lengths, out, WIDE: tl.constexpr, PAGE: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    page = _index(tl.load(pages + request), WIDE)
    lanes = tl.arange(0, PAGE)
    values = tl.load(cache + page * PAGE + lanes, lanes < tl.load(lengths + request), 0.0)
    tl.store(out + request * PAGE + lanes, values)


def gather_pages(cache, pages, lengths, wide=False):
    out = cache.new_empty(len(pages), 64)
    _gather[(len(pages),)](cache, pages, lengths, out, wide, 64)
    return out


def gather_wide_pages(cache, pages, lengths):
    return gather_pages(cache, pages, lengths, wide=True)


def gathered(cache, pages, lengths):
    return cache[pages.long()] * (torch.arange(64, device=cache.device) < lengths[:, None])


def paged_inputs(rows, device):
    """The cache has a fixed size, and only its first pages are used."""
    return {
        "cache": torch.randn(50, 64, device=device),
        "pages": (torch.arange(rows, device=device) % 5).int(),
        "lengths": torch.full([rows], 60, dtype=torch.int32, device=device),
    }
