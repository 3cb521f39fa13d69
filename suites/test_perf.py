from kernelgate.testing import perf_tests

test_perf = perf_tests(__file__)
