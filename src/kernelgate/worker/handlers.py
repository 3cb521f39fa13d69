"""Defines a handler for each kind of request. What a handler raises, the worker turns into a result."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, singledispatchmethod
from typing import Any

import torch

from ..adoption.worker import outcomes, pytest_runs, rehearsal, scripts
from ..adoption.worker.subject import AdoptedSubject, open_subject
from ..adoption.worker.usage import UsageLog
from ..backends.base import Backend
from ..backends.triton.mutants import applying_mutation
from ..checks.trial import Trial
from ..harness import settings
from ..harness.blame import ProjectError, Skip, Unmeasurable, is_device_working, running_code_of
from ..harness.footprint import FootprintTracer
from ..harness.importing import Importer
from ..harness.inputs import Inputs
from ..harness.subject import Subject, seed_all
from ..measure.ceilings import measure_ceilings
from ..measure.digests import fingerprint_inputs
from ..measure.recording import Recorder
from ..records import requests
from ..records.requests import Request
from ..records.result import Gap, Reason, Result
from ..verify.worker.loading import make_importable
from ..verify.worker.reviewing import find_weakness
from ..verify.worker.subject import CandidateSubject, open_candidate
from . import checking, compiling, covering, footprints, growing, launching, mutating, parcels, timing, verifying


@dataclass(frozen=True)
class HandlerOutput:
    """What a handler gives the worker: the case's result, and the answer that this kind of request asks for."""

    result: Result
    answer: Any = None
    trial: Trial | None = None
    gaps: Sequence[Gap] = ()
    # Whether this process must not be given another request.
    needs_fresh_process: bool = False


@dataclass(frozen=True)
class _CachedCase:
    """A perf case that is kept between two turns of a gate, since setting it up takes longer than timing it."""

    request: requests.Measure
    timed_case: timing.TimedCase
    # The settings that setting it up has changed.
    settings: settings.Settings


class Handlers:
    """Passes each request to the method for its type, and records the launches and lines that it runs."""

    def __init__(self, backend: Backend, importer: Importer, hardware: str, node_folder: str) -> None:
        self._backend = backend
        self._importer = importer
        self._hardware = hardware
        self._node_folder = node_folder
        self._cached_case: _CachedCase | None = None
        # That of the current or the last request.
        self.recorder = Recorder(importer, None, records_launches=False)

    @property
    def has_cached_case(self) -> bool:
        """Return whether a benchmark case is being kept set up in memory, because it is about to be timed again."""
        return self._cached_case is not None

    def handle(self, request: Request[Any]) -> HandlerOutput:
        """Carry out a request to the worker with the handler for its type, and return that handler's output.

        If the request names a mutation, a deliberate bug for testing the checks, the kernel runs with it. The result is
        annotated with the kernels that were launched, and with those lines of the diff that ran.
        """
        records_every_line = _runs_adopted_code(request)
        self.recorder = Recorder(
            self._importer,
            changed_lines=getattr(request, "lines", None),
            records_launches=getattr(request, "records_launches", False),
            records_every_line=records_every_line,
        )
        if self._cached_case and request != self._cached_case.request:
            self._drop_cached_case()
        if request.case.submission:  # compiling a recorded launch imports its kernel too
            make_importable(request.case.submission)
        mutation = getattr(request, "mutation", None)
        if mutation:
            self._open_subject(request)  # so that the operator is imported in the usual way
        with applying_mutation(mutation), self.recorder.recording():
            output = self._dispatch(request)
            has_one_call = not (request.case.test_file or records_every_line)
            if has_one_call and self.recorder.may_miss_launches and is_device_working():
                self._call_eagerly(request)
        return dataclasses.replace(output, result=self.recorder.annotate(output.result))

    def _drop_cached_case(self) -> None:
        """Forget the benchmark case that was kept set up for being timed again, and free its memory."""
        self._cached_case = None
        gc.collect()
        self._backend.release_memory()

    def _call_eagerly(self, request: Request[Any]) -> None:
        """Call the case's kernel once more without torch.compile, only so that the recorder sees its launches."""
        with suppress(ProjectError, Skip), torch.compiler.set_stance("force_eager"):
            timing.digest_outputs(self._open_subject(request, is_timed=True))

    @singledispatchmethod
    def _dispatch(self, request: Request[Any]) -> HandlerOutput:
        """Call the handler that is registered for the request's type, and raise TypeError if there is none."""
        raise TypeError(f"there is no handler for {type(request).__name__}")

    @_dispatch.register
    def _run_checks(self, request: requests.Check) -> HandlerOutput:
        """Run the requested correctness checks on a case."""
        subject, inputs = self._open_subject_with_sent_inputs(request)
        if isinstance(subject, CandidateSubject):
            result, trial = verifying.check_candidate(subject, self._hardware, request)
        else:
            result, trial = checking.check_case(subject, inputs, self._hardware, request)
        has_broken_a_graph = bool(self._backend.graphs and self._backend.graphs.has_broken)
        return HandlerOutput(result, trial=trial, needs_fresh_process=has_broken_a_graph)

    @_dispatch.register
    def _make_launches(self, request: requests.MakeLaunches) -> HandlerOutput:
        """Call a case's kernel, so that its launches for this worker's card are recorded."""
        with launching.skipping_limits_of_emulation():
            launching.make_launches(self._open_subject(request).without_reference(), self.recorder, request.seconds)
        return self._passed(request, None)

    @_dispatch.register
    def _find_safe_sizes(self, request: requests.FindSafeSizes) -> HandlerOutput:
        """Find up to which size a case's offsets and grids are safe."""
        return self._passed(request, growing.find_safe_sizes(self._open_subject(request, is_timed=True)))

    @_dispatch.register
    def _find_weakness(self, request: requests.FindWeakness) -> HandlerOutput:
        """Say why a wrong candidate could pass one of a problem's cases."""
        return self._passed(request, find_weakness(self._open_subject(request)))

    @_dispatch.register
    def _share_answers(self, request: requests.ShareAnswers) -> HandlerOutput:
        """Store what the reference gives for one of a problem's cases, for the processes of its candidates."""
        subject = self._open_subject(request)
        assert isinstance(subject, CandidateSubject)
        verifying.share_answers(subject, self._hardware, request.checks)
        return self._passed(request, None)

    @_dispatch.register
    def _compile_ahead(self, request: requests.CompileAhead) -> HandlerOutput:
        """Run one check and discard its findings, so that the kernels which it launches are in Triton's cache."""
        checking.compile_ahead(self._open_subject(request), request.check)
        return self._passed(request, None)

    @_dispatch.register
    def _trace_footprint(self, request: requests.TraceFootprint) -> HandlerOutput:
        """Find the functions and files of the project that a case or a test file uses."""
        if request.case.test_file:
            footprint = footprints.trace_test_file(request.case.test_file, self._footprint_tracer)
            return self._passed(request, footprint, needs_fresh_process=not request.case.is_adopted_file)
        return self._passed(request, footprints.trace_case(request, self._backend, self._footprint_tracer))

    @_dispatch.register
    def _measure_coverage(self, request: requests.MeasureCoverage) -> HandlerOutput:
        """Call the kernel once, and find the lines, branches and masks that the call reaches."""
        return self._passed(request, covering.measure_coverage(request, self._open_subject(request), self._importer))

    @_dispatch.register
    def _collect_tests(self, request: requests.CollectTests) -> HandlerOutput:
        """List the tests that pytest would run with the request's arguments."""
        with running_code_of("input maker"):
            return self._passed(request, pytest_runs.collect_tests(self._importer, request.arguments, request.folder))

    @_dispatch.register
    def _run_tests(self, request: requests.RunTests) -> HandlerOutput:
        """Run tests of one of the project's test files, with their own assertions."""
        self._backend.begin_case()
        ran = outcomes.run_tests(request, self._importer, self.recorder, self._usage_log, self._make_reseeder(request))
        ran_out_of_memory = any(outcome.finding.reason == Reason.OUT_OF_MEMORY for outcome in ran.outcomes)
        # A file that is not adopted runs whole, in a process that no other file has used.
        return self._passed(request, ran, needs_fresh_process=ran_out_of_memory or not request.case.is_adopted_file)

    @_dispatch.register
    def _run_script(self, request: requests.RunScript) -> HandlerOutput:
        """Run one of the project's scripts, and return a record of its calls to the operators under test."""
        self._backend.begin_case()
        ran = scripts.record_script_calls(
            request, self._importer, self.recorder, self._usage_log, self._make_reseeder(request)
        )
        return self._passed(request, ran, needs_fresh_process=True)  # the script may have patched anything

    @_dispatch.register
    def _rehearse(self, request: requests.Rehearse) -> HandlerOutput:
        """Replay a kernel call from one of the project's tests, to learn whether it can be checked outside the test."""
        subject = self._open_subject(request)
        assert isinstance(subject, AdoptedSubject)
        return self._passed(request, rehearsal.rehearse(subject))

    @_dispatch.register
    def _list_mutations(self, request: requests.ListMutations) -> HandlerOutput:
        """List the small bugs that mutation testing can insert into the Triton functions that a test case launches."""
        return self._passed(request, mutating.list_mutations(self._open_subject(request), self._importer))

    @_dispatch.register
    def _identify_launched_code(self, request: requests.IdentifyCompiledCode) -> HandlerOutput:
        """Call a case's kernel, and return hashes of the compiled code it launches, or launch records to compile later.

        Mutation testing compares them to learn whether an inserted bug changes the compiled code at all.
        """
        return self._passed(request, mutating.identify_launched_code(self._open_subject(request)))

    @_dispatch.register
    def _fingerprint_inputs(self, request: requests.DigestInputs) -> HandlerOutput:
        """Make a case's inputs, and return a digest of each."""
        return self._passed(request, fingerprint_inputs(self._open_subject(request)))

    @_dispatch.register
    def _digest_outputs(self, request: requests.DigestOutputs) -> HandlerOutput:
        """Call the kernel, and return a digest of its outputs and gradients."""
        return self._passed(request, timing.digest_outputs(self._open_subject(request)))

    @_dispatch.register
    def _pack_inputs(self, request: requests.MakeInputs) -> HandlerOutput:
        """Make a test case's inputs, and save them in a temporary file for the worker that runs another revision."""
        return self._passed(request, parcels.pack_inputs(self._open_subject(request)))

    @_dispatch.register
    def _pack_results(self, request: requests.CaptureResults) -> HandlerOutput:
        """Call the kernel, and save its inputs and results in a file, for another revision's worker to check."""
        return self._passed(request, parcels.pack_results(*self._open_subject_with_sent_inputs(request)))

    @_dispatch.register
    def _judge_sent_results(self, request: requests.JudgeResults) -> HandlerOutput:
        """Compare the outputs that another revision's kernel saved in a file with this revision's reference function.

        Return a result with the verdict and the findings.
        """
        with parcels.open_file(request.observed) as file:
            findings = parcels.judge_results(self._open_subject(request), file, request.observed.renamed)
        verdict, message = checking.summarize_findings(findings, [])
        return HandlerOutput(Result.of(request.case, self._hardware, verdict, message, findings=findings))

    @_dispatch.register
    def _digest_timed_call(self, request: requests.DigestTimedCall) -> HandlerOutput:
        """Call the kernel as it will be timed, and return digests of its outputs and of its work on the device."""
        subject = self._open_subject(request, is_timed=True)
        return self._passed(request, timing.digest_timed_call(subject, request.tuned))

    @_dispatch.register
    def _warm_up(self, request: requests.WarmUp) -> HandlerOutput:
        """Call the kernel, or the rival implementation that the request names, to compile it before it is timed."""
        return self._passed(request, timing.warm_up(self._open_subject(request, request.peer, is_timed=True)))

    @_dispatch.register
    def _measure(self, request: requests.Measure) -> HandlerOutput:
        """Benchmark the kernel, or the rival implementation that the request names, and return the measurement.

        When two revisions are timed alternately, the case is kept set up for its next timing if there is enough memory.
        """
        settings_before = settings.current()
        timed_case = self._reuse_or_set_up_timed_case(request)
        measurement = timed_case.measure(brief=request.is_turn or request.peer is not None)
        answer = requests.TimingDetails(self._backend.conditions(), timed_case.launches)
        if request.is_turn and self._backend.has_room_to_share():
            self._cached_case = _CachedCase(request, timed_case, settings.changes_since(settings_before))
        card = self._backend.describe().card
        result = Result.of(request.case, self._hardware, "new", measurement=measurement, card=card)
        return HandlerOutput(result, answer, gaps=[*timed_case.gaps, *self._backend.gaps(answer.conditions)])

    @_dispatch.register
    def _measure_host_costs(self, request: requests.MeasureHostCosts) -> HandlerOutput:
        """Measure a kernel call's CPU-side time, peak memory and synchronisations, which a shared GPU allows."""
        subject = self._open_subject(request, is_timed=True)
        return self._passed(request, timing.measure_host_costs(subject, request.tuned))

    @_dispatch.register
    def _list_launches(self, request: requests.ListLaunches) -> HandlerOutput:
        """Describe the Triton kernels that one call of a case launches."""
        return self._passed(request, timing.list_launches(self._open_subject(request, is_timed=True)))

    @_dispatch.register
    def _compile_and_describe(self, request: requests.Compile) -> HandlerOutput:
        """Compile recorded launches for a GPU that is not there, and describe each kernel's registers and memory."""
        kernels, gaps = compiling.compile_and_describe(request.target, request.launches)
        return self._passed(request, kernels, gaps)

    @_dispatch.register
    def _find_compile_failures(self, request: requests.TryCompiling) -> HandlerOutput:
        """Compile recorded launches for a GPU that is not there, and return a finding for each kernel that fails."""
        findings, gaps = compiling.find_compile_failures(request.target, request.launches)
        return self._passed(request, findings, gaps)

    @_dispatch.register
    def _measure_ceilings(self, request: requests.MeasureCeilings) -> HandlerOutput:
        """Measure the device's peak bandwidth and arithmetic throughput."""
        if not self._backend.timer:
            raise Unmeasurable("this device has no clock of its own")
        return self._passed(request, measure_ceilings(self._backend.timer, self._backend.device))

    @cached_property
    def _footprint_tracer(self) -> FootprintTracer:
        """Return this process's one tracer of which functions and files of the project a test case depends on.

        It is made on first use, since its audit hook cannot be removed.
        """
        tracer = FootprintTracer(self._importer)
        tracer.install_audit_hook()
        return tracer

    @cached_property
    def _usage_log(self) -> UsageLog:
        """Return the process's log of the files that tests and scripts use, which is made on first use."""
        return UsageLog(self._importer)

    def _reuse_or_set_up_timed_case(self, request: requests.Measure) -> timing.TimedCase:
        """Return the request's benchmark case, warmed up and ready to time.

        If it was kept from the last request, take it out of the cache and apply again the process-wide settings that
        its set-up changed. Otherwise set it up anew.
        """
        cached, self._cached_case = self._cached_case, None
        if cached:
            settings.apply(cached.settings)
            return cached.timed_case
        subject = self._open_subject(request, request.peer, is_timed=True)
        return timing.TimedCase.set_up(subject, request.tuned, checks_outputs=not request.peer)

    def _make_reseeder(self, request: Request[Any]) -> Callable[[], None]:
        """Return a function that seeds every random number generator with the request's seed."""
        return partial(seed_all, self._backend, request.seed)

    def _open_subject(self, request: Request[Any], peer: str | None = None, is_timed: bool = False) -> Subject:
        """Import the kernel of the request's test case, and return a Subject, which can make inputs and call it.

        `peer` names a rival implementation to import in the kernel's place. `is_timed` says that the case will be
        benchmarked.
        """
        if request.case.submission:
            return open_candidate(request.case, self._backend, request.seed, peer, is_timed, self._node_folder)
        return open_subject(request.case, self._backend, request.seed, self._importer, peer, is_timed)

    def _open_subject_with_sent_inputs(
        self, request: requests.Check | requests.CaptureResults
    ) -> tuple[Subject, Inputs | None]:
        """Return the request's test case with its kernel imported, and the inputs from the file that the request names.

        Another revision's worker saved those, so that both run on the same values. Without such a file, they are None.
        """
        if not request.inputs:
            return self._open_subject(request), None
        with parcels.open_file(request.inputs) as file:
            subject = self._open_subject(request)
            return subject, parcels.unpack_inputs(subject, file, request.inputs.renamed)

    def _passed(
        self, request: Request[Any], answer: object, gaps: Sequence[Gap] = (), needs_fresh_process: bool = False
    ) -> HandlerOutput:
        """Return a handler's output for a request that succeeded: a "passed" result, with `answer` as its payload.

        `gaps` are notes on what could not be checked. `needs_fresh_process` asks that this worker get no more requests.
        """
        result = Result.of(request.case, self._hardware, "passed")
        return HandlerOutput(result, answer, gaps=gaps, needs_fresh_process=needs_fresh_process)


def _runs_adopted_code(request: Request[Any]) -> bool:
    """Return whether a request runs a project's script, or a test file whose kernel calls are reused as test cases."""
    if isinstance(request, requests.RunTests):
        return request.case.is_adopted_file
    return isinstance(request, requests.RunScript)
