"""Runs correctness cases, several processes to a device."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ..execution.pool import WorkerSlot
from ..judging.known_failures import allowing_for_known_failures
from ..judging.values import with_compilation
from ..records.case import Case
from ..records.requests import Answer, Check, CompileAhead, TryCompiling
from ..records.result import Reason, Result
from ..records.tree import Tree
from ..report.wording import describe_params
from .options import repeat_command
from .shrinking import shrink
from .testbed import Testbed

# One fault tends to fail many sizes, and they would all shrink to the same one.
_MOST_SHRUNK_AN_OPERATOR = 2


def check(testbed: Testbed, cases: Sequence[Case]) -> Iterator[Result]:
    """Check the cases that have no result yet, and shrink some of the failures."""
    to_shrink: list[tuple[Case, Result]] = []
    shrunk: Counter[str] = Counter()
    for case, result in checked(testbed, testbed.pending(cases), "checking"):
        # Each step towards a hang would take the whole time limit.
        can_shrink = case.ranges and result.verdict == "failed" and result.seconds < testbed.options.timeout
        if can_shrink and testbed.options.exit_first:
            yield from testbed.each("shrinking", lambda slot, it: _shrunk(testbed, slot, *it), [(case, result)])
        elif can_shrink and shrunk[result.op] < _MOST_SHRUNK_AN_OPERATOR:
            shrunk[result.op] += 1
            to_shrink.append((case, result))
        else:
            yield result
    yield from testbed.each("shrinking", lambda slot, it: _shrunk(testbed, slot, *it), to_shrink)


def checked(
    testbed: Testbed, cases: Sequence[Case], stage: str, tree: Tree | None = None
) -> Iterator[tuple[Case, Result]]:
    """Check cases in the work tree or another."""

    def work(slot: WorkerSlot, case: Case) -> Result:
        return check_one(testbed, slot, check_request(testbed, case, tree), tree)

    ahead = _compiling_ahead(testbed, [case for case in cases if not _is_large(testbed, case)])
    spare = [partial(WorkerSlot.run, request=request, tree=tree) for request in ahead]
    return with_room(testbed, stage, work, cases, lambda result: result.reason == Reason.OUT_OF_MEMORY, spare)


def with_room(
    testbed: Testbed,
    stage: str,
    work: Callable[[WorkerSlot, Case], Answer],
    cases: Sequence[Case],
    ran_out_of_memory: Callable[[Answer], bool],
    spare: Sequence[Callable[[WorkerSlot], object]] = (),
) -> Iterator[tuple[Case, Answer]]:
    """Work through cases side by side. A large one, or one that ran out of memory, gets a device to itself."""

    def paired(slot: WorkerSlot, case: Case) -> tuple[Case, Answer]:
        return case, work(slot, case)

    alone = [case for case in cases if _is_large(testbed, case)]
    shared = [case for case in cases if not _is_large(testbed, case)]
    for case, answer in testbed.each(stage, paired, shared, testbed.hint, spare=spare):
        if ran_out_of_memory(answer):
            alone.append(case)
        else:
            yield case, answer
    yield from testbed.each(f"{stage} alone", paired, alone, testbed.hint, alone=True)


def check_request(testbed: Testbed, case: Case, tree: Tree | None = None) -> Check:
    """Ask for the checks that the command was asked for."""
    options = testbed.options
    return Check(
        case,
        testbed.seed,
        None if options.checks is None else list(options.checks),
        dump=str(testbed.out / "dumps") if options.dump else None,
        records_launches=bool(options.target) and not testbed.pool.kind.needs_gpu,
        lines=testbed.lines_to_watch(tree),
    )


def check_one(testbed: Testbed, slot: WorkerSlot, request: Check, tree: Tree | None = None) -> Result:
    """Check a case, compile what the interpreter ran of it, and allow for its known failures."""
    reply = slot.run(request, tree)
    result = reply.result
    if reply.answer and testbed.options.target:
        compiled = slot.run(TryCompiling(request.case, request.seed, reply.answer, testbed.options.target), tree)
        result = with_compilation(request.case, result, compiled.result, compiled.answer, testbed.device)
    return allowing_for_known_failures(request.case, result, testbed.device, request.checks is None)


def _is_large(testbed: Testbed, case: Case) -> bool:
    return testbed.pool.kind.needs_gpu and any(needs.memory_gb for needs in case.requires)


def _compiling_ahead(testbed: Testbed, cases: Sequence[Case]) -> list[CompileAhead]:
    """Give idle workers the checks that provoke compilations, which a case's own worker would come to one by one."""
    pool, wanted = testbed.pool, testbed.options.checks
    if not cases or not pool.kind.needs_gpu or pool.in_process or pool.sanitize:
        return []
    # One worker uses all its node's cores for the configs. Other nodes can help only through the store.
    other_nodes = len({lease.node for lease in pool.fleet.leases()}) - 1 if pool.store else 0
    checks = [name for name in ["autotune"] * other_nodes + ["layout", "dtypes"] if wanted is None or name in wanted]
    requests = [
        CompileAhead(case, testbed.seed, name)
        for name in checks
        for case in cases
        if all(waiver.check != name for waiver in case.waive)
    ]
    return requests[: max(pool.slots - len(cases), 0)]


def _shrunk(testbed: Testbed, slot: WorkerSlot, case: Case, result: Result) -> Result:
    def check_smaller(smaller: Case) -> Result:
        return check_one(testbed, slot, replace(check_request(testbed, smaller), dump=None))

    small, failure = shrink(case, result, check_smaller)
    if small.id == case.id:
        return result
    sizes = {name: small.params[name] for name in case.ranges}
    message = f"{result.message}\nshrunk to {describe_params(sizes)}: {failure.message}"
    return replace(result, message=message, repeat=repeat_command(testbed.options, testbed.pool, failure, sizes))
