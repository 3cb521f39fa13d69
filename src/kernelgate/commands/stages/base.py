"""The project as it was at the merge base, written out beside the work tree for the length of a gate."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...change.files import sort_files
from ...change.revisions import Revisions
from ...errors import UsageError
from ...manifest import project as projects
from ...records.case import Acceptance
from ...records.task import Tree
from ...store import baselines
from .. import git
from .job import Job


@dataclass(frozen=True)
class Base:
    commit: str
    tree: Tree
    revisions: Revisions
    is_identical: bool

    @property
    def new_acceptances(self) -> list[Acceptance]:
        spent = self.revisions.base.acceptances if self.revisions.base else []
        return [entry for entry in self.revisions.head.acceptances if entry not in spent]


@contextmanager
def checked_out(job: Job, ref: str, python: str | None) -> Iterator[Base]:
    if python and not shutil.which(python):
        raise UsageError(f"--base-python: {python} is not an executable file")
    # Not resolved: a virtual environment's Python is a link out of it.
    python = python and str(Path(shutil.which(python) or python).absolute())
    work_tree = job.project.root
    repository = git.top_level(work_tree)
    commit = git.merge_base(work_tree, ref)
    with tempfile.TemporaryDirectory(prefix="kernelgate-base-") as folder:
        git.export(repository, commit, Path(folder))
        root = Path(folder).resolve() / work_tree.relative_to(repository)
        project = _project_at(job, root)
        pythonpath = project.pythonpath if project else ()
        changed = git.changed_files(repository, commit)
        files = sort_files(changed, repository, Path(folder), job.project.manifest, work_tree / baselines.FOLDER)
        tree = Tree(str(root), pythonpath, str(work_tree), python)
        yield Base(commit, tree, Revisions(project, job.project, files), is_identical=not changed)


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
