"""summary.md: short enough for a pull request comment."""

import re

from ..records.run import Run
from . import overview
from .wording import printable

_MOST_LISTED = 20
_LONGEST_TEXT = 1200


def render(run: Run) -> str:
    lines = [f"## kernelgate {run.command}: {run.verdict}", ""]
    if run.review:
        lines += [
            "**This change alters the gate**",
            _block("\n".join(it[:_LONGEST_TEXT] for it in run.review[:_MOST_LISTED])),
            "",
        ]
    lines += [f"- {_code(reason)}" for reason in run.reasons[:_MOST_LISTED]]
    problems = overview.problems(run)
    for result in problems[:_MOST_LISTED]:
        details = "\n".join(filter(None, [result.message[:_LONGEST_TEXT], result.repeat and f"$ {result.repeat}"]))
        lines += ["", f"**{result.verdict}** {_code(result.id)}", _block(details)]
    if len(problems) > _MOST_LISTED:
        lines += ["", f"… and {len(problems) - _MOST_LISTED} more, which report.html lists."]
    if shared := overview.shared_failures(run):
        listed = [f"{it.id}: {' '.join(it.message.splitlines()[1:2])[:200]}" for it in shared[:_MOST_LISTED]]
        lines += ["", f"**{len(shared)} failing at the base too**", _block("\n".join(listed))]
    if improved := [result for result in overview.timed(run) if result.verdict == "improved"][:_MOST_LISTED]:
        lines += ["", "**improved**", _block("\n".join(f"{result.id}: {result.message}" for result in improved))]
    lines += ["", "| operator | cases |", "|---|---|"]
    for op, results in overview.by_operator(run.results).items():
        name = _code(op).replace("|", r"\|")
        lines.append(f"| {name} | {overview.tally(results)} |")
    remarks = [remark[:_LONGEST_TEXT] for remark in overview.remarks(run)[:_MOST_LISTED]]
    lines += ["", _block("\n".join([*remarks, overview.setting(run)]))]
    return "\n".join(lines) + "\n"


# Users' text goes only inside code spans and blocks, where neither markup nor @mentions nor links act.
def _code(text: str) -> str:
    fence = _fence(text, 1)
    return f"{fence} {' '.join(printable(text).split())} {fence}"


def _block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
