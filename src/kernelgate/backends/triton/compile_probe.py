"""Asks a new process whether Triton's compiler accepts a launch that this process interprets.

Run as a program, this module compiles the recorded launch on its standard input, and answers by its exit status.
"""

import os
import subprocess
import sys
from typing import Any

from ...harness.blame import marked_as_compiling
from . import gpu_queries, launch_records, parallel_compiling
from .guard import internal

_ACCEPTED, _REJECTED = 0, 10


def compiles_in_subprocess(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    """Return whether Triton's real compiler accepts a kernel with these arguments, or None if that cannot be tried.

    A new process compiles it, since this one runs Triton's interpreter and so cannot.
    """
    record = launch_records.record(kernel, args, kwargs)
    if record is None:
        return None
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__, kernel.fn.__code__.co_filename]
    with marked_as_compiling():
        status = subprocess.run(command, input=record, env=variables, capture_output=True).returncode
    return {_ACCEPTED: True, _REJECTED: False}.get(status)


def _try_to_compile(record: bytes, kernel_file: str) -> int:
    """Compile the kernel launch that is pickled in `record`, and return an exit status: 0 if it compiles, else 10.

    Raise LaunchNotRestorable if the kernel is imported from any file but `kernel_file`.
    """
    compilation_error = internal("compiler.errors:CompilationError")
    gpu_queries.install_answers()
    parallel_compiling.install(1, None)
    launch = launch_records.restore(record)
    if not os.path.samefile(launch.kernel.fn.__code__.co_filename, kernel_file):  # noqa: PTH121
        raise launch_records.LaunchNotRestorable("another copy of the kernel was imported")
    try:
        launch.kernel.run(*launch.args, grid=(1,), warmup=True, **launch.kwargs)
    except (compilation_error, TypeError, KeyError):  # the last two for arguments that do not fit
        return _REJECTED
    return _ACCEPTED


if __name__ == "__main__":
    sys.exit(_try_to_compile(sys.stdin.buffer.read(), sys.argv[1]))
