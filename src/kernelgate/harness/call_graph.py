"""Walks from functions to the functions that they may call, without calling any.

`walk` is the one traversal. Its callers differ only in which edges they follow.
"""

import gc
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, TypeVar

Node = TypeVar("Node")


def walk(roots: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return the roots and everything that `successors` leads to from them, each once, in depth-first order.

    Nodes are compared by identity, since a project's objects may be unhashable, or run code when they are compared.
    """
    pending = list(roots)
    visited: dict[int, Node] = {}
    while pending:
        node = pending.pop()
        if id(node) not in visited:
            visited[id(node)] = node
            pending += successors(node)
    return list(visited.values())


def captured_values(function: FunctionType) -> list[Any]:
    """Return the values in a function's closure, and the defaults of its positional parameters."""
    in_closure = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    return [*in_closure, *(function.__defaults__ or ())]


def with_wrapped_functions(callables: Iterable[Any]) -> list[Any]:
    """Return these callables and every function that they wrap or capture. A method counts as its function.

    Closures are searched too, since a decorator that makes many tests of one function need not set `__wrapped__`.
    """
    return walk([getattr(function, "__func__", function) for function in callables], _directly_wrapped_functions)


def _directly_wrapped_functions(function: Any) -> list[Any]:
    """Return the functions in a function's closure, defaults and `__wrapped__` attribute."""
    if not isinstance(function, FunctionType):
        return []
    values = [*captured_values(function), getattr(function, "__wrapped__", None)]
    unbound = [value.__func__ if isinstance(value, MethodType) else value for value in values]
    return [value for value in unbound if isinstance(value, FunctionType)]
