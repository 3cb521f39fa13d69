"""Asks `nvidia-smi` how much of a GPU is free, which takes no CUDA context, and needs no package on the node."""

import subprocess

from ...errors import InfrastructureError

_QUERY = ("nvidia-smi", "--query-gpu=memory.free,compute_mode", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 30


def measure_free_bytes(gpu_id: str) -> int | None:
    """Return the free memory of the GPU with this index or UUID, or None if the driver does not tell, as for MIG.

    Raise InfrastructureError if the GPU's compute mode keeps several processes from using it.
    """
    try:
        answer = subprocess.run([*_QUERY, f"--id={gpu_id}"], capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    mebibytes, _, mode = answer.stdout.strip().partition(", ")
    if mode.startswith(("Exclusive", "Prohibited")):
        raise InfrastructureError(
            f"GPU {gpu_id} is in the compute mode {mode}, and kernelgate runs several processes on a card. Have it set "
            f"with `nvidia-smi -i {gpu_id} -c DEFAULT`. With --workers 0, `correctness` and `perf --no-peers` need one"
        )
    return int(mebibytes) << 20 if mebibytes.isdigit() else None
