"""A device that only the tests define. Its kernels run on the host, and say for themselves what they cost."""

from kernelgate.backends import DeviceKind

KIND = DeviceKind("standin", backend=f"{__name__}.backend:StandIn", needs_gpu=True)
