"""Converts runs that an earlier release stored to the current format, so that no other code knows an older one.

Every run file is read through `runs.read_run_as`, which applies these steps to the parsed JSON. Runs are the only
stored files whose format has changed.
"""

import re
from typing import Any

from ..records.faults import FaultKind
from ..records.result import Reason

# A run, or a part of one, as parsed JSON.
_Json = dict[str, Any]

# Format 1 listed a shard's gaps by the verdict that each gave. These causes give the same verdicts.
_GAP_CAUSE_BY_VERDICT = {"undecided": Reason.NO_RESULT, "pass": Reason.FILTERED}


def _migrate_run_from_format_1(run: _Json) -> _Json:
    """Convert a parsed run from format 1 to format 2, which adds gaps, a shard's plan and a reason for each skip."""
    for result in run["results"]:
        _add_skip_reasons(result)
        for finding in result.get("findings", []):
            _split_kind(finding)
            _add_exception(finding)
    if run.get("shard"):
        _convert_shard(run)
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
            finding["reason"] = Reason.WAIVED if finding.get("excuse") else Reason.UNSTATED


def _split_kind(finding: _Json) -> None:
    """Split the `kind` of a finding of format 1, which was free text, into a `FaultKind` and its qualifier."""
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
    """Replace the `reasons` and `requires_baseline` of a format 1 shard by the run's gaps and the shard's plan."""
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
