import random

import pytest
import torch
from support import definitions

import kernels
import refs

both = pytest.mark.parametrize("sparsemax", [refs.sparsemax, kernels.sparsemax], ids=["reference", "kernel"])
STREAMED_WIDTH = 17_000


def with_gradient(sparsemax, x, grad_out, **options):
    x = x.detach().requires_grad_()
    out = sparsemax(x, **options)
    return out, *torch.autograd.grad(out, x, grad_out)


def assert_matches_float64(x, dim):
    grad_out = torch.randn_like(x)
    got = with_gradient(kernels.sparsemax, x, grad_out, dim=dim)
    truth = with_gradient(refs.sparsemax, x.double(), grad_out.double(), dim=dim)
    for tensor, true in zip(got, truth, strict=True):
        assert tensor.dtype == x.dtype
        limit = {torch.float32: 2e-6, torch.float16: 1e-3}[x.dtype] * true.abs().max().item()
        torch.testing.assert_close(tensor.double(), true, atol=limit, rtol=0)


@pytest.mark.parametrize(
    ("sparsemax", "dtype", "tolerance"),
    [
        (definitions.sparsemax, torch.float64, 1e-12),
        (refs.sparsemax, torch.float64, 1e-12),
        (kernels.sparsemax, torch.float32, 2e-5),
    ],
)
def test_reproduces_golden(golden, device, sparsemax, dtype, tolerance):
    options, tensors = golden("sparsemax")
    tensors = {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
    got = with_gradient(sparsemax, tensors["x"], tensors["grad_out"], **options)
    torch.testing.assert_close(got, (tensors["out"], tensors["grad_x"]), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_axes_and_strides_match_float64(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([1, 2, 5, 19]) for _ in range(rng.randint(2, 3))]
    dim = rng.randrange(-len(shape), len(shape))
    shape[dim] = rng.choice([3, 33, 70])
    x = torch.randn(shape, device=device) * rng.choice([0.01, 1.0])
    assert_matches_float64(x.to(rng.choice([torch.float32, torch.float16])).transpose(0, -1), dim)


@pytest.mark.parametrize(("shape", "dim"), [((2, STREAMED_WIDTH), 1), ((1100, 18), 0), ((70_000,), 0)])
def test_rows_too_wide_for_registers_match_float64(device, shape, dim):
    torch.manual_seed(0)
    assert_matches_float64(torch.randn(shape, device=device) * 0.05, dim)


@both
def test_large_inputs_stay_accurate(device, sparsemax):
    assert sparsemax(torch.tensor([1e8, 0, 0], device=device)).tolist() == [1, 0, 0]
    torch.manual_seed(0)
    sums = sparsemax(1e4 + torch.randn(4, 100, device=device)).sum(dim=-1)
    torch.testing.assert_close(sums, torch.ones_like(sums), atol=1e-6, rtol=0)


@both
@pytest.mark.parametrize(
    ("x", "out", "grad"),
    [
        ([1, 0, -3, -3], [1, 0, 0, 0], [0, 0, 0, 0]),
        ([0.5, 0.25, 0.25, 0], [0.5, 0.25, 0.25, 0], [-2, -1, 3, 0]),
    ],
)
def test_an_entry_exactly_at_the_threshold_gets_no_gradient(device, sparsemax, x, out, grad):
    x, grad_out = torch.tensor([x, [1.0, 2.0, 6.0, 8.0]], device=device)
    assert [tensor.tolist() for tensor in with_gradient(sparsemax, x, grad_out)] == [out, grad]


@both
def test_equal_inputs_get_equal_outputs(device, sparsemax):
    assert sparsemax(torch.full((8,), 7.0, device=device)).tolist() == [0.125] * 8


@both
def test_one_entry_gives_one_and_no_gradient(device, sparsemax):
    out, grad = with_gradient(sparsemax, *torch.randn(2, 3, 1, device=device))
    assert (out == 1).all()
    assert not grad.any()


@both
@pytest.mark.parametrize("cols", [5, STREAMED_WIDTH])
def test_minus_infinity_gives_zero_even_in_a_whole_row(device, sparsemax, cols):
    x = torch.full((2, cols), -torch.inf, device=device)
    x[0, -2:] = 3.0
    grad_out = torch.arange(2.0 * cols, device=device).view(2, cols)
    out, grad = with_gradient(sparsemax, x, grad_out)
    assert (out[0, -2:].tolist(), grad[0, -2:].tolist()) == ([0.5, 0.5], [-0.5, 0.5])
    assert out.count_nonzero() == grad.count_nonzero() == 2


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_or_infinity_spreads_to_its_row_only(device, sparsemax, poison):
    out = sparsemax(torch.tensor([[0, poison, 1], [0, 2, 0]], device=device))
    assert out[0].isnan().all()
    assert out[1].tolist() == [0, 1, 0]


def test_a_probability_too_small_for_float16_stays_in_the_support(device):
    x = torch.tensor([2.0**-12] * 4095 + [2.0**-12 - 2.0**-16, 0], dtype=torch.float16, device=device)
    truth = refs.sparsemax(x.double())
    assert truth[-1] > 0
    assert truth[-1].half() == 0
    _, grad = with_gradient(kernels.sparsemax, x, (x == 0).half())
    assert grad[-1].item() == pytest.approx(1 - 1 / len(x), rel=1e-3)


def test_no_rows_give_an_empty_result(device):
    assert kernels.sparsemax(torch.empty(0, 7, device=device)).shape == (0, 7)
    assert kernels.sparsemax(torch.empty(7, 0, device=device), dim=0).shape == (7, 0)


@pytest.mark.parametrize("package", [refs, kernels])
def test_module_uses_its_dim(device, package):
    out = package.Sparsemax(dim=0)(torch.tensor([[0.0, 5.0], [2.0, 5.0]], device=device))
    assert out.tolist() == [[0, 0.5], [1, 0.5]]


@pytest.mark.parametrize(
    ("shape", "dtype", "dim", "shown"),
    [
        ((3, 0), torch.float32, -1, r"\(3, 0\)"),
        ((), torch.float32, -1, r"\(\)"),
        ((3, 4), torch.float32, 2, "got 2"),
        ((3, 4), torch.float32, -3, "got -3"),
        ((3,), torch.float64, 0, "float64"),
    ],
)
def test_bad_input_is_refused_with_its_value(device, shape, dtype, dim, shown):
    with pytest.raises(ValueError, match=shown):
        kernels.sparsemax(torch.zeros(shape, dtype=dtype, device=device), dim)
