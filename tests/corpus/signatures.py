"""Sound kernels with unusual arguments, results or wrappers, none of which may confuse a check."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from . import entry
from .common import double, normal, product


def twin_of(function, inputs, **options):
    """The function as its own reference."""
    return entry(function, inputs, **options)(function)


@dataclass
class Statistics:
    mean: torch.Tensor
    count: int
    extremes: dict
    nothing: None = None


def _nested_results(x):
    return Statistics(x.mean(0), len(x), {"above": x > 0, "top": (x.amax(), x.argmax(1))})


def _list_of_tensors(parts, gain):
    return [part * gain for part in parts]


def _complex_values(x):
    return torch.fft.rfft(x).conj()


def _integers_only(values):
    return values.cumsum(0), torch.bincount(values, minlength=10)


def _size_depends_on_values(x):
    return x[x > 0]


def _returns_a_view(x):
    return x[1:].T


def _nothing_to_do(x, w):
    return x @ w


def _logarithm(p):
    return p.log()


def _masked_softmax(x, mask):
    return (x + mask).softmax(-1)


def _lookup(table, index):
    return F.embedding(index, table)


def _adam_step(weights, moment, gradient):
    moment.lerp_(gradient * gradient, 0.1)
    weights.addcdiv_(gradient, moment.sqrt() + 1e-8, value=-1e-3)


def _convolution(x, w):
    return F.conv2d(x, w, padding=1)


def _eight_bits(x):
    return (2 * x).to(torch.float8_e4m3fn)


nested_results = twin_of(_nested_results, normal(grad=True, x=(9, 70)))
list_of_tensors = twin_of(
    _list_of_tensors,
    lambda **on: ([torch.randn(n, **on, requires_grad=True) for n in (1, 70)], torch.tensor(1.5, **on)),
)
complex_values = twin_of(_complex_values, normal(grad=True, x=(4, 32)))
integers_only = twin_of(_integers_only, lambda dtype, device: (torch.randint(10, (50,), device=device),))
size_depends_on_values = twin_of(_size_depends_on_values, normal(grad=True, x=(4, 32)))
returns_a_view = twin_of(_returns_a_view, normal(grad=True, x=(4, 32)), grid='dtype = ["float32", "float64"]')
nothing_to_do = twin_of(_nothing_to_do, normal(grad=True, x=(0, 8), w=(8, 3)))
logarithm = twin_of(_logarithm, lambda **on: (torch.rand(8, 16, **on).softmax(-1).requires_grad_(),))
masked_softmax = twin_of(
    _masked_softmax,
    lambda **on: (torch.randn(9, 9, **on, requires_grad=True), torch.full((9, 9), -torch.inf, **on).triu()),
)
lookup = twin_of(
    _lookup, lambda **on: (torch.randn(9, 16, **on, requires_grad=True), torch.randint(9, (3, 40), device=on["device"]))
)
adam_step = twin_of(
    _adam_step,
    lambda **on: (torch.randn(300, **on), torch.rand(300, **on), torch.randn(300, **on)),
    more='mutates = ["weights", "moment"]',
)
convolution = twin_of(_convolution, normal(grad=True, x=(2, 3, 9, 9), w=(4, 3, 3, 3)))
eight_bits = twin_of(_eight_bits, normal(x=(8, 64)))


@entry(product, lambda **on: (torch.randn(5, 20, **on, requires_grad=True),) * 2)
def one_tensor_passed_twice(x, y):
    return y * x


@entry(double, normal(x=100))
def resizes_its_output(x):
    return torch.mul(x, 2, out=x.new_empty(1).resize_(100))


_traced = torch.compile(lambda x, y: x * y, backend="aot_eager", dynamic=True)


@entry(product, normal(grad=True, x=(5, 20), y=(5, 20)))
def compiled_by_torch(x, y):
    return _traced(x, y)


@entry(lambda x: x @ torch.eye(20, device=x.device), normal(x=(5, 20)))
def reference_makes_a_float32_tensor(x):
    return x.clone()
