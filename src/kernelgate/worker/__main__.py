"""A worker process: one long pytest session that runs the tasks its supervisor sends."""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

import pytest
from msgspec import msgpack

from ..errors import KernelgateError
from ..records.task import Launch, Ready, Task
from ..records.whereabouts import Whereabouts
from . import forking, vital_signs

_PYTEST_ARGUMENTS = (
    *("-c", os.devnull, "--noconftest", "--disable-plugin-autoload", "--capture=no", "--tb=no", "--assert=plain"),
    *(f"-pno:{plugin}" for plugin in ("cacheprovider", "faulthandler", "warnings", "logging")),
    "-qq",
)


class Server:
    def __init__(self, connection: Connection, whereabouts: Whereabouts) -> None:
        # Imported late, so that a supervisor's death during the long import of torch is not missed.
        from ..harness import blame
        from .bench import Bench

        self._connection = connection
        self._bench = Bench(msgpack.decode(connection.recv_bytes(), type=Launch))
        vital_signs.report_to(whereabouts)
        blame.listeners.append(whereabouts.note)

    def pytest_collection(self) -> bool:
        return True

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from .item import run_as_item

        self._send(Ready(self._bench.environment))
        with contextlib.suppress(EOFError):
            while True:
                task = msgpack.decode(self._connection.recv_bytes(), type=Task)
                self._send(run_as_item(session, self._bench, task))
        return True

    def _send(self, message: object) -> None:
        self._connection.send_bytes(msgpack.encode(message))


def main(pipe: int, page: int) -> int:
    forking.end_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(pipe, False)
    os.environ.pop("PYTEST_ADDOPTS", None)
    try:
        server = Server(Connection(pipe), Whereabouts(page))
    except KernelgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return pytest.main([*_PYTEST_ARGUMENTS, "--rootdir", "."], plugins=[server])


if __name__ == "__main__":
    first, *others = map(int, sys.argv[1:])
    sys.exit(main(first, *others) if others else forking.serve(socket.socket(fileno=first), main))
