"""Compiles a case's recorded launches for a GPU that is not there."""

from ..backends.triton import recorded
from ..harness.blame import acting
from ..records.measurement import SHARED_BYTES, GpuKernel, Target


def compile_for(target: Target, launches: list[bytes]) -> tuple[list[GpuKernel], list[str]]:
    """Compile each launch, with a remark on any that cannot be tried. Raises if one does not compile or fit."""
    kernels, remarks = [], []
    for launch in launches:
        with acting("kernel"):
            try:
                kernel, has_other_configs = recorded.compile_launch(launch, int(target.removeprefix("sm_")))
            except recorded.NotFound as error:
                remarks.append(f"A kernel has no compiled cost, as it cannot be imported by its name ({error}).")
                continue
            needed, limit = kernel.shared_bytes or 0, SHARED_BYTES[target]
            if needed > limit and not has_other_configs:
                raise ValueError(
                    f"{kernel.name} does not fit: it needs {needed:,} bytes of shared memory, of {limit:,}"
                )
        kernels.append(kernel)
    return kernels, remarks
