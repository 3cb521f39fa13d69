"""Finds the ways in which a change to the manifest makes the gate easier to pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from ..compare.metrics import default_threshold
from ..manifest.selection import on_device
from ..manifest.values import case_id
from ..records.adoption import REFERENCE_FROM_TEST
from ..records.case import Case, Device, Operator, Weakness
from ..records.metrics import THRESHOLD_NAMES

# Requirements are compared by which of these they allow.
_VERSIONS = {
    "capability": [f"{major}.{minor}" for major in range(5, 20) for minor in range(10)],
    "triton": [f"{major}.{minor}.{patch}" for major in range(2, 6) for minor in range(20) for patch in range(4)],
}
# The keys of an operator that name its arguments.
ARGUMENT_LISTS = ("mutates", "destroys", "contiguous", "batch_invariant")
_EXCEPTIONS = {"waive": "waived", "xfail": "marked as a known failure", "loosen": "given looser limits"}


@dataclass(frozen=True)
class Weakening:
    """One way in which a change makes the gate easier to pass for some cases of an operator."""

    op: str
    kind: Weakness
    # What was done to the cases, in words that follow their number, such as "dropped".
    what: str
    case_ids: list[str]
    # False where it could not be ruled out, as the base would not run.
    is_certain: bool = True


class CaseWeakening(NamedTuple):
    """One way in which a single case got easier to pass. The fields are as in `Weakening`."""

    kind: Weakness
    what: str
    is_certain: bool = True

    def for_cases(self, op: str, case_ids: list[str]) -> Weakening:
        """Return a `Weakening` that records that these cases of an operator all got easier to pass in this one way."""
        return Weakening(op, self.kind, self.what, case_ids, self.is_certain)


def find_manifest_weakenings(
    op: str, base: Sequence[Case], head: Sequence[Case], axes: Mapping[str, str], arguments: Mapping[str, str]
) -> list[Weakening]:
    """List the ways in which the head's manifest asks less of one operator than the base's does.

    Cases are compared on every device, so that a gate without a GPU also guards those that need one. `axes` and
    `arguments` give the head's names for the operator's renamed axes and arguments.
    """
    # The inner dicts are ordered sets of case ids.
    found: defaultdict[CaseWeakening, dict[str, None]] = defaultdict(dict)
    base = [replace(case, operator=_rename_listed_arguments(case.operator, arguments)) for case in base]
    for device in dict.fromkeys(device for case in base for device in case.devices):
        for old, weakenings in _compare_on_device(base, head, axes, device):
            for weakening in weakenings:
                found[weakening][old.id] = None
    return [weakening.for_cases(op, list(ids)) for weakening, ids in found.items()]


def _compare_on_device(
    base: Sequence[Case], head: Sequence[Case], axes: Mapping[str, str], device: Device
) -> Iterator[tuple[Case, list[CaseWeakening]]]:
    """Yield each of an operator's base cases on one device, with the ways in which the head made it easier to pass.

    Each is compared with the head's case that keeps or replaces it, and counts as dropped if there is none. `axes` maps
    renamed parameters from their old names to the new.
    """
    replaced = {case.id for case in find_replaced_cases(base, head, axes, device)}
    head_by_id = _index_gated_cases(head, device)
    head_with_ranges = defaultdict(list)
    for case in head:
        if case.ranges and device in case.devices:
            head_with_ranges[_id_without_ranges(case, {})].append(case)

    for old in _index_gated_cases(base, device).values():
        if old.id in replaced:
            candidates = _list_possible_successors(old, base, head, device)
            yield old, min((list(_compare_cases(old, case, device)) for case in candidates), key=len)
            continue
        new = head_by_id.get(old.id)
        if not new and old.ranges:
            wider = [
                case for case in head_with_ranges[_id_without_ranges(old, axes)] if _covers_ranges(case, old, axes)
            ]
            new = min(wider, key=lambda case: case.tier, default=None)
        if new:
            yield old, list(_compare_cases(old, new, device))
        else:
            yield old, [CaseWeakening("cases", "dropped")]


def find_replaced_cases(
    base: Sequence[Case], head: Sequence[Case], axes: Mapping[str, str], device: Device
) -> list[Case]:
    """List an operator's base cases on a device that the head replaces by others, as when a size is edited.

    A removed case counts if the head adds at least as many similar cases, with the same parameter names, as it removes.
    A gate judges such an edit by running the old cases too, while having fewer cases needs approval. `axes` maps
    renamed parameters from their old names to the new.
    """
    declared = {case.id for case in head}
    removed = [case for case in _index_gated_cases(base, device).values() if case.id not in declared]
    # A range is compared by its ends, and a test that is gone cannot give its inputs.
    removed = [case for case in removed if not (case.ranges or case.is_adopted or case.test_file)]
    replaced = []
    for case in removed:
        keys = {axes.get(key, key) for key in case.params}
        added = [other for other in _list_possible_successors(case, base, head, device) if other.params.keys() == keys]
        alike = [other for other in removed if _has_same_kind_mode_and_tier(case, other)]
        if len(added) >= sum(other.params.keys() == case.params.keys() for other in alike):
            replaced.append(case)
    return replaced


def _list_possible_successors(old: Case, base: Sequence[Case], head: Sequence[Case], device: Device) -> list[Case]:
    """List the cases that the head adds on a device and that could replace the removed case `old`.

    They match it in being a correctness or a perf case, in the pass that is timed, and in being nightly or not.
    """
    known = {case.id for case in base}
    return [
        case
        for case in _index_gated_cases(head, device).values()
        if case.id not in known and _has_same_kind_mode_and_tier(old, case)
    ]


def _has_same_kind_mode_and_tier(one: Case, other: Case) -> bool:
    """Return whether two cases match in being correctness or perf, in the pass timed, and in being nightly or not."""
    return (one.kind, one.mode, one.tier) == (other.kind, other.mode, other.tier)


def _rename_listed_arguments(operator: Operator, arguments: Mapping[str, str]) -> Operator:
    """Return a copy of an operator's settings with renamed arguments updated in lists such as `mutates`.

    `arguments` maps the old names to the new.
    """
    lists = {key: getattr(operator, key) for key in ARGUMENT_LISTS if isinstance(getattr(operator, key), list)}
    return replace(operator, **{key: [arguments.get(name, name) for name in names] for key, names in lists.items()})


def _index_gated_cases(cases: Sequence[Case], device: Device) -> dict[str, Case]:
    """Return by id the cases that can run on a device.

    Where several have one id, the first that the manifest declares wins, and a regular case wins over a nightly one.
    """
    return {case.id: case for case in on_device(sorted(cases, key=lambda case: case.tier), device)}


def _id_without_ranges(case: Case, axes: Mapping[str, str]) -> str:
    """Return a key that is the same for cases which differ only in sizes drawn at random from ranges.

    `axes` maps renamed parameters from their old names to the new, which the key uses.
    """
    params = {axes.get(key, key): None if key in case.ranges else value for key, value in case.params.items()}
    return case_id("", params)


def _covers_ranges(new: Case, old: Case, axes: Mapping[str, str]) -> bool:
    """Return whether each range from which `new` draws sizes contains that of `old`, and draws at least as many.

    A wider range draws other sizes, but tests no less. `axes` maps renamed parameters from old names to new.
    """
    spans = [(span, new.ranges[axes.get(key, key)]) for key, span in old.ranges.items()]
    return all(now.least <= was.least and now.most >= was.most and now.count >= was.count for was, now in spans)


def _compare_cases(old: Case, new: Case, device: Device) -> Iterator[CaseWeakening]:
    """Yield each way in which the manifest's settings make the case `new` easier to pass on a device than `old`."""
    if (old.tier, new.tier) == ("default", "nightly"):
        yield CaseWeakening("cases", "moved to the nightly tier")
    if _has_stricter_requirements(old, new):
        what = "Triton" if _hardware_requirements(old) == _hardware_requirements(new) else "hardware"
        yield CaseWeakening("cases", f"given a new {what} requirement")
    if new.grad_output != old.grad_output:
        yield CaseWeakening("inputs", "given another incoming gradient")
    for what in (*_describe_laxer_judging(old, new), *_describe_new_exceptions(old, new, device)):
        yield CaseWeakening("checks", what)
    if new.kind == "perf":
        for name, metric in THRESHOLD_NAMES.items():
            before = old.thresholds.get(metric, default_threshold(metric))
            after = new.thresholds.get(metric, default_threshold(metric))
            if after > before:
                yield CaseWeakening("thresholds", f"given a {name} threshold of {after:g} in place of {before:g}")


def _hardware_requirements(case: Case) -> set[tuple[str | None, float | None]]:
    """Return the pairs of compute capability and memory that a case requires."""
    return {(needs.capability, needs.memory_gb) for needs in case.requires} - {(None, None)}


def _has_stricter_requirements(old: Case, new: Case) -> bool:
    """Return whether a case's new `requires` would skip it on hardware or a Triton that used to run it."""

    def required_memory(case: Case) -> float:
        """Return the most GPU memory, in GB, that any of a case's requirements asks for, or 0 if none does."""
        return max((needs.memory_gb or 0 for needs in case.requires), default=0)

    def allowed_versions(case: Case, key: str) -> set[str]:
        """Return the versions of `key`, a compute capability or Triton, that a case's requirements allow."""
        wanted = SpecifierSet(",".join(filter(None, (getattr(needs, key) for needs in case.requires))))
        return set(wanted.filter(_VERSIONS[key]))

    if old.requires == new.requires:
        return False
    rules_out_more = any(allowed_versions(old, key) - allowed_versions(new, key) for key in _VERSIONS)
    return (
        bool(_hardware_requirements(new) and not _hardware_requirements(old))
        or required_memory(new) > required_memory(old)
        or rules_out_more
    )


def _describe_laxer_judging(old: Case, new: Case) -> Iterator[str]:
    """Yield a phrase for each setting that judges a new case less strictly, such as TF32 or a lost reference."""
    was, now = old.operator, new.operator
    if new.tf32 and not old.tf32:
        yield "allowed TF32"
    if now.comparer and not was.comparer:
        yield "given a comparer in place of the derived limits"
    if old.is_adopted_file and not new.is_adopted_file:
        yield "no longer adopted"
    # A reference that was found in the base's test is put to the change's kernel in any case.
    if old.has_reference and not new.has_reference and not (old.found_in and was.reference == REFERENCE_FROM_TEST):
        yield "no longer checked against a reference"
    if was.truth and not now.truth:
        yield "no longer judged by `truth`"
    if now.reference == now.kernel.path and was.reference != was.kernel.path:
        yield "compared with the kernel itself"
    if new.kind == "correctness":
        for name in sorted(was.checks.keys() - now.checks.keys()):
            yield f"no longer given the check {name}"
    for target in was.targets:
        if target not in now.targets:
            yield f"no longer compiled for {target}"
    if new.kind == "correctness" and was.max_elements and (now.max_elements or 0) < was.max_elements:
        yield f"no longer held to be safe up to {was.max_elements:,} elements"
    destroyed = set(now.destroys) - set(was.destroys)
    written = set(now.mutates) - {*was.mutates, *was.destroys}
    for name in sorted(destroyed | written):
        yield f"allowed to overwrite {name}"
    if new.kind == "correctness" and was.batch_invariant and not now.batch_invariant:
        yield "no longer held to batch invariance"
    if new.kind == "correctness" and was.contiguous is not True:
        promised = ["any argument"] if now.contiguous is True else now.contiguous or []
        for argument in promised:
            if not was.is_promised_dense(argument):
                yield f"no longer given other layouts of {argument}"


def _describe_new_exceptions(old: Case, new: Case, device: Device) -> Iterator[str]:
    """Yield a phrase, such as "waived for accuracy", for each excuse from a check that `new` has and `old` lacks.

    These are the head's and the base's version of a case. An excuse is a `waive`, `xfail` or `loosen` entry for this
    device, and one that loosens a limit further counts as new.
    """
    added_checks = new.operator.checks.keys() - old.operator.checks.keys()
    for key, phrase in _EXCEPTIONS.items():
        old_entries = [entry for entry in getattr(old, key) if device in entry.devices]
        for entry in getattr(new, key):
            # Of the checks, a perf case meets only `accuracy`.
            is_run = new.kind == "correctness" or entry.check in (None, "accuracy")
            if device not in entry.devices or entry.check in added_checks or not is_run:
                continue
            if not any(known.check in (None, entry.check) and known.factor >= entry.factor for known in old_entries):
                yield f"{phrase} for {entry.check}" if entry.check else phrase
