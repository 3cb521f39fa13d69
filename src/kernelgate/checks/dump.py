"""Saves the tensors of a failure. docs/formats.md describes the file."""

import hashlib
import re
from pathlib import Path

import torch

from .trial import Fault, Trial

_FORMAT = 1


def dump(folder: Path, trial: Trial, check: str, fault: Fault) -> Path:
    case_id, call = trial.subject.case.id, fault.call or trial.ordinary
    digest = hashlib.sha256(case_id.encode()).hexdigest()[:8]
    path = folder / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', case_id)[:150]}-{digest}.{check}.pt"
    folder.mkdir(parents=True, exist_ok=True)
    contents = {
        "format": _FORMAT,
        "case": case_id,
        "check": check,
        "inputs": call.given.replacing(_loadable, kind=object).as_made,
        "incoming": dict(call.given_incoming),
        "actual": trial.shown(call),
        "expected": (fault.answer or trial.answer).truth,
    }
    torch.save(contents, path)
    return path


def _loadable(_: str, value: object) -> object:
    """Replace whatever `torch.load` would refuse by default with its repr."""
    return value if isinstance(value, torch.Tensor | torch.dtype | int | float | str | None) else repr(value)
