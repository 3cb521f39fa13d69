"""Asks workers for the footprint of each operator: the functions, files and libraries of the project that it uses."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..execution.worker_slot import WorkerSlot
from ..manifest.selection import on_device
from ..records.case import OWN_TESTS, Case
from ..records.requests import Reply, TraceFootprint
from ..records.tree import Footprint, Tree, Usage
from ..run.testbed import Testbed
from .change import Change
from .footprint_cache import FootprintCache

# Every process must import the project first, which takes far longer than following references.
_IMPORTS_PER_SLOT = 16
# A test file must be collected too, and refers to more.
_TEST_FILES_PER_SLOT = 4

# The replies to `TraceFootprint` requests, by operator.
TraceReplies = dict[str, list[Reply[Footprint]]]


@dataclass(frozen=True)
class OperatorTraces:
    """What each operator of the work tree was seen to use. Every field is keyed by the operator's name."""

    # The case by which each operator was traced.
    cases: dict[str, Case]
    # From importing the operator and following its references.
    imports: dict[str, Reply[Footprint]]
    # The answers among `imports`. An operator that could not be traced has none.
    footprints: dict[str, Footprint]
    # From calling the operator once, which is done only if a built file may be stale.
    calls: TraceReplies

    def replies_for(self, op: str) -> list[Reply[Footprint]]:
        """Return the records of which project code an operator used when it was imported and, if it was, called."""
        imported = [self.imports[op]] if op in self.imports else []
        return [*imported, *self.calls.get(op, [])]


def trace_operators(testbed: Testbed, change: Change) -> OperatorTraces:
    """Import each operator in the work tree to find the code that it uses. Call it too if a build may be stale."""
    cases = {case.operator.name: case for case in reversed([*testbed.cases, *testbed.cases_elsewhere])}
    cases.pop(OWN_TESTS, None)
    imports = {op: replies[0] for op, replies in trace_imports(testbed, cases.values()).items()}
    footprints = {op: reply.answer for op, reply in imports.items() if reply.answer}
    # Some operators load a built file only when they are called.
    may_be_stale = change.native_edits or (change.head.build and change.changes_code)
    calls = trace_calls(testbed, on_device(cases.values(), testbed.device)) if may_be_stale else {}
    return OperatorTraces(cases, imports, footprints, calls)


def trace_imports(
    testbed: Testbed, cases: Iterable[Case], tree: Tree | None = None, cache: FootprintCache | None = None
) -> TraceReplies:
    """Find the project's code that cases use without calling them, by importing their functions and following names."""
    cases = list(cases)
    stage = "importing the base" if tree else "importing"
    # Adopted test files share processes, as they do when they run. Any other test file gets its own.
    needs_own_processes = any(case.test_file and not case.is_adopted_file for case in cases)
    # The checks of found cases come next, for which every worker must import the tests anyway.
    has_found_cases = any(case.found_in for case in cases)
    per_slot = _IMPORTS_PER_SLOT
    if needs_own_processes or has_found_cases:
        per_slot = 1
    elif any(case.test_file for case in cases):
        per_slot = _TEST_FILES_PER_SLOT
    requests = [TraceFootprint(case, testbed.seed, False) for case in cases]
    replies = _send_trace_requests(testbed, stage, requests, tree, cache, per_slot)
    if any(case.is_adopted_file for case in cases):
        testbed.pool.stop()  # nothing that the tests have patched may reach a check or a timing
    return replies


def trace_calls(
    testbed: Testbed, cases: Iterable[Case], tree: Tree | None = None, cache: FootprintCache | None = None
) -> TraceReplies:
    """Find the project's code that cases use by calling each once."""
    requests = [TraceFootprint(case, testbed.seed, True) for case in cases]
    return _send_trace_requests(testbed, "tracing", requests, tree, cache, per_slot=1)


def usages_in(replies: Iterable[Reply[Footprint]]) -> list[Usage]:
    """Flatten workers' replies to tracing requests into a list of records of the files and functions that were used.

    Each successful reply gives three: one for the kernel, one for the input maker, and one for the reference and
    checks.
    """
    usages = []
    for reply in replies:
        if reply.answer:
            usages += [reply.answer.kernel, reply.answer.inputs, reply.answer.judges]
    return usages


def kernel_libraries_in(replies: Iterable[Reply[Footprint]]) -> set[str]:
    """Return the paths of the compiled libraries that kernels loaded in these traces."""
    libraries: set[str] = set()
    for reply in replies:
        if reply.answer:
            libraries |= reply.answer.kernel.binaries
    return libraries


def _send_trace_requests(
    testbed: Testbed,
    stage: str,
    requests: list[TraceFootprint],
    tree: Tree | None,
    cache: FootprintCache | None,
    per_slot: int,
) -> TraceReplies:
    """Have the workers trace which project code some cases use, and return their replies grouped by operator.

    `stage` labels the progress bar, and `tree` is the checkout to import from, or None for the head. A request that
    `cache` can answer is not sent. `per_slot` is how many requests make it worth using another worker.
    """

    def send(slot: WorkerSlot, request: TraceFootprint) -> tuple[TraceFootprint, Reply[Footprint]]:
        """Run one tracing request on a worker, and return it with its reply."""
        return request, slot.run(request, tree)

    kept, unknown = [], []
    for request in requests:
        if cache and (reply := cache.get(request)):
            kept.append((request, reply))
        else:
            unknown.append(request)
    traced = list(
        testbed.map_on_workers(stage, send, unknown, lambda request: testbed.hint(request.case), items_a_slot=per_slot)
    )
    if cache:
        cache.add(traced)

    replies = defaultdict(list)
    for _, reply in kept + traced:
        replies[reply.result.op].append(reply)
    return dict(replies)
