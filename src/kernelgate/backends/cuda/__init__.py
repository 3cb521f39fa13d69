"""Declares NVIDIA GPUs as a kind of device."""

from .. import DeviceKind, unsupported_platform_of
from .sanitizer import ComputeSanitizer

KIND = DeviceKind(
    "cuda",
    backend=f"{__name__}.backend:CudaBackend",
    needs_gpu=True,
    matches_gpu_model=lambda model: unsupported_platform_of(model) is None,
    inventory_command=("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
    compilers=("nvcc", "cicc", "ptxas"),
    sanitizer=ComputeSanitizer(),
)
