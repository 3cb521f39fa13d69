"""Each bundled reference and kernel computes its operator's definition: results, gradients and written arguments."""

import pytest
import torch
from support import definitions

import kernels
import refs
from suites import hstu, prefill


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outcome(function, arguments, dtype):
    """Call a function on copies in `dtype`, and return its result, gradients and tensor arguments, in float64."""
    copies = dict(arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value) and value.is_floating_point():
            copies[name] = value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
    out = function(**copies)
    assert out.dtype == dtype
    if out.requires_grad:
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
    tensors = {name: value for name, value in copies.items() if torch.is_tensor(value)}
    gradients = {f"{name}.grad": tensor.grad for name, tensor in tensors.items() if tensor.requires_grad}
    return {name: tensor.detach().double() for name, tensor in ({"out": out} | tensors | gradients).items()}


def assert_follows_its_definition(operator, arguments, definition=None):
    """Compare an operator's reference in float64, and its kernel in float32, with its definition."""
    expected = outcome(definition or getattr(definitions, operator), arguments, torch.float64)
    for package, dtype, tolerance in ((refs, torch.float64, 1e-12), (kernels, torch.float32, 2e-5)):
        actual = outcome(getattr(package, operator), arguments, dtype)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_softmax(device):
    assert_follows_its_definition("softmax", {"x": torch.randn(2, 3, 100, device=device, requires_grad=True)})


@pytest.mark.parametrize("dim", [-1, 0])
def test_sparsemax(device, dim):
    arguments = {"input": torch.randn(6, 20, device=device, requires_grad=True), "dim": dim}
    assert_follows_its_definition("sparsemax", arguments, lambda input, dim: definitions.sparsemax(input, dim))


@pytest.mark.parametrize(
    ("weight_shape", "has_bias", "options"),
    [
        ((4, 2, 1, 1), True, {"groups": 2}),
        ((2, 2, 2, 2), True, {"padding": 2, "stride": 2, "dilation": 2, "sparse": True}),
        ((2, 1, 3, 3), False, {"padding": 1, "groups": 2}),
        ((1, 1, 5, 5), True, {"padding": 2, "sparse": True}),
    ],
    ids=["grouped", "sparse, strided and dilated", "depthwise", "sparse with a wide filter"],
)
def test_multi_token_attention(device, weight_shape, has_bias, options):
    shapes = {"scores": (1, weight_shape[1] * options.get("groups", 1), 8, 8), "weight": weight_shape}
    if has_bias:
        shapes["bias"] = weight_shape[:1]
    tensors = {name: torch.randn(shape, device=device, requires_grad=True) for name, shape in shapes.items()}
    assert_follows_its_definition("multi_token_attention", tensors | options)


HSTU_OPTIONS = {
    "causal": {"target_size": 0, "heads": 2},
    "context and targets": {"contextual_seq_len": 5},
    "not causal": {"causal": False},
    "scaled": {"scaling_seqlen": 16, "qk_dim": 32},
    "a window": {"max_attn_len": 8, "target_size": 0, "v_dim": 32},
    "a window that the last tokens ignore": {"max_attn_len": 6, "min_full_attn_seq_len": 7, "contextual_seq_len": 3},
    "delta": {"delta_size": 8, "target_size": 0},
    "delta with a window": {"delta_size": 6, "max_attn_len": 12, "contextual_seq_len": 3},
}


@pytest.mark.parametrize("name", HSTU_OPTIONS)
def test_hstu(device, name):
    sizes = {"max_seq_len": 40, "heads": 1, "qk_dim": 16, "v_dim": 16, "lengths": [33, 14], "target_size": 6}
    arguments = hstu.inputs(torch.float32, device, **(sizes | HSTU_OPTIONS[name]))
    assert_follows_its_definition("delta_hstu_mha" if "delta_q" in arguments else "hstu_mha", arguments)


@pytest.mark.parametrize(
    "options", [{}, {"alibi": True}, {"new_layout": True, "sm_scale": 0.25}], ids=["plain", "alibi", "new layout"]
)
def test_prefill(device, options):
    arguments = prefill.inputs(torch.float32, device, heads=4, group_size=2, block_size=16, lengths=[35, 9], **options)
    assert_follows_its_definition("context_attention_unpadded", arguments)
