"""A device that only the tests define. Its kernels run on the host, and say for themselves what they cost."""

from kernelgate.backends import DeviceKind

KIND = DeviceKind("fake", backend=f"{__name__}.backend:FakeBackend", needs_gpu=True)
