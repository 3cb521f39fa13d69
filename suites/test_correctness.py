"""The manifest's correctness cases, as pytest tests."""

from kernelgate.testing import correctness_tests

test_correctness = correctness_tests(__file__)
