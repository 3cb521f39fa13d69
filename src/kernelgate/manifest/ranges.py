"""Draws sizes from an axis such as `{ min = 1, max = 5000 }`, preferring those at which kernels tend to break."""

import math
import random
from typing import Any

from ..errors import suggest
from ..records.case import Range
from .validation import ManifestError, child_key

_DEFAULT_COUNT, _MOST_COUNT = 10, 1000
_LARGEST = 2**40


def parse_range(value: Any, key: str) -> Range | None:
    """Return a grid axis as a `Range` if it is a table with `min` or `max`, after checking it.

    Otherwise return None.
    """
    if not isinstance(value, dict) or not value.keys() & {"min", "max"}:
        return None
    given = {"count": _DEFAULT_COUNT} | value
    bounds = {"min": (0, _LARGEST), "max": (given.get("min", 0), _LARGEST), "count": (2, _MOST_COUNT)}
    if unknown := sorted(given.keys() - bounds.keys()):
        raise ManifestError(child_key(key, unknown[0]), f"unknown key; {suggest(unknown[0], bounds)}")
    for name, (low, high) in bounds.items():
        if type(given.get(name)) is not int or not low <= given[name] <= high:
            got = repr(given[name]) if name in given else "nothing"
            raise ManifestError(child_key(key, name), f"expected a whole number from {low} to {high}, got {got}")
    return Range(given["min"], given["max"], given["count"])


def draw_sizes(span: Range, seed: str) -> list[int]:
    """Return up to `span.count` sorted sizes from a range, always the same ones for one seed.

    Both ends, 1, and the largest size just above a power of two come first. Then random primes alternate with other
    powers of two and their neighbours.
    """
    rng = random.Random(seed)
    edges = edge_sizes(span.least, span.most)
    just_above_powers = [size for size in edges if size > 2 and (size - 1).bit_count() == 1]
    essential = [span.least, span.most]
    if 1 in edges:
        essential.append(1)
    chosen = dict.fromkeys([*essential, *just_above_powers[-1:]])  # an ordered set
    rng.shuffle(edges)
    for _ in range(4 * span.count):
        if len(chosen) >= span.count:
            break
        log_uniform = round(math.exp(rng.uniform(math.log(max(span.least, 1)), math.log(max(span.most, 1)))))
        chosen |= dict.fromkeys(
            size for size in [_next_prime(log_uniform), *edges[-2:]] if span.least <= size <= span.most
        )
        del edges[-2:]
    return sorted(list(chosen)[: span.count])


def edge_sizes(least: int, most: int) -> list[int]:
    """Return in order the powers of two, and the sizes one below and one above them, from `least` to `most`."""
    sizes = {2**power + step for power in range(most.bit_length() + 1) for step in (-1, 0, 1)}
    return sorted(size for size in sizes if least <= size <= most)


def _next_prime(start: int) -> int:
    """Return the smallest prime that is at least `start`."""
    candidate = max(start, 2)
    while any(candidate % divisor == 0 for divisor in range(2, math.isqrt(candidate) + 1)):
        candidate += 1
    return candidate
