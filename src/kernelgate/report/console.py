"""Print the report that closes a run on the console: in at most 60 lines, or on request in full."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.style import Style
from rich.text import Text

from ..records.case import OWN_TESTS
from ..records.result import Result
from ..records.run import Run
from ..shortening import first_line, join_some, shorten
from . import manual, overview
from .fitting import Block, fit_blocks
from .formatting import format_count
from .outline import NextStep, Omission, Outline, outline_run
from .problems import Level, Occurrence, OperatorProblem, Problem
from .terminal import find_terminal_width, open_console, safe_text, styled_verdict
from .timing_table import build_timing_table

_MAX_LINES = 60
# The width at which a log, which has no edge, is likely to be read.
_LOG_WIDTH = 160
# So many problems, and so many gaps, get a line each, and the rest are counted. The first number that fits is used.
_ENTRY_LIMITS = (12, 6, 3, 1)
# An entry's full text gets room late if it has more lines than this, and a row names no more operators.
_MAX_BRIEF_LENGTH = 12
# The numbers of items with which a list may be shown, if it cannot be shown whole.
_LIST_LENGTHS = (1, 2, 3, 5, 8, 13, 21, 34)
# A list of lesser things, such as remarks or timings, is short if it has no more items than this.
_MAX_ASIDES = 5
_MAX_SUMMARY_LENGTH = 260
_LEVEL_STYLES = {Level.UNDECIDED: "bold yellow", Level.UNUSUAL: "bold magenta"}
# The priorities with which longer forms get room.
_FIRST, _SECOND, _THIRD, _FOURTH, _LAST = range(5)


def print_report(run: Run, report_path: Path | None, is_verbose: bool = False) -> None:
    """Print a finished run's verdict, its problems, what it left unchecked, what to do next, and its HTML file's path.

    Details are dropped to keep it to about a screen, unless `is_verbose`.
    """
    console = open_console()
    layout = _ConsoleLayout(console, find_terminal_width(console), is_verbose)
    outline = outline_run(run)
    ending = [_describe_verdict(run)]
    if report_path:
        ending.append(safe_text(f"Report: {report_path}"))

    budget = _MAX_LINES - sum(map(layout.count_rows, ending))
    for limit in _ENTRY_LIMITS:
        blocks = list(layout.lay_out(outline, limit))
        if is_verbose or sum(layout.count_rows(line) for block in blocks for line in block.shortest) <= budget:
            break
    if is_verbose:
        lines = [line for block in blocks for line in block.longest]
    else:
        lines = fit_blocks(blocks, budget, layout.count_rows)
    for line in (*lines, *ending):
        console.print(line, soft_wrap=True)


def _describe_verdict(run: Run) -> Text:
    """Return the line with the run's verdict and its reasons. For a run that passed, it also counts the cases."""
    reasons = list(run.reasons)
    if run.verdict == "pass":
        reasons.append(overview.tally_verdicts(run.results))
    return Text.assemble(
        f"kernelgate {run.command}: ", styled_verdict(run.verdict), safe_text(f" ({'; '.join(reasons)})")
    )


class _ConsoleLayout:
    """Turns an outline into blocks of lines for a terminal of some width, or for a log if the width is None."""

    def __init__(self, console: Console, terminal_width: int | None, is_verbose: bool) -> None:
        # Without this, the whole forms that are slow to lay out are left incomplete.
        self._is_verbose = is_verbose
        self._console = console
        self._wraps = terminal_width is not None
        self._width = terminal_width or _LOG_WIDTH

    def count_rows(self, line: Text) -> int:
        """Return how many rows of the screen a line takes."""
        return max(math.ceil(line.cell_len / self._width), 1)

    def lay_out(self, outline: Outline, max_entries: int) -> Iterator[Block[Text]]:
        """Yield the sections of a run's console report, except the closing verdict, each in shorter and longer forms.

        `outline` is what the report says. In the shortest forms, about `max_entries` problems and as many unchecked
        things get a row each, and the rest are only counted.
        """
        run = outline.run
        verdict = (run.verdict.upper(), styled_verdict(run.verdict).style)
        opening = Text.assemble(verdict, (f": {outline.tally or 'no results'}", "bold"))
        yield Block([Text(), *self._wrap(opening)])
        yield self._list_block(outline.conclusions, _FIRST, at_least=2)
        if run.review:
            yield Block(self._heading("This change alters the gate", "bold yellow"))
            yield self._list_block(run.review, _SECOND, indent=2, style="yellow", at_least=1)
        yield from self._lay_out_problems(outline, max_entries)
        if outline.drifts:
            title = f"Drifted from the stored baseline: {format_count(len(outline.drifts), 'case')}"
            yield Block(self._heading(title, "bold yellow"))
            yield self._list_block(outline.drifts, _THIRD, indent=2, at_least=1)
        if outline.guarded:
            yield Block(self._heading(f"Guarded: {format_count(len(outline.guarded), 'operator')}", "bold green"))
            yield self._list_block(outline.guarded, _THIRD, indent=2, at_least=1)
        if outline.omissions:
            yield Block(self._heading(outline.omissions_title, "bold yellow"))
            yield from self._lay_out_omissions(outline.omissions, max_entries)
        if outline.next_step:
            yield self._next_step_block(outline.next_step)
        yield self._timing_block(outline)
        yield Block([Text()])
        yield self._old_problems_block(outline)
        yield self._operators_block(outline)
        limit = 2 if outline.problems and len(outline.remarks) > _MAX_ASIDES else None
        yield self._list_block(outline.remarks, _THIRD, style="dim", limit=limit, noun="note")
        environment = overview.describe_environment(run)
        whole = self._wrap(safe_text(environment, "dim"))
        yield Block([self._cut(f"-v prints every detail · {environment}", style="dim")], whole=whole)

    def _lay_out_problems(self, outline: Outline, room: int) -> Iterator[Block[Text]]:
        """Yield the console report's sections on a run's problems, under a heading for each level of severity.

        The first `room` problems, and at least one of each level, get a section each. The rest are counted in one line.
        """
        first = outline.problems[0] if outline.problems else None
        for section in outline.sections:
            style = _LEVEL_STYLES.get(section.level, "bold red")
            yield Block(self._heading(f"{section.level.value}: {format_count(section.case_count, 'case')}", style))
            shown, rest = section.problems[: max(room, 1)], section.problems[max(room, 1) :]
            room -= len(shown)
            for problem in shown:
                yield self._problem_block(problem, is_first=problem is first)
            if rest:
                whole = [line for problem in rest for line in self._problem_block(problem, False).longest]
                headings = [line for problem in rest for line in self._problem_heading(problem)]
                yield Block([self._count_rest(len(rest), "kind", 2)], [(_SECOND, headings)], whole)

    def _problem_heading(self, problem: Problem) -> list[Text]:
        """Return a row with a problem's kind, its number of cases and as many operators as fit, at least one."""
        start = f"{problem.cause.heading} · {problem.size} in "
        shortest = start + join_some(problem.names, 1)
        if 2 + len(shortest) <= self._width:
            line = self._cut_names(start, problem.names, indent=2)
            line.stylize("bold", 2, 2 + len(problem.cause.heading))
            return [line]
        line = safe_text(shorten(safe_text(shortest).plain, _MAX_SUMMARY_LENGTH))
        line.stylize("bold", 0, len(problem.cause.heading))
        return self._wrap(line, 2)

    def _problem_block(self, problem: Problem, is_first: bool) -> Block[Text]:
        """Return the console report's section on one problem, in several lengths, of which one that fits is used.

        These are a heading alone, with an example, with a case of each operator, and with every case. With `is_first`,
        for the report's top problem, the longer forms get room sooner.
        """
        heading = self._problem_heading(problem)
        *introduction, summary = problem.worst.example or [""]
        example = [*heading, *(self._cut(line, 4, "cyan") for line in introduction)]
        example += self._wrap(safe_text(shorten(summary, _MAX_SUMMARY_LENGTH)), 6 if introduction else 4)

        by_operator, whole = list(heading), list(heading)
        for part in problem.parts:
            by_operator += self._describe_part(part, part.occurrences[:1])
            if self._is_verbose:
                whole += self._describe_part(part, part.occurrences)
        if problem.check:
            link = self._link_to_manual(problem.check)
            by_operator.append(link)
            whole.append(link)
        is_serious = problem.cause.level in (Level.ORDINARY, Level.REGRESSED)
        is_brief = len(by_operator) <= _MAX_BRIEF_LENGTH
        priority = _THIRD if is_first else _FOURTH
        longer = [
            (_FIRST if is_serious or is_first else _THIRD, example),
            (priority if is_brief else _LAST, by_operator),
        ]
        return Block(heading, longer, whole)

    def _describe_part(self, part: OperatorProblem, shown: Sequence[Occurrence]) -> list[Text]:
        """Return console lines with the name, message and rerun command of each failing case in `shown`.

        `part` holds all of one operator's cases that have the problem. If it has several, a line that counts them is
        first.
        """
        lines = []
        if len(part.occurrences) > 1:
            suffix = ". For example:" if len(shown) < len(part.occurrences) else ""
            lines += self._wrap(safe_text(f"{part.name}: {part.size}{suffix}"), 4)
        for occurrence in shown:
            if occurrence.result.op != OWN_TESTS or not occurrence.findings:  # a test's message begins with its id
                lines += self._wrap(safe_text(occurrence.name, "cyan"), 4)
            lines += self._wrap(safe_text("\n".join(filter(None, [occurrence.news, occurrence.text]))), 6)
            if occurrence.result.repeat:
                lines.append(safe_text(f"      $ {occurrence.result.repeat}", "dim"))
        return lines

    def _link_to_manual(self, check: str) -> Text:
        """Return a line with the address of the manual's section on a check, which a terminal can open."""
        address = f"{manual.find_checks_page().as_uri()}#{manual.get_anchor(check)}"
        return Text.assemble("    see ", (address, Style(link=address)), style="dim")

    def _lay_out_omissions(self, omissions: Sequence[Omission], room: int) -> Iterator[Block[Text]]:
        """Yield the console report's sections on the things that a run left unchecked, such as skipped cases.

        The first `room` of them get a section each, and the rest share one that counts them.
        """
        for index, omission in enumerate(omissions[:room]):
            yield self._omission_block(omission, _FIRST if index == 0 and not omission.title else _FOURTH)
        if rest := [self._omission_block(omission, _LAST) for omission in omissions[room:]]:
            headings = [line for block in rest for line in block.shortest]
            whole = [line for block in rest for line in block.longest]
            yield Block([self._count_rest(len(rest), "gap", 2)], [(_THIRD, headings), (_LAST, whole)])

    def _omission_block(self, omission: Omission, priority: int) -> Block[Text]:
        """Return the report's section on one thing that a run left unchecked: as one row, and in full with its details.

        `priority` ranks the full form when spare rows are handed out, the lowest number first.
        """
        start = omission.lead
        row = self._cut_names(start, omission.ops, 2) if omission.ops else self._cut(start + omission.text, 2)
        heading = omission.title if omission.title and omission.details else start + omission.text
        whole = self._wrap(safe_text(heading), 2)
        for detail in omission.details:
            whole += self._wrap(safe_text(detail, "dim" if omission.title else ""), 4)
        if omission.title and len(omission.details) > _MAX_ASIDES:
            return Block([row], whole=whole)
        return Block([row], [(priority, whole)])

    def _next_step_block(self, step: NextStep) -> Block[Text]:
        """Return the report's "Next" section, which tells the user what to do now and which command to run.

        A longer form, used if there is room, adds any lines that the user could paste into the manifest.
        """
        text = " ".join(filter(None, [step.text, shorten(first_line(step.subject), self._width)]))
        lines = [*self._heading("Next", "bold"), *self._wrap(safe_text(text), 2)]
        if step.command:  # the terminal wraps it, so that it stays one line when it is copied
            lines.append(safe_text(f"  $ {step.command}", "bold"))
        if not step.snippet:
            return Block(lines)
        snippet = [safe_text(f"    {line}") for line in step.snippet.splitlines()]
        return Block(lines, [(_FIRST, [*lines, *self._wrap(Text(step.snippet_purpose), 2), *snippet])])

    def _timing_block(self, outline: Outline) -> Block[Text]:
        """Return the report's table of timings in several lengths, from which the longest that fits is chosen.

        For the `gate` command, only cases whose timing changed get a row, unless the output is verbose.
        """
        results = overview.measured_results(outline.run)
        if not results:
            return Block([])
        most = len(results)
        if outline.run.command == "gate":
            most = min(sum(result.verdict not in ("unchanged", "new") for result in results), _MAX_ASIDES)
        counts = [count for count in _LIST_LENGTHS[2:] if count < most]
        if 0 < most < _MAX_LINES:
            counts.append(most)
        longer = [
            (_THIRD if count <= _MAX_ASIDES else _FOURTH, self._render_timings(results, count)) for count in counts
        ]
        return Block([], longer, self._render_timings(results, len(results)) if self._is_verbose else None)

    def _render_timings(self, results: Sequence[Result], count: int) -> list[Text]:
        """Return the lines of a table of the first `count` measured cases, and a line that counts the others."""
        table = build_timing_table(results[:count], self._width)
        options = self._console.options.update(width=self._width) if self._wraps else self._console.options
        lines = [Text()]
        for segments in self._console.render_lines(table, options, pad=False):
            lines.append(Text.assemble(*((segment.text, segment.style or "") for segment in segments)))
            lines[-1].rstrip()
        if results[count:]:
            lines.append(self._cut(f"… and {overview.tally_verdicts(results[count:])}", style="dim"))
        return lines

    def _old_problems_block(self, outline: Outline) -> Block[Text]:
        """Return the report's section on failures that the base commit has too: a count, and if verbose, a list."""
        if not outline.old_problems:
            return Block([])
        summary = self._wrap(Text(f"Old: {outline.old_summary}"))
        details = [line for problem in outline.old_problems for line in self._problem_block(problem, False).longest]
        return Block(summary, whole=[*summary, *details, Text()])

    def _operators_block(self, outline: Outline) -> Block[Text]:
        """Return the report's section on operators: one line that sums up those that passed or did not run.

        In verbose output it instead gives each operator's results, checks and thresholds.
        """
        quiet = outline.quiet_operators
        for limit in (_MAX_ASIDES, 2, 0):
            parts = [
                f"{len(ops)} {why} ({join_some(ops, limit)})" if limit else f"{len(ops)} {why}"
                for why, ops in quiet.items()
            ]
            line = f"Operators: {'; '.join(parts)}"
            if len(line) <= self._width:
                break
        whole = []
        for summary in outline.operators:
            whole += self._wrap(safe_text(summary.op, "bold") + safe_text(f": {summary.tally}"))
            facts = {
                "checks": ", ".join(summary.checks),
                "not run": ", ".join(summary.missing_checks),
                "gated at": ", ".join(summary.thresholds),
            }
            for label, text in facts.items():
                if text:
                    whole += self._wrap(safe_text(f"{label}: {text}", "dim"), 2)
        for why, ops in outline.operators_not_run.items():
            whole += self._wrap(safe_text(f"{why.capitalize()}: {', '.join(ops)}"))
        return Block([self._cut(line)] if quiet else [], whole=whole)

    def _list_block(
        self,
        items: Sequence[str],
        priority: int,
        *,
        indent: int = 0,
        style: str = "",
        at_least: int = 0,
        limit: int | None = None,
        noun: str = "",
    ) -> Block[Text]:
        """Return a list of texts as a report section in several lengths, from which the longest that fits is chosen.

        Each form shows the first items, up to `limit`, and counts the others as "… and 3 more `noun`s". The shortest
        has `at_least` items, each cut to one row. `priority` ranks the longer forms when spare rows are handed out, but
        those with more than a few items come last.
        """
        rows = [self._wrap(safe_text(item, style), indent) for item in items]

        def with_rest(lines: list[Text], count: int) -> list[Text]:
            """Return the lines of the first `count` items, followed by a count of any other items."""
            return [*lines, self._count_rest(len(items) - count, noun, indent)] if count < len(items) else lines

        def show_first(count: int) -> list[Text]:
            """Return the lines that show a list's first `count` items in full, and a line that counts any others."""
            return with_rest([line for lines in rows[:count] for line in lines], count)

        most = min(len(items), limit or len(items))
        counts = [*(count for count in _LIST_LENGTHS if at_least <= count < most), most]
        longer = [(priority if count <= _MAX_ASIDES else _LAST, show_first(count)) for count in counts]
        shortest = with_rest([self._cut(item, indent, style) for item in items[:at_least]], at_least)
        return Block(shortest, longer, show_first(len(items)))

    def _heading(self, title: str, style: str) -> list[Text]:
        """Return a blank line, and a heading."""
        return [Text(), self._cut(title, style=style)]

    def _count_rest(self, count: int, noun: str, indent: int) -> Text:
        """Return a line such as "… and 3 more notes", or without a noun, "… and 3 more"."""
        rest = format_count(count, f"more {noun}") if noun else f"{count:,} more"
        return Text(f"{' ' * indent}… and {rest}", "dim")

    def _cut(self, text: str, indent: int = 0, style: str = "") -> Text:
        """Return text as one row, shortened with a mark if it does not fit."""
        one_line = " ".join(safe_text(text).plain.split())
        return Text(" " * indent + shorten(one_line, self._width - indent), style)

    def _cut_names(self, start: str, names: list[str], indent: int) -> Text:
        """Return one row that begins with `start`, has as many of the names as fit, and counts the others."""
        for limit in range(min(len(names), _MAX_BRIEF_LENGTH), 0, -1):
            text = start + join_some(names, limit)
            if indent + len(text) <= self._width:
                return self._cut(text, indent)
        return self._cut(start + (names[0] if len(names) == 1 else format_count(len(names), "operator")), indent)

    def _wrap(self, text: Text, indent: int = 0) -> list[Text]:
        """Return the indented lines of a text. On a terminal they are wrapped, and in a log they stay searchable."""
        lines = text.wrap(self._console, max(self._width - indent, 1)) if self._wraps else text.split(allow_blank=True)
        for line in lines:
            line.rstrip()
        return [Text(" " * indent) + line for line in lines]
