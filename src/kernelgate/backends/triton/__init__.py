"""All that reaches inside Triton. Every module here asks `guard` before it does."""

from ...records.requests import WorkerSpec
from .. import kinds


def is_interpreted(spec: WorkerSpec) -> bool:
    return not kinds()[spec.device].needs_gpu and spec.purpose != "compiling"


def variables(spec: WorkerSpec) -> dict[str, str]:
    """Give what must be set before such a worker imports Triton."""
    return {"TRITON_INTERPRET": str(int(is_interpreted(spec)))}
