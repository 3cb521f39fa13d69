"""Finds code that adopted tests have stopped guarding, and changed code that only skipped tests would run."""

import difflib
from collections.abc import Iterable, Iterator

from ..judging.plan import lines_in_words
from ..manifest.selection import on_device
from ..records.adoption import FileRun, Lines, is_test_code, joined_lines
from ..records.case import OWN_TESTS
from ..records.plan import ChangedLine
from ..records.result import Gap, Reason
from ..run import edits
from ..run.changed_lines import kernel_lines
from .checkout import Base
from .test_files import TestFiles


def lost_coverage(files: TestFiles) -> Iterator[Gap]:
    """Yield a gap if the change's tests reach less of the kernels than the tests that it removes or outdates did."""
    context, discovery = files.context, files.discovery
    if not files.earlier or context.rules.accepts(OWN_TESTS, "cases"):
        return
    lines, launched = _of_the_lost_tests(files)

    def still_missing() -> list[str]:
        runs = discovery.runs.values()
        ran = joined_lines(*(run.judged_lines for run in runs))
        names = {name for run in runs for outcome in run.outcomes if outcome.has_passed for name in outcome.launched}
        return [*lines_in_words([line for line in lines if not line.is_among(ran)]), *sorted(launched - names)]

    if still_missing():  # the files that the change does not reach may run that code too
        others = on_device(context.base.head.adopted_files, context.testbed.device)
        others = [case for case in others if case.test_file and case.test_file.path not in discovery.runs]
        list(discovery.run_files(others, "running the other tests"))
    if missing := still_missing():
        accept = f'[[accept]] with op = "{OWN_TESTS}", weakens = ["cases"] and a reason'
        detail = [*missing, f"Test this code again, or if that is intended, add {accept}."]
        what = "kernels that the base's tests ran are run by none of the change's"
        yield Gap(what, Reason.NO_LONGER_TESTED, "\n".join(detail))


def _of_the_lost_tests(files: TestFiles) -> tuple[list[ChangedLine], set[str]]:
    """Give the statements of kernels, and the compiled operators, that the removed and the unfit tests ran."""
    context, base = files.context, files.context.base
    kept = {each.function for run in files.discovery.runs.values() for each in run.outcomes if each.has_passed}
    ran: Lines = {}
    launched: set[str] = set()
    for file in files.earlier:
        unfit = {outcome.id for outcome in file.changed.outcomes if outcome.does_not_fit}
        for outcome in file.changed.outcomes:
            is_accepted = any(context.rules.accepts(files.discovery.name_of(call), "cases") for call in outcome.calls)
            if outcome.has_passed and outcome.function not in kept and not is_accepted:
                ran = joined_lines(ran, outcome.lines)
                launched.update(outcome.launched)
        is_wholly_unfit = not unfit.issubset(file.changed.collected)
        at_base = [
            each.lines for each in file.base.outcomes if each.has_passed and (is_wholly_unfit or each.id in unfit)
        ]
        ran = joined_lines(ran, _as_the_change_numbers(base, joined_lines(*at_base)))
    kernels = kernel_lines(base.work_tree, ran)
    excused = _excused(base, ran)
    lines = [line for (path, _), own in kernels.items() if path not in excused for line in own if line.is_among(ran)]
    # A Triton kernel goes by its bare name, and its lines speak for it.
    return lines, {name for name in launched if not name.isidentifier()}


def _as_the_change_numbers(base: Base, lines: Lines) -> Lines:
    """Find the base's lines in the work tree. Those that the change edits are owed anyway."""
    moved: Lines = {}
    for path, numbers in lines.items():
        if not (base.work_tree / path).is_file() or not (base.root / path).is_file():
            continue
        old, new = (
            [line.strip() for line in (root / path).read_bytes().splitlines()] for root in (base.root, base.work_tree)
        )
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        moved[path] = {block.b + at for block in blocks for at in range(1, block.size + 1) if block.a + at in numbers}
    return moved


def owe_skipped_files(files: TestFiles) -> None:
    """Owe a judgement for each wholly skipped file that uses a changed function which no passing test has run."""
    context, runs = files.context, files.discovery.runs
    base, ran = context.base, joined_lines(*(run.judged_lines for run in runs.values()))
    if context.rules.accepts(OWN_TESTS, "cases"):
        return
    skipped = [
        case for case in base.head.adopted_files if case.test_file and _is_skipped(runs.get(case.test_file.path))
    ]
    named = context.survey.functions_named_by(skipped) if base.edits else {}
    for case in skipped:
        assert case.test_file
        used = joined_lines(named.get(case.id, {}), *(outcome.lines for outcome in runs[case.test_file.path].outcomes))
        for path in used.keys() & base.edits.keys() - _excused(base, used):
            edit = base.edits[path]
            spans = [] if is_test_code(path) else edits.function_spans((base.work_tree / path).read_bytes())
            changed = [span for span in spans if edit.changes_module or span.start in edit.function_lines]
            if any(not used[path].isdisjoint(span) and ran.get(path, set()).isdisjoint(span) for span in changed):
                context.testbed.plan.values.add(case.id)


def _is_skipped(run: FileRun | None) -> bool:
    return run is not None and run.result.verdict == "skipped" and bool(run.outcomes)


def _excused(base: Base, paths: Iterable[str]) -> set[str]:
    """Pick the files that the base lists as unguarded, or that the change accepts as such."""
    return base.head.files_matching([*(base.project or base.head).unguarded, *base.new_acceptances], paths)
