"""The ways in which a change to the manifest makes the gate easier to pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..compare.metrics import default_threshold
from ..records.case import THRESHOLD_NAMES, Case, Weakness


@dataclass(frozen=True)
class Weakening:
    op: str
    kind: Weakness
    what: str
    case_ids: list[str]


def in_the_manifest(op: str, theirs: Sequence[Case], ours: Sequence[Case]) -> list[Weakening]:
    """Every device counts, so that a gate without a GPU also guards the cases that need one."""
    candidates = defaultdict(list)
    for case in ours:
        candidates[case.id].append(case)
    found: defaultdict[tuple[Weakness, str], dict[str, None]] = defaultdict(dict)
    for old in theirs:
        for device in old.devices:
            # A gate leaves nightly tables out, and of the rest the first that allows the device speaks for a case.
            on_device = sorted((it for it in candidates[old.id] if device in it.devices), key=lambda it: it.tier)
            for way in _ways(old, on_device[0]) if on_device else [_DROPPED]:
                found[way][old.id] = None
    return [Weakening(op, kind, what, list(ids)) for (kind, what), ids in found.items()]


_DROPPED: tuple[Weakness, str] = ("cases", "dropped")


def _ways(old: Case, new: Case) -> Iterator[tuple[Weakness, str]]:
    if (old.tier, new.tier) == ("default", "nightly"):
        yield "cases", "moved to the nightly tier"
    if any(needs not in old.requires for needs in new.requires):
        yield "cases", "given a new hardware requirement"
    if new.grad_output != old.grad_output:
        yield "inputs", "given another incoming gradient"
    if new.tf32 and not old.tf32:
        yield "checks", "allowed TF32"
    if new.operator.comparer not in (None, old.operator.comparer):
        yield "checks", "given another comparer"
    if old.operator.truth and not new.operator.truth:
        yield "checks", "no longer judged by `truth`"
    spent = set(new.operator.destroys) - set(old.operator.destroys)
    written = set(new.operator.mutates) - {*old.operator.mutates, *old.operator.destroys}
    for name in sorted(spent | written):
        yield "checks", f"allowed to overwrite {name}"
    for key, words in (("waive", "waived"), ("xfail", "marked as a known failure"), ("loosen", "given looser limits")):
        for allowance in getattr(new, key) if new.kind == "correctness" else []:
            if not any(allowance.is_within(earlier) for earlier in getattr(old, key)):
                yield "checks", f"{words}{f' for {allowance.check}' if allowance.check else ''}"
    for name, metric in THRESHOLD_NAMES.items():
        before, after = (case.thresholds.get(metric, default_threshold(metric)) for case in (old, new))
        if after > before and new.kind == "perf":
            yield "thresholds", f"given a {name} threshold of {after:g} in place of {before:g}"
