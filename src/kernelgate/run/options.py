"""Defines the options that every run has. `command_options.py` adds each command's own."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ..errors import UsageError
from ..execution.pool_options import PoolOptions
from ..execution.process.supervisor import TimeLimits
from ..manifest.selection import Selection
from ..records.case import CheckName, Device, Kind
from ..records.plan import Plan
from ..records.result import Result
from ..records.targets import Target, TargetChoice


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command-line options that all runs share. docs/commands.md explains each flag.

    Each command has a subclass, which adds its own flags. Where its runs differ from the usual, the subclass overrides
    a class variable or a method of this class, so that no stage has to ask which command is running.
    """

    # Whether the command may time kernels. If not, a GPU may be given more workers than there are cores.
    may_time: ClassVar[bool] = True
    # Whether --resume can finish a run of the command that was aborted.
    is_resumable: ClassVar[bool] = False
    # Whether an operator that has only nightly cases still gets the smallest of them.
    selects_every_operator: ClassVar[bool] = False
    # Whether checks record their kernel launches even where no line has changed.
    always_records_launches: ClassVar[bool] = False
    # Whether the report says what the run left out of the manifest.
    reports_scope: ClassVar[bool] = True
    # Whether the run is added to the store's history.
    is_kept_in_history: ClassVar[bool] = True
    # Whether the previous run's reports are deleted as this run starts.
    deletes_old_reports: ClassVar[bool] = True
    # Whether the command has the flag --target.
    accepts_target: ClassVar[bool] = True
    # The fields that a resumed run may change. They say how or where the cases run, but not what is asked of them.
    may_change_on_resume: ClassVar[tuple[str, ...]] = (
        *("resume", "workers", "address", "wait", "timeout", "compile_timeout"),
        *("out", "store", "exit_first", "last_failed", "pdb", "show_output", "dump", "verbose"),
    )

    # The command's name, which labels the run and its folders.
    command: str

    # What to run.
    kinds: tuple[Kind, ...]
    manifest: Path | None = None
    ops: tuple[str, ...] = ()
    case_ids: tuple[str, ...] = ()
    keyword: str = ""
    last_failed: bool = False
    nightly: bool = False
    settings: tuple[str, ...] = ()
    seed: int = 0
    # This shard's number, counted from 1, and the number of shards.
    shard: tuple[int, int] | None = None

    # Where to run it. None for `device` takes a GPU if there is one.
    device: Device | None = None
    workers: int | None = None
    address: str | None = None
    gpus: tuple[str, ...] = ()
    wait: float = 0.0

    # How to check and time a case. None for `checks` takes them all.
    checks: tuple[CheckName, ...] | None = None
    sanitize: bool = False
    dump: bool = False
    targets: TargetChoice = field(default_factory=TargetChoice)
    # What the launches of the project's tests are compiled for without a GPU. It is set once the manifest is read.
    target: Target | None = None
    peers: bool = False
    timeout: float = 0.0
    compile_timeout: float = 0.0

    # How the run starts, stops and reports.
    resume: bool = False
    exit_first: bool = False
    pdb: bool = False
    show_output: bool = False
    verbose: bool = False
    store: str | None
    out: Path | None

    @property
    def selection(self) -> Selection:
        """The filter that --op, --case and --nightly put on the manifest's cases."""
        return Selection(self.kinds, self.ops, self.case_ids, self.nightly, every_operator=self.selects_every_operator)

    @property
    def takes_whole_operators(self) -> bool:
        """Whether each selected operator keeps all its cases, which --case, -k, --set and --lf would prevent."""
        return not (self.case_ids or self.keyword or self.settings or self.last_failed)

    @property
    def takes_several_models(self) -> bool:
        """Whether --gpu asks for more than one GPU model."""
        return len(self.gpus) > 1 or "all" in map(str.lower, self.gpus)

    @property
    def selects_calls_to_time(self) -> bool:
        """Whether this command picks benchmark cases from the kernel calls of the project's own tests and scripts."""
        return "perf" in self.kinds

    @property
    def optional_outputs(self) -> set[str]:
        """The names of the output files that this run writes and that not every run does."""
        return {"benchmark.json"} if "perf" in self.kinds else set()

    @property
    def verdict_flags(self) -> tuple[object, ...]:
        """The values of the flags that can change a verdict. All shards of one run must agree on them."""
        return self.checks, self.sanitize, self.targets

    @property
    def second_python(self) -> str | None:
        """The other Python under which some workers run, if any. Its packages must not change before a --resume."""
        return None

    @property
    def notes_on_abort(self) -> list[str]:
        """The command's own notes for the report of a run that was aborted."""
        return []

    def new_plan(self) -> Plan:
        """Return a new, empty record of the cases, operators and lines that a run of this command must judge."""
        return Plan(self.command)

    def repeat_prefix(self, result: Result) -> list[str]:
        """Return the first words of a command line with which the user can reproduce `result`, as a list.

        They are `kernelgate`, the subcommand, and any flags of that subcommand's own.
        """
        return ["kernelgate", result.kind]


def describe_workers(options: Options) -> PoolOptions:
    """Return the devices and workers that the options ask for. Raise UsageError for flags that contradict."""
    is_debugging = options.pdb or options.show_output
    if is_debugging and options.workers:
        raise UsageError("--pdb and -s work only in this process; use --workers 0")
    workers = 0 if is_debugging else options.workers
    if workers == 0 and (options.address or options.gpus):
        flag = "--address" if options.address else "--gpu"
        raise UsageError(f"--workers 0 runs without Ray, so it cannot be used with {flag}")
    if options.shard and options.takes_several_models:
        raise UsageError("--shard cannot be used with several GPU models")
    if workers == 0 and options.sanitize:
        raise UsageError("--sanitize wraps worker processes, so it cannot be used with --workers 0, --pdb or -s")
    store = options.store
    if store and "://" not in store:
        store = os.path.abspath(store)
    return PoolOptions(
        device=options.device,
        models=options.gpus,
        workers=workers,
        address=options.address or os.environ.get("RAY_ADDRESS") or None,
        wait=options.wait,
        limits=TimeLimits(options.timeout, options.compile_timeout),
        sanitize=options.sanitize,
        store=store,
        may_time=options.may_time,
        debugs=options.pdb,
        shows_output=options.show_output,
    )
