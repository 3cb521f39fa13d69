"""The errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable

_MOST_COMPARED = 2000


class KernelgateError(Exception):
    exit_code: int


class UsageError(KernelgateError):
    """Bad arguments, manifest or stored file, or an empty selection."""

    exit_code = 2


class InfrastructureError(KernelgateError):
    """The machinery failed, so nothing can be said about the kernels."""

    exit_code = 3


class LeaseLost(InfrastructureError):
    """An actor or its node is gone. What it had in hand can be done elsewhere."""


class WorkerKilled(InfrastructureError):
    """Something outside a worker process ended it. What it had in hand can be done again."""


class ClusterLost(InfrastructureError):
    pass


class Superseded(Exception):
    """A file was saved again, so what is running says nothing of it."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelling: what is valid, and which of those is nearest."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(word.lower(), choices[:_MOST_COMPARED], n=1, cutoff=0.5)
    parts = [f"expected one of: {', '.join(choices)}."] if 0 < len(choices) <= 24 else []
    parts += [f"Did you mean {match!r}?" for match in nearest]
    return " ".join(parts) or "nothing similar exists."
