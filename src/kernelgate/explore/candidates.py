"""Values for an input maker's arguments, the likeliest to find a fault first."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from ..records.case import Params, is_dtype_key
from ..records.coverage import Reach

_LARGEST_SIZE, _SMALLEST_TILE = 1 << 15, 8
_HALVES = ("float16", "bfloat16")


def changes(params: Params, reaches: Sequence[Reach], rng: random.Random) -> list[Params]:
    """List changes of one argument each. The arguments take turns, so that a short budget still tries them all."""
    tiles = sorted({it for reach in reaches for it in reach.tiles if _SMALLEST_TILE <= it < _LARGEST_SIZE})
    numbers = sorted({it for reach in reaches for it in reach.numbers if 2 <= it < _LARGEST_SIZE} - set(tiles))
    tested = [(name, value) for reach in reaches for name, values in reach.tested.items() for value in values]
    sizes = _sizes(tiles, numbers, [it for it in params.values() if type(it) is int and it > 0], rng)
    columns = []
    for name, value in sorted(params.items()):
        named = [it for other, it in tested if _is_alike(name, other)]
        others = [it for _, it in tested if isinstance(it, str)]
        columns.append([{name: it} for it in _values(name, value, named, others, sizes) if it != value])
    return [change for row in itertools.zip_longest(*columns) for change in row if change]


def _sizes(tiles: list[int], numbers: list[int], given: list[int], rng: random.Random) -> list[int]:
    """List sizes past one turn of a loop, at the edges of tiles, near the code's numbers, and equal to the others."""
    numbers = rng.sample(numbers, len(numbers))
    rounds = (
        [*(2 * tile + 1 for tile in reversed(tiles)), 1],
        [tile + step for step in (1, -1, 0) for tile in reversed(tiles)],
        [0, 2, 3, *given],
        [number + step for number in numbers for step in (0, 1)],
        [2 * tile for tile in tiles] + [2 * size for size in given] + [size + 1 for size in given],
    )
    return list(dict.fromkeys(size for each in rounds for size in each if size <= _LARGEST_SIZE))


def _values(name: str, value: Any, named: list[Any], strings: list[str], sizes: list[int]) -> Iterator[Any]:
    if is_dtype_key(name):
        yield from _HALVES if value in (*_HALVES, "float32") else ()
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, str):
        yield from dict.fromkeys(it for it in (*named, *strings) if isinstance(it, str))
    elif isinstance(value, float):
        yield from dict.fromkeys(float(it) for it in named if not isinstance(it, str))
    elif isinstance(value, int):
        yield from dict.fromkeys([*(it for it in named if type(it) is int), *(sizes if value >= 0 else range(-3, 3))])
    elif isinstance(value, list) and value and all(type(each) is int for each in value):
        yield from ([0, *value], [*value, 0], [*value, 1], value[-1:], [*value[:1], 0, *value[1:]])
        yield from ([*value[:at], size, *value[at + 1 :]] for size in sizes for at in reversed(range(len(value))[-4:]))


def _is_alike(argument: str, variable: str) -> bool:
    """Whether a variable in the code may hold an argument, as `HEAD_DIM` does `dim`."""
    return bool(set(argument.lower().split("_")) & set(variable.split("_")))


def simpler(params: Params, start: Params) -> Iterator[Params]:
    """Yield steps back towards the case that the search began with, and shorter lists."""
    for name, value in params.items():
        if value != start.get(name):
            yield {key: it for key, it in params.items() if key != name} | (
                {name: start[name]} if name in start else {}
            )
            for at in range(len(value)) if isinstance(value, list) and len(value) > 1 else ():
                yield params | {name: [*value[:at], *value[at + 1 :]]}
                yield from [params | {name: [*value[:at], value[at] // 2, *value[at + 1 :]]}] * (value[at] > 1)
