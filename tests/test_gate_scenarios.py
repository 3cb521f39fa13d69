"""Changes to a small project, each put through the whole gate on the stand-in device."""

import pytest
from scenarios import MANIFEST, PLAIN, accept, entry, kernel
from stories import Story, check_story

DOUBLE = "mine/double.py"
SLOW, WRONG, HARMLESS = kernel(cost="cost(200)"), kernel("x * 3"), kernel("x * 2")
LAST_WRONG = "torch.cat([x[:-{0}] * 2, x[-{0}:] * 3])"
OTHER = {"mine/other.py": kernel(name="other"), MANIFEST: entry() + entry("other")}
GPU_ONLY = {
    "mine/big.py": kernel(name="big"),
    MANIFEST: entry() + entry("big", correctness="grid.n = 9\ndevices = 'cuda'", perf=None),
}
TOO_BIG = {MANIFEST: entry(more="requires.memory_gb = 40")}
COMPARER = (
    "import torch\ndef close(name, actual, expected, inputs): return torch.allclose(actual.double(), expected, rtol={})"
)
WITH_COMPARER = {"mine/judge.py": COMPARER.format(1e-4), MANIFEST: entry(more='comparer = "mine.judge:close"')}
TESTS = {
    "tests/test_a.py": "def test_one(): assert 1\ndef test_two(): assert 2",
    MANIFEST: 'tests = "tests"\n' + entry(perf=None),
}
OWN_CHECK = "def contiguous(kernel, inputs): assert kernel(**inputs).is_contiguous(){}"
WITH_CHECK = {
    "mine/own.py": OWN_CHECK.format(""),
    MANIFEST: '[checks]\ndense = "mine.own:contiguous"\n' + entry(perf=None),
}
STRIDED = kernel("torch.stack([x, x], 1).mul(2)[:, 0]")
RENAMED_AXIS = {"mine/plain.py": PLAIN.replace("(n,", "(size,"), MANIFEST: entry().replace("grid.n", "grid.size")}
OUT_BUFFER = """
import torch
def double(x, out): out.copy_(x * 2)
def inputs(n, device): return {{"x": torch.randn(n), "out": torch.{}(n)}}
"""
REGISTRY = {
    "mine/__init__.py": "from . import fast",
    "mine/registry.py": "IMPLS = {}\ndef register(name):\n    return lambda f: IMPLS.setdefault(name, f)",
    "mine/fast.py": "from .registry import register\n@register('a')\ndef a(x): return x * 2\n"
    "@register('b')\ndef b(x): return x + x",
    DOUBLE: kernel("IMPLS[chr(97)](x)", before="from .registry import IMPLS"),
    "mine/other.py": kernel("IMPLS[chr(98)](x)", name="other", before="from .registry import IMPLS"),
    MANIFEST: OTHER[MANIFEST],
}
CUSTOM_OP = """
import torch
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return x * {}
"""
ENTRY = """
import functools
from concurrent.futures import ThreadPoolExecutor as Threads
def two(): return {}
R = {{1: two}}
@functools.cache
def cached(): return R[1]()
"""
TOSS = "(torch.rand(x.shape) {}).long()"
COIN = "import torch\ndef toss(x): return (torch.rand(x.shape) < {}).long()"
SAMPLER = {
    "mine/coin.py": COIN.format(0.5),
    DOUBLE: kernel(TOSS.format("> 0.5")),
    MANIFEST: entry(perf=None).replace("mine.plain:double", "mine.coin:toss"),
}
HELPERS = "def twice(x): return x * {}\ndef sum_of_two(x): return x + x"
SHARING = OTHER | {
    "mine/helpers.py": HELPERS.format(2),
    DOUBLE: kernel("twice(x)", before="from .helpers import twice"),
}
SHARING["mine/other.py"] = kernel("helpers.sum_of_two(x)", name="other", before="from . import helpers")


VERDICTS = {
    "a harmless edit": Story(0, {DOUBLE: HARMLESS}, says="double ran: mine/double.py changes code that it uses"),
    "a slowdown": Story(
        1, {DOUBLE: SLOW}, says="scale: 100 µs → 200 µs (with grid [8, 1, 1], registers 24, shared memory 512)"
    ),
    "an accepted slowdown": Story(
        0, {DOUBLE: SLOW, MANIFEST: accept("up_to.device_time = 1.1") + entry()}, reason="accepted"
    ),
    "a wrong result": Story(1, {DOUBLE: WRONG}, reason="operator_failed"),
    "wrong only at the perf size": Story(
        1, {DOUBLE: kernel("x * (2 if len(x) < 500 else 3)")}, says="wrong at this size"
    ),
    "other results where the reference skips": Story(
        3,
        {DOUBLE: kernel("x * (2 if len(x) < 500 else 3)")},
        {"mine/plain.py": PLAIN.replace("x * 2", "x * 2 if len(x) < 500 else __import__('pytest').skip('large')")},
        reason="unverified",
    ),
    "a new case that is right": Story(0, {MANIFEST: entry(perf="grid.n = [1000, 2000]")}, reason="new_case"),
    "a new perf case that is wrong": Story(
        1, {MANIFEST: entry(perf="grid.n = [1000, 2000]")}, {DOUBLE: kernel("x * (2 if len(x) < 1500 else 3)")}
    ),
    "memory from zero": Story(1, {DOUBLE: kernel(cost="cost(bytes=1 << 20)")}, says="peak memory 0 B → 1 MiB"),
    "memory from zero, accepted": Story(
        0, {DOUBLE: kernel(cost="cost(bytes=1 << 20)"), MANIFEST: accept("up_to.peak_memory = 0.1") + entry()}
    ),
    "a throttled base hides nothing": Story(
        3, {DOUBLE: SLOW}, {DOUBLE: kernel(cost="cost(200, throttled_by='heat')")}, "throttled by heat"
    ),
    "a throttled change is not blamed": Story(
        3, {DOUBLE: kernel(cost="cost(200, throttled_by='heat')")}, says="throttled by heat"
    ),
    "another ptxas is named": Story(
        1, {DOUBLE: kernel(cost="cost(200)", before="meter.ptxas = '13.0'")}, says="ptxas 12.8 → 13.0"
    ),
    "a lost trace is not the kernel's fault": Story(
        3,
        {
            DOUBLE: kernel(
                before="from kernelgate.harness.blame import Unmeasurable\nmeter.trouble = Unmeasurable('lost')"
            )
        },
        reason="machinery_failed",
    ),
    "what was not measured heads a pass": Story(
        0, {DOUBLE: kernel(before="meter.gaps = ['NVML is unread']")}, says="pass (NVML is unread;"
    ),
    "a shared failure": Story(
        0, {DOUBLE: kernel("3 * x")}, {DOUBLE: WRONG}, "pass (1 case failing at the base too;", "fails_at_base"
    ),
    "a shared failure under --strict": Story(
        1, {DOUBLE: kernel("3 * x")}, {DOUBLE: WRONG}, reason="fails_at_base", flags="--strict"
    ),
    "a shared failure that got slower": Story(
        1, {DOUBLE: kernel("3 * x", cost="cost(200)")}, {DOUBLE: WRONG}, "regressed"
    ),
    "a larger error": Story(1, {DOUBLE: kernel("x * 4")}, {DOUBLE: WRONG}, reason="worse_than_base"),
    "a smaller error": Story(0, {DOUBLE: kernel("x * 2.5")}, {DOUBLE: WRONG}, reason="fails_at_base"),
    "more wrong elements": Story(
        1, {DOUBLE: kernel(LAST_WRONG.format(9))}, {DOUBLE: kernel(LAST_WRONG.format(3))}, reason="worse_than_base"
    ),
    "another check fails too": Story(
        1, {DOUBLE: kernel("x.mul_(3).clone()")}, {DOUBLE: WRONG}, reason="worse_than_base"
    ),
    "a shared exception": Story(0, {DOUBLE: kernel("2 // 0")}, {DOUBLE: kernel("1 // 0")}, reason="fails_at_base"),
    "another exception": Story(1, {DOUBLE: kernel("[][0]")}, {DOUBLE: kernel("1 // 0")}, reason="worse_than_base"),
    "a failure becomes a syntax error": Story(1, {DOUBLE: "def double(x) return"}, {DOUBLE: WRONG}),
    "a mended kernel": Story(0, {DOUBLE: HARMLESS}, {DOUBLE: WRONG}, reason="broken_at_base"),
    "neither side imports": Story(
        3, {DOUBLE: "raise RuntimeError(2)"}, {DOUBLE: "raise RuntimeError(1)"}, reason="cannot_load"
    ),
    "only the base does not import": Story(
        3, {DOUBLE: HARMLESS}, {DOUBLE: "raise RuntimeError(1)"}, reason="base_unusable"
    ),
    "a library fails for every kernel": Story(
        3, {DOUBLE: kernel("torch.nn.Linear(1, 1).train(2)")}, {DOUBLE: kernel("torch.nn.Linear(1, 1).train(3)")}
    ),
    "the kernel is deleted": Story(1, {DOUBLE: "", "x.txt": ""}, says="the base has what the manifest names"),
    "its helper's module is deleted": Story(1, {"mine/helpers.py": None}, SHARING),
    "its package no longer imports": Story(
        1, {"mine/a.py": ""}, {"mine/a.py": "A = 1", "mine/__init__.py": "from . import double\nfrom .a import A"}
    ),
    "a misspelt manifest": Story(2, {MANIFEST: entry(kernel="mine.double:duoble")}, says="It broke off with"),
    "skipped only now": Story(3, {DOUBLE: kernel(cost="__import__('pytest').skip('later')")}, reason="newly_skipped"),
    "skipped on both sides": Story(0, {DOUBLE: HARMLESS}, TOO_BIG, "4 cases not judged", "cannot_run_here"),
    "skipped, and no longer imports": Story(1, {DOUBLE: "def double(x) return"}, TOO_BIG),
    "for another device, and imports": Story(
        0, {"mine/big.py": kernel("x * 2", name="big")}, GPU_ONLY, reason="cannot_run_here", ran="big"
    ),
    "for another device, and broken": Story(1, {"mine/big.py": "import torch\ntorch.absent"}, GPU_ONLY),
    "no manifest at the base": Story(
        1,
        {MANIFEST: entry(), "mine/plain.py": PLAIN, DOUBLE: SLOW},
        {MANIFEST: None, "mine/plain.py": None},
        "regressed",
    ),
    "no manifest, and an old failure": Story(
        0, {MANIFEST: entry()}, {MANIFEST: None, DOUBLE: WRONG}, reason="fails_at_base"
    ),
    "no manifest, and a new kernel": Story(
        0, {MANIFEST: entry(), DOUBLE: HARMLESS}, {MANIFEST: None, DOUBLE: None}, reason="new_case"
    ),
    "no manifest, and a new wrong kernel": Story(1, {MANIFEST: entry(), DOUBLE: WRONG}, {MANIFEST: None, DOUBLE: None}),
    "a broken manifest at the base": Story(
        3, {MANIFEST: entry(), DOUBLE: SLOW}, {MANIFEST: "[ops"}, reason="base_unusable"
    ),
    "a changed pin without a baseline": Story(
        3, {"requirements.txt": "triton==3.7"}, {"requirements.txt": "triton==3.6"}, reason="pins_changed"
    ),
    "a changed linter": Story(
        0, {"requirements.txt": "triton\nruff==2"}, {"requirements.txt": "triton\nruff==1"}, ran=""
    ),
    "a changed pin of the docs": Story(
        0, {"docs/requirements.txt": "numpy==2"}, {"docs/requirements.txt": "numpy==1"}, ran=""
    ),
}
SELECTION = {
    "a reference that runs out of memory is no reason to run its operator": Story(
        0,
        {DOUBLE: HARMLESS},
        OTHER
        | {
            "mine/hungry.py": "def double(x): raise MemoryError",
            MANIFEST: entry() + entry("other").replace("mine.plain:double", "mine.hungry:double"),
        },
        ran="double",
    ),
    "prose": Story(0, {"README.md": "Words", "docs/a.png": ""}, ran=""),
    "prose, with --all": Story(0, {"README.md": "Words"}, ran="double", flags="--all"),
    "prose that a kernel reads": Story(
        1,
        {"factor.md": "3"},
        {"factor.md": "2", DOUBLE: kernel("x * int(open('factor.md').read())")},
        "factor.md is read by it",
    ),
    "a data file": Story(0, {"mine/table.json": "[]"}, OTHER, "mine/table.json is not Python", ran="double other"),
    "a test file": Story(0, {"tests/test_a.py": "import os"}, ran=""),
    "one of two kernels": Story(
        0,
        {DOUBLE: HARMLESS},
        OTHER | {"mine/__init__.py": "import importlib\nfrom . import double, other"},
        ran="double",
    ),
    "one of two helpers in a file": Story(1, {"mine/helpers.py": HELPERS.format(3)}, SHARING, ran="double"),
    "one entry of a registry": Story(
        1, {"mine/fast.py": REGISTRY["mine/fast.py"].replace("x * 2", "x * 3")}, REGISTRY, ran="double"
    ),
    "a registration that goes": Story(
        1, {"mine/fast.py": REGISTRY["mine/fast.py"].replace("@register('a')\n", "")}, REGISTRY
    ),
    "a custom operator": Story(
        1,
        {"mine/ops.py": CUSTOM_OP.format(3)},
        OTHER
        | {
            "mine/ops.py": CUSTOM_OP.format(2),
            "mine/__init__.py": "from . import ops",
            DOUBLE: kernel("torch.ops.mine.twice(x)"),
        },
        ran="double",
    ),
    "a constant, passed on": Story(
        1,
        {"mine/a.py": "ONE = 2"},
        OTHER
        | {
            "mine/a.py": "ONE = 1",
            "mine/b.py": "from .a import *\nTWO = 2 * ONE",
            DOUBLE: kernel("x * b.TWO", before="from . import b"),
        },
        "mine/a.py",
        ran="double",
    ),
    "a constant, found by importlib": Story(
        1,
        {"mine/a.py": "TWO = 3"},
        {
            "mine/a.py": "TWO = 2",
            DOUBLE: kernel("x * importlib.import_module('mine.' + 'a').TWO", before="import importlib"),
        },
    ),
    "a function that runs on import": Story(
        1,
        {"mine/a.py": "def two(): return 3"},
        {"mine/a.py": "def two(): return 2", DOUBLE: kernel("x * TWO", before="from .a import two\nTWO = two()")},
    ),
    "a patch made on import": Story(
        1, {"mine/__init__.py": "from . import helpers\nhelpers.twice = lambda x: 3 * x"}, SHARING
    ),
    "a branch that only a check takes": Story(
        1,
        {"mine/a.py": "def slow(x): return x * 3"},
        {
            "mine/a.py": "def slow(x): return x * 2",
            DOUBLE: kernel(cost="if not x.is_contiguous():\n        from .a import slow\n        return slow(x)"),
        },
    ),
    "a cached helper that two share": Story(
        1,
        {"mine/a.py": "import functools\n@functools.cache\ndef two(): return 3"},
        OTHER
        | {"mine/a.py": "import functools\n@functools.cache\ndef two(): return 2"}
        | {f"mine/{op}.py": kernel("x * two()", name=op, before="from .a import two") for op in ("double", "other")},
        ran="double other",
    ),
    "a method of a base class": Story(
        1,
        {"mine/a.py": "class A:\n    def go(self, x): return x * 3"},
        {
            "mine/a.py": "class A:\n    def go(self, x): return x * 2",
            DOUBLE: kernel("B().go(x)", before="from .a import A\nclass B(A): pass"),
        },
    ),
    "a kernel that is exported anew": Story(
        1,
        {"mine/__init__.py": "from .bad import double"},
        {"mine/__init__.py": "from .double import double", "mine/bad.py": WRONG, MANIFEST: entry(kernel="mine:double")},
    ),
    "a call whose result is only assigned": Story(
        1,
        {"mine/__init__.py": "from . import a\nDONE = a.put(3)"},
        {
            "mine/__init__.py": "from . import a\nDONE = a.put(2)",
            "mine/a.py": "C = []\nput = C.append",
            DOUBLE: kernel("x * C[0]", before="from .a import C"),
        },
    ),
    **{
        f"a registry's entry that runs {how}": Story(
            1,
            {"mine/a.py": ENTRY.format(3)},
            OTHER
            | {"mine/a.py": ENTRY.format(2)}
            | {
                f"mine/{op}.py": kernel(f"x * {call}", name=op, before="from .a import *") for op in ("double", "other")
            },
            ran="double other",
        )
        for how, call in (
            ("once", "cached()"),
            ("in a thread", "Threads(1).submit(R[1]).result()"),
            ("compiled", "torch.compile(lambda y: y * R[1](), backend='eager')(torch.ones(()))"),
        )
    },
    "a new operator leaves the others alone": Story(
        0, OTHER | {"mine/__init__.py": "from .other import other"}, ran="other"
    ),
}
WEAKENING = {
    "a case dropped": Story(1, {MANIFEST: entry(perf=None)}, reason="weakened"),
    "a case dropped, and accepted": Story(
        0, {MANIFEST: accept("weakens = 'cases'") + entry(perf=None)}, reason="dropped"
    ),
    "a threshold raised": Story(1, {MANIFEST: entry(more="thresholds.device_time = 9")}, reason="weakened"),
    "loosened at the perf size": Story(
        1,
        {MANIFEST: entry(more="loosen = { factor = 1e5, reason = 'R', where.n = 1000 }", correctness="grid.n = 100")},
        reason="weakened",
    ),
    "a wider range": Story(
        0,
        {MANIFEST: entry(correctness="grid.n = { min = 1, max = 900, count = 5 }")},
        {MANIFEST: entry(correctness="grid.n = { min = 1, max = 300, count = 5 }")},
    ),
    "a further axis": Story(
        0,
        {
            MANIFEST: entry(correctness="grid = { n = 100, k = [1, 2] }"),
            "mine/plain.py": PLAIN.replace("device):", "device, k=1):").replace("randn(n", "randn(k * n"),
        },
    ),
    "a narrower range": Story(
        1,
        {MANIFEST: entry(correctness="grid.n = { min = 1, max = 90, count = 3 }")},
        {MANIFEST: entry(correctness="grid.n = { min = 1, max = 300, count = 3 }")},
    ),
    "other inputs": Story(1, {"mine/plain.py": PLAIN.replace("randn", "zeros")}, says="given different inputs (x)"),
    "a tidied maker": Story(0, {"mine/plain.py": PLAIN.replace("(n, device=", "([n], device=")}),
    "an empty buffer": Story(
        0,
        {"mine/plain.py": OUT_BUFFER.format("empty")},
        {
            "mine/plain.py": OUT_BUFFER.format("zeros"),
            DOUBLE: "import torch\ndef double(x, out): torch.add(x, x, out=out)",
            MANIFEST: entry(more="mutates = 'out'"),
        },
    ),
    "the reference goes wrong too": Story(
        1,
        {DOUBLE: WRONG, "mine/plain.py": PLAIN.replace("x * 2", "x * 3")},
        says="not accepted by the base's reference",
    ),
    "both change, and it is accepted": Story(
        0,
        {
            DOUBLE: WRONG,
            "mine/plain.py": PLAIN.replace("x * 2", "x * 3"),
            MANIFEST: accept("weakens = 'checks'") + entry(),
        },
    ),
    "both go wrong at the perf size": Story(
        1,
        {
            DOUBLE: kernel("x * (2 + (len(x) > 500))"),
            "mine/plain.py": PLAIN.replace("x * 2", "x * (2 + (len(x) > 500))"),
        },
        reason="weakened",
    ),
    "the reference goes wrong, and tracing is spoilt": Story(
        1,
        {
            DOUBLE: WRONG,
            "mine/plain.py": PLAIN.replace("x * 2", "x * 3"),
            MANIFEST: entry(more="work = 'absent:f'", perf=None),
        },
        {MANIFEST: entry(perf=None)},
        reason="weakened",
    ),
    "a tidied reference": Story(
        0, {"mine/plain.py": PLAIN.replace("x * 2", "x + x")}, says="may have changed, with mine/plain.py"
    ),
    "a laxer comparer": Story(
        1, {DOUBLE: kernel("x * 2.05"), "mine/judge.py": COMPARER.format(0.1)}, WITH_COMPARER, reason="weakened"
    ),
    "a renamed axis": Story(0, RENAMED_AXIS, says="The axis n of double is renamed to size"),
    "a renamed axis and a slowdown": Story(1, RENAMED_AXIS | {DOUBLE: SLOW}, says="regressed"),
    "a new axis and a slowdown": Story(
        1,
        {
            DOUBLE: SLOW,
            "mine/plain.py": PLAIN.replace("device):", "device, k=1):"),
            MANIFEST: accept("weakens = 'cases'") + entry(perf="grid = { n = 1000, k = 1 }"),
        },
        says="regressed",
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
    ),
    "an own check fails": Story(1, {DOUBLE: STRIDED}, WITH_CHECK, "fails the project's check dense"),
    "an own check is removed": Story(1, {MANIFEST: entry(perf=None)}, WITH_CHECK, "no longer given the check dense"),
    "a sampler and its reference are reworded": Story(
        0, {DOUBLE: kernel(TOSS.format(">= 0.5")), "mine/coin.py": COIN.format("0.50 + 0")}, SAMPLER
    ),
    "a sampler and its reference are biased together": Story(
        1, {DOUBLE: kernel(TOSS.format("> 0.7")), "mine/coin.py": COIN.format(0.3)}, SAMPLER, "wrong distribution"
    ),
    "an own check is waived": Story(
        1,
        {MANIFEST: WITH_CHECK[MANIFEST].replace("[[ops", "waive = { check = 'dense', reason = 'R' }\n[[ops")},
        WITH_CHECK,
        "waived for dense",
    ),
    "an own check is gutted": Story(
        1,
        {DOUBLE: STRIDED, "mine/own.py": OWN_CHECK.format(" or True")},
        WITH_CHECK,
        "base's version of the check dense",
    ),
}


STORIES = VERDICTS | SELECTION | WEAKENING


@pytest.mark.parametrize("name", STORIES)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, STORIES[name])
