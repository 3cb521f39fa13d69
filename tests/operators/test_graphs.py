import pytest
import torch

import kernels
import refs

CALLS = {
    "softmax": lambda ops, x, weight: ops.softmax(x) * weight.sum(),
    "sparsemax": lambda ops, x, weight: ops.sparsemax(x, 2) * weight.sum(),
    "multi_token_attention": lambda ops, x, weight: ops.multi_token_attention(x, weight, weight[:, 0, 0, 0], padding=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_compiles_without_a_graph_break(device, name):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((1, 2, 5, 5), (2, 2, 3, 3))]
    compiled = torch.compile(lambda *tensors: CALLS[name](kernels, *tensors), fullgraph=True, backend="aot_eager")
    actual, expected = compiled(*leaves), CALLS[name](refs, *(leaf.double() for leaf in leaves))
    incoming = torch.randn_like(actual)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, leaves, incoming)],
        [expected.float(), *torch.autograd.grad(expected, leaves, incoming.double())],
    )
