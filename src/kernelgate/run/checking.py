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
from .target import Target

# One fault tends to fail many sizes, and they would all shrink to the same one.
_MOST_SHRUNK_AN_OPERATOR = 2


def check(target: Target, cases: Sequence[Case]) -> Iterator[Result]:
    """Check the cases that have no result yet, and shrink some of the failures."""
    to_shrink: list[tuple[Case, Result]] = []
    shrunk: Counter[str] = Counter()
    for case, result in checked(target, target.pending(cases), "checking"):
        # Each step towards a hang would take the whole time limit.
        can_shrink = case.ranges and result.verdict == "failed" and result.seconds < target.options.timeout
        if can_shrink and target.options.exit_first:
            yield from target.each("shrinking", lambda slot, it: _shrunk(target, slot, *it), [(case, result)])
        elif can_shrink and shrunk[result.op] < _MOST_SHRUNK_AN_OPERATOR:
            shrunk[result.op] += 1
            to_shrink.append((case, result))
        else:
            yield result
    yield from target.each("shrinking", lambda slot, it: _shrunk(target, slot, *it), to_shrink)


def checked(
    target: Target, cases: Sequence[Case], stage: str, tree: Tree | None = None
) -> Iterator[tuple[Case, Result]]:
    """Check cases in the work tree or another."""

    def work(slot: WorkerSlot, case: Case) -> Result:
        return check_one(target, slot, check_request(target, case, tree), tree)

    ahead = _compiling_ahead(target, [case for case in cases if not _is_large(target, case)])
    spare = [partial(WorkerSlot.run, request=request, tree=tree) for request in ahead]
    return with_room(target, stage, work, cases, lambda result: result.reason == Reason.OUT_OF_MEMORY, spare)


def with_room(
    target: Target,
    stage: str,
    work: Callable[[WorkerSlot, Case], Answer],
    cases: Sequence[Case],
    ran_out_of_memory: Callable[[Answer], bool],
    spare: Sequence[Callable[[WorkerSlot], object]] = (),
) -> Iterator[tuple[Case, Answer]]:
    """Work through cases side by side. A large one, or one that ran out of memory, gets a device to itself."""

    def paired(slot: WorkerSlot, case: Case) -> tuple[Case, Answer]:
        return case, work(slot, case)

    alone = [case for case in cases if _is_large(target, case)]
    shared = [case for case in cases if not _is_large(target, case)]
    for case, answer in target.each(stage, paired, shared, target.hint, spare=spare):
        if ran_out_of_memory(answer):
            alone.append(case)
        else:
            yield case, answer
    yield from target.each(f"{stage} alone", paired, alone, target.hint, alone=True)


def check_request(target: Target, case: Case, tree: Tree | None = None) -> Check:
    """Ask for the checks that the command was asked for."""
    options = target.options
    return Check(
        case,
        target.seed,
        None if options.checks is None else list(options.checks),
        dump=str(target.out / "dumps") if options.dump else None,
        records_launches=bool(options.target) and not target.pool.kind.needs_gpu,
        lines=target.lines_to_watch(tree),
    )


def check_one(target: Target, slot: WorkerSlot, request: Check, tree: Tree | None = None) -> Result:
    """Check a case, compile what the interpreter ran of it, and allow for its known failures."""
    reply = slot.run(request, tree)
    result = reply.result
    if reply.answer and target.options.target:
        compiled = slot.run(TryCompiling(request.case, request.seed, reply.answer, target.options.target), tree)
        result = with_compilation(request.case, result, compiled.result, compiled.answer, target.device)
    return allowing_for_known_failures(request.case, result, target.device, request.checks is None)


def _is_large(target: Target, case: Case) -> bool:
    return target.pool.kind.needs_gpu and any(needs.memory_gb for needs in case.requires)


def _compiling_ahead(target: Target, cases: Sequence[Case]) -> list[CompileAhead]:
    """Give idle workers the checks that provoke compilations, which a case's own worker would come to one by one."""
    pool, wanted = target.pool, target.options.checks
    if not cases or not pool.kind.needs_gpu or pool.in_process or pool.sanitize:
        return []
    # One worker uses all its node's cores for the configs. Other nodes can help only through the store.
    other_nodes = len({lease.node for lease in pool.fleet.leases()}) - 1 if pool.store else 0
    checks = [name for name in ["autotune"] * other_nodes + ["layout", "dtypes"] if wanted is None or name in wanted]
    requests = [
        CompileAhead(case, target.seed, name)
        for name in checks
        for case in cases
        if all(waiver.check != name for waiver in case.waive)
    ]
    return requests[: max(pool.slots - len(cases), 0)]


def _shrunk(target: Target, slot: WorkerSlot, case: Case, result: Result) -> Result:
    def check_smaller(smaller: Case) -> Result:
        return check_one(target, slot, replace(check_request(target, smaller), dump=None))

    small, failure = shrink(case, result, check_smaller)
    if small.id == case.id:
        return result
    sizes = {name: small.params[name] for name in case.ranges}
    message = f"{result.message}\nshrunk to {describe_params(sizes)}: {failure.message}"
    return replace(result, message=message, repeat=repeat_command(target.options, target.pool, failure, sizes))
