"""Says which of a change's pins count: those of distributions that the operators run with."""

import functools
import importlib.metadata
import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from . import pins
from .checkout import Base
from .files import Role

# Every operator runs with Python, torch, Triton and CUDA. Other indexes, and conda, have other names for them.
_UNDER_EVERY_OPERATOR = re.compile(
    r"python|(py|lib)?torch(-(cpu|gpu|cuda))?|(pytorch-)?(torch)?triton(-(nightly|rocm|xpu))?"
    r"|cuda(-?toolkit|-version)?|cudnn|libcublas|nvidia-.*-cu\d+"
)


class ChangedPins:
    def __init__(self, base: Base) -> None:
        self._by_file = {
            path: pins.changed(base.root / path, base.work_tree / path)
            for path, role in base.files.items()
            if role is not Role.PROSE
        }

    def affecting(self, packages: Iterable[str]) -> dict[str, str]:
        """Give the files that change a pin under code which imports these packages, each with one such distribution."""
        if not any(self._by_file.values()):
            return {}
        # Both sides run with this very kernelgate, whichever they pin.
        imported = {"torch", "triton", *packages} - {"kernelgate"}
        used = {pins.ANYTHING}.union(*map(_distributions_behind, imported))
        found = {}
        for path, names in self._by_file.items():
            counted = [name for name in names if name in used or _UNDER_EVERY_OPERATOR.fullmatch(name)]
            if counted:
                found[path] = min(counted)
        return found


@functools.cache
def _distributions_behind(package: str) -> set[str]:
    """Name the distributions that provide a top-level package, and all that those require."""
    # One that is not installed here is taken to have its package's name.
    pending = [(name, "") for name in (package, *_providers().get(package, []))]
    visited = set()
    while pending:
        name, extra = pending.pop()
        if (canonicalize_name(name), extra) in visited:
            continue
        visited.add((canonicalize_name(name), extra))
        for requirement in _requirements_of(name):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, wanted) for wanted in ("", *requirement.extras)]
    return {name for name, _ in visited}


@functools.cache
def _providers() -> dict[str, list[str]]:
    return {
        package: list(filter(None, names)) for package, names in importlib.metadata.packages_distributions().items()
    }


def _requirements_of(distribution: str) -> list[Requirement]:
    try:
        return [Requirement(line) for line in importlib.metadata.requires(distribution) or []]
    except (importlib.metadata.PackageNotFoundError, InvalidRequirement, ValueError):
        return []
