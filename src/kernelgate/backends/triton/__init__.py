"""Holds all the code that uses Triton's internals. Only `guard` imports Triton; the other modules go through it."""

from ...records.requests import WorkerSpec
from .. import device_kinds

# Names the card that a process without a GPU passes for. The processes that it starts pass for the same.
CARD_VARIABLE = "KERNELGATE_EMULATED_CARD"
# These turn off the caches whose keys lack some of what a kernel is compiled from. `cache_keys` repairs the key of
# the one cache that stays on.
_NO_STALE_KERNELS = {
    # For processes that the project starts, and for a Triton that kernelgate does not know.
    "TRITON_ALWAYS_COMPILE": "1",
    # torch.compile's pool of processes would write binaries under Triton's own keys.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # A cached graph then holds only source, all of which is in its key.
    "TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE": "0",
    # This key names a custom operator, and lacks the code of its backward pass and of some kernels inside it.
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
}


def is_interpreted(spec: WorkerSpec) -> bool:
    """Return whether a worker runs Triton kernels in the interpreter, as opposed to compiling them."""
    return not device_kinds()[spec.device].needs_gpu and spec.purpose != "compiling"


def environment_variables(spec: WorkerSpec) -> dict[str, str]:
    """Return the environment variables that must be set before a worker imports Triton or torch.compile."""
    return {"TRITON_INTERPRET": str(int(is_interpreted(spec))), CARD_VARIABLE: spec.card, **_NO_STALE_KERNELS}
