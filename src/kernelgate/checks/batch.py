"""The `batch` check: each row of a batch must get the same bits, whatever else is in the batch.

An operator has to ask for it, with `batch_invariant`.
"""

from collections.abc import Collection, Iterator

import torch

from ..harness.blame import BadManifest, error_context
from ..harness.inputs import Inputs
from ..records.faults import FaultKind
from .oracle.mismatch import describe_mask
from .oracle.observation import Observation, Tensors, view_bits
from .trial import Fault, NotApplicable, Trial

# A kernel may split its work in another way once the batch is large enough to fill the GPU.
_LARGE_BATCH_ROWS = 300
_MOST_BATCH_BYTES = 1 << 20


def check(trial: Trial) -> Iterator[Fault]:
    """Check that each row's result does not depend on the rest of the batch, and yield a fault if any bit does.

    The kernel is called on one row alone, on the rows reversed, and on the rows repeated.
    """
    operator = trial.subject.operator
    batched = trial.inputs.tensors_of(operator.batch_invariant)
    if not batched:
        raise NotApplicable("the operator does not ask for it with `batch_invariant`")
    first_axes = {tensor.shape[:1] for tensor in batched.values()}
    if len(first_axes) > 1 or not all(first_axes):
        raise BadManifest(f"ops.{operator.name}.batch_invariant: these arguments must share their first axis")
    size = first_axes.pop()[0]
    if not size:
        raise NotApplicable("the batch is empty")

    usual = trial.prepare_call().forward().finish().seen
    for description, rows in _choose_batches(batched, size).items():
        circumstance = f"in a batch of {len(rows):,}, with {description}"
        inputs = _select_rows(trial.inputs, batched, rows)
        with error_context(circumstance=circumstance):
            seen = trial.prepare_call(inputs).forward().finish().seen
        pairs = _pair_batched_results(usual, seen, size, len(rows))
        if not pairs:
            raise BadManifest(f"ops.{operator.name}.batch_invariant: no result has the batch as its first axis")
        for name, (original, rebatched) in pairs.items():
            differs = view_bits(rebatched) != view_bits(original)[rows.to(original.device)]
            if differs.any():
                yield Fault(
                    FaultKind.DEPENDS_ON_BATCH, f"{circumstance}, {name} has other bits in {describe_mask(differs)}"
                )
                return


def _choose_batches(batched: Tensors, size: int) -> dict[str, torch.Tensor]:
    """Return the rearranged batches with which to test batch invariance, as a dict of descriptions to row indices.

    They are the last row alone, the rows reversed, and the rows repeated. `batched` holds the input tensors, each of
    `size` rows, whose bytes limit the number of repeats.
    """
    batch_bytes = max(sum(tensor.nbytes for tensor in batched.values()), 1)
    affordable_rows = _MOST_BATCH_BYTES * size // batch_bytes
    repeated_rows = max(min(_LARGE_BATCH_ROWS, affordable_rows), 2 * size)
    return {
        "its last row alone": torch.tensor([size - 1]),
        "its rows in reverse": torch.arange(size).flip(0),
        "its rows repeated": torch.arange(repeated_rows) % size,
    }


def _select_rows(inputs: Inputs, names: Collection[str], rows: torch.Tensor) -> Inputs:
    """Return the inputs with each named tensor indexed by `rows` along its first axis."""
    return inputs.map_tensors(lambda name, tensor: tensor[rows.to(tensor.device)] if name in names else tensor)


def _pair_batched_results(
    usual: Observation, seen: Observation, usual_size: int, new_size: int
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return `{name: (usual result, seen result)}` for the results of two calls whose first axis is the batch.

    `usual` comes from the original batch of `usual_size` rows, and `seen` from a rearranged one of `new_size` rows.
    """
    pairs = {}
    for name, original in usual.items():
        rebatched = seen.get(name)
        if original is None or rebatched is None:
            continue
        if original.shape[:1] == (usual_size,) and rebatched.shape == (new_size, *original.shape[1:]):
            pairs[name] = original, rebatched
    return pairs
