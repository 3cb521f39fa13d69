"""Gates the calls of operators that adopted tests and benchmarks make.

The head's calls are made with the head's code and with the base's. Where the change edits tests, so are the base's.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver import benchmarks, cases
from ..adoption.driver.cases import Rehearsals, SelectedCall
from ..execution.worker_slot import WorkerSlot
from ..judging.case import is_unusable
from ..judging.faults import get_faults
from ..judging.plan import Duty, PlannedCase
from ..judging.tests import excuse_faults_of_base_calls
from ..records.adoption import Lines, Rehearsal, SeenCall, shapes_and_dtype, union_of_lines
from ..records.case import Caller, Case
from ..records.result import Reason, Result
from ..run.checking import build_check_request, run_check_request
from ..run.testbed import Testbed
from .checkout import Base
from .obligations import add_obligations
from .planning import plan_gate
from .review import refuse_weakenings
from .revisions import Revisions
from .stages import GATE_STAGES
from .survey import Survey
from .test_files import TestFileStage
from .weakening import find_manifest_weakenings

# Marks the case of a call that the base's tests make, since the head's may make the same call with other values.
_BASE_TESTS_PARAM = {"tests": "base"}


class AdoptedCallStage:
    """The stage of a gate that checks and times adopted calls, after the test files have been run."""

    def __init__(self, files: TestFileStage) -> None:
        self._run = files.run
        self._files = files
        self._discovery = files.discovery
        self._context = files.context
        self._testbed = files.context.testbed
        self._base = files.context.base
        self._head_contracts = self._base.head.contracts
        self._base_contracts = (self._base.project or self._base.head).contracts
        # By import path, why the change may affect each operator. Empty if it cannot.
        self._why_affected: dict[str, str] = {}

    def run_and_judge(self, owed_files: Sequence[PlannedCase]) -> Iterator[Result]:
        """Check and time the operator calls that the project's own tests and benchmarks make, and yield the results.

        Each call that the change affects becomes a case, which runs with the base's code and the head's. `owed_files`
        are the test files that the gate planned to run.
        """
        discovery, options = self._discovery, self._testbed.options
        test_files = discovery.list_test_files()
        if not options.ops and options.takes_whole_operators:
            affected_files = {planned.case.test_file for planned in owed_files}
            test_files = [file for file in test_files if file in affected_files]
        head_calls = discovery.filter_calls(discovery.get_calls(test_files))
        base_calls = discovery.filter_calls([call for file in self._files.base_versions for call in file.on_head.calls])
        self._find_affected_operators(head_calls + base_calls)

        # Which scripts are worth running depends on the operators that are affected.
        script_calls = discovery.filter_calls(discovery.get_calls(self._select_scripts(discovery.list_scripts())))
        base_calls += discovery.filter_calls(self._run_base_scripts())
        self._find_affected_operators(script_calls + base_calls)

        yield from self._gate_head_calls(head_calls + script_calls)
        yield from self._gate_base_calls([call for call in base_calls if self._why_affected[call.kernel]])
        self._drop_tested_wrapper_lines()

    def _drop_tested_wrapper_lines(self) -> None:
        """Stop requiring a case to run the changed lines of host code that a passing test has already run.

        They are removed from the run's list of changed lines to cover. Lines inside kernels stay on it.
        """
        lines_run = union_of_lines(*(ran.judged_lines for ran in self._discovery.runs.values()))
        plan = self._testbed.plan
        plan.lines = [
            line for line in plan.lines if line.cause != Reason.WRAPPER_NOT_RUN or not line.is_among(lines_run)
        ]

    def _find_affected_operators(self, calls: Sequence[SeenCall]) -> None:
        """Record whether, and why, the change affects each called operator, through its code or its manifest entry."""
        case_by_kernel: dict[str, Case] = {}
        lines_by_kernel: dict[str, Lines] = defaultdict(dict)
        for call in calls:
            if call.kernel not in self._why_affected:
                case_by_kernel.setdefault(call.kernel, cases.make_bare_case(self._testbed, call))
                lines_by_kernel[call.kernel] = union_of_lines(lines_by_kernel[call.kernel], call.lines)
        testbed = dataclasses.replace(self._testbed, cases=list(case_by_kernel.values()), cases_elsewhere=[])
        survey = Survey(testbed, self._base, Revisions([], testbed.cases))
        for kernel, case in case_by_kernel.items():
            why = survey.explain_reach(case.operator.name, lines_by_kernel[kernel])
            if not why and self._head_contracts.of(kernel) != self._base_contracts.of(kernel):
                why = "its manifest entry changed"
            self._why_affected[kernel] = why

    def _list_affected_operators(self) -> list[str]:
        """Return the import paths of the operators that the change is known to affect so far."""
        return [kernel for kernel, why in self._why_affected.items() if why]

    def _select_scripts(self, scripts: Sequence[str]) -> list[str]:
        """Return the benchmark scripts that are worth running to record their operator calls for this change.

        These are the scripts that the manifest names, those whose calls are known already, and those that mention an
        affected operator. A run of everything takes all scripts, and a change to prose alone usually takes none.
        """
        base = self._base
        if base.runs_everything:
            return list(scripts)
        if base.has_only_prose and base.head.cases:  # with no other case, the run would have nothing to show
            return []
        affected = self._list_affected_operators()
        return [
            script
            for script in scripts
            if script in base.head.benchmarks
            or self._discovery.has_calls(script)
            or benchmarks.mentions_any_operator(base.work_tree, script, affected)
        ]

    def _run_base_scripts(self) -> list[SeenCall]:
        """Run the base's version of the benchmarks that the change edits, and return their calls.

        A change could otherwise shrink a benchmark's sizes unnoticed.
        """
        base, affected = self._base, self._list_affected_operators()
        shard_number, _ = self._testbed.options.shard or (1, 1)
        if not base.project or not affected or shard_number != 1:
            return []
        edited_folders = {Path(path).parent for path in self._files.hybrids.edited - base.added}
        scripts = [
            script
            for script in benchmarks.list_scripts(base.root, base.project.benchmarks)
            if Path(Caller(script, is_script=True).file).parent in edited_folders
            and (script in base.project.benchmarks or benchmarks.mentions_any_operator(base.root, script, affected))
        ]
        testbed = self._files.hybrids.switch_to_base_tests(self._testbed)
        return [call for _, ran in benchmarks.run_scripts(testbed, scripts) for call in ran.calls]

    def _gate_head_calls(self, calls: Sequence[SeenCall]) -> Iterator[Result]:
        """Check and time, against the base, calls recorded from the head's tests and benchmarks, and yield the results.

        A call is run if the change affects its operator, or adds or edits the file that makes it. Each operator with no
        such call gets a skipped result.
        """
        testbed, discovery, base = self._testbed, self._discovery, self._files.hybrids.base_with_head_tests
        due = list(calls)
        if not base.runs_everything:
            due = [call for call in calls if self._why_affected[call.kernel] or self._is_from_edited_file(call)]
        selection, rehearsals = discovery.select_and_rehearse(due)
        head_cases, base_cases = self._make_cases_of_both_sides(selection, rehearsals, base)
        discovery.note_operators_without_cases(due, head_cases, rehearsals)
        head_cases = self._run.add_cases(head_cases, {discovery.get_operator_name(call) for call in calls})

        affected = {case.operator.name: self._why_affected[case.operator.kernel.path] for case in head_cases}
        head_only = {case.id: case for case in head_cases if case.id not in base_cases}
        head_only_failures = []
        for result in self._run_stages(testbed, base, head_cases, base_cases, affected):
            if result.id in head_only and result.kind == "correctness" and result.verdict == "failed":
                head_only_failures.append(result)
            else:
                yield result
        yield from self._judge_by_base_calls(head_only_failures, head_only)
        yield from self._refuse_new_exceptions(head_only.values())

        call_by_kernel = {call.kernel: call for call in calls}
        for kernel in call_by_kernel.keys() - {call.kernel for call in due}:
            not_affected = PlannedCase(cases.make_bare_case(testbed, call_by_kernel[kernel]), Duty.NOTHING)
            yield from self._context.judge(not_affected, None, None)

    def _gate_base_calls(self, calls: Sequence[SeenCall]) -> Iterator[Result]:
        """Check and time calls recorded from the base's version of edited tests and benchmarks, and yield the results.

        Each is made with the base's code and the head's, so that editing a test cannot hide a fault or a slowdown.
        """
        calls = [
            replace(call, params=call.params | _BASE_TESTS_PARAM)
            for call in calls
            if not self._context.rules.acceptance_reason(self._discovery.get_operator_name(call), "checks")
        ]
        if not calls:
            return
        testbed = self._files.hybrids.switch_to_base_tests(self._testbed)
        testbed.pool.stop()  # each tree has processes of its own, which hold the device's memory
        selection, rehearsals = cases.select_and_rehearse(
            testbed, calls, lambda new: cases.rehearse_calls(testbed, new)
        )
        selection = [selected for selected in selection if isinstance(rehearsals[selected.call.key], Rehearsal)]
        head_cases, base_cases = self._make_cases_of_both_sides(selection, rehearsals, self._base)
        already_timed = [
            (result.op, result.mode, result.params | _BASE_TESTS_PARAM)
            for result in testbed.results.values()
            if result.comparisons
        ]
        head_cases = [
            case
            for case in head_cases
            if case.id in base_cases and (case.operator.name, case.mode, case.params) not in already_timed
        ]
        head_cases = self._run.add_cases(head_cases, ())
        affected = {case.operator.name: "" for case in head_cases}
        for result in self._run_stages(testbed, self._base, head_cases, base_cases, affected):
            if result.id in base_cases:  # only a gate has the base's tests
                result = replace(result, repeat=self._context.repeat_command)
            yield result

    def _is_from_edited_file(self, call: SeenCall) -> bool:
        """Return whether the change adds or edits the test file or the script that makes a call."""
        if call.caller.is_script:
            return call.caller.file in self._files.hybrids.edited
        return call.caller.file in self._files.edited

    def _make_cases_of_both_sides(
        self, selection: Sequence[SelectedCall], rehearsals: Rehearsals, base: Base
    ) -> tuple[list[Case], dict[str, Case]]:
        """Turn recorded operator calls into cases, and return a list of the head's and a dict of the base's by id.

        `selection` holds the calls chosen to be checked or timed, and `rehearsals` the outcome of trying each once at
        the head. They are tried at `base` here, and a call that it cannot make gets no case there.
        """
        testbed = self._testbed
        calls = list({selected.call.key: selected.call for selected in selection}.values())
        base_rehearsals = {} if base.trouble else cases.rehearse_calls(testbed, calls, base.tree)
        head_cases: list[Case] = []
        base_cases: dict[tuple[str, Caller], Case] = {}
        for selected in selection:
            call, op = selected.call, self._discovery.get_operator_name(selected.call)
            at_head, at_base = rehearsals[call.key], base_rehearsals.get(call.key)
            if isinstance(at_head, Result) and isinstance(at_base, Rehearsal):
                at_head = at_base  # so that the checks show what stops the head
            if isinstance(at_head, Result):
                continue
            head_cases += cases.make_cases(selected, at_head, self._head_contracts.of(call.kernel), op, testbed.device)

            is_new_test = base is not self._base and self._is_from_edited_file(call)
            if at_base is None or (isinstance(at_base, Result) and _is_base_unusable(at_base, is_new_test)):
                at_base = at_head  # so that the stages say why the base cannot be run
            # A call that only the head's code gets right may mean something else to the base's.
            if isinstance(at_base, Result) or (at_base.has_failed_its_test and not at_head.has_failed_its_test):
                continue
            if selected.kind == "correctness" or shapes_and_dtype(at_base.params) == shapes_and_dtype(at_head.params):
                for case in cases.make_cases(
                    selected, at_base, self._base_contracts.of(call.kernel), op, testbed.device
                ):
                    base_cases[case.id, case.caller] = case
        head_cases = cases.deduplicate(head_cases)
        paired = [case for case in head_cases if (case.id, case.caller) in base_cases]
        return head_cases, {case.id: base_cases[case.id, case.caller] for case in paired}

    def _run_stages(
        self,
        testbed: Testbed,
        base: Base,
        head_cases: list[Case],
        base_cases: Mapping[str, Case],
        affected: Mapping[str, str],
    ) -> Iterator[Result]:
        """Check and time cases made from recorded calls, as if both manifests declared them, and yield their results.

        `base_cases` has the base's version of each case by id, and `affected` says why each operator must run.
        """
        if not head_cases:
            return
        base = dataclasses.replace(base, head=dataclasses.replace(base.head, cases=head_cases))
        if base.project:
            paired = [base_cases[case.id] for case in head_cases if case.id in base_cases]
            base = dataclasses.replace(base, project=dataclasses.replace(base.project, cases=paired))
        testbed = dataclasses.replace(testbed, cases=head_cases, cases_elsewhere=[])
        context = plan_gate(
            testbed,
            base,
            strict_because=self._context.strict_because,
            repeat_command=self._context.repeat_command,
            affected=affected,
        )
        add_obligations(context)
        for stage in GATE_STAGES:
            yield from stage(context)

    def _judge_by_base_calls(self, failures: Sequence[Result], head_only: Mapping[str, Case]) -> Iterator[Result]:
        """Yield the failed results of calls that only the head can make, excusing those whose faults are old.

        The base cannot make a call after a change of signature, say. Such a failure passes if the base's tests call the
        same operator and show the same kinds of fault. `head_only` has the cases of these calls by id.
        """
        testbed, base = self._testbed, self._base
        failed_checks = {fault.check for result in failures for fault in get_faults(result)} - {"accuracy"}
        if not failed_checks:
            yield from failures
            return
        op_by_id = {result.id: _strip_module(head_only[result.id].operator.kernel.path) for result in failures}
        calls = [call for file in self._files.base_versions for call in file.on_base.calls]
        calls = [call for call in calls if _strip_module(call.kernel) in op_by_id.values()]
        selection, rehearsals = cases.select_and_rehearse(
            testbed, calls, lambda new: cases.rehearse_calls(testbed, new, base.tree)
        )
        base_cases = []
        for selected in selection:
            rehearsal, kernel = rehearsals[selected.call.key], selected.call.kernel
            if selected.kind == "correctness" and isinstance(rehearsal, Rehearsal):
                contract = self._base_contracts.of(kernel)
                base_cases += cases.make_cases(selected, rehearsal, contract, _strip_module(kernel), testbed.device)

        def check_at_base(slot: WorkerSlot, case: Case) -> Result:
            """Run on the base's kernel, for one case, the checks that failed at the head, and return the result."""
            request = replace(build_check_request(testbed, case, base.tree), checks=sorted(failed_checks), dump=None)
            return run_check_request(testbed, slot, request, base.tree)

        base_results = list(testbed.map_on_workers("checking the base", check_at_base, base_cases, testbed.hint))
        for result in failures:
            of_same_operator = [other for other in base_results if other.op == op_by_id[result.id]]
            yield excuse_faults_of_base_calls(result, of_same_operator, self._context.rules)

    def _refuse_new_exceptions(self, head_only: Collection[Case]) -> Iterator[Result]:
        """Yield a failure if the change adds `xfail`, `waive` or `loosen` settings for calls that only the head makes.

        These settings excuse a case from checks. `head_only` holds the cases of those calls, and only operators that
        the base's manifest already declares count. An `[[accept]]` entry can allow the addition.
        """
        weakenings = []
        for case in head_only:
            contract = self._base_contracts.of(case.operator.kernel.path)
            if contract.is_declared and case.kind == "correctness":
                before = contract.case(case.params)
                base_case = replace(case, xfail=before.xfail, waive=before.waive, loosen=before.loosen)
                weakenings += find_manifest_weakenings(case.operator.name, [base_case], [case], {}, {})
        return refuse_weakenings(self._context, weakenings)


def _is_base_unusable(failed_rehearsal: Result, is_new_test: bool) -> bool:
    """Return whether an operator call, replayed at the base, failed because the base cannot be run at all.

    `failed_rehearsal` is the result of that replay. A base that merely lacks the operator, or cannot import a test that
    the change adds (`is_new_test`), is not unusable.
    """
    if failed_rehearsal.reason == Reason.BAD_MANIFEST:
        return False
    if failed_rehearsal.reason == Reason.CANNOT_LOAD and is_new_test:
        return False
    return is_unusable(failed_rehearsal)


def _strip_module(kernel: str) -> str:
    """Return an operator's import path without its module, from which the change may have moved it."""
    return kernel.partition(":")[2]
