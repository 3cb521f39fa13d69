"""Print the report that closes a run on the console."""

import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..records.result import Result
from ..records.run import Run
from . import operators, overview
from .formatting import describe_excess_work, describe_peers, format_change, format_value, metric_label
from .problems import ProblemGroup, group_problems
from .terminal import open_console, print_unwrapped, safe_text, styled_verdict

_MAX_PROBLEMS_SHOWN = 25
# With more unchanged and new cases than this, the table of timings leaves them all to the HTML report.
_MAX_ROUTINE_ROWS = 40
_WIDTH_FOR_ALL_COLUMNS = 130


def print_report(run: Run, report_path: Path | None) -> None:
    """Print a finished run's operators, problems, timings, gaps and verdict, and the path of its HTML report."""
    console = open_console()
    for line in run.review:
        print_unwrapped(console, line, "bold yellow")
    _print_operators(console, run)
    _print_problems(console, group_problems(run, overview.failures_shared_with_base(run)), "fails at the base too")
    _print_problems(console, group_problems(run, overview.problem_results(run)))
    _print_timings(console, overview.measured_results(run))
    _print_gaps(console, run)
    console.print()
    for remark in overview.collect_remarks(run):
        print_unwrapped(console, remark, "dim")
    print_unwrapped(console, overview.describe_environment(run), "dim")
    console.print()
    _print_verdict(console, run)
    if report_path:
        print_unwrapped(console, f"Report: {report_path}")


def _print_verdict(console: Console, run: Run) -> None:
    """Print the line with the run's verdict and its reasons. For a run that passed, it also counts the cases."""
    reasons = list(run.reasons)
    if run.verdict == "pass":
        reasons.append(overview.tally_verdicts(run.results))
    line = Text.assemble(
        f"kernelgate {run.command}: ", styled_verdict(run.verdict), safe_text(f" ({'; '.join(reasons)})")
    )
    console.print(line, soft_wrap=True)


def _print_operators(console: Console, run: Run) -> None:
    """Print each operator's verdict counts, checks, thresholds and gaps, and then the operators that did not run."""
    console.print()
    for summary in operators.summarise_operators(run):
        console.print(safe_text(summary.op, "bold") + safe_text(f": {summary.tally}"), soft_wrap=True)
        if summary.checks:
            print_unwrapped(console, f"  checks: {', '.join(summary.checks)}", "dim")
        if summary.thresholds:
            print_unwrapped(console, f"  gated at: {', '.join(summary.thresholds)}", "dim")
        for gap in summary.gaps:
            print_unwrapped(console, f"  {gap}", "yellow")
    for line in operators.describe_operators_not_run(run):
        print_unwrapped(console, line, "yellow")


def _print_problems(console: Console, groups: list[ProblemGroup], verdict_text: str = "") -> None:
    """Print each group's title, with the message and the rerun command of its worst case.

    `verdict_text`, if given, is shown in place of each group's verdict.
    """
    for group in groups[:_MAX_PROBLEMS_SHOWN]:
        result = group.worst
        heading = Text(" ").join([styled_verdict(verdict_text or result.verdict), safe_text(group.title, "bold")])
        message = result.message
        if len(group.results) > 1:
            message = f"such as {result.id}\n{message}"
        console.print()
        console.print(heading, soft_wrap=True)
        print_unwrapped(console, textwrap.indent(message, "  "))
        if result.repeat:
            print_unwrapped(console, f"  $ {result.repeat}", "dim")
    if len(groups) > _MAX_PROBLEMS_SHOWN:
        console.print(f"\n… and {len(groups) - _MAX_PROBLEMS_SHOWN} more, which the report lists.")


def _print_gaps(console: Console, run: Run) -> None:
    """Print each thing that the run did not judge, if it comes with details on how to close that gap."""
    for gap in overview.gaps_with_details(run):
        console.print()
        print_unwrapped(console, gap.what, "bold yellow")
        print_unwrapped(console, textwrap.indent(gap.detail, "  "))


def _print_timings(console: Console, results: list[Result]) -> None:
    """Print a table of measured cases, given most urgent first. Too many unchanged and new ones are only counted."""
    routine_count = sum(result.verdict in ("unchanged", "new") for result in results)
    is_calibration = any(result.smallest_slowdown for result in results)
    shown_count = len(results)
    if routine_count > _MAX_ROUTINE_ROWS and not is_calibration:
        shown_count -= routine_count
    shown, hidden = results[:shown_count], results[shown_count:]
    if shown:
        console.print()
        console.print(_build_timing_table(shown, is_wide=console.width >= _WIDTH_FOR_ALL_COLUMNS))
    if hidden:
        console.print(f"\nThe report has the figures of {overview.tally_verdicts(hidden)} cases.")


def _build_timing_table(results: list[Result], is_wide: bool) -> Table:
    """Build a table with a row for each result and no empty column. If narrow, device time displaces wall time."""
    rows = [_timing_cells(result) for result in results]
    headers = [name for name in rows[0] if any(row[name] for row in rows)]
    if not is_wide and "device time" in headers:
        headers = [name for name in headers if name != "wall time"]

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=not is_wide)
    for name in headers:
        is_text = name in ("case", "peers", "work / least")
        is_left_aligned = is_text or name == "verdict"
        table.add_column(name, justify="left" if is_left_aligned else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(row[name] for name in headers))
    return table


def _timing_cells(result: Result) -> dict[str, Text]:
    """Return a measured case's cells in the table of timings, by column header. A cell that does not apply is empty."""
    assert result.measurement is not None
    comparison = overview.deciding_comparison(result)
    metrics = dict(result.measurement.metrics)
    if not comparison or comparison.metric != "host_us":
        metrics.pop("host_us", None)  # there is room for host time only where it is what was judged

    cells = {
        "verdict": styled_verdict(result.verdict),
        "case": safe_text(" ".join([result.op, *map(str, result.params.values()), str(result.mode)])),
    }
    for name in overview.TIME_AND_MEMORY_METRICS:
        cells[metric_label(name)] = safe_text(format_value(name, metrics[name].p50) if name in metrics else "")
    cells["work / least"] = safe_text(", ".join(describe_excess_work(result.measurement)))
    cells["change"] = safe_text(format_change(comparison.ratio) if comparison else "")
    cells["finds"] = safe_text(format_change(1 + result.smallest_slowdown) if result.smallest_slowdown else "")
    cells["peers"] = safe_text(describe_peers(result))
    return cells
