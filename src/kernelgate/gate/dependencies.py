"""Picks the dependency pins of a change that count: those of distributions that the operators run with."""

import functools
import importlib.metadata
import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from . import pins
from .change import Change

# Every operator runs with Python, torch, Triton and CUDA. Other indexes, and conda, have other names for them.
_USED_BY_EVERY_OPERATOR = re.compile(
    r"python|(py|lib)?torch(-(cpu|gpu|cuda))?|(pytorch-)?(torch)?triton(-(nightly|rocm|xpu))?"
    r"|cuda(-?toolkit|-version)?|cudnn|libcublas|nvidia-.*-cu\d+"
)


def relevant_pin_changes(change: Change, packages: Iterable[str]) -> dict[str, str]:
    """Return the files that change the pin of a dependency of these top-level packages, each with one such dependency.

    Python, torch, Triton and CUDA always count.
    """
    if not any(change.pin_changes.values()):
        return {}
    # Both sides run with this very kernelgate, whichever they pin.
    imported = {"torch", "triton", *packages} - {"kernelgate"}
    used = {pins.ANYTHING}.union(*map(_distributions_needed_by, imported))
    found = {}
    for path, names in change.pin_changes.items():
        relevant = [name for name in names if name in used or _USED_BY_EVERY_OPERATOR.fullmatch(name)]
        if relevant:
            found[path] = min(relevant)
    return found


@functools.cache
def _distributions_needed_by(package: str) -> set[str]:
    """Return the names of the distributions that provide a top-level package, and of all that those require."""
    # One that is not installed here is taken to have its package's name.
    pending = [(name, "") for name in (package, *_distributions_by_package().get(package, []))]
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
def _distributions_by_package() -> dict[str, list[str]]:
    """Map each installed top-level package to the names of the distributions that provide it."""
    return {
        package: list(filter(None, names)) for package, names in importlib.metadata.packages_distributions().items()
    }


def _requirements_of(distribution: str) -> list[Requirement]:
    """List what an installed distribution requires, or nothing if it is absent or its metadata is invalid."""
    try:
        return [Requirement(line) for line in importlib.metadata.requires(distribution) or []]
    except (importlib.metadata.PackageNotFoundError, InvalidRequirement, ValueError):
        return []
