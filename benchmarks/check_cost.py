"""On a GPU: the whole correctness suite from a cold compile cache, then small cases one at a time with it warm.

With --small, the cold run has only the small cases.
"""

import os
import statistics
import sys
import tempfile
from collections import Counter, defaultdict

from kernelgate.backends import device_kinds
from kernelgate.manifest import project

from .scratch import ROOT, nox

_SMALL_CASES_AN_OPERATOR = 6


def small_cases() -> list[str]:
    """Each operator's first table holds the small shapes of its upstream tests."""
    by_operator = defaultdict(list)
    for case in project.load(*project.locate(ROOT), device_kinds()).cases:
        if case.kind == "correctness":
            by_operator[case.operator.name].append(case.id)
    return [f"--case={each}" for ids in by_operator.values() for each in ids[:_SMALL_CASES_AN_OPERATOR]]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold = nox(ROOT, "correctness", *(small_cases() if "--small" in sys.argv else []), TRITON_CACHE_DIR=cache)
        verdicts = Counter(result["verdict"] for result in cold.run["results"])
        print(f"{cold.run['environment']['hardware']}, {os.cpu_count()} cores")
        print(f"cold: exit {cold.code} in {cold.seconds:.0f} s, {dict(verdicts)}", flush=True)
        warm = nox(ROOT, "correctness", "--workers", "1", "--out", cache, *small_cases(), TRITON_CACHE_DIR=cache)
    seconds = defaultdict(list)
    for result in warm.run["results"]:
        seconds[result["op"]].append(result["seconds"])
    seconds["all"] = [each for times in seconds.values() for each in times]
    for op, times in seconds.items():
        print(f"warm, {op}: median {statistics.median(times):.2f} s of {len(times)} cases, longest {max(times):.2f} s")


if __name__ == "__main__":
    main()
