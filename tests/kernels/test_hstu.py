import random

import pytest
import torch
from support import definitions

import kernels.hstu
import refs.hstu
from kernels._packed.plan import Planner
from suites import hstu as suite

GOLDEN = [
    "hstu_causal",
    "hstu_context_targets",
    "hstu_noncausal_targets",
    "hstu_targets_scaling",
    "hstu_window",
    "hstu_window_minfull_context_targets",
]


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Deterministic mode fills new tensors with NaN, so that an unwritten result shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def small(device, dtype=torch.float32, **options):
    defaults = {"max_seq_len": 64, "heads": 1, "qk_dim": 16, "v_dim": 16, "lengths": [20, 9], "target_size": 3}
    return suite.inputs(dtype=dtype, device=device, **(defaults | options))


def results(module, arguments, dout=None):
    if "delta_q" in arguments:
        return [module.delta_hstu_mha(**arguments)]
    out = module.hstu_mha(**arguments)
    if dout is None:
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).half()
    return [out, *torch.autograd.grad(out, [arguments[name] for name in "qkv"], dout.to(out))]


def assert_matches_float64(arguments):
    wide = {
        name: value.detach().double().requires_grad_() if name in ("q", "delta_q", "k", "v") else value
        for name, value in arguments.items()
    }
    tolerance = 2e-3 if arguments["k"].dtype == torch.float16 else 3e-6
    for got, want in zip(results(kernels.hstu, arguments), results(refs.hstu, wide), strict=True):
        assert got.dtype == arguments["k"].dtype
        torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * want.abs().max().item())


@pytest.mark.parametrize("module", [definitions, refs.hstu, kernels.hstu], ids=["definition", "reference", "kernel"])
@pytest.mark.parametrize("name", [*GOLDEN, "delta_plain", "delta_window_context_targets"])
def test_reproduces_golden(golden, device, module, name):
    options, tensors = golden(name)
    tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
    dout = tensors.pop("grad_out", None)
    expected = [tensors.pop(key) for key in ("out", "grad_q", "grad_k", "grad_v") if key in tensors]
    for tensor in tensors.values():
        tensor.requires_grad_(tensor.is_floating_point())
    torch.testing.assert_close(results(module, options | tensors, dout), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("seed", range(10))
def test_random_mix_of_options(device, seed):
    draw = random.Random(seed)
    dtype, longest = (torch.float16, 290) if seed < 2 else (torch.float32, 130)  # several tiles in either case

    def span():
        return draw.choice([0, 1, draw.randint(2, longest // 4), draw.randint(2, longest)])

    arguments = small(
        device,
        dtype,
        lengths=[draw.randint(longest // 2, longest), draw.randint(0, 20)],
        length_seed=seed,
        qk_dim=draw.choice([16, 24]),
        target_size=span(),
        max_attn_len=span(),
        contextual_seq_len=span(),
        min_full_attn_seq_len=span(),
        causal=draw.random() < 0.6,
        delta_size=draw.choice([0, 0, 0, 37]),
        scaling_seqlen=draw.choice([-1, 7]),
    )
    assert_matches_float64(arguments)


@pytest.mark.parametrize(
    ("length", "targets", "options"),
    [
        (64, 32, {"max_attn_len": 5}),
        (128, 64, {"max_attn_len": 5}),
        (40, 16, {"max_attn_len": 5, "delta_size": 8}),
        (10, 12, {"contextual_seq_len": 3}),
    ],
)
def test_a_target_counts_its_own_key_once(device, length, targets, options):
    arguments = small(device, lengths=[length], **options)
    assert_matches_float64(arguments | {"num_targets": torch.tensor([targets], device=device)})


def test_empty_and_single_token_sequences(device):
    assert_matches_float64(small(device, lengths=[0, 1, 0, 2], heads=2, index_dtype=torch.int32))


def test_no_tokens_give_empty_results(device):
    assert [x.shape for x in results(kernels.hstu, small(device, lengths=[0, 0]))] == [(0, 1, 16)] * 4


def test_too_small_a_max_seq_len_leaves_nothing_unwritten(device):
    assert_matches_float64(small(device, lengths=[70], max_seq_len=4))


def test_a_sequence_shorter_than_delta_starts_with_zero_rows(device):
    arguments = small(device, lengths=[0, 0, 0], delta_size=8, target_size=0)
    arguments["seq_offsets"] = torch.tensor([0, 3, 3, 24], device=device)
    assert_matches_float64(arguments)
    out = kernels.hstu.delta_hstu_mha(**arguments)
    assert out.any(dim=(1, 2)).tolist() == [False] * 5 + [True] * 3 + [False] * 8 + [True] * 8


def test_any_strides(device):
    arguments = small(device, heads=2, token_padding=3)
    arguments["q"] = arguments["q"].detach().permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_()
    arguments["k"] = arguments["k"].detach()[:, :1].expand(-1, 2, -1).requires_grad_()
    for name in ("seq_offsets", "num_targets"):
        arguments[name] = arguments[name].repeat_interleave(2)[::2]
    assert_matches_float64(arguments)


def test_slices_of_one_buffer_are_not_copied(device):
    arguments = small(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(kernels.hstu, arguments)
    assert "aten::clone" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("wanted", "qkv")
def test_frozen_inputs(device, wanted):
    arguments = small(device, lengths=[9])
    dout = torch.randn(9, 1, 16, device=device)
    expected = results(kernels.hstu, arguments, dout)[1 + "qkv".index(wanted)]
    frozen = {name: arguments[name].detach() for name in "qkv" if name != wanted}
    kernels.hstu.hstu_mha(**(arguments | frozen)).backward(dout)
    assert torch.equal(arguments[wanted].grad, expected)


def test_float16_weights_reach_the_top_of_their_range(device):
    q, k, v = (torch.full((1, 1, 16), value, dtype=torch.float16, device=device) for value in (64, 60, 1))
    out = kernels.hstu.hstu_mha(1, 1.0, q, k, v, torch.tensor([0, 1], device=device))
    torch.testing.assert_close(out, torch.full_like(out, 16 * 64 * 60))


@pytest.mark.parametrize("group", [128, 1024])
def test_plan_orders_each_group_of_sequences_by_length(device, monkeypatch, group):
    monkeypatch.setattr("kernels._packed.plan._SEQUENCES_PER_GROUP", group)
    lengths = torch.randint(70, (140,), device=device)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    tokens = int(offsets[-1])
    expected = [
        [tile, sequence, start, length, 0]
        for sequence, (start, length) in enumerate(zip(offsets.tolist(), lengths.tolist(), strict=False))
        for tile in range(-(-length // 32))
    ]
    *in_order, counters = Planner(140, tokens, 32)(None, lengths).tolist()
    assert (in_order[: len(expected)], counters) == (expected, [0] * 5)
    assert all(spare == [-1] * 5 for spare in in_order[len(expected) :])
    by_length = Planner(140, tokens, 32, longest_first=True)(offsets, None)[: len(expected)]
    assert sorted(by_length.tolist()) == sorted(expected)
    order = [(sequence // group, -length) for _, sequence, _, length, _ in by_length.tolist()]
    assert order == sorted(order)


def test_offsets_cannot_lead_outside_the_tensors(device):
    plan = Planner(3, 50, 32)(torch.tensor([-9, 40, 10, 1 << 40], device=device), None)[:-1]
    _, _, start, length, _ = plan[plan[:, 0] >= 0].T
    assert ((start >= 0) & (length > 0) & (start + length <= 50)).all()


@pytest.mark.parametrize("delta_size", [0, 4])
def test_compiles_without_a_graph_break(device, delta_size):
    class Compiled:
        hstu_mha = torch.compile(kernels.hstu.hstu_mha, fullgraph=True, backend="aot_eager")
        delta_hstu_mha = torch.compile(kernels.hstu.delta_hstu_mha, fullgraph=True, backend="aot_eager")

    arguments = small(device, lengths=[9], delta_size=delta_size)
    torch.testing.assert_close(results(Compiled, arguments), results(kernels.hstu, arguments), atol=0, rtol=0)


def test_dropout_is_ignored_outside_training(device):
    assert_matches_float64(small(device, lengths=[5]) | {"dropout_pr": 0.5, "training": False})


@pytest.mark.parametrize(
    ("name", "change", "shown"),
    [
        ("dropout_pr", lambda _: 0.25, "dropout.*0.25"),
        ("max_seq_len", lambda _: 0, "max_seq_len.*0"),
        ("scaling_seqlen", lambda _: -2, "scaling_seqlen.*-2"),
        ("max_attn_len", lambda _: -3, "max_attn_len.*-3"),
        ("q", lambda q: q.double(), "float64"),
        ("q", lambda q: q[0], r"\(1, 16\)"),
        ("k", lambda k: k[:, :, :8], r"\(29, 1, 8\)"),
        ("v", lambda v: v[:5], r"\(5, 1, 16\)"),
        ("v", lambda v: v.repeat(1, 1, 17), r"\(29, 1, 272\)"),
        ("v", lambda v: v.half(), "float16"),
        ("seq_offsets", lambda offsets: offsets.float(), "float32"),
        ("seq_offsets", lambda offsets: offsets[:1], r"\(1,\)"),
        ("seq_offsets", lambda offsets: offsets.to("meta"), "meta"),
        ("num_targets", lambda targets: targets[:1], r"\(1,\)"),
    ],
)
def test_bad_input_is_refused_with_its_value(device, name, change, shown):
    arguments = small(device)
    with pytest.raises(ValueError, match=shown):
        kernels.hstu.hstu_mha(**(arguments | {name: change(arguments.get(name))}))


def test_delta_q_must_divide_among_the_sequences(device):
    arguments = small(device, delta_size=4)
    with pytest.raises(ValueError, match="7 rows"):
        kernels.hstu.delta_hstu_mha(**(arguments | {"delta_q": arguments["delta_q"][:7]}))


@pytest.mark.parametrize(("causal", "delta_size"), [(True, 0), (False, 0), (True, 6)])
@pytest.mark.parametrize(("window", "context", "min_full"), [(0, 0, 0), (4, 0, 0), (4, 3, 5), (0, 1, 0)])
def test_flops_count_exactly_the_visible_pairs(causal, delta_size, window, context, min_full):
    options = {"max_attn_len": window, "contextual_seq_len": context, "min_full_attn_seq_len": min_full}
    arguments = small("cpu", lengths=[30, 0, 4], target_size=6, causal=causal, delta_size=delta_size, **options)
    n, t = arguments["seq_offsets"].diff()[:, None, None], arguments["num_targets"][:, None, None]
    j = torch.arange(40)
    i = n - delta_size + j[:delta_size, None] if delta_size else j[:, None]
    pairs = refs.hstu.mask(i, j, n, t, causal, window, context, 0 if delta_size else min_full).sum()
    assert suite.work(arguments, "forward")[0] == 2 * (16 + 16) * pairs


@pytest.mark.parametrize(("sparsity", "low", "high"), [(0, 0, 0), (0.25, 0, 31), (0.75, 32, 63), (1, 64, 64)])
def test_generated_lengths_span_their_range(sparsity, low, high):
    lengths = suite.generate_lengths(2000, 64, sparsity, 2.0, torch.Generator().manual_seed(0))
    assert (lengths.min(), lengths.max()) == (low, high)


def test_sampling_cuts_most_long_sequences_to_the_threshold():
    lengths = suite.generate_lengths(4000, 256, 1, 1.5, torch.Generator().manual_seed(0))
    assert lengths.unique().tolist() == [64, 256]
    assert (lengths == 256).float().mean() == pytest.approx(256**1.5 / 256**2, abs=0.015)
