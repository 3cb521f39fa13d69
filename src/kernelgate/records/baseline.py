"""Defines a baseline: the accepted measurements for one kind of hardware and one timing method."""

from msgspec import Struct

from .measurement import Measurement


class Source(Struct, frozen=True):
    """The run from which some baseline entries were accepted."""

    commit: str | None
    date: str
    # A hash that identifies the card.
    card: str
    versions: dict[str, str]


class Entry(Struct, frozen=True):
    """The accepted measurement of one case."""

    op: str
    source: Source
    measurement: Measurement


# The entries by case id.
Baseline = dict[str, Entry]
