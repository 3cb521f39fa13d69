"""Finds code that adopted tests have stopped guarding, and changed code whose tests are skipped or cannot run."""

import difflib
from collections.abc import Iterable, Iterator

from ..judging.case import how_to_accept
from ..judging.plan import format_changed_lines
from ..manifest.selection import on_device
from ..records.adoption import FileRun, Lines, is_test_code, union_of_lines
from ..records.case import OWN_TESTS
from ..records.plan import ChangedLine
from ..records.result import Gap, Reason
from ..run import edits
from ..run.changed_lines import list_kernel_lines
from .checkout import Base
from .test_files import TestFileStage


def find_lost_coverage(files: TestFileStage) -> Iterator[Gap]:
    """Yield a report entry if kernel code that the base's tests ran is no longer run by any passing test.

    That happens when the change removes tests, or alters names or signatures that they use. `files` holds the runs of
    both sides' test files.
    """
    context, discovery = files.context, files.discovery
    if not files.base_versions or context.rules.acceptance_reason(OWN_TESTS, "cases"):
        return
    lines, launched = _find_coverage_of_lost_tests(files)

    def list_untested() -> list[str]:
        """Name those of the lines and operators that no passing test of the head has run so far."""
        runs = discovery.runs.values()
        lines_run = union_of_lines(*(ran.judged_lines for ran in runs))
        passed = [test for ran in runs for test in ran.outcomes if test.has_passed]
        not_launched = launched.difference(*(test.launched for test in passed))
        return [*format_changed_lines([line for line in lines if not line.is_among(lines_run)]), *sorted(not_launched)]

    if list_untested():  # the files that the change does not reach may run that code too
        others = on_device(context.base.head.adopted_files, context.testbed.device)
        others = [case for case in others if case.test_file and case.test_file.path not in discovery.runs]
        list(discovery.run_files(others, "running the other tests"))
    untested = list_untested()
    if untested:
        detail = [*untested, f"Test this code again; or {how_to_accept(OWN_TESTS, 'cases')}"]
        what = "kernels that the base's tests ran are run by none of the change's"
        yield Gap(what, Reason.NO_LONGER_TESTED, "\n".join(detail))


def _find_coverage_of_lost_tests(files: TestFileStage) -> tuple[list[ChangedLine], set[str]]:
    """Return the kernel lines, and the names of the compiled operators, that were run by tests which are now lost.

    A test is lost if the change removes it, or alters names or signatures that it uses. `files` holds the runs of both
    sides' test files.
    """
    context, discovery, base = files.context, files.discovery, files.context.base
    kept_functions = {test.function for ran in discovery.runs.values() for test in ran.outcomes if test.has_passed}
    lines_run: Lines = {}
    launched: set[str] = set()
    for file in files.base_versions:
        for test in file.on_head.outcomes:
            is_accepted = any(
                context.rules.acceptance_reason(discovery.get_operator_name(call), "cases") for call in test.calls
            )
            if test.has_passed and test.function not in kept_functions and not is_accepted:
                lines_run = union_of_lines(lines_run, test.lines)
                launched.update(test.launched)

        unfit_ids = {test.id for test in file.on_head.outcomes if test.does_not_fit}
        cannot_be_collected = not unfit_ids.issubset(file.on_head.collected)
        unfit = [test for test in file.on_base.outcomes if cannot_be_collected or test.id in unfit_ids]
        lines_at_base = union_of_lines(*(test.lines for test in unfit if test.has_passed))
        lines_run = union_of_lines(lines_run, _map_lines_to_head(base, lines_at_base))

    unguarded = _filter_unguarded(base, lines_run)
    lines = []
    for (path, _), statements in list_kernel_lines(base.work_tree, lines_run).items():
        if path not in unguarded:
            lines += [line for line in statements if line.is_among(lines_run)]
    # A Triton kernel goes by its bare name, and its lines speak for it.
    return lines, {name for name in launched if not name.isidentifier()}


def _map_lines_to_head(base: Base, lines: Lines) -> Lines:
    """Translate line numbers in the base's files, given by path, into those of the same lines in the work tree.

    Edited lines are dropped, since the gate requires them to be run anyway.
    """
    mapped: Lines = {}
    for path, numbers in lines.items():
        base_file, head_file = base.root / path, base.work_tree / path
        if not base_file.is_file() or not head_file.is_file():
            continue
        old = [line.strip() for line in base_file.read_bytes().splitlines()]
        new = [line.strip() for line in head_file.read_bytes().splitlines()]
        mapped[path] = set()
        for block in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
            mapped[path].update(block.b + offset for offset in range(1, block.size + 1) if block.a + offset in numbers)
    return mapped


def find_unrunnable_suite(files: TestFileStage) -> Iterator[Gap]:
    """Yield a gap if none of the project's adopted tests can run here, as when a package that they need is missing.

    One such file passes if the base cannot import it either. That must not excuse them all.
    """
    context, runs = files.context, files.discovery.runs
    adopted = on_device(context.base.head.adopted_files, context.testbed.device)
    paths = {case.test_file.path for case in adopted if case.test_file}
    if not paths.issubset(runs):  # a file that the change does not reach was imported to find that out
        return
    results = [runs[path].result for path in sorted(paths)]
    errors = [result for result in results if result.verdict == "error"]
    if errors and all(result.verdict in ("error", "skipped") for result in results):
        yield Gap("none of the adopted tests can run on this machine", Reason.NOT_JUDGED, errors[0].message)


def add_skipped_files_to_plan(files: TestFileStage) -> None:
    """Add to the run's plan each wholly skipped test file that uses a changed function which no passing test has run.

    The gate is then undecided, since only that file could have judged the function.
    """
    context, base, runs = files.context, files.context.base, files.discovery.runs
    if context.rules.acceptance_reason(OWN_TESTS, "cases"):
        return
    lines_run = union_of_lines(*(ran.judged_lines for ran in runs.values()))
    skipped = [
        case for case in base.head.adopted_files if case.test_file and _is_skipped(runs.get(case.test_file.path))
    ]
    named = context.survey.functions_named_by(skipped) if base.edits else {}
    for case in skipped:
        assert case.test_file
        used = union_of_lines(named.get(case.id, {}), *(test.lines for test in runs[case.test_file.path].outcomes))
        for path in (used.keys() & base.edits.keys()) - _filter_unguarded(base, used):
            for span in _list_changed_functions(base, path):
                if not used[path].isdisjoint(span) and lines_run.get(path, set()).isdisjoint(span):
                    context.testbed.plan.values.add(case.id)


def _list_changed_functions(base: Base, path: str) -> list[range]:
    """Return the line ranges of the functions in a library file that the change alters. A test file has none."""
    if is_test_code(path):
        return []
    base_file = base.root / path
    before = base_file.read_bytes() if base_file.is_file() else b""
    return edits.list_altered_functions(before, (base.work_tree / path).read_bytes())


def _is_skipped(ran: FileRun | None) -> bool:
    """Return whether a file was run, has tests, and skipped every one of them."""
    return ran is not None and ran.result.verdict == "skipped" and bool(ran.outcomes)


def _filter_unguarded(base: Base, paths: Iterable[str]) -> set[str]:
    """Return those of the paths whose kernels need no test.

    The base's manifest lists them as `[[unguarded]]`, or an `[[accept]]` entry that the change adds names them.
    """
    return base.head.files_matching([*(base.project or base.head).unguarded, *base.new_acceptances], paths)
