"""Judges the indices of top-k, sorting and argmax, where a tie may fall either way.

Each such call of the reference is a *selection*. The kernel's indices are judged by the scores that they point at. If
they are a fair choice, the reference is made to choose alike, and all else is judged against that run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from .observation import Observation
from .operations import ReferenceMode, bind_arguments, operation_name

_SELECTING_OPERATIONS = ("topk", "sort", "argmax", "argmin", "max", "min")

# The indices that selections are made to return, by the number of the selection within a run of the reference.
ForcedIndices = Mapping[int, torch.Tensor]


@dataclass(frozen=True)
class ScoreSelection:
    """One call of top-k, sort, argmax or the like. Its tensors have the selected axis last, and the others merged."""

    scores: torch.Tensor
    indices: torch.Tensor
    # The shape of the indices as they were returned, with the selected axis kept.
    shape: list[int]
    axis: int
    descending: bool
    is_sorted: bool
    is_stable: bool

    @property
    def sort_keys(self) -> torch.Tensor:
        """The scores in float64, negated if need be so that the best is the least. NaN sorts as the largest score."""
        scores = self.scores.double().nan_to_num(torch.inf, torch.inf, -torch.inf)
        return -scores if self.descending else scores

    @property
    def has_one_answer(self) -> bool:
        """Whether this top-k or sort has only one right result: it ranks integers, stably or without ties."""
        if self.scores.is_floating_point():
            return False
        return self.is_stable or not (self.scores.long().sort().values.diff() == 0).any()

    def to_rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Reshape an output that holds these top-k or sort indices to an int64 matrix, shaped like the scores' rows."""
        shape = [-1 if axis == self.axis else size for axis, size in enumerate(self.shape)]
        return indices.reshape(shape).movedim(self.axis, -1).reshape(len(self.indices), -1).long()

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Reshape a matrix of indices to the shape that the top-k or sort returned, undoing `to_rows`."""
        other_axes = [*self.shape[: self.axis], *self.shape[self.axis + 1 :]]
        return rows.view(*other_axes, -1).movedim(-1, self.axis).contiguous()


class SelectionRecorder(ReferenceMode):
    """Records the reference's top-k, sort and argmax calls in order, and makes some return `forced_indices`."""

    def __init__(self, forced_indices: ForcedIndices | None = None) -> None:
        super().__init__()
        self._forced_indices = forced_indices or {}
        self.selections: list[ScoreSelection] = []

    def __enter__(self) -> Self:
        """Start a new recording, since a refused run of the reference is tried again under the same mode."""
        self.selections = []
        return super().__enter__()

    def run_operation(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a torch operation and return its result. If it is a top-k, sort or argmax, record its scores and indices.

        If other indices are to be forced on that call, return those and the values at them instead.
        """
        result, name = func(*args, **kwargs), operation_name(func)
        gives_values_too = isinstance(result, tuple)
        gives_indices = gives_values_too or name.startswith("arg")
        if name not in _SELECTING_OPERATIONS or not gives_indices or not args[0].ndim or not args[0].numel():
            return result
        options = bind_arguments(func, args, kwargs)
        scores = args[0].flatten() if options["dim"] is None else args[0]
        indices = result[1] if gives_values_too else result
        selection = _make_selection(name, options, scores, indices)
        replacement = self._choose_replacement(selection)
        self.selections.append(selection)
        if replacement is None or replacement.shape != selection.indices.shape:
            return result
        replacement = selection.from_rows(replacement)
        if not gives_values_too:
            return replacement.view(indices.shape)
        return scores.gather(selection.axis, replacement).view(indices.shape), replacement.view(indices.shape)

    def _choose_replacement(self, selection: ScoreSelection) -> torch.Tensor | None:
        """Return the indices that the reference's current top-k or sort is forced to give, or None to leave its own."""
        return self._forced_indices.get(len(self.selections))


class RandomTieBreaker(SelectionRecorder):
    """Records selections, and breaks their ties at random. Floats are tied if they differ by at most `underflow`."""

    def __init__(self, seed: int, underflow: float) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._underflow = underflow

    def _choose_replacement(self, selection: ScoreSelection) -> torch.Tensor | None:
        """Return the indices of a top-k or sort with its ties broken at random, or None if only one result is right."""
        if selection.has_one_answer:
            return None
        uniform = torch.rand(selection.scores.shape, generator=self._generator, dtype=torch.float64, device="cpu")
        uniform = uniform.to(selection.scores.device)
        shuffled = uniform.argsort()
        keys = (selection.sort_keys + uniform * self._underflow).gather(1, shuffled)
        return shuffled.gather(1, keys.argsort(stable=True)[:, : selection.indices.shape[1]])


@dataclass(frozen=True, eq=False)
class IndexOutput:
    """An output that holds the indices of one selection, or those of some of its ranks, and which scores are tied."""

    # Which of the reference's selections it comes from.
    call_number: int
    selection: ScoreSelection
    # For each of the output's columns, the column of the selection's indices that it holds.
    ranks: torch.Tensor
    # The output holds those indices in some other order.
    is_reordered: bool
    # Computed scores that differ by no more than this are tied.
    underflow: float
    # The selection's sort keys, and the bounds between which rounding has moved each.
    exact_keys: torch.Tensor
    least_keys: torch.Tensor
    greatest_keys: torch.Tensor

    @property
    def has_computed_scores(self) -> bool:
        """Whether the values that this top-k or sort ranks vary with rounding, as all but raw inputs do."""
        return bool((self.least_keys != self.greatest_keys).any())

    def with_scores(self, selections: Sequence[ScoreSelection]) -> Self:
        """Return a copy that accepts more near-ties, by widening the range of each value that this top-k or sort ranks.

        Each range grows to include the value in `selections`, the top-k and sort calls of another run of the reference.
        """
        if self.call_number >= len(selections) or selections[self.call_number].scores.shape != self.exact_keys.shape:
            return self
        keys = selections[self.call_number].sort_keys
        return replace(
            self, least_keys=torch.minimum(self.least_keys, keys), greatest_keys=torch.maximum(self.greatest_keys, keys)
        )

    def find_fault(self, name: str, actual: torch.Tensor, admits_any_choice: bool = False) -> tuple[str, int] | None:
        """Check the kernel's top-k or sort indices `actual`, and return a message and the count of wrong rows, or None.

        Indices are wrong if they are out of range, repeat, or differ from the reference's by more than a tie explains.
        With `admits_any_choice`, they may differ in any way.
        """
        given = self.selection.to_rows(actual)
        width = self.exact_keys.shape[1]
        ranked = self._order_by_rank(given.clamp(0, width - 1))
        ordered = given.sort().values
        is_unfair = torch.zeros_like(given, dtype=torch.bool) if admits_any_choice else self._mark_unfair(ranked)
        for problem, mask in (
            (f"holds an index outside 0 to {width - 1}", (given < 0) | (given >= width)),
            ("names one element twice", ordered[:, 1:] == ordered[:, :-1]),
            ("points at other values than the reference's, by more than a tie", is_unfair),
        ):
            wrong_rows = mask.any(dim=1).nonzero().flatten()
            if not len(wrong_rows):
                continue
            row = int(wrong_rows[0])
            if mask is is_unfair:
                example = self._describe_unfair_index(ranked, row, int(is_unfair[row].nonzero()[0]))
            else:
                example = f"is {given[row].tolist()!s:.100}"
            detail = f"{name} {problem}, in {len(wrong_rows):,} of {len(given):,} rows; row {row} {example}"
            return detail, len(wrong_rows)
        return None

    def complete_indices(self, actual: torch.Tensor) -> torch.Tensor:
        """Extend the kernel's indices `actual` to a full result of the reference's top-k or sort, and return it.

        The kernel may output only some of the ranks. The others are filled with the best elements that it did not
        choose.
        """
        given = self.selection.to_rows(actual)
        if self.is_reordered:
            given = self._order_by_rank(given)
        order = self.exact_keys.argsort(stable=True)
        is_taken = torch.zeros_like(order, dtype=torch.bool).scatter(1, given, True).gather(1, order)
        indices = torch.empty_like(self.selection.indices)
        is_free = torch.ones(indices.shape[1], dtype=torch.bool, device=indices.device).index_fill(0, self.ranks, False)
        indices[:, is_free] = order[~is_taken].view(len(order), -1)[:, : int(is_free.sum())]
        indices[:, self.ranks] = given
        return indices

    def _mark_unfair(self, ranked: torch.Tensor) -> torch.Tensor:
        """Return a mask of the kernel's top-k or sort indices that are wrong even when ties may fall either way.

        `ranked` holds them in rank order. One is wrong if the value it points at cannot tie with the right one for its
        rank.
        """
        slack = self.underflow if self.has_computed_scores else 0.0
        least_at_rank = self.least_keys.sort().values[:, self.ranks]
        greatest_at_rank = self.greatest_keys.sort().values[:, self.ranks]
        is_too_bad = self.least_keys.gather(1, ranked) > greatest_at_rank + slack
        is_too_good = self.greatest_keys.gather(1, ranked) < least_at_rank - slack
        return is_too_bad | is_too_good

    def _describe_unfair_index(self, ranked: torch.Tensor, row: int, column: int) -> str:
        """Say which index the kernel has at one position and which the reference has, each with its score."""
        scores = self.selection.scores[row]
        got = int(ranked[row, column])
        wanted = int(self._order_by_rank(self.selection.indices[:, self.ranks])[row, column])
        return f"has {got} ({scores[got]:.6g}) in place of {wanted} ({scores[wanted]:.6g})"

    def _order_by_rank(self, indices: torch.Tensor) -> torch.Tensor:
        """Return each row of top-k indices sorted best first by the values they point at, if any order is allowed.

        Where the output must already be in rank order, the indices are returned as they are.
        """
        if self.selection.is_sorted and not self.is_reordered:
            return indices
        return indices.gather(1, self.exact_keys.gather(1, indices).argsort(stable=True))


def find_index_outputs(
    truth: Observation, selections: Sequence[ScoreSelection], underflow: float
) -> dict[str, IndexOutput]:
    """Return, by name, an `IndexOutput` for each of the reference's results `truth` that holds top-k or sort indices.

    `selections` are the top-k, sort and argmax calls that the reference made. Ranked values that differ by no more than
    `underflow` count as tied.
    """
    found = {}
    for name, tensor in truth.items():
        if tensor is None or not tensor.numel() or not is_integer(tensor):
            continue
        for call_number, selection in enumerate(selections):
            if match := _match_ranks(tensor, selection):
                ranks, is_reordered = match
                keys = selection.sort_keys
                found[name] = IndexOutput(call_number, selection, ranks, is_reordered, underflow, keys, keys, keys)
                break
    return found


def is_integer(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has an integer dtype. Booleans do not count."""
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _make_selection(
    name: str, options: Mapping[str, Any], scores: torch.Tensor, indices: torch.Tensor
) -> ScoreSelection:
    """Return a `ScoreSelection` that records one call of top-k, sort, argmax or the like.

    `name` is the operation, `options` its arguments by name, `scores` the tensor it ranked, and `indices` its result.
    """
    axis = (options["dim"] or 0) % scores.ndim
    score_rows = scores.movedim(axis, -1).reshape(-1, scores.shape[axis])
    shape = list(scores.shape)
    shape[axis] = indices.numel() // len(score_rows)
    index_rows = indices.reshape(shape).movedim(axis, -1).reshape(len(score_rows), shape[axis])
    return ScoreSelection(
        score_rows.detach().clone(),
        index_rows.clone(),
        shape,
        axis,
        descending=bool(options.get("largest", options.get("descending", name.endswith("max")))),
        is_sorted=options.get("sorted", True),
        is_stable=bool(options.get("stable")),
    )


def _match_ranks(output: torch.Tensor, selection: ScoreSelection) -> tuple[torch.Tensor, bool] | None:
    """Work out whether an integer `output` holds the first or last few indices of the top-k or sort call `selection`.

    Return which columns of that call's indices it holds, and whether it has reordered them. Return None if it holds
    something else, or if the call has no ties to allow for.
    """
    rows, width = selection.indices.shape
    if output.numel() % rows or output.numel() > rows * width or output.device != selection.indices.device:
        return None
    if selection.has_one_answer:
        return None
    given = selection.to_rows(output)
    all_ranks = torch.arange(width, device=output.device)
    for ranks in (all_ranks[: given.shape[1]], all_ranks[-given.shape[1] :]):
        for ordered in (ranks, ranks.flip(0)):
            if torch.equal(given, selection.indices[:, ordered]):
                return ordered, False
        leaves_some_out = len(ranks) < selection.scores.shape[1]
        if leaves_some_out and torch.equal(given.sort().values, selection.indices[:, ranks].sort().values):
            return ranks, True
    return None
