"""Tests which steps of a test the tape stores as constants, and which it keeps for a replay."""

import pytest
import torch

from kernelgate.adoption.worker.references.tape import Tape


def uniform_quantise(x):
    return (x * 16).round() / 16


def scale_operand(x):
    return x * 2


def normal(x):
    return x / x.norm()


def record_call(function, x):
    """Record a whole call as one step, as the watcher does, and return the tape's value for its result."""
    tape = Tape()
    step = tape.begin_step(function, function.__name__, function, (x,), {})
    result = function(x)
    tape.end_step(step, (x,), {}, result)
    return tape.get_latest_value(result)


@pytest.mark.parametrize("function", [uniform_quantise, scale_operand, normal])
def test_a_projects_function_is_replayed_whatever_its_name(function):
    step = record_call(function, torch.rand(8)).step
    assert step is not None
    other = torch.rand(8)
    assert torch.equal(step.replay(dict.fromkeys(step.inputs.values(), other), {})[0], function(other))


@pytest.mark.parametrize("initialise", [torch.nn.init.xavier_uniform_, torch.nn.init.trunc_normal_])
def test_a_weight_from_torchs_random_initialiser_is_stored(initialise):
    weight = torch.empty(4, 4)
    assert record_call(initialise, weight).constant is weight


@pytest.mark.parametrize(
    "draw",
    [torch.randn_like, torch.bernoulli, torch.Tensor.uniform_, torch.poisson, torch.ops.aten.rand_like.default],
    ids=lambda draw: draw.__name__,
)
def test_a_random_sample_is_stored_and_what_is_computed_from_it_is_replayed(draw):
    x = torch.rand(8)
    with Tape() as tape:
        sample = draw(x)
        doubled = sample * 2
    assert tape.get_latest_value(sample).constant is sample
    assert list(tape.get_latest_value(doubled).step.inputs.values()) == [tape.get_latest_value(sample)]
