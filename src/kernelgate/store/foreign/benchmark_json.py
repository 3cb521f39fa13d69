"""Reads pytest-benchmark's JSON."""

import datetime
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from ...records.measurement import Summary
from .points import Point, RunInfo
from .spreadsheet import BadContent, to_naive_utc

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


class _BenchmarkFile(msgspec.Struct):
    benchmarks: list[_Benchmark]
    datetime: str
    machine_info: dict[str, Any] = {}
    commit_info: dict[str, Any] = {}


def read(text: str) -> Iterator[Point]:
    """Yield a figure of wall time for each benchmark in the text of a pytest-benchmark JSON file."""
    try:
        file = msgspec.json.decode(text, type=_BenchmarkFile)
        started = datetime.datetime.fromisoformat(file.datetime)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadContent(f"is not pytest-benchmark's JSON: {error}") from None
    started = to_naive_utc(started)
    commit = file.commit_info.get("id")
    if not isinstance(commit, str) or commit in ("unversioned", "unknown"):
        commit = None
    is_dirty = bool(file.commit_info.get("dirty"))
    versions = (("python", str(file.machine_info.get("python_version", ""))),)
    for benchmark in file.benchmarks:
        # pytest-benchmark knows no GPU, unless the benchmark itself names one.
        hardware = str(benchmark.extra_info.get("hardware") or file.machine_info.get("node") or "unknown")
        yield Point(
            RunInfo(started, hardware, "pytest-benchmark", versions, commit, is_dirty),
            op=benchmark.name.partition("[")[0],
            # The full name, since the parameters in the file may be the addresses of objects.
            params={"test": benchmark.fullname},
            mode=None,
            axis=None,
            metric="wall_us",
            value=_summarise(benchmark.stats),
        )


def _summarise(stats: _Stats) -> Summary:
    """Summarise a benchmark's times in microseconds. Without its samples, the quartiles serve as p20 and p80."""
    if stats.data:
        return Summary.of([sample * 1e6 for sample in stats.data])
    q1, median, q3 = (round(seconds * 1e6, 3) for seconds in (stats.q1, stats.median, stats.q3))
    return Summary(p20=q1, p50=median, p80=q3, typical=median)
