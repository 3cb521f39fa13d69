"""Runs the reference once in the case's dtypes and once in float64, and notes what kind of results it gives."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...harness.inputs import Inputs
from ...harness.subject import Subject
from .kernel_as_reference import make_reference
from .observation import Observation, Tensors
from .operations import GeneratorDetector, ReferenceMode
from .reference import Reference
from .ties import ForcedIndices, IndexOutput, SelectionRecorder, find_index_outputs, is_integer
from .tolerance import underflow_threshold


@dataclass(frozen=True)
class Solution:
    """What the reference gives for one set of inputs, before any limits are derived."""

    reference: Reference
    yardstick: Observation
    truth: Observation
    is_random: bool
    # The reference calls top-k, sort, argmax or the like, and some output holds integers.
    makes_selections: bool
    # The outputs that hold the indices from such a call.
    indices: Mapping[str, IndexOutput]


def solve(
    subject: Subject, inputs: Inputs, incoming: Tensors | None, variation: str, forced_indices: ForcedIndices
) -> Solution:
    """Run the reference in the test case's own dtypes and in float64, and return both sets of results as a `Solution`.

    That also says whether the reference is random, and which outputs are top-k or sort indices. `subject` holds the
    case and its functions, and `incoming` the outputs' gradients. `variation` says for messages how the inputs were
    varied, and `forced_indices` replace the results of the reference's top-k and sort calls.
    """
    reference = make_reference(subject, inputs, incoming, variation, forced_indices)
    yardstick = reference.compute_yardstick()
    has_used_default_generator = subject.has_drawn_random_numbers()

    # Each dispatch mode slows the run, so only those that can find something are used.
    generators, recorder = GeneratorDetector(), SelectionRecorder()
    modes: list[ReferenceMode] = []
    if subject.reference_draws is not False:
        modes.append(generators)
    if any(tensor is not None and is_integer(tensor) for tensor in yardstick.values()):
        modes.append(recorder)
    truth = reference.compute_truth(*modes)
    subject.reference_draws = subject.reference_draws or generators.has_drawn

    is_random = has_used_default_generator or generators.has_drawn
    indices = {}
    if not forced_indices and not is_random:
        indices = find_index_outputs(truth, recorder.selections, underflow_threshold(reference.coarsest_dtype))
    return Solution(reference, yardstick, truth, is_random, bool(recorder.selections), indices)
