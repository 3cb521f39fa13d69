"""Runs the checks of correctness cases, with several workers on each device."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ..execution.schedule import SchedulingHint
from ..execution.worker_slot import WorkerSlot
from ..judging.known_failures import apply_known_failures
from ..records.case import Case
from ..records.requests import Answer, Check, CompileAhead, Reply
from ..records.result import Reason, Result
from ..records.safe_sizes import SafeSize
from ..records.tree import Tree
from ..report.formatting import describe_params
from .repeating import build_repeat_command
from .safe_sizes import check_offsets, find_safe_sizes, list_ids_to_grow
from .shrinking import shrink
from .targets import compile_for_targets, list_targets
from .testbed import Testbed

# One fault tends to fail many sizes, and they would all shrink to the same one.
_MAX_SHRUNK_PER_OPERATOR = 2


def check_pending_cases(testbed: Testbed, cases: Sequence[Case]) -> Iterator[Result]:
    """Run the correctness checks on those of `cases` that have no result on `testbed` yet, and yield their results.

    For a few failures of each operator, if the sizes were drawn from ranges, the smallest sizes that still fail are
    found first and added to the result.
    """
    shrink_failure = partial(_shrink_failure, testbed)
    to_shrink: list[tuple[Case, Result]] = []
    shrunk_by_op: Counter[str] = Counter()
    for case, result in check_cases_in_tree(testbed, testbed.pending(cases), "checking"):
        # Each step towards a hang would take the whole time limit.
        can_shrink = case.ranges and result.verdict == "failed" and result.seconds < testbed.options.timeout
        if can_shrink and testbed.options.exit_first:
            yield from testbed.map_on_workers("shrinking", shrink_failure, [(case, result)])
        elif can_shrink and shrunk_by_op[result.op] < _MAX_SHRUNK_PER_OPERATOR:
            shrunk_by_op[result.op] += 1
            to_shrink.append((case, result))
        else:
            yield result
    yield from testbed.map_on_workers("shrinking", shrink_failure, to_shrink)


def check_cases_in_tree(
    testbed: Testbed, cases: Sequence[Case], stage: str, tree: Tree | None = None
) -> Iterator[tuple[Case, Result]]:
    """Run the correctness checks on all `cases`, on the workers of `testbed`, and yield each case with its result.

    `tree` is the copy of the project whose code is checked, by default the work tree. `stage` labels the progress bar.
    """
    to_grow = list_ids_to_grow(testbed, cases, testbed.options.checks)
    grown: dict[str, Reply[list[SafeSize]]] = {}

    def check_case(slot: WorkerSlot, case: Case) -> Result:
        """Run the checks that the options ask for on one case."""
        return run_check_request(testbed, slot, build_check_request(testbed, case, tree), tree, grown.get(case.id))

    def grow_ahead(slot: WorkerSlot, case: Case) -> None:
        """Grow a case that will have a GPU to itself, which would otherwise stand idle meanwhile."""
        reply = find_safe_sizes(testbed, slot, case, tree)
        if not (reply.was_killed or reply.ran_out_of_memory):
            grown[case.id] = reply

    shared = [case for case in cases if not _needs_whole_gpu(testbed, case)]
    spare: list[Callable[[WorkerSlot], object]] = [
        partial(WorkerSlot.run, request=request, tree=tree) for request in _plan_compile_ahead(testbed, shared)
    ]
    for case in cases:
        if case.id in to_grow and _needs_whole_gpu(testbed, case):
            spare.append(partial(grow_ahead, case=case))
    return run_with_memory_fallback(
        testbed, stage, check_case, cases, lambda result: result.reason == Reason.OUT_OF_MEMORY, spare, to_grow
    )


def run_with_memory_fallback(
    testbed: Testbed,
    stage: str,
    work: Callable[[WorkerSlot, Case], Answer],
    cases: Sequence[Case],
    ran_out_of_memory: Callable[[Answer], bool],
    spare: Sequence[Callable[[WorkerSlot], object]] = (),
    slow_ids: Collection[str] = (),
) -> Iterator[tuple[Case, Answer]]:
    """Call `work(slot, case)` for each case, with several workers to a GPU, and yield each case with what it returned.

    A case that declares a need for memory, or for whose answer `ran_out_of_memory` is true, runs afterwards with a GPU
    to itself. `stage` labels the progress bar, and `spare` has optional functions to call on workers that would be
    idle. The cases with `slow_ids` start first, unless their times are known.
    """

    def get_hint(case: Case) -> SchedulingHint:
        """Return what the scheduler orders a case by."""
        return testbed.hint(case)._replace(is_slow=case.id in slow_ids)

    def run_case(slot: WorkerSlot, case: Case) -> tuple[Case, Answer]:
        """Call `work` for a case, and return the case with the answer."""
        return case, work(slot, case)

    alone = [case for case in cases if _needs_whole_gpu(testbed, case)]
    shared = [case for case in cases if not _needs_whole_gpu(testbed, case)]
    for case, answer in testbed.map_on_workers(stage, run_case, shared, get_hint, spare=spare):
        if ran_out_of_memory(answer):
            alone.append(case)
        else:
            yield case, answer
    yield from testbed.map_on_workers(f"{stage} alone", run_case, alone, testbed.hint, alone=True)


def build_check_request(testbed: Testbed, case: Case, tree: Tree | None = None) -> Check:
    """Build the message that asks a worker to run, on `case`, the correctness checks that the command line selects.

    `tree` is the copy of the project in which it will run, by default the work tree.
    """
    options = testbed.options
    return Check(
        case,
        testbed.seed,
        None if options.checks is None else list(options.checks),
        dump=str(testbed.out / "dumps") if options.dump else None,
        records_launches=testbed.pool.is_interpreted and bool(list_targets(testbed, case)),
        lines=testbed.lines_to_watch(tree),
    )


def run_check_request(
    testbed: Testbed,
    slot: WorkerSlot,
    request: Check,
    tree: Tree | None = None,
    grown: Reply[list[SafeSize]] | None = None,
) -> Result:
    """Have the worker `slot` run the correctness checks in `request`, and return the result.

    Failures that the manifest lists as known are allowed for. The launches are also compiled for the case's targets,
    so that one which cannot compile fails too, and some cases get the `offsets` check. `tree` is the copy of the
    project to run, by default the work tree. `grown` has the case's safe sizes, if they have been found already.
    """
    grows = request.case.id in list_ids_to_grow(testbed, [request.case], request.checks)
    if grows:  # only a case that launches the project's kernels can be grown, so the worker must record them
        request = replace(request, lines=request.lines or [])
    result = compile_for_targets(testbed, slot, request, slot.run(request, tree), tree)
    if grows:
        result = check_offsets(testbed, slot, request.case, result, tree, grown)
    return apply_known_failures(request.case, result, testbed.device, request.checks is None)


def _needs_whole_gpu(testbed: Testbed, case: Case) -> bool:
    """Return whether a case runs on a GPU and declares how much memory it needs, so that it must not share the GPU."""
    return testbed.pool.kind.needs_gpu and any(needs.memory_gb for needs in case.requires)


def _plan_compile_ahead(testbed: Testbed, cases: Sequence[Case]) -> list[CompileAhead]:
    """Return requests that have idle workers compile the kernel variants that the checks of `cases` will need.

    This fills the compile cache in parallel, where a case's own worker would compile them one after another. There is
    at most one request for each idle worker.
    """
    pool, wanted_checks = testbed.pool, testbed.options.checks
    if not cases or not pool.kind.needs_gpu or pool.in_process or pool.sanitize:
        return []
    # One worker uses all its node's cores for the configs. Other nodes can help only through the store.
    other_nodes = len({lease.node for lease in pool.fleet.leases()}) - 1 if pool.store else 0
    requests = []
    for name in ["autotune"] * other_nodes + ["layout", "dtypes"]:
        if wanted_checks is not None and name not in wanted_checks:
            continue
        for case in cases:
            if all(waiver.check != name for waiver in case.waive):
                requests.append(CompileAhead(case, testbed.seed, name))
    idle_slots = max(pool.slots - len(cases), 0)
    return requests[:idle_slots]


def _shrink_failure(testbed: Testbed, slot: WorkerSlot, failure: tuple[Case, Result]) -> Result:
    """Return a failed result with the smallest sizes that still fail added to its message and repeat command."""
    case, result = failure

    def check_without_dump(smaller: Case) -> Result:
        """Check a smaller version of the case, without saving its tensors."""
        return run_check_request(testbed, slot, replace(build_check_request(testbed, smaller), dump=None))

    smallest, smallest_result = shrink(case, result, check_without_dump)
    if smallest.id == case.id:
        return result
    sizes = {name: smallest.params[name] for name in case.ranges}
    message = f"{result.message}\nshrunk to {describe_params(sizes)}: {smallest_result.message}"
    repeat = build_repeat_command(testbed.options, testbed.pool, smallest_result, sizes)
    return replace(result, message=message, repeat=repeat)
