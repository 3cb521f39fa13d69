"""Tells a worker's supervisor what it cannot see from outside: whose code runs, compiling, and a signal to itself."""

import functools
import importlib
import os
import signal
from collections.abc import Callable

from torch.utils.file_baton import FileBaton

from ..backends.triton.compiler import wrap_compiling
from ..harness import blame
from ..records.status_page import StatusPage


def report_to(status_page: StatusPage) -> None:
    depth = 0

    def compiling(step: int, *_: object) -> None:
        nonlocal depth
        depth += step
        status_page.is_compiling = depth > 0

    def as_signalling(send: Callable[..., None]) -> Callable[..., None]:
        def call(*args: int) -> None:
            status_page.is_signalling = True
            try:
                send(*args)
            finally:
                status_page.is_signalling = False

        return call

    dynamo = importlib.import_module("torch._dynamo")
    dynamo.on_compile_start(functools.partial(compiling, +1))
    dynamo.on_compile_end(functools.partial(compiling, -1))
    blame.compile_listeners.append(compiling)
    wrap_compiling(blame.compiling())
    FileBaton.wait = blame.compiling()(FileBaton.wait)  # type: ignore[method-assign]  # another worker is building the extension
    blame.listeners.append(status_page.note)
    for module, name in ((os, "kill"), (os, "killpg"), (signal, "raise_signal"), (signal, "pthread_kill")):
        setattr(module, name, as_signalling(getattr(module, name)))
