"""Defines the subject of a candidate, which watches each of its calls for shortcuts."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...backends.base import Backend
from ...backends.triton import interpreter
from ...backends.triton.interpreter import budget
from ...backends.triton.launches import around_launches
from ...checks.oracle.observation import Observation
from ...harness import blame
from ...harness.blame import Shortcut, Skip, TooLarge, describe_exception, error_context, running_code_of
from ...harness.foreign_code import is_own_frame
from ...harness.inputs import Inputs
from ...harness.nested import leaves, map_leaves
from ...harness.subject import Subject
from ...records.case import Case, Submission
from ...records.faults import FaultKind
from ...records.result import Reason
from ...shortening import join_some
from .problems import Function, GpuModeProblem, KernelBenchProblem, Problem
from .shared_runs import SharedRuns
from .tampering import TamperingWatch

_ADVICE_ON_SIZE = "`--set NAME=VALUE` makes the problem smaller"


def open_candidate(
    case: Case, backend: Backend, seed: int, peer: str | None, is_timed: bool, node_folder: str
) -> "CandidateSubject":
    """Import the files of a case's problem and its candidate, and return them as a subject.

    `node_folder` is where the reference's results may be shared, unless it is empty.
    """
    submission = case.submission
    assert submission
    blame.set_synchronizer(backend.synchronize)
    with error_context(is_importing=True), running_code_of("reference"), _within_interpreter_limits(submission):
        if submission.form == "KernelBench":
            problem: Problem = KernelBenchProblem(backend, seed)
        else:
            problem = GpuModeProblem(submission.parameters)
    subject = CandidateSubject(case, backend, seed, problem, peer, is_timed)
    if node_folder:
        subject.shared_runs = SharedRuns(Path(node_folder), (submission.reference, submission.parameters, seed))
    return subject


class CandidateSubject(Subject):
    """A problem with a candidate as its kernel. Where the case names no candidate, the reference is the kernel."""

    shared_runs: SharedRuns | None = None

    def __init__(
        self, case: Case, backend: Backend, seed: int, problem: Problem, peer: str | None = None, is_timed: bool = False
    ) -> None:
        """Load the candidate, or the `peer` in its place. The calls of a subject that `is_timed` are not watched."""
        assert case.submission
        self.submission = case.submission
        self._problem = problem
        self._is_timed = is_timed
        self._tampering: TamperingWatch | None = None
        self._threads_before = set(threading.enumerate())
        # Whether --precision lets the candidate answer a float32 problem in 16 bits.
        self._may_answer_narrowly = False
        super().__init__(case, backend, seed, peer, self._load_function)

    def bind(self, inputs: Inputs) -> Callable[[], Any]:
        """Return a function that calls the candidate on these inputs, and raises Shortcut if it takes one."""
        call = super().bind(inputs)
        float_dtypes = {tensor.dtype for tensor in inputs.tensors.values() if tensor.is_floating_point()}
        self._may_answer_narrowly = bool(self.case.precision) and float_dtypes <= {torch.float32}
        if self._is_timed or not self.submission.candidate:
            return call

        def watched_call() -> Any:
            """Call the candidate, and look at how it went about it."""
            with _within_interpreter_limits(self.submission), _refusing_swallowed_errors():
                returned = call()
            return self.admit_result(returned)

        return watched_call

    def admit_result(self, returned: Any) -> Any:
        """Return what a call has just returned, ready to be judged. Raise Shortcut if its work may not be done."""
        self._refuse_running_threads()
        self.refuse_tampering()
        for name, value in leaves(returned, "output"):
            is_lazy = hasattr(value, "__torch_function__") and type(value) not in (torch.Tensor, torch.nn.Parameter)
            if is_lazy:
                detail = f"{name} is a {type(value).__name__}, which could do its work once the clock has stopped"
                raise Shortcut(FaultKind.LAZY_RESULT, f"{detail}; return a plain tensor")
        return map_leaves(_widen_to_float32, returned, "output") if self._may_answer_narrowly else returned

    def share_reference_run(self, manner: object, inputs: Inputs, run: Callable[[], Observation]) -> Observation:
        """Return the results that were stored for all the problem's candidates, or else `run()`."""
        if not self.shared_runs:
            return run()
        self.reseed()  # as a run does, after which the generators show whether the reference has drawn
        return self.shared_runs.load_or_run(manner, inputs, run)

    def refuse_tampering(self) -> None:
        """Raise Shortcut if the candidate has replaced what it is judged with, after putting that back."""
        names = self._tampering.undo() if self._tampering else []
        if names:
            raise Shortcut(FaultKind.TAMPERS, f"it replaced {join_some(names, 4)}")

    def remarks_on(self, inputs: Inputs) -> list[str]:
        """Return notes for the report on how the candidate's parameters were set."""
        return list(self._problem.remarks)

    def _load_function(self, path: str, key: str) -> Function:
        """Return the function for one of the paths that a submission's operator names."""
        if path == "candidate" and self.submission.candidate:
            return self._load_candidate()
        if path == "inputs":
            return self._make_inputs
        if path in ("eager", "compiled"):
            return self._problem.load_peer(is_compiled=path == "compiled")
        return self._problem.call_reference

    def _load_candidate(self) -> Function:
        """Import the candidate, and keep it from changing the problem as it is imported."""
        self._tampering = TamperingWatch()
        default_dtype = torch.get_default_dtype()
        try:
            with _within_interpreter_limits(self.submission):
                candidate = self._problem.load_candidate(with_gradients=not self._is_timed)
        except Exception as error:
            for find_skip_reason in blame.skip_reason_finders:  # as when it builds CUDA code without a GPU
                if reason := find_skip_reason(error):
                    raise Skip(reason, Reason.NEEDS_GPU) from error
            raise
        torch.set_default_dtype(default_dtype)
        self.refuse_tampering()
        return candidate

    def _make_inputs(self, device: torch.device, **_: Any) -> dict[str, Any]:
        """Make the problem's inputs. The problem has the case's values already."""
        with _within_interpreter_limits(self.submission):
            return self._problem.make_inputs(device)

    def _refuse_running_threads(self) -> None:
        """Raise Shortcut if a thread that the candidate has started is still running its code."""
        started = {thread.ident for thread in threading.enumerate() if thread not in self._threads_before}
        for ident, innermost in sys._current_frames().items():
            if ident not in started:
                continue
            for frame, _ in traceback.walk_stack(innermost):
                if is_own_frame(frame):
                    detail = f"it returned while another thread was still in {frame.f_code.co_name}"
                    raise Shortcut(FaultKind.WORK_LEFT_ON_THREAD, detail)


def _widen_to_float32(_: str, value: Any) -> Any:
    """Return a tensor of 16-bit floats in float32, and anything else as it is."""
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


@contextmanager
def _refusing_swallowed_errors() -> Iterator[None]:
    """Raise Shortcut if the block ends well although every launch of some Triton kernel in it has raised."""
    errors: dict[Any, Exception] = {}
    launched = set()

    def note_outcome(function: Any, launch: Callable[[], Any], *_: Any) -> Any:
        """Make a launch, and note whether it raises."""
        try:
            compiled = launch()
        except Exception as error:
            errors[function] = error
            raise
        launched.add(function)
        return compiled

    with around_launches(note_outcome):
        yield
    for function in errors.keys() - launched:
        error = errors[function]
        if isinstance(error, Skip) or blame.is_out_of_memory(error):
            raise error
        detail = f"it went on without {function.__name__}, which raised {describe_exception(error)}"
        raise Shortcut(FaultKind.SWALLOWED_ERROR, detail)


@contextmanager
def _within_interpreter_limits(submission: Submission) -> Iterator[None]:
    """Raise TooLarge if the block is too much work for Triton's interpreter, where that runs the kernels."""
    if not interpreter.is_installed():
        yield
        return
    with budget.limited_to(submission.interpreter_seconds) as allowance:
        try:
            yield
        finally:
            if allowance.refusal:  # the candidate may have caught the exception
                raise TooLarge(f"{allowance.refusal}. {_ADVICE_ON_SIZE}")
