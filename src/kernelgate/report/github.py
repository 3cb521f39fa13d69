"""Format workflow commands for GitHub Actions, which reads them from what a step prints."""

import os
import secrets

from ..records.result import BLOCKING
from ..records.run import Run
from ..shortening import shorten
from .formatting import escape_unprintable
from .problems import collect_problems

_MAX_ANNOTATIONS = 10  # GitHub shows no more of one kind for a step
_MAX_MESSAGE_LENGTH = 2000
_RESUME_TOKEN = secrets.token_hex(16)
_RESUME_COMMANDS = f"::{_RESUME_TOKEN}::"


def is_github_actions() -> bool:
    """Return whether this process runs in a GitHub Actions job."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def stop_commands_line() -> str:
    """Return the line that stops GitHub from taking later output, such as a message, for a workflow command."""
    return f"::stop-commands::{_RESUME_TOKEN}"


def shield_from_commands(text: str) -> str:
    """Wrap text so that GitHub Actions takes none of it for a workflow command. Elsewhere, return it unchanged.

    Commands that are printed after the text are obeyed.
    """
    if not is_github_actions():
        return text
    return f"{stop_commands_line()}\n{text}\n{_RESUME_COMMANDS}"


def format_annotations(run: Run) -> str:
    """Return the lines that turn workflow commands back on, and then annotate each problem as an error or warning."""
    lines = [_RESUME_COMMANDS]
    problems, _ = collect_problems(run)
    parts = [(problem, part) for problem in problems for part in problem.parts]
    shown = parts if len(parts) <= _MAX_ANNOTATIONS else parts[: _MAX_ANNOTATIONS - 1]
    for problem, part in shown:
        worst = part.occurrences[0]
        level = "error" if worst.result.verdict in BLOCKING else "warning"
        title = _escape_property(f"{worst.result.verdict} {part.name}: {problem.cause.heading}, in {part.size}")
        texts = [worst.name, shorten(worst.text, _MAX_MESSAGE_LENGTH), worst.result.repeat]
        body = _escape_message("\n".join(filter(None, texts)))
        lines.append(f"::{level} title={title}::{body}")
    if len(shown) < len(parts):
        lines.append(f"::warning title=More problems::… and {len(parts) - len(shown)} more, which the report lists")
    return "\n".join(lines)


def _escape_message(text: str) -> str:
    """Escape text for use as the message of a workflow command, which must be one line."""
    return escape_unprintable(text).replace("%", "%25").replace("\n", "%0A")


def _escape_property(text: str) -> str:
    """Escape text for use as a property of a workflow command, where colons and commas are separators."""
    return _escape_message(text).replace(":", "%3A").replace(",", "%2C")
