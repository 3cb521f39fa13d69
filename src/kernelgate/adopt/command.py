"""`kernelgate adopt`, from start to end."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .. import backends
from ..errors import UsageError
from ..manifest import project as projects
from ..manifest.selection import on_device
from ..records.borrowed import SeenCall
from ..report.wording import counted
from ..run.checking import check
from ..run.options import Options
from ..run.running import open_run
from ..run.target import Target
from . import account
from .choosing import Choice, rehearse
from .watching import listed_calls, program_from_the_root, watch
from .writing import write


def adopt(options: Options, pytest_arguments: Sequence[str], commands: Sequence[str]) -> int:
    if options.takes_several_models:
        raise UsageError("adopt takes one GPU model; its cases then run on every model")
    root, _ = projects.locate_or_choose(Path.cwd(), options.manifest)
    programs = [program_from_the_root(command, root) for command in commands]
    with open_run(options, begins_empty=True) as run:
        for target in run.targets():
            seen = watch(target, run.log, pytest_arguments if pytest_arguments or not programs else None, programs)
            calls = [call for each in seen.watched.values() for call in each.calls]
            choices = _choices(target, [*calls, *listed_calls(target, run.log, calls)])
            rehearse(target, choices)
            choices = _without_repeats(target, choices)
            operators, cases = write(run.project, choices, target.device)
            manifest = run.project.manifest
            added = f"Added {counted(operators, 'operator')} and {counted(cases, 'case')} to"
            nothing = "Nothing is new for" if manifest.exists() else "Nothing was found to write to"
            written = f"{added if cases else nothing} {manifest}."
            run.progress.say(written)
            run.notes.remarks.extend([written, *account.remarks(seen, choices)])

            project = projects.load(root, manifest, backends.kinds(), seed=options.seed, may_be_empty=True)
            called = {(call.kernel, repr(call.params)) for call in calls}
            by_hand = {call.kernel for call in calls}
            to_check = [
                case
                for case in on_device(options.selection.pick(project.cases), target.device)
                if (
                    (case.operator.kernel.path, repr(case.params)) in called
                    if case.is_borrowed
                    else case.operator.kernel.path in by_hand
                )
            ]
            run.record(check(run.take_up(project, to_check), to_check))
    return run.exit_code


def _choices(target: Target, calls: Sequence[SeenCall]) -> list[Choice]:
    """Group the calls by kernel. Another library's are adopted only by a project that has no kernel of its own."""
    entries = {case.operator.kernel.path: case.operator for case in target.project.cases if case.is_borrowed}
    by_hand = {case.operator.kernel.path for case in target.project.cases} - entries.keys()
    has_its_own, by_kernel, passed_over = any(call.is_own for call in calls), defaultdict(list), {}
    for call in calls:
        if call.kernel in by_hand and "test" in call.params:
            passed_over[call.kernel] = "the manifest has it already, with an input maker"
        elif has_its_own and not call.is_own and call.kernel not in entries:
            passed_over[call.kernel] = "it belongs to another package"
        else:
            by_kernel[call.kernel].append(call)
    target.notes.remarks.extend(f"Passed over: {kernel}, as {why}." for kernel, why in passed_over.items())
    return [Choice(kernel, its_calls, entries.get(kernel)) for kernel, its_calls in by_kernel.items()]


def _without_repeats(target: Target, choices: Sequence[Choice]) -> list[Choice]:
    """Leave out an operator without a reference if another, such as its module, launches all its kernels."""

    def launched(calls: Sequence[SeenCall]) -> set[str]:
        return {name for call in calls for name in call.launched}

    def is_spare(choice: Choice) -> bool:
        return not (choice.reference or choice.entry) and all("test" in call.params for call in choice.calls)

    kept, twins = [choice for choice in choices if not (choice.calls and is_spare(choice))], defaultdict(list)
    for choice in sorted((it for it in choices if it not in kept), key=lambda it: -len(launched(it.calls))):
        if twin := next((it for it in kept if launched(choice.calls) <= launched(it.checked)), None):
            twins[twin.kernel].append(choice.kernel)
        else:
            kept.append(choice)
    for twin_kernel, spare in twins.items():
        why = f"no reference was found, and {twin_kernel} launches the same kernels"
        target.notes.remarks.append(f"Passed over: {', '.join(spare)}, as {why}.")
    return [choice for choice in choices if choice in kept]
