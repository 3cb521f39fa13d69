"""Whether each row of a batch gets the same bits, whatever else is in the batch. An operator has to ask for this."""

from collections.abc import Iterator

import torch

from ..harness.blame import BadManifest, during
from .oracle.mismatch import count_and_place
from .oracle.observation import bits
from .trial import Fault, NotApplicable, Trial

# A kernel may split its work in another way once the batch is large enough to fill the GPU.
_LARGE_BATCH, _MOST_BYTES = 300, 1 << 20


def check(trial: Trial) -> Iterator[Fault]:
    operator = trial.subject.operator
    if not (batched := trial.inputs.tensors_of(operator.batch_invariant)):
        raise NotApplicable("the operator does not ask for it with `batch_invariant`")
    if len(sizes := {each.shape[:1] for each in batched.values()}) > 1 or not all(sizes):
        raise BadManifest(f"ops.{operator.name}.batch_invariant: these arguments must share their first axis")
    if not (size := sizes.pop()[0]):
        raise NotApplicable("the batch is empty")
    most = max(_MOST_BYTES * size // max(sum(each.nbytes for each in batched.values()), 1), 2 * size)
    batches = {
        "its last row alone": torch.tensor([size - 1]),
        "its rows in reverse": torch.arange(size).flip(0),
        "its rows repeated": torch.arange(max(min(_LARGE_BATCH, most), 2 * size)) % size,
    }
    usual = trial.begin().forward().finish().seen
    for words, rows in batches.items():
        inputs = trial.inputs.with_data(lambda name, it: it[rows.to(it.device)] if name in batched else it)  # noqa: B023
        with during(circumstance=(how := f"in a batch of {len(rows):,}, with {words}")):
            seen = trial.begin(inputs).forward().finish().seen
        compared = 0
        for name, whole in usual.items():
            part = seen.get(name)
            if (
                whole is not None
                and part is not None
                and whole.shape[:1] == (size,)
                and part.shape == (len(rows), *whole.shape[1:])
            ):
                compared += 1
                if (differs := bits(part) != bits(whole)[rows.to(whole.device)]).any():
                    yield Fault("depends on the batch", f"{how}, {name} has other bits in {count_and_place(differs)}")
                    return
        if not compared:
            raise BadManifest(f"ops.{operator.name}.batch_invariant: no result has the batch as its first axis")
