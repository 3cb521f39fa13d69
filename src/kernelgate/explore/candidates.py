"""Proposes other values for an input maker's arguments, the likeliest to find a fault first."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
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


def propose_essential_changes(params: Params, reaches: Sequence[CallCoverage]) -> list[Params]:
    """Return the edits of a case's `params` that a search must try, each as a dict with a new value for one parameter.

    They give each option every value that the code names, and each size a few values: tiny ones, some of several tiles,
    and one past each threshold. `reaches` are the coverage records of earlier calls. An argument's sizes rise, so that
    one which proves too large spares the rest.
    """
    sizes = {0, 1, 2, 3}
    if tiles := _list_tiles(reaches):
        # Two whole tiles are for code that refuses a ragged one. Eight are for a size that only bounds random lengths.
        sizes |= {2 * tiles[0] + 1, 2 * tiles[-1], 2 * tiles[-1] + 1, 8 * tiles[-1] + 1}
    for _, constant in _list_comparisons(reaches):
        if type(constant) is int and constant >= _SMALLEST_TILE:
            sizes.add(constant + 1)

    def list_sizes(own_sizes: list[int]) -> list[int]:
        """Return the sizes for one argument, which has `own_sizes` now."""
        largest = max(own_sizes)
        # An empty tensor comes last, so that a fault which other sizes show too is reported with one of those.
        return sorted(sizes | {largest + 1, 2 * largest}, key=lambda size: (size == 0, size))

    return _alternate_arguments(params, reaches, list_sizes)


def propose_larger_sizes(params: Params, reaches: Sequence[CallCoverage]) -> list[Params]:
    """Return one edit for each size in `params`, which takes it just past two of the largest tile in `reaches`."""
    size = min(2 * max(_list_tiles(reaches), default=_SMALLEST_TILE) + 1, _LARGEST_SIZE)
    changes: list[Params] = []
    for name, value in sorted(params.items()):
        if type(value) is int and 0 <= value < size:
            changes.append({name: size})
        elif _is_list_of_sizes(value):
            changes.append({name: [*value[:-1], size]})
    return changes


def propose_changes(params: Params, reaches: Sequence[CallCoverage], rng: random.Random) -> list[Params]:
    """Return all edits to try on a case's `params`, each as a dict with a new value for one parameter.

    The values come from the tile sizes and constants in `reaches`, the coverage records of earlier calls.
    """
    given_sizes = [value for value in params.values() if type(value) is int and value > 0]
    sizes = _propose_sizes(reaches, given_sizes, rng)
    return _alternate_arguments(params, reaches, lambda _: sizes)


def _alternate_arguments(
    params: Params, reaches: Sequence[CallCoverage], list_sizes: Callable[[list[int]], list[int]]
) -> list[Params]:
    """Return edits of `params` that alternate between the parameters, so that a short search still tries them all.

    `list_sizes` takes the sizes that a parameter holds, and returns those to try in their place.
    """
    comparisons = _list_comparisons(reaches)
    strings = [constant for _, constant in comparisons if isinstance(constant, str)]
    changes_by_argument = []
    for name, value in sorted(params.items()):
        related = [constant for variable, constant in comparisons if _may_hold_argument(variable, name)]
        values = _propose_values(name, value, related, strings, list_sizes)
        changes_by_argument.append([{name: other} for other in values if other != value])
    changes = []
    for turn in itertools.zip_longest(*changes_by_argument):
        changes += [change for change in turn if change]
    return changes


def _list_comparisons(reaches: Sequence[CallCoverage]) -> list[tuple[str, int | float | str]]:
    """Return each variable that the code compares with a constant, together with that constant."""
    comparisons = []
    for reach in reaches:
        for variable, constants in reach.tested.items():
            comparisons += [(variable, constant) for constant in constants]
    return comparisons


def _list_tiles(reaches: Sequence[CallCoverage]) -> list[int]:
    """Return the tile sizes of the launches in `reaches`, the smallest first."""
    return sorted({tile for reach in reaches for tile in reach.tiles if _SMALLEST_TILE <= tile < _LARGEST_SIZE})


def _propose_sizes(reaches: Sequence[CallCoverage], given_sizes: list[int], rng: random.Random) -> list[int]:
    """Return a list of tensor sizes that are likely to expose a kernel's bugs, the most promising first.

    They are just over two tiles, at the edges of a tile, tiny, and near the code's own numbers or the `given_sizes`
    that the test case has now. The tile sizes and numbers come from `reaches`, the coverage records of earlier calls.
    """
    all_numbers = {number for reach in reaches for number in reach.numbers}
    tiles = _list_tiles(reaches)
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
    return list(dict.fromkeys(sizes))


def _propose_values(
    name: str, value: Any, related: list[Any], strings: list[str], list_sizes: Callable[[list[int]], list[int]]
) -> Iterator[Any]:
    """Yield other values to try for the test case parameter `name`, of the same type as its present `value`.

    `related` has the constants with which the code under test compares variables of a similar name, and `strings` all
    the strings with which it compares any variable. `list_sizes` gives the tensor sizes that are worth trying.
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
        usual_integers = _drop_huge(list_sizes([value])) if value >= 0 else _AXIS_NUMBERS
        yield from dict.fromkeys([*related_integers, *usual_integers])
    elif _is_list_of_sizes(value):
        yield from _propose_lists(value, _drop_huge(list_sizes(value)))


def _drop_huge(sizes: list[int]) -> list[int]:
    """Return the sizes that are small enough to be worth making a tensor for."""
    return [size for size in sizes if size <= _LARGEST_SIZE]


def _is_list_of_sizes(value: Any) -> bool:
    """Return whether a parameter's value is a list of one or more whole numbers."""
    return isinstance(value, list) and bool(value) and all(type(element) is int for element in value)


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
