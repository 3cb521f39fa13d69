"""`kernelgate explore`, from start to end."""

from collections import defaultdict

from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import UsageError
from ..manifest.appending import append_cases
from ..records.case import Case
from ..records.result import Gap, Reason
from ..run.checking import check
from ..run.covering import cover, note_coverage
from ..run.options import Options
from ..run.running import open_run
from .search import Search


def explore(options: Options) -> int:
    if options.resume:
        raise UsageError("--resume: an exploration cannot be resumed; another --seed takes it further")
    with open_run(options) as run:
        found: dict[str, Case] = {}
        for testbed in run.testbeds():
            add_adopted_cases(run, Discovery(testbed))
            testbed.owed.clear()  # each search owes the case that it starts from, and each failure that it finds
            by_op = defaultdict(list)
            for case in (case for case in testbed.cases if not case.test_file):
                by_op[case.operator.name].append(case)
            if adopted := [op for op, cases in by_op.items() if cases[0].is_adopted]:
                what = f"{', '.join(adopted)} checked but not varied, for want of an input maker"
                run.notes.gaps.append(Gap(what, Reason.NOT_VARIED))
                as_they_are = [case for op in adopted for case in by_op.pop(op)]
                testbed.owed.update(case.id for case in as_they_are)
                run.record(check(testbed, as_they_are))
            reaches, searches = cover(testbed, testbed.cases), []
            for op, cases in by_op.items():
                testbed.progress.begin(f"exploring {op}", 1)
                searches.append(search := Search(testbed, cases, reaches))
                run.record(search.results())
                testbed.progress.advance()
                found |= {case.id: case for case in search.worth_keeping}
                tried, refused = search.counts["tried"], search.counts["refused"]
                run.notes.remarks.append(
                    f"{op}: {tried} more cases were checked, and {refused} were refused or too slow."
                )
            note_coverage(testbed, (reach for search in searches for reach in search.reaches))
        if options.write and found:
            append_cases(run.project, list(found.values()))
            run.notes.remarks.append(f"Cases added to {run.project.manifest.name}: {len(found)}.")
    return run.exit_code
