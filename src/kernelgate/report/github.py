"""Annotations for GitHub Actions, which reads commands from what a step prints."""

import os
import secrets

from ..records.result import BLOCKING
from ..records.run import Run
from . import overview, problems
from .wording import printable

_MOST_SHOWN = 10  # GitHub shows no more of one kind for a step
_RESUME = secrets.token_hex(16)


def is_listening() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def pause_commands() -> str:
    """Give the line that stops GitHub from taking an operator's name or a message for a command."""
    return f"::stop-commands::{_RESUME}"


def as_plain_text(text: str) -> str:
    """Wrap text so that GitHub takes none of it for a command, and obeys whatever follows."""
    return f"{pause_commands()}\n{text}\n::{_RESUME}::" if is_listening() else text


def annotations(run: Run) -> str:
    """End the pause, and annotate each problem."""
    lines = [f"::{_RESUME}::"]
    for entry in problems.entries(run, overview.problems(run))[:_MOST_SHOWN]:
        result = entry.first
        title = _escaped(f"{result.verdict} {entry.title}").replace(":", "%3A").replace(",", "%2C")
        body = _escaped("\n".join(filter(None, [result.message[:2000], result.repeat])))
        lines.append(f"::{'error' if result.verdict in BLOCKING else 'warning'} title={title}::{body}")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")
