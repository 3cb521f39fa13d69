"""Declares NVIDIA GPUs as a kind of device."""

from .. import DeviceKind, unsupported_platform_of
from .inventory import measure_free_bytes
from .sanitizer import ComputeSanitizer

KIND = DeviceKind(
    "cuda",
    backend=f"{__name__}.backend:CudaBackend",
    needs_gpu=True,
    matches_gpu_model=lambda model: unsupported_platform_of(model) is None,
    inventory_command=("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
    measure_free_bytes=measure_free_bytes,
    compilers=("nvcc", "cicc", "ptxas"),
    sanitizer=ComputeSanitizer(),
)
