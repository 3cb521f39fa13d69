"""Render a run as summary.md, a pull request's comment that shows at most 30 lines and folds the rest.

Users' text goes only inside code spans and blocks, where neither markup nor @mentions nor links act.
"""

import math
import re
from collections.abc import Iterator, Sequence

from ..records.run import Run
from ..shortening import shorten
from . import manual, overview
from .fitting import Block, fit_blocks
from .formatting import escape_unprintable, format_count
from .outline import NextStep, Omission, Outline, outline_run
from .problems import Problem

_MAX_LINES = 30
# About so many characters fit on a line of a comment.
_COMMENT_WIDTH = 110
_MAX_NAMES = 2
_MAX_TEXT_LENGTH = 1500
# GitHub refuses a comment of over 65,536 characters, and the workflow that posts it keeps 60,000 bytes.
_MAX_FOLDED_BYTES = 50_000
# The priorities with which longer forms get room.
_FIRST, _SECOND, _THIRD = range(3)


def render(run: Run) -> str:
    """Return a run's summary as Markdown for a pull request's comment.

    It gives the verdict, the problems, what was left unchecked and what to do next, and then details in collapsed
    sections.
    """
    outline = outline_run(run)
    folds = {title: items for title, items in _collect_folds(outline).items() if items}
    lines = fit_blocks(list(_lay_out(outline)), _MAX_LINES - len(folds), _count_rows)
    room = _MAX_FOLDED_BYTES
    rendered = {}
    # The small folds come first, so that the large ones can share what those leave.
    for index, title in enumerate(sorted(folds, key=lambda title: sum(map(len, folds[title])))):
        rendered[title] = _render_fold(title, folds[title], room // (len(folds) - index))
        room -= len(rendered[title].encode())
    return "\n".join([*lines, "", *(rendered[title] for title in folds)])


def _count_rows(line: str) -> int:
    """Return how many rows a line of Markdown takes on the screen. A block of code does not wrap."""
    if line.startswith("```"):
        return line.count("\n") - 1
    return math.ceil(len(re.sub(r"\*\*|` | `", "", line)) / _COMMENT_WIDTH)


def _lay_out(outline: Outline) -> Iterator[Block[str]]:
    """Yield the always visible sections of a run's pull request comment, each in shorter and longer Markdown forms.

    `outline` is what the report says: the verdict, problems, things left unchecked and what to do next.
    """
    run = outline.run
    quiet = ", ".join(f"{len(ops)} {why}" for why, ops in outline.quiet_operators.items())
    counts = f"**{outline.tally or 'No results'}**" + (f" · operators: {quiet}" if quiet else "")
    yield Block([f"## kernelgate {run.command}: {run.verdict}", "", counts, ""])
    yield _list_block([_quote_line(text) for text in outline.conclusions], _FIRST)
    yield _list_block([_quote_line(line) for line in run.review], _FIRST, "This change alters the gate", at_least=0)
    for index, section in enumerate(outline.sections):
        title = f"{section.level.value}: {format_count(section.case_count, 'case')}"
        items = [_describe_problem(problem) for problem in section.problems]
        if index == 0:
            worst = section.problems[0].worst
            yield _list_block(items[:1], _FIRST, title)
            example = [f"  - {_quote_line(text)}" for text in worst.example]
            yield Block([], [(_SECOND, example)])
            yield _list_block(items[1:], _FIRST, at_least=0)
        else:
            yield _list_block(items, _FIRST, title, at_least=0)
    title = f"Drifted from the stored baseline: {format_count(len(outline.drifts), 'case')}"
    yield _list_block([_quote_line(line) for line in outline.drifts], _SECOND, title, at_least=0)
    title = f"Improved: {format_count(len(outline.improvements), 'case')}"
    yield _list_block([_quote_line(line) for line in outline.improvements], _THIRD, title, at_least=0)
    yield _list_block(
        [_describe_omission(omission) for omission in outline.omissions], _SECOND, outline.omissions_title
    )
    if outline.next_step:
        yield _next_step_block(outline.next_step)


def _list_block(items: Sequence[str], priority: int, title: str = "", at_least: int = 1) -> Block[str]:
    """Return a titled Markdown list in several lengths, from which the longest that fits the comment is chosen.

    Each form shows the first items, `at_least` in the shortest, and counts the others. `priority` ranks the longer
    forms when spare rows are handed out, the lowest number first.
    """
    if not items:
        return Block([])

    def show_first(count: int) -> list[str]:
        """Return the Markdown lines of a list with its title, its first `count` items and a count of any others."""
        lines = ["", f"**{title}**"] if title else []
        lines += [f"- {item}" for item in items[:count]]
        if count < len(items) and (count or not title):
            lines.append(f"- … and {len(items) - count:,} more, below")
        return lines

    # Each list gets its first few items before any list gets many.
    counts = range(at_least + 1, min(len(items), _MAX_LINES) + 1)
    return Block(show_first(at_least), [(priority + (count - 1) // 3, show_first(count)) for count in counts])


def _describe_problem(problem: Problem, max_names: int = _MAX_NAMES) -> str:
    """Return one line with a problem's kind, its number of cases and its first operators."""
    return f"{_describe_cause(problem)}: {problem.size} in {_quote_names(problem.names, max_names)}"


def _describe_cause(problem: Problem) -> str:
    """Return a problem's heading as Markdown: its title in bold, and any name such as an exception's as inline code."""
    return f"**{problem.cause.title}** {_quote_line(problem.cause.subject)}".rstrip()


def _describe_omission(omission: Omission) -> str:
    """Return one line of Markdown on something that a run left unchecked, with its description or its operators."""
    if omission.ops:
        return omission.lead + _quote_names(omission.ops)
    return omission.lead + _quote_line(omission.text, _COMMENT_WIDTH // 2 + len(omission.lead) if omission.title else 0)


def _next_step_block(step: NextStep) -> Block[str]:
    """Return the Markdown "Next" section of a report, which tells the user what to do now and which command to run.

    A longer form, used if there is room, adds any lines that the user could paste into the manifest.
    """
    lines = ["", f"**Next:** {step.text} {_quote_line(step.subject, len(step.text)) if step.subject else ''}".rstrip()]
    if step.command:
        lines.append(_code_block(step.command, "sh"))
    if not step.snippet:
        return Block(lines)
    return Block(lines, [(_SECOND, [*lines, "", step.snippet_purpose, _code_block(step.snippet, "toml")])])


def _collect_folds(outline: Outline) -> dict[str, list[str]]:
    """Return the Markdown items of each collapsed `<details>` section of a run's pull request comment, by its title."""
    run = outline.run
    problems = [item for problem in outline.problems for item in _detail_problem(problem)]
    anchors = dict.fromkeys(manual.get_anchor(problem.check) for problem in outline.problems if problem.check)
    omissions = []
    for omission in outline.omissions:
        omissions.append(f"**{omission.title}**" if omission.title else _code_span(omission.text))
        lines = omission.details or ([omission.text] if omission.title else [])
        omissions += _split_into_blocks(lines)
    old = [f"- {_describe_problem(problem, len(problem.names))}" for problem in outline.old_problems]
    drifts = [f"drift: {line}" for line in outline.drifts]
    improvements = [f"improved: {line}" for line in outline.improvements]
    notes = [*run.review, *outline.conclusions, *outline.guarded, *drifts, *improvements, *outline.remarks]
    return {
        "Each problem, with its message and its command": problems,
        "What these checks mean": [f"### {anchor}\n\n{manual.read_section(anchor)}" for anchor in anchors],
        f"{outline.omissions_title}, in full": omissions,
        f"Old: {outline.old_summary}": old,
        "Operators and notes": [
            *_split_into_blocks([f"{run.verdict}: {reason}" for reason in run.reasons]),
            *_split_into_blocks(list(_describe_operators(outline))),
            *_split_into_blocks([*notes, overview.describe_environment(run)]),
        ],
    }


def _detail_problem(problem: Problem) -> Iterator[str]:
    """Yield an item for each operator that has a problem, with its worst case's message and command."""
    for part in problem.parts:
        worst = part.occurrences[0]
        message = "\n".join(filter(None, [worst.name, worst.news, shorten(worst.text, _MAX_TEXT_LENGTH)]))
        where = _code_span(f"{part.name}: {part.size}")
        lines = [f"{_describe_cause(problem)} in {where}", _code_block(message)]
        if worst.result.repeat:
            lines.append(_code_block(worst.result.repeat, "sh"))
        if part.snippet:
            lines += ["", part.snippet_purpose, _code_block(part.snippet, "toml")]
        yield "\n".join(lines)


def _describe_operators(outline: Outline) -> Iterator[str]:
    """Yield a paragraph on each operator that ran, and a line for each reason why others did not."""
    for summary in outline.operators:
        lines = [f"{summary.op}: {summary.tally}"]
        if summary.checks:
            lines.append(f"  checks: {', '.join(summary.checks)}")
        if summary.thresholds:
            lines.append(f"  gated at: {', '.join(summary.thresholds)}")
        yield "\n".join(lines)
    for why, ops in outline.operators_not_run.items():
        yield f"{why.capitalize()}: {', '.join(ops)}"


def _split_into_blocks(lines: Sequence[str]) -> list[str]:
    """Return lines as fenced Markdown code blocks of 12 each, so that a long section can be cut between blocks."""
    shortened = [shorten(line, _MAX_TEXT_LENGTH) for line in lines]
    return [_code_block("\n".join(shortened[start : start + 12])) for start in range(0, len(shortened), 12)]


def _render_fold(title: str, items: Sequence[str], max_bytes: int) -> str:
    """Return a folded section with as many of the items as fit, and with a remark if others are left out."""
    shown = []
    for item in items:
        max_bytes -= len(item.encode()) + 2
        if max_bytes < 0:
            shown.append("… A comment has no room for the rest, which report.html holds.")
            break
        shown.append(item)
    return "\n\n".join([f"<details><summary>{title}</summary>", *shown, "</details>\n"])


def _quote_names(names: Sequence[str], limit: int = _MAX_NAMES) -> str:
    """Format the first names as code spans, and count the others."""
    text = ", ".join(_quote_line(name) for name in names[:limit])
    return f"{text} and {len(names) - limit} more" if len(names) > limit else text


def _quote_line(text: str, used: int = 0) -> str:
    """Format text as a code span, shortened to what is left of a line and a half after `used` characters."""
    return _code_span(shorten(" ".join(text.split()), _COMMENT_WIDTH * 3 // 2 - used))


def _code_span(text: str) -> str:
    """Format text as inline Markdown code, on one line. Empty text stays empty."""
    if not text:
        return ""
    fence = _backtick_fence(text, min_length=1)
    return f"{fence} {' '.join(escape_unprintable(text).split())} {fence}"


def _code_block(text: str, language: str = "text") -> str:
    """Format text as a fenced Markdown code block."""
    fence = _backtick_fence(text, min_length=3)
    return f"{fence}{language}\n{escape_unprintable(text)}\n{fence}"


def _backtick_fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in the text, so that the text cannot close it."""
    return "`" * max([min_length, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
