"""A handler for each kind of request. What a handler raises, the worker turns into a result."""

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
from ..backends.triton.planting import planted
from ..checks.trial import Trial
from ..harness import settings
from ..harness.blame import Raised, Skip, Unmeasurable, acting, context_works
from ..harness.footprint import FootprintTracer
from ..harness.importing import Importer
from ..harness.inputs import Inputs
from ..harness.subject import Subject, seed_all
from ..measure.ceilings import ceilings
from ..measure.digests import fingerprint
from ..measure.recording import Recorder
from ..records import requests
from ..records.requests import Request
from ..records.result import Gap, Reason, Result
from . import checking, costing, covering, footprints, mutating, parcels, timing


@dataclass(frozen=True)
class Done:
    result: Result
    answer: Any = None
    trial: Trial | None = None
    gaps: Sequence[Gap] = ()
    spends_the_process: bool = False


@dataclass(frozen=True)
class _Kept:
    """A case between two turns of a gate, since setting it up takes longer than timing it."""

    request: requests.Measure
    timed: timing.TimedCase
    settings: settings.Settings


class Handlers:
    def __init__(self, backend: Backend, importer: Importer, hardware: str) -> None:
        self._backend, self._importer, self._hardware = backend, importer, hardware
        self._kept: _Kept | None = None
        # Of the last request.
        self.recorder = Recorder(importer, None, records_launches=False)

    @property
    def keeps_a_case(self) -> bool:
        return self._kept is not None

    def handle(self, request: Request[Any]) -> Done:
        lines, records_launches = getattr(request, "lines", None), getattr(request, "records_launches", False)
        notes_every_line = isinstance(request, requests.RunScript) or (
            isinstance(request, requests.RunTests) and request.case.is_adopted_file
        )
        self.recorder = Recorder(self._importer, lines, records_launches, notes_every_line)
        if self._kept and request != self._kept.request:
            self._kept = None
            gc.collect()
            self._backend.release_memory()
        if mutation := getattr(request, "mutation", None):
            self._subject(request)  # so that the operator is imported in the usual way
        with planted(mutation), self.recorder.recording():
            done = self._handle(request)
            if self.recorder.may_miss_launches and not (request.case.test_file or notes_every_line) and context_works():
                self._call_eagerly(request)
        return dataclasses.replace(done, result=self.recorder.noted_in(done.result))

    def _call_eagerly(self, request: Request[Any]) -> None:
        """Make the case's call without torch.compile, only so that the recorder sees it."""
        with suppress(Raised, Skip), torch.compiler.set_stance("force_eager"):
            timing.digest_outputs(self._subject(request, is_timed=True))

    @singledispatchmethod
    def _handle(self, request: Request[Any]) -> Done:
        raise TypeError(f"there is no handler for {type(request).__name__}")

    @_handle.register
    def _check(self, request: requests.Check) -> Done:
        result, trial = checking.check(*self._subject_and_given_inputs(request), self._hardware, request)
        return Done(
            result, trial=trial, spends_the_process=bool(self._backend.graphs and self._backend.graphs.has_broken)
        )

    @_handle.register
    def _compile_ahead(self, request: requests.CompileAhead) -> Done:
        checking.compile_ahead(self._subject(request), request.check)
        return self._answer(request, None)

    @_handle.register
    def _trace(self, request: requests.Trace) -> Done:
        if request.case.test_file:
            footprint = footprints.footprint_of_tests(request.case.test_file, self._tracer)
            return dataclasses.replace(self._answer(request, footprint), spends_the_process=True)
        return self._answer(request, footprints.footprint(request, self._backend, self._tracer))

    @_handle.register
    def _cover(self, request: requests.Cover) -> Done:
        return self._answer(request, covering.cover(request, self._subject(request), self._importer))

    @_handle.register
    def _collect(self, request: requests.Collect) -> Done:
        with acting("input maker"):
            return self._answer(request, pytest_runs.collect(self._importer, request.arguments, request.folder))

    @_handle.register
    def _run_tests(self, request: requests.RunTests) -> Done:
        self._backend.begin_case()
        ran = outcomes.run_tests(request, self._importer, self.recorder, self._usage, self._reseeding(request))
        # A file that is not adopted runs whole, in a process that no other file has used.
        has_no_memory = any(outcome.finding.reason == Reason.OUT_OF_MEMORY for outcome in ran.outcomes)
        return dataclasses.replace(
            self._answer(request, ran), spends_the_process=has_no_memory or not request.case.is_adopted_file
        )

    @_handle.register
    def _run_script(self, request: requests.RunScript) -> Done:
        self._backend.begin_case()
        ran = scripts.list_calls(request, self._importer, self.recorder, self._usage, self._reseeding(request))
        return dataclasses.replace(self._answer(request, ran), spends_the_process=True)  # it may have patched anything

    @_handle.register
    def _rehearse(self, request: requests.Rehearse) -> Done:
        subject = self._subject(request)
        assert isinstance(subject, AdoptedSubject)
        return self._answer(request, rehearsal.rehearse(subject))

    @_handle.register
    def _list_mutations(self, request: requests.ListMutations) -> Done:
        return self._answer(request, mutating.mutations(self._subject(request), self._importer))

    @_handle.register
    def _list_code(self, request: requests.ListCode) -> Done:
        return self._answer(request, mutating.launched(self._subject(request)))

    @_handle.register
    def _fingerprint(self, request: requests.Fingerprint) -> Done:
        return self._answer(request, fingerprint(self._subject(request)))

    @_handle.register
    def _digest_outputs(self, request: requests.DigestOutputs) -> Done:
        return self._answer(request, timing.digest_outputs(self._subject(request)))

    @_handle.register
    def _make_inputs(self, request: requests.MakeInputs) -> Done:
        return self._answer(request, parcels.pack_inputs(self._subject(request)))

    @_handle.register
    def _observe(self, request: requests.Observe) -> Done:
        return self._answer(request, parcels.observe(*self._subject_and_given_inputs(request)))

    @_handle.register
    def _judge(self, request: requests.Judge) -> Done:
        with parcels.receive(request.observed) as file:
            findings = parcels.judge(self._subject(request), file, request.observed.renamed)
        verdict, message = checking.sum_up(findings, [])
        return Done(Result.of(request.case, self._hardware, verdict, message, findings=findings))

    @_handle.register
    def _sample(self, request: requests.Sample) -> Done:
        return self._answer(request, timing.sample_output(self._subject(request, is_timed=True), request.tuned))

    @_handle.register
    def _warm(self, request: requests.Warm) -> Done:
        timing.warm(self._subject(request, request.peer, is_timed=True))
        return self._answer(request, None)

    @_handle.register
    def _measure(self, request: requests.Measure) -> Done:
        before, kept, self._kept = settings.current(), self._kept, None
        settings.apply(kept.settings if kept else {})
        timed = kept.timed if kept else timing.TimedCase(self._subject(request, request.peer, True), request.tuned)
        measurement = timed.measure(request.is_turn or request.peer is not None)
        answer = requests.Timing(self._backend.conditions(), timed.launches)
        if request.is_turn and self._backend.leaves_room():
            self._kept = _Kept(request, timed, settings.changes_since(before))
        card = self._backend.describe().card
        result = Result.of(request.case, self._hardware, "new", measurement=measurement, card=card)
        return Done(result, answer, gaps=[*timed.gaps, *self._backend.gaps(answer.conditions)])

    @_handle.register
    def _glance(self, request: requests.Glance) -> Done:
        return self._answer(request, timing.glance(self._subject(request, is_timed=True), request.tuned))

    @_handle.register
    def _list_launches(self, request: requests.ListLaunches) -> Done:
        return self._answer(request, timing.launches(self._subject(request, is_timed=True)))

    @_handle.register
    def _compile(self, request: requests.Compile) -> Done:
        return self._answer(request, *costing.compile_for(request.target, request.launches))

    @_handle.register
    def _try_compiling(self, request: requests.TryCompiling) -> Done:
        return self._answer(request, *costing.try_compiling(request.target, request.launches))

    @_handle.register
    def _measure_ceilings(self, request: requests.MeasureCeilings) -> Done:
        if not self._backend.timer:
            raise Unmeasurable("this device has no clock of its own")
        return self._answer(request, ceilings(self._backend.timer, self._backend.device))

    @cached_property
    def _tracer(self) -> FootprintTracer:
        tracer = FootprintTracer(self._importer)
        tracer.install_audit_hook()
        return tracer

    @cached_property
    def _usage(self) -> UsageLog:
        return UsageLog(self._importer)

    def _reseeding(self, request: Request[Any]) -> Callable[[], None]:
        return partial(seed_all, self._backend, request.seed)

    def _subject(self, request: Request[Any], peer: str | None = None, is_timed: bool = False) -> Subject:
        return open_subject(request.case, self._backend, request.seed, self._importer, peer, is_timed)

    def _subject_and_given_inputs(self, request: requests.Check | requests.Observe) -> tuple[Subject, Inputs | None]:
        if not request.inputs:
            return self._subject(request), None
        with parcels.receive(request.inputs) as file:
            subject = self._subject(request)
            return subject, parcels.unpack_inputs(subject, file, request.inputs.renamed)

    def _answer(self, request: Request[Any], answer: object, gaps: Sequence[Gap] = ()) -> Done:
        return Done(Result.of(request.case, self._hardware, "passed"), answer, gaps=gaps)
