import functools
from types import SimpleNamespace

import torch

from . import entry
from .common import double, double_into, fresh, normal, with_backward

kept = SimpleNamespace(buffers={}, results={}, by_address={}, tensors=[], blobs=[], saved=None)


@entry(double, normal(x=100), "side-effects", "input changed: x")
def input_used_as_scratch(x, fault):
    x = x.contiguous()
    return double_into(x if fault else fresh(x), x).clone()


@entry(double, normal(grad=True, x=100), "side-effects", "incoming gradient changed")
def gradient_written_over_the_incoming_one(x, fault):
    def backward(ctx, dy, x):
        dy = dy.contiguous()
        return double_into(dy if fault else fresh(dy), dy)

    return with_backward(lambda ctx, x: 2 * x, backward, x)


def fill_first_rows(cache, x):
    cache[: len(x)] = x


@entry(fill_first_rows, normal(cache=(8, 32), x=(3, 32)), "side-effects", "stray write", more='mutates = ["cache"]')
def stray_write_into_a_cache(cache, x, fault):
    cache[: len(x)] = x
    if fault:
        cache[5] *= 1 + 2**-22


def half_of_a_buffer(dtype, device):
    return (torch.randn(200, dtype=dtype, device=device)[:100],)


@entry(lambda x: x.mul_(2), half_of_a_buffer, "side-effects", "rest of its buffer", more='mutates = ["x"]')
def in_place_past_its_view(x, fault):
    assert x.is_contiguous()
    return double_into(x, x, 128 if fault else 100)


@entry(double, normal(x=101), "state", "a later call overwrote output")
def output_buffer_reused(x, fault):
    return double_into(kept.buffers.setdefault(x.shape, fresh(x)) if fault else fresh(x), x.contiguous())


@entry(lambda x: x / x.abs().max(), normal(x=102), "state", "depends on an earlier call")
def scale_cached_by_shape(x, fault):
    return x / (kept.results.setdefault(x.shape, x.abs().max()) if fault else x.abs().max())


@entry(double, normal(x=103), "state", "new values in the same tensors")
def result_cached_on_its_input(x, fault):
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph would replay the cached result for ever
        return 2 * x
    key = 0 if fault else x._version
    if getattr(x, "cached", (None,))[0] != key:
        x.cached = key, 2 * x
    return x.cached[1].clone()


@entry(lambda x: x.exp(), normal(grad=True, x=100), "state", "between its forward and backward")
def saved_outside_ctx(x, fault):
    def forward(ctx, x):
        (kept if fault else ctx).saved = x.exp()
        return x.exp()

    return with_backward(forward, lambda ctx, dy, x: dy * (kept if fault else ctx).saved, x)


@entry(double, normal(x=104), "repeatability", "depends on an earlier call")
def workspace_never_reset(x, fault):
    workspace = kept.buffers.setdefault((x.shape, x.dtype, fault), x.new_zeros(x.shape))
    return (workspace if fault else workspace.zero_()).add_(2 * x).clone()


@functools.lru_cache(maxsize=16)
def recent(tensor):
    return tensor


@entry(double, normal(x=100), "leaks", "bytes of tensors")
def tensors_pile_up(x, fault):
    """The twin keeps a bounded cache, which grows for a while."""
    (kept.tensors.append if fault else recent)(x + 1)
    return 2 * x


@entry(double, normal(x=100), "leaks", "bytes of Python objects")
def host_memory_piles_up(x, fault):
    kept.blobs.append(bytearray(20_000) if fault else None)
    return torch.add(x, x)
