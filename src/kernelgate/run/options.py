"""What a command was asked to do, and the command line that repeats one of its results."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..execution.opening import Demand
from ..execution.pool import Pool
from ..execution.process.supervisor import Limits
from ..manifest.selection import Selection
from ..records.case import CheckName, Device, Kind
from ..records.measurement import Target
from ..records.result import Reason, Result


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/commands.md explains each."""

    command: str
    kinds: tuple[Kind, ...]
    # What to run.
    manifest: Path | None = None
    ops: tuple[str, ...] = ()
    case_ids: tuple[str, ...] = ()
    keyword: str = ""
    last_failed: bool = False
    nightly: bool = False
    settings: tuple[str, ...] = ()
    seed: int = 0
    # This share's number, and how many there are.
    shard: tuple[int, int] | None = None
    # How to run it. None for `device` takes a GPU if there is one.
    device: Device | None = None
    workers: int | None = None
    address: str | None = None
    gpus: tuple[str, ...] = ()
    wait: float = 0.0
    timeout: float = 0.0
    compile_timeout: float = 0.0
    resume: bool = False
    store: str | None
    out: Path | None
    exit_first: bool = False
    pdb: bool = False
    show_output: bool = False
    # Of `correctness`. None for `checks` takes them all.
    checks: tuple[CheckName, ...] | None = None
    sanitize: bool = False
    dump: bool = False
    coverage: bool = False
    # Of `explore` and `mutate`.
    budget: float = 0.0
    write: bool = False
    min_score: float = 0.0
    survivors: Path | None = None
    # Of the commands that time.
    accept: bool = False
    require_baseline: bool = False
    peers: bool = False
    target: Target | None = None
    repeats: int = 0
    # Of `watch`.
    times: bool = False
    # Of `bisect`.
    good: str = ""
    bad: str = ""
    # Of `gate`.
    base: str = ""
    base_python: str | None = None
    run_all: bool = False
    strict: bool = False
    partial: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(self.kinds, self.ops, self.case_ids, self.nightly, every_operator=self.command == "gate")

    @property
    def takes_whole_operators(self) -> bool:
        return not (self.case_ids or self.keyword or self.settings or self.last_failed)

    @property
    def takes_several_models(self) -> bool:
        return len(self.gpus) > 1 or "all" in map(str.lower, self.gpus)


def demand_of(options: Options) -> Demand:
    """Say which workers the options ask for, or refuse a combination that cannot work."""
    is_debugging = options.pdb or options.show_output
    if is_debugging and options.workers:
        raise UsageError("--pdb and -s work only in this process; use --workers 0")
    workers = 0 if is_debugging else options.workers
    for flag, is_given in (("address", options.address), ("gpu", options.gpus)):
        if workers == 0 and is_given:
            raise UsageError(f"--workers 0 runs without Ray, so it cannot be used with --{flag}")
    if options.shard and (options.accept or options.takes_several_models):
        what = "--accept, as each share would write its own baseline" if options.accept else "several GPU models"
        raise UsageError(f"--shard cannot be used with {what}")
    if workers == 0 and options.sanitize:
        raise UsageError("--sanitize wraps worker processes, so it cannot be used with --workers 0, --pdb or -s")
    return Demand(
        device=options.device,
        models=options.gpus,
        workers=workers,
        address=options.address or os.environ.get("RAY_ADDRESS") or None,
        wait=options.wait,
        limits=Limits(options.timeout, options.compile_timeout),
        sanitize=options.sanitize,
        store=options.store and (options.store if "://" in options.store else os.path.abspath(options.store)),
        may_time=options.command not in ("correctness", "explore", "mutate"),
        debugs=options.pdb,
        shows_output=options.show_output,
    )


def gate_command(options: Options) -> str:
    """Give the command line that repeats a whole gate."""
    words = ["kernelgate", "gate", "--base", options.base]
    words += ["--base-python", options.base_python] if options.base_python else []
    words += ["--strict"] if options.strict else []
    return shlex.join(words)


def repeat_command(options: Options, pool: Pool, result: Result, sizes: Mapping[str, object]) -> str:
    words = ["kernelgate", "calibrate" if options.command == "calibrate" else result.kind]
    is_relative = result.reason in (Reason.DIFFERS_FROM_BASE, Reason.FELL_BACK)
    needs_the_base = result.kind == "perf" or result.verdict == "undecided" or is_relative
    if options.command == "gate" and needs_the_base:
        words = shlex.split(gate_command(options))
    words += ["--case", result.id, "--seed", str(options.seed), "--device", pool.kind.name]
    words += ["--gpu", pool.model] if options.gpus and pool.model else []
    settings = [
        *options.settings,
        *(f"{name}={size if str(size).isidentifier() else json.dumps(size)}" for name, size in sizes.items()),
    ]
    words += [word for setting in settings for word in ("--set", setting)]
    if not pool.kind.needs_gpu and options.command != "calibrate":
        words += ["--target", options.target or "none"]
    words += ["--sanitize"] if options.sanitize else []
    words += ["--manifest", str(options.manifest)] if options.manifest else []
    words += ["--address", options.address] if options.address else []
    if result.reason == Reason.TIMED_OUT:
        words += ["--timeout", f"{options.timeout:g}", "--compile-timeout", f"{options.compile_timeout:g}"]
    return shlex.join(words)
