"""Finds the ways in which a change to the manifest makes the gate easier to pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from ..compare.metrics import default_threshold
from ..manifest.selection import on_device
from ..manifest.values import case_id
from ..records.adoption import THE_TESTS_OWN
from ..records.case import Allowance, Case, Device, Operator, Weakness
from ..records.metrics import THRESHOLD_NAMES

# Requirements are compared by which of these they allow.
_VERSIONS = {
    "capability": [f"{major}.{minor}" for major in range(5, 20) for minor in range(10)],
    "triton": [f"{major}.{minor}.{patch}" for major in range(2, 6) for minor in range(20) for patch in range(4)],
}
_DROPPED: tuple[Weakness, str] = ("cases", "dropped")
# The keys of an operator that name its arguments.
ARGUMENT_LISTS = ("mutates", "destroys", "contiguous", "batch_invariant")
_EXCEPTIONS = {"waive": "waived", "xfail": "marked as a known failure", "loosen": "given looser limits"}


@dataclass(frozen=True)
class Weakening:
    op: str
    kind: Weakness
    what: str
    case_ids: list[str]
    # False where it could not be ruled out, as the base would not run.
    is_certain: bool = True


def in_the_manifest(
    op: str, base: Sequence[Case], head: Sequence[Case], axes: Mapping[str, str], arguments: Mapping[str, str]
) -> list[Weakening]:
    """Compare one operator's cases on every device, so that a gate without a GPU also guards those that need one.

    `axes` are its renamed keys, and `arguments` its renamed arguments.
    """
    found: defaultdict[tuple[Weakness, str], dict[str, None]] = defaultdict(dict)
    base = [replace(case, operator=_with_new_names(case.operator, arguments)) for case in base]
    for device in dict.fromkeys(device for case in base for device in case.devices):
        replaced = {case.id for case in replaced_cases(base, head, axes, device)}
        successors = _as_a_gate_runs(head, device)
        by_range = defaultdict(list)
        for case in (case for case in head if case.ranges and device in case.devices):
            by_range[_apart_from_ranges(case, {})].append(case)
        for old in _as_a_gate_runs(base, device).values():
            wider = (
                [it for it in by_range[_apart_from_ranges(old, axes)] if _covers(it, old, axes)] if old.ranges else []
            )
            new = successors.get(old.id) or min(wider, key=lambda case: case.tier, default=None)
            if old.id in replaced:
                ways = min((list(_ways(old, it, device)) for it in _successors(old, base, head, device)), key=len)
            else:
                ways = list(_ways(old, new, device)) if new else [_DROPPED]
            for way in ways:
                found[way][old.id] = None
    return [Weakening(op, kind, what, list(ids)) for (kind, what), ids in found.items()]


def replaced_cases(base: Sequence[Case], head: Sequence[Case], axes: Mapping[str, str], device: Device) -> list[Case]:
    """List an operator's cases that are gone from a device, if as many with the same keys have come in their place.

    That is an edit, which a gate judges by running the old cases too. To have fewer cases is a weakening.
    """
    declared = {case.id for case in head}
    gone = [case for case in _as_a_gate_runs(base, device).values() if case.id not in declared]
    # A range is compared by its ends, and a test that is gone cannot give its inputs.
    gone = [case for case in gone if not (case.ranges or case.is_adopted or case.test_file)]
    replaced = []
    for case in gone:
        keys = {axes.get(key, key) for key in case.params}
        come = [other for other in _successors(case, base, head, device) if other.params.keys() == keys]
        if len(come) >= sum(_are_alike(case, other) and other.params.keys() == case.params.keys() for other in gone):
            replaced.append(case)
    return replaced


def _successors(old: Case, base: Sequence[Case], head: Sequence[Case], device: Device) -> list[Case]:
    """List the new cases that could take an old one's place."""
    known = {case.id for case in base}
    return [case for case in _as_a_gate_runs(head, device).values() if case.id not in known and _are_alike(old, case)]


def _are_alike(one: Case, other: Case) -> bool:
    return (one.kind, one.mode, one.tier) == (other.kind, other.mode, other.tier)


def _with_new_names(operator: Operator, arguments: Mapping[str, str]) -> Operator:
    lists = {key: getattr(operator, key) for key in ARGUMENT_LISTS if isinstance(getattr(operator, key), list)}
    return replace(operator, **{key: [arguments.get(name, name) for name in names] for key, names in lists.items()})


def _as_a_gate_runs(cases: Sequence[Case], device: Device) -> dict[str, Case]:
    """Pick each id's case as a gate does: from the first table that allows the device, nightly ones last."""
    return {case.id: case for case in on_device(sorted(cases, key=lambda case: case.tier), device)}


def _apart_from_ranges(case: Case, axes: Mapping[str, str]) -> str:
    return case_id("", {axes.get(key, key): None if key in case.ranges else it for key, it in case.params.items()})


def _covers(new: Case, old: Case, axes: Mapping[str, str]) -> bool:
    """Whether ranges reach as far as they did. A wider one draws other sizes, and is no weakening."""
    spans = [(span, new.ranges[axes.get(key, key)]) for key, span in old.ranges.items()]
    return all(now.least <= was.least and now.most >= was.most and now.count >= was.count for was, now in spans)


def _ways(old: Case, new: Case, device: Device) -> Iterator[tuple[Weakness, str]]:
    if (old.tier, new.tier) == ("default", "nightly"):
        yield "cases", "moved to the nightly tier"
    if _needs_more(old, new):
        what = "Triton" if _hardware(old) == _hardware(new) else "hardware"
        yield "cases", f"given a new {what} requirement"
    if new.grad_output != old.grad_output:
        yield "inputs", "given another incoming gradient"
    yield from (("checks", words) for words in (*_laxer_judging(old, new), *_new_exceptions(old, new, device)))
    for name, metric in THRESHOLD_NAMES.items():
        before, after = (case.thresholds.get(metric, default_threshold(metric)) for case in (old, new))
        if after > before and new.kind == "perf":
            yield "thresholds", f"given a {name} threshold of {after:g} in place of {before:g}"


def _hardware(case: Case) -> set[tuple[str | None, float | None]]:
    return {(needs.capability, needs.memory_gb) for needs in case.requires} - {(None, None)}


def _needs_more(old: Case, new: Case) -> bool:
    def memory(case: Case) -> float:
        return max((needs.memory_gb or 0 for needs in case.requires), default=0)

    def allowed(case: Case, key: str) -> set[str]:
        wanted = SpecifierSet(",".join(filter(None, (getattr(needs, key) for needs in case.requires))))
        return set(wanted.filter(_VERSIONS[key]))

    if old.requires == new.requires:
        return False
    rules_out_more = any(allowed(old, key) - allowed(new, key) for key in _VERSIONS)
    return bool(_hardware(new) and not _hardware(old)) or memory(new) > memory(old) or rules_out_more


def _laxer_judging(old: Case, new: Case) -> Iterator[str]:
    was, now = old.operator, new.operator
    if new.tf32 and not old.tf32:
        yield "allowed TF32"
    if now.comparer and not was.comparer:
        yield "given a comparer in place of the derived limits"
    if old.is_adopted_file and not new.is_adopted_file:
        yield "no longer adopted"
    # A reference that was found in the base's test is put to the change's kernel in any case.
    if old.has_reference and not new.has_reference and not (old.found_in and was.reference == THE_TESTS_OWN):
        yield "no longer checked against a reference"
    if was.truth and not now.truth:
        yield "no longer judged by `truth`"
    if now.reference == now.kernel.path and was.reference != was.kernel.path:
        yield "compared with the kernel itself"
    for name in sorted(was.checks.keys() - now.checks.keys() if new.kind == "correctness" else ()):
        yield f"no longer given the check {name}"
    spent = set(now.destroys) - set(was.destroys)
    written = set(now.mutates) - {*was.mutates, *was.destroys}
    for name in sorted(spent | written):
        yield f"allowed to overwrite {name}"
    if new.kind == "correctness" and was.batch_invariant and not now.batch_invariant:
        yield "no longer held to batch invariance"
    if new.kind == "correctness" and was.contiguous is not True:
        promised = ["any argument"] if now.contiguous is True else now.contiguous or []
        yield from (f"no longer given other layouts of {it}" for it in promised if not was.is_promised_dense(it))


def _new_exceptions(old: Case, new: Case, device: Device) -> Iterator[str]:
    def counts(allowance: Allowance) -> bool:
        is_new_check = allowance.check in new.operator.checks.keys() - old.operator.checks.keys()
        # Of the checks, a perf case meets only `accuracy`.
        return (
            device in allowance.devices
            and not is_new_check
            and (new.kind == "correctness" or allowance.check in (None, "accuracy"))
        )

    for key, words in _EXCEPTIONS.items():
        earlier = [each for each in getattr(old, key) if device in each.devices]
        for allowance in filter(counts, getattr(new, key)):
            if not any(each.check in (None, allowance.check) and each.factor >= allowance.factor for each in earlier):
                yield f"{words} for {allowance.check}" if allowance.check else words
