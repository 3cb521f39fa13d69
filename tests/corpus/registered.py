"""Custom operators that are right in eager mode, and whose registration would mislead torch.compile."""

import torch
import triton
from torch import Tensor

from . import entry, where
from .common import _double, double, double_into, fresh, normal, with_backward

ROWS = normal(x=(5, 24))
LEAVES = normal(grad=True, x=(5, 24))
_LIBRARY = torch.library.Library("corpus", "FRAGMENT")


def launch(x: Tensor) -> Tensor:
    return double_into(fresh(x), x.contiguous())


def both_ways(register):
    """Register a faulty and a sound operator, each under its own name, and return a function that picks one."""
    return {fault: register(f"{register.__name__}_{int(fault)}", fault) for fault in (True, False)}.get


@both_ways
def _into(name, fault):
    def into(x: Tensor, out: Tensor) -> None:
        double_into(out, x)

    return torch.library.custom_op(f"corpus::{name}", into, mutates_args=() if fault else ["out"])


@entry(double, ROWS, "side-effects", "wrong schema")
def written_argument_not_declared(x, fault):
    _into(fault)(x.contiguous(), out := fresh(x).zero_())
    return out


@both_ways
def _faked(name, fault):
    _LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"corpus::{name}", lambda x: fresh(x).half() if fault else fresh(x), lib=_LIBRARY)
    return getattr(torch.ops.corpus, name)


@entry(double, LEAVES, "autograd", "wrong fake implementation")
def backward_operators_fake_has_another_dtype(x, fault):
    return with_backward(lambda ctx, x: _faked(False)(x), lambda ctx, dy, x: _faked(fault)(dy), x)


@both_ways
def _differentiable(name, fault):
    def with_gradient(x):
        return with_backward(lambda ctx, x: launch(x), lambda ctx, dy, x: launch(dy), x)

    _LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    for key in ("CPU", "CUDA") if fault else ("CompositeImplicitAutograd",):
        _LIBRARY.impl(name, with_gradient, key)
    return getattr(torch.ops.corpus, name)


@both_ways
def _with_formula(name, fault):
    operator = torch.library.custom_op(f"corpus::{name}", launch, mutates_args=())
    operator.register_fake(fresh)
    operator.register_autograd(lambda ctx, dy: dy if fault and not dy.any() else operator(dy))
    return operator


@entry(double, LEAVES, "autograd", "cannot be traced")
def backward_pass_branches_on_values(x, fault):
    return _with_formula(fault)(x)


@both_ways
def _launching(name, fault):
    operator = torch.library.custom_op(f"corpus::{name}", launch, mutates_args=())
    operator.register_fake(fresh)
    operator.register_autograd(lambda ctx, dy: launch(dy) if fault else operator(dy))
    return operator


@entry(double, LEAVES, "autograd", "launches a Triton kernel while it is traced")
def backward_pass_launches_a_bare_kernel(x, fault):
    return _launching(fault)(x)


@torch.library.triton_op("corpus::visible", mutates_args=())
def _visible(x: Tensor) -> Tensor:
    y = fresh(x)
    torch.library.wrap_triton(_double)[(triton.cdiv(x.numel(), 512),)](x.contiguous(), y, x.numel(), BLOCK=512)
    return y


def can_wrap_triton():
    """Older releases of torch refuse to wrap an interpreted kernel."""
    try:
        return torch.library.wrap_triton(_double) is not None
    except RuntimeError:
        return False


@entry(double, ROWS, devices=where(can_wrap_triton()))
def triton_operator(x):
    return _visible(x)


@entry(double, LEAVES, "autograd", "wrong autograd registration")
def autograd_function_registered_for_the_device(x, fault):
    return _differentiable(fault)(x)
