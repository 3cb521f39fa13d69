"""The loop of a watch. Each round is an ordinary run, which takes over the results that the save cannot affect."""

import dataclasses
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ..adoption.driver.discovery import Discovery, add_adopted_cases
from ..errors import Superseded, UsageError
from ..execution.kept import KeptWorkers
from ..gate.checkout import Base, checked_out, find_base
from ..gate.command import timed_against
from ..gate.files import sort_files
from ..gate.revisions import Revisions
from ..gate.survey import Survey
from ..judging.plan import unit_of
from ..manifest import project as projects
from ..records.case import Case
from ..records.result import BLOCKING, INCONCLUSIVE, Reason, Result
from ..records.tree import Footprint, Sources
from ..report.terminal import open_console, plain
from ..run import edits, sources
from ..run.checking import checked
from ..run.covering import cover, note_coverage
from ..run.options import Options
from ..run.outputs import write_reports
from ..run.running import OpenRun, open_run
from ..run.testbed import Testbed
from ..store import baselines
from .saves import Installation, Saves, Snapshot

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_REPORTS = 0.5
# A file that is not code, and has cut this many rounds short in a row, may be one that the cases write.
_MOST_INTERRUPTIONS = 2


@dataclass(frozen=True)
class _Known:
    """Results, with the state of the files that they hold for."""

    files: Snapshot
    project: projects.Project
    # By hardware, and then by id.
    results: Mapping[str, Mapping[str, Result]] = field(default_factory=dict)


def watch(options: Options) -> int:
    if options.resume or options.pdb or options.show_output:
        raise UsageError("--resume, --pdb and -s are for a single run; use `kernelgate correctness`")
    with ExitStack() as resources:
        _Watch(options, resources).until_the_installation_changes()
    print("The installed software has changed, so the watch starts again.", flush=True)
    os.execv(sys.executable, sys.orig_argv)


class _Watch:
    def __init__(self, options: Options, resources: ExitStack) -> None:
        self._options, self._workers = options, KeptWorkers(resources, self._on_poll)
        root, manifest = projects.locate(Path.cwd(), options.manifest)
        self._root, self._manifest = root, manifest
        self._run: OpenRun | None = None
        self._saves: Saves
        self._known: _Known | None = None
        # What this round has found out, once it is sure which earlier results still hold.
        self._pending: _Known | None = None
        self._footprints: dict[str, Footprint] = {}
        self._failed: set[str] = set()
        self._interruptions: Counter[Path] = Counter()
        # Files that no longer cut a round short, with their digests as it began. They are looked at when it ends.
        self._restless: dict[Path, str] = {}
        self._is_repeating = False
        self._installation = Installation(root)
        self._reported = (0.0, 0)

    def until_the_installation_changes(self) -> None:
        while True:
            try:
                self._round()
                self._interruptions.clear()
            except Superseded:
                continue
            except UsageError as error:
                if not self._run:
                    raise
                self._void(str(error))
                print(f"kernelgate: {error}", file=sys.stderr, flush=True)
            self._workers.get_ready()
            open_console().print("Watching for changes; Ctrl-C ends it.", style="dim")
            changed = self._wait_for_a_change()
            self._announce(changed)
            if not changed or self._installation.has_changed(at_once=True):
                return

    def _wait_for_a_change(self) -> set[Path]:
        """Return the files that were saved, or none if the installation has changed."""
        while True:
            changed = self._saves.poll()
            if changed or self._installation.has_changed():
                return changed
            time.sleep(_POLL_SECONDS)

    def _round(self) -> None:
        options, self._pending, self._reported = self._options, None, (0.0, -1)
        self._restless = {path: sources.file_digest(path) for path in self._restless}
        commit = find_base(options) if options.times else None
        with open_run(options, commit) as run:
            is_first, self._run = not self._run, run
            if is_first:
                self._saves = Saves(self._listing)
            write_reports(run.outputs.folder, run.so_far())
            with checked_out(run, commit) if commit else nullcontext() as base:
                for testbed in run.testbeds(others=[base.tree] if base else [], pools=self._workers.pools):
                    self._check(run, testbed)
                    if base and not base.is_identical:
                        run.record(timed_against(testbed, base))
                    else:  # there is no edit to time
                        testbed.owed.difference_update(case.id for case in testbed.cases if case.kind == "perf")
            self._on_poll(writes=False)
            self._require_settled()

    def _check(self, run: OpenRun, testbed: Testbed) -> None:
        """Check first what is likely to be affected. Finding out what else is takes a call of each case."""
        cases = [case for case in testbed.cases if case.kind == "correctness"]
        testbed = dataclasses.replace(testbed, cases=cases, cases_elsewhere=[], durations=self._order(testbed))
        now = self._saves.now
        known = self._known or _Known(now, testbed.project)
        earlier = known.results.get(testbed.environment.hardware, {})
        change = self._change(known, testbed.project)
        likely = {op for op, it in self._footprints.items() if not change.files.keys().isdisjoint(it.kernel.functions)}
        first = [case for case in cases if case.id in self._failed or case.operator.name in likely]
        discovery = Discovery(testbed)
        run.record(self._checked(discovery, first))

        rest = dataclasses.replace(testbed, cases=testbed.pending(cases))
        survey = Survey(rest, change, Revisions(known.project.cases, testbed.project.cases))
        self._footprints |= survey.footprints
        self._saves.add(self._root / path for each in survey.footprints.values() for path in _loaded(each))
        affected = survey.affected() if earlier else {}
        run.record(earlier[it.id] for it in rest.cases if it.id in earlier and unit_of(it) not in affected)
        self._pending = _Known(
            now,
            testbed.project,
            {**(self._pending.results if self._pending else {}), testbed.environment.hardware: testbed.results},
        )
        run.record(self._checked(discovery, testbed.pending(cases)))

        # An adopted call's result holds for as long as that of its file does.
        found = [case for case in add_adopted_cases(run, discovery) if case.kind == "correctness"]
        run.record(earlier[case.id] for case in found if case.id in earlier and case.caller.file not in discovery.runs)
        run.record(self._checked(discovery, testbed.pending(found)))
        cases += found
        if self._options.coverage:
            note_coverage(testbed, cover(testbed, cases).values())

    def _checked(self, discovery: Discovery, cases: Sequence[Case]) -> Iterator[Result]:
        testbed = discovery.testbed
        cases = sorted(cases, key=lambda case: -testbed.durations.get(case.id, 0))
        calls = (result for _, result in checked(testbed, [case for case in cases if not case.test_file], "checking"))
        files = (ran.result for _, ran in discovery.run_files([case for case in cases if case.test_file]))
        for result in itertools.chain(calls, files):
            is_wrong = result.verdict in BLOCKING | INCONCLUSIVE
            (self._failed.add if is_wrong else self._failed.discard)(result.id)
            yield result
            if is_wrong:
                testbed.progress.say(f"  {result.message.splitlines()[0]}")
            self._on_poll()

    def _order(self, testbed: Testbed) -> dict[str, float]:
        """Give durations by which the schedule takes the last failures first, and then the quickest cases."""
        return {
            it.id: (1e9 if it.id in self._failed else 1e6) - testbed.durations.get(it.id, 0) for it in testbed.cases
        }

    def _change(self, known: _Known, project: projects.Project) -> Base:
        """Describe what has been saved since, in the way that a gate describes a change."""
        now, root = self._saves.now, self._root
        paths = now.changed_since(known.files) - {self._manifest}
        names = {os.path.relpath(path, root): path for path in paths}
        return Base(
            commit="",
            root=root,
            head=project,
            project=known.project,
            borrows_manifest=False,
            files=sort_files(names, root, Path(os.devnull), root, root / baselines.FOLDER),
            edits={
                name: edits.compare(known.files.texts.get(path, b""), now.texts[path])
                for name, path in names.items()
                if path in now.texts
            },
            added={name for name, path in names.items() if not known.files.stamps.get(path)},
            is_identical=False,
            python=None,
            sources=Sources(),
        )

    def _on_poll(self, writes: bool = True) -> None:
        """Give the round up if a file was saved. Otherwise all its results so far hold for the files as they are."""
        assert self._run
        # Taken before the files are looked at, so that no result is of a later save.
        pending = self._pending and dataclasses.replace(
            self._pending, results={name: dict(it) for name, it in self._pending.results.items()}
        )
        if changed := self._interrupting(self._saves.poll()):
            self._announce(changed)
            raise Superseded
        self._known = pending or self._known
        when, count = self._reported
        is_due = count <= 0 or time.monotonic() - when > _SECONDS_BETWEEN_REPORTS
        if writes and is_due and count != self._run.result_count:
            write_reports(self._run.outputs.folder, self._run.so_far())
            self._reported = time.monotonic(), self._run.result_count

    def _interrupting(self, changed: set[Path]) -> set[Path]:
        """Pick the saves that end this round. If every one did, a file that the cases write would let none finish."""
        for path in changed & self._restless.keys():
            # It is empty for a moment even when it is written again with the same contents.
            if sources.file_digest(path) not in (self._restless[path], sources.file_digest(Path(os.devnull))):
                self._restless[path] = ""  # so that it counts as changed, even if it is changed back
        changed = changed - self._restless.keys()
        self._interruptions.update(path for path in changed if path.suffix != ".py" and path != self._manifest)
        for path in changed:
            if self._interruptions[path] > _MOST_INTERRUPTIONS:
                self._restless[path] = ""  # its digest is taken as the next round begins
        return changed

    def _require_settled(self) -> None:
        """Repeat a round during which a restless file changed. If cases open one that does so again, give up."""
        moved = {path for path, digest in self._restless.items() if sources.file_digest(path) != digest}
        was_repeating, self._is_repeating = self._is_repeating, False
        if moved and not was_repeating:
            self._is_repeating = True
            self._announce(moved)
            raise Superseded
        loaded = {self._root / path for footprint in self._footprints.values() for path in _loaded(footprint)}
        if moved & loaded:
            name = os.path.relpath(min(moved & loaded), self._root)
            raise UsageError(f"{name} changed while the cases that open it ran, twice in a row, so no result holds")

    def _announce(self, changed: set[Path]) -> None:
        self._void("a file has changed, and the cases are yet to run")
        names = sorted(os.path.relpath(path, self._root) for path in changed)
        open_console().print(plain(f"\nChanged: {', '.join(names[:5]) or 'the installation'}", "bold"), soft_wrap=True)

    def _void(self, why: str) -> None:
        """Withdraw the verdicts in the output folder."""
        assert self._run
        self._run.outputs.clear()
        last = self._run.so_far()
        blank = [
            Result(it.id, it.kind, it.op, it.params, it.hardware, "skipped", why, it.mode, reason=Reason.NO_RESULT)
            for it in last.results
        ]
        write_reports(
            self._run.outputs.folder, replace(last, verdict="undecided", reasons=[why], notes=[], results=blank)
        )

    def _listing(self) -> list[Path]:
        assert self._run
        files = sources.source_files(self._run.tree, self._run.project.ship, self._run.outputs.own_paths)
        ignored = sources.unlisted_inputs(self._root, files)
        return [self._manifest, *files, *(path for path in ignored if sources.LOADABLE.fullmatch(path.name))]


def _loaded(footprint: Footprint) -> set[str]:
    usages = footprint.kernel, footprint.inputs, footprint.judges
    return {path for usage in usages for path in (*usage.imported.values(), *usage.read, *usage.binaries)}
