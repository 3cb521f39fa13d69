import pytest
import torch
from support import definitions

import kernels
import refs


@pytest.mark.parametrize(
    ("softmax", "dtype", "tolerance"),
    [
        (definitions.softmax, torch.float64, 1e-12),
        (refs.softmax, torch.float64, 1e-12),
        (kernels.softmax, torch.float32, 2e-5),
    ],
)
def test_reproduces_golden(golden, device, softmax, dtype, tolerance):
    _, tensors = golden("softmax")
    tensors = {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
    x = tensors["x"].requires_grad_()
    out = softmax(x)
    out.backward(tensors["grad_out"])
    torch.testing.assert_close(out, tensors["out"], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(x.grad, tensors["grad_x"], atol=tolerance, rtol=tolerance)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cols", [5, 40_000])
def test_minus_infinity_gives_zero_and_a_whole_row_of_it_nan(device, cols):
    x = torch.full((2, cols), -torch.inf, device=device)
    x[0, -1] = 3.0
    out = kernels.softmax(x)
    assert out[0, -1] == 1
    assert not out[0, :-1].any()
    assert out[1].isnan().all()


def test_no_rows_give_an_empty_result(device):
    assert kernels.softmax(torch.empty(0, 7, device=device)).shape == (0, 7)


@pytest.mark.parametrize(
    ("shape", "dtype", "shown"),
    [((3, 0), torch.float32, r"\(3, 0\)"), ((), torch.float32, r"\(\)"), ((3,), torch.int32, "int32")],
)
def test_bad_input_is_refused_with_its_value(device, shape, dtype, shown):
    with pytest.raises(ValueError, match=shown):
        kernels.softmax(torch.zeros(shape, dtype=dtype, device=device))
