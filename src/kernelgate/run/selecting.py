"""Loads a run's project, selects its cases by the flags, and refuses a flag that matches nothing."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from .. import backends
from ..errors import UsageError, suggest
from ..manifest import project as projects
from ..manifest.overrides import parse_overrides
from ..records.case import BUILT_IN_CHECKS, Case
from .options import Options
from .session import PytestSession


def load_project(options: Options, may_be_empty: bool) -> projects.Project:
    """Find and load the manifest, with --set applied. With `may_be_empty`, it need not exist yet."""
    locate = projects.locate_or_choose if may_be_empty else projects.locate
    root, manifest = locate(Path.cwd(), options.manifest)
    overrides = parse_overrides(options.settings)
    return projects.load(root, manifest, backends.device_kinds(), overrides, options.seed, may_be_empty=may_be_empty)


def require_known_checks(options: Options, project: projects.Project) -> None:
    """Raise UsageError if --check names a check that is neither built in nor the project's."""
    known_checks = [name for name in (*BUILT_IN_CHECKS, *project.own_checks) if name != "sanitizer"]
    for name in options.checks or ():
        if name not in known_checks:
            raise UsageError(f"--check: there is no check {name!r}; {suggest(name, known_checks)}")


def pick_manifest_cases(options: Options, project: projects.Project) -> list[Case]:
    """Return the manifest's test cases that --op, --case and --nightly select.

    A flag that matches nothing raises UsageError, unless the project also takes cases from its own tests, since those
    are found only later.
    """
    if project.adopts:
        return options.selection.pick(project.cases)
    return options.selection.require(project.cases)


class SelectedCases:
    """The cases that a run's flags have selected so far. Adopted cases are added as their tests reveal them."""

    def __init__(self, options: Options, project: projects.Project, session: PytestSession, may_grow: bool) -> None:
        self._options = options
        self._session = session
        self._known_operators = {case.operator.name for case in project.cases}
        # Whether adopted cases may be added. The flags may then name operators and cases that the manifest lacks.
        self.may_grow = may_grow
        # The cases with which each testbed starts.
        self.initial: list[Case] = []
        # The adopted cases that were added to a testbed after it had opened.
        self.discovered: list[Case] = []

    @property
    def all(self) -> list[Case]:
        """All the run's test cases: those chosen at its start, then those found by running the project's own tests."""
        return [*self.initial, *self.discovered]

    def select_initial(self, candidates: Sequence[Case]) -> None:
        """Filter the `candidates` by pytest's -k and --lf, and store those kept as the run's initial test cases.

        Raise UsageError if that removes them all and no further cases can be found later.
        """
        self.initial = self._session.select(candidates)
        if candidates and not self.initial and not self.may_grow:
            raise self._keyword_error()

    def add_discovered(self, cases: Sequence[Case], operators: Iterable[str], taken_ids: Collection[str]) -> list[Case]:
        """Add `cases`, which were found by running the project's own tests, to the selection, and return those added.

        Cases that the command line filters out, or whose id is in `taken_ids`, are left out. `operators` names all the
        operators that the tests were seen to call, against which --op is validated.
        """
        self._known_operators.update(operators)
        candidates = [case for case in self._options.selection.pick(cases) if case.id not in taken_ids]
        selected = self._session.select(candidates) if candidates else []
        self.discovered += selected
        return selected

    def require_flags_matched(self, case_ids: set[str]) -> None:
        """Raise UsageError if --op, --case or -k matched nothing. Call it once all the run's `case_ids` are known."""
        options = self._options
        unknown_operators = set(options.ops) - self._known_operators
        if unknown_operators:
            op = min(unknown_operators)
            raise UsageError(f"--op: the project has no operator {op!r}; {suggest(op, self._known_operators)}")
        unknown_ids = set(options.case_ids) - case_ids
        if unknown_ids:
            kinds = " or ".join(options.kinds)
            raise UsageError(f"--case: no {kinds} case has the id {min(unknown_ids)!r}; its test may have changed")
        if options.keyword and not case_ids:
            raise self._keyword_error()

    def _keyword_error(self) -> UsageError:
        """Return the error that says that -k matches no case."""
        return UsageError(f"no case is selected: -k {self._options.keyword!r} matches no id")
