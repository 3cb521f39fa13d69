import random

import pytest
import torch
from support import definitions

import kernels.prefill
import refs.prefill
from suites import prefill as suite

attention = kernels.prefill.context_attention_unpadded
reference = refs.prefill.context_attention_unpadded


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Deterministic mode fills new tensors with NaN, so that an unwritten result shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def small(device, dtype=torch.float32, **options):
    return suite.inputs(dtype=dtype, device=device, **({"heads": 2, "block_size": 16, "lengths": [20, 9]} | options))


def assert_matches_float64(arguments, function=attention):
    wide = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in arguments.items()
    }
    out = function(**arguments)
    assert out.dtype == arguments["q"].dtype
    tolerance = 2e-3 if out.dtype == torch.float16 else 5e-6
    torch.testing.assert_close(out.double(), reference(**wide), atol=tolerance, rtol=tolerance)
    for cache in ("k_cache", "v_cache"):
        assert torch.equal(arguments[cache].double(), wide[cache])
    return out


@pytest.mark.parametrize(
    "function",
    [definitions.context_attention_unpadded, reference, attention],
    ids=["definition", "reference", "kernel"],
)
@pytest.mark.parametrize("name", ["prefill_gqa", "prefill_gqa_alibi", "prefill_gqa_new_layout_scale"])
def test_reproduces_golden(golden, device, function, name):
    options, tensors = golden(name)
    tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
    out, k_cache, v_cache = (tensors.pop(key) for key in ("out", "k_cache_out", "v_cache_out"))
    torch.testing.assert_close(function(**tensors, **options), out, atol=2e-5, rtol=2e-5)
    assert torch.equal(tensors["k_cache"], k_cache)
    assert torch.equal(tensors["v_cache"], v_cache)


@pytest.mark.parametrize("seed", range(8))
def test_random_mix_of_options(device, seed):
    draw = random.Random(seed)
    dtype, longest = (torch.float16, 270) if seed % 2 else (torch.float32, 70)  # several tiles in either case
    arguments = small(
        device,
        dtype,
        lengths=[draw.randint(0, 20), draw.randint(longest // 2, longest)],
        group_size=draw.choice([1, 2]),
        head_dim=draw.choice([24, 32, 64]),
        block_size=draw.choice([5, 16, 128]),
        alibi=draw.random() < 0.5,
        new_layout=draw.random() < 0.5,
        sm_scale=draw.choice([None, 0.05]),
        give_max_seq_len=draw.random() < 0.5,
    )
    assert_matches_float64(arguments)


def test_empty_and_single_token_sequences(device):
    arguments = small(device, lengths=[0, 1, 0, 17])
    assert torch.equal(assert_matches_float64(arguments)[0], arguments["v"][0].flatten())


def test_no_tokens_give_an_empty_result(device):
    assert assert_matches_float64(small(device, lengths=[0, 0])).shape == (0, 64)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_given_output_is_filled_and_returned(device, rank):
    arguments = small(device, output_rank=rank)
    assert assert_matches_float64(arguments) is arguments["output"]


def test_every_tensor_has_its_own_strides(device):
    arguments = small(device, token_padding=3, block_padding=5, alibi=True)
    for name in ("v", "v_cache", "block_tables"):
        arguments[name] = arguments[name].transpose(0, 1).contiguous().transpose(0, 1)
    arguments["k_cache"] = arguments["k_cache"].mT.contiguous().mT
    for name in ("context_lengths", "alibi_slopes"):
        arguments[name] = arguments[name].repeat_interleave(2)[::2]
    assert_matches_float64(arguments)


@pytest.mark.parametrize("max_seq_len", [1, 1 << 20])
def test_a_wrong_max_seq_len_does_no_harm(device, max_seq_len):
    assert_matches_float64(small(device, lengths=[40], heads=1) | {"max_seq_len": max_seq_len})


@pytest.mark.parametrize("sm_scale", [0.0, -0.2])
def test_a_scale_need_not_be_positive(device, sm_scale):
    assert_matches_float64(small(device, lengths=[40], heads=1, sm_scale=sm_scale))


def test_negative_slopes(device):
    arguments = small(device, lengths=[40], alibi=True)
    assert_matches_float64(arguments | {"alibi_slopes": -arguments["alibi_slopes"]})


def test_huge_scores_select_one_value(device):
    arguments = small(device, lengths=[40], heads=1)
    assert_matches_float64(arguments | {"q": arguments["q"] * 1e8, "k": arguments["k"] * 1e8})


@pytest.mark.parametrize("block", [-1, 4])
def test_a_block_outside_the_cache_is_not_written(device, block):
    arguments = small(device, lengths=[9])
    surroundings = torch.zeros(6, 2, 16, 32, device=device)
    arguments["block_tables"].fill_(block)
    attention(**(arguments | {"k_cache": surroundings[1:5], "v_cache": surroundings[1:5]}))
    assert not surroundings.any()


def test_compiles_without_a_graph_break(device):
    assert_matches_float64(small(device), torch.compile(attention, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(
    ("name", "change", "shown"),
    [
        ("q", lambda q: q.double(), "float64"),
        ("q", lambda q: q[:, :1], "1 and 2"),
        ("k", lambda k: k[:5], r"\(5, 2, 32\)"),
        ("v", lambda v: v[..., :16], r"\(29, 2, 16\)"),
        ("k_cache", lambda cache: cache.half(), "float16"),
        ("k_cache", lambda cache: cache[:2], r"\(2, 2, 16, 32\)"),
        ("v_cache", lambda cache: cache[:1].expand_as(cache), r"strides \(0, "),
        ("block_size", lambda _: 32, r"\(6, 2, 16, 32\)"),
        ("use_new_kcache_layout", lambda _: True, r"new layout.*\(6, 2, 16, 32\)"),
        ("context_lengths", lambda lengths: lengths.float(), "float32"),
        ("block_tables", lambda tables: tables[:1], r"\(1, 2\)"),
        ("block_tables", lambda tables: tables[:, :0], r"29 tokens.*\(2, 0\)"),
        ("block_tables", lambda tables: tables.to("meta"), "meta"),
        ("alibi_slopes", lambda slopes: slopes[:1], r"\(1,\)"),
        ("alibi_slopes", lambda slopes: slopes.long(), "int64"),
        ("output", lambda output: output[:5], r"\(5, 64\)"),
        ("output", lambda output: output.T.contiguous().T, r"strides \(1, 29\)"),
        ("max_seq_len", lambda _: -4, "-4"),
    ],
)
def test_bad_input_is_refused_with_its_value(device, name, change, shown):
    arguments = small(device, alibi=True, output_rank=2)
    with pytest.raises(ValueError, match=shown):
        attention(**(arguments | {name: change(arguments[name])}))


def test_standard_slopes_interleave_past_a_power_of_two():
    assert suite.standard_slopes(6).log2().tolist() == [-2, -4, -6, -8, -1, -3]


@pytest.mark.parametrize("new_layout", [False, True])
def test_the_peer_fills_the_caches_as_the_reference_does(device, new_layout):
    inputs = small(device, lengths=[37, 37], new_layout=new_layout)
    caches, fill = {name: inputs[f"{name}_cache"].clone() for name in "kv"}, suite.cache_filler(**inputs)
    reference(**inputs)
    for name, cache in caches.items():
        fill(inputs[name], cache)
        torch.testing.assert_close(cache, inputs[f"{name}_cache"], rtol=0, atol=0, equal_nan=True)
