"""Compiles a case's launches for each of its targets.

Libraries ask about the GPU as they are imported, so each target has workers of its own, which never touch a device.
One passes for the target's card and records the launches, and another compiles them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from ..execution.worker_slot import WorkerSlot
from ..judging.plan import was_run
from ..judging.values import add_findings, apply_compile_errors
from ..records.case import Case, CheckName, Requirements, without_hardware_requirements
from ..records.faults import FaultKind, describe_fault
from ..records.requests import Check, MakeLaunches, RecordedLaunch, Reply, TryCompiling
from ..records.result import Finding, Gap, Reason, Result
from ..records.targets import CARDS, DEFAULT_TARGET, TARGETS_CHECK, Target
from ..records.tree import Tree
from ..shortening import first_line
from .testbed import Testbed

# The fraction of --timeout for which a wrapper's kernels are interpreted, if it needs their results.
_INTERPRETER_FRACTION = 0.25


def list_targets(testbed: Testbed, case: Case, checks: Sequence[CheckName] | None = None) -> list[Target]:
    """List the targets that a case is compiled for here, if only `checks` are run. None stands for all checks."""
    choice, listed = testbed.pool.targets, case.operator.targets
    targets = choice.without_gpu(listed) if testbed.pool.is_interpreted else choice.named(listed)
    is_waived = case.find_waiver(TARGETS_CHECK, testbed.device) is not None
    if not is_waived and (checks is None or TARGETS_CHECK in checks):
        return targets
    # The H100 that a CPU stands for is no other GPU, and each check's launches are compiled for it.
    return [target for target in targets if target == DEFAULT_TARGET and testbed.pool.is_interpreted]


def compile_for_targets(
    testbed: Testbed, slot: WorkerSlot, request: Check, reply: Reply[list[RecordedLaunch]], tree: Tree | None
) -> Result:
    """Return the result in `reply`, the answer to `request`, with what compiling for the case's targets shows.

    The card that the interpreter has passed for needs no further call, since `reply` has the launches of every check.
    """
    case, result = request.case, reply.result
    compiler = TargetCompiler(testbed, slot, case, tree)
    findings: list[Finding] = []
    for target in list_targets(testbed, case, request.checks):
        has_launches = target == reply.card and result.reason != Reason.UNMET_REQUIREMENT
        if has_launches and target == DEFAULT_TARGET:
            if reply.answer:
                compiled = slot.run(TryCompiling(case, request.seed, reply.answer, target), tree)
                result = apply_compile_errors(case, result, compiled.result, compiled.answer, testbed.device)
            if target in testbed.pool.targets.named(case.operator.targets) and result.verdict == "passed":
                findings.append(Finding(TARGETS_CHECK, "passed", target=target))
        elif has_launches and reply.result.verdict == "passed" and request.checks is None:
            findings += compiler.compile(target, reply.answer or [])
        elif not _is_call_broken(reply) and (request.checks is None or TARGETS_CHECK in request.checks):
            findings += compiler.call_and_compile(target, reply.card or DEFAULT_TARGET)
    return add_findings(result, findings)


def find_uncompiled_cases(testbed: Testbed) -> Iterator[Gap]:
    """Yield a gap for the targets of cases that ran, and whose launches only a correctness case could have compiled."""
    options, choice = testbed.options, testbed.pool.targets
    if "correctness" not in options.kinds or not options.takes_whole_operators:
        return
    checked = {case.operator.name for case in testbed.cases if case.kind == "correctness"}
    for case in testbed.cases:
        result, op = testbed.results.get(case.id), case.operator.name
        targets = choice.named(case.operator.targets)
        if testbed.pool.is_interpreted:
            compiled_for = options.target if case.test_file else choice.for_costs(case.operator.targets)
            targets = [target for target in targets if target != compiled_for]
        if not targets or not result or not was_run(result):
            continue
        names = ", ".join(targets)
        if case.test_file:
            what = f"the launches of the project's tests were not compiled for {names}"
            detail = "Only cases are, which include the adopted calls of tests."
            yield Gap(what, Reason.TESTS_ALONE, detail)
        elif op not in checked:
            yield Gap(f"{op} was not compiled for {names}, as it has no correctness case here", Reason.NOT_COMPILED)


@dataclass(frozen=True)
class TargetCompiler:
    """Gives the findings of the `targets` check on one case, in the work tree or in `tree`."""

    testbed: Testbed
    slot: WorkerSlot
    case: Case
    tree: Tree | None

    def call_and_compile(self, target: Target, usual_card: Target) -> list[Finding]:
        """Call the case as on a target's card, and compile its launches. The case is known to run as `usual_card`."""
        if shortfall := _find_unmet_requirement(self.case.requires, target):
            return [_skipped(target, f"the manifest requires {shortfall}", Reason.TARGET_REFUSED)]
        case = without_hardware_requirements(self.case)  # the card meets them
        request = MakeLaunches(case, self.testbed.seed, self.testbed.options.timeout * _INTERPRETER_FRACTION)
        called = self.slot.run_as(target, request, self.tree)
        findings = self.compile(target, called.answer or [])
        if called.result.verdict == "passed":
            return findings
        faults = [finding for finding in findings if finding.verdict == "failed"]
        # Only if the same call works as the usual card is it the target that stops it. Otherwise the emulation may
        # be the cause, as when a CUDA extension is given the host's tensors.
        may_be_the_target = called.is_refusal or _get_exception(called.result) is not None
        if may_be_the_target and self.slot.run_as(usual_card, request, self.tree).result.verdict == "passed":
            return [*faults, _describe_stopped_call(target, called)]
        return [*faults, _skipped(target, called.result.message, Reason.NOT_COMPILED)]

    def compile(self, target: Target, launches: Sequence[RecordedLaunch]) -> list[Finding]:
        """Compile launches for a target, and return a finding for each kernel that fails, or else one for them all."""
        if not launches:
            return [Finding(TARGETS_CHECK, "passed", target=target)]
        launches = [replace(launch, check=TARGETS_CHECK) for launch in launches]
        reply = self.slot.run(TryCompiling(self.case, self.testbed.seed, launches, target), self.tree)
        if reply.answer is not None:
            return reply.answer or [Finding(TARGETS_CHECK, "passed", target=target)]
        if reply.result.verdict != "failed" or reply.result.reason:
            return [_skipped(target, reply.result.message, Reason.NOT_COMPILED)]
        kernels = list(dict.fromkeys(launch.kernel for launch in launches))
        if len(kernels) == 1:
            return [_describe_compiler_crash(target, kernels[0], reply)]
        # The compiler has ended its process, which must not hide the faults of the other kernels.
        findings = []
        for kernel in kernels:
            findings += self.compile(target, [launch for launch in launches if launch.kernel == kernel])
        return [finding for finding in findings if finding.verdict != "passed"]


def _is_call_broken(reply: Reply[Any]) -> bool:
    """Return whether the ordinary call of a case raised or crashed, or the project skips it on every card."""
    result = reply.result
    return result.has_raised or result.reason in (Reason.SKIPPED_BY_PROJECT, Reason.BAD_MANIFEST, Reason.WRONG_CODE)


def _find_unmet_requirement(requires: Sequence[Requirements], target: Target) -> str:
    """Return in words a requirement of a case that a target's card does not meet, or "" if it meets them all."""
    card = CARDS[target]
    for needs in requires:
        if needs.capability and (card.is_amd or "{}.{}".format(*card.capability) not in SpecifierSet(needs.capability)):
            return f"compute capability {needs.capability}"
        if needs.memory_gb and needs.memory_gb > card.memory_gb:
            return f"{needs.memory_gb:g} GB of GPU memory"
    return ""


def _get_exception(result: Result) -> Finding | None:
    """Return the finding for the exception with which a kernel's call failed, if it did."""
    if result.verdict != "failed" or result.reason in (Reason.TIMED_OUT, Reason.OUT_OF_MEMORY):
        return None
    return next((finding for finding in result.findings if finding.kind == FaultKind.EXCEPTION), None)


def _describe_stopped_call(target: Target, called: Reply[Any]) -> Finding:
    """Return the finding for a call that the project's code refuses, or breaks on, only because of the target."""
    raised = _get_exception(called.result)
    if called.is_refusal or not raised:
        return _skipped(target, called.result.message, Reason.TARGET_REFUSED)
    return replace(
        raised,
        check=TARGETS_CHECK,
        target=target,
        message=f"when the GPU is {target}, {raised.message}",
        severity={f"{target}: {name}": figure for name, figure in raised.severity.items()},
    )


def _describe_compiler_crash(target: Target, kernel: str, crashed: Reply[Any]) -> Finding:
    """Return the finding for a kernel on which the compiler ended its process, as LLVM does for what a GPU lacks."""
    last_words = first_line(crashed.result.output) or "it gave no message"
    qualifier = f"for {target}"
    message = describe_fault(FaultKind.DOES_NOT_COMPILE, qualifier, f"{kernel}: the compiler crashed: {last_words}")
    return Finding(
        TARGETS_CHECK,
        "failed",
        message,
        kind=FaultKind.DOES_NOT_COMPILE,
        qualifier=qualifier,
        severity={f"{target}: the compiler crashed": 1.0},
        target=target,
    )


def _skipped(target: Target, why: str, reason: Reason) -> Finding:
    """Return the finding which says that a case was not compiled for a target, and why."""
    return Finding(TARGETS_CHECK, "skipped", why, reason=reason, target=target)
