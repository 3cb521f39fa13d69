"""Correctness cases, several processes to a device."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ...compare.known_failures import allowing_for_known_failures
from ...records.case import Case, CheckName
from ...records.result import Result
from ...records.task import Reply
from ...report.wording import describe_params
from ...runner.pool import Lane
from .job import Job
from .shrinking import shrink

# One fault tends to fail many sizes, and they would all shrink to the same one.
_MOST_SHRUNK_AN_OPERATOR = 2


@dataclass(frozen=True)
class Checking:
    job: Job
    # None: all of them.
    checks: list[CheckName] | None = None
    dump: Path | None = None

    def run(self, cases: list[Case]) -> None:
        job, cases = self.job, self.job.missing(cases)
        job.progress.begin("checking", len(cases))
        to_shrink: list[tuple[Case, Result]] = []
        shrunk: Counter[str] = Counter()
        for case, reply in self._replies(cases):
            job.progress.advance()
            result = allowing_for_known_failures(case, job.result_of(reply), job.pool.device, self.checks is None)
            # Each step towards a hang would take the whole time limit.
            can_shrink = case.shrinks_to and result.verdict == "failed" and result.seconds < job.arguments.timeout
            if can_shrink and shrunk[result.op] < _MOST_SHRUNK_AN_OPERATOR:
                shrunk[result.op] += 1
                to_shrink.append((case, result))
                if job.arguments.exit_first:
                    break
            else:
                job.record(result)
        if to_shrink:
            job.progress.begin("shrinking", len(to_shrink))
            for result in job.pool.shared(lambda lane, each: self._shrunk(lane, *each), to_shrink):
                job.progress.advance()
                job.record(result)

    def _replies(self, cases: list[Case]) -> Iterator[tuple[Case, Reply]]:
        def check(lane: Lane, case: Case) -> tuple[Case, Reply]:
            return case, self._check(lane, case, self.dump)

        def is_large(case: Case) -> bool:
            return self.job.pool.device == "cuda" and any(needs.memory_gb for needs in case.requires)

        alone = [case for case in cases if is_large(case)]
        if shared := [case for case in cases if not is_large(case)]:
            for case, reply in self.job.pool.shared(check, shared, self.job.hint):
                if reply.trouble == "out of memory":
                    alone.append(case)
                else:
                    yield case, reply
        if alone:
            yield from self.job.pool.alone(check, alone, self.job.hint)

    def _check(self, lane: Lane, case: Case, dump: Path | None = None) -> Reply:
        return lane.run(replace(self.job.task(case, "check"), checks=self.checks, dump=str(dump) if dump else None))

    def _shrunk(self, lane: Lane, case: Case, result: Result) -> Result:
        small, failure = shrink(case, result, lambda each: self._check(lane, each).result)
        if small.id == case.id:
            return result
        sizes = {name: small.params[name] for name in case.shrinks_to}
        message = f"{result.message}\nshrunk to {describe_params(sizes)}: {failure.message}"
        return replace(result, message=message, repeat=self.job.repeat_command(failure, sizes))
