from functools import partial

import pytest
import torch

import kernels
import refs
from suites import hstu, multi_token_attention, prefill, softmax, sparsemax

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


@pytest.mark.parametrize(
    ("operator", "make"),
    [
        (kernels.softmax, partial(softmax.inputs, 2, 5)),
        (kernels.sparsemax, partial(sparsemax.inputs, [2, 5])),
        (kernels.multi_token_attention, partial(multi_token_attention.inputs, 3, batch=1, channels=1)),
        (kernels.hstu_mha, partial(hstu.inputs, batch=1, heads=1, max_seq_len=20)),
    ],
)
def test_a_second_derivative_is_refused(device, operator, make):
    arguments = make(dtype=torch.float32, device=torch.device(device))
    leaf = next(it for it in arguments.values() if torch.is_tensor(it) and it.requires_grad)
    (gradient,) = torch.autograd.grad(operator(**arguments).square().sum(), leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_multi_token_attention_compiles_with_symbolic_options(device):
    arguments = multi_token_attention.inputs(5, torch.float32, torch.device(device), groups=2, stride=2)
    compiled = torch.compile(kernels.multi_token_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**arguments), refs.multi_token_attention(**arguments))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize(
    ("operator", "make"),
    [
        (kernels.softmax, partial(softmax.inputs, 5, 40000)),
        (kernels.sparsemax, partial(sparsemax.inputs, [5, 300])),
        (kernels.multi_token_attention, partial(multi_token_attention.inputs, 70)),
        (kernels.hstu_mha, partial(hstu.inputs, batch=3)),
        (kernels.delta_hstu_mha, partial(hstu.delta_inputs, batch=3)),
        (kernels.context_attention_unpadded, partial(prefill.inputs, batch=3, same_length=False)),
    ],
)
def test_a_cuda_graph_replays_on_new_values(operator, make):
    arguments = make(dtype=torch.bfloat16, device=torch.device("cuda"))
    floats = [it for it in arguments.values() if torch.is_tensor(it) and it.is_floating_point()]
    leaves = [it for it in floats if it.requires_grad]

    def results():
        out = operator(**arguments)
        return [out.detach(), *(torch.autograd.grad(out, leaves, out.detach()) if leaves else ())]

    results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results()
    for tensor in floats:
        tensor.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, results(), rtol=0, atol=0)
