"""Saves the tensors of a failure, for --dump. docs/formats.md describes the file."""

import hashlib
import re
from pathlib import Path

import torch

from .trial import Fault, Trial

_FORMAT = 1


def save_fault_tensors(folder: Path, trial: Trial, check: str, fault: Fault) -> Path:
    """Save a fault's inputs and its actual and expected results to a `.pt` file in `folder`, and return its path."""
    case_id = trial.subject.case.id
    call = fault.call or trial.first_call
    digest = hashlib.sha256(case_id.encode()).hexdigest()[:8]
    readable_id = re.sub(r"[^A-Za-z0-9_.]+", "-", case_id)[:150]
    path = folder / f"{readable_id}-{digest}.{check}.pt"
    folder.mkdir(parents=True, exist_ok=True)
    contents = {
        "format": _FORMAT,
        "case": case_id,
        "check": check,
        "inputs": call.given.map_values(lambda _, value: _make_loadable(value), kind=object).as_made,
        "incoming": dict(call.given_incoming),
        "actual": trial.select_judged_results(call),
        "expected": (fault.answer or trial.answer).truth,
    }
    torch.save(contents, path)
    return path


def _make_loadable(value: object) -> object:
    """Return a value as it is if `torch.load` accepts it by default, and else its repr."""
    return value if isinstance(value, torch.Tensor | torch.dtype | int | float | str | None) else repr(value)
