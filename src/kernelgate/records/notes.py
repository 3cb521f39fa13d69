"""Defines a run's note together with what it is about, so that reports can put it in its place."""

from enum import StrEnum, auto

from msgspec import Struct


class Topic(StrEnum):
    """What a note is about. docs/formats.md explains each."""

    # What a report says right after its verdict, such as what `adopt` guards in all.
    SUMMARY = auto()
    # What `adopt` guards of one operator.
    GUARDED = auto()
    # What it does not guard.
    UNGUARDED_LINES = auto()
    NO_REFERENCE = auto()
    OPTIONS = auto()
    DESTROYS = auto()
    SMALL_SIZES = auto()
    WEAK_TEST = auto()
    SKIPPED_TESTS = auto()
    FAILED_TESTS = auto()
    BENCHMARKS = auto()
    PASSED_OVER = auto()
    # Anything else, and any topic that only a later kernelgate knows.
    OTHER = auto()

    @classmethod
    def _missing_(cls, value: object) -> "Topic":
        """Return `OTHER` for a stored topic that this version does not define, so that the file still loads."""
        return cls.OTHER


class Note(Struct, frozen=True, omit_defaults=True):
    """A sentence or a paragraph in a run's report, with its topic."""

    topic: Topic
    text: str
    # The operator that it concerns, if it concerns one.
    op: str = ""
    # Further notes on the same operator.
    details: tuple["Note", ...] = ()

    @property
    def paragraph(self) -> str:
        """Return the text, with that of each detail on an indented line below it."""
        return "\n  ".join([self.text, *(detail.text for detail in self.details)])
