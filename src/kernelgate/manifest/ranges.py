"""An axis such as `{ min = 1, max = 5000 }`, and the sizes in it at which kernels tend to break."""

import math
import random
from typing import Any

from ..errors import suggest
from ..records.case import Range
from .validation import Mistake, child

_DEFAULT_COUNT, _MOST_COUNT = 10, 1000
_LARGEST = 2**40


def range_of(value: Any, key: str) -> Range | None:
    """Read an axis as a range. None for any other kind of value."""
    if not isinstance(value, dict) or not value.keys() & {"min", "max"}:
        return None
    given = {"count": _DEFAULT_COUNT} | value
    bounds = {"min": (0, _LARGEST), "max": (given.get("min", 0), _LARGEST), "count": (2, _MOST_COUNT)}
    for name in sorted(given.keys() - bounds.keys()):
        raise Mistake(child(key, name), f"unknown key; {suggest(name, bounds)}")
    for name, (low, high) in bounds.items():
        if type(given.get(name)) is not int or not low <= given[name] <= high:
            got = repr(given[name]) if name in given else "nothing"
            raise Mistake(child(key, name), f"expected a whole number from {low} to {high}, got {got}")
    return Range(given["min"], given["max"], given["count"])


def draw(span: Range, seed: str) -> list[int]:
    """Take both ends and the last size to overhang a power of two, and then primes and other edges in turn."""
    rng = random.Random(seed)
    edges = edge_sizes(span.least, span.most)
    overhanging = [size for size in edges if size > 2 and (size - 1).bit_count() == 1]
    chosen = dict.fromkeys([span.least, span.most, *([1] if 1 in edges else []), *overhanging[-1:]])
    rng.shuffle(edges)
    for _ in range(4 * span.count):
        if len(chosen) >= span.count:
            break
        start = round(math.exp(rng.uniform(math.log(max(span.least, 1)), math.log(max(span.most, 1)))))
        chosen |= dict.fromkeys(size for size in [_next_prime(start), *edges[-2:]] if span.least <= size <= span.most)
        del edges[-2:]
    return sorted(list(chosen)[: span.count])


def edge_sizes(least: int, most: int) -> list[int]:
    """Powers of two and their neighbours, in order."""
    sizes = {2**power + step for power in range(most.bit_length() + 1) for step in (-1, 0, 1)}
    return sorted(size for size in sizes if least <= size <= most)


def _next_prime(start: int) -> int:
    candidate = max(start, 2)
    while any(candidate % divisor == 0 for divisor in range(2, math.isqrt(candidate) + 1)):
        candidate += 1
    return candidate
