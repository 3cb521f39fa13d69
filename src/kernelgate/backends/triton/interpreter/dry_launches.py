"""Runs a launch of any size in a moment, to see whether its addresses and its grid are right.

Only a few programs run, among them those in the corners of the grid, and their loops are cut short. They read and
write only real tensors, and never outside them. The values that they compute mean nothing.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ....harness.blame import Skip, describe_exception
from ....harness.hollow import HollowMemory
from ....harness.nested import leaves
from ....patching import patched
from ..guard import internal
from . import failures, language
from .long_loops import skipping_iterations
from .overflows import SourceLine, exact_values, find_kernel_line, find_wrapped, following_overflows

# The most programs that CUDA allows along each axis of a grid.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
# A larger tile would take a GPU's compiler longer than anyone waits.
_LARGEST_TILE = 1 << 17
# A program that makes more accesses has a `while` loop, which cannot be cut short.
_MOST_ACCESSES = 4096
# In a tensor with more elements, a 32-bit offset cannot reach them all.
_HUGE_ELEMENTS = 1 << 31
# The builder's methods that take the place of a block from integers, as 32-bit offsets beside a pointer.
_BLOCK_OPERATIONS = (
    *("create_make_block_ptr", "create_advance"),
    *("create_make_tensor_descriptor", "create_descriptor_load", "create_descriptor_store"),
)


class LaunchRefused(Skip):
    """A launch would end in an error on a GPU too, so that it cannot be silently wrong."""


class LaunchTooLong(Skip):
    """A program of a launch has a loop that is too long to run, and that cannot be cut short."""


class GridTooLarge(Skip):
    """A launch has more programs along an axis of its grid than CUDA allows."""


@dataclass(frozen=True)
class Overflow:
    """A 32-bit result that wrapped around, and so changed an address, a mask or a branch."""

    kernel: str
    # What the result should have been.
    exact: int
    # What the kernel did with it, such as "loads element -396 of x in place of 4,294,966,900".
    effect: str


@dataclass
class DryLaunchLog:
    """What the dry launches of one call have shown."""

    kernels: set[str] = field(default_factory=set)
    # By the line at which the result wrapped.
    overflows: dict[SourceLine, Overflow] = field(default_factory=dict)
    # The lines that would access memory outside every tensor even if nothing wrapped.
    stray_accesses: set[SourceLine] = field(default_factory=set)
    # The kernels that were given a huge tensor, and those that also reached the second half of one.
    given_huge_tensor: set[str] = field(default_factory=set)
    reached_far_half: set[str] = field(default_factory=set)
    largest_tensor_bytes: int = 0


@dataclass(frozen=True)
class _Region:
    """The memory of one of a launch's tensors."""

    name: str
    start: int
    end: int
    element_size: int
    # What its elements read as if it is hollow. None if it is real.
    hollow_value: int | None

    @property
    def is_huge(self) -> bool:
        """Return whether a 32-bit offset cannot reach all its elements."""
        return self.end - self.start > _HUGE_ELEMENTS * self.element_size


class _DryLaunch:
    """Stands between one launch and memory, and records in a log what goes wrong."""

    def __init__(self, kernel: str, regions: list[_Region], log: DryLaunchLog) -> None:
        self._kernel = kernel
        self._regions = regions
        self._log = log
        self._handle_class = internal("runtime.interpreter:TensorHandle")
        self.accesses_of_program = 0

    def load(self, load: Callable[..., Any], builder: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        """Make a load from real tensors, and give each element of a hollow one the value that stands for it."""
        reached = self._inspect(pointers, mask, "loads")
        loaded = load(builder, pointers, self._mask_of_real_memory(pointers, reached), *rest, **named)
        for region, lanes in reached:
            if region.hollow_value is not None:
                loaded.data = np.where(lanes, np.array(region.hollow_value).astype(loaded.data.dtype), loaded.data)
        return loaded

    def store(self, store: Callable[..., Any], builder: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        """Make the part of a store that falls inside real tensors."""
        reached = self._inspect(pointers, mask, "writes")
        return store(builder, pointers, values, self._mask_of_real_memory(pointers, reached), *rest)

    def update(self, update: Callable[..., Any], builder: Any, operation: Any, *operands: Any) -> Any:
        """Make the part of an atomic update that falls inside real tensors."""
        pointers, values, mask, *rest = operands
        reached = self._inspect(pointers, mask, "updates")
        return update(builder, operation, pointers, values, self._mask_of_real_memory(pointers, reached), *rest)

    def swap(self, _: Callable[..., Any], builder: Any, pointers: Any, expected: Any, *rest: Any) -> Any:
        """Let a compare-and-swap succeed without writing, since the program that holds a lock may never run."""
        self._inspect(pointers, self._make_mask(np.ones(pointers.data.shape, bool)), "updates")
        return expected

    def place_block(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Make, move or use a block pointer or a descriptor, and record any of its integers that has wrapped."""
        for argument in arguments:
            for handle in argument if isinstance(argument, list | tuple) else [argument]:
                self._record_if_wrapped(handle, "puts a block in the wrong place")
        return operation(*arguments)

    def decide(self, convert: Callable[[Any], Any], tensor: Any) -> Any:
        """Turn a scalar into a condition or a loop's bound, and record it if it has wrapped."""
        self._record_if_wrapped(tensor.handle, "takes the wrong branch, or loops over the wrong range")
        return convert(tensor)

    def _inspect(self, pointers: Any, mask: Any, verb: str) -> list[tuple[_Region, np.ndarray]]:
        """Record what an access shows, and return each tensor that it reaches, with the lanes that reach it."""
        self.accesses_of_program += 1
        if self.accesses_of_program > _MOST_ACCESSES:
            raise LaunchTooLong(f"a loop of {self._kernel} cannot be cut short")
        if pointers.data.size > _LARGEST_TILE:
            raise LaunchRefused(f"{self._kernel} has a tile of {pointers.data.size:,} elements")
        shape = pointers.data.shape
        addresses, active = pointers.data, np.broadcast_to(mask.data, shape).astype(bool)
        exact_addresses, exact_active = exact_values(pointers), np.broadcast_to(exact_values(mask), shape).astype(bool)

        meant = self._find_regions(exact_addresses, exact_active)
        if sum(int(lanes.sum()) for _, lanes in meant) < exact_active.sum():
            self._log.stray_accesses.add(find_kernel_line())
        else:
            for region, lanes in meant:
                self._record_wrong_addresses(region, pointers, lanes, verb)
            self._record_if_wrapped(mask, "masks the wrong elements")
        for region, lanes in meant:
            if region.is_huge and int(exact_addresses[lanes].max()) >= (region.start + region.end) // 2:
                self._log.reached_far_half.add(self._kernel)
        return self._find_regions(addresses, active) if find_wrapped(pointers) or find_wrapped(mask) else meant

    def _find_regions(self, addresses: np.ndarray, active: np.ndarray) -> list[tuple[_Region, np.ndarray]]:
        """Return each tensor that some active lanes point into, with those lanes."""
        if not active.any():
            return []
        lowest, highest = int(addresses[active].min()), int(addresses[active].max())
        found = []
        for region in self._regions:
            if region.start <= highest and lowest < region.end:
                lanes = active & (addresses >= region.start) & (addresses < region.end)
                found += [(region, lanes)] if lanes.any() else []
        return found

    def _record_wrong_addresses(self, region: _Region, pointers: Any, lanes: np.ndarray, verb: str) -> None:
        """Record an overflow if one of these lanes, which are meant to point into `region`, points somewhere else."""
        wrong = lanes & (pointers.data != exact_values(pointers))
        if wrong.any():
            got, meant = (int(values[wrong].view(np.int64)[-1]) for values in (pointers.data, exact_values(pointers)))
            got, meant = ((address - region.start) // region.element_size for address in (got, meant))
            self._record_if_wrapped(pointers, f"{verb} element {got:,} of {region.name} in place of {meant:,}")

    def _record_if_wrapped(self, handle: Any, effect: str) -> None:
        """If a value is not what it should be, record each line at which it wrapped, with the effect that this has."""
        if wrapped := find_wrapped(handle):
            for line, exact in wrapped.origins.items():
                self._log.overflows.setdefault(line, Overflow(self._kernel, exact, effect))

    def _mask_of_real_memory(self, pointers: Any, reached: list[tuple[_Region, np.ndarray]]) -> Any:
        """Return the mask of those lanes of an access that point into real tensors."""
        real = np.zeros(pointers.data.shape, bool)
        for region, lanes in reached:
            if region.hollow_value is None:
                real |= lanes
        return self._make_mask(real)

    def _make_mask(self, lanes: np.ndarray) -> Any:
        """Return an array of booleans as one of the interpreter's tensors."""
        return self._handle_class(lanes, internal("language:int1"))


@contextmanager
def launching_dry(memory: HollowMemory, runs_programs: bool = True) -> Iterator[DryLaunchLog]:
    """Inside the block, make every interpreted launch a dry one, and yield the log of what they show.

    A launch raises `GridTooLarge` or `LaunchRefused` if a GPU would raise too, and `Skip` if it cannot be run.
    Without `runs_programs`, only its grid is looked at, which is far quicker.
    """
    kernel_class = internal("runtime.interpreter:InterpretedFunction")
    original_run = kernel_class.run
    log = DryLaunchLog()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        """Replace a kernel's `run`: launch it dry, and return what a launch returns."""
        if not warmup:
            named, sizes = language.bind_launch(kernel, args, kwargs, grid)
            _require_legal_grid(kernel.fn.__name__, sizes)
            if runs_programs:
                _run_programs(kernel, named, (*sizes, 1, 1)[:3], memory, log)
        return original_run(kernel, *args, grid=grid, warmup=True, **kwargs)

    with following_overflows(), skipping_iterations(), patched(kernel_class, run=run), np.errstate(all="ignore"):
        yield log


def _require_legal_grid(kernel: str, grid: tuple[int, ...]) -> None:
    """Raise `GridTooLarge` if a grid has more programs along an axis than CUDA allows."""
    for axis, (size, limit) in enumerate(zip(grid, _GRID_LIMITS, strict=False)):
        if size > limit:
            raise GridTooLarge(f"{kernel} has {size:,} programs on axis {axis} of its grid, and CUDA allows {limit:,}")


def _run_programs(
    kernel: Any, arguments: Mapping[str, Any], grid: tuple[int, ...], memory: HollowMemory, log: DryLaunchLog
) -> None:
    """Run a few programs of one launch, and add what they show to the log."""
    name = kernel.fn.__name__
    regions = _list_regions(arguments, memory)
    given = [region for region in regions if region.name in arguments]
    log.kernels.add(name)
    log.largest_tensor_bytes = max([log.largest_tensor_bytes, *(region.end - region.start for region in given)])
    if any(region.is_huge for region in given):
        log.given_huge_tensor.add(name)

    interpreter = internal("runtime.interpreter")
    launch = _DryLaunch(name, regions, log)
    programs = _pick_programs(grid)

    def set_grid(builder: Any, *_: int) -> None:
        """Tell the kernel the size of the whole grid, although the interpreter was given a smaller one."""
        builder.grid_dim = grid

    def begin_program(builder: Any, number: int, *_: int) -> None:
        """Give the next program of the interpreter's small grid its place in the whole one."""
        builder.grid_idx = programs[number]
        launch.accesses_of_program = 0

    with ExitStack() as patches:
        patches.enter_context(
            patched(interpreter.InterpreterBuilder, set_grid_dim=set_grid, set_grid_idx=begin_program)
        )
        for owner, attribute, stand_in in _list_interceptions(interpreter, launch):
            patches.enter_context(patched(owner, **{attribute: _through(stand_in, getattr(owner, attribute))}))
        try:
            interpreter.GridExecutor(kernel.rewrite(), kernel.arg_names, (len(programs),))(**arguments)
        except interpreter.InterpreterError as error:
            raise _explain_failure(name, failures.unwrap(error)) from None


def _pick_programs(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the programs that stand for a grid: its corners, and one far inside, as the last may be only padding."""
    if 0 in grid:
        return []
    corners = itertools.product(*({0, size - 1} for size in grid))
    return sorted({*corners, tuple(size * 3 // 4 for size in grid)})


def _list_regions(arguments: Mapping[str, Any], memory: HollowMemory) -> list[_Region]:
    """Return the memory of a launch's tensors, and of other hollow ones, which it may find in a table of pointers."""
    regions: dict[int, _Region] = {}
    for start, hollow in memory.storages.items():
        regions[start] = _Region("a tensor", start, start + hollow.storage.nbytes(), hollow.element_size, hollow.value)
    for name, argument in reversed(list(arguments.items())):
        for _, leaf in leaves(argument, name):
            tensor = getattr(leaf, "base", leaf)  # of `triton.reinterpret`
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                start = storage.data_ptr()
                value = memory.storages[start].value if start in memory.storages else None
                regions[start] = _Region(name, start, start + storage.nbytes(), tensor.element_size(), value)
    return list(regions.values())


def _list_interceptions(interpreter: Any, launch: _DryLaunch) -> Iterable[tuple[Any, str, Callable[..., Any]]]:
    """Yield each class and method of the interpreter that a dry launch takes over, with the method that does so."""
    builder_class = interpreter.InterpreterBuilder
    yield builder_class, "create_masked_load", launch.load
    yield builder_class, "create_masked_store", launch.store
    yield builder_class, "create_atomic_rmw", launch.update
    yield builder_class, "create_atomic_cas", launch.swap
    for name in _BLOCK_OPERATIONS:
        if hasattr(builder_class, name):  # each release has only some of them
            yield builder_class, name, launch.place_block
    for name in ("__bool__", "__index__"):
        yield interpreter.tl.tensor, name, launch.decide


def _through(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `stand_in` with the `original` method, and then with its own arguments."""
    return lambda *args, **kwargs: stand_in(original, *args, **kwargs)


def _explain_failure(kernel: str, error: BaseException) -> BaseException:
    """Return the exception to raise for one that ended a dry launch."""
    if isinstance(error, Skip | TimeoutError | MemoryError):
        return error
    # Such as a tile that is too large or no power of two, or an assertion.
    return LaunchRefused(f"{kernel} raised {describe_exception(error)}")
