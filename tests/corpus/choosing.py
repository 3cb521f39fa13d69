"""Top-k, routers and samplers."""

import torch

from . import entry
from .common import normal, with_backward

EVERY_DTYPE = 'dtype = ["float32", "float16", "bfloat16"]'


def last_of_equals(scores, count):
    return scores.shape[-1] - 1 - scores.flip(-1).argsort(dim=-1, descending=True, stable=True)[..., :count]


def few_values(dtype, device):
    return (torch.randint(-3, 4, (24, 40), device=device).to(dtype).requires_grad_(dtype.is_floating_point),)


@entry(lambda x: x.topk(5), few_values, "accuracy", "twice", 'dtype = ["float32", "bfloat16", "int32"]')
def one_index_for_every_tie(x, fault):
    places = last_of_equals(x, 5)
    values = x.gather(1, places)
    return values, places.where((values != values[:, :1]) | (not fault), places[:, :1])


@entry(lambda x: x.topk(5), normal(x=(24, 400)), "accuracy", "points at other values", EVERY_DTYPE)
def right_values_with_a_neighbours_index(x, fault):
    places = last_of_equals(x, 6)
    return x.gather(1, places[:, :5]), places[:, [0, 1, 2, 3, 5 if fault else 4]]


@entry(lambda x: x.topk(5, dim=0, largest=False, sorted=False), normal(grad=True, x=(40, 3, 4)), grid=EVERY_DTYPE)
def smallest_in_another_order(x):
    values, places = x.sort(0)
    return values[:5].flip(0), places[:5].flip(0)


@entry(lambda x: x.argsort(-1)[:, -3:].flip(-1).int(), few_values, grid='dtype = ["float32", "int64"]')
def tail_of_a_sort(x):
    return last_of_equals(x, 3).int()


@entry(lambda x: x.sort(stable=True), few_values, "accuracy", "output[1]", 'dtype = "int32"')
def stable_sort_of_integers_is_not(x, fault):
    return x.sort().values, last_of_equals(-x, 40) if fault else x.argsort(stable=True)


@entry(lambda x: x.argmax(-1), normal(x=(4, 20)), "values", "NaN in a whole row")
def index_found_again_by_equality(x, fault):
    is_best = x == x.amax(-1, keepdim=True)
    return torch.arange(20, device=x.device).where(is_best if fault else is_best | x.isnan(), 20).amin(-1)


def route(logits, bias, choose=lambda scores: scores.topk(4).indices):
    scores = logits.float().sigmoid()
    experts = choose(scores + bias)
    weights = scores.gather(1, experts)
    return weights / weights.sum(-1, keepdim=True), experts.int()


def logits_and_bias(dtype, device):
    return normal(grad=True, x=(64, 32))(dtype, device)["x"], torch.randint(3, (32,), device=device) / 8


@entry(route, logits_and_bias, "accuracy", "output[0]", EVERY_DTYPE)
def router_weighs_by_the_biased_score(logits, bias, fault):
    weights, experts = route(logits, bias, lambda scores: last_of_equals(scores, 4))
    return weights + bias[experts] / 4 if fault else weights, experts


def route_by_group(x, top=lambda scores, count: scores.topk(count).indices):
    scores = x.float().softmax(-1)
    groups = top(scores.unflatten(-1, (8, 8)).amax(-1), 3)
    is_open = torch.zeros(len(x), 8, dtype=torch.bool, device=x.device).scatter(1, groups, True)
    experts = top(scores.masked_fill(~is_open.repeat_interleave(8, -1), -1), 4)
    return scores.gather(1, experts), experts


@entry(route_by_group, normal(x=(200, 64)), grid='dtype = ["float16", "bfloat16"]')
def groups_tie_too(x):
    return route_by_group(x, last_of_equals)


def sample(logits):
    return torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def by_running_sum(logits, chances):
    return (logits.float().softmax(-1).cumsum(-1) < chances).sum(-1).clamp(max=logits.shape[-1] - 1)


def chances(rows, device, generator=None):
    return torch.rand(rows, 1, device=device, generator=generator)


LOGITS = normal(scale=2, logits=(64, 20))


@entry(sample, LOGITS, "accuracy", "wrong distribution")
def temperature_off_by_a_quarter(logits, fault):
    return by_running_sum(logits / (1.25 if fault else 1), chances(64, logits.device))


@entry(sample, LOGITS, "accuracy", "wrong distribution")
def one_random_number_for_every_row(logits, fault):
    return by_running_sum(logits, chances(1 if fault else 64, logits.device))


def logits_and_seed(dtype, device):
    return LOGITS(dtype, device) | {"seed": 5}


def seeded_sample(logits, seed):
    generator = torch.Generator(logits.device).manual_seed(seed)
    return torch.multinomial(logits.float().softmax(-1), 1, generator=generator)[:, 0]


@entry(seeded_sample, logits_and_seed, "accuracy", "wrong distribution")
def seed_argument_ignored(logits, seed, fault):
    generator = torch.Generator(logits.device).manual_seed(0 if fault else seed + 1)
    return by_running_sum(logits, chances(64, logits.device, generator))


def dropout(x):
    return torch.nn.functional.dropout(x, 0.25)


@entry(dropout, normal(grad=True, x=(4, 32)), "accuracy", "output times x.grad", 'dtype = ["float32", "bfloat16"]')
def dropout_draws_again_in_its_backward_pass(x, fault):
    first, second = torch.rand(2, *x.shape, device=x.device) >= 0.25
    kept = second if fault else first
    return with_backward(lambda ctx, x: x * first * (4 / 3), lambda ctx, dy, x: dy * kept * (4 / 3), x)


def with_noise(x):
    return x + torch.empty_like(x).exponential_()


@entry(with_noise, normal(x=(4, 8)))
def draws_in_the_order_of_memory(x):
    return with_noise(x)
