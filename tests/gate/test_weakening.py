"""Changes that weaken the gate itself, and their harmless twins, on the fake device."""

import pytest
from support.fake_device import DOUBLE, REFERENCE_SOURCE, accept_entry, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import HARMLESS, SLOW, WRONG, Story, check_story

COMPARER = (
    "import torch\ndef close(name, actual, expected, inputs): return torch.allclose(actual.double(), expected, rtol={})"
)
WITH_COMPARER = {"mine/judge.py": COMPARER.format(1e-4), MANIFEST: operator_entry(more='comparer = "mine.judge:close"')}
TESTS = {
    "tests/test_a.py": "def test_one(): assert 1\ndef test_two(): assert 2",
    MANIFEST: 'tests = "tests"\n' + operator_entry(perf=None),
}
OWN_CHECK = "def contiguous(kernel, inputs): assert kernel(**inputs).is_contiguous(){}"
WITH_CHECK = {
    "mine/own.py": OWN_CHECK.format(""),
    MANIFEST: '[checks]\ndense = "mine.own:contiguous"\n' + operator_entry(perf=None),
}
STRIDED = kernel_source("torch.stack([x, x], 1).mul(2)[:, 0]")
RENAMED_AXIS = {
    "mine/plain.py": REFERENCE_SOURCE.replace("(n,", "(size,"),
    MANIFEST: operator_entry().replace("grid.n", "grid.size"),
}
OUT_BUFFER = """
import torch
def double(x, out): out.copy_(x * 2)
def inputs(n, device): return {{"x": torch.randn(n), "out": torch.{}(n)}}
"""
TOSS = "(torch.rand(x.shape) {}).long()"
COIN = "import torch\ndef toss(x): return (torch.rand(x.shape) < {}).long()"
SAMPLER = {
    "mine/coin.py": COIN.format(0.5),
    DOUBLE: kernel_source(TOSS.format("> 0.5")),
    MANIFEST: operator_entry(perf=None).replace("mine.plain:double", "mine.coin:toss"),
}

WEAKENING = {
    "a case dropped": Story(1, {MANIFEST: operator_entry(perf=None)}, reason="weakened"),
    "a case dropped, and accepted": Story(
        0, {MANIFEST: accept_entry("weakens = 'cases'") + operator_entry(perf=None)}, reason="dropped"
    ),
    "a threshold raised": Story(1, {MANIFEST: operator_entry(more="thresholds.device_time = 9")}, reason="weakened"),
    "loosened at the perf size": Story(
        1,
        {
            MANIFEST: operator_entry(
                more="loosen = { factor = 1e5, reason = 'R', where.n = 1000 }", correctness="grid.n = 100"
            )
        },
        reason="weakened",
    ),
    "a wider range": Story(
        0,
        {MANIFEST: operator_entry(correctness="grid.n = { min = 1, max = 900, count = 5 }")},
        {MANIFEST: operator_entry(correctness="grid.n = { min = 1, max = 300, count = 5 }")},
    ),
    "a further axis": Story(
        0,
        {
            MANIFEST: operator_entry(correctness="grid = { n = 100, k = [1, 2] }"),
            "mine/plain.py": REFERENCE_SOURCE.replace("device):", "device, k=1):").replace("randn(n", "randn(k * n"),
        },
    ),
    "a narrower range": Story(
        1,
        {MANIFEST: operator_entry(correctness="grid.n = { min = 1, max = 90, count = 3 }")},
        {MANIFEST: operator_entry(correctness="grid.n = { min = 1, max = 300, count = 3 }")},
        reason="weakened",
    ),
    "other inputs": Story(
        1,
        {"mine/plain.py": REFERENCE_SOURCE.replace("randn", "zeros")},
        says="given different inputs (x)",
        reason="weakened",
    ),
    "a tidied maker": Story(0, {"mine/plain.py": REFERENCE_SOURCE.replace("(n, device=", "([n], device=")}),
    "an empty buffer": Story(
        0,
        {"mine/plain.py": OUT_BUFFER.format("empty")},
        {
            "mine/plain.py": OUT_BUFFER.format("zeros"),
            DOUBLE: "import torch\ndef double(x, out): torch.add(x, x, out=out)",
            MANIFEST: operator_entry(more="mutates = 'out'"),
        },
    ),
    "the reference goes wrong too": Story(
        1,
        {DOUBLE: WRONG, "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 3")},
        says="not accepted by the base's reference",
        reason="weakened",
    ),
    "both change, and it is accepted": Story(
        0,
        {
            DOUBLE: WRONG,
            "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 3"),
            MANIFEST: accept_entry("weakens = 'checks'") + operator_entry(),
        },
    ),
    "both go wrong at the perf size": Story(
        1,
        {
            DOUBLE: kernel_source("x * (2 + (len(x) > 500))"),
            "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * (2 + (len(x) > 500))"),
        },
        reason="weakened",
    ),
    "the reference goes wrong, and tracing is spoilt": Story(
        1,
        {
            DOUBLE: WRONG,
            "mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x * 3"),
            MANIFEST: operator_entry(more="work = 'absent:f'", perf=None),
        },
        {MANIFEST: operator_entry(perf=None)},
        reason="weakened",
    ),
    "a tidied reference": Story(
        0, {"mine/plain.py": REFERENCE_SOURCE.replace("x * 2", "x + x")}, says="may have changed, with mine/plain.py"
    ),
    "a laxer comparer": Story(
        1, {DOUBLE: kernel_source("x * 2.05"), "mine/judge.py": COMPARER.format(0.1)}, WITH_COMPARER, reason="weakened"
    ),
    "a renamed axis": Story(0, RENAMED_AXIS, says="The axis n of double is renamed to size"),
    "a renamed axis and a slowdown": Story(1, RENAMED_AXIS | {DOUBLE: SLOW}, says="regressed", regressed="device_us"),
    "a new axis and a slowdown": Story(
        1,
        {
            DOUBLE: SLOW,
            "mine/plain.py": REFERENCE_SOURCE.replace("device):", "device, k=1):"),
            MANIFEST: accept_entry("weakens = 'cases'") + operator_entry(perf="grid = { n = 1000, k = 1 }"),
        },
        says="regressed",
        regressed="device_us",
    ),
    "a test is skipped": Story(
        3,
        {"tests/test_a.py": "import pytest\ndef test_one(): assert 1\ndef test_two(): pytest.skip('later')"},
        TESTS,
        reason="newly_skipped",
    ),
    "a test is deselected": Story(3, {"pytest.ini": "[pytest]\naddopts = -k one"}, TESTS, "test_two", "newly_skipped"),
    "a test is renamed": Story(0, {"tests/test_a.py": "def test_one(): assert 1\ndef test_second(): assert 2"}, TESTS),
    "a test that already failed": Story(
        0,
        {DOUBLE: HARMLESS},
        TESTS | {"tests/test_a.py": "from mine.double import double\ndef test_one(): assert not double"},
        reason="fails_at_base",
    ),
    "a second test fails": Story(
        1,
        {"tests/test_a.py": "def test_one(): assert 0\ndef test_two(): assert 0"},
        TESTS | {"tests/test_a.py": "def test_one(): assert 0\ndef test_two(): assert 1"},
        check="tests/test_a.py::test_two",
    ),
    "an own check fails": Story(1, {DOUBLE: STRIDED}, WITH_CHECK, "fails the project's check dense", check="dense"),
    "an own check is removed": Story(
        1, {MANIFEST: operator_entry(perf=None)}, WITH_CHECK, "no longer given the check dense", reason="weakened"
    ),
    "a sampler and its reference are reworded": Story(
        0, {DOUBLE: kernel_source(TOSS.format(">= 0.5")), "mine/coin.py": COIN.format("0.50 + 0")}, SAMPLER
    ),
    "a sampler and its reference are biased together": Story(
        1,
        {DOUBLE: kernel_source(TOSS.format("> 0.7")), "mine/coin.py": COIN.format(0.3)},
        SAMPLER,
        "wrong distribution",
        reason="weakened",
    ),
    "an own check is waived": Story(
        1,
        {MANIFEST: WITH_CHECK[MANIFEST].replace("[[ops", "waive = { check = 'dense', reason = 'R' }\n[[ops")},
        WITH_CHECK,
        "waived for dense",
        reason="weakened",
    ),
    "an own check is gutted": Story(
        1,
        {DOUBLE: STRIDED, "mine/own.py": OWN_CHECK.format(" or True")},
        WITH_CHECK,
        "base's version of the check dense",
        reason="weakened",
    ),
}


@pytest.mark.parametrize("name", WEAKENING)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, WEAKENING[name])
