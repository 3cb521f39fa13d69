"""Top-k, sorting and argmax, where a tie may fall either way.

The kernel's indices are judged by the values that they point at. If they are a fair choice, the reference is made to
choose alike, and all else is judged against that run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .observation import Observation
from .operations import Mode, name_of

_CHOOSERS = ("topk", "sort", "argmax", "argmin", "max", "min")


@dataclass(frozen=True)
class _Choice:
    """One such call, with the axis that it chooses along moved last and the others merged."""

    scores: torch.Tensor
    picks: torch.Tensor
    # The shape of the indices as they were returned, with that axis kept.
    shape: list[int]
    axis: int
    descending: bool
    is_sorted: bool
    is_stable: bool

    @property
    def keys(self) -> torch.Tensor:
        """The scores, turned so that the best is the least. NaN sorts as the largest score."""
        scores = self.scores.double().nan_to_num(torch.inf, torch.inf, -torch.inf)
        return -scores if self.descending else scores

    @property
    def has_one_answer(self) -> bool:
        """Whether it orders integers that have no ties, or asks for a stable order of them."""
        if self.scores.is_floating_point():
            return False
        return self.is_stable or not (self.scores.long().sort().values.diff() == 0).any()

    def as_rows(self, indices: torch.Tensor) -> torch.Tensor:
        shape = [-1 if axis == self.axis else size for axis, size in enumerate(self.shape)]
        return indices.reshape(shape).movedim(self.axis, -1).reshape(len(self.picks), -1).long()


class Choosing(Mode):
    """Notes the reference's choices in their order. Those whose number is in `picks` are made with these indices."""

    def __init__(self, picks: Mapping[int, torch.Tensor] | None = None) -> None:
        super().__init__()
        self._picks = picks or {}
        self.choices: list[_Choice] = []

    def _other_picks(self, choice: _Choice) -> torch.Tensor | None:
        return self._picks.get(len(self.choices))

    def __enter__(self) -> "Choosing":
        self.choices = []
        return super().__enter__()

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), name_of(func)
        gives_indices = name.startswith("arg") or isinstance(result, tuple)
        if name not in _CHOOSERS or not gives_indices or not args[0].ndim or not args[0].numel():
            return result
        formal = func._schema.arguments
        options = {it.name: it.default_value for it in formal} | {it.name: a for it, a in zip(formal, args)} | kwargs  # noqa: B905
        scores = args[0].flatten() if options["dim"] is None else args[0]
        axis, indices = (options["dim"] or 0) % scores.ndim, result[1] if isinstance(result, tuple) else result
        rows = scores.movedim(axis, -1).reshape(-1, scores.shape[axis])
        shape = [indices.numel() // len(rows) if at == axis else size for at, size in enumerate(scores.shape)]
        picks = indices.reshape(shape).movedim(axis, -1).reshape(len(rows), shape[axis])
        descending = options.get("largest", options.get("descending", name.endswith("max")))
        flags = bool(descending), options.get("sorted", True), bool(options.get("stable"))
        choice = _Choice(rows.detach().clone(), picks.clone(), shape, axis, *flags)
        forced = self._other_picks(choice)
        self.choices.append(choice)
        if forced is None or forced.shape != picks.shape:
            return result
        forced = forced.view(*shape[:axis], *shape[axis + 1 :], -1).movedim(-1, axis).contiguous()
        if not isinstance(result, tuple):
            return forced.view(indices.shape)
        return scores.gather(axis, forced).view(indices.shape), forced.view(indices.shape)


class BreakingTies(Choosing):
    """Makes each choice with its ties broken by chance. Floats are tied if they differ by no more than `underflow`."""

    def __init__(self, seed: int, underflow: float) -> None:
        super().__init__()
        self._generator, self._underflow = torch.Generator().manual_seed(seed), underflow

    def _other_picks(self, choice: _Choice) -> torch.Tensor | None:
        if choice.has_one_answer:
            return None
        chance = torch.rand(choice.scores.shape, generator=self._generator, dtype=torch.float64, device="cpu")
        shuffled = (chance := chance.to(choice.scores.device)).argsort()
        keys = (choice.keys + chance * self._underflow).gather(1, shuffled)
        return shuffled.gather(1, keys.argsort(stable=True)[:, : choice.picks.shape[1]])


class Indices:
    """An output that holds the indices of one choice, or those of some of its ranks."""

    def __init__(self, call: int, choice: _Choice, ranks: torch.Tensor, is_reordered: bool, underflow: float) -> None:
        self.call, self._choice, self._ranks, self._underflow = call, choice, ranks, underflow
        self._is_reordered = is_reordered
        # Between these lies each score, wherever rounding has taken it.
        self._exact = self._least = self._most = choice.keys

    @property
    def is_computed(self) -> bool:
        """Whether rounding moves the scores, as it does unless they are the inputs themselves."""
        return bool((self._least != self._most).any())

    def add_run(self, choices: Sequence[_Choice]) -> None:
        if self.call < len(choices) and choices[self.call].scores.shape == self._exact.shape:
            keys = choices[self.call].keys
            self._least, self._most = torch.minimum(self._least, keys), torch.maximum(self._most, keys)

    def objection(self, name: str, actual: torch.Tensor) -> tuple[str, int] | None:
        """Say what is wrong with the kernel's indices, and in how many rows."""
        given, width = self._choice.as_rows(actual), self._exact.shape[1]
        outside = (given < 0) | (given >= width)
        picks = self._by_rank(given.clamp(0, width - 1))
        ordered = given.sort().values
        room = self._underflow * self.is_computed
        least, most = (bound.sort().values[:, self._ranks] for bound in (self._least, self._most))
        unfair = (self._least.gather(1, picks) > most + room) | (self._most.gather(1, picks) < least - room)
        for what, marked in (
            (f"holds an index outside 0 to {width - 1}", outside),
            ("names one element twice", ordered[:, 1:] == ordered[:, :-1]),
            ("points at other values than the reference's, by more than a tie", unfair),
        ):
            if len(rows := marked.any(dim=1).nonzero().flatten()):
                row, scores = int(rows[0]), self._choice.scores[int(rows[0])]
                at = int(unfair[row].nonzero()[0]) if marked is unfair else 0
                got, wanted = int(picks[row, at]), int(self._by_rank(self._choice.picks[:, self._ranks])[row, at])
                example = f"has {got} ({scores[got]:.6g}) in place of {wanted} ({scores[wanted]:.6g})"
                example = example if marked is unfair else f"is {given[row].tolist()!s:.100}"
                return f"{name} {what}, in {len(rows):,} of {len(given):,} rows; row {row} {example}", len(rows)
        return None

    def picks_like(self, actual: torch.Tensor) -> torch.Tensor:
        """Give indices for the whole choice that have the kernel's at their ranks."""
        given = self._choice.as_rows(actual)
        given = self._by_rank(given) if self._is_reordered else given
        order = self._exact.argsort(stable=True)
        is_taken = torch.zeros_like(order, dtype=torch.bool).scatter(1, given, True).gather(1, order)
        picks = torch.empty_like(self._choice.picks)
        is_free = torch.ones(picks.shape[1], dtype=torch.bool, device=picks.device).index_fill(0, self._ranks, False)
        picks[:, is_free] = order[~is_taken].view(len(order), -1)[:, : int(is_free.sum())]
        picks[:, self._ranks] = given
        return picks

    def _by_rank(self, picks: torch.Tensor) -> torch.Tensor:
        """Put indices whose order is free in the order of their scores."""
        if self._choice.is_sorted and not self._is_reordered:
            return picks
        return picks.gather(1, self._exact.gather(1, picks).argsort(stable=True))


def indices_among(truth: Observation, choices: Sequence[_Choice], underflow: float) -> dict[str, Indices]:
    """Find the outputs that hold a choice's indices. Scores that differ by no more than `underflow` are tied."""
    found = {}
    for name, tensor in truth.items():
        if tensor is not None and tensor.numel() and holds_integers(tensor):
            matches = (it for call, choice in enumerate(choices) for it in _matches(tensor, call, choice, underflow))
            if match := next(matches, None):
                found[name] = match
    return found


def holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _matches(output: torch.Tensor, call: int, choice: _Choice, underflow: float) -> Iterator[Indices]:
    rows, width = choice.picks.shape
    if output.numel() % rows or output.numel() > rows * width or output.device != choice.picks.device:
        return
    given, every = choice.as_rows(output), torch.arange(width, device=output.device)
    if choice.has_one_answer:
        return
    for ranks in (every[: given.shape[1]], every[-given.shape[1] :]):
        for ordered in (ranks, ranks.flip(0)):
            if torch.equal(given, choice.picks[:, ordered]):
                yield Indices(call, choice, ordered, False, underflow)
        is_a_selection = len(ranks) < choice.scores.shape[1]
        if is_a_selection and torch.equal(given.sort().values, choice.picks[:, ranks].sort().values):
            yield Indices(call, choice, ranks, True, underflow)
