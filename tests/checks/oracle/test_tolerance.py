"""The limits within which a result counts as right."""

import pytest
import torch

from kernelgate.checks.oracle.rounding import RoundingNoise
from kernelgate.checks.oracle.steps import StepTolerance
from kernelgate.checks.oracle.tolerance import FloatTolerance

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def tolerance_for(function, x):
    eps = torch.finfo(x.dtype).eps
    tolerance = FloatTolerance.derive(function(x.double()), function(x), eps)
    generator = torch.Generator().manual_seed(1)
    for _ in range(4):
        with RoundingNoise(eps, generator):
            noisy = function(x.double())
        tolerance = tolerance.with_noisy_run(noisy)
    return tolerance


def softmax(x):
    return x.softmax(-1)


@pytest.fixture(params=DTYPES, ids=str)
def x(request):
    return torch.randn(64, 1023, generator=torch.Generator().manual_seed(0)).to(request.param)


def test_another_sound_formula_passes_and_is_not_weak(x):
    weights = torch.exp2((x.float() - 3) * 1.4426950408889634)
    tolerance = tolerance_for(softmax, x)
    assert tolerance.measure_deviation((weights / weights.flip(-1).sum(-1, keepdim=True)).to(x.dtype)).passes
    assert not tolerance.measure_deviation(1.05 * softmax(x.double())).passes


@pytest.mark.parametrize(
    "spoil",
    [
        torch.zeros_like,
        lambda y: y * 1.03,
        lambda y: y.index_fill(0, torch.tensor([17]), 0),
        lambda y: y.index_put((torch.tensor(3), torch.tensor(5)), y.new_tensor(torch.nan)),
    ],
    ids=["zeros", "scaled", "one row", "one NaN"],
)
def test_a_wrong_answer_fails_however_small_the_values(x, spoil):
    assert not tolerance_for(softmax, x).measure_deviation(spoil(softmax(x))).passes


def test_a_value_that_is_zero_by_cancellation_gets_room(x):
    def cancels(x):
        return softmax(x).sum(-1) - 1

    tolerance = tolerance_for(cancels, x)
    assert tolerance.measure_deviation(torch.full((64,), torch.finfo(x.dtype).eps / 4, dtype=x.dtype)).passes
    assert not tolerance.measure_deviation(torch.full((64,), 0.2, dtype=x.dtype)).passes
    assert tolerance.is_truth_zero()


def test_a_result_that_drowns_in_rounding_is_weak():
    tolerance = tolerance_for(lambda x: (x + 4096) - 4096, torch.rand(100).bfloat16())
    assert tolerance.measure_deviation(torch.zeros(100)).passes
    assert not tolerance.is_truth_zero()


def test_nan_and_infinity_must_be_in_place_unless_the_yardstick_overflows():
    tolerance = tolerance_for(lambda x: x * 4 / 4, torch.tensor([torch.inf, torch.nan, 1, 60000]).half())
    assert tolerance.measure_deviation(torch.tensor([torch.inf, torch.nan, 1, 60000])).passes
    assert tolerance.measure_deviation(torch.tensor([torch.inf, torch.nan, 1, torch.inf])).passes
    assert not tolerance.measure_deviation(torch.tensor([-torch.inf, torch.nan, 1, 60000])).passes
    assert not tolerance.measure_deviation(torch.tensor([torch.inf, 0, 1, 60000])).passes


def test_integers_must_be_equal_beyond_what_a_float_holds():
    truth = torch.tensor([2**60, 5])
    tolerance = StepTolerance.derive(truth, truth)
    assert tolerance.measure_deviation(truth).passes
    assert not tolerance.measure_deviation(truth + torch.tensor([1, 0])).passes


def test_a_row_that_cancels_borrows_the_usual_noise_and_a_masked_row_does_not():
    def rows(x):
        return torch.cat([softmax(x[2:]), 1e-4 * (softmax(x[:1]) - softmax(x[:1])), 0 * x[1:2]])

    x = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
    tolerance = tolerance_for(rows, x)
    for row, passes in ((30, True), (31, False)):
        assert tolerance.measure_deviation(rows(x).index_fill(0, torch.tensor([row]), 1e-7)).passes == passes
