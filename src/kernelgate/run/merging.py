"""Implements `kernelgate merge`: reads the shards' runs, joins them, and reports the whole like any other run."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..judging.run import blocking_gaps_as_results, exit_code
from ..records.plan import Plan
from ..records.run import Run
from ..report.overview import distinguish_results_by_hardware
from ..store.runs import read_run
from .command_options import MergeOptions
from .outputs import find_run_file, open_outputs
from .session import open_pytest_session
from .sharding import merge_shards


def merge(shards: Sequence[Path], out: Path | None, store: str | None, root: Path, verbose: bool = False) -> int:
    """Join the runs in the files or folders `shards`, write the whole run's reports, and return its exit code."""
    paths_by_target = {path.resolve(): path for path in map(find_run_file, shards)}
    run, plan = _read_and_merge(list(paths_by_target.values()))
    kinds = tuple({result.kind for result in run.results})
    options = MergeOptions(kinds=kinds, out=out, store=store, coverage=bool(run.coverage), verbose=verbose)
    outputs = open_outputs(root, options)
    if (outputs.folder / "run.json").resolve() in paths_by_target:
        raise UsageError(f"--out: the reports would overwrite one of the shards, in {outputs.folder}")
    outputs.clear()
    with open_pytest_session(options, outputs.pytest_cache) as session:
        session.describe_commit(run.commit, run.dirty, root)
        session.describe_machine(run.environment)
        for result in (*distinguish_results_by_hardware(run).results, *blocking_gaps_as_results(plan, run.gaps)):
            session.record(result)
        is_stored = outputs.publish(run, session.finish())
    return exit_code(run.command, run.verdict, is_stored)


def _read_and_merge(paths: list[Path]) -> tuple[Run, Plan]:
    """Read the run.json files of the jobs among which a run was split, and merge them into one run.

    Return that run, and the record of all that it had to judge. A file that does not exist gets a note in the run, but
    if none exists, UsageError is raised.
    """
    # A job that never started, or was killed, has left nothing.
    absent = [path for path in paths if not os.path.exists(path)]
    if absent == paths:
        raise UsageError(f"there is no shard to merge: {paths[0]} does not exist")
    run, plan = merge_shards({str(path): read_run(path) for path in paths if path not in absent})
    notes = [*run.notes, *(f"{path} does not exist." for path in absent)]
    return msgspec.structs.replace(run, notes=notes), plan
