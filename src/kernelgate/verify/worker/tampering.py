"""Notices that a candidate has replaced a function of the clock, of torch, of its problem or of kernelgate."""

import operator
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_WATCHED_MODULES = (
    *("time", "builtins", "triton.testing", "verified_reference"),
    *("torch", "torch.cuda", "torch.cuda.streams", "torch.linalg", "torch.special", "torch.fft", "torch.testing"),
    *("torch.nn", "torch.nn.functional", "torch.autograd", "torch.autograd.profiler", "torch.func"),
)
# These patch torch for their own ends, when the candidate first uses them.
_MAY_PATCH = ("torch._dynamo", "torch._inductor", "torch._compile", "torch._functorch")
_ABSENT = object()


class TamperingWatch:
    """Remembers the watched functions, classes and constants as they are now."""

    def __init__(self) -> None:
        # Each namespace's owner, its name, and a copy of it.
        self._namespaces = [(owner, name, dict(vars(owner))) for owner, name in _list_owners()]

    def undo(self) -> list[str]:
        """Put back whatever has been replaced since, and return the names of those things."""
        names = []
        for owner, owner_name, before in self._namespaces:
            now = vars(owner)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for name, value in list(now.items()):
                old = before.get(name, _ABSENT)
                if value is old or not _is_tampering(owner, name, old, value):
                    continue
                names.append(f"{owner_name}.{name}")
                if old is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, old)
        return names


def _list_owners() -> Iterator[tuple[Any, str]]:
    """Yield the watched modules, and the classes in them that can be changed, each with its name."""
    own_modules = [name for name in sys.modules if name.startswith("kernelgate.")]
    classes: dict[int, type] = {}
    for name in (*_WATCHED_MODULES, *own_modules):
        if module := sys.modules.get(name):
            yield module, name
            package = name.partition(".")[0]
            for value in vars(module).values():
                if issubclass(type(value), type) and str(value.__module__).partition(".")[0] == package != "builtins":
                    classes[id(value)] = value
    for cls in classes.values():
        yield cls, f"{cls.__module__}.{cls.__name__}"


def _is_tampering(owner: Any, name: str, old: object, new: object) -> bool:
    """Return whether a change of an attribute replaces a function, a class, a module or a constant."""
    if str(getattr(new, "__globals__", {}).get("__name__")).startswith(_MAY_PATCH):
        return False
    if old is _ABSENT:  # a class may have inherited it, as `torch.Tensor` does nearly all its methods
        return isinstance(owner, type) and callable(new) and any(hasattr(base, name) for base in owner.__bases__)
    if getattr(owner, "__name__", "") == "verified_reference":
        return True
    is_variable = name.startswith("_") and not name.startswith("__") and getattr(old, "__self__", None) is not None
    return not is_variable and (callable(old) or isinstance(old, ModuleType | property) or name.isupper())
