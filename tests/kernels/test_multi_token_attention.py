import random

import pytest
import torch
from support import definitions

import kernels
import refs
from kernels.multi_token_attention import normalization, tiling

both = pytest.mark.parametrize(
    "attention", [refs.multi_token_attention, kernels.multi_token_attention], ids=["reference", "kernel"]
)
variants = pytest.mark.parametrize("sparse", [False, True], ids=["softmax", "sparsemax"])
GOLDEN = ["softmax_k1_groups2", "softmax_k3", "softmax_k5_depthwise", "sparse_k1", "sparse_k3_groups2", "sparse_k5"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operands(device, length, batch=1, ins=1, outs=1, kernel=(3, 3), groups=1, dtype=torch.float32):
    shapes = {"scores": (batch, ins, length, length), "weight": (outs, ins // groups, *kernel), "bias": (outs,)}
    return {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}


def probabilities(attention, scores, sparse):
    return attention(scores[None, None], scores.new_ones(1, 1, 1, 1), sparse=sparse)[0, 0]


def assert_matches_float64(tensors, **options):
    wide = {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}
    out, true_out = kernels.multi_token_attention(**tensors, **options), refs.multi_token_attention(**wide, **options)
    # Eighths add up exactly, so a lone bias's gradient can be held to a relative limit even when it nearly cancels.
    grad_out = torch.randn_like(out.mT.contiguous()).mul(8).round().div(8).mT
    trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
    got = (out, *torch.autograd.grad(out, [tensors[name] for name in trained], grad_out))
    truth = (true_out, *torch.autograd.grad(true_out, [wide[name] for name in trained], grad_out.double()))
    for tensor, true in zip(got, truth, strict=True):
        assert tensor.dtype == tensors["scores"].dtype
        limit = {torch.float32: 5e-6, torch.float16: 2e-3}[tensor.dtype] * true.abs().max().item()
        torch.testing.assert_close(tensor.double(), true, atol=limit, rtol=0)


@pytest.mark.parametrize("name", GOLDEN)
@pytest.mark.parametrize(
    ("attention", "dtype", "tolerance"),
    [
        (definitions.multi_token_attention, torch.float64, 1e-12),
        (refs.multi_token_attention, torch.float64, 1e-12),
        (kernels.multi_token_attention, torch.float32, 2e-5),
    ],
)
def test_reproduces_golden(golden, device, name, attention, dtype, tolerance):
    options, tensors = golden(f"mta_{name}")
    tensors = {key: tensor.to(device, dtype) for key, tensor in tensors.items()}
    arguments = {key: tensors[key].requires_grad_() for key in ("scores", "weight", "bias") if key in tensors}
    out = attention(**arguments, **options)
    out.backward(tensors["grad_out"])
    got = {"out": out} | {f"grad_{key}": tensor.grad for key, tensor in arguments.items()}
    torch.testing.assert_close(got, {key: tensors[key] for key in got}, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_random_options_match_float64(device, seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 2])
    kernel, stride, dilation, padding = ((rng.randint(1, most), rng.randint(1, most)) for most in (3, 3, 2, 3))
    ins, outs = groups * rng.randint(1, 3), groups * rng.randint(1, 3)
    dtype = rng.choice([torch.float32, torch.float16])
    tensors = operands(device, rng.randint(5, 12), 1, ins, outs, kernel, groups, dtype)
    assert_matches_float64(tensors, stride=stride, padding=padding, dilation=dilation, groups=groups, sparse=seed % 2)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({"length": 1, "batch": 2}, {"padding": 1}, id="one token"),
        pytest.param({"length": 2, "kernel": (5, 5)}, {"padding": 2, "sparse": True}, id="filter wider than scores"),
        pytest.param({"length": 8}, {"stride": 2, "sparse": True}, id="stride leaves a remainder"),
        pytest.param({"length": 7, "kernel": (1, 4)}, {}, id="tall output"),
        pytest.param({"length": 7, "kernel": (4, 1)}, {}, id="wide output"),
        pytest.param({"length": 4, "ins": 5, "outs": 6, "kernel": (1, 2)}, {}, id="several channel tiles"),
        pytest.param({"length": 9, "ins": 3, "kernel": (1, 9)}, {"padding": (0, 4)}, id="taps in a loop"),
        pytest.param({"length": 6, "kernel": (5, 1)}, {"padding": (2, 0)}, id="several blocks of taps"),
    ],
)
def test_edge_shapes_match_float64(device, sizes, options):
    assert_matches_float64(operands(device, **sizes), **options)


def test_rows_of_several_tiles_match_float64(device, monkeypatch):
    monkeypatch.setattr(normalization, "_COLS", 32)  # so that the interpreter needs few rows
    assert_matches_float64(operands(device, 35, kernel=(2, 1)), padding=(1, 15))
    assert_matches_float64(operands(device, 3, kernel=(1, 1)), padding=(34, 31), sparse=True)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("threshold", "length"),
    [("_SHORTEST_LONG_ROW", 26), ("_SHORTEST_LONG_ROW", 20), ("_SHORTEST_MEDIUM_ROW", 14)],
    ids=["long", "long and aligned", "medium"],
)
def test_the_tiles_of_longer_rows_match_float64(device, monkeypatch, sparse, threshold, length):
    monkeypatch.setattr(tiling, threshold, 1)
    assert_matches_float64(operands(device, length, kernel=(3, 2)), padding=(2, 0) if sparse else (0, 3), sparse=sparse)


@pytest.mark.parametrize("trained", ["scores", "weight", "bias"])
def test_any_one_input_can_be_trained_alone(device, trained):
    assert_matches_float64(
        {name: tensor.requires_grad_(name == trained) for name, tensor in operands(device, 5).items()}
    )


def test_strided_inputs_match_float64(device):
    tensors = operands(device, 10, outs=4, kernel=(2, 2))
    scores, weight, bias = tensors.values()
    assert_matches_float64({"scores": scores[..., ::2, 1::2].mT, "weight": weight[:2].mT, "bias": bias[::2]})


@both
@variants
def test_nothing_above_the_diagonal_is_read_or_written(device, attention, sparse):
    tensors = operands(device, 6)
    future = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    grad_out = torch.randn(1, 1, 6, 6, device=device)

    def results(above):
        scores = tensors["scores"].masked_fill(future, above)
        out = attention(scores, tensors["weight"], tensors["bias"], padding=1, sparse=sparse)
        trained = (scores, tensors["weight"], tensors["bias"])
        return out, *torch.autograd.grad(out, trained, grad_out.masked_fill(future, above))

    out, grad_scores, *_ = poisoned = results(torch.nan)
    torch.testing.assert_close(poisoned, results(0.0))
    assert not out.triu(1).any()
    assert not grad_scores.triu(1).any()
    assert not grad_scores[..., 0, :].any()


@both
@variants
@pytest.mark.parametrize("score", [-4e9, 4e9])
def test_huge_scores_are_not_taken_for_the_mask(device, attention, sparse, score):
    got = probabilities(attention, torch.full((4, 4), score, device=device), sparse)
    uniform = torch.ones_like(got).tril()
    torch.testing.assert_close(got, uniform / uniform.sum(dim=-1, keepdim=True))


@both
@variants
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_minus_infinity_gives_no_weight_to_the_future(device, attention, sparse):
    scores = torch.zeros(3, 3, device=device)
    scores[1] = scores[2, 0] = -torch.inf
    undefined = 0 if sparse else torch.nan
    expected = scores.new_tensor([[1, 0, 0], [undefined, undefined, 0], [0, 0.5, 0.5]])
    torch.testing.assert_close(probabilities(attention, scores, sparse), expected, equal_nan=True)


def test_an_empty_batch_gives_zero_parameter_gradients(device):
    tensors = operands(device, 5, batch=0, outs=2)
    out = kernels.multi_token_attention(**tensors)
    out.sum().backward()
    assert out.shape == (0, 2, 3, 3)
    assert not tensors["weight"].grad.any()
    assert not tensors["bias"].grad.any()


@pytest.mark.parametrize("package", [refs, kernels])
def test_module_starts_with_uniform_weights_and_zero_bias(package):
    layer = package.MultiTokenAttention(8, 32, (2, 8), groups=2)
    assert layer.weight.shape == (32, 4, 2, 8)
    assert 0.12 < layer.weight.max() <= 0.125
    assert -0.125 <= layer.weight.min() < -0.12
    assert layer.bias.tolist() == [0] * 32
    assert package.MultiTokenAttention(1, 1, 3, bias=False).bias is None


def test_modules_share_their_state_and_pass_on_their_options(device):
    options = {"stride": (1, 2), "padding": 2, "dilation": 2, "groups": 2, "sparse": True}
    layer, twin = (package.MultiTokenAttention(2, 4, 2, **options).to(device) for package in (kernels, refs))
    torch.nn.init.normal_(layer.bias)
    twin.load_state_dict(layer.state_dict())
    scores = torch.randn(1, 2, 6, 6, device=device)
    truth = refs.multi_token_attention(scores.double(), layer.weight.double(), layer.bias.double(), **options)
    torch.testing.assert_close(layer(scores), truth.float())
    torch.testing.assert_close(twin.double()(scores.double()), truth)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"scores": torch.zeros(2, 5, 5)}, r"\(2, 5, 5\)"),
        ({"scores": torch.zeros(1, 2, 5, 6)}, r"\(1, 2, 5, 6\)"),
        ({"scores": torch.zeros(1, 2, 0, 0)}, r"\(1, 2, 0, 0\)"),
        ({"scores": torch.zeros(1, 2, 5, 5, dtype=torch.float64)}, "float64"),
        ({"weight": torch.zeros(4, 2, 3)}, r"\(4, 2, 3\)"),
        ({"weight": torch.zeros(4, 1, 3, 3)}, r"\(4, 1, 3, 3\)"),
        ({"weight": torch.zeros(4, 2, 3, 3, dtype=torch.float16)}, "float16"),
        ({"weight": torch.zeros(4, 2, 3, 6)}, r"\(3, 6\)"),
        ({"bias": torch.zeros(3)}, r"\(3,\)"),
        ({"groups": 4}, "got 4"),
        ({"groups": 0}, "got 0"),
        ({"stride": 0}, "stride.*got 0"),
        ({"stride": (1, 2, 3)}, r"\(1, 2, 3\)"),
        ({"padding": (0, -1)}, r"padding.*\(0, -1\)"),
        ({"padding": "same"}, "'same'"),
        ({"dilation": 1.5}, "dilation.*1.5"),
    ],
)
def test_bad_input_is_refused_with_its_value(device, change, shown):
    change = {name: value.to(device) if torch.is_tensor(value) else value for name, value in change.items()}
    with pytest.raises(ValueError, match=shown):
        kernels.multi_token_attention(**operands(device, 5, ins=2, outs=4) | change)


def test_module_refuses_groups_that_do_not_divide_its_channels():
    with pytest.raises(ValueError, match="4 input and 6 output channels, got 4"):
        kernels.MultiTokenAttention(4, 6, 3, groups=4)
