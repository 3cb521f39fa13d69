"""Carries out requests on one process's device and copy of the project, and lets none see what another left."""

import gc
import os
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from ..backends import kinds, triton
from ..backends.base import open_backend
from ..backends.triton import absent_gpu, forms, guard, interpreter, spreading, stand_in
from ..backends.triton.planting import is_rejection
from ..checks.trial import Trial
from ..harness import settings, torch_internals
from ..harness.blame import BadManifest, Opaque, Raised, Skip, Unmeasurable, context_works, set_synchronizer
from ..harness.importing import Importer
from ..harness.sides import Side
from ..measure.workload import NoGradients
from ..records.requests import Check, Reply, Request, RunTests, WorkerSpec
from ..records.result import CheckVerdict, Reason, Result
from . import parcels
from .checking import finding_from_exception
from .handlers import HandlerOutput, Handlers

_SLOW_COLLECTION_SECONDS = 0.003


@dataclass(frozen=True)
class Outcome:
    """The reply to a request, with the trial and the exception that a debugger would want to see."""

    reply: Reply[Any]
    trial: Trial | None = None
    exception: BaseException | None = None

    def raise_if_wrong(self) -> None:
        """Raise the exception that ended the request, or else an AssertionError if its verdict is failed or error."""
        if self.exception is not None:
            raise self.exception
        if self.reply.result.verdict in ("failed", "error"):
            # In the debugger: trial.inputs, trial.actual, trial.answer.truth, and trial.run() to call the kernel again.
            trial = self.trial  # noqa: F841
            raise AssertionError(self.reply.result.message)


class Worker:
    """Carries out requests, one at a time, for one tree on one device. A process has at most one."""

    def __init__(self, spec: WorkerSpec) -> None:
        """Set this process up for good as `spec` describes: Triton, the device, torch, and the project's imports."""
        _set_up_triton(spec)
        self._backend = open_backend(spec)
        set_synchronizer(self._backend.synchronize)
        _set_up_torch()
        self.environment = self._backend.describe()
        if spec.beside:
            self.environment = replace(self.environment, hardware=f"{self.environment.hardware} beside {spec.beside}")

        self._may_retry_on_emulated_gpu = triton.is_interpreted(spec) and not spec.has_stand_in
        # Never closed. It keeps the contexts alive that hold for the rest of the process.
        self._permanent_contexts = ExitStack()
        if spec.has_stand_in:
            self._permanent_contexts.enter_context(stand_in.present())

        self._side = Side(spec.tree)
        self._side.enter()
        self._importer = Importer(self._side)
        self._importer.install_hook()
        self._handlers = Handlers(self._backend, self._importer, self.environment.hardware)
        gc.freeze()  # keeps later collections from walking all of torch

    def carry_out(self, request: Request[Any]) -> Outcome:
        """Handle a request, turn any exception into a result, restore the process's settings, and return the reply."""
        started = time.perf_counter()
        settings_before = settings.current()
        interpreter.log.unfaithful = None
        interpreter.log.default_precision_dot = interpreter.log.tf32_dot = False
        exception: BaseException | None = None
        fatal_variation = ""
        try:
            output = self._handle_with_emulation_retry(request)
        except Exception as error:
            output, exception = HandlerOutput(self._result_from_exception(request, error)), error
            if isinstance(error, Raised):
                exception, fatal_variation = error.error, error.fatal_variation
        spreading.stop()
        output = self._override_if_untrustworthy(request, output)

        environment = replace(self.environment, versions=self._backend.describe().versions)
        is_usable = context_works() and settings.restore(settings_before)
        if is_usable:
            self._backend.end_case()
        reply = Reply(
            replace(output.result, seconds=round(time.perf_counter() - started, 3)),
            environment,
            self._handlers.recorder.launches if isinstance(request, Check) else output.answer,
            poisoned=output.needs_fresh_process or not is_usable,
            remarks=[*guard.notes(), *forms.notes()],
            gaps=[*output.gaps, *guard.gaps()],
            rules_out=fatal_variation,
        )
        return Outcome(reply, output.trial, None if output.result.verdict == "skipped" else exception)

    def tidy(self) -> None:
        """Free the host and device memory that the last request left. Call this once its outcome has been dropped."""
        if self._handlers.has_cached_case:
            return
        started = time.perf_counter()
        gc.collect()
        if time.perf_counter() - started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()  # a large package was imported, and every later collection would walk it
        if context_works():
            self._backend.release_memory()

    def _handle_with_emulation_retry(self, request: Request[Any]) -> HandlerOutput:
        """Handle a request. If the project's code refuses to run without a GPU, handle it again on the emulated GPU."""
        try:
            try:
                return self._handlers.handle(request)
            except (Raised, Skip) as stop:
                cause = stop.error if isinstance(stop, Raised) else stop.__cause__
                if not (self._may_retry_on_emulated_gpu and cause and absent_gpu.may_want_a_gpu(cause)):
                    raise
            with stand_in.present():
                return self._handlers.handle(request)
        finally:
            parcels.delete_files(request)

    def _override_if_untrustworthy(self, request: Request[Any], output: HandlerOutput) -> HandlerOutput:
        """Return `output`, unless it cannot be trusted.

        Return an error instead if another side's code was loaded, and a skip if the interpreter was unfaithful.
        """
        if message := self._side.find_wrong_code():
            return HandlerOutput(self._make_result(request, "error", message, Reason.WRONG_CODE))
        # In a run of tests, only the test that the interpreter could not run faithfully is skipped.
        if interpreter.log.unfaithful and not isinstance(request, RunTests):
            return HandlerOutput(self._make_result(request, "skipped", interpreter.log.unfaithful, Reason.NEEDS_GPU))
        return output

    def _result_from_exception(self, request: Request[Any], error: Exception) -> Result:
        """Return the result, with its verdict and reason, that reports the exception which is being handled."""
        match error:
            case Skip():
                return self._make_result(request, "skipped", str(error), error.reason)
            case BadManifest():
                return self._make_result(request, "error", str(error), Reason.BAD_MANIFEST)
            case Unmeasurable():
                message = f"kernelgate could not measure it: {error}"
                return self._make_result(request, "error", message, Reason.MACHINERY_FAILED)
            case Opaque():
                return self._make_result(request, "error", str(error))
            case Raised(error=NoGradients()):
                message = f"there is no {request.case.mode} pass to time: no output needs a gradient"
                return self._make_result(request, "error", message, Reason.NO_GRADIENTS)
            case Raised():
                return self._result_from_project_error(request, error)
            case torch.OutOfMemoryError():
                message = f"kernelgate ran out of memory: {error}"
                return self._make_result(request, "error", message, Reason.OUT_OF_MEMORY)
        message = f"kernelgate itself failed:\n{traceback.format_exc()}"
        return self._make_result(request, "error", message, Reason.MACHINERY_FAILED)

    def _result_from_project_error(self, request: Request[Any], raised: Raised) -> Result:
        """Return the result for an exception from the project's code, which is a failure if the kernel is at fault."""
        finding = finding_from_exception(raised)
        reason = _classify_project_error(request, raised)
        # A missing package is normally an error, but nobody can have forgotten to install the project's own module.
        if reason == Reason.CANNOT_LOAD and raised.party == "kernel" and self._is_own_module_missing(raised.error):
            finding = replace(finding, verdict="failed")
        result = self._make_result(request, finding.verdict, finding.message, reason)
        if isinstance(request, Check) or finding.verdict == "failed":
            return replace(result, findings=[finding])
        return result

    def _is_own_module_missing(self, error: BaseException) -> bool:
        """Return whether an exception says that a module in one of the project's own packages was not found."""
        return isinstance(error, ModuleNotFoundError) and self._importer.is_own((error.name or "").partition(".")[0])

    def _make_result(
        self, request: Request[Any], verdict: CheckVerdict, message: str, reason: Reason | None = None
    ) -> Result:
        """Return a result for the request's case on this worker's hardware."""
        return Result.of(request.case, self.environment.hardware, verdict, message, reason=reason)


def _set_up_triton(spec: WorkerSpec) -> None:
    """Make Triton interpret or compile as `spec` asks, and let code that queries a GPU run on a device without one."""
    os.environ.update(triton.variables(spec))
    if triton.is_interpreted(spec):
        interpreter.install()
    if not kinds()[spec.device].needs_gpu:
        absent_gpu.answer_questions()
    if not triton.is_interpreted(spec):
        spreading.install(1 if spec.sanitize else spec.cores, spec.store)


def _set_up_torch() -> None:
    """Keep torch to one thread, and import the parts of it that would otherwise load during a case."""
    torch.set_num_threads(1)
    # Handing a backward pass to another thread can take longer than its kernels, and never the same time twice.
    torch.autograd.set_multithreading_enabled(False)
    # Dispatch modes import it on first use. It takes seconds, which should not count against a case's time limit.
    torch_internals.import_dynamo()


def _classify_project_error(request: Request[Any], raised: Raised) -> Reason | None:
    """Return the reason code for an exception from the project's code, or None if it is an ordinary one."""
    if raised.out_of_memory:
        return Reason.OUT_OF_MEMORY
    if raised.is_timeout and not raised.during.is_importing:
        return Reason.TIMED_OUT
    if raised.during.is_importing or isinstance(raised.error, ImportError | OSError):
        return Reason.CANNOT_LOAD
    if getattr(request, "mutation", None) and is_rejection(raised.error):
        return Reason.INVALID_MUTANT
    if raised.is_from_a_library:
        return Reason.RAISED_OUTSIDE
    return None
