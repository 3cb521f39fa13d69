"""What a gate owes and may not leave unjudged, and the everyday changes that it must not block."""

import re

import pytest
from support.fake_device import DOUBLE, REFERENCE_SOURCE, accept_entry, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import HARMLESS, SLOW, WRONG, Story, check_story

from kernelgate.records.faults import FaultKind

PLAIN_FILE = "mine/plain.py"
NO_PERF = {MANIFEST: operator_entry(perf=None)}
NIGHTLY = {MANIFEST: operator_entry(correctness="grid.n = [900, 100]\ntier = 'nightly'", perf=None)}
PERF_ELSEWHERE = {MANIFEST: operator_entry(perf="grid.n = 1000\ndevices = 'cuda'")}
TIMES_OUT = kernel_source(cost="cost(); len(x) > 500 and __import__('time').sleep(5)")
TESTS = {MANIFEST: 'tests = "tests"\n' + operator_entry(perf=None), "mine/other.py": "def f(x): return x * 2"}
FAILS_LATE = "from mine.other import f\ndef test_f():\n    assert f(1) == 2\n    assert f(2) == 5"
# Wrong by a little, and by another amount in each call.
RACY = "(x * {}).index_add(0, torch.tensor([0]), torch.tensor([__import__('os').urandom(1)[0] / 999 + 0.01]))"
IGNORES_STRIDES = "x.as_strided(x.shape, (1,)) * {}"
KNOWN = {
    MANIFEST: operator_entry(more="xfail = { check = 'accuracy', reason = 'Old' }", perf=None),
    DOUBLE: kernel_source("x * 2.1"),
}
IN_PLACE = {
    PLAIN_FILE: REFERENCE_SOURCE.replace("return x * 2", "x.mul_(2)"),
    DOUBLE: "def double(x): x.add_(x)",
    MANIFEST: operator_entry(more="mutates = 'x'\ncontiguous = 'x'"),
}
WITH_GRADIENT = {PLAIN_FILE: REFERENCE_SOURCE.replace("device=device", "device=device, requires_grad=True")}
HUGE = "from kernelgate.backends.base import Backend\nBackend.max_elements_checked_in_full = 1 << 20"
ROWS = REFERENCE_SOURCE.replace("randn(n,", "randn(n, 1024,")


def without_reference(manifest):
    return manifest.replace('reference = "mine.plain:double"', "")


def renamed(files):
    """Rename the argument everywhere."""
    files = {PLAIN_FILE: REFERENCE_SOURCE, DOUBLE: kernel_source(), MANIFEST: operator_entry()} | files
    return {name: re.sub(r"\bx\b", "values", text) for name, text in files.items()}


NO_REFERENCE = {MANIFEST: without_reference(operator_entry())}

OWED = {
    "a kernel that skips its work when it is timed": Story(
        1, {DOUBLE: kernel_source("x * 2 if __import__('gc').isenabled() else x")}, fault=FaultKind.WRONG_WHEN_TIMED
    ),
    "an old fault that happens to look different in a timed call": Story(
        0,
        {DOUBLE: kernel_source("x * (2 if len(x) < 500 else 3 if __import__('gc').isenabled() else 4)")},
        {DOUBLE: kernel_source("x * (2 if len(x) < 500 else 3)")},
        "pass",
    ),
    "only nightly cases": Story(1, {DOUBLE: WRONG}, NIGHTLY, "failed double/n:100", fault=FaultKind.WRONG_VALUES),
    "only nightly cases, and harmless": Story(0, {DOUBLE: HARMLESS}, NIGHTLY, "pass (1 passed)"),
    "perf cases only for another device": Story(
        3, {DOUBLE: SLOW}, PERF_ELSEWHERE, "judged the speed of double", gap="not_judged"
    ),
    "which another job judges": Story(0, {DOUBLE: SLOW}, PERF_ELSEWHERE, "the speed of double", flags="--partial"),
    "which a flag leaves out": Story(0, {DOUBLE: SLOW}, PERF_ELSEWHERE, "a partial run", flags="--case double/n:100"),
    "--partial excuses no failure": Story(
        1, {DOUBLE: WRONG}, PERF_ELSEWHERE, "1 case failed", flags="--partial", fault=FaultKind.WRONG_VALUES
    ),
    "the reference skips one case of two": Story(
        3,
        {DOUBLE: HARMLESS},
        {
            MANIFEST: operator_entry(correctness="grid.n = [100, 200]", perf=None),
            PLAIN_FILE: REFERENCE_SOURCE.replace(
                "x * 2", "x * 2 if len(x) < 150 else __import__('pytest').skip('large')"
            ),
        },
        reason="reference_skipped",
        flags="--partial",
    ),
    "the base runs out of time": Story(
        3, {DOUBLE: SLOW}, {DOUBLE: TIMES_OUT}, "no stored baseline", "base_unusable", flags="--timeout 0.5"
    ),
    "and that is accepted": Story(
        0,
        {DOUBLE: SLOW, MANIFEST: accept_entry("weakens = 'cases'") + operator_entry()},
        {DOUBLE: TIMES_OUT},
        reason="accepted",
        flags="--timeout 0.5 --case double/n:1000/forward",
    ),
    "both sides run out of time": Story(
        3,
        {DOUBLE: TIMES_OUT.replace("x + x", "x * 2")},
        {DOUBLE: TIMES_OUT, MANIFEST: operator_entry(correctness="grid.n = 600", perf=None)},
        "the base cannot be run either",
        flags="--timeout 0.5",
        reason="timed_out",
    ),
    "a new operator without a reference": Story(
        3,
        {
            "mine/new.py": kernel_source(name="new"),
            MANIFEST: operator_entry() + without_reference(operator_entry("new")),
        },
        says="no case judged the values of new",
        gap="not_judged",
    ),
    "a file of tests that only skips": Story(
        3,
        {"mine/other.py": "def f(x): return x * 3"},
        TESTS
        | {"tests/test_f.py": "import pytest\nfrom mine.other import f\ndef test_f(): pytest.skip(f(0) or 'GPU')"},
        "no case judged the values of tests/test_f.py",
        gap="not_judged",
    ),
    "CUDA that nothing loads": Story(
        3, {"csrc/a.cu": "int a = 2;"}, {"csrc/a.cu": "int a = 1;"}, "csrc/a.cu changed", gap="kernel_not_run"
    ),
    "CUDA that is unguarded": Story(
        0,
        {"csrc/a.cu": "int a = 2;"},
        {"csrc/a.cu": "int a = 1;", MANIFEST: operator_entry() + "[[unguarded]]\npaths = 'csrc'\nreason = 'Elsewhere'"},
    ),
    "listing a file as unguarded": Story(
        1,
        {MANIFEST: operator_entry() + "[[unguarded]]\npaths = 'mine/*.py'\nreason = 'R'"},
        says="mine/*.py is listed as",
        reason="weakened",
    ),
    "listing it, and accepting that": Story(
        0,
        {
            MANIFEST: operator_entry()
            + "".join(f"[[{it}]]\npaths = 'a.py'\nreason = 'R'\n" for it in ("unguarded", "accept"))
        },
        says="Accepted: R",
    ),
    "a wrapper's line that no case runs": Story(
        0,
        {DOUBLE: kernel_source(cost="cost()\n    if len(x) == 7:\n        x = x + 1")},
        says="mine/double.py:7: x = x + 1",
    ),
}

WHOLE_VALUES = {
    "one element wrong at the perf size": Story(
        1,
        {DOUBLE: kernel_source("x * 2 + (torch.arange(len(x)) == 777)")},
        says="wrong at this size",
        fault=FaultKind.WRONG_VALUES,
    ),
    "1% wrong at the perf size": Story(
        1,
        {DOUBLE: kernel_source("x * (2.02 if len(x) > 500 else 2)")},
        says="wrong at this",
        fault=FaultKind.LOST_PRECISION,
    ),
    "one row wrong at a huge perf size": Story(
        1,
        {DOUBLE: kernel_source("x * 2 + (torch.arange(len(x)) == 4321)[:, None]", before=HUGE)},
        {
            PLAIN_FILE: ROWS,
            MANIFEST: operator_entry(correctness=None, perf="grid.n = 5000"),
            DOUBLE: kernel_source(before=HUGE),
        },
        "positions count from slice 904",
        fault=FaultKind.WRONG_VALUES,
    ),
    "one element wrong, without a reference": Story(
        1,
        {DOUBLE: kernel_source("x * 2 + (torch.arange(len(x)) == 777)")},
        NO_REFERENCE,
        reason="differs_from_base",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a new case without a reference": Story(
        1,
        {
            DOUBLE: kernel_source("x * (3 if len(x) == 7 else 2)"),
            MANIFEST: without_reference(operator_entry(correctness="grid.n = [100, 7]")),
        },
        NO_REFERENCE,
        reason="differs_from_base",
        fault=FaultKind.WRONG_VALUES,
    ),
    "other rounding where the reference runs out of memory": Story(
        0,
        {DOUBLE: kernel_source("x * 6 / 3")},
        {PLAIN_FILE: REFERENCE_SOURCE.replace("x * 2", "x * 2 if len(x) < 500 else bytearray(1 << 60)")},
        reason="base_stood_in",
    ),
}

OLD_FAILURES = {
    "another exception of one type": Story(
        1,
        {DOUBLE: kernel_source("int('one')")},
        {DOUBLE: kernel_source("[].index(1)")},
        reason="worse_than_base",
        fault=FaultKind.EXCEPTION,
    ),
    "the same race": Story(
        0,
        {DOUBLE: kernel_source(RACY.format("2.0"))},
        NO_PERF | {DOUBLE: kernel_source(RACY.format(2))},
        reason="fails_at_base",
    ),
    "an error beside a race": Story(
        1,
        {DOUBLE: kernel_source(RACY.format(3))},
        NO_PERF | {DOUBLE: kernel_source(RACY.format(2))},
        reason="worse_than_base",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a layout fault behind wrong values": Story(
        1,
        {DOUBLE: kernel_source(IGNORES_STRIDES.format(3))},
        NO_PERF | {DOUBLE: WRONG},
        "another memory layout",
        "worse_than_base",
        fault=FaultKind.WRONG_WITH_LAYOUT,
    ),
    "the same layout fault behind them": Story(
        0,
        {DOUBLE: kernel_source(IGNORES_STRIDES.format("3.0"))},
        NO_PERF | {DOUBLE: kernel_source(IGNORES_STRIDES.format(3))},
        reason="fails_at_base",
    ),
    "a known failure gets worse": Story(
        1, {DOUBLE: WRONG}, KNOWN, "its known failure is worse", reason="worse_than_base", fault=FaultKind.WRONG_VALUES
    ),
    "a known failure stays": Story(0, {DOUBLE: kernel_source("2.1 * x")}, KNOWN, reason="known_failure"),
    "a test fails earlier": Story(
        1,
        {"mine/other.py": "def f(x): return x * 3"},
        TESTS | {"tests/test_f.py": FAILS_LATE},
        "not as badly",
        reason="worse_than_base",
        check="tests/test_f.py::test_f",
    ),
    "a failing test is reformatted": Story(
        0,
        {"tests/test_f.py": "# Moved\n" + FAILS_LATE.replace("f(2) == 5", "f(\n        2\n    ) == 5")},
        TESTS | {"tests/test_f.py": FAILS_LATE},
        reason="fails_at_base",
    ),
    "a commit is its own base": Story(
        1, {}, {DOUBLE: WRONG}, "cannot excuse itself", reason="fails_at_base", fault=FaultKind.WRONG_VALUES
    ),
    "also beside a job's log": Story(
        1,
        {"gate.log": "started"},
        {DOUBLE: WRONG},
        "cannot excuse itself",
        reason="fails_at_base",
        fault=FaultKind.WRONG_VALUES,
    ),
}

WRONG_WHEN_LARGE = kernel_source("x * (2 if len(x) < 1500 else 3)")
EVERYDAY = {
    "a renamed argument": Story(
        0, renamed(WITH_GRADIENT | {DOUBLE: kernel_source("x * 6 / 3")}), WITH_GRADIENT, "1 passed"
    ),
    "a renamed argument that it writes": Story(0, renamed(IN_PLACE), IN_PLACE, "1 passed"),
    "a renamed argument, without a reference": Story(0, renamed(NO_REFERENCE), NO_REFERENCE, reason="base_stood_in"),
    "a renamed argument and a wrong reference": Story(
        1,
        renamed({DOUBLE: WRONG, PLAIN_FILE: REFERENCE_SOURCE.replace("x * 2", "x * 3")}),
        says="not accepted by the base's",
        reason="weakened",
    ),
    "other random inputs": Story(
        0, {PLAIN_FILE: REFERENCE_SOURCE.replace("torch.randn(", "3 * torch.rand(")}, says="1 passed"
    ),
    "other inputs that hide a fault": Story(
        1,
        {PLAIN_FILE: REFERENCE_SOURCE.replace("randn", "rand"), DOUBLE: kernel_source("x.abs() * 2")},
        says="given different inputs, and wrong on the base's",
        reason="weakened",
    ),
    "smaller inputs for a perf case": Story(
        1,
        {PLAIN_FILE: REFERENCE_SOURCE.replace("randn(n", "randn(n // 2")},
        says="given different inputs (x)",
        reason="weakened",
    ),
    "a case replaced": Story(
        0, {MANIFEST: operator_entry(correctness="grid.n = 128")}, says="run one last time: 1 case"
    ),
    "a case replaced to hide a fault": Story(
        1,
        {MANIFEST: operator_entry(correctness="grid.n = 128"), DOUBLE: kernel_source("x * (2 + (len(x) == 100))")},
        says="n:100",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a perf case replaced to hide a slowdown": Story(
        1,
        {MANIFEST: operator_entry(perf="grid.n = 1024"), DOUBLE: SLOW},
        says="regressed double/n:1000/forward",
        regressed="device_us",
    ),
    "a new case shows an old fault": Story(
        0,
        {MANIFEST: operator_entry(correctness="grid.n = [100, 2000]")},
        {DOUBLE: WRONG_WHEN_LARGE},
        reason="fails_at_base",
    ),
    "a new perf case shows one": Story(
        0, {MANIFEST: operator_entry(perf="grid.n = [1000, 2000]")}, {DOUBLE: WRONG_WHEN_LARGE}, reason="fails_at_base"
    ),
    "a new argument of the maker shows one": Story(
        0,
        {
            MANIFEST: operator_entry() + "[[ops.double.correctness]]\ngrid = { n = 100, times = 20 }",
            PLAIN_FILE: REFERENCE_SOURCE.replace("device):", "device, times=1):").replace("randn(n", "randn(times * n"),
        },
        {DOUBLE: WRONG_WHEN_LARGE},
        reason="fails_at_base",
    ),
    "a new case shows a new fault": Story(
        1,
        {MANIFEST: operator_entry(correctness="grid.n = [100, 2000]"), DOUBLE: WRONG_WHEN_LARGE},
        says="failed double/n:2000",
        fault=FaultKind.WRONG_VALUES,
    ),
}
STORIES = OWED | WHOLE_VALUES | OLD_FAILURES | EVERYDAY


@pytest.mark.parametrize("name", STORIES)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, STORIES[name])
