"""`kernelgate mutate`: plants each fault in turn, and runs cases until one fails."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from .. import git
from ..compare.verdict import EXIT_CODES
from ..errors import UsageError
from ..execution.pool import WorkerSlot
from ..records.case import Case
from ..records.coverage import MUTANTS_FORMAT, Mutant, Mutants, Mutation, Outcome
from ..records.requests import Check, Compile, ListCode, ListMutations
from ..records.result import Reason
from ..run.checking import check
from ..run.options import Options
from ..run.running import open_run
from ..run.target import Target
from ..store import files

# Nearly every kill is by one of these. A mutant that passes them in every case gets all the checks in a few.
_QUICK_CHECKS, _CASES_FULLY_CHECKED = ["accuracy", "side-effects", "memory"], 3
# Put in a fault's place, it makes a kernel raise if any case reaches that code.
_PROBE = "kernelgate_reached_this"


def mutate(options: Options) -> int:
    if options.resume or options.takes_several_models:
        raise UsageError("mutate takes neither --resume nor several GPU models")
    mutants: list[Mutant] = []
    enough: dict[str, list[str]] = {}
    with open_run(options) as run:
        is_wanted = _changed_since(run.project.root, options.base) if options.base else lambda _: True
        for target in run.targets():
            cases = [
                it for it in target.cases if not it.test_file and not any(needs.memory_gb for needs in it.requires)
            ]
            run.record(check(target, cases))
            sound = [case for case in cases if target.results[case.id].verdict == "passed"]
            for op in dict.fromkeys(case.operator.name for case in sound):
                hunt = _Hunt(target, [case for case in sound if case.operator.name == op])
                mutants += hunt.mutants(is_wanted)
                enough[op] = hunt.enough_cases()
        files.write(run.outputs.folder / "mutants.json", msgspec.json.encode(Mutants(MUTANTS_FORMAT, mutants, enough)))
        run.notes.remarks.extend(_summary(mutants, enough))
        score = _score(mutants)
        if score is not None and score < options.min_score:
            run.notes.failures.append(
                f"{score:.1%} of the mutants were killed, and --min-score asks for {options.min_score:.1%}"
            )
        elif score is None and not options.base:
            run.notes.doubts.append(
                "there is no mutant to judge: no passing case launches a Triton kernel of the project's"
            )
    # A case that fails unmutated leaves the score in doubt, and says nothing of it.
    return EXIT_CODES["undecided"] if run.exit_code == EXIT_CODES["fail"] and not run.notes.failures else run.exit_code


class _Hunt:
    """The mutants of one operator, against its passing cases."""

    def __init__(self, target: Target, cases: Sequence[Case]) -> None:
        self._target, self._op = target, cases[0].operator.name
        self._cases = sorted(cases, key=lambda case: target.results[case.id].seconds)
        # The cases that launch each mutation's function.
        self._launching: defaultdict[Mutation, list[Case]] = defaultdict(list)
        self._kills: dict[Mutation, tuple[Case, list[str] | None]] = {}
        self._sound_code: dict[str, list[str] | None] = {}
        self._lock = threading.Lock()

    def mutants(self, is_wanted: Callable[[Mutation], bool]) -> list[Mutant]:
        target = self._target
        listed = dict(
            target.each(
                "listing mutants",
                lambda slot, it: (it.id, slot.run(ListMutations(it, target.seed)).answer),
                self._cases,
            )
        )
        for case in self._cases:
            for mutation in filter(is_wanted, listed[case.id] or []):
                self._launching[mutation].append(case)
        found = target.each(f"mutating {self._op}", self._hunt, list(self._launching))
        return sorted(found, key=lambda mutant: (mutant.file, mutant.line, mutant.change))

    def enough_cases(self) -> list[str]:
        """Leave out, one by one, each killing case whose kills the others can take over."""
        kept = {case.id: case for case, _ in self._kills.values()}
        for spare in sorted(kept, key=lambda it: (self._kill_counts()[it], it)):
            others = [case for case in kept.values() if case.id != spare]
            own = [mutation for mutation, (case, _) in self._kills.items() if case.id == spare]

            def heir(slot: WorkerSlot, mutation: Mutation, others: list[Case] = others) -> tuple[Mutation, Case | None]:
                return mutation, self._killer(slot, mutation, others, self._kills[mutation][1])[0]

            # One is tried first, since most cases that are needed show it at once.
            heirs = dict(self._target.pool.shared(heir, own[:1]))
            heirs |= dict(self._target.pool.shared(heir, own[1:])) if all(heirs.values()) else {}
            if all(heirs.values()):
                self._kills |= {it: (case, self._kills[it][1]) for it, case in heirs.items() if case}
                del kept[spare]
        return sorted(kept)

    def _hunt(self, slot: WorkerSlot, mutation: Mutation) -> Mutant:
        def ending(outcome: Outcome, case: str = "", is_unreached: bool = False) -> Mutant:
            return Mutant(self._op, mutation.file, mutation.line, mutation.change, outcome, case, is_unreached)

        kills = self._kill_counts()
        cases = sorted(self._launching[mutation], key=lambda case: -kills[case.id])
        for some, checks in ((cases, _QUICK_CHECKS), (cases[:_CASES_FULLY_CHECKED], None)):
            killer, is_invalid = self._killer(slot, mutation, some, checks)
            if is_invalid:
                return ending("invalid")
            if killer:
                with self._lock:
                    self._kills[mutation] = killer, checks
                return ending("killed", killer.id)
        probe = replace(mutation, text=_PROBE)
        if all(slot.run(ListCode(case, self._target.seed, probe)).answer for case in cases):
            return ending("survived", is_unreached=True)
        return ending(
            "equivalent" if all(self._has_the_same_code(slot, case, mutation) for case in cases) else "survived"
        )

    def _killer(
        self, slot: WorkerSlot, mutation: Mutation, cases: Iterable[Case], checks: list[str] | None
    ) -> tuple[Case | None, bool]:
        """Give the first case that fails, or say that the mutant does not compile."""
        for case in cases:
            result = slot.run(Check(case, self._target.seed, checks, mutation=mutation)).result
            if result.reason == Reason.INVALID_MUTANT:
                return None, True
            if result.verdict == "failed" and result.reason != Reason.OUT_OF_MEMORY:
                return case, False
        return None, False

    def _has_the_same_code(self, slot: WorkerSlot, case: Case, mutation: Mutation) -> bool:
        if case.id not in self._sound_code:
            self._sound_code[case.id] = self._code(slot, case, None)
        return bool(sound := self._sound_code[case.id]) and self._code(slot, case, mutation) == sound

    def _code(self, slot: WorkerSlot, case: Case, mutation: Mutation | None) -> list[str] | None:
        launched = slot.run(ListCode(case, self._target.seed, mutation)).answer
        if not launched or not launched.records:
            return launched.hashes if launched else None
        compiled = slot.run(Compile(case, self._target.seed, launched.records, "sm_90", mutation)).answer
        return sorted({kernel.code for kernel in compiled}) if compiled else None

    def _kill_counts(self) -> Counter[str]:
        with self._lock:
            return Counter(case.id for case, _ in self._kills.values())


def _changed_since(root: Path, ref: str) -> Callable[[Mutation], bool]:
    top = git.top_level(root)
    lines = git.changed_lines(top, git.merge_base(root, ref))
    return lambda it: any(it.line in span for span in lines.get(os.path.relpath(root / it.file, top), []))


def _score(mutants: Sequence[Mutant]) -> float | None:
    counts = Counter(mutant.outcome for mutant in mutants)
    return counts["killed"] / judged if (judged := counts["killed"] + counts["survived"]) else None


def _summary(mutants: Sequence[Mutant], enough: dict[str, list[str]]) -> list[str]:
    lines = []
    for op, cases in enough.items():
        own = [mutant for mutant in mutants if mutant.op == op]
        if (score := _score(own)) is None:
            continue
        counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(it.outcome for it in own).most_common())
        lines.append(f"{op}: {score:.1%} of the mutants were killed ({counts}).")
        lines += [f"{op}: these cases alone kill as many: {', '.join(cases)}"] if cases else []
        lines += [
            f"{op}: survived at {it.file}:{it.line}: {it.change}{' (no case reaches it)' * it.is_unreached}"
            for it in own
            if it.outcome == "survived"
        ]
    return lines or ["No line of a Triton kernel was mutated."]
