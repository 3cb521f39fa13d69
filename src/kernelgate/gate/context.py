"""Holds what the stages of a gate on one testbed share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..judging.case import Rules, judge_case
from ..judging.plan import Duty, PlannedCase
from ..records.result import Result
from ..run.testbed import Testbed
from .base_side import BaseSide
from .checkout import Base
from .obstacles import ObstacleFinder
from .revisions import Revisions
from .survey import Survey


@dataclass
class GateContext:
    """The plan of a gate on one testbed, and the means to carry it out. `planning.plan_gate` builds it."""

    testbed: Testbed
    base: Base
    revisions: Revisions
    survey: Survey
    # The operators and test files that must run, each with the reason.
    affected: Mapping[str, str]
    plan: list[PlannedCase]
    obstacles: ObstacleFinder
    base_side: BaseSide
    # Why a failure that the base shares blocks too. Empty if it does not.
    strict_because: str
    # The command line that repeats the whole gate. Empty in a watch, which only compares speed.
    repeat_command: str
    # Whether any kernel has given an answer in this run. Stages set it, and it is the only field that they change.
    machine_works: bool

    @property
    def rules(self) -> Rules:
        """The run-wide facts that bear on each case's verdict, such as --strict and the new `[[accept]]` entries.

        They also name the hardware, and say whether any kernel has run successfully so far.
        """
        hardware = self.testbed.environment.hardware
        return Rules(hardware, self.strict_because, self.base.new_acceptances, self.machine_works)

    @property
    def planned_test_files(self) -> list[PlannedCase]:
        """The test files that the plan says must be run."""
        return [planned for planned in self.plan if planned.case.test_file and planned.duty is Duty.CHECK]

    def pending(self, *duties: Duty) -> list[PlannedCase]:
        """List the planned cases that have no result yet and whose planned action is one of `duties`.

        The actions are to skip, import, check or time a case. The cases of other shards are left out.
        """
        open_ids = self.testbed.owed - self.testbed.results.keys()
        return [planned for planned in self.plan if planned.duty in duties and planned.case.id in open_ids]

    def judge(self, planned: PlannedCase, base: Result | None, head: Result | None) -> Iterator[Result]:
        """Yield a planned case's final result, given the results of running it at the base and at the head.

        A case that times a backward pass which neither side has yields nothing, and is no longer expected to.
        """
        if result := judge_case(planned, base, head, self.rules):
            yield result
        else:
            self.testbed.owed.discard(planned.case.id)

    def find_base_obstacle(self, planned: PlannedCase) -> Result | None:
        """Return an error result that says why the base cannot run a case, or None if nothing prevents that."""
        obstacle = self.obstacles.find_at_base(planned.for_base) if planned.for_base else None
        if not obstacle:
            return None
        return self.testbed.result(planned.case, "error", obstacle.message, reason=obstacle.reason)

    def is_skip_hiding_import_error(self, planned: PlannedCase, head: Result) -> bool:
        """Return whether a case was skipped for its hardware requirements, while its operator fails to import."""
        if head.verdict != "skipped" or not planned.case.requires:
            return False
        return self.survey.traces.imports[planned.case.operator.name].result.verdict in ("failed", "error")

    def judge_import(self, planned: PlannedCase) -> Iterator[Result]:
        """Yield the result of a case that cannot run on this device, judged by whether its operator imports."""
        planned = replace(planned, duty=Duty.IMPORT)
        if planned.case.test_file:  # a file of tests for a GPU need not import without one
            return self.judge(planned, None, self.testbed.result(planned.case, "passed", ""))
        head = self.survey.traces.imports[planned.case.operator.name].result
        base = None
        if head.verdict != "passed" and planned.at_base:
            base = self.find_base_obstacle(planned) or self.obstacles.import_at_base(planned.at_base).result
        details = {"reason": head.reason, "findings": head.findings, "output": head.output}
        return self.judge(planned, base, self.testbed.result(planned.case, head.verdict, head.message, **details))
