"""The project as it was at the merge base, written out beside the work tree for the length of a gate."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...errors import UsageError
from ...manifest import project as projects
from ...records.case import Case
from ...records.task import Tree
from .. import git
from .job import Job


@dataclass(frozen=True)
class Base:
    commit: str
    tree: Tree
    cases: list[Case]


@contextmanager
def checked_out(job: Job, ref: str) -> Iterator[Base]:
    work_tree = job.project.root
    repository = git.top_level(work_tree)
    commit = git.merge_base(work_tree, ref)
    # A cluster's nodes see the project's folder, but not this machine's temporary one.
    with tempfile.TemporaryDirectory(
        prefix="kernelgate-base-", dir=job.outputs.state if job.address else None
    ) as folder:
        git.export(repository, commit, Path(folder))
        root = Path(folder).resolve() / work_tree.relative_to(repository)
        project = _project_at(job, root)
        pythonpath = project.pythonpath if project else ()
        yield Base(commit, Tree(str(root), pythonpath, str(work_tree)), project.cases if project else [])


def _project_at(job: Job, root: Path) -> projects.Project | None:
    ours = job.project
    try:
        if job.arguments.manifest:
            inside = ours.manifest.is_relative_to(ours.root)
            manifest: Path | None = root / ours.manifest.relative_to(ours.root) if inside else ours.manifest
        else:
            manifest = projects.manifest_of(root)
        if manifest and manifest.is_file():
            return projects.load(root, manifest, job.overrides, job.arguments.seed)
        job.notes.append("The base has no manifest, so every perf case is new.")
    except UsageError as error:
        job.notes.append(
            f"The base's manifest is broken, so every perf case is new: {str(error).replace(f'{root}/', '')}"
        )
    return None
