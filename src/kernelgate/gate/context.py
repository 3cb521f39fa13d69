"""What the stages of a gate on one GPU model share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..judging.case import Rules, judge_case
from ..judging.plan import Duty, Owed
from ..records.result import Result
from ..run.testbed import Testbed
from .base_side import BaseSide
from .checkout import Base
from .survey import Survey


@dataclass
class Context:
    testbed: Testbed
    base: Base
    survey: Survey
    base_side: BaseSide
    # Why a failure that the base shares blocks too. Empty if it does not.
    strict_because: str
    # Whether any kernel has given an answer in this run.
    machine_works: bool

    @property
    def rules(self) -> Rules:
        hardware = self.testbed.environment.hardware
        return Rules(hardware, self.strict_because, self.base.new_acceptances, self.machine_works)

    def pending(self, plan: Sequence[Owed], *duties: Duty) -> list[Owed]:
        """Keep the cases with these duties that are owed here, and have no result yet."""
        open_ids = self.testbed.owed - self.testbed.results.keys()
        return [owed for owed in plan if owed.duty in duties and owed.case.id in open_ids]

    def judge(self, owed: Owed, base: Result | None, head: Result | None) -> Iterator[Result]:
        """Yield a case's result, unless it turns out that there is no such case."""
        if result := judge_case(owed, base, head, self.rules):
            yield result
        else:
            self.testbed.owed.discard(owed.case.id)

    def obstacle(self, owed: Owed) -> Result | None:
        """Give a result that says why the base cannot run a case, if it cannot."""
        found = owed.for_base and self.survey.obstacle_at_base(owed.for_base)
        return self.testbed.result(owed.case, "error", found.message, reason=found.reason) if found else None

    def does_not_import(self, owed: Owed, head: Result) -> bool:
        """Whether a case was skipped for its hardware, before its operator was imported, and that import fails."""
        is_skipped = head.verdict == "skipped" and bool(owed.case.requires)
        return is_skipped and self.survey.loading(owed.case.operator.name).verdict in ("failed", "error")

    def judge_import(self, owed: Owed) -> Iterator[Result]:
        """Judge a case that cannot run here by whether its operator imports."""
        owed = replace(owed, duty=Duty.IMPORT)
        if owed.case.test_file:  # a file of tests for a GPU need not import without one
            return self.judge(owed, None, self.testbed.result(owed.case, "passed", ""))
        head, base = self.survey.loading(owed.case.operator.name), None
        if head.verdict != "passed" and owed.at_base:
            base = self.obstacle(owed) or self.survey.loading_at_base(owed.at_base).result
        details = {"reason": head.reason, "findings": head.findings, "output": head.output}
        return self.judge(owed, base, self.testbed.result(owed.case, head.verdict, head.message, **details))
