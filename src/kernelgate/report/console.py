"""The report that closes a run on the console."""

import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..records.result import Result
from ..records.run import Run
from . import operators, overview, problems
from .terminal import badge, open_console, plain
from .wording import amount, change, describe_peers, excess_work, label

_MOST_PROBLEMS = 25
_MOST_QUIET_ROWS = 40
_WIDTH_FOR_ALL_COLUMNS = 130


def print_report(run: Run, report_path: Path | None) -> None:
    console = open_console()
    for line in run.review:
        console.print(plain(line, "bold yellow"), soft_wrap=True)
    _print_operators(console, run)
    _print_problems(console, problems.entries(run, overview.shared_failures(run)), "fails at the base too")
    _print_problems(console, problems.entries(run, overview.problems(run)))
    _print_times(console, overview.timed(run))
    _print_gaps(console, run)
    console.print()
    for remark in overview.remarks(run):
        console.print(plain(remark, "dim"), soft_wrap=True)
    console.print(plain(overview.setting(run), "dim"), soft_wrap=True)
    console.print()
    summary = "; ".join(run.reasons + [overview.tally(run.results)] * (run.verdict == "pass"))
    console.print(
        Text.assemble(f"kernelgate {run.command}: ", badge(run.verdict), plain(f" ({summary})")), soft_wrap=True
    )
    if report_path:
        console.print(plain(f"Report: {report_path}"), soft_wrap=True)


def _print_operators(console: Console, run: Run) -> None:
    console.print()
    for row in operators.rows(run):
        console.print(plain(row.op, "bold") + plain(f": {row.tally}"), soft_wrap=True)
        judged = {"checks": row.checks, "gated at": row.thresholds}
        for line in (f"{what}: {', '.join(words)}" for what, words in judged.items() if words):
            console.print(plain(f"  {line}", "dim"), soft_wrap=True)
        for gap in row.gaps:
            console.print(plain(f"  {gap}", "yellow"), soft_wrap=True)
    for line in operators.absent(run):
        console.print(plain(line, "yellow"), soft_wrap=True)


def _print_problems(console: Console, entries: list[problems.Entry], label: str = "") -> None:
    for entry in entries[:_MOST_PROBLEMS]:
        result = entry.first
        console.print()
        console.print(Text(" ").join([badge(label or result.verdict), plain(entry.title, "bold")]), soft_wrap=True)
        example = [f"such as {result.id}"] * (len(entry.results) > 1)
        console.print(plain(textwrap.indent("\n".join([*example, result.message]), "  ")), soft_wrap=True)
        if result.repeat:
            console.print(plain(f"  $ {result.repeat}", "dim"), soft_wrap=True)
    if len(entries) > _MOST_PROBLEMS:
        console.print(f"\n… and {len(entries) - _MOST_PROBLEMS} more, which the report lists.")


def _print_gaps(console: Console, run: Run) -> None:
    for gap in overview.explained_gaps(run):
        console.print()
        console.print(plain(gap.what, "bold yellow"), soft_wrap=True)
        console.print(plain(textwrap.indent(gap.detail, "  ")), soft_wrap=True)


def _print_times(console: Console, results: list[Result]) -> None:
    if not results:
        return
    noteworthy = sum(result.verdict not in ("unchanged", "new") for result in results)
    is_short = len(results) - noteworthy <= _MOST_QUIET_ROWS
    shown = results if is_short or any(result.smallest_slowdown for result in results) else results[:noteworthy]
    rows = [_row(result) for result in shown]
    if rows:
        roomy = console.width >= _WIDTH_FOR_ALL_COLUMNS
        headers = [name for name in rows[0] if any(row[name] for row in rows)]
        headers = [name for name in headers if roomy or name != "wall time" or "device time" not in headers]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=not roomy)
        for name in headers:
            is_text = name in ("case", "peers", "work / least")
            table.add_column(name, justify="left" if is_text or name == "verdict" else "right", overflow="fold")
            table.columns[-1].no_wrap = not is_text
        for row in rows:
            table.add_row(*(row[name] for name in headers))
        console.print()
        console.print(table)
    if len(shown) < len(results):
        console.print(f"\nThe report has the figures of {overview.tally(results[len(shown) :])} cases.")


def _row(result: Result) -> dict[str, Text]:
    assert result.measurement is not None
    metrics, headline = result.measurement.metrics, overview.headline(result)
    # There is room for host time only where it is what was judged.
    metrics = {name: it for name, it in metrics.items() if name != "host_us" or (headline and headline.metric == name)}
    return {
        "verdict": badge(result.verdict),
        "case": plain(" ".join([result.op, *map(str, result.params.values()), str(result.mode)])),
        **{
            label(name): plain(amount(name, metrics[name].p50) if name in metrics else "")
            for name in ("device_us", "wall_us", "host_us", "peak_bytes")
        },
        "work / least": plain(", ".join(excess_work(result.measurement))),
        "change": plain(change(headline.ratio) if headline else ""),
        "finds": plain(change(1 + result.smallest_slowdown) if result.smallest_slowdown else ""),
        "peers": plain(describe_peers(result)),
    }
