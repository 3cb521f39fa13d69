import torch

from . import entry
from .common import normal, softmax, wide, with_backward

ROWS = normal(x=(8, 100))


@entry(softmax, ROWS, "values", "wrong on large values", 'dtype = ["float32", "float16"]')
def maximum_not_subtracted(x, fault):
    weights = (wide(x) - (0 if fault else x.amax(-1, keepdim=True))).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def rms_norm(x):
    return (wide(x) * (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@entry(rms_norm, ROWS, "values", "wrong on large values", 'dtype = "float16"')
def squares_overflow_in_16_bits(x, fault):
    squares = wide(x * x) if fault else wide(x) ** 2
    return (x / (squares.mean(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)


@entry(rms_norm, ROWS, "values", "wrong on small values", 'dtype = ["float32", "bfloat16"]')
def epsilon_outside_the_root(x, fault):
    mean = wide(x).square().mean(-1, keepdim=True)
    return (x / (mean.sqrt() + 1e-6 if fault else (mean + 1e-6).sqrt())).to(x.dtype)


@entry(lambda x: x.amax(-1), ROWS, "values", "wrong on negative values")
def maximum_padded_with_zeros(x, fault):
    return torch.nn.functional.pad(x, (0, 28), value=0 if fault else -torch.inf).amax(-1)


@entry(
    torch.nn.functional.softplus, lambda dtype, device: (ROWS(dtype, device)["x"].requires_grad_(),), "values", "NaN"
)
def gradient_overflows(x, fault):
    return torch.where(x > 20, x, (x if fault else x.clamp(max=21)).exp().log1p())


@entry(torch.expm1, normal(x=(8, 100)), grid='dtype = ["float32", "bfloat16"]')
def exponential_less_one(x):
    return (wide(x).exp() - 1).to(x.dtype)


@entry(torch.nn.functional.softplus, normal(x=(100, 2)), grid='dtype = ["float32", "bfloat16"]')
def softplus_on_short_rows(x):
    return x.relu() + (1 + (-x.abs()).exp()).log()


def probabilities(dtype, device):
    return (torch.randn(8, 100, device=device).softmax(-1).to(dtype),)


@entry(lambda p: 1 - p[:, :-1].sum(-1), probabilities)
def relies_on_probabilities_adding_up(p):
    return p[:, -1].clone()


def chances_and_outcomes(dtype, device):
    return torch.rand(50, device=device).clamp(0.01, 0.99).requires_grad_(), torch.rand(50, device=device).round()


@entry(lambda p, outcome: torch.nn.functional.binary_cross_entropy(p, outcome), chances_and_outcomes)
def reference_asserts_its_domain_on_the_device(p, outcome):
    return -(outcome * p.log() + (1 - outcome) * (-p).log1p()).mean()


@entry(softmax, ROWS, "values", "minus infinity", 'dtype = ["float32", "float16"]')
def first_block_all_masked(x, fault):
    top, total = wide(x).new_full((len(x), 1), -torch.inf), 0
    for block in wide(x).split(32, -1):
        old, top = top, torch.maximum(top, block.amax(-1, keepdim=True))
        safe = top if fault else top.clamp(min=-1e30)
        total = total * (old - safe).exp() + (block - safe).exp().sum(-1, keepdim=True)
    return ((x - top).exp() / total).to(x.dtype)


def unit_rows(x):
    return torch.nn.functional.normalize(x, dim=-1)


@entry(unit_rows, ROWS, "values", "zeros in a whole row")
def row_of_zeros_divided_by_its_norm(x, fault):
    return x / x.norm(dim=-1, keepdim=True).clamp(min=0 if fault else 1e-12)


@entry(lambda x: x.argmax(-1), normal(x=(4, 20)), "values", "exact ties")
def index_summed_over_equal_maxima(x, fault):
    places = torch.arange(20, device=x.device) * (x == x.amax(-1, keepdim=True))
    return places.sum(-1) if fault else places.amax(-1)


@entry(
    torch.nn.functional.softplus, normal(grad=True, x=(8, 100)), "values", "x.grad", 'dtype = ["float32", "float16"]'
)
def gradient_wrong_past_the_threshold(x, fault):
    def backward(ctx, dy, x):
        return torch.where(x > 20, dy * (0.5 if fault else 1), dy * x.sigmoid())

    return with_backward(lambda ctx, x: torch.nn.functional.softplus(x), backward, x)


def values_and_gates(dtype, device):
    return normal(grad=True, x=(8, 100), gate=(100,))(dtype, device)


@entry(
    lambda x, gate: x * torch.nn.functional.softplus(gate),
    values_and_gates,
    "values",
    "gate times 16",
    'dtype = "float16"',
)
def small_inputs_gradient_wrong_past_the_threshold(x, gate, fault):
    def backward(ctx, dy, gate):
        return torch.where(gate > 8, dy * (0.5 if fault else gate.sigmoid()), dy * gate.sigmoid())

    return x * with_backward(lambda ctx, gate: torch.nn.functional.softplus(gate), backward, gate)


@entry(lambda p: torch.xlogy(p, p).sum(-1), probabilities, "values", "one-hot row")
def zero_probability_times_its_logarithm(p, fault):
    return (p * p.clamp(min=0 if fault else 1e-30).log()).sum(-1)
