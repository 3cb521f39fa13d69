"""Compiles the launches that were recorded under Triton's interpreter, for a GPU that is not there."""

from ..backends.triton import emulated_gpu, launch_records
from ..harness.blame import ProjectError, error_context, running_code_of
from ..records.measurement import SHARED_BYTES, GpuKernel, Target
from ..records.requests import RecordedLaunch
from ..records.result import Finding, Gap, Reason
from .checking import finding_from_exception


def compile_and_describe(target: Target, records: list[bytes]) -> tuple[list[GpuKernel], list[Gap]]:
    """Compile serialised Triton launches for a GPU architecture such as "sm_90", and return each kernel's resource use.

    Return two lists: the kernels with their registers and shared memory, and a "not compiled" note for each of the
    `records` that cannot be loaded. Raise if a kernel does not compile, or needs too much shared memory.
    """
    kernels, gaps = [], []
    for record in records:
        with running_code_of("kernel"):
            try:
                launch = _restore_launch(record)
            except launch_records.LaunchNotRestorable as error:
                gaps.append(not_compiled_gap("a kernel", f"another process cannot load it ({error})"))
                continue
            kernels.append(launch_records.describe_compiled_kernel(launch, _compile_and_check_fit(launch, target)))
    return kernels, gaps


def find_compile_failures(target: Target, launches: list[RecordedLaunch]) -> tuple[list[Finding], list[Gap]]:
    """Compile recorded Triton launches for a GPU architecture such as "sm_90", and return the failures.

    Return two lists: a finding for each kernel that does not compile or needs too much shared memory, from its first
    such launch, and a "not compiled" note for each launch that could not be tried.
    """
    failures: dict[str, Finding] = {}
    gaps = []
    for launch in launches:
        if launch.kernel in failures:
            continue
        if launch.record is None:
            gaps.append(not_compiled_gap(launch.kernel, "an argument cannot be pickled"))
            continue
        try:
            with error_context(check=launch.check, circumstance=f"when {launch.kernel} is compiled for {target}"):
                gap = _compile_record(launch.kernel, launch.record, target)
        except ProjectError as raised:
            failures[launch.kernel] = finding_from_exception(raised)
        else:
            if gap is not None:
                gaps.append(gap)
    return list(failures.values()), gaps


def not_compiled_gap(kernel: str, why: str) -> Gap:
    """Return a note that the named kernel was not compiled and why, for the report's list of what went unchecked."""
    return Gap(f"{kernel} was not compiled, as {why}", Reason.NOT_COMPILED)


def _compile_record(kernel: str, record: bytes, target: Target) -> Gap | None:
    """Compile one serialised Triton launch for the GPU architecture `target`, and raise if that fails.

    A failure is ignored if an autotuner would just skip that config. If `record` cannot be loaded, return a note that
    the named `kernel` was not compiled, and otherwise None.
    """
    with running_code_of("kernel"):
        try:
            launch = _restore_launch(record)
        except launch_records.LaunchNotRestorable as error:
            return not_compiled_gap(kernel, f"another process cannot load it ({error})")
        with launch_records.ignoring_unusable_config(launch):
            _compile_and_check_fit(launch, target)
    return None


def _restore_launch(record: bytes) -> launch_records.RestoredLaunch:
    """Deserialise a recorded Triton launch, with its kernel and arguments, so that it can be compiled.

    If that fails, try again while pretending that a GPU is present, since importing the kernel's module may need one.
    """
    try:
        return launch_records.restore(record)
    except launch_records.LaunchNotRestorable:
        with emulated_gpu.emulating_gpu():
            return launch_records.restore(record)


def _compile_and_check_fit(launch: launch_records.RestoredLaunch, target: Target) -> object:
    """Compile a Triton launch for a GPU architecture such as "sm_90", and return the compiled kernel.

    Raise ValueError if it needs more shared memory than that GPU has, and its autotuner has no other config to try.
    """
    compiled = launch_records.compile_launch(launch, int(target.removeprefix("sm_")))
    needed, limit = compiled.metadata.shared, SHARED_BYTES[target]
    if needed > limit and not launch.has_other_configs:
        raise ValueError(f"{launch.name} does not fit: it needs {needed:,} bytes of shared memory, of {limit:,}")
    return compiled
