"""`kernelgate merge`: reads the shares, and reports their run as any other is reported."""

import os
import platform
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from ..compare.verdict import EXIT_CODES
from ..errors import UsageError
from ..records.result import Result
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
    run = merged({str(path): read_run(path) for path in paths if path not in absent})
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
        for result in for_display(run).results:
            session.record(result)
        if run.verdict == "undecided":  # JUnit must not show the shares that are there as a pass
            session.record(Result("run", "correctness", "kernelgate", {}, "", "error", "; ".join(run.reasons)))
        is_stored = outputs.publish(run, session.finish())
    return EXIT_CODES["undecided" if run.verdict == "pass" and not is_stored else run.verdict]
