"""Render a run as summary.md, which is short enough for a pull request comment.

Users' text goes only inside code spans and blocks, where neither markup nor @mentions nor links act.
"""

import re
from collections.abc import Iterator

from ..records.run import Run
from . import operators, overview
from .formatting import escape_unprintable
from .problems import group_problems

_MAX_LISTED = 20
_MAX_OPERATORS = 50
_MAX_TEXT_LENGTH = 1200
_MAX_SNIPPET_LENGTH = 200


def render(run: Run) -> str:
    """Return the Markdown summary of a run: its verdict, operators, problems, gaps, improvements and remarks."""
    lines = [f"## kernelgate {run.command}: {run.verdict}", ""]
    if run.review:
        review = [line[:_MAX_TEXT_LENGTH] for line in run.review[:_MAX_LISTED]]
        lines += ["**This change alters the gate**", _code_block(*review), ""]
    lines += [f"- {_code_span(reason)}" for reason in run.reasons[:_MAX_LISTED]]
    lines.append("")
    lines += _render_operators(run)
    lines += _render_problems(run)
    for gap in overview.gaps_with_details(run)[:_MAX_LISTED]:
        lines += ["", _code_span(gap.what), _code_block(gap.detail)]
    lines += _render_failures_shared_with_base(run)
    lines += _render_improvements(run)
    remarks = [remark[:_MAX_TEXT_LENGTH] for remark in overview.collect_remarks(run)[:_MAX_LISTED]]
    lines += ["", _code_block(*remarks, overview.describe_environment(run))]
    return "\n".join(lines) + "\n"


def _render_operators(run: Run) -> Iterator[str]:
    """Yield the Markdown lines of a table of the operators that ran, and of a list of those that did not."""
    summaries = operators.summarise_operators(run)
    if summaries:
        yield "| operator | cases | checks | gated at | left out, skipped, waived or loosened |"
        yield "|---|---|---|---|---|"
    for summary in summaries[:_MAX_OPERATORS]:
        cells = [
            _table_cell(summary.op),
            summary.tally,
            _table_cell(", ".join(summary.checks)),
            ", ".join(summary.thresholds),
            _table_cell(*summary.gaps[:_MAX_LISTED]),
        ]
        yield f"| {' | '.join(cells)} |"
    yield ""
    if len(summaries) > _MAX_OPERATORS:
        yield f"… and {len(summaries) - _MAX_OPERATORS} more operators, which report.html lists."
    for line in operators.describe_operators_not_run(run):
        yield f"- {_code_span(line[:_MAX_TEXT_LENGTH])}"


def _render_problems(run: Run) -> Iterator[str]:
    """Yield the Markdown lines of each group of problems: its title, and its worst case's message and rerun command."""
    groups = group_problems(run, overview.problem_results(run))
    for group in groups[:_MAX_LISTED]:
        result = group.worst
        details = []
        if len(group.results) > 1:
            details.append(f"such as {result.id}")
        if result.message:
            details.append(result.message[:_MAX_TEXT_LENGTH])
        if result.repeat:
            details.append(f"$ {result.repeat}")
        yield ""
        yield f"**{result.verdict}** {_code_span(group.title)}"
        yield _code_block(*details)
    if len(groups) > _MAX_LISTED:
        yield ""
        yield f"… and {len(groups) - _MAX_LISTED} more, which report.html lists."


def _render_failures_shared_with_base(run: Run) -> list[str]:
    """Return the Markdown lines that list the cases that fail at the base too, if there are any."""
    failures = overview.failures_shared_with_base(run)
    if not failures:
        return []
    listed = []
    for result in failures[:_MAX_LISTED]:
        # The first line only says that the base fails too.
        second_line = "".join(result.message.splitlines()[1:2])
        listed.append(f"{result.id}: {second_line[:_MAX_SNIPPET_LENGTH]}")
    return ["", f"**{len(failures)} failing at the base too**", _code_block(*listed)]


def _render_improvements(run: Run) -> list[str]:
    """Return the Markdown lines that list the perf cases that improved, if there are any."""
    improved = [result for result in overview.measured_results(run) if result.verdict == "improved"]
    if not improved:
        return []
    return ["", "**improved**", _code_block(*(f"{result.id}: {result.message}" for result in improved[:_MAX_LISTED]))]


def _table_cell(*texts: str) -> str:
    """Format texts for one cell of a Markdown table, each as a shortened code span with its pipes escaped."""
    return " ".join(_code_span(text[:_MAX_SNIPPET_LENGTH]).replace("|", r"\|") for text in texts if text)


def _code_span(text: str) -> str:
    """Format text as inline Markdown code, on one line."""
    fence = _backtick_fence(text, min_length=1)
    return f"{fence} {' '.join(escape_unprintable(text).split())} {fence}"


def _code_block(*lines: str) -> str:
    """Format lines of text as a fenced Markdown code block."""
    text = "\n".join(lines)
    fence = _backtick_fence(text, min_length=3)
    return f"{fence}text\n{escape_unprintable(text)}\n{fence}"


def _backtick_fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in the text, so that the text cannot close it."""
    return "`" * max([min_length, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
