"""The manifest's perf cases, as pytest tests."""

from kernelgate.testing import perf_tests

test_perf = perf_tests(__file__)
