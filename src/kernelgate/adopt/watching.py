"""Has the workers run a project's tests and programs, and gathers what they saw."""

import os
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..execution.schedule import Hint
from ..records.borrowed import Collected, SeenCall, Source, Watched, is_a_command
from ..records.case import OWN_TESTS, Callee, Case, Operator, Params
from ..records.requests import Collect, Watch
from ..records.result import Reason, Result
from ..run.result_log import ResultLog
from ..run.target import Target

# A test with more parametrizations than this is run only until each of its values has been tried.
_MOST_RUN_WHOLE = 12
# The share of --timeout that one interpreted launch may take. The checks make dozens of calls of each case.
_SHARE_FOR_A_LAUNCH = 0.01


@dataclass(frozen=True)
class Sightings:
    collected: Collected
    # By the test's node id, or the program's command line.
    watched: dict[str, Watched]


def program_from_the_root(command: str, root: Path) -> str:
    """Spell a command line as the manifest has it."""
    try:
        words = [command] if Path(command).is_file() else shlex.split(command)
    except (ValueError, OSError) as error:
        raise UsageError(f"--run: {command!r} is not a command line: {error}") from None
    words = (
        words[1:]
        if len(words) > 1 and Path(words[0]).name.startswith("python") and not words[0].endswith(".py")
        else words
    )
    if not is_a_command(shlex.join(words)):
        raise UsageError(
            f"--run: expected a Python file with its arguments, such as 'train.py --steps 1'; got {command!r}"
        )
    name, _, member = words[0].partition("::")
    if not (file := Path(name).resolve()).is_file() or not file.is_relative_to(root):
        raise UsageError(f"--run: {name} is not a file in the project, {root}")
    path = file.relative_to(root).as_posix()
    return f"{path}::{member}" if member else shlex.join([path, *words[1:]])


def watch(target: Target, log: ResultLog, arguments: Sequence[str] | None, programs: Sequence[str]) -> Sightings:
    """Watch the programs, and unless pytest's `arguments` are None, the tests and benchmarks that they select."""
    collected = Collected({}, [], {}, "") if arguments is None else _collect(target, arguments)
    sources = [Source(test, False) for test in worth_running(collected.tests)]
    sources += [Source(program, True) for program in (*collected.benchmarks, *programs)]
    return Sightings(collected, _watched(target, log, sources))


def listed_calls(target: Target, log: ResultLog, seen: Sequence[SeenCall]) -> list[SeenCall]:
    """Watch the cases that these calls' operators have from other tests, to know what they cover already."""
    kernels, tests = {call.kernel for call in seen}, {call.params.get("test") for call in seen}
    listed = [
        (case.operator.kernel.path, case.params)
        for case in target.project.cases
        if case.operator.kernel.path in kernels and target.device in case.devices and case.is_borrowed
        if "test" in case.params and case.params["test"] not in tests
    ]
    watched = _watched(target, log, list(dict.fromkeys(Source.of(params) for _, params in listed)))
    return [call for each in watched.values() for call in each.calls if (call.kernel, call.params) in listed]


def _watched(target: Target, log: ResultLog, sources: Sequence[Source]) -> dict[str, Watched]:
    known = list({case.operator.kernel.path: None for case in target.project.cases if not case.test_file})

    def request(source: Source) -> Watch:
        case = _case({"program" if source.is_a_program else "test": source.text})
        return Watch(case, target.seed, known, target.options.timeout * _SHARE_FOR_A_LAUNCH)

    watched = dict(log.watched[target.environment.hardware])
    if earlier := sum(source.text in watched for source in sources):
        target.notes.remarks.append(f"Resumed: {earlier} of the tests and programs had been watched before.")
    pending = [source for source in sources if source.text not in watched]
    for source, reply in target.replies("watching", request, pending, lambda source: Hint(source.file)):
        watched[source.text] = reply.answer or _without_an_answer(reply.result)
        # Other time limits may mend the rest, so a resumed run tries them again.
        if reply.answer and not reply.answer.is_skipped:
            log.add_watched(source.text, reply.answer, target.environment)
    return {source.text: watched[source.text] for source in sources}


def _without_an_answer(result: Result) -> Watched:
    if result.reason == Reason.TIMED_OUT:  # the test's own reference is as likely to be slow as the kernel
        return Watched([], "it ran past --timeout or --compile-timeout", is_skipped=True)
    return Watched([], result.message, result.verdict == "skipped")


def worth_running(tests: Mapping[str, Sequence[str]]) -> list[str]:
    """Keep enough of each function's parametrizations to try every value. The last is often the largest."""
    by_function = defaultdict(list)
    for test in tests:
        file, _, name = test.partition("::")
        by_function[file, name.partition("[")[0]].append(test)
    kept = set()
    for alike in by_function.values():
        kept |= set(alike if len(alike) <= _MOST_RUN_WHOLE else (alike[0], alike[-1]))
        untried = {value for test in alike for value in tests[test]} - {*tests[alike[0]], *tests[alike[-1]]}
        while untried:
            kept.add(best := max(alike, key=lambda test: len(untried.intersection(tests[test]))))
            untried -= set(tests[best])
    return [test for test in tests if test in kept]


def _collect(target: Target, arguments: Sequence[str]) -> Collected:
    folder = os.path.relpath(Path.cwd(), target.project.root)
    request = Collect(_case({}), target.seed, list(arguments), folder)
    [reply] = target.each("collecting", lambda slot, _: slot.run(request), [None])
    if not (collected := reply.answer) or collected.complaint:
        raise UsageError(
            f"pytest could not collect the tests: {collected.complaint if collected else reply.result.message}"
        )
    if not (collected.tests or collected.benchmarks or collected.broken):
        raise UsageError(f"pytest finds no test with the arguments {shlex.join(arguments) or 'of its configuration'}")
    return collected


def _case(params: Params) -> Case:
    return Case(OWN_TESTS, "correctness", Operator(OWN_TESTS, Callee("pytest:main"), None, None), params)
