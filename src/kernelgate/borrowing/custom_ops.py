"""Gives import paths to the operators under `torch.ops` that a project registers, which belong to no module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

# The innermost of the project's modules during whose import each operator appeared.
_registrars: dict[str, str] = {}


@contextmanager
def noting_registrations(is_the_projects: Callable[[str], bool]) -> Iterator[None]:
    execute = SourceFileLoader.exec_module

    def watched(loader: SourceFileLoader, module: ModuleType) -> None:
        before = torch._C._dispatch_get_all_op_names() if is_the_projects(module.__name__) else None
        execute(loader, module)
        if before and len(after := torch._C._dispatch_get_all_op_names()) > len(before):
            for name in set(after).difference(before):
                _registrars.setdefault(name.partition(".")[0], module.__name__)

    with patch.object(SourceFileLoader, "exec_module", watched):
        yield


def path_of(callee: Any) -> str | None:
    if isinstance(callee, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet = callee.overloadpacket if isinstance(callee, torch._ops.OpOverload) else callee
        if module := _registrars.get(packet._qualified_op_name):
            return f"{module}:torch.ops.{callee}"
    return None


def argument_names(callee: Any) -> list[str]:
    """Read an operator's schema, or that of its first overload. Anything else has none."""
    if isinstance(callee, torch._ops.OpOverloadPacket):
        callee = getattr(callee, callee.overloads()[0])
    return [each.name for each in callee._schema.arguments] if isinstance(callee, torch._ops.OpOverload) else []
