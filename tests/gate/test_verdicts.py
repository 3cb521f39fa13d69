"""The verdict that the gate gives to each kind of change, on the fake device."""

import pytest
from support.fake_device import DOUBLE, REFERENCE_SOURCE, accept_entry, kernel_source, operator_entry
from support.projects import MANIFEST
from support.stories import HARMLESS, SHARING, SLOW, WRONG, Story, check_story

from kernelgate.records.faults import FaultKind

LAST_WRONG = "torch.cat([x[:-{0}] * 2, x[-{0}:] * 3])"
LAST_NAN = "torch.cat([({})[:-1], x[-1:] * torch.nan])"
GPU_ONLY = {
    "mine/big.py": kernel_source(name="big"),
    MANIFEST: operator_entry() + operator_entry("big", correctness="grid.n = 9\ndevices = 'cuda'", perf=None),
}
TOO_BIG = {MANIFEST: operator_entry(more="requires.memory_gb = 40")}

VERDICTS = {
    "a harmless edit": Story(0, {DOUBLE: HARMLESS}, says="double ran: mine/double.py changes code that it uses"),
    "a slowdown": Story(
        1,
        {DOUBLE: SLOW},
        says="scale: 100 µs → 200 µs (with grid [8, 1, 1], registers 24, shared memory 512)",
        regressed="device_us",
    ),
    "an accepted slowdown": Story(
        0, {DOUBLE: SLOW, MANIFEST: accept_entry("up_to.device_time = 1.1") + operator_entry()}, reason="accepted"
    ),
    "a wrong result": Story(1, {DOUBLE: WRONG}, reason="operator_failed", fault=FaultKind.WRONG_VALUES),
    "wrong only at the perf size": Story(
        1,
        {DOUBLE: kernel_source("x * (2 if len(x) < 500 else 3)")},
        says="wrong at this size",
        fault=FaultKind.WRONG_VALUES,
    ),
    "other results where the reference skips": Story(
        3,
        {DOUBLE: kernel_source("x * (2 if len(x) < 500 else 3)")},
        {
            "mine/plain.py": REFERENCE_SOURCE.replace(
                "x * 2", "x * 2 if len(x) < 500 else __import__('pytest').skip('large')"
            )
        },
        reason="unverified",
    ),
    "a new case that is right": Story(0, {MANIFEST: operator_entry(perf="grid.n = [1000, 2000]")}, reason="new_case"),
    "a new perf case at which the change is wrong": Story(
        1,
        {
            MANIFEST: operator_entry(perf="grid.n = [1000, 2000]"),
            DOUBLE: kernel_source("x * (2 if len(x) < 1500 else 3)"),
        },
        says="wrong at this size",
        fault=FaultKind.WRONG_VALUES,
    ),
    "memory from zero": Story(
        1, {DOUBLE: kernel_source(cost="cost(bytes=1 << 20)")}, says="peak memory 0 B → 1 MiB", regressed="peak_bytes"
    ),
    "memory from zero, accepted": Story(
        0,
        {
            DOUBLE: kernel_source(cost="cost(bytes=1 << 20)"),
            MANIFEST: accept_entry("up_to.peak_memory = 0.1") + operator_entry(),
        },
    ),
    "a throttled base hides nothing": Story(
        3,
        {DOUBLE: SLOW},
        {DOUBLE: kernel_source(cost="cost(200, throttled_by='heat')")},
        "throttled by heat",
        undecided="device_us",
    ),
    "a throttled change is not blamed": Story(
        3,
        {DOUBLE: kernel_source(cost="cost(200, throttled_by='heat')")},
        says="throttled by heat",
        undecided="device_us",
    ),
    "another ptxas is named": Story(
        1,
        {DOUBLE: kernel_source(cost="cost(200)", before="meter.ptxas = '13.0'")},
        says="ptxas 12.8 → 13.0",
        regressed="device_us",
    ),
    "a lost trace is not the kernel's fault": Story(
        3,
        {
            DOUBLE: kernel_source(
                before="from kernelgate.harness.blame import Unmeasurable\nmeter.trouble = Unmeasurable('lost')"
            )
        },
        reason="machinery_failed",
    ),
    "what decides nothing heads a pass": Story(
        0,
        {DOUBLE: kernel_source(before="meter.gaps = [('NVML is unread', 'unmonitored')]")},
        says="pass (NVML is unread;",
    ),
    "what gates was not measured": Story(
        3,
        {DOUBLE: kernel_source(before="meter.gaps = [('no syncs', 'unmeasured')]")},
        says="undecided (no syncs",
        gap="unmeasured",
    ),
    "a shared failure": Story(
        0, {DOUBLE: kernel_source("3 * x")}, {DOUBLE: WRONG}, "pass (1 case failing at the base too;", "fails_at_base"
    ),
    "a shared failure under --strict": Story(
        1,
        {DOUBLE: kernel_source("3 * x")},
        {DOUBLE: WRONG},
        reason="fails_at_base",
        flags="--strict",
        fault=FaultKind.WRONG_VALUES,
    ),
    "a shared failure that got slower": Story(
        1, {DOUBLE: kernel_source("3 * x", cost="cost(200)")}, {DOUBLE: WRONG}, "regressed", regressed="device_us"
    ),
    "a larger error": Story(
        1, {DOUBLE: kernel_source("x * 4")}, {DOUBLE: WRONG}, reason="worse_than_base", fault=FaultKind.WRONG_VALUES
    ),
    "a smaller error": Story(0, {DOUBLE: kernel_source("x * 2.5")}, {DOUBLE: WRONG}, reason="fails_at_base"),
    "other rounding beside an old NaN": Story(
        0,
        {DOUBLE: kernel_source(LAST_NAN.format("x / 3 * 6"))},
        {DOUBLE: kernel_source(LAST_NAN.format("x * 2"))},
        reason="fails_at_base",
    ),
    "a small bias beside an old NaN": Story(
        1,
        {DOUBLE: kernel_source(LAST_NAN.format("x * 2 + 1.5e-5"))},
        {DOUBLE: kernel_source(LAST_NAN.format("x * 2"))},
        reason="worse_than_base",
    ),
    "more wrong elements": Story(
        1,
        {DOUBLE: kernel_source(LAST_WRONG.format(9))},
        {DOUBLE: kernel_source(LAST_WRONG.format(3))},
        reason="worse_than_base",
        fault=FaultKind.WRONG_VALUES,
    ),
    "another check fails too": Story(
        1,
        {DOUBLE: kernel_source("x.mul_(3).clone()")},
        {DOUBLE: WRONG},
        reason="worse_than_base",
        fault=FaultKind.INPUT_CHANGED,
    ),
    "a shared exception": Story(
        0, {DOUBLE: kernel_source("2 // 0")}, {DOUBLE: kernel_source("1 // 0")}, reason="fails_at_base"
    ),
    "another exception": Story(
        1,
        {DOUBLE: kernel_source("[][0]")},
        {DOUBLE: kernel_source("1 // 0")},
        reason="worse_than_base",
        fault=FaultKind.EXCEPTION,
    ),
    "a failure becomes a syntax error": Story(
        1, {DOUBLE: "def double(x) return"}, {DOUBLE: WRONG}, reason="worse_than_base", fault=FaultKind.EXCEPTION
    ),
    "a mended kernel": Story(0, {DOUBLE: HARMLESS}, {DOUBLE: WRONG}, reason="broken_at_base"),
    "neither side imports": Story(
        3, {DOUBLE: "raise RuntimeError(2)"}, {DOUBLE: "raise RuntimeError(1)"}, reason="cannot_load"
    ),
    "only the base does not import": Story(
        3, {DOUBLE: HARMLESS}, {DOUBLE: "raise RuntimeError(1)"}, reason="base_unusable"
    ),
    "a fault that the base may have too, since it does not import": Story(
        1, {DOUBLE: WRONG}, {DOUBLE: "raise RuntimeError(1)"}, "wrong values · 1 case in double", "base_unusable"
    ),
    "a library fails for every kernel": Story(
        3,
        {DOUBLE: kernel_source("torch.nn.Linear(1, 1).train(2)")},
        {DOUBLE: kernel_source("torch.nn.Linear(1, 1).train(3)")},
        reason="raised_outside",
    ),
    "the kernel is deleted": Story(
        1, {DOUBLE: "", "x.txt": ""}, says="the base has what the manifest names", reason="cannot_load"
    ),
    "its helper's module is deleted": Story(
        1, {"mine/helpers.py": None}, SHARING, reason="cannot_load", fault=FaultKind.EXCEPTION
    ),
    "its package no longer imports": Story(
        1,
        {"mine/a.py": ""},
        {"mine/a.py": "A = 1", "mine/__init__.py": "from . import double\nfrom .a import A"},
        reason="cannot_load",
        fault=FaultKind.EXCEPTION,
    ),
    "a misspelt manifest": Story(
        2,
        {MANIFEST: operator_entry(kernel="mine.double:duoble")},
        says="It broke off with",
        error="Did you mean 'double'?",
    ),
    "skipped only now": Story(
        3, {DOUBLE: kernel_source(cost="__import__('pytest').skip('later')")}, reason="newly_skipped"
    ),
    "skipped on both sides": Story(
        3, {DOUBLE: HARMLESS}, TOO_BIG, "no case judged the values of double", gap="not_judged"
    ),
    "skipped on both sides, with --partial": Story(
        0, {DOUBLE: HARMLESS}, TOO_BIG, "4 cases not judged", "cannot_run_here", flags="--partial"
    ),
    "skipped, and no longer imports": Story(
        1, {DOUBLE: "def double(x) return"}, TOO_BIG, reason="cannot_load", fault=FaultKind.EXCEPTION
    ),
    "for another device, and imports": Story(
        3,
        {"mine/big.py": kernel_source("x * 2", name="big")},
        GPU_ONLY,
        "the values of big",
        "cannot_run_here",
        ran="big",
        gap="not_judged",
    ),
    "for another device, and broken": Story(
        1, {"mine/big.py": "import torch\ntorch.absent"}, GPU_ONLY, reason="cannot_load"
    ),
    "no manifest at the base": Story(
        1,
        {MANIFEST: operator_entry(), "mine/plain.py": REFERENCE_SOURCE, DOUBLE: SLOW},
        {MANIFEST: None, "mine/plain.py": None},
        "regressed",
        regressed="device_us",
    ),
    "no manifest, and an old failure": Story(
        0, {MANIFEST: operator_entry()}, {MANIFEST: None, DOUBLE: WRONG}, reason="fails_at_base"
    ),
    "no manifest, and a new kernel": Story(
        0, {MANIFEST: operator_entry(), DOUBLE: HARMLESS}, {MANIFEST: None, DOUBLE: None}, reason="new_case"
    ),
    "no manifest, and a new wrong kernel": Story(
        1, {MANIFEST: operator_entry(), DOUBLE: WRONG}, {MANIFEST: None, DOUBLE: None}, fault=FaultKind.WRONG_VALUES
    ),
    "a broken manifest at the base": Story(
        3, {MANIFEST: operator_entry(), DOUBLE: SLOW}, {MANIFEST: "[ops"}, reason="base_unusable"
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


@pytest.mark.parametrize("name", VERDICTS)
def test_the_gate_on(tmp_path, name):
    check_story(tmp_path, VERDICTS[name])
