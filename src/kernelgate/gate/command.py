"""Runs `kernelgate gate`: first the manifest's cases, then its test files, then the calls that adopted tests make."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from ..adoption.driver.discovery import Discovery
from ..errors import UsageError
from ..records.result import Result
from ..run.command_options import GateOptions
from ..run.running import open_run
from ..run.testbed import Testbed
from .adopted import AdoptedCallStage
from .checkout import Base, check_out_commit, find_merge_base
from .files import Role
from .footprint_cache import FootprintCache
from .hybrids import write_hybrids
from .obligations import add_obligations
from .planning import plan_gate
from .stages import GATE_STAGES, SPEED_STAGES
from .test_files import TestFileStage
from .untested import add_skipped_files_to_plan, find_lost_coverage, find_unrunnable_suite


def gate(options: GateOptions) -> int:
    """Judge the work tree against its merge base on each GPU model, write the reports, and return the exit code."""
    python = _locate_base_python(options.base_python) if options.base_python else None
    commit = find_merge_base(options.manifest, options.base)
    with (
        open_run(options, commit) as run,
        check_out_commit(run, commit, python=python, run_all=options.run_all) as base,
        write_hybrids(base) as hybrids,
    ):
        strict_because = _explain_strictness(options, base, run.commit)
        for testbed in run.testbeds(base.head_tree, [base.tree, *hybrids.trees]):
            cache = FootprintCache(testbed, run.code_digests)
            context = plan_gate(
                testbed, base, strict_because=strict_because, repeat_command=options.repeat_command, cache=cache
            )
            add_obligations(context)
            for stage in GATE_STAGES:
                run.record(stage(context))
            files = TestFileStage(run, context, hybrids, Discovery(testbed))
            run.record(files.run_and_judge(context.planned_test_files))
            add_skipped_files_to_plan(files)
            if base.head.adopts:
                run.record(AdoptedCallStage(files).run_and_judge(context.planned_test_files))
            run.notes.gaps.extend(find_lost_coverage(files))
            run.notes.gaps.extend(find_unrunnable_suite(files))
    return run.exit_code


def time_against_base(testbed: Testbed, base: Base) -> Iterator[Result]:
    """Time the perf cases that a change affects against the base, and yield their results.

    The testbed's correctness cases must have their results already.
    """
    tree = msgspec.structs.replace(base.head_tree, python=testbed.pool.tree.python)
    found = [case for case in testbed.cases if case.found_in]
    if found and base.project:
        head = replace(base.head, cases=[*base.head.cases, *found])
        project = replace(base.project, cases=[*base.project.cases, *found])
        base = replace(base, head=head, project=project)
    context = plan_gate(replace(testbed, pool=replace(testbed.pool, tree=tree)), base)
    for stage in SPEED_STAGES:
        yield from stage(context)


def _locate_base_python(name: str) -> str:
    """Return the absolute path of the interpreter that --base-python names, or raise UsageError if there is none."""
    found = shutil.which(name)
    if not found:
        raise UsageError(f"--base-python: {name} is not an executable file")
    return str(Path(found).absolute())  # not resolved, since a virtual environment's Python is a link out of it


def _explain_strictness(options: GateOptions, base: Base, head_commit: str | None) -> str:
    """Return a clause that says why even failures which the base has too must fail this run, or "" if they pass.

    They fail it under --strict, and when the base is the very commit under test.
    """
    if options.strict:
        return "which --strict blocks"
    # A job may leave logs and other files of its own in the checkout.
    has_only_stray_files = all(path in base.added and role is not Role.PYTHON for path, role in base.files.items())
    has_same_cases = base.project and not base.borrows_manifest and base.project.cases == base.head.cases
    if head_commit == base.commit and has_only_stray_files and has_same_cases and not base.python:
        return "but that is this same commit, which cannot excuse itself; for a push, give the commit before as --base"
    return ""
