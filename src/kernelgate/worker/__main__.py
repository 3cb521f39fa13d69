"""A worker process. It answers the requests that its supervisor sends, one at a time."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

from msgspec.structs import replace

from .. import redaction
from ..errors import KernelgateError
from ..interruption import end_with_parent
from ..records.adoption import Rehearsal, TestOutcome
from ..records.requests import Reply, ScriptRun, TestsRun
from ..records.status_page import StatusPage
from . import forking

# More than the supervisor keeps of it.
_OUTPUT_CLEANED = 1 << 16


def main(pipe: int, page: int) -> int:
    end_with_parent()
    redaction.watch_environment()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(pipe, False)
    os.environ.pop("PYTEST_ADDOPTS", None)
    # Imported late, so that a supervisor's death during the long import of torch is not missed.
    from . import vital_signs
    from .worker import Worker

    connection = Connection(pipe)
    try:
        worker = Worker(connection.recv())
    except KernelgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    vital_signs.report_to(StatusPage(page))
    connection.send(worker.environment)
    with contextlib.suppress(EOFError):
        while True:
            reply = worker.carry_out(connection.recv()).reply
            worker.tidy()
            _clean_output()
            connection.send(redaction.hide_secrets(_with_clean_answer(reply)))
    return 0


def _with_clean_answer(reply: Reply[Any]) -> Reply[Any]:
    """Hide secrets in the kinds of answer that quote what the project's code said."""
    answer = reply.answer
    if isinstance(answer, TestsRun):
        outcomes = list(map(_with_clean_words, answer.outcomes))
        return replace(reply, answer=replace(answer, outcomes=outcomes, complaint=redaction.clean(answer.complaint)))
    if isinstance(answer, ScriptRun | Rehearsal):
        return replace(reply, answer=redaction.clean(answer))
    return reply


def _with_clean_words(outcome: TestOutcome) -> TestOutcome:
    """Hide the secrets in an outcome, except in its ids, by which the driver asks for the test again."""
    cleaned = redaction.clean(outcome)
    calls = [replace(call, caller=raw.caller) for call, raw in zip(cleaned.calls, outcome.calls, strict=True)]
    return replace(cleaned, finding=replace(cleaned.finding, check=outcome.id), calls=calls, lines=outcome.lines)


def _clean_output() -> None:
    """Hide secrets in the file that takes this process's output. Its supervisor cannot know those set in here."""
    with contextlib.suppress(OSError, ValueError):  # the project may have closed or replaced a stream
        sys.stdout.flush()
        sys.stderr.flush()
        start = max(os.fstat(1).st_size - _OUTPUT_CLEANED, 0)
        text = os.fsdecode(os.pread(1, _OUTPUT_CLEANED, start))
        hidden = redaction.hide_secrets(text)
        if hidden != text:
            os.ftruncate(1, start)
            os.write(1, os.fsencode(hidden))  # the file is open for appending


if __name__ == "__main__":
    first, *others = map(int, sys.argv[1:])
    sys.exit(main(first, *others) if others else forking.serve(socket.socket(fileno=first), main))
