"""How an exception from a kernel is described."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError

from kernelgate.harness.blame import describe_exception


@triton.jit
def _three_columns():
    return tl.arange(0, 3)


@triton.jit
def _kernel(x):
    tl.store(x + _three_columns(), 0.0)


def test_an_error_in_a_kernels_helper_begins_with_its_reason():
    with pytest.raises(triton.TritonError) as raised:
        _kernel[(1,)](torch.empty(3, device="cuda" if torch.cuda.is_available() else "cpu"))
    assert describe_exception(raised.value).splitlines()[0].endswith("Error: arange's range must be a power of 2")


def test_the_compilers_reason_comes_before_the_source_that_it_quotes():
    error = CompilationError("def _kernel(x): ...", None, "K must be at least 16")
    assert describe_exception(error) == "CompilationError: K must be at least 16\ndef _kernel(x): ..."
