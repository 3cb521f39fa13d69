"""Keeps how the base's tests ended, so that later gates against the same commit need not import and run them again.

Only passes and the project's own skips are kept, and they serve only a file in which the head fails no test. So a
failure is always compared with a fresh run of the base.
"""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ..records.adoption import FileRun
from ..records.case import Case
from ..records.result import Finding, Reason, Result
from ..run.caching import digest_environment, digest_value
from ..run.testbed import Testbed
from .checkout import Base

_FORMAT = 1
# Any other reason may be the machine's doing.
_LASTING_REASONS = (None, Reason.SKIPPED_BY_PROJECT, Reason.NOT_APPLICABLE)


class _StoredRun(Struct, frozen=True):
    """The run of some tests of one file at the base."""

    format: int
    run: FileRun


class BaseTestCache:
    """Reads and writes the base's runs of adopted test files, for one testbed."""

    def __init__(self, testbed: Testbed, base: Base) -> None:
        self._testbed = testbed
        self._base = base

    def applies_to(self, case: Case, head_run: FileRun) -> bool:
        """Return whether a file's run at the base may be stored and reused, given its run at the head."""
        base = self._base
        if base.trouble or base.borrows_manifest or base.python:  # more than its commit decides what it does
            return False
        return case.is_adopted_file and _is_lasting(head_run)

    def get(self, case: Case, tests: Sequence[str] | None) -> FileRun | None:
        """Return the base's stored run of these tests of a file, or None if there is none."""
        stored = next(self._testbed.cache.read_copies(self._name(case, tests), _StoredRun, _FORMAT), None)
        return stored.run if stored else None

    def add(self, case: Case, tests: Sequence[str] | None, ran: FileRun) -> None:
        """Store the base's run of these tests of a file, if another run would end in the same way."""
        if _is_lasting(ran):
            outcomes = [replace(outcome, lines={}, calls=[]) for outcome in ran.outcomes]
            stored = _StoredRun(_FORMAT, FileRun(ran.result, ran.collected, outcomes))
            self._testbed.cache.write(self._name(case, tests), stored)

    def _name(self, case: Case, tests: Sequence[str] | None) -> str:
        """Return the name of a run's record, which covers all that the run depends on."""
        return f"base-tests-{digest_value([self._surroundings, case.test_file, case.gpus, tests])}"

    @cached_property
    def _surroundings(self) -> str:
        """A digest of the base's code, and of what it runs with."""
        testbed = self._testbed
        folder = self._base.work_tree.relative_to(self._base.repository)
        machine = digest_environment(testbed), testbed.environment.hardware, testbed.pool.targets
        return digest_value([self._base.commit, str(folder), machine])


def _is_lasting(ran: FileRun) -> bool:
    """Return whether each test of a run has passed, or was skipped by the project."""
    endings: list[Result | Finding] = [ran.result, *(outcome.finding for outcome in ran.outcomes)]
    return all(ending.verdict in ("passed", "skipped") and ending.reason in _LASTING_REASONS for ending in endings)
