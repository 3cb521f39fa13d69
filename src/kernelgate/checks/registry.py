"""The checks, in the order in which they run."""

from collections.abc import Callable, Iterator

from ..records.result import Finding
from . import accuracy
from .trial import Trial

CHECKS: dict[str, Callable[[Trial], Iterator[Finding]]] = {"accuracy": accuracy.check}
