"""One process's device and copy of the project. It carries out requests, and lets none see what another left."""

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
from ..harness import settings
from ..harness.blame import BadManifest, Opaque, Raised, Skip, Unmeasurable, context_works, wait_with
from ..harness.importing import Importer
from ..harness.sides import Side
from ..measure.workload import NoGradients
from ..records.requests import Check, Reply, Request, RunTests, WorkerSpec
from ..records.result import CheckVerdict, Reason, Result
from . import parcels
from .checking import finding_for
from .handlers import Done, Handlers

_SLOW_COLLECTION_SECONDS = 0.003


@dataclass(frozen=True)
class Outcome:
    """The reply, and what a debugger would want to see."""

    reply: Reply[Any]
    trial: Trial | None = None
    exception: BaseException | None = None

    def raise_if_wrong(self) -> None:
        if self.exception is not None:
            raise self.exception
        if self.reply.result.verdict in ("failed", "error"):
            # In the debugger: trial.inputs, trial.actual, trial.answer.truth, and trial.run() to call the kernel again.
            trial = self.trial  # noqa: F841
            raise AssertionError(self.reply.result.message)


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        os.environ.update(triton.variables(spec))
        if triton.is_interpreted(spec):
            interpreter.install()
        if not kinds()[spec.device].needs_gpu:
            absent_gpu.answer_questions()
        if not triton.is_interpreted(spec):
            spreading.install(1 if spec.sanitize else spec.cores, spec.store)
        self._backend = open_backend(spec)
        wait_with(self._backend.synchronize)
        torch.set_num_threads(1)
        # Handing a backward pass to another thread can take longer than its kernels, and never the same time twice.
        torch.autograd.set_multithreading_enabled(False)
        # Dispatch modes import it on first use. It takes seconds, which should not count against a case's time limit.
        __import__("torch._dynamo")
        self.environment = self._backend.describe()
        if spec.beside:
            self.environment = replace(self.environment, hardware=f"{self.environment.hardware} beside {spec.beside}")
        self._may_stand_in = triton.is_interpreted(spec) and not spec.has_stand_in
        self._for_life = ExitStack()
        if spec.has_stand_in:
            self._for_life.enter_context(stand_in.present())
        self._side = Side(spec.tree)
        self._side.enter()
        self._importer = Importer(self._side)
        self._importer.install_hook()
        self._handlers = Handlers(self._backend, self._importer, self.environment.hardware)
        gc.freeze()  # keeps later collections from walking all of torch

    def carry_out(self, request: Request[Any]) -> Outcome:
        started, before = time.perf_counter(), settings.current()
        interpreter.log.unfaithful = None
        interpreter.log.default_precision_dot = interpreter.log.tf32_dot = False
        exception, rules_out = None, ""
        try:
            done = self._handle(request)
        except Exception as error:
            done, exception = Done(self._explain(request, error)), error.error if isinstance(error, Raised) else error
            rules_out = error.rules_out if isinstance(error, Raised) else ""
        spreading.stop()
        if (reason := interpreter.log.unfaithful) and not isinstance(request, RunTests):  # there, one test is skipped
            done = Done(self._result(request, "skipped", reason, Reason.NEEDS_GPU))
        if violation := self._side.find_wrong_code():
            done = Done(self._result(request, "error", violation, Reason.WRONG_CODE))
        environment = replace(self.environment, versions=self._backend.describe().versions)
        is_usable = context_works() and settings.restore(before)
        if is_usable:
            self._backend.end_case()
        reply = Reply(
            replace(done.result, seconds=round(time.perf_counter() - started, 3)),
            environment,
            self._handlers.recorder.launches if isinstance(request, Check) else done.answer,
            poisoned=done.spends_the_process or not is_usable,
            remarks=[*guard.notes(), *forms.notes()],
            gaps=[*done.gaps, *guard.gaps()],
            rules_out=rules_out,
        )
        return Outcome(reply, done.trial, None if done.result.verdict == "skipped" else exception)

    def tidy(self) -> None:
        """Free what the last request left. Call it once its outcome is dropped."""
        if self._handlers.keeps_a_case:
            return
        started = time.perf_counter()
        gc.collect()
        if time.perf_counter() - started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()  # a large package was imported, and every later collection would walk it
        if context_works():
            self._backend.release_memory()

    def _handle(self, request: Request[Any]) -> Done:
        """Carry a request out. If its code refuses to run without a GPU, do so again with the stand-in."""
        try:
            try:
                return self._handlers.handle(request)
            except (Raised, Skip) as stop:
                cause = stop.error if isinstance(stop, Raised) else stop.__cause__
                if not (self._may_stand_in and cause and absent_gpu.may_want_a_gpu(cause)):
                    raise
            with stand_in.present():
                return self._handlers.handle(request)
        finally:
            parcels.discard(request)

    def _explain(self, request: Request[Any], error: Exception) -> Result:
        match error:
            case Skip():
                return self._result(request, "skipped", str(error), error.reason)
            case BadManifest():
                return self._result(request, "error", str(error), Reason.BAD_MANIFEST)
            case Unmeasurable():
                return self._result(
                    request, "error", f"kernelgate could not measure it: {error}", Reason.MACHINERY_FAILED
                )
            case Opaque():
                return self._result(request, "error", str(error))
            case Raised(error=NoGradients()):
                message = f"there is no {request.case.mode} pass to time: no output needs a gradient"
                return self._result(request, "error", message, Reason.NO_GRADIENTS)
            case Raised():
                return self._blame(request, error)
            case torch.OutOfMemoryError():
                return self._result(request, "error", f"kernelgate ran out of memory: {error}", Reason.OUT_OF_MEMORY)
        message = f"kernelgate itself failed:\n{traceback.format_exc()}"
        return self._result(request, "error", message, Reason.MACHINERY_FAILED)

    def _blame(self, request: Request[Any], raised: Raised) -> Result:
        finding, error, reason = finding_for(raised), raised.error, None
        if raised.out_of_memory:
            reason = Reason.OUT_OF_MEMORY
        elif raised.timed_out and not raised.during.is_importing:
            reason = Reason.TIMED_OUT
        elif raised.during.is_importing or isinstance(error, ImportError | OSError):
            reason = Reason.CANNOT_LOAD
            missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
            if raised.party == "kernel" and self._importer.is_own(missing):  # nobody forgot to install that
                finding = replace(finding, verdict="failed")
        elif getattr(request, "mutation", None) and is_rejection(error):
            reason = Reason.INVALID_MUTANT
        elif raised.is_from_a_library:
            reason = Reason.RAISED_OUTSIDE
        result = self._result(request, finding.verdict, finding.message, reason)
        return (
            replace(result, findings=[finding]) if isinstance(request, Check) or finding.verdict == "failed" else result
        )

    def _result(
        self, request: Request[Any], verdict: CheckVerdict, message: str, reason: Reason | None = None
    ) -> Result:
        return Result.of(request.case, self.environment.hardware, verdict, message, reason=reason)
