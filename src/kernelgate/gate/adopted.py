"""Gates the calls that adopted tests and benchmarks make.

The change's calls are made with the change's code and with the base's. Where it edits tests, so are the base's calls.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver import benchmarks, cases
from ..adoption.driver.cases import Choice, Rehearsed
from ..execution.pool import WorkerSlot
from ..judging.case import is_unusable
from ..judging.faults import faults_of
from ..judging.plan import Duty, Owed
from ..judging.tests import with_older_faults
from ..records.adoption import Lines, Rehearsal, SeenCall, joined_lines, shapes_of
from ..records.case import Caller, Case
from ..records.result import Reason, Result
from ..run.checking import check_one, check_request
from ..run.options import gate_command
from ..run.running import OpenRun
from ..run.testbed import Testbed
from .checkout import Base, runs_everything
from .review import refusals
from .revisions import Revisions
from .stages import Stages
from .survey import Survey
from .test_files import TestFiles
from .weakening import in_the_manifest

# Marks the case of a call that the base's tests make, since the change's may make the same call with other values.
_OF_THE_BASE = {"tests": "base"}


class AdoptedCalls:
    def __init__(self, run: OpenRun, files: TestFiles) -> None:
        self._run, self._files, self._discovery = run, files, files.discovery
        self._context, self._testbed, self._base = files.context, files.context.testbed, files.context.base
        self._contracts = self._base.head.contracts
        self._old_contracts = (self._base.project or self._base.head).contracts
        # By import path, why the change may affect each operator. Empty if it cannot.
        self._why: dict[str, str] = {}

    def results(self, owed_files: Sequence[Owed]) -> Iterator[Result]:
        discovery, files = self._discovery, self._files
        affected = {owed.case.test_file for owed in owed_files}
        is_filtered = self._testbed.options.ops or not self._testbed.options.takes_whole_operators
        calls = discovery.wanted(
            discovery.calls_of([file for file in discovery.files() if is_filtered or file in affected])
        )
        earlier = discovery.wanted([call for file in files.earlier for call in file.changed.calls])
        self._survey(calls + earlier)
        timed = discovery.wanted(discovery.calls_of(self._scripts(discovery.scripts())))
        earlier += discovery.wanted(self._calls_of_earlier_scripts())
        self._survey(timed + earlier)

        yield from self._of_the_change(calls + timed)
        yield from self._of_the_base([call for call in earlier if self._why[call.kernel]])
        ran = joined_lines(*(run.judged_lines for run in discovery.runs.values()))
        plan = self._testbed.plan
        plan.lines = [line for line in plan.lines if line.cause != Reason.WRAPPER_NOT_RUN or not line.is_among(ran)]

    def _survey(self, calls: Sequence[SeenCall]) -> None:
        """Find out whether the change affects these calls' operators, through their entries or their code."""
        first: dict[str, Case] = {}
        ran: dict[str, Lines] = defaultdict(dict)
        for call in (call for call in calls if call.kernel not in self._why):
            first.setdefault(call.kernel, cases.bare_case(self._testbed, call))
            ran[call.kernel] = joined_lines(ran[call.kernel], call.lines)
        testbed = dataclasses.replace(self._testbed, cases=list(first.values()), cases_elsewhere=[])
        survey = Survey(testbed, self._base, Revisions([], testbed.cases))
        for kernel, case in first.items():
            why = survey.reached_through(case.operator.name, ran[kernel])
            if not why and self._contracts.of(kernel) != self._old_contracts.of(kernel):
                why = "its manifest entry changed"
            self._why[kernel] = why

    def _scripts(self, scripts: Sequence[str]) -> list[str]:
        """Pick the scripts that are worth running. One of a folder must name an operator that the change affects."""
        base = self._base
        if runs_everything(base, self._testbed.options):
            return list(scripts)
        if base.has_only_prose and base.head.cases:  # with no other case, the run would have nothing to show
            return []
        affected = [kernel for kernel, why in self._why.items() if why]
        return [
            script
            for script in scripts
            if script in base.head.benchmarks
            or self._discovery.is_known(script)
            or benchmarks.names_any(base.work_tree, script, affected)
        ]

    def _calls_of_earlier_scripts(self) -> list[SeenCall]:
        """Run the base's version of the benchmarks that the change edits, so that it cannot shrink them unnoticed."""
        base, edited = self._base, self._files.hybrids.edited
        if not base.project or (self._testbed.options.shard or (1,))[0] != 1:
            return []
        folders = {Path(path).parent for path in edited - base.added}
        affected = [kernel for kernel, why in self._why.items() if why]
        scripts = [
            script
            for script in benchmarks.scripts_of(base.root, base.project.benchmarks)
            if Path(Caller(script, is_script=True).file).parent in folders
            if affected and (script in base.project.benchmarks or benchmarks.names_any(base.root, script, affected))
        ]
        return [call for _, ran in benchmarks.run_scripts(self._in_the_hybrid, scripts) for call in ran.calls]

    @property
    def _in_the_hybrid(self) -> Testbed:
        pool = dataclasses.replace(self._testbed.pool, tree=self._files.hybrids.change_with_old_tests)
        return dataclasses.replace(self._testbed, pool=pool)

    def _of_the_change(self, calls: Sequence[SeenCall]) -> Iterator[Result]:
        """Gate the calls of the operators that the change affects, and all that new or edited tests make."""
        testbed, base = self._testbed, self._files.hybrids.base_with_new_tests
        is_all = runs_everything(base, testbed.options)
        owed = [call for call in calls if is_all or self._why[call.kernel] or self._is_edited(call)]
        names = {self._discovery.name_of(call) for call in calls}
        choices, rehearsed = self._discovery.choose(owed)
        new, old = self._both_versions(choices, rehearsed, base)
        self._discovery.note_left_out(owed, new, rehearsed)
        new = self._run.extend(new, names)

        affected = {case.operator.name: self._why[case.operator.kernel.path] for case in new}
        unpaired = {case.id: case for case in new if case.id not in old}
        waiting = []
        for result in self._gated(testbed, base, new, old, affected):
            if result.id in unpaired and result.kind == "correctness" and result.verdict == "failed":
                waiting.append(result)
            else:
                yield result
        yield from self._beside_the_bases_calls(waiting, unpaired)
        yield from self._new_exceptions(unpaired.values())
        spared = {call.kernel: call for call in calls}
        for kernel in spared.keys() - {call.kernel for call in owed}:
            yield from self._context.judge(Owed(cases.bare_case(testbed, spared[kernel]), Duty.NOTHING), None, None)

    def _of_the_base(self, calls: Sequence[SeenCall]) -> Iterator[Result]:
        """Gate the calls that the base's tests and benchmarks make, where the change has edited those."""
        testbed, rules = self._in_the_hybrid, self._context.rules
        calls = [replace(call, params=call.params | _OF_THE_BASE) for call in calls]
        calls = [call for call in calls if not rules.accepts(self._discovery.name_of(call), "checks")]
        if not calls:
            return
        testbed.pool.stop()  # each tree has processes of its own, which hold the device's memory
        choices, rehearsed = cases.choose(testbed, calls, lambda new: cases.rehearse(testbed, new))
        choices = [choice for choice in choices if isinstance(rehearsed[choice.call.key], Rehearsal)]
        new, old = self._both_versions(choices, rehearsed, self._base)
        compared = [result for result in testbed.results.values() if result.comparisons]
        timed = [(result.op, result.mode, result.params | _OF_THE_BASE) for result in compared]
        new = [case for case in new if case.id in old and (case.operator.name, case.mode, case.params) not in timed]
        new = self._run.extend(new, ())
        for result in self._gated(testbed, self._base, new, old, {case.operator.name: "" for case in new}):
            yield replace(result, repeat=gate_command(testbed.options)) if result.id in old else result

    def _is_edited(self, call: SeenCall) -> bool:
        return call.caller.file in (self._files.hybrids.edited if call.caller.is_script else self._files.edited)

    def _both_versions(
        self, choices: Sequence[Choice], rehearsed: Mapping[str, Rehearsed], base: Base
    ) -> tuple[list[Case], dict[str, Case]]:
        """Give the change's case for each choice, and by id, the base's for those calls that it can make too."""
        testbed, calls = self._testbed, list({choice.call.key: choice.call for choice in choices}.values())
        at_base = {} if base.trouble else cases.rehearse(testbed, calls, base.tree)
        new: list[Case] = []
        old: dict[tuple[str, Caller], Case] = {}
        for choice in choices:
            call = choice.call
            ours, theirs = rehearsed[call.key], at_base.get(call.key)
            if isinstance(ours, Result) and isinstance(theirs, Rehearsal):
                ours = theirs  # so that the checks show what stops the change
            if isinstance(ours, Result):
                continue
            is_a_new_test = base is not self._base and self._is_edited(call)
            if theirs is None or (isinstance(theirs, Result) and _is_out_of_reach(theirs, is_a_new_test)):
                theirs = ours  # so that the stages say why the base cannot be run
            name = self._discovery.name_of(call)
            new += cases.cases_of(choice, ours, self._contracts.of(call.kernel), name, testbed.device)
            # A call that only the change's code gets right may mean something else to the base's.
            if isinstance(theirs, Result) or (theirs.has_failed_its_test and not ours.has_failed_its_test):
                continue
            if choice.kind == "correctness" or shapes_of(theirs.params) == shapes_of(ours.params):
                versions = cases.cases_of(choice, theirs, self._old_contracts.of(call.kernel), name, testbed.device)
                old |= {(case.id, case.caller): case for case in versions}
        new = cases.distinct(new)
        return new, {case.id: old[case.id, case.caller] for case in new if (case.id, case.caller) in old}

    def _gated(
        self, testbed: Testbed, base: Base, new: list[Case], old: Mapping[str, Case], affected: Mapping[str, str]
    ) -> Iterator[Result]:
        if not new:
            return iter(())
        project = base.project and dataclasses.replace(
            base.project, cases=[old[case.id] for case in new if case.id in old]
        )
        base = dataclasses.replace(base, head=dataclasses.replace(base.head, cases=new), project=project)
        testbed = dataclasses.replace(testbed, cases=new, cases_elsewhere=[])
        return Stages(testbed, base, self._context.strict_because, affected).results()

    def _beside_the_bases_calls(self, failures: Sequence[Result], unpaired: Mapping[str, Case]) -> Iterator[Result]:
        """Judge the failures of calls that the base cannot make, as after a change of signature, by its own calls."""
        testbed, base = self._testbed, self._base
        failed_checks = {fault.check for result in failures for fault in faults_of(result)} - {"accuracy"}
        names = {_unqualified(unpaired[result.id].operator.kernel.path) for result in failures if failed_checks}
        calls = [call for file in self._files.earlier for call in file.base.calls if _unqualified(call.kernel) in names]
        choices, rehearsed = cases.choose(testbed, calls, lambda new: cases.rehearse(testbed, new, base.tree))
        versions = []
        for choice in choices:
            rehearsal, kernel = rehearsed[choice.call.key], choice.call.kernel
            if choice.kind == "correctness" and isinstance(rehearsal, Rehearsal):
                contract = self._old_contracts.of(kernel)
                versions += cases.cases_of(choice, rehearsal, contract, _unqualified(kernel), testbed.device)

        def check(slot: WorkerSlot, case: Case) -> Result:
            request = replace(check_request(testbed, case, base.tree), checks=sorted(failed_checks), dump=None)
            return check_one(testbed, slot, request, base.tree)

        at_base = list(testbed.each("checking the base", check, versions, testbed.hint))
        for result in failures:
            name = _unqualified(unpaired[result.id].operator.kernel.path)
            yield with_older_faults(result, [other for other in at_base if other.op == name], self._context.rules)

    def _new_exceptions(self, unpaired: Collection[Case]) -> Iterator[Result]:
        """Refuse the exceptions that an old entry gains, where no case of the base's could show them."""
        weakenings = []
        for case in unpaired:
            contract = self._old_contracts.of(case.operator.kernel.path)
            if contract.is_declared and case.kind == "correctness":
                was = contract.case(case.params)
                old = replace(case, xfail=was.xfail, waive=was.waive, loosen=was.loosen)
                weakenings += in_the_manifest(case.operator.name, [old], [case], {}, {})
        return refusals(self._context, weakenings)


def _is_out_of_reach(at_base: Result, is_a_new_test: bool) -> bool:
    """Whether the base could not be run for a call, as opposed to lacking its operator or its signature."""
    if at_base.reason == Reason.BAD_MANIFEST or (at_base.reason == Reason.CANNOT_LOAD and is_a_new_test):
        return False
    return is_unusable(at_base)


def _unqualified(kernel: str) -> str:
    """Name an operator without its module, from which it may have been moved."""
    return kernel.partition(":")[2]
