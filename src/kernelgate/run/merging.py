"""`kernelgate merge`: reads the shares, and reports their run as any other is reported."""

import os
import platform
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from ..errors import UsageError
from ..judging.run import exit_code, undecided_as_results
from ..report.overview import for_display
from ..store.runs import read_run
from .options import Options
from .outputs import Outputs
from .session import Session
from .sharding import merged


def merge(shares: Sequence[Path], out: Path | None, store: str | None, root: Path) -> int:
    named = [share / "run.json" if share.is_dir() else share for share in shares]
    paths = list({path.resolve(): path for path in named}.values())
    # A job that never started, or was killed, has left nothing.
    absent = [path for path in paths if not os.path.exists(path)]
    if absent == paths:
        raise UsageError(f"there is no share to merge: {paths[0]} does not exist")
    run, plan = merged({str(path): read_run(path) for path in paths if path not in absent})
    run = msgspec.structs.replace(run, notes=[*run.notes, *(f"{path} does not exist." for path in absent)])
    kinds = tuple({result.kind for result in run.results})
    options = Options(command="merge", kinds=kinds, out=out, store=store, coverage=bool(run.coverage))
    outputs = Outputs(root, options)
    if (outputs.folder / "run.json").resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"--out: the reports would overwrite one of the shares, in {outputs.folder}")
    outputs.clear()
    with closing(Session(options, outputs.cache)) as session:
        session.commit_info = {"id": run.commit, "dirty": run.dirty, "project": root.name}
        session.machine_info = {"node": platform.node(), **msgspec.to_builtins(run.environment)}
        for result in (*for_display(run).results, *undecided_as_results(plan, run.gaps)):
            session.record(result)
        is_stored = outputs.publish(run, session.finish())
    return exit_code(run.command, run.verdict, is_stored)
