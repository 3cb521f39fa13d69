"""Converts runs that an earlier release stored to the current format, so that no other code knows an older one.

Every run file is read through `runs.read_run_as`, which applies these steps to the parsed JSON. Runs are the only
stored files whose format has changed.
"""

import re
from typing import Any

from ..records.differences import DifferenceKind
from ..records.faults import FaultKind
from ..records.notes import Topic
from ..records.result import Reason

# A run, or a part of one, as parsed JSON.
_Json = dict[str, Any]

# Format 1 listed a shard's gaps by the verdict that each gave. These causes give the same verdicts.
_GAP_CAUSE_BY_VERDICT = {"undecided": Reason.NO_RESULT, "pass": Reason.FILTERED}
_GAP_PATTERNS = {
    Reason.FILTERED: r"a partial run",
    Reason.WEAK_INPUTS: r"zeros would pass|every result of",
    Reason.NO_RESULT: r"the run broke off|no case was run|every case was skipped",
}
# The first pattern that matches a sentence decides, here and below.
_CAUSE_PATTERNS = {
    DifferenceKind.HOST_TIME: r"the device takes no longer",
    DifferenceKind.RECOMPILES: r"(?P<kernel>.*) is compiled again",
    DifferenceKind.KERNEL_ADDED: r"(?P<kernel>.*): new \(launched",
    DifferenceKind.KERNEL_REMOVED: r"(?P<kernel>.*): gone \(launched",
    DifferenceKind.TARGET: r"it is compiled for",
    DifferenceKind.AUTOTUNING: r"(?P<kernel>.*): autotuning chose",
    DifferenceKind.SYNCS: r"host syncs",
    DifferenceKind.PEAK_MEMORY: r"it holds .* more at its peak",
    DifferenceKind.KERNEL_CHANGED: r"(?P<kernel>.*?): .* → ",
    DifferenceKind.VERSION: r"\S+ \S+ → ",
}
# The one-word names in a sentence on a changed kernel that are not those of its constants.
_KERNEL_FIELDS = ("launches", "grid", "registers", "spills", "pipelined", "code")
_NOTE_PATTERNS = {
    Topic.SUMMARY: r"Added |Watched ",
    Topic.DESTROYS: r"\S+:(?P<callee>\w+)\S* overwrites ",
    Topic.WEAK_TEST: r"Weak test: .* cannot fail when \S+:(?P<callee>\w+)",
    Topic.SKIPPED_TESTS: r"Skipped: |\S+ could not be collected",
    Topic.FAILED_TESTS: r"Did not pass: ",
    Topic.PASSED_OVER: r"Passed over: ",
}


def _migrate_run_from_format_1(run: _Json) -> _Json:
    """Convert a parsed run from format 1 to format 2, which holds as fields what format 1 said in sentences."""
    for result in run["results"]:
        _add_skip_reasons(result)
        _add_facts_of_result(result)
    _add_note_topics(run)
    if run.get("shard"):
        _convert_shard(run)
    else:
        _add_gaps(run)
    if "scope" not in run and run["command"] != "import":
        # The run did not record its filters, so the absence of a case from it proves nothing.
        run["scope"] = {"is_cut_short": True}
    return run | {"format": 2}


def _add_skip_reasons(result: _Json) -> None:
    """Set `reason` on a skipped result of format 1, and on each of the result's skipped findings."""
    if result["verdict"] == "skipped" and not result.get("reason"):
        result["reason"] = _infer_skip_reason(result)
    for finding in result.get("findings", []):
        if finding["verdict"] == "skipped":
            finding["reason"] = _infer_reason_for_skipped_check(finding)


def _infer_reason_for_skipped_check(finding: _Json) -> Reason:
    """Return why a check was skipped in a run of format 1, as far as its finding shows, or else `UNSTATED`."""
    if finding.get("excuse"):
        return Reason.WAIVED
    return Reason.AFTER_FAILURE if finding.get("message", "").endswith("check failed first") else Reason.UNSTATED


def _add_facts_of_result(result: _Json) -> None:
    """Upgrade one result of an old (format 1) run file in place, by parsing its messages into structured fields.

    It gains `differences` and `remarks`, and its findings gain their kind, their exception and any advice on layout.
    """
    for finding in result.get("findings", []):
        _split_kind(finding)
        _add_exception(finding)
        advised = re.search(r"^  contiguous = (\[.*\])$", finding.get("message", ""), re.MULTILINE)
        if advised:
            finding["contiguous"] = re.findall(r'"(.*?)"', advised[1])
    # Reports now link to the manual, by the name of each finding's check.
    result["message"] = re.sub(r"\nsee kernelgate's docs/checks\.md#\S+", "", result["message"])
    result["differences"] = [_parse_cause(cause) for cause in result.get("causes", [])]
    result["remarks"] = [
        finding["message"]
        for finding in result.get("findings", [])
        if finding.get("message") and (finding["verdict"] == "passed" or finding.get("kind") == FaultKind.UNCAPTURED)
    ]


def _parse_cause(text: str) -> _Json:
    """Parse an old (format 1) run file's sentence on why a timing changed, such as a new kernel, into a dict.

    The dict is the JSON of a `Difference`: the kind of change, the text, and any kernel, constants and fields it names.
    """
    for kind, pattern in _CAUSE_PATTERNS.items():
        if match := re.match(pattern, text):
            difference = {"kind": kind, "text": text, **match.groupdict()}
            if kind is DifferenceKind.KERNEL_CHANGED:
                changed = re.findall(r"[:,] ([A-Za-z_]\w*) \S+ → ", text)
                difference["constants"] = [name for name in changed if name not in _KERNEL_FIELDS]
                difference["fields"] = [name for name in changed if name in _KERNEL_FIELDS]
            return difference
    return {"kind": DifferenceKind.OTHER, "text": text}


def _add_note_topics(run: _Json) -> None:
    """Upgrade an old (format 1) run of the `adopt` command in place, by classifying its free-text notes.

    `notes_by_topic` gets the topic, text and operator of each note whose wording is recognised.
    """
    if run["command"] != "adopt":
        return
    # The notes name an operator by its function or class, from which `adopt` made the operator's name.
    ops_by_letters = {result["op"].replace("_", ""): result["op"] for result in run["results"]}
    run["notes_by_topic"] = []
    for text in run["notes"]:
        for topic, pattern in _NOTE_PATTERNS.items():
            if match := re.match(pattern, text):
                letters = match.groupdict().get("callee", "").replace("_", "").lower()
                run["notes_by_topic"].append({"topic": topic, "text": text, "op": ops_by_letters.get(letters, "")})
                break


def _add_gaps(run: _Json) -> None:
    """Upgrade an old (format 1) run in place by setting `gaps`, its list of ways in which its checking was incomplete.

    They are recognised among the sentences in `reasons`: a filtered run, inputs too weak to show a fault, or no
    results.
    """
    run["gaps"] = []
    for what in run["reasons"]:
        for cause, pattern in _GAP_PATTERNS.items():
            if re.match(pattern, what):
                run["gaps"].append({"what": what, "cause": cause})


def _split_kind(finding: _Json) -> None:
    """Upgrade a check's finding from an old (format 1) run file in place, by splitting its free-text `kind`.

    `kind` becomes the longest `FaultKind` that the text begins with, and `qualifier` gets the remaining words.
    """
    words = finding.get("kind", "")
    kind = max((kind for kind in FaultKind if words.startswith(kind)), key=len)
    if words != kind:
        finding.update(kind=kind or FaultKind.UNKNOWN, qualifier=words.removeprefix(kind).lstrip(", "))


def _add_exception(finding: _Json) -> None:
    """Set `exception` and `exception_text` on a finding of format 1 whose message tells of an exception."""
    raised = re.search(r"\braised (\w+)(?:: (.*))?", finding.get("message", ""))
    if raised and finding.get("kind") == FaultKind.EXCEPTION:
        finding.update(exception=raised[1], exception_text=raised[2] or "")


def _infer_skip_reason(result: _Json) -> Reason:
    """Return why a result of format 1 was skipped, as far as its other fields show, or else `UNSTATED`."""
    if result.get("not_affected"):
        return Reason.NOT_AFFECTED
    if any(finding.get("excuse") and finding["verdict"] == "failed" for finding in result.get("findings", [])):
        return Reason.KNOWN_FAILURE
    return Reason.UNSTATED


def _convert_shard(run: _Json) -> None:
    """Upgrade in place an old (format 1) run that is one shard of a run split across jobs.

    The shard's `reasons` become the run's `gaps`, which say what went unchecked. Its `requires_baseline` moves into a
    new `plan`, with the command and the ids of the cases.
    """
    shard = run["shard"]
    reasons = shard.pop("reasons", {})
    run["gaps"] = []
    for verdict, cause in _GAP_CAUSE_BY_VERDICT.items():
        run["gaps"] += [{"what": what, "cause": cause} for what in reasons.get(verdict, [])]
    shard["plan"] = {
        "command": run["command"],
        "requires_baseline": shard.pop("requires_baseline", False),
        "cases": {run["environment"]["hardware"]: [result["id"] for result in run["results"]]},
    }


# By format number, the step that converts a run to the next format.
RUN_MIGRATIONS = {1: _migrate_run_from_format_1}
