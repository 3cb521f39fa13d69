"""NVIDIA GPUs."""

from .. import DeviceKind, is_unsupported
from .sanitizer import ComputeSanitizer

KIND = DeviceKind(
    "cuda",
    backend=f"{__name__}.backend:CudaBackend",
    needs_gpu=True,
    serves=lambda model: not is_unsupported(model),
    inventory=("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
    compilers=("nvcc", "cicc", "ptxas"),
    sanitizer=ComputeSanitizer(),
)
