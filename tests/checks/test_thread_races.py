"""Races between the threads of one program. tests/corpus has one of each kind; these tests are of the rule's edges."""

import itertools
import random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from support.projects import SampleProject

from kernelgate.backends.triton.interpreter.conflicts import find_conflicts
from kernelgate.backends.triton.threads import AccessKind, CompiledAccess, CompiledThreads, Site, ThreadMap
from kernelgate.judging.faults import is_no_worse
from kernelgate.records.result import Result

# One kernel holds every idiom, each on a tensor of its own, since each kernel that is compiled costs seconds.
IDIOMS = """
import torch, triton, triton.language as tl

@triton.jit
def _load(pointers):
    return tl.load(
        pointers,
    )

@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 4)], key=[])
@triton.jit
def _idioms(x_ptr, y, shifted, carried, counted, summed, same_thread, masked, spare_copies, dumped, same_warp, steps):
    at, few = tl.arange(0, 128), tl.arange(0, 16)
    x = tl.load(x_ptr + at)

    tl.store(shifted + few, tl.load(x_ptr + few))  # shifted: first
    tl.store(y + few, _load(shifted + few + 1))

    for step in range(steps):
        carry = tl.load(carried + step * 128 + 127)  # carried: second
        tl.store(carried + (step + 1) * 128 + at, x + carry)  # carried: first

    tl.store(counted + at, 1.0)  # counted: first
    tl.atomic_add(counted + 127 - at, x, sem="relaxed")  # counted: second

    tl.store(same_thread + at, x)
    tl.store(y + 128, tl.load(same_thread))

    tl.store(masked + at, x)
    tl.store(y + 256 + at, tl.where(x > 100, tl.load(masked + 127 - at), x))

    tl.store(spare_copies + few, tl.load(x_ptr + few))
    tl.store(y + 384 + few[None, :], tl.load(spare_copies + few[None, :]))

    tl.store(dumped + at, x)
    tl.store(dumped + 127 - at, x)

    tl.store(same_warp + at, tl.load(same_warp + (at ^ 1)) + x)

    tl.store(summed + at, x)
    total = tl.sum(x)
    tl.store(y + 512 + at, tl.load(summed + 127 - at) + total)

def idioms(x):
    y, carried, counted = x.new_zeros(640), x.new_zeros(512), x.new_zeros(128)
    others = [x.new_zeros(128) for _ in range(6)]
    _idioms[(1,)](x.contiguous(), y, x.new_zeros(32), carried, counted, *others, 3)
    return y, carried, counted

@triton.jit
def _reverse(x_ptr, y_ptr, scratch_ptr, TAG: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(scratch_ptr + at, tl.load(x_ptr + at))
    tl.store(y_ptr + at, tl.load(scratch_ptr + 127 - at))

def reverse(x, num_warps, tag=None):
    y = x.new_empty(128)
    _reverse[(1,)](x.contiguous(), y, x.new_zeros(128), tag, num_warps=num_warps)
    return y

def one_warp(x):
    return reverse(x, 1)

def not_compiled(x):
    return reverse(x, 4, tag=lambda: "this cannot be pickled")

def inputs(n, device):
    return {"x": torch.randn(n, device=device)}
"""


def manifest(*names):
    table = '[ops.{0}]\nkernel = "idioms:{0}"\ninputs = "idioms:inputs"\ncorrectness = [{{ grid = {{ n = 128 }} }}]\n'
    return "".join(map(table.format, names))


def site_of(words):
    [number] = [number for number, line in enumerate(IDIOMS.lstrip().splitlines(), 1) if words in line]
    return f"idioms.py:{number} "


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("races"), manifest("idioms", "one_warp", "not_compiled"))
    project.write("idioms.py", IDIOMS.lstrip())
    checks = ["--check", "repeatability", "--check", "memory"]
    return project.kernelgate("correctness", "--workers", "0", "--target", "none", *checks)


def findings_of(finished, op, check="repeatability"):
    return [finding for finding in finished.result(op)["findings"] if finding["check"] == check]


def test_only_the_idioms_that_race_are_reported(finished):
    assert finished.code == 1
    assert {name for finding in findings_of(finished, "idioms") for name in finding["severity"]} == {
        "_idioms: store and load of shifted",
        "_idioms: store and load of carried",
        "_idioms: store and atomic operation of counted",
    }


@pytest.mark.parametrize(
    "tensor, second",
    [("shifted", "return tl.load("), ("carried", "carried: second"), ("counted", "counted: second")],
)
def test_a_race_is_reported_with_both_lines_the_tensor_and_a_remedy(finished, tensor, second):
    [message] = [each["message"] for each in findings_of(finished, "idioms") if f"of {tensor} " in each["message"]]
    assert message.startswith("race within a program: in _idioms")
    assert message.index(site_of(f"{tensor}: first")) < message.index(site_of(second))
    assert "num_warps=4" in message and "tl.debug_barrier()" in message


def test_the_race_holds_no_other_check_back(finished):
    assert [finding["verdict"] for finding in findings_of(finished, "idioms", "memory")] == ["passed"]


def test_a_gate_tells_a_new_race_from_those_that_the_base_has(finished):
    head = msgspec.convert(finished.result("idioms"), Result)
    findings = [finding for finding in head.findings if "_idioms: store and load of carried" not in finding.severity]
    base = msgspec.structs.replace(head, findings=findings)
    assert is_no_worse(head, head) and is_no_worse(base, head)
    assert not is_no_worse(head, base)


def test_a_single_warp_passes(finished):
    assert [finding["verdict"] for finding in findings_of(finished, "one_warp")] == ["passed"]


def test_a_suspect_that_cannot_be_compiled_is_neither_passed_nor_blamed(finished):
    [finding] = findings_of(finished, "not_compiled")
    assert (finding["verdict"], finding["reason"]) == ("skipped", "not_compiled")


STORE, LOAD = Site(AccessKind.STORE, "k.py", range(1, 2), ()), Site(AccessKind.LOAD, "k.py", range(2, 3), ())
PTX = {
    "store": ".loc 1 1 0\n@%p1 st.global.b32 [ %rd1 + 0 ], { %r1 };",
    "load": ".loc 1 2 0\n// begin inline asm\n.loc 1 3 0\nld.global.b32 { %r2 }, [ %rd2 + 0 ];\n// end inline asm",
    "barrier": "bar.sync 0;",
    "warp-barrier": "bar.warp.sync -1;",
    "label": "$L__BB0_1:",
    "branch": "@%p2 bra $L__BB0_1;",
    "return": "ret;",
}


@pytest.mark.parametrize(
    "program, between, is_unordered",
    [
        ("store load", [], True),
        ("barrier store warp-barrier load barrier", [], True),
        ("store barrier load", [], False),
        ("store branch barrier label load", [], False),
        ("load store", [], False),
        ("store return load", [], False),
        ("label load store branch", [], True),
        ("label barrier load store branch", [], False),
        ("label store load barrier branch", [], True),
        ("label store load barrier branch", [LOAD, STORE], False),
        ("label barrier store branch load", [], True),
        ("label barrier store branch load", [STORE], False),
    ],
)
def test_a_barrier_on_any_way_from_a_store_to_a_load_orders_them(program, between, is_unordered):
    ptx = "\n".join([*map(PTX.get, program.split()), '.file 1 "/another/checkout/k.py"'])
    assert ThreadMap(CompiledThreads([], ptx)).is_unordered(STORE, LOAD, between) == is_unordered


def test_the_lowest_thread_that_holds_an_element_owns_it():
    # Two elements to a thread, 64 to a warp, and a copy in the second warp.
    layout = CompiledAccess(AccessKind.LOAD, "k.py", 1, (64,), (1,), (2, 4, 8, 16, 32, 0))
    assert layout.find_owners().tolist() == [element // 2 for element in range(64)]
    assert layout.find_holders_near(np.array([0, 40]), np.array([7, 7])).tolist() == [3, 35]
    assert layout.has_copies_in_other_warps


def random_trace(rng):
    """Every write changes the memory, and no two blocks have one shape, so that no conflict is harmless."""
    memory, values, steps, barriers = np.zeros(12, int), itertools.count(1), [], 0
    for size in rng.sample(range(1, 10), 7):
        barriers += rng.random() < 0.2
        kind = rng.choice([AccessKind.LOAD, AccessKind.STORE])
        addresses = np.array(rng.sample(range(12), size))
        step = SimpleNamespace(site=Site(kind, "k.py", range(1), (size,)), addresses=addresses, bits_dtype=None)
        step.active, step.before = np.array([rng.random() < 0.7 for _ in addresses]), memory[addresses]
        step.is_write, step.barriers_passed = kind is AccessKind.STORE, barriers
        step.access = SimpleNamespace(is_volatile=False)
        if step.is_write:
            memory[addresses[step.active]] = next(values)
        step.after = memory[addresses]
        steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(20))
def test_conflicts_are_the_pairs_with_a_write_and_neither_a_barrier_nor_another_write_between(seed):
    steps = random_trace(random.Random(seed))
    expected = set()
    for address in range(12):
        visits = [index for index, step in enumerate(steps) if address in step.addresses[step.active]]
        for first, second in itertools.combinations(visits, 2):
            writes = [index for index in visits if first <= index <= second and steps[index].is_write]
            is_unparted = steps[first].barriers_passed == steps[second].barriers_passed
            if writes and set(writes) <= {first, second} and is_unparted:
                expected.add((first, second, address, address))
    assert expected == {
        (each.first, each.second, steps[each.first].addresses[one], steps[each.second].addresses[other])
        for each in find_conflicts(steps)
        for one, other in zip(each.first_elements, each.second_elements, strict=True)
    }
