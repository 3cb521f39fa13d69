"""Makes an interpreted kernel look like a compiled one, for libraries that have launchers of their own."""

import hashlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from .journal import give_up


class Compiled:
    """What a launch or a warm-up returns. It can be launched again, with all its arguments or without the constants."""

    # Only of use to work out how many programs fit on a GPU.
    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Any, named: dict[str, Any], options: dict[str, Any]) -> None:
        self._kernel, self.name = kernel, kernel.fn.__name__
        self._constants = {it.name: named[it.name] for it in getattr(kernel, "params", ()) if it.is_constexpr}
        launch = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}
        self.metadata = SimpleNamespace(
            name=self.name, shared=1024, **{it: options.get(it, launch[it]) for it in launch}
        )

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            names = self._kernel.arg_names
            names = names if len(args) == len(names) else [name for name in names if name not in self._constants]
            self._kernel.run(grid=grid, warmup=False, **self._constants | dict(zip(names, args, strict=True)))

        return launch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        give_up(f"Triton's interpreter makes no compiled kernel, whose `{name}` is asked for")


def install(interpreter: Any) -> None:
    from triton.runtime.jit import JITFunction

    interpreted, executor = interpreter.InterpretedFunction, interpreter.GridExecutor
    to_host, from_host = executor._init_args_hst, executor._restore_args_dev

    class InterpretedFunction(interpreted, JITFunction):  # type: ignore[misc, valid-type]
        __name__ = ""

        def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
            JITFunction.__init__(self, fn, **options)
            interpreted.__init__(self, fn, **options)

        @property
        def cache_key(self) -> str:
            """Differ from the compiled kernel's key, so that no library keeps the interpreter's tuning for a GPU."""
            return hashlib.sha256(f"interpreted {self.src}".encode()).hexdigest()

    def copy_to_host(self: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Leave arguments that are on the host as they are, since any object with a `data_ptr` may be one."""
        is_there = all(it.is_cpu for it in (*args, *kwargs.values()) if isinstance(it, torch.Tensor))
        return (args, kwargs) if is_there else to_host(self, args, kwargs)

    def copy_from_host(self: Any, args: Any, copies: Any, *others: Any) -> None:
        if copies is not args:
            from_host(self, args, copies, *others)

    interpreter.InterpretedFunction = InterpretedFunction
    executor._init_args_hst, executor._restore_args_dev = copy_to_host, copy_from_host
