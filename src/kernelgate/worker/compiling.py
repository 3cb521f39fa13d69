"""Compiles the launches that were recorded under Triton's interpreter, for a GPU that is not there."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..backends.triton import launch_records
from ..backends.triton.guard import config_errors
from ..backends.triton.launch_records import DoesNotFit, LaunchNotRestorable, RestoredLaunch
from ..harness.blame import ProjectError, describe_exception, error_context, exception_signature, running_code_of
from ..records.faults import FaultKind, describe_fault
from ..records.measurement import GpuKernel
from ..records.requests import RecordedLaunch
from ..records.result import Finding, Gap, Reason
from ..records.targets import CARDS, TARGETS_CHECK, Target
from .checking import finding_from_exception


class _NotCompiled(Exception):
    """A limit of kernelgate or of this machine keeps a launch from being judged. The message completes "as ..."."""


def compile_and_describe(target: Target, records: list[bytes]) -> tuple[list[GpuKernel], list[Gap]]:
    """Compile serialised Triton launches for a GPU architecture such as "sm_90", and return each kernel's resource use.

    Return two lists: the kernels with their registers and shared memory, and a "not compiled" note for each of the
    `records` that cannot be loaded. Raise if a kernel does not compile, or needs too much shared memory.
    """
    kernels, gaps = [], []
    for record in records:
        try:
            launch = _restore_launch(record)
        except _NotCompiled as why:
            gaps.append(not_compiled_gap("a kernel", str(why)))
            continue
        with running_code_of("kernel"):
            compiled = launch_records.compile_launch(launch, CARDS[target].arch)
            if not launch.has_other_configs:
                launch_records.require_fit(compiled, CARDS[target])
            kernels.append(launch_records.describe_compiled_kernel(launch, compiled))
    return kernels, gaps


def find_compile_failures(target: Target, launches: list[RecordedLaunch]) -> tuple[list[Finding], list[Gap]]:
    """Compile recorded Triton launches for a GPU architecture such as "sm_90", and return findings and gaps.

    Each kernel that does not compile or fit has a finding, from its first such launch. A launch that could not be tried
    gives a skipped finding if it is of the `targets` check, and otherwise a gap.
    """
    failures: dict[str, Finding] = {}
    skips, gaps = [], []
    for launch in launches:
        if launch.kernel in failures:
            continue
        try:
            if failure := _find_failure(launch, target):
                failures[launch.kernel] = failure
        except _NotCompiled as why:
            gap = not_compiled_gap(launch.kernel, str(why))
            if launch.check == TARGETS_CHECK:
                skips.append(Finding(launch.check, "skipped", gap.what, reason=gap.cause, target=target))
            else:
                gaps.append(gap)
    return [*failures.values(), *skips], gaps


def not_compiled_gap(kernel: str, why: str) -> Gap:
    """Return a note that the named kernel was not compiled and why, for the report's list of what went unchecked."""
    return Gap(f"{kernel} was not compiled, as {why}", Reason.NOT_COMPILED)


def _find_failure(launch: RecordedLaunch, target: Target) -> Finding | None:
    """Compile one recorded launch, and return a finding if it could not be launched on the target."""
    if launch.record is None:
        raise _NotCompiled("an argument cannot be pickled, or its autotune configs cannot be listed")
    restored = [_restore_launch(record) for record in launch.configs or [launch.record]]
    circumstance = f"when {launch.kernel} is compiled for {target}"
    try:
        with error_context(check=launch.check, circumstance=circumstance), running_code_of("kernel"):
            if launch.configs or not (launch.is_one_config or restored[0].has_other_configs):
                _compile_until_one_fits(restored, target, tries_variants=launch.check == TARGETS_CHECK)
            else:  # all the configs of this launch have a record of their own
                _try_config(restored[0], target)
    except ProjectError as raised:
        return _describe_failure(launch, target, raised)
    return None


def _compile_until_one_fits(configs: Sequence[RestoredLaunch], target: Target, tries_variants: bool) -> None:
    """Compile the configs of a launch until one fits the target. If none does, raise the error of the nearest.

    An autotuner is stopped by any error but those of `_try_config`. So `tries_variants` goes on with each config that
    has other constants or names other options than those before it.
    """
    errors = []
    has_fitted = False
    tried = set()
    for config in configs:
        if has_fitted and (not tries_variants or config.variant in tried):
            continue
        tried.add(config.variant)
        if error := _try_config(config, target):
            errors.append(error)
        else:
            has_fitted = True
    if not has_fitted:
        raise min(errors, key=lambda error: error.excess if isinstance(error, DoesNotFit) else float("inf"))


def _try_config(launch: RestoredLaunch, target: Target) -> Exception | None:
    """Compile a launch, and return the error on which an autotuner would pass over its config. Raise any other."""
    passed_over: tuple[type[Exception], ...] = (DoesNotFit, *config_errors())
    try:
        launch_records.require_fit(launch_records.compile_launch(launch, CARDS[target].arch), CARDS[target])
    except passed_over as error:
        return error
    return None


def _describe_failure(launch: RecordedLaunch, target: Target, raised: ProjectError) -> Finding:
    """Return the finding for a launch that does not compile or fit. Raise _NotCompiled if it may not be at fault."""
    error = raised.error
    if isinstance(error, DoesNotFit):
        if launch.may_be_retried:
            raise _NotCompiled(f"its first launch does not fit {target}, and its wrapper may then try another")
        return _describe_misfit(launch, target, error)
    if launch.check != TARGETS_CHECK:
        return finding_from_exception(raised)
    if isinstance(error, OSError | MemoryError | ImportError):
        raise _NotCompiled(f"the compiler raised {describe_exception(error)}")
    if trouble := launch_records.find_compiler_trouble(CARDS[target].arch):
        raise _NotCompiled(f"this Triton compiles nothing for {target} ({describe_exception(trouble)})")
    kind, qualifier = FaultKind.DOES_NOT_COMPILE, f"for {target}"
    return replace(
        finding_from_exception(raised),
        message=describe_fault(kind, qualifier, f"{launch.kernel}: {describe_exception(error)}"),
        kind=kind,
        qualifier=qualifier,
        severity={f"{target}: {exception_signature(error)}": 1.0},
        target=target,
    )


def _describe_misfit(launch: RecordedLaunch, target: Target, error: DoesNotFit) -> Finding:
    """Return the finding for a launch that needs more than the target has, with each of its configs."""
    detail = f"{launch.kernel} needs {error.shortage}"
    if len(launch.configs) > 1:
        detail += f", even with the smallest of its {len(launch.configs)} autotune configs"
    kind, qualifier = FaultKind.DOES_NOT_FIT, f"on {target}"
    severity = {f"{target}: {error.resource}": float(error.needed)}
    message = describe_fault(kind, qualifier, detail)
    return Finding(launch.check, "failed", message, kind=kind, qualifier=qualifier, severity=severity, target=target)


def _restore_launch(record: bytes) -> RestoredLaunch:
    """Deserialise a recorded Triton launch, with its kernel and arguments, or raise _NotCompiled."""
    with error_context(is_importing=True), running_code_of("kernel"):
        try:
            return launch_records.restore(record)
        except LaunchNotRestorable as error:
            why = f"another process cannot load it ({error})"
    raise _NotCompiled(why)
