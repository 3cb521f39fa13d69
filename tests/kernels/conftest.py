"""The operators' own tests run on the GPU if there is one, and in Triton's interpreter otherwise."""

import json

import numpy as np
import pytest
import torch

from kernelgate.backends.triton import interpreter

if not torch.cuda.is_available():
    interpreter.take_shortcuts()


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def golden(pytestconfig):
    """A function that loads a case from the folder that `--golden` names, as (options, tensors by name).

    The upstream projects' references computed these cases. Tests that use them are left out without the option.
    """

    def load(name):
        with np.load(pytestconfig.getoption("--golden") / f"{name}.npz") as arrays:
            options = json.loads(str(arrays["options"]))
            del options["op"]
            return options, {key: torch.from_numpy(arrays[key]) for key in arrays.files if key != "options"}

    return load
