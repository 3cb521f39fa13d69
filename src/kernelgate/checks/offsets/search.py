"""Finds how far each dimension of a case can grow before its kernels go wrong."""

import bisect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from ...harness.blame import ProjectError, Skip
from ...harness.hollow import HollowMemory
from ...records.safe_sizes import LARGEST_SIZE_TRIED, GrowthEnd, SafeSize
from .dimensions import Axis, AxisGroup, Dimension, GrowingCase, Growth, group_axes, list_possible_tables
from .dry_run import DryRun, run_at_own_size, run_grown

# Most kernels go wrong between these two sizes, or never. So they are tried first, and then the largest.
_LIKELY_SIZES = (1 << 32, 1 << 31)
# The shapes at these two factors give those at any other. They are large, so that rounding up to tiles hardly matters.
_SAMPLED_FACTORS = (256, 512)


@dataclass(frozen=True)
class _Outcome:
    """How far one dimension could grow."""

    dimension: Dimension
    safe_size: SafeSize
    # The largest factor that was found safe, and the axes of the inputs that grow with it.
    factor: int
    axes: frozenset[Axis]


class SafeSizeSearch:
    """Grows one case along each of its dimensions."""

    def __init__(self, case: GrowingCase, limit_call: Callable[[], AbstractContextManager[None]]) -> None:
        """Call the kernel at the case's own size. `limit_call` gives the context that limits the time of each call."""
        self._case = case
        self._limit_call = limit_call
        with limit_call():
            self._own_size = run_at_own_size(case)
        self._promised = promised = case.subject.operator.max_elements
        top = max(LARGEST_SIZE_TRIED, promised or 0)
        self._sizes = sorted({1 << exponent for exponent in range(top.bit_length())} | {promised or top})

    @property
    def launches_a_kernel(self) -> bool:
        """Whether the case launches any Triton kernel."""
        return bool(self._own_size.kernels)

    def find_safe_sizes(self) -> list[SafeSize]:
        """Return the safe size along each dimension that can grow, and along several together where that says more."""
        outcomes = [self._grow(argument, {}) for argument in self._case.list_arguments()]
        found = [outcome for outcome in outcomes if outcome]
        with HollowMemory():
            inputs = self._case.make_inputs({})
            groups = {group: list_possible_tables(inputs, group) for group in group_axes(inputs)}
        is_grown_by_arguments = bool(found) and not any(map(_is_unknown, found))
        for group, tables in groups.items():
            # A size that the input maker fixes is the project's choice, unless it is that of a pool, such as a cache.
            if (tables or not is_grown_by_arguments) and not {*group.axes} <= _list_judged_axes(found):
                outcome = self._grow(self._with_tables(group, tables), {})
                found += [outcome] if outcome else []
        judged = _list_judged_axes(found)
        found = [outcome for outcome in found if not _is_unknown(outcome) or self._is_a_gap(outcome, judged)]
        return [outcome.safe_size for outcome in found] + self._grow_together(found)

    def _is_a_gap(self, unknown: _Outcome, judged_axes: set[Axis]) -> bool:
        """Return whether a dimension that could not be followed to its end leaves something unjudged.

        It does not if its axes have grown with another. Nor does a size that the input maker fixes, such as a page's.
        """
        is_fixed_by_input_maker = isinstance(unknown.dimension, AxisGroup) and not self._case.subject.case.is_adopted
        return not (unknown.axes & judged_axes or is_fixed_by_input_maker)

    def _with_tables(self, group: AxisGroup, candidates: list[str]) -> AxisGroup:
        """Return a group with those of the integer inputs that may point at the far end of its axes.

        A tensor that holds something else, such as lengths, sends the kernel outside its tensors if it is moved there.
        """
        tables = []
        for name in candidates:
            trial = replace(group, tables=(name,))
            if not self._run({trial: _SAMPLED_FACTORS[0]}).has_strayed:
                tables.append(name)
        return replace(group, tables=tuple(tables))

    def _grow_together(self, outcomes: list[_Outcome]) -> list[SafeSize]:
        """Return the safe size if an overflow needs several dimensions to grow, as one stops early. Else return [].

        Each dimension that stops early is held at its largest safe size, while the next one grows.
        """
        order = (GrowthEnd.GRID, GrowthEnd.REFUSED, GrowthEnd.LARGEST_SIZE)
        chain = [outcome for end in order for outcome in outcomes if outcome.safe_size.end is end]
        if not chain or chain[0].safe_size.end is GrowthEnd.LARGEST_SIZE:
            return []
        held = {chain[0].dimension: chain[0].factor}
        for dimension in (outcome.dimension for outcome in chain[1:]):
            outcome = self._grow(dimension, held)
            if not outcome:
                continue
            if outcome.safe_size.end is GrowthEnd.OVERFLOW:
                return [outcome.safe_size]
            if outcome.safe_size.end is GrowthEnd.LARGEST_SIZE:
                break
            held[dimension] = outcome.factor
        return []

    def _grow(self, dimension: Dimension, held: Growth) -> _Outcome | None:
        """Find how far a dimension can grow while others are `held` at their factors. Return None if it cannot."""
        try:
            with self._limit_call():
                own_shapes = self._case.list_shapes(held)
                samples = [self._case.list_shapes({**held, dimension: factor}) for factor in _SAMPLED_FACTORS]
        except (Skip, ProjectError):
            return None
        model = _SizeModel.fit(*samples)
        if not model:
            return None
        own_size = max(map(math.prod, own_shapes.values()))
        factors = {size: model.largest_factor_within(size) for size in self._sizes if size > own_size}
        sizes = [size for size, factor in factors.items() if factor > 1]
        runs: dict[int, DryRun] = {}

        def launches(size: int) -> bool:
            """Return whether the call that just stays within a size gets past its wrapper, with legal grids."""
            runs[size] = self._run({**held, dimension: factors[size]}, runs_programs=False)
            return runs[size].end not in (GrowthEnd.GRID, GrowthEnd.REFUSED)

        def is_safe(size: int) -> bool:
            """Return whether the kernels of the call that just stays within a size are safe."""
            too_long = min((tried for tried, run in runs.items() if run.was_too_long), default=None)
            # To find just where calls become too long would take many that nearly are, and show nothing of the kernel.
            if too_long and size != self._promised and (size not in _LIKELY_SIZES or 2 * size >= too_long):
                runs[size] = runs[too_long]
            else:
                runs[size] = self._run({**held, dimension: factors[size]})
            return runs[size].end is None

        # Running programs takes nearly all the time, so the sizes that cannot even be launched are ruled out first.
        launched = sizes[: _count_leading(sizes, launches, sizes[-1:])]
        safe_count = _count_leading(launched, is_safe, [*_LIKELY_SIZES, *launched[-1:], self._promised or 0])
        # kernelgate only guesses which axes belong together, and a wrong guess makes no legal call.
        if isinstance(dimension, AxisGroup) and any(run.has_strayed for run in runs.values()):
            return None
        safe = sizes[safe_count - 1] if safe_count else own_size
        name = " and ".join(each.name for each in (*held, dimension))
        if safe_count == len(sizes):
            safe_size = SafeSize(name, safe, 0, GrowthEnd.LARGEST_SIZE)
        else:
            run = runs[sizes[safe_count]]
            assert run.end
            safe_size = SafeSize(name, safe, sizes[safe_count], run.end, run.detail, run.log.largest_tensor_bytes)
        was_given_up = any(run.was_too_long for run in runs.values())
        if not safe_count and not was_given_up and safe_size.end in (GrowthEnd.REFUSED, GrowthEnd.UNKNOWN):
            return None
        return _Outcome(dimension, safe_size, factors.get(safe, 1), model.axes)

    def _run(self, growth: Growth, runs_programs: bool = True) -> DryRun:
        """Call the kernel on the grown case, within the time limit of one call."""
        with self._limit_call():
            return run_grown(self._case, growth, self._own_size, runs_programs)


@dataclass(frozen=True)
class _SizeModel:
    """Predicts the size of a call from the factor of one dimension, taking each axis to grow in a straight line."""

    # The length of each axis at the first of the sampled factors, and at the second.
    lengths: dict[str, list[tuple[int, int]]]

    @classmethod
    def fit(cls, first: dict[str, tuple[int, ...]], second: dict[str, tuple[int, ...]]) -> "_SizeModel | None":
        """Return the model for the inputs' shapes at the sampled factors, or None if the same tensors do not grow."""
        if {name: len(shape) for name, shape in first.items()} != {name: len(shape) for name, shape in second.items()}:
            return None
        model = cls({name: list(zip(first[name], second[name], strict=True)) for name in first})
        largest = [max(map(math.prod, shapes.values()), default=0) for shapes in (first, second)]
        has_shrinking_axis = any(after < before for axes in model.lengths.values() for before, after in axes)
        grows = model.axes and not has_shrinking_axis and model.size_at(LARGEST_SIZE_TRIED) > largest[1]
        return model if grows else None

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes that grow."""
        return frozenset(
            (name, axis)
            for name, axes in self.lengths.items()
            for axis, (before, after) in enumerate(axes)
            if after > before
        )

    def size_at(self, factor: int) -> int:
        """Return the number of elements of the largest input at a factor."""
        first, second = _SAMPLED_FACTORS
        return max(
            math.prod(before + (after - before) * (factor - first) // (second - first) for before, after in axes)
            for axes in self.lengths.values()
        )

    def largest_factor_within(self, size: int) -> int:
        """Return the largest factor at which no input has more than `size` elements, or 0 if there is none."""
        return bisect.bisect_right(range(1, size + 1), size, key=self.size_at)


def _count_leading(sizes: list[int], passes: Callable[[int], bool], try_first: list[int]) -> int:
    """Return how many of the rising sizes pass, by a bisection that begins with the sizes of `try_first`."""
    low, high = 0, len(sizes)
    first_guesses = [sizes.index(size) for size in try_first if size in sizes]
    while low < high:
        middle = next((index for index in first_guesses if low <= index < high), (low + high) // 2)
        if passes(sizes[middle]):
            low = middle + 1
        else:
            high = middle
    return low


def _is_unknown(outcome: _Outcome) -> bool:
    """Return whether a dimension's growth ended at one of kernelgate's own limits."""
    return outcome.safe_size.end is GrowthEnd.UNKNOWN


def _list_judged_axes(outcomes: list[_Outcome]) -> set[Axis]:
    """Return the axes of the inputs that have grown with some dimension until there was an answer."""
    return {axis for outcome in outcomes if not _is_unknown(outcome) for axis in outcome.axes}
