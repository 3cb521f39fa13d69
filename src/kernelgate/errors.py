"""The errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable

# Comparing a word with more choices than this would be slow, and listing more than this would bury the message.
_MAX_CHOICES_COMPARED = 2000
_MAX_CHOICES_LISTED = 24


class KernelgateError(Exception):
    """An error that the command line prints as one message, and answers with `exit_code`."""

    exit_code: int


class UsageError(KernelgateError):
    """The arguments, the manifest or a stored file is invalid, or no case is selected."""

    exit_code = 2


class InfrastructureError(KernelgateError):
    """The cluster, a worker or the disk failed, so nothing can be said about the kernels."""

    exit_code = 3


class LeaseLost(InfrastructureError):
    """A device's Ray actor or its node is gone. Its unfinished work can be done on another device."""


class LeaseOutOfMemory(LeaseLost):
    """Ray has killed a device's actor, with all its workers, because the node ran short of memory."""


class WorkerKilled(InfrastructureError):
    """A worker process was killed from outside. Its unfinished request can be sent again."""


class ClusterLost(InfrastructureError):
    """The connection to the Ray cluster is lost, so the run cannot go on."""


class StoreSilent(InfrastructureError):
    """A remote store has not answered in time."""


class Superseded(Exception):
    """A file was saved during a round of `kernelgate watch`, so the round's remaining results would be out of date."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return the end of an error message about a misspelt `word`: the valid choices, and the closest of them."""
    choices = sorted(valid)
    sentences = []
    if 0 < len(choices) <= _MAX_CHOICES_LISTED:
        sentences.append(f"expected one of: {', '.join(choices)}.")
    closest = difflib.get_close_matches(word.lower(), choices[:_MAX_CHOICES_COMPARED], n=1, cutoff=0.5)
    if closest:
        sentences.append(f"Did you mean {closest[0]!r}?")
    return " ".join(sentences) or "nothing similar exists."
