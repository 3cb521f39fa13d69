"""Selects, of one operator's calls in one file, the few that get every check and the ones that are timed."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from ...records.adoption import SeenCall, shapes_and_dtype
from ...records.plan import ChangedLine

_MAX_CHECKED_CALLS = 8
_MAX_TIMED_SIZES_PER_SCRIPT = 6
# The checks hold many copies of the inputs, and work the reference out in float64.
_MAX_BYTES_TO_CHECK = 32 << 20


class _CallCoverage(NamedTuple):
    """What checking a call would cover, from the most important to the least."""

    changed_lines: set[Hashable]
    # Other lines, options, kernels and the backward pass.
    code_paths: set[Hashable]
    # Compiled variants, the ways in which sizes meet tiles, and the test function.
    variants: set[Hashable]


def select_calls_to_check(calls: Sequence[SeenCall], changed: Collection[ChangedLine] = ()) -> list[SeenCall]:
    """Return up to eight of an operator's recorded calls, chosen so that checking them covers the most.

    The `changed` source lines count first, then other lines and options, then sizes. The choice is greedy: it takes the
    call that adds the most, and the smaller of equals, until none adds anything.
    """
    by_size = sorted(calls, key=lambda call: call.input_bytes)
    coverages = [_get_coverage(call, changed) for call in by_size]
    # A large call is worth its time only for a changed line, or if there is no other.
    candidates = [index for index, call in enumerate(by_size) if call.input_bytes <= _MAX_BYTES_TO_CHECK or index == 0]
    reached = set().union(*(coverages[index].changed_lines for index in candidates))
    candidates += [index for index, coverage in enumerate(coverages) if coverage.changed_lines - reached]

    selected: list[SeenCall] = []
    covered: set[Hashable] = set()
    while candidates and len(selected) < _MAX_CHECKED_CALLS:
        gains = {index: [len(part - covered) for part in coverages[index]] for index in candidates}
        best = max(candidates, key=gains.__getitem__)
        if not any(gains[best]):
            break
        selected.append(by_size[best])
        covered.update(*coverages[best])
        candidates = [index for index in candidates if by_size[index].params != by_size[best].params]
    return selected


def select_calls_to_time(calls: Sequence[SeenCall]) -> list[SeenCall]:
    """Return which of the recorded calls that one file makes of one operator are to be benchmarked.

    For a test file, that is the call with the largest inputs. For a benchmark script, it is up to six calls, spread
    evenly over the input sizes.
    """
    # Of two that are equally large, the one with a backward pass times more.
    largest_first = sorted(calls, key=lambda call: (-call.input_bytes, not call.is_differentiated))
    if not calls or not calls[0].caller.is_script:
        return largest_first[:1]
    by_shapes: dict[str, SeenCall] = {}
    for call in largest_first:
        by_shapes.setdefault(repr(shapes_and_dtype(call.params)), call)
    sizes = list(by_shapes.values())
    count = min(len(sizes), _MAX_TIMED_SIZES_PER_SCRIPT)
    return [sizes[step * (len(sizes) - 1) // max(count - 1, 1)] for step in reversed(range(count))]


def _get_coverage(call: SeenCall, changed: Collection[ChangedLine]) -> _CallCoverage:
    """Return the changed lines, the code paths and the compiled variants that a call exercises."""
    lines = {(path, number) for path, numbers in call.lines.items() for number in numbers}
    test_function = call.caller.name.partition("[")[0]
    return _CallCoverage(
        changed_lines={line for line in changed if line.is_among(call.lines)},
        code_paths={*lines, *call.options, *call.launched, ("backward", call.is_differentiated)},
        variants={*call.specialisations, test_function},
    )
