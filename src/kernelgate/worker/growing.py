"""Works out a case's safe sizes, in a fork, since the project's code is given tensors that have no memory."""

import warnings
from functools import partial

from ..backends.triton import emulated_gpu, gpu_queries
from ..backends.triton.guard import Feature, allows
from ..backends.triton.interpreter import budget
from ..checks.offsets.dimensions import GrowingCase
from ..checks.offsets.search import SafeSizeSearch
from ..harness.blame import ProjectError, Skip
from ..harness.subject import Subject
from ..records.result import Reason
from ..records.safe_sizes import SafeSize
from ..shortening import first_line
from .isolation import ForkDied, call_in_fork, limiting_cpu_time

# These are of processor time, so that a busy machine gives the same answer.
_SECONDS_FOR_A_CALL = 10
_SECONDS_FOR_A_CASE = 120
_EXTRA_BYTES = 2 << 30
# What an adopted test may cost in the interpreter before it makes the case's call.
_SECONDS_FOR_A_TEST = 60


def find_safe_sizes(subject: Subject) -> list[SafeSize]:
    """Return how far each dimension of a case can grow. Raise Skip if that cannot be worked out, or does not apply."""
    if not allows(Feature.OFFSETS):
        raise Skip("kernelgate cannot follow offsets with this Triton")
    adopted_inputs = None
    if subject.case.is_adopted:
        with budget.limited_to(_SECONDS_FOR_A_TEST):
            adopted_inputs = subject.make_inputs()
    else:
        subject.load_input_maker()  # here, so that not every fork imports it
    try:
        found = call_in_fork(partial(_search, GrowingCase(subject, adopted_inputs)), _SECONDS_FOR_A_CASE, _EXTRA_BYTES)
    except ForkDied as died:
        raise Skip(f"with tensors that have no memory, {died}") from None
    if isinstance(found, tuple):
        raise Skip(*found)
    return found


def _search(case: GrowingCase, may_emulate_gpu: bool = True) -> list[SafeSize] | tuple[str, Reason]:
    """Return a case's safe sizes, or else the message and the reason of a skip."""
    warnings.simplefilter("ignore")  # the case's real calls have given them already
    try:
        search = SafeSizeSearch(case, partial(limiting_cpu_time, _SECONDS_FOR_A_CALL))
    except (Skip, ProjectError) as stop:
        cause = stop.error if isinstance(stop, ProjectError) else stop.__cause__
        if may_emulate_gpu and cause and gpu_queries.is_missing_gpu_error(cause):
            with emulated_gpu.emulating_gpu():
                return _search(case, may_emulate_gpu=False)
        return first_line(str(stop)), Reason.UNSUPPORTED
    if not search.launches_a_kernel:
        return "it launches no Triton kernel", Reason.NOT_APPLICABLE
    return search.find_safe_sizes() or ("no dimension of its inputs can grow", Reason.UNSUPPORTED)
