"""Defines each command's own options, and how its runs differ from the usual. docs/commands.md explains each flag."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ..records.case import Kind, Precision
from ..records.plan import Plan
from ..records.result import Reason, Result
from .options import Options


@dataclass(frozen=True, kw_only=True)
class _CoverageOptions(Options):
    """The options of a command that can report which lines of the kernels its cases reach."""

    coverage: bool = False

    @property
    def optional_outputs(self) -> set[str]:
        """The names of the optional output files, which with --coverage include the LCOV file."""
        names = super().optional_outputs
        if self.coverage:
            names.add("coverage.info")
        return names


@dataclass(frozen=True, kw_only=True)
class CorrectnessOptions(_CoverageOptions):
    """The options of `kernelgate correctness`."""

    may_time = False
    is_resumable = True

    command: str = "correctness"
    kinds: tuple[Kind, ...] = ("correctness",)


@dataclass(frozen=True, kw_only=True)
class PerfOptions(Options):
    """The options of `kernelgate perf`."""

    is_resumable = True

    command: str = "perf"
    kinds: tuple[Kind, ...] = ("perf",)
    accept: bool = False
    require_baseline: bool = False

    @property
    def verdict_flags(self) -> tuple[object, ...]:
        """The values of the flags that can change a verdict, including --require-baseline.

        If a run is split among several jobs, they must all agree on these.
        """
        return *super().verdict_flags, self.require_baseline

    @property
    def notes_on_abort(self) -> list[str]:
        """The note that an aborted --accept has left the baseline unchanged."""
        return ["The baseline is as it was."] if self.accept else []

    def new_plan(self) -> Plan:
        """Return a new record of what this run must judge, still without cases, which notes --require-baseline.

        With that flag, every benchmark case must have a stored baseline to be compared with.
        """
        return Plan(self.command, requires_baseline=self.require_baseline)


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    """The options of `kernelgate gate`."""

    is_resumable = True
    selects_every_operator = True
    # A gate compares each case's launches with those at the base.
    always_records_launches = True

    command: str = "gate"
    kinds: tuple[Kind, ...] = ("correctness", "perf")
    base: str
    base_python: str | None = None
    run_all: bool = False
    strict: bool = False
    partial: bool = False

    @property
    def repeat_command(self) -> str:
        """The command line that repeats the whole gate."""
        return shlex.join(self._command_words())

    @property
    def verdict_flags(self) -> tuple[object, ...]:
        """The values of the flags that can change a verdict, including those that only `kernelgate gate` has.

        If a run is split among several jobs, they must all agree on these.
        """
        return *super().verdict_flags, self.strict, self.run_all, self.partial, bool(self.base_python)

    @property
    def second_python(self) -> str | None:
        """The Python interpreter that runs the merge base's code, if --base-python names one, and else None."""
        return self.base_python

    def new_plan(self) -> Plan:
        """Return a new record of what this run must judge, still without cases, which notes --partial.

        That flag says that another CI job judges whatever this job's device cannot.
        """
        return Plan(self.command, is_partial=self.partial)

    def repeat_prefix(self, result: Result) -> list[str]:
        """Return the first words of a command line with which the user can reproduce `result`, as a list.

        It is `kernelgate gate` with its flags if the result is a timing, is undecided or depends on the merge base.
        Otherwise it is the plain correctness command.
        """
        is_relative_to_base = result.reason in (Reason.DIFFERS_FROM_BASE, Reason.FELL_BACK)
        if result.kind == "perf" or result.verdict == "undecided" or is_relative_to_base:
            return self._command_words()
        return super().repeat_prefix(result)

    def _command_words(self) -> list[str]:
        """Return the words of the `kernelgate gate` command line, with the flags that say how to treat the base."""
        words = ["kernelgate", self.command, "--base", self.base]
        if self.base_python:
            words += ["--base-python", self.base_python]
        if self.strict:
            words.append("--strict")
        return words


@dataclass(frozen=True, kw_only=True)
class BisectOptions(Options):
    """The options of `kernelgate bisect`."""

    # A bisection speaks of one case, and never of the manifest.
    reports_scope = False

    command: str = "bisect"
    kinds: tuple[Kind, ...] = ("correctness", "perf")
    good: str
    bad: str = "HEAD"


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(Options):
    """The options of `kernelgate calibrate`."""

    accepts_target = False

    command: str = "calibrate"
    kinds: tuple[Kind, ...] = ("perf",)
    repeats: int

    def repeat_prefix(self, result: Result) -> list[str]:
        """Return the first words of the command line that repeats `result`, which is another calibration."""
        return ["kernelgate", self.command]


@dataclass(frozen=True, kw_only=True)
class AdoptOptions(Options):
    """The options of `kernelgate adopt`."""

    is_resumable = True
    may_change_on_resume = (*Options.may_change_on_resume, "pytest_arguments", "programs")

    command: str = "adopt"
    kinds: tuple[Kind, ...] = ("correctness",)
    pytest_arguments: tuple[str, ...] = ()
    # The value of each --run: a Python file with its arguments.
    programs: tuple[str, ...] = ()

    @property
    def selects_calls_to_time(self) -> bool:
        """Whether benchmark cases are picked from the kernel calls of the project's own tests, which is always so.

        `kernelgate adopt` times nothing, but its summary says how each operator will be timed.
        """
        return True


@dataclass(frozen=True, kw_only=True)
class WatchOptions(_CoverageOptions):
    """The options of `kernelgate watch`. With --perf, `kinds` includes "perf"."""

    is_kept_in_history = False
    # A watch withdraws the verdicts in its reports instead, since a program that follows them must always find them.
    deletes_old_reports = False

    command: str = "watch"
    kinds: tuple[Kind, ...] = ("correctness",)


@dataclass(frozen=True, kw_only=True)
class ExploreOptions(_CoverageOptions):
    """The options of `kernelgate explore`."""

    may_time = False

    command: str = "explore"
    kinds: tuple[Kind, ...] = ("correctness",)
    # In seconds, for each operator.
    budget: float
    write: bool = False


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    """The options of `kernelgate verify`."""

    is_resumable = True
    # Candidates are no part of a project's history.
    is_kept_in_history = False

    command: str = "verify"
    kinds: tuple[Kind, ...] = ("correctness",)
    peers: bool = True
    reference: Path
    candidates: tuple[Path, ...]
    json: bool = False
    allow_torch: bool = False
    precision: Precision | None = None
    compiles_reference: bool = True

    def repeat_prefix(self, result: Result) -> list[str]:
        """Return the first words of the command line that verifies the candidate of `result` again."""
        files = [self.reference, *(candidate for candidate in self.candidates if candidate.stem == result.op)]
        words = ["kernelgate", self.command, *map(str, files)]
        if self.allow_torch:
            words.append("--allow-torch")
        if self.precision:
            words += ["--precision", self.precision]
        return words


@dataclass(frozen=True, kw_only=True)
class MutateOptions(Options):
    """The options of `kernelgate mutate`."""

    may_time = False

    command: str = "mutate"
    kinds: tuple[Kind, ...] = ("correctness",)
    base: str = ""
    min_score: float = 0.0
    survivors: Path | None = None

    @property
    def optional_outputs(self) -> set[str]:
        """The names of the optional output files, which include the list of mutants."""
        return super().optional_outputs | {"mutants.json"}


@dataclass(frozen=True, kw_only=True)
class MergeOptions(_CoverageOptions):
    """The options of `kernelgate merge`. Its `kinds` and `coverage` say what the shards' results hold."""

    command: str = "merge"
