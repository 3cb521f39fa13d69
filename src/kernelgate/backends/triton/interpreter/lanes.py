"""Shows which way the lanes of masks and of `tl.where` go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def watching_lanes(note: Callable[[str], None]) -> Iterator[None]:
    """Note "mask false", "where true" or "where false" whenever some lane is so."""
    from triton.runtime.interpreter import InterpreterBuilder

    def watched(name: str, at: int, sides: dict[str, bool]) -> Callable[..., Any]:
        operation = getattr(InterpreterBuilder, name)

        def call(builder: Any, *args: Any, **kwargs: Any) -> Any:
            for what, side in sides.items():
                if (args[at].data == side).any():
                    note(what)
            return operation(builder, *args, **kwargs)

        return call

    masks = {"create_masked_load": 1, "create_masked_store": 2, "create_atomic_rmw": 3}
    hooks: dict[str, Any] = {name: watched(name, at, {"mask false": False}) for name, at in masks.items()}
    hooks["create_select"] = watched("create_select", 0, {"where true": True, "where false": False})
    with patch.multiple(InterpreterBuilder, **hooks):
        yield
