"""Compiles a case's recorded launches for a GPU that is not there."""

from ..backends.triton import recorded, stand_in
from ..harness.blame import Raised, acting, during
from ..records.measurement import SHARED_BYTES, GpuKernel, Target
from ..records.requests import RecordedLaunch
from ..records.result import Finding, Gap, Reason
from .checking import finding_for


def compile_for(target: Target, launches: list[bytes]) -> tuple[list[GpuKernel], list[Gap]]:
    """Compile each launch, and say what it costs. Raises if one does not compile or fit."""
    kernels, gaps = [], []
    for launch in launches:
        with acting("kernel"):
            try:
                restored = _restore(launch)
            except recorded.NotFound as error:
                gaps.append(not_compiled("a kernel", f"another process cannot load it ({error})"))
                continue
            kernels.append(recorded.costs_of(restored, _compile(restored, target)))
    return kernels, gaps


def try_compiling(target: Target, launches: list[RecordedLaunch]) -> tuple[list[Finding], list[Gap]]:
    """Compile each launch, and give a finding for the first of each kernel that does not compile or fit."""
    rejected: dict[str, Finding] = {}
    gaps = []
    for launch in launches:
        if launch.kernel in rejected:
            continue
        if launch.record is None:
            gaps.append(not_compiled(launch.kernel, "an argument cannot be pickled"))
            continue
        try:
            with during(check=launch.check, circumstance=f"when {launch.kernel} is compiled for {target}"):
                gaps += _try(launch.kernel, launch.record, target)
        except Raised as raised:
            rejected[launch.kernel] = finding_for(raised)
    return list(rejected.values()), gaps


def not_compiled(kernel: str, why: str) -> Gap:
    return Gap(f"{kernel} was not compiled, as {why}", Reason.NOT_COMPILED)


def _try(name: str, record: bytes, target: Target) -> list[Gap]:
    with acting("kernel"):
        try:
            restored = _restore(record)
        except recorded.NotFound as error:
            return [not_compiled(name, f"another process cannot load it ({error})")]
        with recorded.as_an_autotuner_would(restored):
            _compile(restored, target)
    return []


def _restore(record: bytes) -> recorded.Launch:
    """Put a launch together again. Its module may be one that cannot be imported without the stand-in for a GPU."""
    try:
        return recorded.restore(record)
    except recorded.NotFound:
        with stand_in.present():
            return recorded.restore(record)


def _compile(launch: recorded.Launch, target: Target) -> object:
    compiled = recorded.compile_launch(launch, int(target.removeprefix("sm_")))
    needed, limit = compiled.metadata.shared, SHARED_BYTES[target]
    if needed > limit and not launch.has_other_configs:
        raise ValueError(f"{launch.name} does not fit: it needs {needed:,} bytes of shared memory, of {limit:,}")
    return compiled
