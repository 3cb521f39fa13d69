"""The console, and the one way that text gets onto it."""

import sys

from rich.console import Console
from rich.text import Text

from ..redaction import clean
from .wording import printable

_STYLES = {
    **dict.fromkeys(("fail", "failed", "regressed"), "bold red"),
    **dict.fromkeys(("error", "undecided", "missing"), "bold yellow"),
    **dict.fromkeys(("pass", "passed", "improved"), "bold green"),
    "new": "cyan",
}
# A log has no edge to wrap at, and a wrapped id cannot be searched for.
_PIPED_WIDTH = 400


def open_console() -> Console:
    # Bound to the stream now, before pytest captures sys.stdout.
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(file=sys.stdout, markup=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(clean(text)), style)  # before it is wrapped, which could cut a secret in two


def badge(verdict: str) -> Text:
    return Text(verdict, _STYLES.get(verdict, "dim"))
