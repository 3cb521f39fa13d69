"""pytest-benchmark's JSON."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from ...records.measurement import Summary
from .points import Occasion, Point
from .spreadsheet import BadContent

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Stats(msgspec.Struct):
    median: _Seconds
    q1: _Seconds
    q3: _Seconds
    data: list[_Seconds] | None = None


class _Benchmark(msgspec.Struct):
    name: str
    fullname: str
    stats: _Stats
    extra_info: dict[str, Any] = {}


class _File(msgspec.Struct):
    benchmarks: list[_Benchmark]
    datetime: str
    machine_info: dict[str, Any] = {}
    commit_info: dict[str, Any] = {}


def read(text: str) -> Iterator[Point]:
    try:
        file = msgspec.json.decode(text, type=_File)
        started = datetime.datetime.fromisoformat(file.datetime)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadContent(f"is not pytest-benchmark's JSON: {error}") from None
    started = started.astimezone(datetime.UTC).replace(tzinfo=None) if started.tzinfo else started
    commit = file.commit_info.get("id")
    commit = commit if isinstance(commit, str) and commit not in ("unversioned", "unknown") else None
    versions = (("python", str(file.machine_info.get("python_version", ""))),)
    for each in file.benchmarks:
        # It knows no GPU, unless the benchmark itself says.
        hardware = str(each.extra_info.get("hardware") or file.machine_info.get("node") or "unknown")
        occasion = Occasion(
            started, hardware, "pytest-benchmark", versions, commit, bool(file.commit_info.get("dirty"))
        )
        stats = each.stats
        quartiles = (round(value * 1e6, 3) for value in (stats.q1, stats.median, stats.q3, stats.median))
        value = Summary.of([sample * 1e6 for sample in stats.data]) if stats.data else Summary(*quartiles)
        # The full name, since the parameters in the file may be the addresses of objects.
        yield Point(occasion, each.name.partition("[")[0], {"test": each.fullname}, None, None, "wall_us", value)
