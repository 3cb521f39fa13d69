"""Runs a worker process, which answers the requests that its supervisor sends, one at a time.

Given two file descriptors, it is one worker. Given one, it is a fork server that starts workers.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import redaction
from ..errors import KernelgateError
from ..interruption import end_with_parent
from ..records.adoption import Rehearsal, TestOutcome
from ..records.requests import Reply, ScriptRun, TestsRun
from ..records.status_page import StatusPage
from . import forking

# More than the supervisor keeps of the output.
_REDACTED_OUTPUT_BYTES = 1 << 16


def main(pipe: int, page: int) -> int:
    """Set a worker up, answer requests until the supervisor closes the pipe, and return the exit code.

    `pipe` and `page` are the file descriptors of the connection to the supervisor and of the shared status page.
    """
    end_with_parent()
    with contextlib.suppress(OSError):  # so that a lack of memory kills a worker, whose case can be repeated
        Path("/proc/self/oom_score_adj").write_text("1000")
    redaction.watch_environment()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(pipe, False)
    os.environ.pop("PYTEST_ADDOPTS", None)
    # Imported late, so that a supervisor's death during the long import of torch is not missed.
    from .status_reporting import report_status_to
    from .worker import Worker

    connection = Connection(pipe)
    try:
        worker = Worker(connection.recv())
    except KernelgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    report_status_to(StatusPage(page))
    connection.send(worker.environment)
    with contextlib.suppress(EOFError):
        while True:
            reply = worker.carry_out(connection.recv()).reply
            worker.free_memory()
            _redact_output_file()
            connection.send(redaction.hide_secrets(_redact_answer(reply)))
    return 0


def _redact_answer(reply: Reply[Any]) -> Reply[Any]:
    """Return a worker's reply with secrets, such as tokens, masked in its `answer` payload.

    Only the payloads that quote the project's own output are changed: those from running its tests or scripts, or from
    replaying a call that a test made.
    """
    answer = reply.answer
    if isinstance(answer, TestsRun):
        outcomes = [_redact_test_outcome(outcome) for outcome in answer.outcomes]
        return replace(
            reply, answer=replace(answer, outcomes=outcomes, complaint=redaction.redact_and_escape(answer.complaint))
        )
    if isinstance(answer, ScriptRun | Rehearsal):
        return replace(reply, answer=redaction.redact_and_escape(answer))
    return reply


def _redact_test_outcome(outcome: TestOutcome) -> TestOutcome:
    """Return a test's outcome with secrets hidden, except in the ids by which the driver asks for the test again."""
    cleaned = redaction.redact_and_escape(outcome)
    calls = [replace(call, caller=raw.caller) for call, raw in zip(cleaned.calls, outcome.calls, strict=True)]
    return replace(cleaned, finding=replace(cleaned.finding, check=outcome.id), calls=calls, lines=outcome.lines)


def _redact_output_file() -> None:
    """Hide secrets at the end of the file that takes this process's output.

    The supervisor cannot do that, since it does not know the secrets that were set in this process.
    """
    with contextlib.suppress(OSError, ValueError):  # the project may have closed or replaced a stream
        sys.stdout.flush()
        sys.stderr.flush()
        start = max(os.fstat(1).st_size - _REDACTED_OUTPUT_BYTES, 0)
        text = os.fsdecode(os.pread(1, _REDACTED_OUTPUT_BYTES, start))
        redacted = redaction.hide_secrets(text)
        if redacted != text:
            os.ftruncate(1, start)
            os.write(1, os.fsencode(redacted))  # the file is open for appending


if __name__ == "__main__":
    descriptors = [int(argument) for argument in sys.argv[1:]]
    if len(descriptors) == 1:
        sys.exit(forking.serve(socket.socket(fileno=descriptors[0]), main))
    sys.exit(main(*descriptors))
