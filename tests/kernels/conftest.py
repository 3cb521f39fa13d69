"""The operators' own tests run on the GPU if there is one, and in Triton's interpreter otherwise."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from kernelgate.backends.triton import interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter.take_shortcuts()

GOLDEN = Path(__file__).resolve().parents[3] / "shared" / "golden"


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def golden():
    """Loads a case that the upstream projects' references computed, as (options, tensors by name)."""

    def load(name):
        if not GOLDEN.is_dir():
            pytest.skip("the golden files are not beside this checkout")
        with np.load(GOLDEN / f"{name}.npz") as arrays:
            options = json.loads(str(arrays["options"]))
            del options["op"]
            return options, {key: torch.from_numpy(arrays[key]) for key in arrays.files if key != "options"}

    return load
