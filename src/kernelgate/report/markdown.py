"""summary.md: short enough for a pull request comment."""

import re

from ..records.run import Run
from . import operators, overview, problems
from .wording import printable

_MOST_LISTED, _MOST_OPERATORS = 20, 50
_LONGEST_TEXT, _LONGEST_CELL = 1200, 200


def render(run: Run) -> str:
    lines = [f"## kernelgate {run.command}: {run.verdict}", ""]
    if run.review:
        lines += [
            "**This change alters the gate**",
            _block("\n".join(it[:_LONGEST_TEXT] for it in run.review[:_MOST_LISTED])),
            "",
        ]
    lines += [f"- {_code(reason)}" for reason in run.reasons[:_MOST_LISTED]]
    lines += ["", *_operators(run)]
    entries = problems.entries(run, overview.problems(run))
    for entry in entries[:_MOST_LISTED]:
        result = entry.first
        example = f"such as {result.id}" * (len(entry.results) > 1)
        details = [example, result.message[:_LONGEST_TEXT], result.repeat and f"$ {result.repeat}"]
        lines += ["", f"**{result.verdict}** {_code(entry.title)}", _block("\n".join(filter(None, details)))]
    if len(entries) > _MOST_LISTED:
        lines += ["", f"… and {len(entries) - _MOST_LISTED} more, which report.html lists."]
    for gap in overview.explained_gaps(run)[:_MOST_LISTED]:
        lines += ["", _code(gap.what), _block(gap.detail)]
    if shared := overview.shared_failures(run):
        listed = [f"{it.id}: {' '.join(it.message.splitlines()[1:2])[:200]}" for it in shared[:_MOST_LISTED]]
        lines += ["", f"**{len(shared)} failing at the base too**", _block("\n".join(listed))]
    if improved := [result for result in overview.timed(run) if result.verdict == "improved"][:_MOST_LISTED]:
        lines += ["", "**improved**", _block("\n".join(f"{result.id}: {result.message}" for result in improved))]
    remarks = [remark[:_LONGEST_TEXT] for remark in overview.remarks(run)[:_MOST_LISTED]]
    lines += ["", _block("\n".join([*remarks, overview.setting(run)]))]
    return "\n".join(lines) + "\n"


def _operators(run: Run) -> list[str]:
    def cell(*texts: str) -> str:
        return " ".join(_code(text[:_LONGEST_CELL]).replace("|", r"\|") for text in texts if text)

    rows = operators.rows(run)
    lines = [
        "| operator | cases | checks | gated at | left out, skipped, waived or loosened |",
        "|---|---|---|---|---|",
    ]
    for row in rows[:_MOST_OPERATORS]:
        judged = f"{cell(', '.join(row.checks))} | {', '.join(row.thresholds)}"
        lines.append(f"| {cell(row.op)} | {row.tally} | {judged} | {cell(*row.gaps[:_MOST_LISTED])} |")
    more = [f"… and {len(rows) - _MOST_OPERATORS} more operators, which report.html lists."]
    absent = [f"- {_code(line[:_LONGEST_TEXT])}" for line in operators.absent(run)]
    return [*(lines if rows else []), "", *more * (len(rows) > _MOST_OPERATORS), *absent]


# Users' text goes only inside code spans and blocks, where neither markup nor @mentions nor links act.
def _code(text: str) -> str:
    fence = _fence(text, 1)
    return f"{fence} {' '.join(printable(text).split())} {fence}"


def _block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
