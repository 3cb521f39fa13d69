"""Proposes other values for an input maker's arguments, the likeliest to find a fault first."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from ..records.case import Params, is_dtype_key
from ..records.coverage import CallCoverage

_LARGEST_SIZE = 1 << 15
_SMALLEST_TILE = 8
_HALF_DTYPES = ("float16", "bfloat16")
# A negative number is no size. It is usually an axis, counted from the end.
_AXIS_NUMBERS = range(-3, 3)
# In a list of sizes, only so many of the last are varied.
_MAX_VARIED_ELEMENTS = 4


def propose_changes(params: Params, reaches: Sequence[CallCoverage], rng: random.Random) -> list[Params]:
    """Return edits to try on a test case's `params`, each as a dict with a new value for one parameter.

    The values come from the tile sizes and constants in `reaches`, the coverage records of earlier calls. The list
    alternates between the parameters, so that a short search still tries them all.
    """
    given_sizes = [value for value in params.values() if type(value) is int and value > 0]
    sizes = _propose_sizes(reaches, given_sizes, rng)
    # Each variable that the code compares with a constant, and that constant.
    comparisons: list[tuple[str, int | float | str]] = []
    for reach in reaches:
        for variable, constants in reach.tested.items():
            comparisons += [(variable, constant) for constant in constants]
    strings = [constant for _, constant in comparisons if isinstance(constant, str)]

    changes_by_argument = []
    for name, value in sorted(params.items()):
        related = [constant for variable, constant in comparisons if _may_hold_argument(variable, name)]
        values = _propose_values(name, value, related, strings, sizes)
        changes_by_argument.append([{name: other} for other in values if other != value])
    changes = []
    for turn in itertools.zip_longest(*changes_by_argument):
        changes += [change for change in turn if change]
    return changes


def _propose_sizes(reaches: Sequence[CallCoverage], given_sizes: list[int], rng: random.Random) -> list[int]:
    """Return a list of tensor sizes that are likely to expose a kernel's bugs, the most promising first.

    They are just over two tiles, at the edges of a tile, tiny, and near the code's own numbers or the `given_sizes`
    that the test case has now. The tile sizes and numbers come from `reaches`, the coverage records of earlier calls.
    """
    all_tiles = {tile for reach in reaches for tile in reach.tiles}
    all_numbers = {number for reach in reaches for number in reach.numbers}
    tiles = sorted(tile for tile in all_tiles if _SMALLEST_TILE <= tile < _LARGEST_SIZE)
    numbers = sorted(number for number in all_numbers - set(tiles) if 2 <= number < _LARGEST_SIZE)

    sizes = [2 * tile + 1 for tile in reversed(tiles)]
    sizes.append(1)
    for offset in (1, -1, 0):
        sizes += [tile + offset for tile in reversed(tiles)]
    sizes += [0, 2, 3, *given_sizes]
    for number in rng.sample(numbers, len(numbers)):
        sizes += [number, number + 1]
    sizes += [2 * size for size in (*tiles, *given_sizes)]
    sizes += [size + 1 for size in given_sizes]
    return list(dict.fromkeys(size for size in sizes if size <= _LARGEST_SIZE))


def _propose_values(name: str, value: Any, related: list[Any], strings: list[str], sizes: list[int]) -> Iterator[Any]:
    """Yield other values to try for the test case parameter `name`, of the same type as its present `value`.

    `related` has the constants with which the code under test compares variables of a similar name, and `strings` all
    the strings with which it compares any variable. `sizes` has the tensor sizes that are worth trying.
    """
    if is_dtype_key(name):
        if value in (*_HALF_DTYPES, "float32"):
            yield from _HALF_DTYPES
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, str):
        yield from dict.fromkeys(constant for constant in (*related, *strings) if isinstance(constant, str))
    elif isinstance(value, float):
        yield from dict.fromkeys(float(constant) for constant in related if not isinstance(constant, str))
    elif isinstance(value, int):
        related_integers = [constant for constant in related if type(constant) is int]
        usual_integers = sizes if value >= 0 else _AXIS_NUMBERS
        yield from dict.fromkeys([*related_integers, *usual_integers])
    elif isinstance(value, list) and value and all(type(element) is int for element in value):
        yield from _propose_lists(value, sizes)


def _propose_lists(value: list[int], sizes: list[int]) -> Iterator[list[int]]:
    """Yield variants of a list of sizes: with a 0 or a 1 added, cut to its last element, or with one size replaced."""
    yield [0, *value]
    yield [*value, 0]
    yield [*value, 1]
    yield value[-1:]
    yield [*value[:1], 0, *value[1:]]
    indices = range(len(value))[-_MAX_VARIED_ELEMENTS:]
    for size in sizes:
        for index in reversed(indices):
            yield [*value[:index], size, *value[index + 1 :]]


def _may_hold_argument(variable: str, argument: str) -> bool:
    """Return whether the names of a variable and an argument share a word, as `head_dim` and `dim` do."""
    return bool(set(argument.lower().split("_")) & set(variable.split("_")))


def propose_simplifications(params: Params, start: Params) -> Iterator[Params]:
    """Yield simpler versions of `params`: with one argument set back to its value in `start`, or a smaller list."""
    for name, value in params.items():
        if value == start.get(name):
            continue
        reverted = {key: other for key, other in params.items() if key != name}
        if name in start:
            reverted[name] = start[name]
        yield reverted
        if isinstance(value, list) and len(value) > 1:
            for index, element in enumerate(value):
                before, after = value[:index], value[index + 1 :]
                yield params | {name: [*before, *after]}
                if element > 1:
                    yield params | {name: [*before, element // 2, *after]}
