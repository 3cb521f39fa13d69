"""Accepted measurements for one kind of hardware and one timing method."""

from msgspec import Struct

from .measurement import Measurement


class Source(Struct, frozen=True):
    """The run that some entries were accepted from."""

    commit: str | None
    date: str
    card: str
    versions: dict[str, str]


class Entry(Struct, frozen=True):
    op: str
    source: Source
    measurement: Measurement


Baseline = dict[str, Entry]
