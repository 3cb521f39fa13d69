"""A gate from start to end: the manifest's cases, then its test files, and then the calls that adopted tests make."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from ..adoption.driver.discovery import Discovery
from ..records.result import Result
from ..run.options import Options
from ..run.running import open_run
from ..run.testbed import Testbed
from .adopted import AdoptedCalls
from .checkout import Base, checked_out, find_base
from .files import Role
from .hybrids import hybrids_of
from .stages import Stages
from .test_files import TestFiles
from .untested import lost_coverage, owe_skipped_files


def gate(options: Options) -> int:
    commit = find_base(options)
    with open_run(options, commit) as run, checked_out(run, commit) as base, hybrids_of(base) as hybrids:
        for testbed in run.testbeds(base.head_tree, [base.tree, *hybrids.trees]):
            stages = Stages(testbed, base, _why_strict(options, base, run.commit))
            run.record(stages.results())
            files = TestFiles(stages.context, hybrids, Discovery(testbed))
            run.record(files.results(stages.owed_files))
            owe_skipped_files(files)
            if base.head.adopts:
                run.record(AdoptedCalls(run, files).results(stages.owed_files))
            run.notes.gaps.extend(lost_coverage(files))
    return run.exit_code


def timed_against(testbed: Testbed, base: Base) -> Iterator[Result]:
    """Compare the speed of what a change affects, once its correctness cases have their results."""
    tree = msgspec.structs.replace(base.head_tree, python=testbed.pool.tree.python)
    found = [case for case in testbed.cases if case.found_in]
    if found and base.project:
        head, project = (replace(side, cases=[*side.cases, *found]) for side in (base.head, base.project))
        base = replace(base, head=head, project=project)
    return Stages(replace(testbed, pool=replace(testbed.pool, tree=tree)), base, strict_because="").speeds()


def _why_strict(options: Options, base: Base, head_commit: str | None) -> str:
    if options.strict:
        return "which --strict blocks"
    # A job may leave logs and other files of its own in the checkout.
    has_only_litter = all(path in base.added and role is not Role.PYTHON for path, role in base.files.items())
    has_its_manifest = base.project and not base.borrows_manifest and base.project.cases == base.head.cases
    if head_commit == base.commit and has_only_litter and has_its_manifest and not base.python:
        return "but that is this same commit, which cannot excuse itself; for a push, give the commit before as --base"
    return ""
