"""Finds what each operator uses of the project, and so which must run and whether each side has its own code."""

import importlib.util
import symtable
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..execution.pool import WorkerSlot
from ..records.borrowed import Source
from ..records.case import OWN_TESTS, Case
from ..records.requests import Reply, Trace
from ..records.result import Reason, Result
from ..records.tree import Footprint, Tree, Usage
from ..run.target import Target
from ..run.timing import points
from .checkout import Base, runs_everything
from .files import Role
from .impact import Impact, doubt_about_all
from .revisions import Revisions


@dataclass(frozen=True)
class Obstacle:
    """Why one side of an operator cannot be judged by running it."""

    reason: Reason
    message: str


class Survey:
    """Imports each operator in the work tree and follows its references. Those that seem unaffected are also run."""

    def __init__(self, target: Target, base: Base, revisions: Revisions) -> None:
        self._target, self._base, self._revisions = target, base, revisions
        self._first = {case.operator.name: case for case in reversed([*target.cases, *target.cases_elsewhere])}
        self._first.pop(OWN_TESTS, None)
        self._test_files = [case for case in (*target.cases, *target.cases_elsewhere) if case.test_file]
        self._replies = self._trace(self._first.values(), runs=False)
        self.footprints = {op: replies[0].answer for op, replies in self._replies.items() if replies[0].answer}
        self.impact = Impact(base, _all_usages(self._replies.values()))
        self._at_base: dict[str, Reply[Footprint]] = {}
        self._native_edits = base.having(Role.NATIVE_SOURCE, Role.BUILD_INPUT)
        self._binaries = self._libraries({op: replies[0] for op, replies in self._replies.items()}, self._first, None)
        self._doubt_about_all = doubt_about_all(base)
        self._obstacles: dict[str, Obstacle | None] = {}

    def loading(self, op: str) -> Result:
        """Say how importing an operator went in the work tree."""
        return self._replies[op][0].result

    def loading_at_base(self, case: Case) -> Reply[Footprint]:
        if (op := case.operator.name) not in self._at_base:
            self._at_base[op] = self._trace([case], runs=False, tree=self._base.tree)[op][0]
        return self._at_base[op]

    def affected(self) -> dict[str, str]:
        """Give the operators that the change can affect, each with the reason. An empty one needs no mention."""
        if runs_everything(self._base, self._target.options):
            return dict.fromkeys([*self._first, *(case.id for case in self._test_files)], "")
        found = {
            op: why
            for op in self._first
            if (why := self._by_manifest(op) or self._by_source(op) or self._by_use(self._replies[op], self.impact))
        }
        if self._has_changes():
            rest = [case for case in self._target.cases if case.operator.name in self._first.keys() - found.keys()]
            # Prose matters only if a case reads it, which one case of each operator is enough to see.
            some = list({case.operator.name: case for case in reversed(rest)}.values())
            ran = self._trace(some if self._changes_no_code() else _distinct(rest), runs=True)
            impact = Impact(self._base, _all_usages(self._replies.values()), _all_usages(ran.values()))
            for op in self._first.keys() - found.keys():
                why = self._by_use([*self._replies[op], *ran.get(op, [])], impact)
                if why:
                    found[op] = why
        return found | self._affected_test_files()

    def is_new(self, op: str) -> bool:
        """Whether a base that borrows the change's manifest lacks an operator's kernel."""
        if op not in self.footprints:
            return op != OWN_TESTS
        usage, base = self.footprints[op].kernel, self._base
        module, _, attributes = self._first[op].operator.kernel.path.partition(":")
        file = usage.imported.get(module)
        if file and file not in base.added:
            name = attributes.partition(".")[0]
            return file in base.edits and name in _global_names(base.work_tree / file) - _global_names(base.root / file)
        # A new file beside the manifest may only adapt an old kernel.
        new = usage.functions.keys() & base.added
        if any(not (base.work_tree / path).is_relative_to(base.head.manifest.parent) for path in new):
            return True
        return bool(new) and new == usage.functions.keys()

    def stale_build(self, op: str) -> Obstacle | None:
        """Notice compiled code in the work tree that was built before the change edited its sources."""
        root = self._base.work_tree
        if not (own := self._binaries.get(op)):
            return None
        sources = [root / path for path in self._base.having(Role.NATIVE_SOURCE) if (root / path).exists()]
        # An incremental build leaves alone the libraries that a source is no part of.
        every = set().union(*self._binaries.values())
        built = [root / path for path in every if Path(path).is_absolute() or self._base.is_generated(path)]
        newest = max((path.stat().st_mtime for path in built if path.exists()), default=None)
        for source in (source for source in sources if newest and source.stat().st_mtime > newest):
            message = f"{min(own)} is older than {source.name}, which the change edits; build the work tree again"
            return Obstacle(Reason.STALE_BUILD, message)
        return None

    def obstacle_at_base(self, case: Case) -> Obstacle | None:
        """Notice a base that would run the change's compiled code, or would go without a generated file."""
        if (op := case.operator.name) not in self._obstacles:
            self._obstacles[op] = self._find_obstacle(case)
        return self._obstacles[op]

    def _find_obstacle(self, case: Case) -> Obstacle | None:
        base, op, edited = self._base, case.operator.name, self._native_edits
        if base.trouble:
            return Obstacle(Reason.BASE_UNUSABLE, base.trouble)
        if op not in self.footprints:
            is_unproven = edited and not case.test_file
            return Obstacle(Reason.BASE_UNUSABLE, f"what {op} loads could not be traced") if is_unproven else None
        generated = self.impact.generated(self.footprints[op].kernel)
        lacking = [path for path in generated if not (base.root / path).exists()]
        if ours := self._binaries[op]:
            theirs = self._libraries({op: self.loading_at_base(case)}, {op: case}, base.tree)[op]
            loaded = {(base.root / path).resolve() for path in theirs}
            if edited and loaded == {(base.work_tree / path).resolve() for path in ours}:
                shared = f"both sides load {min(loaded)}, and the change edits {edited[0]}"
                return Obstacle(Reason.WRONG_CODE, f"{shared}; name a `build` command that builds a checkout in place")
            names = {path.name for path in loaded}
            lacking += [path for path in sorted(ours) if Path(path).name not in names and path not in base.files]
        if lacking and not base.is_built:
            return Obstacle(Reason.CANNOT_LOAD, f"it lacks {lacking[0]}, which is not in git")
        return None

    def _libraries(
        self, imported: Mapping[str, Reply[Footprint]], cases: Mapping[str, Case], tree: Tree | None
    ) -> dict[str, set[str]]:
        """Give the compiled libraries that each operator loads. Some do so only when called, which may matter now."""
        runnable = [case for case in cases.values() if self._native_edits and self._target.device in case.devices]
        ran = self._trace(runnable, runs=True, tree=tree)
        return {
            op: {path for each in (reply, *ran.get(op, [])) if each.answer for path in each.answer.kernel.binaries}
            for op, reply in imported.items()
        }

    def _has_changes(self) -> bool:
        return any(role is not Role.BASELINE for role in self._base.files.values())

    def _changes_no_code(self) -> bool:
        """Whether the change edits only what matters to nothing but a case that reads it, such as prose or comments."""
        base = self._base
        return all(
            role in (Role.PROSE, Role.BASELINE, Role.PINS)
            or (path in base.edits and base.edits[path].is_cosmetic and path not in base.added)
            for path, role in base.files.items()
        )

    def _affected_test_files(self) -> dict[str, str]:
        """Follow references only. A traced run of a file would take as long as checking it does."""
        base, at_base = self._base, self._revisions.base.get(OWN_TESTS, [])
        found = {
            case.id: "it is new or changed"
            if case.test_file in base.files
            else self._by_manifest("") or "its manifest entry changed"
            for case in self._test_files
            if case not in at_base or case.test_file in base.files or self._by_manifest("")
        }
        rest = [case for case in self._test_files if case.id not in found and self._has_changes()]
        replies = self._trace(rest, runs=False)[OWN_TESTS]
        impact = Impact(base, _all_usages([replies]))
        return found | {reply.result.id: why for reply in replies if (why := self._by_use([reply], impact))}

    def _by_source(self, op: str) -> str:
        files = {Source.of(case.params).file for case in self._revisions.head[op] if case.is_borrowed}
        return next((f"{file} gives it inputs" for file in sorted(files & self._base.files.keys())), "")

    def _by_manifest(self, op: str) -> str:
        """Say how the manifest changed for an operator, or with an empty name, for all."""
        base, revisions = self._base, self._revisions
        if not base.project or base.borrows_manifest:
            return "the base has no manifest to compare with"
        if (base.project.pythonpath, base.project.build) != (base.head.pythonpath, base.head.build):
            return "the manifest's `pythonpath` or `build` changed"
        is_same = op not in revisions.renamed.values() and revisions.base.get(op) == revisions.head.get(op)
        return "" if is_same else "its manifest entry changed"

    def _by_use(self, replies: Sequence[Reply[Footprint]], impact: Impact) -> str:
        usages = _all_usages([replies])
        known, doubted = (filter(None, map(find, usages)) for find in (impact.cause, impact.doubt))
        if cause := next(known, None) or self._doubt_about_all or next(doubted, None):
            return str(cause)
        if not all(reply.answer for reply in replies) and not self._changes_no_code():
            return f"it could not be traced, so {[*self._base.having(Role.PYTHON), *self._base.files][0]} may affect it"
        return ""

    def _trace(self, cases: Iterable[Case], runs: bool, tree: Tree | None = None) -> dict[str, list[Reply[Footprint]]]:
        target, replies = self._target, defaultdict(list)

        def trace(slot: WorkerSlot, case: Case) -> Reply[Footprint]:
            return slot.run(Trace(case, target.seed, runs), tree)

        stage = "tracing" if runs else "importing the base" if tree else "importing"
        # Every process must import the project first, which takes far longer than following references.
        cases = list(cases)
        items_a_slot = 1 if runs or any(case.test_file for case in cases) else 16
        for reply in target.each(stage, trace, cases, target.hint, items_a_slot=items_a_slot):
            replies[reply.result.op].append(reply)
        return replies


def _global_names(file: Path) -> set[str]:
    try:
        return set(
            symtable.symtable(importlib.util.decode_source(file.read_bytes()), file.name, "exec").get_identifiers()
        )
    except (OSError, SyntaxError, ValueError):  # it is compiled or broken, which running it will show
        return set()


def _usages(footprint: Footprint) -> tuple[Usage, ...]:
    return footprint.kernel, footprint.inputs, footprint.judges


def _all_usages(replies: Iterable[Sequence[Reply[Footprint]]]) -> list[Usage]:
    return [usage for some in replies for reply in some if reply.answer for usage in _usages(reply.answer)]


def _distinct(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.kind == "correctness"] + points(it for it in cases if it.kind == "perf")
