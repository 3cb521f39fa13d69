"""Tells a worker's supervisor what it cannot see from outside: whose code runs, compiling, and a signal to itself."""

import functools
import os
import signal
from collections.abc import Callable

from torch.utils.file_baton import FileBaton

from ..backends.triton.compiler import wrap_compiling
from ..harness import blame, torch_internals
from ..records.status_page import StatusPage


def report_status_to(status_page: StatusPage) -> None:
    """Install hooks that keep `status_page`, memory shared with the supervising process, up to date on this worker.

    It says whose code runs, such as the kernel's or the reference's, and whether the worker is compiling or sending a
    signal. The supervisor needs that to explain a crash or a hang.
    """
    _report_compiling(status_page)
    blame.party_listeners.append(status_page.write_context)
    for module, name in ((os, "kill"), (os, "killpg"), (signal, "raise_signal"), (signal, "pthread_kill")):
        setattr(module, name, _wrap_signal_sender(getattr(module, name), status_page))


def _report_compiling(status_page: StatusPage) -> None:
    """Set `is_compiling` on the status page whenever Triton or torch compiles, or an extension's build is awaited."""
    depth = 0

    def adjust_depth(step: int, *_: object) -> None:
        """Count a compilation as begun (+1) or ended (-1), and update the status page."""
        nonlocal depth
        depth += step
        status_page.is_compiling = depth > 0

    torch_internals.add_compile_callbacks(functools.partial(adjust_depth, +1), functools.partial(adjust_depth, -1))
    blame.compile_listeners.append(adjust_depth)
    wrap_compiling(blame.marked_as_compiling())
    # torch waits on this while another worker builds the same extension.
    FileBaton.wait = blame.marked_as_compiling()(FileBaton.wait)  # type: ignore[method-assign]


def _wrap_signal_sender(send: Callable[..., None], status_page: StatusPage) -> Callable[..., None]:
    """Return a wrapper of a function such as `os.kill`, which sets `is_signalling` on the status page while it runs."""

    def send_and_report(*args: int) -> None:
        """Send a signal, with `is_signalling` set on the status page meanwhile."""
        status_page.is_signalling = True
        try:
            send(*args)
        finally:
            status_page.is_signalling = False

    return send_and_report
