"""Ways in which libraries write and launch Triton kernels, each of which the interpreter must take as a GPU does."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import entry, where
from .common import double, double_into, fresh, normal

MATRIX = normal(x=(20, 24))
exponential = tl.exp


@triton.jit
def _by_blocks(x_ptr, y_ptr, rows, CHECKED: tl.constexpr):
    x = tl.make_block_ptr(x_ptr, (rows, 24), (24, 1), (0, 0), (8, 32), (1, 0))
    y = tl.make_block_ptr(y_ptr, (rows, 24), (24, 1), (0, 0), (8, 32), (1, 0))
    for _ in range(tl.cdiv(rows, 8)):
        tl.store(y, 2 * tl.load(x, boundary_check=(0, 1), padding_option="zero"), boundary_check=CHECKED)
        x, y = tl.advance(x, (8, 0)), tl.advance(y, (8, 0))


@entry(
    double,
    MATRIX,
    "memory",
    "past the end of output",
    'dtype = ["float32", "bfloat16"]',
    devices=where(triton.__version__ < "3.9"),
)
def block_pointer_checks_one_axis(x, fault):
    _by_blocks[(1,)](x.contiguous(), y := fresh(x), len(x), (1,) if fault else (0, 1))
    return y


@triton.jit
def _by_descriptors(x, y_ptr, rows):
    y = tl.make_tensor_descriptor(y_ptr, [rows, 24], [24, 1], [8, 32])
    y.store([tl.program_id(0) * 8, 0], 2 * x.load([tl.program_id(0) * 8, 0]))


@entry(
    double,
    MATRIX,
    "memory",
    "past the end of output",
    'dtype = ["float32", "bfloat16"]',
    devices=where(hasattr(tl, "make_tensor_descriptor")),
)
def descriptor_longer_than_its_tensor(x, fault):
    from triton.tools.tensor_descriptor import TensorDescriptor

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=x.device))
    source = TensorDescriptor.from_tensor(x.clone(memory_format=torch.contiguous_format), [8, 32])
    _by_descriptors[(3,)](source, y := fresh(x), len(x) + 4 * fault)
    return y


@triton.jit
def _python_syntax(x_ptr, y_ptr, n, doubles):
    first, last = 0, n - 1
    for block in tl.range(first.to(tl.int64), tl.cdiv(n, 64), num_stages=2):
        at = (block * 64).to(tl.int32) + tl.arange(0, 64)
        x = tl.load(x_ptr + min(at, last))
        if doubles and not (n < 0):
            x *= 2
        tl.store(y_ptr + at, x, mask=at <= last and at >= first)


@entry(double, MATRIX)
def python_syntax_on_tensors(x):
    _python_syntax[lambda meta: [min(meta["n"], 1)]](x.contiguous(), y := fresh(x), x.numel(), True)
    return y


@triton.jit
def _times(x_ptr, y_ptr, factor: tl.float64, shift: tl.int64):
    at = tl.arange(0, 64)
    tl.store(y_ptr + at, tl.load(x_ptr + at) * factor + ((shift << 40) >> 40))


@entry(lambda x: x / 3 + 2, normal(x=64), grid='dtype = "float64"')
def annotated_scalars(x):
    _times[(1,)](x.contiguous(), y := fresh(x), 1 / 3, 2)
    return y


@triton.jit
def _functions(x_ptr, y_ptr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + at)
    floor = tl.maximum(tl.full((64,), float("nan"), tl.float32), 0.25)
    tl.store(y_ptr + at, libdevice.erf(x) + exponential(-x * x) + tl.where(libdevice.isnan(x), 0, floor))


@entry(lambda x: x.erf() + (-x * x).exp() + 0.25, normal(x=64))
def aliases_libdevice_and_nan_in_a_maximum(x):
    _functions[(1,)](x.contiguous(), y := fresh(x))
    return y


@triton.jit
def _step(decay, state, next_decay, next_state):
    return decay * next_decay, state * next_decay + next_state


@triton.jit
def _scan_and_sort(x_ptr, scanned_ptr, sorted_ptr):
    at = tl.arange(0, 4)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(scanned_ptr + at, tl.associative_scan((tl.full((4, 32), 0.5, tl.float32), x), 1, _step)[1])
    tl.store(sorted_ptr + at, tl.sort(x, 1))


def scan_and_sort(x):
    ages = torch.arange(32, device=x.device)
    return x @ (0.5 ** (ages - ages[:, None]).abs()).triu(), x.sort().values


@entry(scan_and_sort, normal(x=(4, 32)))
def scans_and_sorts(x):
    _scan_and_sort[(1,)](x.contiguous(), scanned := fresh(x), ordered := fresh(x))
    return scanned, ordered


@triton.jit
def _with_spare(x_ptr, y_ptr, spare_ptr, offset, USES_IT: tl.constexpr):
    at = tl.arange(0, 64)
    spare = tl.sum(tl.load(spare_ptr + offset + at).to(tl.float32) * 3, 0)
    y = 2 * tl.load(x_ptr + at)
    if USES_IT:
        y = tl.where(offset < 0, spare, y)
    tl.store(y_ptr + at, y)


@entry(double, normal(x=64), "memory", "read outside a tensor", devices=("cpu",))
def stray_load_that_the_compiler_keeps(x, fault):
    _with_spare[(1,)](x.contiguous(), y := fresh(x), x, 64, fault)
    return y


@entry(double, normal(x=64), "accuracy", "the kernel raised")
def load_from_an_empty_placeholder(x, fault):
    _with_spare[(1,)](x.contiguous(), y := fresh(x), x.new_empty(0), 0, fault)
    return y


@entry(double, MATRIX)
def asks_about_the_gpu(x):
    assert x.is_cuda
    if not torch.cuda.is_available():
        raise RuntimeError("there is no GPU")
    with torch.cuda.device(x.device):
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(torch.cuda.current_device())
        assert properties["multiprocessor_count"] == torch.cuda.get_device_properties(0).multi_processor_count
        assert torch.cuda.get_device_capability()[0] == driver.get_current_target().arch // 10
        y = double_into(fresh(x), x.contiguous())
        torch.cuda.current_stream().synchronize()
    return y


@triton.jit
def _scale(x_ptr, y_ptr, n, FACTOR: tl.constexpr):
    tl.static_assert(FACTOR > 0)
    at = tl.arange(0, 512)
    tl.store(y_ptr + at, FACTOR * tl.load(x_ptr + at, mask=at < n), mask=at < n)


@entry(double, MATRIX)
def launches_what_it_warmed_up(x):
    arguments = x.clone(memory_format=torch.contiguous_format), fresh(x), x.numel(), 2
    compiled = _scale.warmup(*arguments, grid=(1,))
    compiled._init_handles()
    compiled[(min(compiled.n_regs, 1), 1, 1)](*arguments)
    return arguments[1]


class RememberingTuner(triton.runtime.KernelInterface):
    """It is no Autotuner, and keeps its choice where kernelgate cannot see it."""

    def __init__(self, fn, factors):
        self.fn, self.configs = fn, [triton.Config({"FACTOR": factor}) for factor in factors]
        self.favourite = self.configs[0]

    def run(self, *args, **kwargs):
        return self.fn.run(*args, **kwargs, **self.favourite.all_kwargs())


class Launcher(triton.runtime.KernelInterface):
    """It keeps the compiled kernel, and so asks the tuner only once."""

    def __init__(self, fn):
        self.fn, self.kernel_cache = fn, {}

    def run(self, x, y, n, *, grid, warmup):
        if n in self.kernel_cache:
            compiled, factor = self.kernel_cache[n]
            return compiled[(1, 1, 1)](x, y, n, factor)
        self.kernel_cache[n] = self.fn.run(x, y, n, grid=grid, warmup=warmup), self.fn.best_config.kwargs["FACTOR"]
        return None


def first_is_fastest(*factors):
    configs = [triton.Config({"FACTOR": factor}) for factor in factors]
    tuner = triton.autotune(configs, ["n"], do_bench=triton.testing.do_bench)(_scale)
    tuner.cache[480, "torch.float32", "torch.float32"] = configs[0]
    return tuner


REMEMBERING = {True: RememberingTuner(_scale, [2, 3]), False: RememberingTuner(_scale, [2, -1])}
LAUNCHERS = {True: Launcher(first_is_fastest(2, 3)), False: Launcher(first_is_fastest(2, -1))}


@entry(double, MATRIX, "autotune", "FACTOR=3")
def bad_config_of_a_librarys_own_tuner(x, fault):
    REMEMBERING[fault][(1,)](x.contiguous(), y := fresh(x), x.numel())
    return y


@entry(double, MATRIX, "autotune", "FACTOR=3")
def bad_config_behind_a_launcher(x, fault):
    LAUNCHERS[fault][(1,)](x.clone(memory_format=torch.contiguous_format), y := fresh(x), x.numel())
    return y
