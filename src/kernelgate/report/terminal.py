"""Open the console, and make text safe to print on it."""

import os
import sys

from rich.console import Console
from rich.text import Text

from ..redaction import redact_and_escape
from .formatting import escape_unprintable

_VERDICT_STYLES = {
    **dict.fromkeys(("fail", "failed", "regressed"), "bold red"),
    **dict.fromkeys(("error", "undecided", "missing"), "bold yellow"),
    **dict.fromkeys(("pass", "passed", "improved"), "bold green"),
    "new": "cyan",
}
# A log has no edge to wrap at, and a wrapped id cannot be searched for.
_PIPED_WIDTH = 400


def open_console() -> Console:
    """Return a rich console on the current `sys.stdout`, which it keeps even if pytest later captures that."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(file=sys.stdout, markup=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def find_terminal_width(console: Console) -> int | None:
    """Return the terminal's width, or the one that COLUMNS gives for a pipe, or None for a log that has no edge."""
    if sys.stdout.isatty():
        return console.width
    columns = os.environ.get("COLUMNS", "")
    return int(columns) if columns.isdecimal() and int(columns) else None


def safe_text(text: str, style: str = "") -> Text:
    """Return text in the given style, with secrets redacted and control characters escaped.

    Secrets are redacted before the text is wrapped, which could cut one in two.
    """
    return Text(escape_unprintable(redact_and_escape(text)), style)


def styled_verdict(verdict: str) -> Text:
    """Return a verdict in its colour, such as red for "failed"."""
    return Text(verdict, _VERDICT_STYLES.get(verdict, "dim"))


def print_unwrapped(console: Console, text: str, style: str = "") -> None:
    """Print text, redacted and escaped, without breaking its lines at the console's width."""
    console.print(safe_text(text, style), soft_wrap=True)
