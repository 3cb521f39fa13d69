"""Tells a worker's supervisor what it cannot see from outside: time spent compiling, and a signal sent to itself."""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from ..records.whereabouts import Whereabouts


def report_to(whereabouts: Whereabouts) -> None:
    depth = 0

    def compiling(step: int, *_: object) -> None:
        nonlocal depth
        depth += step
        whereabouts.is_compiling = depth > 0

    def as_compiling(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            compiling(+1)
            try:
                return compile_kernel(*args, **kwargs)
            finally:
                compiling(-1)

        return call

    def as_signalling(send: Callable[..., None]) -> Callable[..., None]:
        def call(*args: int) -> None:
            whereabouts.is_signalling = True
            try:
                send(*args)
            finally:
                whereabouts.is_signalling = False

        return call

    dynamo = importlib.import_module("torch._dynamo")
    dynamo.on_compile_start(functools.partial(compiling, +1))
    dynamo.on_compile_end(functools.partial(compiling, -1))
    for module in (sys.modules.get("triton"), sys.modules.get("triton.compiler")):
        if module:
            vars(module)["compile"] = as_compiling(module.compile)
    for module, name in ((os, "kill"), (os, "killpg"), (signal, "raise_signal"), (signal, "pthread_kill")):
        setattr(module, name, as_signalling(getattr(module, name)))
