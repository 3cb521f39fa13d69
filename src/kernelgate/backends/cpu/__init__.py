"""Declares the CPU as a kind of device, on which Triton's interpreter runs the kernels."""

from .. import DeviceKind

KIND = DeviceKind(
    "cpu",
    backend=f"{__name__}.backend:CpuBackend",
    needs_gpu=False,
    variables={"CUDA_VISIBLE_DEVICES": ""},
    compilers=("cc1", "cc1plus", "clang", "clang++", "ld", "ninja"),
)
