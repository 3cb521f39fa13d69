"""Runs correctness cases, several processes to a device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ..compare.known_failures import allowing_for_known_failures
from ..execution.pool import WorkerSlot
from ..records.case import Case
from ..records.requests import Check, CompileAhead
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
    """Check cases in the work tree or another. A large one, or one that ran out of memory, gets a device to itself."""
    dump = str(target.out / "dumps") if target.options.dump else None

    def check_one(slot: WorkerSlot, case: Case) -> tuple[Case, Result]:
        result = slot.run(replace(_request(target, case), dump=dump), tree).result
        return case, allowing_for_known_failures(case, result, target.device, target.options.checks is None)

    def is_large(case: Case) -> bool:
        return target.pool.kind.needs_gpu and any(needs.memory_gb for needs in case.requires)

    alone = [case for case in cases if is_large(case)]
    shared = [case for case in cases if not is_large(case)]
    spare = [partial(WorkerSlot.run, request=request, tree=tree) for request in _compiling_ahead(target, shared)]
    for case, result in target.each(stage, check_one, shared, target.hint, spare=spare):
        if result.reason == Reason.OUT_OF_MEMORY:
            alone.append(case)
        else:
            yield case, result
    yield from target.each(f"{stage} alone", check_one, alone, target.hint, alone=True)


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
        if not case.test_file and all(waiver.check != name for waiver in case.waive)
    ]
    return requests[: max(pool.slots - len(cases), 0)]


def _request(target: Target, case: Case) -> Check:
    checks = target.options.checks
    return Check(case, target.seed, None if checks is None else list(checks))


def _shrunk(target: Target, slot: WorkerSlot, case: Case, result: Result) -> Result:
    small, failure = shrink(case, result, lambda each: slot.run(_request(target, each)).result)
    if small.id == case.id:
        return result
    sizes = {name: small.params[name] for name in case.ranges}
    message = f"{result.message}\nshrunk to {describe_params(sizes)}: {failure.message}"
    return replace(result, message=message, repeat=repeat_command(target.options, target.pool, failure, sizes))
