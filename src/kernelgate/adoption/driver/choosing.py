"""Chooses, of one operator's calls in one file, the few that get every check and the ones that are timed."""

from collections.abc import Collection, Hashable, Sequence

from ...records.adoption import SeenCall, shapes_of
from ...records.plan import ChangedLine

MOST_CHECKED, _MOST_TIMED_A_SCRIPT = 8, 6
# The checks hold many copies of the inputs, and work the reference out in float64.
_LARGEST_TO_CHECK = 32 << 20


def to_check(calls: Sequence[SeenCall], changed: Collection[ChangedLine] = ()) -> list[SeenCall]:
    """Take the call that adds the most, and the smaller of equals, until nothing is added.

    Changed lines count first, then other lines and options, and then compiled forms and the ways sizes meet tiles.
    """
    by_size = sorted(calls, key=lambda call: call.input_bytes)
    features = [_features(call, changed) for call in by_size]
    # A large call is worth its time only for a changed line, or if there is no other.
    candidates = [place for place, call in enumerate(by_size) if call.input_bytes <= _LARGEST_TO_CHECK or not place]
    reached = set().union(*(features[place][0] for place in candidates))
    candidates += [place for place in range(len(by_size)) if features[place][0] - reached]

    chosen: list[SeenCall] = []
    covered: set[Hashable] = set()
    while candidates and len(chosen) < MOST_CHECKED:
        gains = {place: [len(tier - covered) for tier in features[place]] for place in candidates}
        best = max(candidates, key=gains.__getitem__)
        if not any(gains[best]):
            break
        chosen.append(by_size[best])
        covered.update(*features[best])
        candidates = [place for place in candidates if by_size[place].params != by_size[best].params]
    return chosen


def to_time(calls: Sequence[SeenCall]) -> list[SeenCall]:
    """Take a test file's largest call, or a spread of a script's sizes."""
    # Of two that are equally large, the one with a backward pass times more.
    by_size = sorted(calls, key=lambda call: (-call.input_bytes, not call.is_differentiated))
    if not calls or not calls[0].caller.is_script:
        return by_size[:1]
    by_shape: dict[str, SeenCall] = {}
    for call in by_size:
        by_shape.setdefault(repr(shapes_of(call.params)), call)
    sizes = list(by_shape.values())
    count = min(len(sizes), _MOST_TIMED_A_SCRIPT)
    return [sizes[step * (len(sizes) - 1) // max(count - 1, 1)] for step in reversed(range(count))]


def _features(call: SeenCall, changed: Collection[ChangedLine]) -> tuple[set[Hashable], set[Hashable], set[Hashable]]:
    lines = {(path, number) for path, numbers in call.lines.items() for number in numbers}
    return (
        {line for line in changed if line.is_among(call.lines)},
        {*lines, *call.options, *call.launched, ("backward", call.is_differentiated)},
        {*call.specialisations, call.caller.name.partition("[")[0]},
    )
