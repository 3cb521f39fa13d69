"""Defines a difference between two measurements of a case, which may explain a change in speed."""

from enum import StrEnum, auto

from msgspec import Struct


class DifferenceKind(StrEnum):
    """What differs between two measurements. docs/formats.md explains each."""

    HOST_TIME = auto()
    RECOMPILES = auto()
    KERNEL_ADDED = auto()
    KERNEL_REMOVED = auto()
    KERNEL_CHANGED = auto()
    TARGET = auto()
    AUTOTUNING = auto()
    SYNCS = auto()
    PEAK_MEMORY = auto()
    VERSION = auto()
    # Anything else, and any kind that only a later kernelgate knows.
    OTHER = auto()

    @classmethod
    def _missing_(cls, value: object) -> "DifferenceKind":
        """Return `OTHER` for a stored kind that this version does not define, so that the file still loads."""
        return cls.OTHER


class Difference(Struct, frozen=True, omit_defaults=True):
    """One thing that differs between a measurement and the one that it is compared with."""

    kind: DifferenceKind
    # The sentence that reports show, with the figures.
    text: str
    kernel: str = ""
    # The names of the kernel's constexprs and launch options that have another value.
    constants: list[str] = []
    # The names of the other fields of its `GpuKernel` record that have another value, such as "spills".
    fields: list[str] = []
