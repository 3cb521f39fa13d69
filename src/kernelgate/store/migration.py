"""Brings a run that an earlier release stored up to today's format, so that nothing else has to know the old one."""

from typing import Any

from ..records.result import Reason

_GAP_CAUSES = {"undecided": Reason.NO_RESULT, "pass": Reason.FILTERED}


def run_from_format_1(run: dict[str, Any]) -> dict[str, Any]:
    """Give each skip a cause, and turn what a share kept for `merge` into a plan and gaps."""
    for result in run["results"]:
        findings = result.get("findings", [])
        if result["verdict"] == "skipped" and not result.get("reason"):
            result["reason"] = _cause_of_skip(result, findings)
        for finding in findings:
            if finding["verdict"] == "skipped":
                finding["reason"] = Reason.WAIVED if finding.get("excuse") else Reason.UNSTATED
    if shard := run.get("shard"):
        reasons = shard.pop("reasons", {})
        run["gaps"] = [
            {"what": what, "cause": cause}
            for verdict, cause in _GAP_CAUSES.items()
            for what in reasons.get(verdict, [])
        ]
        shard["plan"] = {
            "command": run["command"],
            "requires_baseline": shard.pop("requires_baseline", False),
            "cases": {run["environment"]["hardware"]: [result["id"] for result in run["results"]]},
        }
    return run | {"format": 2}


def _cause_of_skip(result: dict[str, Any], findings: list[dict[str, Any]]) -> Reason:
    if result.get("not_affected"):
        return Reason.NOT_AFFECTED
    if any(finding.get("excuse") and finding["verdict"] == "failed" for finding in findings):
        return Reason.KNOWN_FAILURE
    return Reason.UNSTATED


RUN_MIGRATIONS = {1: run_from_format_1}
