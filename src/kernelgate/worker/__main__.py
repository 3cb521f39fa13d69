"""A worker process. It answers the requests that its supervisor sends, one at a time."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

from msgspec import msgpack

from ..errors import KernelgateError
from ..interruption import end_with_parent
from ..records.requests import AnyRequest, WorkerSpec
from ..records.status_page import StatusPage
from . import forking


def main(pipe: int, page: int) -> int:
    end_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(pipe, False)
    os.environ.pop("PYTEST_ADDOPTS", None)
    # Imported late, so that a supervisor's death during the long import of torch is not missed.
    from . import vital_signs
    from .worker import Worker

    connection = Connection(pipe)
    try:
        worker = Worker(msgpack.decode(connection.recv_bytes(), type=WorkerSpec))
    except KernelgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    vital_signs.report_to(StatusPage(page))
    connection.send_bytes(msgpack.encode(worker.environment))
    with contextlib.suppress(EOFError):
        while True:
            reply = worker.carry_out(msgpack.decode(connection.recv_bytes(), type=AnyRequest)).reply
            worker.tidy()
            connection.send_bytes(msgpack.encode(reply))
    return 0


if __name__ == "__main__":
    first, *others = map(int, sys.argv[1:])
    sys.exit(main(first, *others) if others else forking.serve(socket.socket(fileno=first), main))
