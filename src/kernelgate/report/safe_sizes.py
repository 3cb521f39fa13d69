"""Says in words up to which size an operator's offsets and grids are safe."""

from collections.abc import Sequence

from ..records.result import Result
from ..records.safe_sizes import GrowthEnd, SafeSize, format_elements

_CONSEQUENCES = {GrowthEnd.OVERFLOW: "32-bit offsets overflow", GrowthEnd.GRID: "its grid is too large"}


def describe_size_limits(results: Sequence[Result]) -> list[str]:
    """Return a phrase for each way in which an operator's kernels go wrong at some size, with the lowest such size."""
    phrases = []
    for end, consequence in _CONSEQUENCES.items():
        if sizes := [size for size in _list_sizes(results) if size.end is end]:
            lowest = min(sizes, key=lambda size: size.elements)
            phrases.append(f"{consequence} above {format_elements(lowest.elements)} elements, along {lowest.dimension}")
    return phrases


def describe_safe_size(results: Sequence[Result]) -> str:
    """Return the phrase that gives an operator's safe size and the dimensions that were grown, or "" if none was."""
    sizes = _list_sizes(results)
    if not sizes:
        return ""
    # Where a larger call is refused, nothing goes wrong.
    limits = [size.elements for size in sizes if size.end is not GrowthEnd.REFUSED]
    safe = min(limits, default=max(size.elements for size in sizes))
    dimensions = ", ".join(dict.fromkeys(size.dimension for size in sizes))
    return f"offsets and grids are safe up to {format_elements(safe)} elements, along {dimensions}"


def _list_sizes(results: Sequence[Result]) -> list[SafeSize]:
    """Return the safe sizes of all of an operator's cases."""
    return [size for result in results for size in result.safe_sizes]
