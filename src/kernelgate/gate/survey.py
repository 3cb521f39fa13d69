"""Finds what each operator uses of the project, and so which must run and whether each side has its own code."""

import importlib.util
import symtable
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..execution.pool import WorkerSlot
from ..records.adoption import Lines, is_test_code
from ..records.case import OWN_TESTS, Case
from ..records.requests import Reply, Trace
from ..records.result import Reason, Result
from ..records.tree import LENT_SUFFIX, Footprint, Tree, Usage
from ..run.testbed import Testbed
from ..run.timing import points
from .checkout import Base, runs_everything
from .dependencies import ChangedPins
from .files import Role
from .impact import Cause, Impact, doubt_about_all
from .pins import ANYTHING
from .revisions import Revisions
from .staleness import Loaded, stale_files


@dataclass(frozen=True)
class Obstacle:
    """Why one side of an operator cannot be judged by running it."""

    reason: Reason
    message: str


class Survey:
    """Imports each operator in the work tree and follows its references. Those that seem unaffected are also run."""

    def __init__(self, testbed: Testbed, base: Base, revisions: Revisions) -> None:
        self._testbed, self._base, self._revisions = testbed, base, revisions
        self._first = {case.operator.name: case for case in reversed([*testbed.cases, *testbed.cases_elsewhere])}
        self._first.pop(OWN_TESTS, None)
        self._test_files = [case for case in (*testbed.cases, *testbed.cases_elsewhere) if case.test_file]
        self._replies = self._trace(self._first.values(), runs=False)
        self.footprints = {op: replies[0].answer for op, replies in self._replies.items() if replies[0].answer}
        self.impact = Impact(base, _all_usages(self._replies.values()))
        self._at_base: dict[str, Reply[Footprint]] = {}
        self._native_edits = base.having(Role.NATIVE_SOURCE, Role.BUILD_INPUT)
        # Some operators load a built file only when they are called.
        may_be_stale = self._native_edits or (base.head.build and not self._changes_no_code())
        self._called = self._call_once(self._first.values()) if may_be_stale else {}
        self._tests_loaded: list[Reply[Footprint]] = []
        self._pins = ChangedPins(base)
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
        if runs_everything(self._base, self._testbed.options):
            return dict.fromkeys([*self._first, *(case.id for case in self._test_files)], "")
        found = {
            op: why
            for op in self._first
            if (why := self._by_manifest(op) or self._by_source(op) or self._by_use(self._replies[op], self.impact))
        }
        if self._has_changes():
            rest = [case for case in self._testbed.cases if case.operator.name in self._first.keys() - found.keys()]
            # Prose matters only if a case reads it, which one case of each operator is enough to see.
            some = list({case.operator.name: case for case in reversed(rest)}.values())
            ran = self._trace(some if self._changes_no_code() else _distinct(rest), runs=True)
            impact = Impact(self._base, _all_usages(self._replies.values()), _all_usages(ran.values()))
            for op in self._first.keys() - found.keys():
                why = self._by_use([*self._replies[op], *ran.get(op, [])], impact)
                if why:
                    found[op] = why
        return found | self._affected_test_files()

    def reached_through(self, op: str, ran: Lines) -> str:
        """Say how the change affects an operator that was seen to run these lines. Empty if it does not."""
        cause = self.impact.cause(Usage(functions=ran))
        return self._by_use(self._replies[op], self.impact) or str(cause or "")

    def functions_named_by(self, files: Sequence[Case]) -> dict[str, Lines]:
        """Give, by id, the first lines of the functions that each file of tests refers to, where that is known."""
        replies = self._trace(files, runs=False)[OWN_TESTS]
        return {reply.result.id: reply.answer.kernel.functions for reply in replies if reply.answer}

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

    @cached_property
    def changed_pins(self) -> list[str]:
        """List the files that pin another version of something that the kernels run with."""
        packages: set[str] = set()
        for op, case in self._first.items():
            if op not in self.footprints:
                continue
            footprint = self.footprints[op]
            packages |= footprint.kernel.packages
            # A maker may hand the kernel what to call. A test imports much that no kernel runs with.
            maker = footprint.inputs.imported.get((case.operator.inputs or "").partition(":")[0], "")
            if not is_test_code(maker):
                packages |= footprint.inputs.packages
        return list(self._pins.affecting(packages))

    def operators_loading(self, source: str) -> list[str]:
        """List the operators that may run code which is compiled from a source: they read it, or load a library."""
        reading = [op for op, footprint in self.footprints.items() if source in footprint.kernel.read]
        return sorted({*reading, *(op for op in self._first if _libraries(self._traced(op)))})

    def stale_build(self, op: str) -> Obstacle | None:
        """Notice that an operator loads a file which was built before the change edited what it is made from."""
        # A file of tests may not be traceable, so it is taken to load all that anything does.
        loaded = self._loaded(self._everything_traced() if op == OWN_TESTS else self._traced(op))
        for path in sorted({*loaded.modules, *loaded.libraries, *loaded.data}):
            if path in self._stale_files:
                return Obstacle(Reason.STALE_BUILD, self._stale_files[path])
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
        borrowed = self._lent_files_under(case)
        if borrowed:
            return Obstacle(Reason.WRONG_CODE, f"the base's kernel uses the change's {borrowed[0]}, which it was lent")
        generated = self.impact.generated(self.footprints[op].kernel)
        lacking = [path for path in generated if not (base.root / path).exists()]
        ours = _libraries(self._traced(op))
        if ours:
            called = self._call_once([case], base.tree) if edited else {}
            theirs = _libraries([self.loading_at_base(case), *called.get(op, [])])
            loaded = {(base.root / path).resolve() for path in theirs}
            if edited and loaded == {(base.work_tree / path).resolve() for path in ours}:
                shared = f"both sides load {min(loaded)}, and the change edits {edited[0]}"
                return Obstacle(Reason.WRONG_CODE, f"{shared}; name a `build` command that builds a checkout in place")
            names = {path.name for path in loaded}
            lacking += [path for path in sorted(ours) if Path(path).name not in names and path not in base.files]
        if lacking and not base.is_built:
            return Obstacle(Reason.CANNOT_LOAD, f"it lacks {lacking[0]}, which is not in git")
        return None

    def _lent_files_under(self, case: Case) -> list[str]:
        """List the change's files that the base's own kernel uses, although they were lent only to its suite."""
        base, op = self._base, case.operator.name
        entry = self.footprints[op].kernel.imported.get(case.operator.kernel.path.partition(":")[0])
        if not base.borrows_manifest or not entry:
            return []
        replies = [self.loading_at_base(case), *self._call_once([case], base.tree).get(op, [])]
        used = set()
        for usage in (reply.answer.kernel for reply in replies if reply.answer):
            used |= {*usage.functions, *usage.imported.values()}
        lent = {path for path in used if Path(path).stem.endswith(LENT_SUFFIX)}
        # A kernel in a new file adapts an old one, and may import other new files. An empty file only marks a package.
        if entry not in base.added:
            lent |= {path for path in used & base.added if (base.work_tree / path).read_bytes().strip()}
        return sorted(lent)

    def _call_once(self, cases: Iterable[Case], tree: Tree | None = None) -> dict[str, list[Reply[Footprint]]]:
        return self._trace([case for case in cases if self._testbed.device in case.devices], runs=True, tree=tree)

    def _traced(self, op: str) -> list[Reply[Footprint]]:
        return [*self._replies.get(op, []), *self._called.get(op, [])]

    def _everything_traced(self) -> list[Reply[Footprint]]:
        return [*(reply for op in self._first for reply in self._traced(op)), *self._tests_loaded]

    @cached_property
    def _stale_files(self) -> dict[str, str]:
        return stale_files(self._base, self._loaded(self._everything_traced()), self._testbed.progress.say)

    def _loaded(self, replies: Sequence[Reply[Footprint]]) -> Loaded:
        usages = _all_usages([replies])
        libraries = {path for usage in usages for path in usage.binaries}
        return Loaded(
            modules={path for usage in usages for path in self.impact.generated(usage)},
            libraries={path for path in libraries if Path(path).is_absolute() or self._base.is_generated(path)},
            data={path for usage in usages for path in self.impact.generated_data(usage)} - libraries,
            sources={path for usage in usages for path in (*usage.imported.values(), *usage.read)},
        )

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
        has_other_contracts = base.project is not None and base.project.contracts != base.head.contracts
        found = {}
        for case in self._test_files:
            assert case.test_file
            if case.test_file.path in base.files:
                found[case.id] = "it is new or changed"
            elif self._by_manifest("") or case not in at_base:
                found[case.id] = self._by_manifest("") or "its manifest entry changed"
            elif case.test_file.is_adopted and has_other_contracts:
                found[case.id] = "an operator's manifest entry changed"
        rest = [case for case in self._test_files if case.id not in found and self._has_changes()]
        replies = self._tests_loaded = self._trace(rest, runs=False)[OWN_TESTS]
        impact = Impact(base, _all_usages([replies]))
        return found | {reply.result.id: why for reply in replies if (why := self._by_use([reply], impact))}

    def _by_source(self, op: str) -> str:
        files = {case.caller.file for case in self._revisions.head[op] if case.is_adopted}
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
        causes = [*map(impact.cause, usages), self._by_pins(usages), self._doubt_about_all, *map(impact.doubt, usages)]
        for cause in causes:
            if cause:
                return str(cause)
        is_traced = all(reply.answer for reply in replies)
        if not is_traced and (self._base.having(Role.PINS) or not self._changes_no_code()):
            return f"it could not be traced, so {[*self._base.having(Role.PYTHON), *self._base.files][0]} may affect it"
        return ""

    def _by_pins(self, usages: Sequence[Usage]) -> Cause | None:
        packages = {package for usage in usages for package in usage.packages}
        for path, distribution in self._pins.affecting(packages).items():
            what = "what may be any dependency" if distribution == ANYTHING else distribution
            return Cause(path, f"changes the pin of {what}")
        return None

    def _trace(self, cases: Iterable[Case], runs: bool, tree: Tree | None = None) -> dict[str, list[Reply[Footprint]]]:
        testbed, replies = self._testbed, defaultdict(list)

        def trace(slot: WorkerSlot, case: Case) -> Reply[Footprint]:
            return slot.run(Trace(case, testbed.seed, runs), tree)

        stage = "tracing" if runs else "importing the base" if tree else "importing"
        # Every process must import the project first, which takes far longer than following references.
        cases = list(cases)
        items_a_slot = 1 if runs or any(case.test_file for case in cases) else 16
        for reply in testbed.each(stage, trace, cases, testbed.hint, items_a_slot=items_a_slot):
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


def _libraries(replies: Iterable[Reply[Footprint]]) -> set[str]:
    """Give the compiled libraries that a kernel was seen to load."""
    return {path for reply in replies if reply.answer for path in reply.answer.kernel.binaries}


def _distinct(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.kind == "correctness"] + points(it for it in cases if it.kind == "perf")
